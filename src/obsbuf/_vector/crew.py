"""The worker processes, as the parent sees them: start, ask, watch, stop."""

import contextlib
import gc
import itertools
import marshal
import math
import multiprocessing
import multiprocessing.util
import os
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector.utils import CloudpickleWrapper

from obsbuf._vector import worker
from obsbuf._vector.channel import ParentEnd, channel_memory, new_channels
from obsbuf._vector.codec import Codec

_START_SECONDS = 120  # the least time that a new interpreter gets for its imports
_CLOSE_SECONDS = 10  # for `env.close`, which may have a video to finish
_BUSY_SECONDS = 1  # for a worker that is still in a call which nobody awaits
_serials = itertools.count()


class Member(NamedTuple):
    group: range
    envs: range
    channel: ParentEnd
    process: Any


class Crew:
    """Every wait watches all the workers and the deadline. If either fails, the crew stops."""

    def __init__(
        self,
        factories: Sequence[Callable[[], Any]],
        shares: list[tuple[range, range]],  # for each worker, its group's envs and its own
        context: Any,
        timeout: float | None,
    ) -> None:
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        self.members: list[Member] = []
        self.codec = Codec(forked=context.get_start_method() == "fork")
        self._owner = os.getpid()
        self._stopped = ""
        self._awaited: Member
        # This runs at exit before multiprocessing waits for its children, and never in a fork.
        self._finalize = multiprocessing.util.Finalize(self, _stop, (self.members,), exitpriority=1)

        channels, serial = new_channels(len(shares)), next(_serials)
        try:
            for number, (group, envs) in enumerate(shares):
                mine = CloudpickleWrapper([factories[env] for env in envs])  # type: ignore[arg-type]
                assignment = worker.Assignment(
                    channels,
                    number,
                    len(shares),
                    group,
                    envs,
                    mine,
                    self.codec,
                    self._owner,
                    serial,
                )
                name = f"obsbuf-worker-{number}"
                process = context.Process(None, worker.main, name, (assignment,), daemon=True)
                _start(process)
                channel = ParentEnd(channel_memory(channels, number))
                self.members.append(Member(group, envs, channel, process))
            self._timeout = max(timeout or math.inf, _START_SECONDS)
            self.ask("start", "greet")
            self._timeout = timeout or math.inf
        except BaseException:
            self.stop()
            raise

    def ask(self, task: str, method: str, *arguments: Any) -> list[Any]:
        """Call a method of every worker."""
        self.send(task, self.members, self.codec.dumps((method, arguments)))
        return self.receive(task, self.members)

    def send(self, task: str, members: list[Member], request: bytes) -> None:
        self._begin(task)
        for member in members:
            self._awaited = member
            member.channel.send(request, self._watch)

    def receive(self, task: str, members: list[Member]) -> list[Any]:
        """The items of all their replies, in order."""
        self._begin(task)
        replies = []
        for member in members:
            self._awaited = member
            replies.append(member.channel.receive(self._watch))
        return [item for reply in replies if reply for item in self._items(reply)]

    def require_running(self) -> None:
        if self._stopped:
            raise ClosedEnvironmentError(f"The vector env {self._stopped}. Make a new one.")
        if os.getpid() != self._owner:
            raise RuntimeError("A vector env works only in the process that made it.")

    def stop(self, reason: str = "is closed") -> None:
        self._stopped = self._stopped or reason
        self._finalize()

    def _begin(self, task: str) -> None:
        self.require_running()
        self._task, self._deadline = task, time.monotonic() + self._timeout

    def _items(self, reply: bytearray) -> list[Any]:
        kind, data = reply[:1], memoryview(reply)[1:]
        if kind == worker.ERROR:
            raise self.codec.loads(data)
        items: list[Any] = marshal.loads(data)
        return items if kind == worker.INFOS else [self.codec.loads(item) for item in items]

    def _watch(self) -> None:
        self.require_running()  # a signal handler may have closed it
        for member in self.members:
            if ending := _ending(member.process):
                self._fail(RuntimeError, member, f"{ending} during {self._task}")
        if time.monotonic() > self._deadline:
            self._awaited.process.kill()
            problem = f"did not finish {self._task} within the timeout of {self._timeout:g} s"
            self._fail(TimeoutError, self._awaited, problem)

    def _fail(self, kind: type[Exception], member: Member, problem: str) -> NoReturn:
        envs, last = member.envs, member.channel.current_env[0]
        names = f"envs {envs[0]} to {envs[-1]}" if len(envs) > 1 else f"env {envs[0]}"
        message = f"The worker for {names} {problem}"
        if self._task == "start":
            message += '. Unless workers are forked, a script needs `if __name__ == "__main__":`'
        elif last in envs and len(envs) > 1:
            message += f"; it was last in env {last}"
        self.stop(f"was closed by a failure ({message})")
        raise kind(f"{message}.")


def _start(process: Any) -> None:
    """With the collector off, so that none runs in a forked child before `worker.main`."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        process.start()
    finally:
        if was_enabled:
            gc.enable()


def _ending(process: Any) -> str:
    """How a process ended; empty while it runs."""
    if (code := process.exitcode) is None:
        try:  # where SIGCHLD is ignored, a child vanishes without a status
            if os.name == "posix":
                os.kill(process.pid, 0)
        except ProcessLookupError:
            return "ended"
        return ""
    if code >= 0:
        return f"exited with status {code}"
    names = {number.value: number.name for number in signal.Signals}
    hint = " (is memory running out?)" if names.get(-code) == "SIGKILL" else ""
    return f"was killed by {names.get(-code, f'signal {-code}')}{hint}"


def _stop(members: list[Member]) -> None:
    start = time.monotonic()
    try:
        limits = [_BUSY_SECONDS if member.channel.is_busy else _CLOSE_SECONDS for member in members]
        for member in members:
            member.channel.close()
        for member, limit in zip(members, limits, strict=True):
            # In short waits: `join` misses an exit while the worker's own child lives on.
            while not _ending(member.process) and time.monotonic() < start + limit:
                member.process.join(0.05)
    finally:
        for member in members:
            if not _ending(member.process):
                member.process.kill()
        for member in members:
            member.process.join()
            with contextlib.suppress(ValueError):  # raised if it left no status
                member.process.close()
        members.clear()
