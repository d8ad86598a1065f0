"""Runners in the caller's own process, one for each group."""

import multiprocessing.util
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from obsbuf._vector.codec import LocalCodec
from obsbuf._vector.generators import CallersGenerators
from obsbuf._vector.pool import Handle, Pool, Shares
from obsbuf._vector.runner import Runner


@dataclass(eq=False)
class LocalHandle(Handle):
    runner: Runner
    reply: Any = None  # its items, or what it raised
    sent_at: int = 0


class LocalPool(Pool[LocalHandle]):
    """The envs run in `send`. What they raise waits for `receive`, as it does with workers."""

    def __init__(self, factories: Sequence[Callable[[], Any]], shares: Shares) -> None:
        super().__init__(shares)
        self.codec = LocalCodec()
        multiprocessing.util.Finalize(self, _close, (self.workers,), exitpriority=1)
        built: set[int] = set()
        for group, envs in shares:
            runner = Runner(group, envs, self.memories[group], self.codec, [-1])
            runner.built = built
            runner.start([factories[env] for env in envs], CallersGenerators())
            self.workers.append(LocalHandle(group, envs, runner))

    def request(self, method: str, *arguments: Any) -> Any:
        if method == "attach" or (method == "step" and len(arguments) == 1):  # nothing to change
            return method, arguments
        return method, self.codec.loads(self.codec.dumps(arguments))

    def send(self, task: str, workers: list[LocalHandle], request: Any) -> None:
        self._task = task
        for handle in workers:
            handle.sent_at = time.perf_counter_ns()
            try:
                self._is_waiting = True
                handle.reply = handle.runner.run(*request)
            except Exception as error:
                env = handle.runner.current_env[0]
                handle.reply = self.codec.loads(self.codec.dumps_error(error, env))
            finally:
                self._is_waiting = False

    def receive(self, task: str, workers: list[LocalHandle]) -> list[Any]:
        if self._stopped:  # by a signal handler, while the envs ran
            self._require_open()
        items = []
        for handle in workers:
            reply, handle.reply = handle.reply, None
            if type(reply) is not list:
                try:
                    raise reply
                finally:
                    del reply  # or its traceback would keep the envs from being dropped
            items += reply
        return items

    def step(self, workers: list[LocalHandle], arguments: tuple[Any, ...]) -> list[Any]:
        """With no reply to keep for later, this takes less than a cheap env's step."""
        if len(arguments) > 1:
            return super().step(workers, arguments)
        runner = workers[0].runner
        try:
            self._task, self._is_waiting = "step", True
            reports = runner.step(arguments[0])
        except Exception as error:
            if self._stopped:  # by a signal handler, which took the envs away
                self._require_open()
            self.codec.dumps_error(error, runner.current_env[0])  # which makes it name the env
            raise
        finally:
            self._is_waiting = False
        if self._stopped:
            self._require_open()
        return reports

    def first_ready(self, groups: dict[int, list[LocalHandle]], timeout: float | None) -> int:
        return min(groups, key=lambda number: groups[number][0].sent_at)

    def _end(self, seconds: float | None) -> None:
        _close(self.workers)


def _close(workers: list[LocalHandle]) -> None:
    for handle in workers:
        handle.runner.close()
    workers.clear()
