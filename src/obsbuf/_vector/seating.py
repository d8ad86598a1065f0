"""Keeps the workers of a vector env on different cores, without pinning any.

To the scheduler, two workers on one core and their spinning parent on another is a fair spread,
but it doubles the time of a step.
"""

import contextlib
import os
import time

from obsbuf._core import native

_SOONEST, _LATEST = 0.002, 1.0  # seconds from one look to the next


class Seat:
    """`cores` is shared, and has the core that each worker was last seen on, plus one."""

    def __init__(self, cores: memoryview, number: int) -> None:
        self._cores, self._number = cores, number
        self._pause, self._next_look = _SOONEST, 0.0

    def look_around(self) -> None:
        if (now := time.monotonic()) < self._next_look:
            return
        self._cores[self._number] = core = native.current_core() + 1
        moved = core and core in self._cores[: self._number] and self._move()
        # A scheduler that keeps undoing the move knows of other work on that core.
        self._pause = min(4 * self._pause, _LATEST) if moved else max(self._pause / 2, _SOONEST)
        self._next_look = now + self._pause

    def _move(self) -> bool:
        allowed = os.sched_getaffinity(0)
        if free := allowed.difference(core - 1 for core in self._cores):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, free)
                os.sched_setaffinity(0, allowed)
            self._cores[self._number] = native.current_core() + 1
        return bool(free)
