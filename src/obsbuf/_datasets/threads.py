"""The threads that inflate, decode and compress. All three release the GIL.

A caller does whatever no helper has begun, so nothing depends on a helper: at exit none may start.
Only C's locks and queues are used. Those written in Python, as in `concurrent.futures` and
`Thread.start`, can stay locked for good after a `KeyboardInterrupt`.
"""

import _thread
import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from obsbuf._memory.limits import available_cores

_Item = TypeVar("_Item")
_MOST = 8  # each holds a few megabytes, and beyond this they wait for the GIL


class PoolTask(Generic[_Item]):
    """A call that is made once, by a helper or else by whoever asks for its result."""

    def __init__(self, call: Callable[[], _Item]) -> None:
        self._calls, self._running = [call], threading.Lock()
        self._error: Exception | None = None

    def start(self) -> "PoolTask[_Item]":
        tasks, count = _helpers_of(os.getpid())
        if count:
            tasks.put(self)
        return self

    def finish(self) -> None:
        with self._running:
            try:
                if self._calls:  # popped, since a finished task may stay queued for a while
                    self._result = self._calls.pop()()
            except Exception as error:
                self._error = error

    def result(self) -> _Item:
        self.finish()
        try:
            if self._error:
                raise self._error
            return self._result
        finally:
            self._error = None  # its traceback refers to this task, and may hold open files


@functools.cache
def _helpers_of(pid: int) -> tuple[SimpleQueue[PoolTask[Any]], int]:
    tasks: SimpleQueue[PoolTask[Any]] = SimpleQueue()

    def serve() -> None:
        while True:
            tasks.get().finish()

    count, most = 0, min(available_cores(), _MOST)
    with contextlib.suppress(RuntimeError):  # at exit, or at the limit on threads
        while count < most:
            _thread.start_new_thread(serve, ())
            count += 1
    return tasks, count


def spread(job: Callable[[_Item], object], items: Iterable[_Item]) -> None:
    """Do a job for each item, on this thread and on whichever others are free."""
    queue = deque(items)

    def work() -> None:
        try:
            while True:
                try:
                    item = queue.popleft()
                except IndexError:
                    return
                job(item)
        finally:
            queue.clear()

    count = len(queue) > 1 and min(_helpers_of(os.getpid())[1], len(queue))
    tasks = [PoolTask(work) for _ in range(count - 1)]
    try:
        for task in tasks:
            task.start()
        work()
        for task in tasks:
            task.result()
    except BaseException:  # no helper may go on writing to memory that the caller will use again
        queue.clear()
        for task in tasks:
            task.finish()
        raise
