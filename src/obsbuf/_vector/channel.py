"""Requests and replies between the parent and one worker, in shared memory.

The two sides take turns: the parent posts a request counter and the worker answers with the same
number. A message of any size goes through as pieces, one for each turn, so that no side ever
blocks anywhere but in a wait with a deadline.
"""

import math
import struct
import time
from collections.abc import Callable
from typing import Any

from obsbuf._core import native
from obsbuf._memory.blocks import SharedBlock, shared_block
from obsbuf._signals import Stopwatch
from obsbuf._vector.process import POLL_SECONDS

CHANNEL_BYTES = 1 << 18
# Waking from sleep can cost more than a cheap step. So a side spins first, for as long as a
# wait may take while it is still worth it, but barely at all if its last wait took longer.
_LONG_SPIN, _SHORT_SPIN = 1e-3, 20e-6
_HEADER = struct.Struct("QQ")  # a message's length, and where in it this piece starts
_DATA = 256
_PIECE_BYTES = CHANNEL_BYTES - _DATA
_WORD = 0xFFFFFFFF
_BELL_BYTES = 64


def new_channels(count: int) -> SharedBlock:
    """A channel for each worker, then the bell, then an integer for each worker."""
    return shared_block(count * (CHANNEL_BYTES + 4) + _BELL_BYTES)


def cores_memory(channels: SharedBlock, count: int) -> memoryview:
    start = count * CHANNEL_BYTES + _BELL_BYTES
    return memoryview(channels.mapping)[start : start + 4 * count].cast("i")


def channel_memory(channels: SharedBlock, number: int) -> memoryview:
    return memoryview(channels.mapping)[number * CHANNEL_BYTES : (number + 1) * CHANNEL_BYTES]


class _Waiter:
    _spin = _LONG_SPIN

    def _wait(self, counter: memoryview, seen: int, nap: float, on_idle: Callable[[], Any]) -> int:
        """Until the counter changes, or `on_idle` returns something true."""
        start, spin = time.perf_counter(), min(self._spin, nap)
        while (value := native.wait(counter, seen, spin, nap)) == seen and not on_idle():
            spin = 0
        self._spin = _LONG_SPIN if time.perf_counter() - start < _LONG_SPIN else _SHORT_SPIN
        return value


class Bell(_Waiter):
    """Workers ring it after their replies, so that the parent can sleep until any has one."""

    def __init__(self, channels: SharedBlock, count: int, number: int = 0) -> None:
        self._counter = memoryview(channels.mapping)[count * CHANNEL_BYTES :][:8]
        self._count, self._value = count, number

    def ring(self) -> None:
        self._value += self._count  # which no other worker posts, so the counter always changes
        native.post(self._counter, self._value & _WORD)

    def read(self) -> int:
        return native.load(self._counter)

    def wait(self, seen: int, seconds: float) -> None:
        self._wait(self._counter, seen, seconds, lambda: True)


class _End(_Waiter):
    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        # A cache line apart, as each has another writer.
        self._requests, self._replies = memory[0:8], memory[64:72]
        self._closing = memory[8:9]
        self._replied_at = memory[72:80].cast("d")  # on a clock that all processes share
        self.current_env = memory[128:136].cast("q")  # for the error if the worker hangs or dies

    def _put(self, message: bytes, start: int) -> None:
        piece = message[start : start + _PIECE_BYTES]
        _HEADER.pack_into(self._memory, _DATA - _HEADER.size, len(message), start)
        self._memory[_DATA : _DATA + len(piece)] = piece

    def _get(self, received: bytearray) -> int:
        """Add the piece to its message, which a first piece begins anew. Returns the full size."""
        size, start = _HEADER.unpack_from(self._memory, _DATA - _HEADER.size)
        received[start:] = self._memory[_DATA : _DATA + min(size - start, _PIECE_BYTES)]
        return int(size)


class ParentEnd(_End):
    """`on_idle` is called between sleeps, and raises to give up."""

    def __init__(self, memory: memoryview) -> None:
        """Before its worker starts. An earlier one may have used the memory."""
        memory[:_DATA] = bytes(_DATA)
        super().__init__(memory)
        self.current_env[0] = -1
        self.stopwatch = Stopwatch(POLL_SECONDS)  # since the worker's turn began
        self._turn, self._unfinished = 0, False

    def send(self, request: bytes, on_idle: Callable[[], None]) -> None:
        if self._unfinished:  # the last exchange was interrupted, at any point: wait it out
            self._turn = native.load(self._requests)
            self._await_reply(on_idle)
        self._unfinished = True
        for start in range(0, len(request), _PIECE_BYTES):
            if start:
                self._await_reply(on_idle)
            self._put(request, start)
            self._post()

    def receive(self, on_idle: Callable[[], None]) -> bytearray:
        reply = bytearray()
        self._await_reply(on_idle)
        while self._get(reply) > len(reply):
            self._put(b"", 0)  # asks for the next piece
            self._post()
            self._await_reply(on_idle)
        self._unfinished = False
        return reply

    @property
    def is_busy(self) -> bool:
        return native.load(self._requests) != native.load(self._replies)

    def ready_since(self) -> float:
        return self._replied_at[0] if native.load(self._replies) == self._turn else math.inf

    def close(self) -> None:
        self._closing[0] = 1
        self._post()

    def _post(self) -> None:
        self.stopwatch = Stopwatch(POLL_SECONDS)
        self._turn = (native.load(self._requests) + 1) & _WORD
        native.post(self._requests, self._turn)

    def _await_reply(self, on_idle: Callable[[], None]) -> None:
        self._wait(self._replies, (self._turn - 1) & _WORD, POLL_SECONDS, on_idle)


class WorkerEnd(_End):
    def serve(self, answer: Callable[[bytearray], bytes], between: Callable[[], None]) -> None:
        """Answer requests until the parent closes the channel."""
        turn, start, request, reply = 0, 0, bytearray(), b""
        while True:
            turn = self._wait(self._requests, turn, 3600, lambda: None)
            if self._closing[0]:
                return
            if size := self._get(request):
                start, reply = 0, answer(request) if len(request) == size else b""
            else:
                start += _PIECE_BYTES
            self._put(reply, start)
            self._replied_at[0] = time.perf_counter()
            native.post(self._replies, turn)
            between()
