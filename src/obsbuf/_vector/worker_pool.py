"""The worker processes, as the parent sees them: start, ask, watch, stop."""

import itertools
import marshal
import math
import multiprocessing
import multiprocessing.util
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError

from obsbuf._memory.blocks import UnsizedBlock
from obsbuf._memory.private import WORKER_NAME
from obsbuf._signals import HeldSignals, Stopwatch
from obsbuf._vector import worker
from obsbuf._vector.channel import ParentEnd, channel_memory, new_channels
from obsbuf._vector.codec import Codec
from obsbuf._vector.process import POLL_SECONDS, WorkerProcess, end

_START_SECONDS = 120  # the least time that a new interpreter gets for its imports
_CLOSE_SECONDS = 10  # for `env.close`, which may have a video to finish
_BUSY_SECONDS = 1  # for a worker that is still in a call which nobody awaits
_serials = itertools.count()


class WorkerHandle(NamedTuple):
    group: range
    envs: range
    channel: ParentEnd
    process: WorkerProcess


class WorkerPool:
    """Every wait watches all the workers and the deadline. If either fails, the pool stops."""

    def __init__(
        self,
        factories: Sequence[Callable[[], Any]],
        shares: list[tuple[range, range]],  # for each worker, its group's envs and its own
        context: Any,
        timeout: float | None,
    ) -> None:
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        self.workers: list[WorkerHandle] = []
        self.codec = Codec(forked=context.get_start_method() == "fork")
        self._owner = os.getpid()
        self._stopped = ""
        self._awaited: WorkerHandle
        self._task = "start"
        self._is_waiting = False
        self._ending = threading.RLock()  # a watchdog thread may close it during a call
        # This runs at exit before multiprocessing waits for its children, and never in a fork.
        multiprocessing.util.Finalize(self, _stop, (self.workers, self._ending), exitpriority=1)
        self.memories = {group: UnsizedBlock() for group in dict(shares)}  # for their exchanges

        channels, serial = new_channels(len(shares)), next(_serials)
        factories_of = [worker.Factories(factories[env] for env in envs) for _, envs in shares]
        try:
            for number, (group, envs) in enumerate(shares):
                place = channels, number, len(shares), group, self.memories[group], envs
                task = worker.Assignment(*place, factories_of[number], self.codec, serial)
                channel = ParentEnd(channel_memory(channels, number))
                with HeldSignals():
                    process = WorkerProcess(context, f"{WORKER_NAME}{number}", worker.main, task)
                    self.workers.append(WorkerHandle(group, envs, channel, process))
            self._timeout = max(timeout or math.inf, _START_SECONDS)
            for handle, each in zip(self.workers, factories_of, strict=True):
                self.send("start", [handle], self.codec.dumps(("start", (each.pickled,))))
            self.receive("start", self.workers)
            self._timeout = timeout or math.inf
        except BaseException:
            self.stop()
            raise

    def ask(self, task: str, method: str, *arguments: Any) -> list[Any]:
        """Call a method of every worker."""
        self.send(task, self.workers, self.codec.dumps((method, arguments)))
        return self.receive(task, self.workers)

    def send(self, task: str, workers: list[WorkerHandle], request: bytes) -> None:
        self._begin(task)
        try:
            self._is_waiting = True
            for handle in workers:
                self._awaited = handle
                handle.channel.send(request, self._watch)
        finally:
            self._is_waiting = False

    def receive(self, task: str, workers: list[WorkerHandle]) -> list[Any]:
        """The items of all their replies, in order."""
        self._begin(task)
        replies = []
        try:
            self._is_waiting = True
            for handle in workers:
                self._awaited = handle
                replies.append(handle.channel.receive(self._watch))
        finally:
            self._is_waiting = False
        return [item for reply in replies if reply for item in self._items(reply)]

    def require_running(self) -> None:
        self._require_open()
        if self._is_waiting:  # a new request would overwrite the reply
            raise AlreadyPendingCallError(
                f"A signal handler or another thread used the envs during {self._task}. Have it "
                "set a flag, and use them from the loop.",
                self._task,
            )

    def _require_open(self) -> None:
        if self._stopped or not self.workers:
            reason = self._stopped or "was closed, as the program is ending"
            raise ClosedEnvironmentError(f"The vector env {reason}. Make a new one.")
        if os.getpid() != self._owner:
            raise RuntimeError("A vector env works only in the process that made it.")

    def stop(self, reason: str = "is closed", seconds: float | None = None) -> None:
        """`seconds` is how long the workers get to close their envs, in place of the usual time."""
        self._stopped = self._stopped or reason
        if os.getpid() == self._owner:
            _stop(self.workers, self._ending, seconds)

    def _begin(self, task: str) -> None:
        self.require_running()
        self._task, self._stopwatch = task, Stopwatch(POLL_SECONDS)

    def _items(self, reply: bytearray) -> list[Any]:
        kind, data = reply[:1], memoryview(reply)[1:]
        if kind == worker.ERROR:
            raise self.codec.loads(data)
        items: list[Any] = marshal.loads(data)
        return items if kind == worker.INFOS else [self.codec.loads(item) for item in items]

    def _watch(self) -> None:
        with self._ending:
            self._require_open()  # a signal handler may have closed it
            for handle in self.workers:
                if ending := handle.process.ending():
                    self._fail(RuntimeError, handle, f"{ending} during {self._task}")
        if self._stopwatch.seconds() > self._timeout:
            self._awaited.process.kill()
            problem = f"did not finish {self._task} within the timeout of {self._timeout:g} s"
            self._fail(TimeoutError, self._awaited, problem)

    def _fail(self, kind: type[Exception], handle: WorkerHandle, problem: str) -> NoReturn:
        envs, last = handle.envs, handle.channel.current_env[0]
        names = f"envs {envs[0]} to {envs[-1]}" if len(envs) > 1 else f"env {envs[0]}"
        message = f"The worker for {names} {problem}"
        if self._task == "start":
            message += '. Unless workers are forked, a script needs `if __name__ == "__main__":`'
        elif last in envs and len(envs) > 1:
            message += f"; it was last in env {last}"
        self.stop(f"was closed by a failure ({message})")
        raise kind(f"{message}.")


def _stop(workers: list[WorkerHandle], lock: Any, seconds: float | None = None) -> None:
    """May be interrupted, and called again, from a signal handler too."""
    stopwatch = Stopwatch(POLL_SECONDS)
    with lock:
        try:
            limits = {
                handle.process: _BUSY_SECONDS if handle.channel.is_busy else _CLOSE_SECONDS
                for handle in workers
            }
            for handle in workers:
                handle.channel.close()
            for process, limit in limits.items():
                while stopwatch.seconds() < (limit if seconds is None else seconds):
                    with HeldSignals():
                        if process.ending(POLL_SECONDS):
                            break
        finally:
            with HeldSignals():
                end([handle.process for handle in workers])
                workers.clear()
