"""A dataset in an HDF5 file, as a column."""

import contextlib
import functools
import importlib
import itertools
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from obsbuf._datasets.columns import PIECE_BYTES, ReadAhead
from obsbuf._datasets.containers.base import MAX_ITEM_BYTES, Container, StoredColumn
from obsbuf._datasets.containers.hdf5.files import LOCK, decoded, reading
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.frames import assign
from obsbuf._datasets.pool import run_in_parallel
from obsbuf._files.deflate import inflate
from obsbuf._memory.limits import in_units
from obsbuf._memory.packing import Array, Shape, Spec

_MAX_CHUNK_BYTES = 1 << 28
_MAX_UNWRITTEN_BYTES = 1 << 34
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


class _Chunks(NamedTuple):
    """Chunks that are read whole, since HDF5 would inflate and scatter them under one lock."""

    shape: Shape
    dtype: np.dtype[Any]
    nbytes: int
    is_deflated: bool


_Pick = tuple[int, int, slice | Array]  # a chunk's first row, its place in the result, and its rows


_shared = functools.lru_cache(4096, typed=True)(lambda value: value)  # one copy for all episodes


class Hdf5Column(StoredColumn):
    """A file may have millions, so each holds little that is its own."""

    __slots__ = ("_chunks", "_file", "_offset")

    def __init__(self, file: Container, folder: str, key: str, dataset: Any) -> None:
        (rows, *shape), dtype = dataset.shape, dataset.dtype
        item = Spec(tuple(shape), np.dtype(object if dtype.kind == "O" else dtype.str[1:]))
        super().__init__(_shared(rows), _shared(item), cost=_shared(item.nbytes))
        self._file, self._folder, self._key = file, folder, key
        self._chunks: _Chunks | None = None
        self._offset: int | None = None  # of plain rows, which are read without HDF5
        self._limit("an item", item.nbytes, MAX_ITEM_BYTES)

    def plan(self, dataset: Any, layout: Any, *, is_on_disk: bool) -> int:
        """Choose the fastest way to read it. Returns the bytes that were never written.

        `is_on_disk` says that the file's own bytes have the rows: no link can have led elsewhere.
        """
        kind, size, unwritten = layout.get_layout(), self.rows * self.item.nbytes, 0
        if kind == h5py.h5d.CHUNKED:
            unwritten = self._plan_chunks(dataset, layout)
        elif kind == h5py.h5d.VIRTUAL:
            views = map(layout.get_virtual_vspace, range(layout.get_virtual_count()))
            mapped = sum(view.get_select_npoints() for view in views) * self.item.dtype.itemsize
            unwritten = max(0, size - mapped)
        elif not (stored := dataset.get_storage_size()) and kind == h5py.h5d.CONTIGUOUS:
            unwritten = size
        elif stored == size and is_on_disk and not layout.get_external_count():
            is_direct = hasattr(os, "preadv") and dataset.dtype.isnative and _is_plain(dataset)
            self._offset = dataset.get_offset() if is_direct else None
        empty = unwritten if self.item.nbytes else self.rows
        self._limit("a part that was never written", empty, _MAX_UNWRITTEN_BYTES)
        return unwritten

    def _plan_chunks(self, dataset: Any, layout: Any) -> int:
        shape, dtype = layout.get_chunk(), dataset.dtype
        filters = [layout.get_filter(i) for i in range(layout.get_nfilters())]
        for number, _, _, label in filters:
            if not _is_available(number):
                name = shown(_FILTERS.get(number) or decoded(label) or "unnamed")
                fix = "which is not installed. Try: pip install hdf5plugin"
                raise self._error(f"needs the compression filter {number} ({name}), {fix}")
        size = math.prod(shape) * dtype.itemsize
        if filters:
            self.chunk_rows = shape[0]
            self._limit("a compressed chunk", size, _MAX_CHUNK_BYTES)
        count = math.prod(
            -(-whole // part) for whole, part in zip(dataset.shape, shape, strict=True)
        )
        unwritten = min(max(0, count - dataset.get_num_chunks()) * size, self.rows * self.cost)
        is_deflated = [number for number, *_ in filters] == [h5py.h5z.FILTER_DEFLATE]
        is_scattered = not filters and shape[1:] != self.item.shape and size <= _LARGE_CHUNK
        if (is_deflated or is_scattered) and _is_plain(dataset) and not unwritten:
            self.chunk_rows, self._chunks = (
                shape[0],
                _shared(_Chunks(shape, dtype, size, is_deflated)),
            )
        return int(unwritten)

    def _limit(self, what: str, size: int, most: int) -> None:
        if size > most:
            shape = (self.rows, *self.item.shape)
            limit = f"too large: the limit is {in_units(most)}"
            raise self._error(f"of shape {shape} has {what} of {in_units(size)}, which is {limit}.")

    def _error(self, text: str) -> DemoError:
        return self._file.error(f"{shown(self.name)} {text}")

    def read(self, start: int, stop: int, ahead: ReadAhead | None = None) -> Array:
        if ahead and self.chunk_rows > 1 and start < stop:
            return ahead.read(self, start, stop)
        if start == stop or not self.item.nbytes:
            return np.empty((stop - start, *self.item.shape), self.item.dtype)
        with reading(self._file, self.name):
            if self._offset is not None:
                return self._read_bytes(self._offset + start * self.item.nbytes, stop - start)
            if self._chunks:
                firsts = range(start - start % self.chunk_rows, stop, self.chunk_rows)
                picks = [(f, max(f - start, 0), slice(max(start - f, 0), stop - f)) for f in firsts]
                return self._assemble(self._chunks, picks, stop - start)
            rows: Array = self._file.array(self.name)[start:stop]
            return rows.astype(self.item.dtype, copy=False)

    def take(self, rows: Array) -> Array:
        start, stop = int(rows[0]), int(rows[-1]) + 1
        if stop - start == len(rows):
            return self.read(start, stop)
        if not self._chunks:
            if self.chunk_rows > 1 and (stop - start) * self.cost <= 4 * PIECE_BYTES:
                return np.take(self.read(start, stop), rows - start, axis=0)
            return super().take(rows)
        inside = rows % self._chunks.shape[0]
        firsts, places = np.unique(rows - inside, return_index=True)
        picks = zip(firsts.tolist(), places.tolist(), np.split(inside, places[1:]), strict=True)
        with reading(self._file, self.name):
            return self._assemble(self._chunks, list(picks), len(rows))

    def each(self, rows: list[int]) -> Iterable[Array]:
        if not (chunks := self._chunks) or chunks.shape != (1, *self.item.shape):
            return super().each(rows)
        with reading(self._file, self.name):
            dataset = self._file.array(self.name)
            corner = (0,) * len(self.item.shape)
            return [self._chunk(dataset, chunks, (row, *corner))[0] for row in rows]

    def _chunk(self, dataset: Any, chunks: _Chunks, corner: Shape) -> Array:
        with LOCK:
            skipped_filters, data = dataset.id.read_direct_chunk(corner)
        if chunks.is_deflated and not skipped_filters & 1:
            if len(data) == chunks.nbytes:  # perhaps an edge left unfiltered, which no mask shows
                part = dataset[tuple(map(slice, corner, np.add(corner, chunks.shape)))]
                return np.pad(part, [(0, n) for n in np.subtract(chunks.shape, part.shape)])
            data = inflate(data, chunks.nbytes)
        if data is None or len(data) != chunks.nbytes:
            raise self._error(f"is damaged near row {corner[0]:,}. Copy the file again.")
        return np.ndarray(chunks.shape, chunks.dtype, data)

    def _read_bytes(self, offset: int, count: int) -> Array:
        file = self._file.handle()
        rows = np.empty((count, *self.item.shape), self.item.dtype)
        if os.preadv(file.id.get_vfd_handle(), [rows.data], offset) != rows.nbytes:
            raise self._error("is truncated. Copy the file again.")
        return rows

    def _assemble(self, chunks: _Chunks, picks: Sequence[_Pick], count: int) -> Array:
        dataset = self._file.array(self.name)

        def place(job: tuple[_Pick, Shape]) -> None:
            (first, at, rows), corner = job
            chunk = self._chunk(dataset, chunks, (first, *corner))[rows]
            spans = zip((at, *corner), chunk.shape, strict=True)
            target = result[tuple(slice(start, start + length) for start, length in spans)]
            assign(target, chunk[tuple(map(slice, target.shape))])

        across = map(range, itertools.repeat(0), self.item.shape, chunks.shape[1:])
        jobs = itertools.product(picks, itertools.product(*across))
        result = np.empty((count, *self.item.shape), self.item.dtype)
        if _WORTH_THREADS <= chunks.nbytes <= _LARGE_CHUNK:
            run_in_parallel(place, jobs)
        else:
            for job in jobs:
                place(job)
        return result


def _is_plain(dataset: Any) -> bool:
    """Whether its bytes are just what NumPy would hold."""
    return dataset.dtype.kind != "O" and bool(dataset.get_type() == _stored_type(dataset.dtype))


_stored_type = functools.lru_cache(64)(functools.partial(h5py.h5t.py_create, logical=True))


def _is_available(number: int) -> bool:
    if not h5py.h5z.filter_avail(number):
        with contextlib.suppress(ImportError):
            importlib.import_module("hdf5plugin")  # registers its filters
    return bool(h5py.h5z.filter_avail(number))
