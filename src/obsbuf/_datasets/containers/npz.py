"""Reads NumPy's npz: a zip of arrays, whose names may hold slashes. Pickles are never loaded."""

import ast
import functools
import math
import struct
import sys
from typing import Any, NamedTuple

import numpy as np

from obsbuf._datasets.columns import ReadAhead
from obsbuf._datasets.containers.base import (
    MAX_ITEM_BYTES,
    Container,
    Group,
    NonColumn,
    StoredColumn,
    as_rows,
    entry_for,
    item_of,
    place,
)
from obsbuf._datasets.containers.ranges import File
from obsbuf._datasets.containers.zips import ZipMember, entries
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._memory.limits import in_units
from obsbuf._memory.packing import Array, Shape

_MAX_HEADER = 10_000  # as NumPy's


class NpzFile(Container):
    kind = "npz"

    def read_tree(self, *, allow_external: bool) -> Group:
        root, file = Group(self, ""), self.handle()
        for name, entry in dict(entries(file)).items():
            key, node = sys.intern(name.removesuffix(".npy")), NonColumn("not an array")
            try:
                if key != name:
                    node = self._entry(key, ZipMember(file, name, entry, self._handles))
                place(root, key, node)
            except DemoError as error:
                place(root, key, DemoError(*error.args))
        return root

    def _entry(self, name: str, member: ZipMember) -> Any:
        try:
            header = _header(member)
        except DemoError:
            raise
        except (ValueError, TypeError, LookupError, SyntaxError, RecursionError, struct.error):
            raise self.error(f"{shown(name)} is damaged: it has no valid array header.") from None
        if header.dtype.hasobject:
            return NonColumn("pickled")
        if (size := math.prod(header.shape) * header.dtype.itemsize) != member.size - header.size:
            found = f"{size:,} bytes, but it has {member.size - header.size:,}"
            raise self.error(f"{shown(name)} is damaged: its shape {header.shape} needs {found}.")
        column = functools.partial(_NpyColumn, self, name, member, header)
        whole = functools.partial(_whole, member, header)
        return entry_for(self, name, header.shape, header.dtype, column, whole)

    def attributes(self, name: str, *only: str) -> dict[str, Any]:
        return {}

    def open_file(self) -> File:
        return File.at(self.path)


class _Header(NamedTuple):
    size: int
    shape: Shape
    dtype: np.dtype[Any]
    is_fortran: bool


def _header(member: ZipMember) -> _Header:
    head = member.head(128)
    lead = struct.Struct("<6s2xH" if head[6] == 1 else "<6s2xI")
    mark, length = lead.unpack_from(head)
    if mark != b"\x93NUMPY" or length > _MAX_HEADER:
        raise ValueError
    size = lead.size + length
    return _parsed((head if size <= len(head) else member.head(size))[lead.size : size], size)


@functools.lru_cache(4096)  # the files of a folder share a few
def _parsed(text: bytes, size: int) -> _Header:
    header = ast.literal_eval(text.decode("latin-1"))
    shape, dtype = tuple(header["shape"]), np.lib.format.descr_to_dtype(header["descr"])
    if not all(type(side) is int and side >= 0 for side in shape):
        raise ValueError
    return _Header(size, shape, dtype, bool(header["fortran_order"]) and len(shape) > 1)


def _whole(member: ZipMember, header: _Header) -> Array:
    values = np.frombuffer(member.read(header.size, member.size), header.dtype)
    return values.reshape(header.shape, order="F" if header.is_fortran else "C")


class _NpyColumn(StoredColumn):
    __slots__ = ("_file", "_header", "_member")

    def __init__(self, file: Container, name: str, member: ZipMember, header: _Header) -> None:
        super().__init__(header.shape[0], item_of(header.shape, header.dtype))
        self._file, self._member, self._header = file, member, header
        self._folder, self._key = "", name
        if header.is_fortran:  # in which each row is spread over the whole array
            self.chunk_rows = self.rows or 1
            if member.size > MAX_ITEM_BYTES:
                limit = f"and too large for that: the limit is {in_units(MAX_ITEM_BYTES)}"
                fix = "Save np.ascontiguousarray of it."
                raise file.error(f"{shown(name)} is in Fortran order, {limit}. {fix}")

    def read(self, start: int, stop: int, ahead: ReadAhead | None = None) -> Array:
        header, size = self._header, self.item.nbytes
        if not header.is_fortran:
            data = self._member.read(header.size + start * size, header.size + stop * size)
            rows = np.ndarray((stop - start, *header.shape[1:]), header.dtype, data)
            return as_rows(rows, self.item)
        if ahead and start < stop:
            return ahead.read(self, start, stop)
        return as_rows(_whole(self._member, header)[start:stop].copy(), self.item)

    def take(self, rows: Array) -> Array:
        return self.read(0, self.rows)[rows] if self._header.is_fortran else super().take(rows)
