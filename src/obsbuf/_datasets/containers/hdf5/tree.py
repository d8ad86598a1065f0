"""What an HDF5 file holds, as a tree that is safe to walk. No data is read to make it."""

import functools
import os
import sys
from typing import Any

import h5py
import numpy as np

from obsbuf._contract.tree import MAX_DEPTH, join
from obsbuf._datasets.containers.base import Container, Group, NonColumn
from obsbuf._datasets.containers.hdf5.columns import Hdf5Column
from obsbuf._datasets.containers.hdf5.files import LOCK, decoded, encoded, reading
from obsbuf._datasets.containers.hdf5.links import LinkChecker
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.text_files import MAX_TEXT_BYTES
from obsbuf._files.hdf5 import obstacle

_MAX_VALUES = 1 << 20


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
            if obstacle(error) or parent.links.get_info(encoded(key)).type == h5py.h5l.TYPE_HARD:
                raise
            if "too many links" in str(error):
                raise _CycleError(f"{shown(name)} is a link in a cycle of links.") from None
            raise self._file.error(f"{shown(name)} is a link to nothing.") from None

    def _dataset(self, dataset: Any, folder: str, key: str) -> Hdf5Column | NonColumn:
        name, layout = join(folder, key), dataset.get_create_plist()
        if layout.get_external_count() or layout.get_layout() == h5py.h5d.VIRTUAL:
            self._links.check_storage(h5py.Dataset(dataset), name)
        if (kind := _other_kind(dataset)) in ("text", "a lone number"):
            return NonColumn(kind, functools.partial(_value, self._file, name))
        if kind:
            return NonColumn(kind)
        column = Hdf5Column(self._file, folder, key, dataset)
        if column.plan(dataset, layout, is_on_disk=self._is_settled and self._links.is_alone):
            self._file.unwritten.append(name)
        return column


class _CycleError(Exception):
    """Refuses the whole file."""


def _value(file: Container, name: str) -> Any:
    with reading(file, name):
        dataset = file.array(name)
        if dataset.size > _MAX_VALUES or dataset.nbytes > MAX_TEXT_BYTES:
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
