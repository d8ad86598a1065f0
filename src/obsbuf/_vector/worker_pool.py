"""The worker processes, as the parent sees them: start, ask, watch, replace, stop."""

import itertools
import marshal
import math
import multiprocessing
import multiprocessing.util
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from obsbuf._memory.private import WORKER_NAME
from obsbuf._signals import HeldSignals, Stopwatch
from obsbuf._vector import generators, worker
from obsbuf._vector.channel import Bell, ParentEnd, channel_memory, new_channels
from obsbuf._vector.codec import PickleCodec
from obsbuf._vector.pool import Handle, Pool, Shares
from obsbuf._vector.process import POLL_SECONDS, WorkerProcess, end
from obsbuf._vector.result_slots import sparing_slots

_START_SECONDS = 120  # the least time that a new interpreter gets for its imports
_CLOSE_SECONDS = 10  # for `env.close`, which may have a video to finish
_BUSY_SECONDS = 1  # for a worker that is still in a call which nobody awaits
_serials = itertools.count()


@dataclass(eq=False)
class WorkerHandle(Handle):
    """It stays the same when its worker is replaced."""

    channel: ParentEnd
    process: WorkerProcess
    generation: int = 0
    task: str = "start"  # the last that it was sent
    loss: Exception | None = None

    def ready_since(self) -> float:
        return -math.inf if self.loss else self.channel.ready_since()


class _AwaitedIsLost(Exception):
    pass


class WorkerPool(Pool[WorkerHandle]):
    """Every wait watches all the workers, for one that has died or is past the timeout."""

    def __init__(
        self,
        factories: Sequence[Callable[[], Any]],
        shares: Shares,
        context: Any,
        timeout: float | None,
        keeps_errors: bool,
    ) -> None:
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        super().__init__(shares)
        forked = context.get_start_method() == "fork"
        self.codec = PickleCodec(forked=forked, keeps_errors=keeps_errors)
        self._factories, self._shares, self._context = factories, shares, context
        self._timeout = timeout or math.inf
        self._survives = False
        self._awaited: WorkerHandle | None = None
        self._watched_at = 0.0
        self._ending = threading.RLock()  # a watchdog thread may close it during a call
        # This runs at exit before multiprocessing waits for its children, and never in a fork.
        multiprocessing.util.Finalize(self, _stop, (self.workers, self._ending), exitpriority=1)

        self._channels = new_channels(len(shares))
        self._bell = Bell(self._channels, len(shares))
        self._entropy, self._serial = generators.entropy(), next(_serials)
        try:
            starts = []
            for number, share in enumerate(shares):
                with HeldSignals():
                    channel, process, start = self._launch(number, 0)
                    self.workers.append(WorkerHandle(*share, channel, process))
                starts.append(start)
            self.ask_each("start", starts)
        except BaseException:
            self.stop()
            raise

    def request(self, method: str, *arguments: Any) -> Any:
        if method == "step" and len(arguments) == 1:
            return worker.STEP + bytes(arguments)
        return self.codec.dumps((method, arguments))

    def send(self, task: str, workers: list[WorkerHandle], request: bytes) -> None:
        self.require_running()
        try:
            self._task, self._is_waiting = task, True
            for handle in workers:
                try:
                    if not handle.loss:
                        self._awaited = handle
                        handle.channel.send(request, self._watch)
                        handle.task = task
                except _AwaitedIsLost:
                    pass
        finally:
            self._is_waiting, self._awaited = False, None

    def receive(self, task: str, workers: list[WorkerHandle]) -> list[Any]:
        self.require_running()
        replies = []
        try:
            self._task, self._is_waiting = task, True
            for handle in workers:
                try:
                    if not handle.loss:
                        self._awaited = handle
                        replies.append(handle.channel.receive(self._watch))
                except _AwaitedIsLost:
                    pass
        finally:
            self._is_waiting, self._awaited = False, None
        return [item for reply in replies if reply for item in self._items(reply)]

    def step(self, workers: list[WorkerHandle], arguments: tuple[Any, ...]) -> list[Any]:
        if len(arguments) > 1:
            return super().step(workers, arguments)
        self.send("step", workers, worker.STEP + bytes(arguments) + worker.QUIET)
        return self.receive("step", workers)

    def first_ready(
        self, groups: dict[int, list[WorkerHandle]], timeout: float | None
    ) -> int | None:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        try:
            self._task, self._is_waiting = "step", True
            while True:
                seen = self._bell.read()
                # By the clock, or a hung worker would go unseen while others are always ready.
                if (now := time.monotonic()) - self._watched_at > POLL_SECONDS / 2:
                    self._watch()
                since, first = min(
                    (max(map(WorkerHandle.ready_since, handles)), number)
                    for number, handles in groups.items()
                )
                if since < math.inf:
                    return first
                if now >= deadline:
                    return None
                self._bell.wait(seen, min(POLL_SECONDS, deadline - now))
        finally:
            self._is_waiting = False

    def survive_losses(self) -> None:
        self._survives = True

    def losses(self, workers: list[WorkerHandle]) -> list[tuple[WorkerHandle, Exception, int]]:
        return [(each, each.loss, each.channel.current_env[0]) for each in workers if each.loss]

    def replace(self, handle: WorkerHandle, attach: Any) -> None:
        try:
            with HeldSignals(), self._ending, sparing_slots():
                self._require_open()
                end([handle.process])
                handle.generation += 1
                number = self.workers.index(handle)
                handle.channel, handle.process, start = self._launch(number, handle.generation)
                handle.loss = None
            for request in (start, attach):
                self.send("start", [handle], request)
                self.receive("start", [handle])
        except BaseException:
            with self._ending:
                handle.process.kill()  # half set up, it is of no use; dead, it is replaced again
            raise

    def _launch(self, number: int, generation: int) -> tuple[ParentEnd, WorkerProcess, bytes]:
        """With signals held. Also returns the first request to send."""
        group, envs = self._shares[number]
        factories = worker.Factories(self._factories[env] for env in envs)
        place = self._channels, number, len(self._shares), group, self.memories[group], envs
        identity = self._serial, generation
        task = worker.Assignment(*place, factories, self.codec, self._entropy, identity)
        channel = ParentEnd(channel_memory(self._channels, number))
        process = WorkerProcess(self._context, f"{WORKER_NAME}{number}", worker.main, task)
        return channel, process, self.request("start", factories.pickled)

    def _end(self, seconds: float | None) -> None:
        _stop(self.workers, self._ending, seconds)
        vars(self).pop("_channels", None)
        if not self._is_waiting:
            vars(self).pop("_bell", None)

    def _items(self, reply: bytearray) -> list[Any]:
        kind, data = reply[:1], memoryview(reply)[1:]
        if kind == worker.ERROR:
            raise self.codec.loads(data)
        items: list[Any] = marshal.loads(data)
        return items

    def _watch(self) -> None:
        self._watched_at = time.monotonic()
        with self._ending:
            self._require_open()  # a signal handler may have closed it
            for handle in self.workers:
                if not handle.loss:
                    self._examine(handle)
        if self._awaited and self._awaited.loss:
            raise _AwaitedIsLost

    def _examine(self, handle: WorkerHandle) -> None:
        limit = max(self._timeout, _START_SECONDS) if handle.task == "start" else self._timeout
        if ending := handle.process.ending():
            task = handle.task if handle.channel.is_busy else self._task
            self._lose(handle, RuntimeError, f"{ending} during {task}")
        elif handle.channel.stopwatch.seconds() > limit and handle.channel.is_busy:
            handle.process.kill()
            problem = f"did not finish {handle.task} within the timeout of {limit:g} s"
            self._lose(handle, TimeoutError, problem)

    def _lose(self, handle: WorkerHandle, kind: type[Exception], problem: str) -> None:
        envs, last = handle.envs, handle.channel.current_env[0]
        names = f"envs {envs[0]} to {envs[-1]}" if len(envs) > 1 else f"env {envs[0]}"
        message = f"The worker for {names} {problem}"
        if self._task == "start" and not self._survives:
            message += '. Unless workers are forked, a script needs `if __name__ == "__main__":`'
        elif last in envs and len(envs) > 1:
            message += f"; it was last in env {last}"
        if not self._survives:
            self.stop(f"was closed by a failure ({message})")
            raise kind(f"{message}.")
        handle.loss = kind(f"{message}.")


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
