"""Living with signals: handlers that are put off, and timeouts that allow for a stopped job."""

import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

from obsbuf._core import native

_Handler = Callable[[int, FrameType | None], Any]
_NUMBERS = sorted(signal.valid_signals())


def python_handlers() -> dict[int, _Handler]:
    return {number: each for number in _NUMBERS if callable(each := signal.getsignal(number))}


class HeldSignals:
    """For work that must be neither interrupted nor entered twice.

    In the `with` block, Python's handlers run only in `handle`, and at the end. It runs them on the
    main thread alone, so on any other this does nothing.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, _Handler] = {}
        self._arrived: dict[int, FrameType | None] = {}
        self._holder = 0  # the process, while it holds them

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number, handler in python_handlers().items():
                if handler != self._note:
                    self._handlers[number] = handler
                    native.swap_handler(signal.signal, number, self._note)
            self._holder = os.getpid()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._holder = 0
            for number, handler in self._handlers.items():
                if signal.getsignal(number) == self._note:
                    native.swap_handler(signal.signal, number, handler)
        finally:
            self._run_handlers()

    def handle(self) -> None:
        """Run the handlers of the signals that have arrived. They may raise."""
        if self._arrived:
            try:
                self.__exit__()
            finally:
                self.__enter__()

    def _run_handlers(self) -> None:
        if self._arrived:
            frame = self._arrived.pop(number := next(iter(self._arrived)))
            try:
                self._handlers[number](number, frame)
            finally:
                self._run_handlers()

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._holder == os.getpid():
            self._arrived[number] = frame
        else:  # in a forked child, or left behind by an interrupt while handlers were swapped
            self._handlers[number](number, frame)


class Stopwatch:
    """For the timeout of a loop that reads it about every `poll` seconds.

    A far longer gap means that the job was stopped, or busy in a handler, and does not count.
    """

    def __init__(self, poll: float) -> None:
        self._longest_gap, self._seconds, self._read_at = 1.5 * poll, 0.0, time.monotonic()

    def seconds(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - before, self._longest_gap)
        return self._seconds
