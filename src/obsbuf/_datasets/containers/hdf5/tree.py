"""What an HDF5 file holds, as a tree that is safe to walk.

The only data read to make it is the first row of wide byte strings, to tell frames from text.
"""

import contextlib
import functools
import os
import sys
from typing import Any

import h5py
import numpy as np

from obsbuf._contract.tree import MAX_DEPTH, join
from obsbuf._datasets.columns import ReadAhead
from obsbuf._datasets.containers.base import MAX_VALUES, Container, Group, NonColumn, StoredColumn
from obsbuf._datasets.containers.hdf5.columns import Hdf5Column
from obsbuf._datasets.containers.hdf5.files import LOCK, decoded, encoded, reading
from obsbuf._datasets.containers.hdf5.links import LinkChecker
from obsbuf._datasets.encoded import JPEG_START, PNG_START
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.text_files import MAX_TEXT_BYTES
from obsbuf._files.hdf5 import obstacle
from obsbuf._memory.packing import Array, Spec

_SMALLEST_FRAME = 64  # bytes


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


class TreeReader:
    def __init__(self, file: Container, *, allow_external: bool) -> None:
        self._file = file
        self._links = LinkChecker(None if allow_external else file.path.parent)
        self._groups: dict[object, Group] = {}  # a group with several names is walked once
        opened = file.handle()
        self._is_settled = opened.mode == "r"  # or this process writes it, and HDF5 holds rows back
        try:
            with LOCK, reading(file, ""):
                self._links.check_links(file.path)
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
            with reading(self._file, name):
                node = self._follow(parent, key, name)
                if isinstance(node, h5py.h5g.GroupID):
                    return self._group(node, name, above)
                if isinstance(node, h5py.h5d.DatasetID):
                    return self._dataset(node, folder, key)
                return NonColumn("a datatype")
        except DemoError as error:
            return DemoError(*error.args)  # without a traceback, which would keep the file open

    def _follow(self, parent: Any, key: str, name: str) -> Any:
        try:
            return h5py.h5o.open(parent, encoded(key))
        except (KeyError, RuntimeError) as error:
            if obstacle(error):
                raise
            if (kind := parent.links.get_info(encoded(key)).type) == h5py.h5l.TYPE_HARD:
                raise
            if "too many links" in str(error):
                raise _CycleError(f"{shown(name)} is a link in a cycle of links.") from None
            text = f"{shown(name)} is a link to nothing."
            if kind == h5py.h5l.TYPE_EXTERNAL and h5py.version.hdf5_version_tuple < (1, 14, 4):
                text += " On a file system without locks, links to files need h5py 3.12 or later."
            raise self._file.error(text) from None

    def _dataset(self, dataset: Any, folder: str, key: str) -> StoredColumn | NonColumn:
        name, layout = join(folder, key), dataset.get_create_plist()
        if layout.get_external_count() or layout.get_layout() == h5py.h5d.VIRTUAL:
            self._links.check_storage(h5py.Dataset(dataset), name)
        kind = _other_kind(dataset)
        if kind in ("text", "pickled or opaque") and (frames := self._frames(dataset, folder, key)):
            return frames
        if kind in ("text", "a lone number"):
            return NonColumn(kind, functools.partial(_value, self._file, name))
        if kind:
            return NonColumn(kind)
        column = Hdf5Column(self._file, folder, key, dataset)
        if column.plan(dataset, layout, is_on_disk=self._is_settled and self._links.is_alone):
            self._file.findings.note("partly never written, which reads as zeros", name)
        return column

    def _frames(self, dataset: Any, folder: str, key: str) -> StoredColumn | None:
        """JPEGs or PNGs in strings of one width. HDF5's other strings end at the first zero."""
        if not dataset.shape or 0 in dataset.shape or dataset.dtype.itemsize < _SMALLEST_FRAME:
            return None
        with contextlib.suppress(DemoError):  # text past a column's limits is text still
            stored = Hdf5Column(self._file, folder, key, dataset)
            stored.plan(dataset, dataset.get_create_plist(), is_on_disk=False)
            if stored.read(0, 1).tobytes().startswith((JPEG_START, PNG_START)):
                return _ByteStrings(stored, folder, key)
        return None


class _ByteStrings(StoredColumn):
    """Strings of one width, as those of varying length are given."""

    __slots__ = ("_stored",)

    def __init__(self, stored: Hdf5Column, folder: str, key: str) -> None:
        item = Spec(stored.item.shape, np.dtype(object))
        super().__init__(stored.rows, item, stored.chunk_rows, stored.cost)
        self._stored, self._folder, self._key = stored, folder, key

    def read(self, start: int, stop: int, ahead: ReadAhead | None = None) -> Array:
        rows = self._stored.read(start, stop, ahead)
        return rows.view(f"V{rows.itemsize}").astype(object)  # as V, a string keeps its last zeros


class _CycleError(Exception):
    """Refuses the whole file."""


def _value(file: Container, name: str) -> Any:
    with reading(file, name):
        dataset = file.array(name)
        if dataset.size > MAX_VALUES or dataset.nbytes > MAX_TEXT_BYTES:
            raise file.error(f"{shown(name)} is too large.")
        return plain(dataset[()])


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
