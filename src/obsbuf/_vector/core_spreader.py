"""Keeps the workers of a vector env on different cores, without pinning any.

To the scheduler, two workers on one core and their spinning parent on another is a fair spread,
but it doubles the time of a step.
"""

import contextlib
import os
import time

from obsbuf._core import native

_SOONEST, _LATEST = 0.001, 0.5  # seconds from one move to the next


class CoreSpreader:
    """`cores` is shared, and has the core that each worker was last seen on, plus one."""

    def __init__(self, cores: memoryview, number: int) -> None:
        self._cores, self._number, self._earlier = cores, number, cores[:number]
        self._pause, self._next_move = _SOONEST, 0.0

    def move_if_crowded(self) -> None:
        self._cores[self._number] = core = native.current_core() + 1
        if core and core in self._earlier and (now := time.monotonic()) >= self._next_move:
            # A scheduler that undoes each move at once knows of other work on that core.
            is_undone = now < self._next_move + self._pause
            self._pause = min(2 * self._pause, _LATEST) if is_undone else _SOONEST
            self._next_move = now + self._pause
            self._move()

    def _move(self) -> None:
        allowed = os.sched_getaffinity(0)
        if free := allowed.difference(core - 1 for core in self._cores):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, free)
                self._cores[self._number] = native.current_core() + 1
                os.sched_setaffinity(0, allowed)
