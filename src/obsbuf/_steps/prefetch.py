"""Batches that are gathered and copied behind the caller."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator

from obsbuf._steps.batch import Batch
from obsbuf._steps.errors import NothingToDraw
from obsbuf._steps.source import LaterBatch
from obsbuf._threads import Background

_AHEAD = 2  # so that one batch is gathered while the one before it crosses the bus

_Order = Callable[[Background, bool], LaterBatch]


class Prefetcher(Iterator[Batch]):
    """No generator, as an error or Ctrl-C would exhaust one, and the next loop would end at once.

    `order` starts a batch in the background, and is told whether to leave the caller a core.
    """

    def __init__(self, order: _Order) -> None:
        self._order: _Order | None = order
        self._coming: deque[LaterBatch] = deque()
        self._background: Background | None = None
        self._pid = 0
        self._returned_at = -math.inf, 0.0  # by the clock, and in CPU time

    def __next__(self) -> Batch:
        if self._order is None:
            raise StopIteration
        if self._background is None:
            self._pid, self._background = os.getpid(), Background("obsbuf-prefetch")
        if os.getpid() != self._pid:
            raise RuntimeError("A forked child has no prefetch thread: call `prefetch` in it.")
        # A caller that computes needs a core: sharing it stalls both for whole slices.
        wall, cpu = self._returned_at
        is_busy = time.thread_time() - cpu > (time.perf_counter() - wall) / 4
        try:
            while len(self._coming) <= _AHEAD:
                self._coming.append(self._order(self._background, is_busy))
        except NothingToDraw:
            if not self._coming:
                raise
        batch = self._coming.popleft()()
        self._returned_at = time.perf_counter(), time.thread_time()
        return batch

    def close(self) -> None:
        """Stop the thread now. Dropping the iterator does the same."""
        self._order = self._background = None
        self._coming.clear()
