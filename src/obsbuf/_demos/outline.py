"""What an HDF5 file holds, as a tree that is safe to walk. No data is read to make it."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from obsbuf._contract.tree import MAX_DEPTH, join
from obsbuf._demos.errors import DemoError, shown
from obsbuf._demos.files import LOCK, MAX_TEXT_BYTES, decoded, encoded, reading
from obsbuf._demos.links import Fence
from obsbuf._demos.stored import Place, Stored

_MAX_VALUES = 1 << 20


class Other(NamedTuple):
    """An entry that is no column. Only text and lone numbers are ever read."""

    place: Place
    name: str
    kind: str

    def value(self) -> Any:
        if self.kind not in ("text", "a lone number"):
            return None
        with reading(self.place.path, self.name):
            dataset = self.place.handles.dataset(self.place.path, self.name)
            if dataset.size > _MAX_VALUES or dataset.nbytes > MAX_TEXT_BYTES:
                raise DemoError(f"{shown(self.place.path)}: {shown(self.name)} is too large.")
            return plain(dataset[()])


class Group(dict[str, Any]):
    """Groups, `Stored` columns, `Other` entries, and a `DemoError` for each that is unreadable."""

    __slots__ = ("name", "place")

    def __init__(self, place: Place, name: str) -> None:
        self.place, self.name = place, name

    def find(self, path: str) -> Any:
        """The entry at a path, or None."""
        node: Any = self
        for key in filter(None, path.split("/")):
            node = node.get(key) if isinstance(node, Group) else None
            if isinstance(node, DemoError):
                raise DemoError(*node.args)
        return node

    def attributes(self) -> dict[str, Any]:
        return attributes(self.place, self.name)

    def numbered(self, prefix: str) -> list[str]:
        """Keys such as `demo_2`, in natural order."""
        pattern = re.compile(rf"{prefix}_[0-9]+")
        keys = (key for key, node in self.items() if isinstance(node, Group | DemoError))
        return sorted(filter(pattern.fullmatch, keys), key=natural)


def natural(name: str) -> list[Any]:
    """Sorts `demo_2` before `demo_10`."""
    parts = re.split(r"([0-9]{1,30})", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def attributes(place: Place, name: str, only: Iterable[str] | None = None) -> dict[str, Any]:
    """As JSON's types. Those that have none, such as pickles, are left out."""
    with reading(place.path, name):
        found = place.handles.file(place.path)[encoded(name or "/")].attrs
        values = {plain(key): plain(found.get(key)) for key in only or found}
    return {key: value for key, value in values.items() if value is not None}


def plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biufSUO" or value.dtype == np.longdouble:
            return None
        value = value.tolist()
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return decoded(value)
    return value if isinstance(value, str | int | float) else None


def outline(place: Place, fence: Fence) -> Group:
    path = place.path
    file = place.handles.file(path)
    groups: dict[object, Group] = {}  # a group with several names is walked once
    above: list[object] = []

    def visit(node: Any, name: str) -> Any:
        if isinstance(node, h5py.h5d.DatasetID):
            return _entry(place, name, node, fence)
        if not isinstance(node, h5py.h5g.GroupID):
            return Other(place, name, "a datatype")
        identity = _identity(node)
        if identity in above:
            raise _CycleError(f"{shown(name)} is a link to a group that holds it: a cycle.")
        if len(above) > MAX_DEPTH:
            raise _CycleError(f"{shown(name)} is more than {MAX_DEPTH} groups deep.")
        if identity not in groups:
            group = Group(place, name)
            above.append(identity)
            try:
                for key in h5py.Group(node):  # in creation order, where the file keeps that
                    key = sys.intern(decoded(key) if isinstance(key, bytes) else key)
                    group[key] = child(node, key, join(name, key))
            finally:
                above.pop()
            groups[identity] = group
        return groups[identity]

    def child(parent: Any, key: str, name: str) -> Any:
        try:
            with reading(path, name):
                return visit(_follow(parent, key, name, path), name)
        except DemoError as error:
            return DemoError(*error.args)  # without a traceback, which would keep the file open

    try:
        with LOCK, reading(path, ""):
            fence.check_links(path)
            root: Group = visit(file["/"].id, "")
    except _CycleError as error:
        raise DemoError(f"{shown(path)}: {error}") from None
    return root


class _CycleError(Exception):
    """Refuses the whole file."""


def _identity(group: Any) -> object:
    file = os.stat(h5py.h5f.get_name(group))  # noqa: PTH116  (HDF5 numbers it anew at each opening)
    return file.st_dev, file.st_ino, h5py.h5g.get_objinfo(group).objno


def _follow(parent: Any, key: str, name: str, path: Path) -> Any:
    try:
        return h5py.h5o.open(parent, encoded(key))
    except (KeyError, RuntimeError) as error:
        if parent.links.get_info(encoded(key)).type == h5py.h5l.TYPE_HARD:
            raise
        if "too many links" in str(error):
            raise _CycleError(f"{shown(name)} is a link in a cycle of links.") from None
        raise DemoError(f"{shown(path)}: {shown(name)} is a link to nothing.") from None


def _entry(place: Place, name: str, dataset: Any, fence: Fence) -> Stored | Other:
    layout, dtype, shape = dataset.get_create_plist(), dataset.dtype, dataset.shape
    if layout.get_external_count() or layout.get_layout() == h5py.h5d.VIRTUAL:
        fence.check_storage(h5py.Dataset(dataset), name)
    if shape is None:
        return Other(place, name, "empty")
    if dtype.kind in "biuf" and dtype.itemsize <= 8:
        return (
            Stored(place, name, dataset, layout, is_local=fence.is_alone)
            if shape
            else Other(place, name, "a lone number")
        )
    if h5py.check_string_dtype(dtype):
        return Other(place, name, "text")
    if len(shape) == 1 and h5py.check_vlen_dtype(dtype) == np.uint8:
        return Stored(place, name, dataset, layout, is_local=fence.is_alone)
    is_opaque = dtype.kind == "V" and not dtype.names
    return Other(place, name, "pickled or opaque" if is_opaque else "not plain numbers")
