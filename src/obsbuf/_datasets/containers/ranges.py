"""Reads ranges of bytes from files that must not change, and keeps what is costly to make again.

No file stays open and no position is shared, so threads and forks need nothing of their own.
"""

import os
from collections import OrderedDict
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.text_files import LFS_ADVICE, LFS_START, regular_file
from obsbuf._threads import fork_safe_lock

_ENTRY_BYTES = 400  # a key, an array's header and their place in the dict


class File:
    """A file as it was when the dataset was opened."""

    __slots__ = ("modified", "path", "size")

    def __init__(self, path: str, size: int, modified: int) -> None:
        self.path, self.size, self.modified = path, size, modified

    @classmethod
    def at(cls, path: Path) -> "File":
        status = regular_file(path)
        file = cls(str(path), status.st_size, status.st_mtime_ns)
        file.refuse_pointer()
        return file

    def refuse_pointer(self) -> None:
        if self.read(0, len(LFS_START)) == LFS_START:
            raise self.error(LFS_ADVICE)

    def read(self, start: int, stop: int) -> bytes:
        """As a slice: shorter where the file ends first."""
        start, stop = min(start, self.size), min(stop, self.size)
        try:
            handle = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                data, status = os.pread(handle, stop - start, start), os.fstat(handle)
            finally:
                os.close(handle)
        except FileNotFoundError:
            raise self.error("has changed since it was opened: it is gone.") from None
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}.") from None
        self._compare(status)  # afterwards, so that a change during the read is seen
        if len(data) != stop - start:
            raise self.error("is truncated. Copy it again.")
        return data

    def error(self, text: str) -> DemoError:
        return DemoError(f"{shown(self.path)} {text}")

    def _compare(self, status: os.stat_result) -> None:
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise self.error("has changed since it was opened. Open it again.")


class Cache:
    """Keeps the values that were used last, up to a number of bytes."""

    def __init__(self, room: int) -> None:
        self.room, self._used, self._lock = room, 0, fork_safe_lock()
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Any, size: int) -> None:
        with self._lock:
            self.drop(key)
            if (size := size + _ENTRY_BYTES) <= self.room:
                self._entries[key], self._used = (value, size), self._used + size
            while self._entries and self._used > self.room:
                self._used -= self._entries.popitem(last=False)[1][1]

    def drop(self, key: Hashable) -> None:
        with self._lock:
            self._used -= self._entries.pop(key, (None, 0))[1]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._used = 0
