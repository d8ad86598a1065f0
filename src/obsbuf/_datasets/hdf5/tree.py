"""What an HDF5 file holds, as a tree that is safe to walk. No data is read to make it."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import h5py
import numpy as np

from obsbuf._contract.tree import MAX_DEPTH, join
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.hdf5.datasets import Stored
from obsbuf._datasets.hdf5.files import LOCK, File, decoded, encoded
from obsbuf._datasets.hdf5.links import Fence
from obsbuf._datasets.inputs import MAX_TEXT_BYTES, natural
from obsbuf._files.hdf5 import obstacle

_MAX_VALUES = 1 << 20


class Other(NamedTuple):
    """An entry that is no column. Only text and lone numbers are ever read."""

    file: File
    name: str
    kind: str

    def value(self) -> Any:
        if self.kind not in ("text", "a lone number"):
            return None
        with self.file.reading(self.name):
            dataset = self.file.dataset(self.name)
            if dataset.size > _MAX_VALUES or dataset.nbytes > MAX_TEXT_BYTES:
                raise self.file.error(f"{shown(self.name)} is too large.")
            return plain(dataset[()])


class Group(dict[str, Any]):
    """Groups, `Stored` columns, `Other` entries, and a `DemoError` for each that is unreadable."""

    __slots__ = ("file", "name")

    def __init__(self, file: File, name: str) -> None:
        self.file, self.name = file, name

    def find(self, path: str) -> Any:
        """The entry at a path, or None."""
        node: Any = self
        for key in filter(None, path.split("/")):
            node = node.get(key) if isinstance(node, Group) else None
            if isinstance(node, DemoError):
                raise DemoError(*node.args)
        return node

    def attributes(self, *only: str) -> dict[str, Any]:
        return _attributes(self.file, self.name, *only)

    def lazy_attributes(self) -> Callable[[], dict[str, Any]]:
        """Read only when wanted, since each episode may hold a whole scene."""
        return functools.partial(_attributes, self.file, self.name)

    def numbered(self, prefix: str) -> list[str]:
        """Keys such as `demo_2`, in natural order."""
        pattern = re.compile(rf"{prefix}_[0-9]+")
        keys = (key for key, node in self.items() if isinstance(node, Group | DemoError))
        return sorted(filter(pattern.fullmatch, keys), key=natural)


def _attributes(file: File, name: str, *only: str) -> dict[str, Any]:
    """As JSON's types. Those that have none, such as pickles, are left out."""
    with file.reading(name):
        found = file.open()[encoded(name or "/")].attrs
        values = {}
        for key in only or found:
            with contextlib.suppress(TypeError):  # of a type that NumPy lacks
                values[plain(key)] = plain(found.get(key))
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


class Walk:
    """Makes the tree of one file. `unwritten` names the datasets that lack some of their data."""

    def __init__(self, file: File, *, allow_external: bool) -> None:
        self.unwritten: list[str] = []
        self._file = file
        self._fence = Fence(None if allow_external else file.path.parent)
        self._groups: dict[object, Group] = {}  # a group with several names is walked once
        opened = file.open()
        self._is_settled = opened.mode == "r"  # or this process writes it, and HDF5 holds rows back
        try:
            with LOCK, file.reading(""):
                self._fence.check_links(file.path)
                self.root = self._group(opened["/"].id, "", ())
        except _CycleError as error:
            raise file.error(str(error)) from None

    def _group(self, node: Any, name: str, above: tuple[object, ...]) -> Group:
        if (identity := _identity(node)) in above:
            raise _CycleError(f"{shown(name)} is a link to a group that holds it: a cycle.")
        if len(above) > MAX_DEPTH:
            raise _CycleError(f"{shown(name)} is more than {MAX_DEPTH} groups deep.")
        if identity not in self._groups:
            group = Group(self._file, name)
            for key in h5py.Group(node):  # in creation order, where the file keeps that
                key = sys.intern(decoded(key) if isinstance(key, bytes) else key)
                group[key] = self._entry(node, name, key, (*above, identity))
            self._groups[identity] = group
        return self._groups[identity]

    def _entry(self, parent: Any, folder: str, key: str, above: tuple[object, ...]) -> Any:
        name = join(folder, key)
        try:
            with self._file.reading(name):
                node = self._follow(parent, key, name)
                if isinstance(node, h5py.h5g.GroupID):
                    return self._group(node, name, above)
                if isinstance(node, h5py.h5d.DatasetID):
                    return self._dataset(node, folder, key)
                return Other(self._file, name, "a datatype")
        except DemoError as error:
            return DemoError(*error.args)  # without a traceback, which would keep the file open

    def _follow(self, parent: Any, key: str, name: str) -> Any:
        try:
            return h5py.h5o.open(parent, encoded(key))
        except (KeyError, RuntimeError) as error:
            if obstacle(error) or parent.links.get_info(encoded(key)).type == h5py.h5l.TYPE_HARD:
                raise
            if "too many links" in str(error):
                raise _CycleError(f"{shown(name)} is a link in a cycle of links.") from None
            raise self._file.error(f"{shown(name)} is a link to nothing.") from None

    def _dataset(self, dataset: Any, folder: str, key: str) -> Stored | Other:
        name, layout = join(folder, key), dataset.get_create_plist()
        if layout.get_external_count() or layout.get_layout() == h5py.h5d.VIRTUAL:
            self._fence.check_storage(h5py.Dataset(dataset), name)
        if kind := _other_kind(dataset):
            return Other(self._file, name, kind)
        column = Stored(self._file, folder, key, dataset)
        if column.plan(dataset, layout, is_on_disk=self._is_settled and self._fence.is_alone):
            self.unwritten.append(name)
        return column


class _CycleError(Exception):
    """Refuses the whole file."""


def _identity(group: Any) -> object:
    file = os.stat(h5py.h5f.get_name(group))  # noqa: PTH116  (HDF5 numbers it anew at each opening)
    return file.st_dev, file.st_ino, h5py.h5g.get_objinfo(group).objno


def _other_kind(dataset: Any) -> str | None:
    """What a dataset is, unless it is a column."""
    try:
        shape, dtype = dataset.shape, dataset.dtype
    except TypeError:
        return "of a type that NumPy lacks"
    if shape is None:
        return "empty"
    if dtype.kind in "biuf" and dtype.itemsize <= 8:
        return None if shape else "a lone number"
    if h5py.check_string_dtype(dtype):
        return "text"
    if len(shape) == 1 and h5py.check_vlen_dtype(dtype) == np.uint8:
        return None
    return "pickled or opaque" if dtype.kind == "V" and not dtype.names else "not plain numbers"
