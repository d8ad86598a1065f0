"""Containers that are a folder of many files, and what a process keeps open of those."""

import functools
import os
import stat
import threading
import weakref
import zlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from obsbuf._datasets.containers.base import Container, Handles, member
from obsbuf._datasets.containers.ranges import File
from obsbuf._datasets.errors import DemoError, shown

_KEPT_BYTES = 64 << 20
OPEN_FILE_BYTES = _KEPT_BYTES // 64  # the least that an open file counts for, which bounds them


class Folder(Container):
    """Its stamp covers every file that `read_tree` asked for."""

    def __init__(self, path: Path, handles: Handles) -> None:
        super().__init__(path, handles)
        self.allow_external = False
        self._checksum, self._checked_folders = 0, set[str]()

    def file(self, name: str) -> "Member":
        """A regular file that is inside the folder."""
        above, path = os.path.dirname(name), f"{self.path}/{name}"  # noqa: PTH120  (Path is slow)
        if above not in self._checked_folders or "\0" in name or os.path.islink(path):  # noqa: PTH114
            member(self.path, name, allow_external=self.allow_external)
            member(self.path, above, allow_external=self.allow_external)
            self._checked_folders.add(above)
        file = Member(self, name)
        self._checksum = zlib.crc32(b"%d %d" % (file.size, file.modified), self._checksum)
        return file

    def text_file(self, name: str) -> Path:
        return Path(self.file(name).path)

    def has(self, name: str) -> bool:
        return os.path.lexists(f"{self.path}/{name}")

    def stamp(self) -> tuple[int, ...]:
        return ()

    def record_stamp(self) -> None:
        """For `read_tree` to call last, so that a copy in another process can compare."""
        self._handles.stamps[self.path / "*"] = (self._checksum,)

    def open_file(self) -> Any:
        lease = threading.Event()  # any object: `Handles` drops it to close the folder
        weakref.finalize(lease, lambda: kept().drop(self)).atexit = False
        return lease


class Member(File):
    """A file of a `Folder`, which a library reads."""

    __slots__ = ("folder", "name")

    def __init__(self, folder: Folder, name: str) -> None:
        self.folder, self.name, self.path = folder, name, f"{folder.path}/{name}"
        status = self._status()
        super().__init__(self.path, status.st_size, status.st_mtime_ns)

    def check(self) -> None:
        """To call before each read."""
        self.folder.handle()
        self._compare(self._status())

    def unreadable(self, kind: str, cause: object) -> DemoError:
        """For when a library refuses it."""
        try:
            self.refuse_pointer()
        except DemoError as error:
            return error
        reason = shown(str(cause).strip().rstrip("."))
        return self.error(f"is truncated, damaged or not {kind} ({reason}). Copy it again.")

    def _status(self) -> os.stat_result:
        try:
            status = os.stat(self.path)  # noqa: PTH116
        except FileNotFoundError:
            raise self.error("is missing. Copy or download it again.") from None
        except (OSError, ValueError) as error:
            raise self.error(f"cannot be read: {getattr(error, 'strerror', error)}.") from None
        if not stat.S_ISREG(status.st_mode):
            raise self.error("is not a regular file.")
        return status


class Kept:
    """Decoders, readers and decoded rows that no thread is using. The oldest go first."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # `drop` may be called by the garbage collector
        self._values: dict[tuple[Member, Hashable], list[Any]] = {}
        self._sizes: dict[int, tuple[tuple[Member, Hashable], int]] = {}  # by id, oldest first
        self._bytes = 0
        self._streams: tuple[Member | None, int, dict[Any, Any]] = None, 0, {}

    def streams(self, file: Member, part: int) -> dict[Any, Any]:
        """For readers that are too large to count: those of one part of one file stay."""
        with self._lock:
            if self._streams[:2] != (file, part):
                self._streams = file, part, {}
            return self._streams[2]

    def take(
        self, file: Member, key: Hashable, rank: Callable[[Any], float] = lambda value: 0
    ) -> Any:
        """Remove and return the value of the lowest rank, or None."""
        with self._lock:
            values = self._values.get((file, key))
            return self._remove(id(min(values, key=rank))) if values else None

    def put(self, file: Member, key: Hashable, value: Any, size: int) -> None:
        """The newest stays, however large it is."""
        with self._lock:
            while self._sizes and self._bytes + size > _KEPT_BYTES:
                self._remove(next(iter(self._sizes)))
            self._values.setdefault((file, key), []).append(value)
            self._sizes[id(value)] = (file, key), size
            self._bytes += size

    def drop(self, folder: Folder) -> None:
        with self._lock:
            for number, ((file, _), _) in list(self._sizes.items()):
                if file.folder is folder:
                    self._remove(number)
            if self._streams[0] and self._streams[0].folder is folder:
                self._streams = None, 0, {}

    def _remove(self, number: int) -> Any:
        key, size = self._sizes.pop(number)
        self._bytes -= size
        values = self._values[key]
        value = values.pop([*map(id, values)].index(number))
        if not values:
            del self._values[key]
        return value


def kept() -> Kept:
    """This process's. A fork leaves its parent's alone, as they share positions in files."""
    return _kept_by(os.getpid())


_kept_by = functools.cache(lambda pid: Kept())
