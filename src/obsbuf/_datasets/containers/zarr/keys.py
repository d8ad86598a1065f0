"""The files of a Zarr store, in a folder or a zip. Each chunk takes 48 bytes to remember."""

import array
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from obsbuf._contract.tree import join
from obsbuf._datasets.containers.base import Handles, member
from obsbuf._datasets.containers.ranges import File
from obsbuf._datasets.containers.zips import Entry, ZipMember, entries
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._memory.packing import Array

DOCUMENTS = (".zgroup", ".zarray", "zarr.json")
_CHUNK_KEY = re.compile(r"(?:/(?:[0-9]+|c)(?:\.[0-9]+)*)+$")


def stem(name: str) -> str:
    """What the name of an array has in common with those of its chunks."""
    return _CHUNK_KEY.sub("", name)


class Keys:
    """Names are kept as 64-bit hashes, which hold in this process and its forks."""

    def __init__(self, path: Path, handles: Handles, *, allow_external: bool) -> None:
        self._path, self._handles = str(path), handles
        self._zip = None if path.is_dir() else File.at(path)
        self.documents: list[str] = []
        self.stems: set[str] = set()  # of the files that are named like chunks
        hashes, numbers = array.array("q"), array.array("q")
        for name, entry in entries(self._zip) if self._zip else _walk(path, allow_external):
            hashes.append(hash(name))
            numbers.extend(entry)
            if name.rpartition("/")[2] in DOCUMENTS:
                self.documents.append(name)
            elif (start := stem(name)) != name:
                self.stems.add(start)
        self._order = np.argsort(hashes, kind="stable")
        self._hashes = np.asarray(hashes)[self._order]
        self._entries = np.asarray(numbers).reshape(-1, len(Entry._fields) if self._zip else 2)
        self.count = len(hashes)
        self.stamp = (self.count, *self._entries.sum(0).tolist())

    def has(self, names: list[str]) -> Array:
        hashes = np.array([hash(name) for name in names], np.int64)
        found: Array = self._hashes[self._hashes.searchsorted(hashes, "right") - 1] == hashes
        return found

    def get(self, name: str) -> File | ZipMember | None:
        at = int(self._hashes.searchsorted(hash(name), "right")) - 1
        if at < 0 or self._hashes[at] != hash(name):
            return None
        numbers = self._entries[self._order[at]].tolist()
        if self._zip:
            return ZipMember(self._zip, name, Entry(*numbers), self._handles)
        return File(f"{self._path}/{name}", *numbers)


def _walk(root: Path, allow_external: bool) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each regular file's size and time. A link to nothing counts as a missing file."""
    pending: list[tuple[str, tuple[object, ...]]] = [("", ())]
    linked: set[object] = set()  # each once, or a few links could make any number of paths
    while pending:
        folder, above = pending.pop()
        try:
            with os.scandir(root / folder) as listing:
                for entry in listing:
                    name = join(folder, entry.name)
                    is_link = entry.is_symlink()
                    if is_link and not member(root, name, allow_external=allow_external).exists():
                        continue
                    status = entry.stat()
                    if stat.S_ISREG(status.st_mode):
                        yield name, (status.st_size, status.st_mtime_ns)
                    elif stat.S_ISDIR(status.st_mode) and entry.name[0] != ".":
                        identity = status.st_dev, status.st_ino
                        if identity in above or (is_link and identity in linked):
                            found = "is a link in a cycle, or a second one to its folder"
                            raise DemoError(f"{shown(root / name)} {found}.")
                        linked.update([identity] * is_link)
                        pending.append((name, (*above, identity)))
        except OSError as error:
            raise DemoError(f"{shown(root / folder)}: {error.strerror}.") from None
