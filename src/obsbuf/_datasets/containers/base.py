"""What every container gives: a tree of groups, attributes and lazy columns."""

import functools
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from obsbuf._contract.tree import MAX_DEPTH, join
from obsbuf._datasets.columns import Column
from obsbuf._datasets.containers.ranges import Cache
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.findings import Findings
from obsbuf._datasets.text_files import MAX_TEXT_BYTES, regular_file
from obsbuf._memory.limits import in_units
from obsbuf._memory.packing import Array, Shape, Spec

MAX_ITEM_BYTES = 1 << 26
_OPEN_FILES, _OPEN_ARRAYS = 16, 64
_CACHE_BYTES, _MARKS_BYTES = 40 << 20, 24 << 20
MAX_VALUES = 1 << 20
_T = TypeVar("_T")


class StoredColumn(Column):
    """Numbers, or for a dtype of `object` a string of bytes in each row."""

    __slots__ = ("_folder", "_key")  # apart, as millions of columns share a few of each
    _folder: str
    _key: str

    @property
    def name(self) -> str:
        return join(self._folder, self._key)

    def require_stored(self, start: int, stop: int) -> None:
        """Raises, without reading them, if some of these rows are known to be lost."""


@dataclass(slots=True)
class NonColumn:
    """Any other entry. `kind` completes "it is ...", and only text and lone numbers have values."""

    kind: str
    value: Callable[[], Any] = lambda: None


class Group(dict[str, Any]):
    """Groups, `StoredColumn`s, `NonColumn`s, and a `DemoError` for each unreadable entry."""

    __slots__ = ("container", "name")

    def __init__(self, container: "Container", name: str) -> None:
        self.container, self.name = container, name

    def find(self, path: str) -> Any:
        """The entry at a path, or None."""
        node: Any = self
        for key in filter(None, path.split("/")):
            node = node.get(key) if isinstance(node, Group) else None
            if isinstance(node, DemoError):
                raise DemoError(*node.args)
        return node

    def attributes(self, *only: str) -> dict[str, Any]:
        return self.container.attributes(self.name, *only)

    def lazy_attributes(self) -> Callable[[], dict[str, Any]]:
        """Read only when wanted, since each episode may hold a whole scene."""
        return functools.partial(self.container.attributes, self.name)

    def numbered(self, prefix: str) -> list[str]:
        """Keys such as `demo_2`, in natural order."""
        pattern = re.compile(rf"{prefix}_[0-9]+")
        keys = (key for key, node in self.items() if isinstance(node, Group | DemoError))
        return sorted(filter(pattern.fullmatch, keys), key=natural)


class Container(ABC):
    """A file or a folder, which is opened whenever it is needed. Every failure is a `DemoError`."""

    kind: str  # says which layouts it may have
    fill_missing = False  # the option, for containers whose chunks can be missing

    def __init__(self, path: Path, handles: "Handles") -> None:
        self.path, self._handles = path, handles
        self.findings = Findings()
        self.doubts = Findings()  # those that also raise a Python warning

    @abstractmethod
    def read_tree(self, *, allow_external: bool) -> Group:
        """Reads no rows. Nothing may lead out of the input's folder without `allow_external`."""

    @abstractmethod
    def attributes(self, name: str, *only: str) -> dict[str, Any]:
        """A group's, as JSON's types. Those that have none, such as pickles, are left out."""

    @abstractmethod
    def open_file(self) -> Any:
        """The library's own object, for `handle` to keep."""

    def open_array(self, name: str) -> Any:
        """Likewise for `array`, in a container that uses it."""
        raise NotImplementedError

    def stamp(self) -> tuple[int, ...]:
        """Changes when the data does."""
        status = regular_file(self.path)
        return status.st_size, status.st_mtime_ns

    def for_readers(self) -> Any:
        """What registered readers are given, or None to pass them over."""
        return None

    def name_of(self, value: Any) -> str | None:
        """The path of an entry that a registered reader gave. None for any other value."""
        return None

    def handle(self) -> Any:
        return self._handles.file(self, os.getpid())

    def array(self, name: str) -> Any:
        return self._handles.array(self, name, os.getpid())

    def error(self, text: str) -> DemoError:
        return DemoError(f"{shown(self.path)}: {text}")


class Handles:
    """A bounded number of open files and arrays. Keyed by pid, so that a fork opens its own."""

    def __init__(self) -> None:
        self.stamps: dict[Path, tuple[int, ...]] = {}
        self.is_closed = False
        self.file = functools.lru_cache(_OPEN_FILES)(self._open_file)
        self.array = functools.lru_cache(_OPEN_ARRAYS)(lambda at, name, pid: at.open_array(name))
        self.cache = Cache(_CACHE_BYTES)  # decoded chunks
        self.marks = Cache(_MARKS_BYTES)  # the places at which inflating can resume

    def close(self) -> None:
        self.is_closed = True
        self.array.cache_clear()
        self.file.cache_clear()
        self.cache.clear()
        self.marks.clear()

    def _open_file(self, container: Container, pid: int) -> Any:
        if self.is_closed:
            raise DemoError("The demonstrations are closed.")
        path, file, stamp = container.path, container.open_file(), container.stamp()
        if self.stamps.setdefault(path, stamp) != stamp:
            raise DemoError(f"{shown(path)} has changed since it was opened. Open it again.")
        return file


def attempt(function: Callable[..., _T], *arguments: Any) -> _T | DemoError:
    """An entry for a tree: the result, or the error without a traceback, which holds files open."""
    try:
        return function(*arguments)
    except DemoError as error:
        return DemoError(*error.args)


def place(root: Group, path: str, node: Any) -> None:
    """Put an entry in the tree of a container that lists its entries by path."""
    if len(keys := [key for key in path.split("/") if key]) > MAX_DEPTH:
        raise root.container.error(f"{shown(path)} is more than {MAX_DEPTH} groups deep.")
    group = root
    for depth, key in enumerate(keys, 1):
        made = node if depth == len(keys) else Group(root.container, join(group.name, key))
        if isinstance(found := group.setdefault(key, made), DemoError):
            return
        if found is not made and not (isinstance(found, Group) and isinstance(made, Group)):
            clash = shown(join(group.name, key))
            group[key] = root.container.error(f"{clash} is both an array and a group.")
            return
        group = found


def entry_for(
    container: Container,
    name: str,
    shape: Shape,
    dtype: Any,
    column: Callable[[], StoredColumn],
    whole: Callable[[], Array],
) -> StoredColumn | NonColumn:
    """What an array is in the tree. A dtype of `object` stands for strings of bytes."""

    def value() -> Any:
        if (size := math.prod(shape)) > MAX_VALUES or size * dtype.itemsize > MAX_TEXT_BYTES:
            raise container.error(f"{shown(name)} is too large.")
        values = whole()
        is_bytes = dtype.kind == "S"
        return (np.char.decode(values, "utf-8", "surrogateescape") if is_bytes else values).tolist()

    dtype = np.dtype(dtype)
    if dtype.kind == "U" or (dtype.kind == "S" and len(shape) != 1):
        return NonColumn("text", value)
    if not (dtype.kind in "SO" or (dtype.kind in "biuf" and dtype.itemsize <= 8)):
        return NonColumn("not plain numbers")
    if not shape:
        return NonColumn("a lone number", value)
    if (size := item_of(shape, dtype).nbytes or shape[0] >> 8) > MAX_ITEM_BYTES:
        found = f"{shown(name)} of shape {shape} has an item of {in_units(size)}"
        limit = f"too large: the limit is {in_units(MAX_ITEM_BYTES)}"
        raise container.error(f"{found}, which is {limit}.")
    return column()


@functools.lru_cache(4096)
def item_of(shape: Shape, dtype: np.dtype[Any]) -> Spec:
    """In this machine's byte order. A string of a fixed number of bytes is a row of them."""
    if dtype.kind == "S":
        return Spec((*shape[1:], dtype.itemsize), np.dtype(np.uint8))
    return Spec(shape[1:], dtype if dtype.kind == "O" else np.dtype(dtype.str[1:]))


def as_rows(stored: Array, item: Spec) -> Array:
    if stored.dtype.kind == "S":
        return np.ascontiguousarray(stored).view(np.uint8).reshape(len(stored), *item.shape)
    return stored.astype(item.dtype, copy=False)


def member(folder: Path, name: str, *, allow_external: bool) -> Path:
    """A file of a dataset's folder, by a name that the dataset gives. It may be missing."""
    path, root = folder / name, Path(os.path.realpath(folder))
    if "\0" in name or Path(name).is_absolute() or ".." in Path(name).parts:
        raise DemoError(f"{shown(folder)} names {shown(name)}, which is outside its folder.")
    # In Hugging Face's cache, each file of `snapshots/COMMIT/` is a link into `blobs/`.
    blobs = [above.parent / "blobs" for above in root.parents if above.name == "snapshots"]
    target = Path(os.path.realpath(path))
    if not (allow_external or any(map(target.is_relative_to, [root, *blobs]))):
        fix = "If you trust it, pass allow_external=True (--allow-external)."
        raise DemoError(f"{shown(path)} is a link to a file outside the input's folder. {fix}")
    return path


def natural(name: str) -> list[Any]:
    """Sorts `demo_2` before `demo_10`."""
    parts = re.split(r"([0-9]{1,30})", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]
