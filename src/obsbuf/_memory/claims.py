"""Exclusive claims on numbered parts of a block, which the kernel drops when their holder dies."""

import os
import struct
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from obsbuf._memory.blocks import FileBlock

_LOCK = struct.Struct("hhqqi4x")  # struct flock
_GET_LOCK, _SET_LOCK = 36, 37  # F_OFD_GETLK and F_OFD_SETLK, which not every `fcntl` names

_opening = threading.RLock()  # so that no fork copies a descriptor that is not yet listed
_opened: weakref.WeakSet["Claim"] = weakref.WeakSet()


class Claim:
    """Locks on bytes of the block's file. They belong to an open file, so each claim opens one."""

    def __init__(self, block: FileBlock) -> None:
        self._block = block
        self._fd = -1
        self._close: Any = None
        self.is_held = False
        self.is_used = True  # if not, it is let go at a fork, so that the child can take it

    def take(self, numbers: Iterable[int]) -> int | None:
        """Take all of `numbers`, or none. Returns one that another claim has, or None."""
        if self._fd < 0:
            self._open()
        for start, count in _runs(numbers):
            try:
                _lock(self._fd, start, count)
            except (BlockingIOError, PermissionError):
                self.release()
                return max(start, _lock(self._fd, start, count, only_ask=True))
        self.is_held = True
        return None

    def release(self) -> None:
        self.is_held = False
        if self._fd >= 0:
            _unlock(self._fd)

    def _open(self) -> None:
        with _opening:
            self._fd = os.open(f"/proc/self/fd/{self._block.fd}", os.O_RDWR | os.O_CLOEXEC)
            self._close = weakref.finalize(self, _close, self._fd, os.getpid())
            self._close.atexit = False
            _opened.add(self)


def _lock(fd: int, start: int, count: int, *, only_ask: bool = False) -> int:
    """With `only_ask`, takes nothing, and returns where a lock that is in the way starts."""
    import fcntl

    command = _GET_LOCK if only_ask else _SET_LOCK
    answer = fcntl.fcntl(fd, command, _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, count, 0))
    return int(_LOCK.unpack(answer)[2])


def _unlock(fd: int) -> None:
    import fcntl

    fcntl.fcntl(fd, _SET_LOCK, _LOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0))


def _close(fd: int, opener: int) -> None:
    if os.getpid() == opener:  # a child that was just forked may not have closed its copy yet
        _unlock(fd)
    os.close(fd)


def _runs(numbers: Iterable[int]) -> list[list[int]]:
    if isinstance(numbers, range) and numbers.step == 1 and numbers:
        return [[numbers.start, len(numbers)]]
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if not runs or sum(runs[-1]) != number:
            runs.append([number, 0])
        runs[-1][1] += 1
    return runs


def _before_fork() -> None:
    _opening.acquire()
    for claim in _opened:
        if not claim.is_used:
            claim.release()


def _in_child() -> None:
    """Its copies of the descriptors would keep the locks after their holder had died."""
    for claim in _opened:
        claim._close()
        claim._fd, claim.is_held = -1, False
    _opened.clear()
    _opening.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_opening.release, after_in_child=_in_child
    )
