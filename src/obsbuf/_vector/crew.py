"""The worker processes, as the parent sees them: start, ask, watch, stop."""

import marshal
import math
import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import cloudpickle
from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector.utils import CloudpickleWrapper

from obsbuf._memory.blocks import shared_block
from obsbuf._vector import worker
from obsbuf._vector.channel import CHANNEL_BYTES, ParentEnd

_START_SECONDS = 120  # the least time that a new interpreter gets for its imports
_CLOSE_SECONDS = 10  # for `env.close`, which may have a video to finish
_BUSY_SECONDS = 1  # for a worker that is still in a call which nobody awaits


class Member(NamedTuple):
    rows: range
    channel: ParentEnd
    process: Any


class Crew:
    """Every wait watches all the workers and the deadline. If either fails, the crew stops."""

    def __init__(
        self,
        factories: Sequence[Callable[[], Any]],
        shares: list[range],
        context: Any,
        timeout: float | None,
    ) -> None:
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        self.members: list[Member] = []
        self._timeout = math.inf if timeout is None else timeout
        self._owner = os.getpid()
        self._stopped = ""
        self._interrupted = False
        self._awaited: Member
        # This runs at exit before multiprocessing waits for its children, and never in a fork.
        self._finalize = multiprocessing.util.Finalize(self, _stop, (self.members,), exitpriority=1)

        channels = shared_block(len(shares) * CHANNEL_BYTES)
        try:
            for number, rows in enumerate(shares):
                mine = CloudpickleWrapper([factories[row] for row in rows])  # type: ignore[arg-type]
                process = context.Process(
                    target=worker.main,
                    args=(channels, number, rows, mine, self._owner),
                    name=f"obsbuf-worker-{number}",
                    daemon=True,
                )
                process.start()
                memory = memoryview(channels.mapping)[number * CHANNEL_BYTES :][:CHANNEL_BYTES]
                self.members.append(Member(rows, ParentEnd(memory), process))
            self._timeout, timeout = max(self._timeout, _START_SECONDS), self._timeout
            self.ask("greet", task="start")
            self._timeout = timeout
        except BaseException:
            self.stop()
            raise

    def ask(self, method: str, *arguments: Any, task: str = "") -> list[Any]:
        """Call a method of every worker."""
        request = cloudpickle.dumps((method, arguments))
        return self.exchange(task or method, [request] * len(self.members))

    def exchange(self, task: str, requests: list[bytes]) -> list[Any]:
        """Send each worker its request, and return the items of all replies in order."""
        self.require_running()
        self._task, self._deadline = task, time.monotonic() + self._timeout
        recovering, self._interrupted = self._interrupted, True
        for member, request in zip(self.members, requests, strict=True):
            self._awaited = member
            if recovering:
                member.channel.recover(self._watch)
            member.channel.send(request, self._watch)
        replies = []
        for member in self.members:
            self._awaited = member
            replies.append(member.channel.receive(self._watch))
        self._interrupted = False
        return [item for reply in replies if reply for item in _items(reply)]

    def require_running(self) -> None:
        if self._stopped:
            raise ClosedEnvironmentError(f"The vector env {self._stopped}. Make a new one.")
        if os.getpid() != self._owner:
            raise RuntimeError("A vector env works only in the process that made it.")

    def stop(self, reason: str = "is closed") -> None:
        self._stopped = self._stopped or reason
        self._finalize()

    def _watch(self) -> None:
        for member in self.members:
            if (code := member.process.exitcode) is not None:
                self._fail(RuntimeError, member, f"{_ending(code)} during {self._task}")
        if time.monotonic() > self._deadline:
            self._awaited.process.kill()
            problem = f"did not finish {self._task} within the timeout of {self._timeout:g} s"
            self._fail(TimeoutError, self._awaited, problem)

    def _fail(self, kind: type[Exception], member: Member, problem: str) -> NoReturn:
        rows, row = member.rows, member.channel.current_env[0]
        envs = f"envs {rows[0]} to {rows[-1]}" if len(rows) > 1 else f"env {rows[0]}"
        message = f"The worker for {envs} {problem}"
        if self._task == "start":
            message += '. Unless workers are forked, a script needs `if __name__ == "__main__":`'
        elif row in rows and len(rows) > 1:
            message += f"; it was last in env {row}"
        self.stop(f"was closed by a failure ({message})")
        raise kind(f"{message}.")


def _items(reply: bytearray) -> list[Any]:
    kind, data = reply[:1], memoryview(reply)[1:]
    if kind == worker.ERROR:
        raise pickle.loads(data)
    items: list[Any] = marshal.loads(data)
    return items if kind == worker.INFOS else [pickle.loads(item) for item in items]


def _ending(code: int) -> str:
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
            while member.process.exitcode is None and time.monotonic() < start + limit:
                member.process.join(0.05)
    finally:
        for member in members:
            member.process.kill()
        for member in members:
            member.process.join()
            member.process.close()
        members.clear()
