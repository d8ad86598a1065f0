"""One feature of a record's steps, as a column."""

import math
from typing import Any

import numpy as np

from obsbuf._datasets.columns import ReadAhead
from obsbuf._datasets.containers.base import MAX_ITEM_BYTES, StoredColumn
from obsbuf._datasets.containers.ranges import Cache
from obsbuf._datasets.containers.tfrecord.features import Feature
from obsbuf._datasets.containers.tfrecord.records import BYTES, FLOATS, INTEGERS, Record, Values
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._files.deflate import inflate
from obsbuf._memory.packing import Array

_STRING = Feature("text").item
_INTEGER_COST = 48  # the bytes that decoding one takes


def count(record: Record, values: Values, most: int) -> int:
    """How many numbers or strings there are, or any number over `most`."""
    if values.kind == INTEGERS:
        return sum(map(len, record.integer_stops(values)))
    if values.kind == BYTES:
        return len(record.strings(values, most))
    return (values.stop - values.start) // 4


class FeatureColumn(StoredColumn):
    """Images and texts are strings of bytes. A dataset may have millions, so each holds little."""

    __slots__ = ("_cache", "_record", "_start", "_stop", "feature")

    def __init__(
        self,
        record: Record,
        name: tuple[str, str],
        feature: Feature,
        values: Values,
        rows: int,
        cache: Cache,
    ) -> None:
        self._folder, self._key = name
        self._record, self.feature, self._cache = record, feature, cache
        self._start, self._stop = values.start, values.stop
        item, size = feature.item, values.stop - values.start
        width = math.prod(item.shape) if feature.form == "none" else 1
        if feature.form in ("image", "text"):
            super().__init__(rows, _STRING, cost=size // (rows or 1))
        else:
            super().__init__(rows, item, cost=(feature.kind == INTEGERS) * _INTEGER_COST * width)
        if size and values.kind != feature.kind:
            raise self._disagreement("values of another type")
        if size != 4 * rows * width if feature.kind == FLOATS else size < rows * width:
            raise self._disagreement(f"{count(record, values, rows):,} values")

    def read(self, start: int, stop: int, ahead: ReadAhead | None = None) -> Array:
        record, (shape, dtype) = self._record, self.item
        if start == stop:
            return np.empty((0, *shape), dtype)
        record.check()
        if self.feature.kind == FLOATS:
            first, size = self._start, 4 * math.prod(shape)
            values = np.frombuffer(
                record.file.read(first + start * size, first + stop * size), "<f4"
            )
        elif self.feature.kind == INTEGERS:
            spans = self._spans()
            values = record.integers(int(spans[start, 0]), int(spans[stop - 1, 1]))
        else:
            values = np.empty((stop - start, *shape), dtype)
            for row, span in enumerate(self._spans()[start:stop].tolist()):
                values[row] = self._decoded(record.file.read(*span))
        return values.astype(dtype, copy=False).reshape(stop - start, *shape)

    def _decoded(self, data: bytes) -> Array:
        if self.item.dtype == object:
            return np.frombuffer(data, np.uint8)
        raw = inflate(data, self.item.nbytes) if self.feature.form == "zlib" else data
        if raw is None or len(raw) != self.item.nbytes:
            raise self._disagreement("an item of another size")
        return np.ndarray(self.item.shape, self.item.dtype.newbyteorder("<"), raw)

    def _spans(self) -> Any:
        """Where each row starts and stops."""
        if (spans := self._cache.get(self)) is not None:
            return spans
        values = Values(self.feature.kind or 0, self._start, self._stop)
        if values.kind == BYTES:
            spans, width = self._record.strings(values, self.rows), 1
            found = len(spans)
        else:
            stops, found, width = [np.array([values.start])], 0, math.prod(self.item.shape)
            for piece in self._record.integer_stops(values):
                if found <= self.rows * width:
                    stops.append(piece[(-found - 1) % width :: width].copy())
                found += len(piece)
            edges = np.concatenate(stops)
            spans = np.stack([edges[:-1], edges[1:]], 1)
        if found != self.rows * width:
            raise self._disagreement(f"{found:,} values" if found < self.rows * width else "more")
        if (spans[:, 1] - spans[:, 0]).max() > 2 * MAX_ITEM_BYTES:
            raise self._record.error(f"has an item in {shown(self._key)} that is too large.")
        self._cache.put(self, spans, spans.nbytes)
        return spans

    def _disagreement(self, found: str) -> DemoError:
        self._record.check()
        shape, dtype = self.feature.item
        stated = f"{dtype} {shape}" if self.item.dtype != object else self.feature.form
        return self._record.error(
            f"disagrees with features.json: {shown(self._key)} should have {self.rows:,} rows of"
            f" {stated}, but has {found}."
        )
