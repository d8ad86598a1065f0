"""The threads that inflate, decode and compress. All three release the GIL.

A caller does whatever no helper has begun, so nothing depends on a helper: at exit none may start.
`Thread.start` is not used, as a `KeyboardInterrupt` can leave its lock held for good.
"""

import _thread
import contextlib
import functools
import os
from collections import deque
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Any, TypeVar

from obsbuf._memory.limits import available_cores
from obsbuf._threads import Task

_Item = TypeVar("_Item")
_MOST = 8  # each holds a few megabytes, and beyond this they wait for the GIL


def offer(task: Task[Any]) -> None:
    """Let a helper run it, if one is free before the caller does."""
    tasks, count = _helpers_of(os.getpid())
    if count:
        tasks.put(task)


@functools.cache
def _helpers_of(pid: int) -> tuple[SimpleQueue[Task[Any]], int]:
    tasks: SimpleQueue[Task[Any]] = SimpleQueue()

    def serve() -> None:
        while True:
            tasks.get().run()

    count, most = 0, min(available_cores(), _MOST)
    with contextlib.suppress(RuntimeError):  # at exit, or at the limit on threads
        while count < most:
            _thread.start_new_thread(serve, ())
            count += 1
    return tasks, count


def run_in_parallel(job: Callable[[_Item], object], items: Iterable[_Item]) -> None:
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
    tasks = [Task(work) for _ in range(count - 1)]
    try:
        for task in tasks:
            offer(task)
        work()
        for task in tasks:
            task.run()
            task.result()
    except BaseException:  # no helper may go on writing to memory that the caller will use again
        queue.clear()
        for task in tasks:
            task.run()
        raise
