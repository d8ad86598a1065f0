"""A dataset in an HDF5 file, as a column."""

import contextlib
import functools
import importlib
import itertools
import math
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from obsbuf._demos.columns import Ahead, Column, assign
from obsbuf._demos.deflate import inflate
from obsbuf._demos.errors import DemoError, shown
from obsbuf._demos.files import Handles, decoded, reading
from obsbuf._demos.threads import spread
from obsbuf._memory.limits import in_units
from obsbuf._memory.packing import Array, Shape, Spec

MAX_ITEM_BYTES = 1 << 26
MAX_CHUNK_BYTES = 1 << 28
MAX_UNWRITTEN_BYTES = 1 << 34
_WORTH_THREADS = 1 << 13  # the size of a chunk
_LARGE_CHUNK = 1 << 23  # too large to inflate several at once
_FILTERS = {
    4: "SZIP",
    307: "bzip2",
    32001: "Blosc",
    32004: "LZ4",
    32008: "Bitshuffle",
    32013: "ZFP",
    32015: "Zstandard",
    32026: "Blosc2",
}


class Place(NamedTuple):
    """A file, and the means to open it."""

    handles: Handles
    path: Path


class _Chunks(NamedTuple):
    """Chunks that are read as they are stored, since HDF5 would inflate them under one lock."""

    shape: Shape
    dtype: np.dtype[Any]


_shared = functools.lru_cache(4096, typed=True)(lambda value: value)  # one copy for all episodes


class Stored(Column):
    """Numbers, or for a dtype of `object` a string of bytes in each row."""

    __slots__ = ("_chunks", "_place", "name", "unwritten")

    def __init__(self, place: Place, name: str, dataset: Any, layout: Any) -> None:
        """Takes the low-level dataset and its creation properties, and checks the limits."""
        (rows, *shape), dtype = dataset.shape, dataset.dtype
        item = Spec(tuple(shape), np.dtype(object if dtype.kind == "O" else dtype.name))
        super().__init__(rows, _shared(item))
        self._place, self.name = place, name
        self._chunks: _Chunks | None = None
        self._limit("an item", item.nbytes, MAX_ITEM_BYTES)
        self.unwritten = 0
        if layout.get_layout() == h5py.h5d.CHUNKED:
            self._plan_chunks(dataset, layout)
        elif layout.get_layout() == h5py.h5d.CONTIGUOUS and not dataset.get_storage_size():
            self.unwritten = rows * item.nbytes
        elif layout.get_layout() == h5py.h5d.VIRTUAL:
            views = map(layout.get_virtual_vspace, range(layout.get_virtual_count()))
            mapped = sum(view.get_select_npoints() for view in views) * dtype.itemsize
            self.unwritten = max(0, rows * item.nbytes - mapped)
        empty = self.unwritten if item.nbytes else rows
        self._limit("a part that was never written", empty, MAX_UNWRITTEN_BYTES)

    def _plan_chunks(self, dataset: Any, layout: Any) -> None:
        shape, dtype = layout.get_chunk(), dataset.dtype
        filters = [layout.get_filter(i) for i in range(layout.get_nfilters())]
        for number, _, _, label in filters:
            if not _is_available(number):
                name = shown(_FILTERS.get(number) or decoded(label) or "unnamed")
                fix = "which is not installed. Try: pip install hdf5plugin"
                raise self._error(f"needs the compression filter {number} ({name}), {fix}")
        size = math.prod(shape) * dtype.itemsize
        if filters:
            self.band = shape[0]
            self._limit("a compressed chunk", size, MAX_CHUNK_BYTES)
        count = math.prod(
            -(-whole // part) for whole, part in zip(dataset.shape, shape, strict=True)
        )
        self.unwritten = min(max(0, count - dataset.get_num_chunks()) * size, self.rows * self.cost)
        is_deflated = [number for number, *_ in filters] == [h5py.h5z.FILTER_DEFLATE]
        is_plain = dtype.kind != "O" and dataset.get_type() == h5py.h5t.py_create(dtype, logical=1)
        if is_deflated and is_plain and not self.unwritten:
            self._chunks = _shared(_Chunks(shape, dtype))

    def _limit(self, what: str, size: int, most: int) -> None:
        if size > most:
            shape = (self.rows, *self.item.shape)
            limit = f"too large: the limit is {in_units(most)}"
            raise self._error(f"of shape {shape} has {what} of {in_units(size)}, which is {limit}.")

    def _error(self, text: str) -> DemoError:
        return DemoError(f"{shown(self._place.path)}: {shown(self.name)} {text}")

    def read(self, start: int, stop: int, ahead: Ahead | None = None) -> Array:
        if ahead and self.band > 1 and start < stop:
            return ahead.read(self, start, stop)
        handles, path = self._place
        with reading(path, self.name):
            dataset = handles.dataset(path, self.name)
            if self._chunks and start < stop:
                return self._inflate(dataset.id, self._chunks, start, stop)
            rows: Array = dataset[start:stop]
            return rows.astype(self.item.dtype, copy=False)

    def _inflate(self, dataset: Any, chunks: _Chunks, start: int, stop: int) -> Array:
        size, band = Spec(chunks.shape, chunks.dtype).nbytes, chunks.shape[0]

        def load(corner: Shape) -> Array:
            skipped_filters, data = dataset.read_direct_chunk(corner)
            if not skipped_filters:
                data = inflate(data, size)
            if data is None or len(data) != size:
                raise self._error(f"is damaged near row {corner[0]:,}. Copy the file again.")
            chunk = np.frombuffer(data, chunks.dtype).reshape(chunks.shape)
            return chunk[max(start - corner[0], 0) : stop - corner[0]]

        def place(corner: Shape) -> None:
            chunk = load(corner)
            at = (max(corner[0] - start, 0), *corner[1:])
            target = result[tuple(slice(a, a + n) for a, n in zip(at, chunk.shape, strict=True))]
            assign(target, chunk[tuple(map(slice, target.shape))])

        across = map(range, itertools.repeat(0), self.item.shape, chunks.shape[1:])
        corners = list(itertools.product(range(start - start % band, stop, band), *across))
        if len(corners) == 1 and (chunks.shape[1:], chunks.dtype) == self.item:
            return load(corners[0])
        result = np.empty((stop - start, *self.item.shape), self.item.dtype)
        if _WORTH_THREADS <= size <= _LARGE_CHUNK:
            spread(place, corners)
        else:
            for corner in corners:
                place(corner)
        return result


def _is_available(number: int) -> bool:
    if not h5py.h5z.filter_avail(number):
        with contextlib.suppress(ImportError):
            importlib.import_module("hdf5plugin")  # registers its filters
    return bool(h5py.h5z.filter_avail(number))
