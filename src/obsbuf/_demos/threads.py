"""The threads that inflate, decode and compress. All three release the GIL."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from obsbuf._memory.limits import available_cores

_Item = TypeVar("_Item")
_MOST = 8  # each holds a few megabytes, and beyond this they wait for the GIL
_this_thread = threading.local()


@functools.cache
def _threads_of(pid: int) -> tuple[ThreadPoolExecutor, int]:
    count = min(available_cores(), _MOST)
    return ThreadPoolExecutor(count, "obsbuf-demos"), count


def pool() -> ThreadPoolExecutor:
    return _threads_of(os.getpid())[0]


def spread(job: Callable[[_Item], object], items: Iterable[_Item]) -> None:
    """Do a job for each item, on this thread and on whichever others are free."""
    # A cancelled helper stays queued in the pool for a while, so `work` must not hold `job`.
    queue = deque((job, item) for item in items)
    is_nested = getattr(_this_thread, "is_busy", False)

    def work() -> None:
        _this_thread.is_busy = True
        try:
            while True:
                try:
                    run, item = queue.popleft()
                except IndexError:
                    return
                run(item)
        finally:
            queue.clear()
            _this_thread.is_busy = is_nested

    executor, count = _threads_of(os.getpid())
    helpers = [executor.submit(work) for _ in range(0 if is_nested else min(count, len(queue)) - 1)]
    try:
        work()
    finally:
        wait(started := [helper for helper in helpers if not helper.cancel()])
    for helper in started:
        helper.result()
