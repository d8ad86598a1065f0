"""Batches that are gathered and copied behind the caller."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from obsbuf._buffers.batch import Batch
from obsbuf._device.transfer import Delivery

_AHEAD = 2  # so that one batch is gathered while the one before it crosses the bus


def prefetched(
    order: Callable[[Executor, bool], Delivery], wrap: Callable[[list[Any]], Batch]
) -> Iterator[Batch]:
    """`order` starts a batch in an executor, and is told whether to leave the caller a core."""
    executor = ThreadPoolExecutor(1, "obsbuf-prefetch")
    coming: deque[Delivery] = deque()
    is_busy = False
    try:
        while True:
            while len(coming) <= _AHEAD:
                coming.append(order(executor, is_busy))
            batch = [wrap(coming.popleft()())]  # in a list, so as not to hold it below
            wall, cpu = time.perf_counter(), time.thread_time()
            yield batch.pop()
            # A caller that computes needs a core: sharing it stalls both for whole slices.
            is_busy = time.thread_time() - cpu > (time.perf_counter() - wall) / 4
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
