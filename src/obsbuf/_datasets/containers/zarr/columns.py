"""A Zarr array, as a column."""

import bisect
import contextlib
import itertools
import math
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from obsbuf._datasets.columns import PIECE_BYTES, ReadAhead, rows_per_piece
from obsbuf._datasets.containers.base import Container, StoredColumn, as_rows, item_of
from obsbuf._datasets.containers.ranges import Cache, File
from obsbuf._datasets.containers.zarr.codecs import blosc_part, strings, without_crc32c
from obsbuf._datasets.containers.zarr.keys import Keys
from obsbuf._datasets.containers.zarr.metadata import Metadata
from obsbuf._datasets.containers.zips import ZipMember
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.frames import assign
from obsbuf._datasets.options import spelled
from obsbuf._datasets.pool import run_in_parallel
from obsbuf._errors import printable
from obsbuf._memory.limits import available_cores, in_units
from obsbuf._memory.packing import Array, Shape
from obsbuf._threads import fork_safe_lock

_MAX_CHUNK_BYTES, _MAX_INDEX_BYTES = 1 << 28, 1 << 24
_MAX_MISSING_BYTES, _MAX_MISSING_FILES = 1 << 34, 1 << 18
_SMALL_CHUNK = 1 << 20  # is decoded whole, as its blocks would be few
_LARGE_CHUNK = (96 << 20) // min(available_cores(), 8)  # too large to decode one on each core
_WORTH_THREADS = 1 << 13
_ONE_AT_A_TIME = fork_safe_lock()
_LEFT_OUT = 2**64 - 1  # in the index of a shard
_Span = tuple[File | ZipMember, int, int]  # where a chunk's bytes start and stop


class ZarrColumn(StoredColumn):
    """Also reads text, and as one row an array without axes."""

    def __init__(
        self, store: Container, keys: Keys, cache: Cache, folder: str, name: str, array: Metadata
    ) -> None:
        self._store, self._keys, self._cache, self._array = store, keys, cache, array
        self._folder, self._key, self._prefix = "", name, f"{folder}/"
        self._decoders, self._fill = array.decoders(), array.fill_value()
        self._size = array.chunk_bytes
        self._lost, self._loss = list[int](), ""  # files, by their first coordinate; and in words
        self._inside = tuple(w // p for w, p in zip(array.files, array.chunks, strict=True))
        self._limit("a chunk", self._size, _MAX_CHUNK_BYTES)
        self._limit("a shard's index", 16 * math.prod(self._inside), _MAX_INDEX_BYTES)
        # Whether some rows of a chunk can be read without the others.
        self._is_divisible = (
            [name for name, _ in array.codecs] in ([], ["blosc"])
            and self._size > _SMALL_CHUNK
            and array.dtype.kind != "O"
            and array.axes == tuple(sorted(array.axes))
        )
        chunk_rows = 1 if self._is_divisible or not array.shape else array.chunks[0]
        super().__init__((*array.shape, 1)[0], item_of(array.shape, array.dtype), chunk_rows)
        self._limit("a row of chunks", self._size * math.prod(map(len, self._across())), 1 << 36)
        if array.dtype.kind == "O":
            self.cost = PIECE_BYTES // 64  # a guess at a frame, as the lengths are not known

    def _limit(self, what: str, size: int, most: int) -> None:
        if size > most:
            found = f"has {what} of {in_units(size)}, which is too large"
            raise DemoError(f"of shape {self._array.shape} {found}: the limit is {in_units(most)}.")

    def _across(self) -> list[range]:
        """The coordinates of the chunks that share a row."""
        sides = zip(self._array.shape[1:], self._array.chunks[1:], strict=True)
        return [range(-(-whole // part)) for whole, part in sides]

    def judge_missing(self) -> str | None:
        """Takes missing files for lost, or else says in words which will read as the fill value."""
        array, (missing, total) = self._array, self._missing()
        if not missing:
            return None
        kind = "shards" if array.index else "chunks"
        text = f"{len(missing):,} of {total:,} {kind}, first {array.file_name(missing[0])}"
        if self._store.fill_missing or self._may_be_left_out(missing):
            return f"{text}, read as {self._fill}"
        fix = f"If its writer left out those that hold only {self._fill}, pass"
        fix = f"Copy the store again. {fix} {spelled('fill_missing')}."
        self._loss = f"chunks of {shown(self.name)} are missing ({text}). {fix}"
        self._lost = sorted({(*place, 0)[0] for place in missing})
        return None

    def require_stored(self, start: int, stop: int) -> None:
        if self._lost and start < stop:
            height = (*self._array.files, 1)[0]
            first = bisect.bisect_left(self._lost, start // height)
            if first < len(self._lost) and self._lost[first] * height < stop:
                raise self._store.error(self._loss)

    def _missing(self) -> tuple[list[Shape], int]:
        """The coordinates of its missing files, and the number of all."""
        array, missing = self._array, list[Shape]()
        grid = [-(-whole // part) for whole, part in zip(array.shape, array.files, strict=True)]
        size = math.prod(map(min, array.files, array.shape)) * array.dtype.itemsize
        for start in range(0, total := math.prod(grid), 4096):
            numbers, axes = np.arange(start, min(start + 4096, total)), list[Any]()
            for side in reversed(grid):
                numbers, axis = np.divmod(numbers, min(side, 1 << 62))
                axes.insert(0, axis.tolist())
            places = [*zip(*axes, strict=True)] or [()]
            found = self._keys.has([self._prefix + array.file_name(place) for place in places])
            missing += itertools.compress(places, ~found)
            least = max(len(missing), total - self._keys.count)  # a vast shape is refused at once
            if least > _MAX_MISSING_FILES or least * size > _MAX_MISSING_BYTES:
                most = f"{in_units(_MAX_MISSING_BYTES)} or {_MAX_MISSING_FILES:,} chunks"
                lack = f"has a missing part that is too large: the limit is {most}"
                raise DemoError(f"of shape {array.shape} {lack}. Copy the store again.")
        return missing, total

    def _may_be_left_out(self, missing: list[Shape]) -> bool:
        """Whether the store shows that the fill value is a usual one there."""
        array, gaps = self._array, set(missing)
        if array.has_every_chunk or array.dtype.kind not in "biuf":
            return False
        if not array.shape or array.dtype.kind == "b":
            return True
        (number, *across), height = missing[0], array.files[0]
        if missing == [(0,) * len(array.shape)] and height == 1 < self.rows:
            return True  # a simulator's first frame is often black
        others = itertools.chain(range(number)[-1:], range(number, -(-self.rows // height)))
        near = next((n for n in others if (n, *across) not in gaps), None)
        if near is None:
            return math.prod(self.item.shape) == 1  # as rewards that are all 0
        rows = np.arange(near * height, min((near + 1) * height, self.rows))
        most = rows_per_piece([self])
        tile = (slice(i * n, (i + 1) * n) for i, n in zip(across, array.files[1:], strict=True))
        values = self._gather(rows[-most:] if near < number else rows[:most])[:, *tile]
        is_fill = (values == self._fill) | (np.isnan(values) & np.isnan(self._fill))
        return bool(is_fill.reshape(len(values), -1).all(1).any())

    def whole_array(self) -> Array:
        """In the stored dtype."""
        values = self._gather(np.arange(self.rows)) if self._array.shape else self._chunk(())
        values = self._fill if values is None else values
        if not self._array.is_text:
            return values
        texts = [bytes(item).decode("utf-8", "surrogateescape") for item in values.flat]
        return np.array(texts, object).reshape(values.shape)

    def read(self, start: int, stop: int, ahead: ReadAhead | None = None) -> Array:
        if ahead and self.chunk_rows > 1 and start < stop and self.item.dtype != object:
            return ahead.read(self, start, stop)
        return self.take(np.arange(start, stop))

    def take(self, rows: Array) -> Array:
        return as_rows(self._gather(rows), self.item)

    def _gather(self, rows: Array) -> Array:
        array, height = self._array, self._array.chunks[0]
        shape = (len(rows), *array.shape[1:])
        if not math.prod(shape):
            return np.empty(shape, array.dtype)
        numbers = rows // height
        cuts = numbers[1:] != numbers[:-1]
        if self._is_divisible:
            cuts |= rows[1:] - rows[:-1] > 1
        bounds = [0, *(np.flatnonzero(cuts) + 1).tolist(), len(rows)]
        jobs = list(itertools.product(itertools.pairwise(bounds), *self._across()))

        def fetch(job: Any) -> Array | None:
            (start, stop), *across = job
            number = int(numbers[start])
            return self._rows((number, *across), rows[start:stop] - number * height)

        def place(job: Any) -> None:
            (start, stop), *across = job
            spans = zip(across, array.chunks[1:], strict=True)
            target = result[start:stop, *(slice(i * side, (i + 1) * side) for i, side in spans)]
            if (part := fetch(job)) is None:
                target[...] = self._fill
            else:
                assign(target, part[tuple(map(slice, target.shape))])

        is_in_one = len(jobs) == 1 and array.chunks[1:] == shape[1:]
        if is_in_one and (part := fetch(jobs[0])) is not None:
            return part
        result = np.empty(shape, array.dtype)
        if self._size >= _WORTH_THREADS:
            run_in_parallel(place, jobs)
        else:
            for job in jobs:
                place(job)
        return result

    def _rows(self, place: Shape, rows: Array) -> Array | None:
        """Some rows of one chunk. None if the store lacks it."""
        array, first, stop = self._array, int(rows[0]), int(rows[-1]) + 1
        if not self._is_divisible:
            with _ONE_AT_A_TIME if self._size > _LARGE_CHUNK else contextlib.nullcontext():
                if (chunk := self._chunk(place)) is None:
                    return None
                is_most = stop - first == len(rows) and 2 * len(rows) > len(chunk)
                part = chunk[first:stop] if is_most else chunk[rows]
                del chunk  # before the next thread makes its own
                return part
        with self._decoding(place):
            if not (span := self._span(place)):
                return None
            file, start, end = span
            row, read = self._size // array.chunks[0], _reader(span)
            if array.codecs:
                data = blosc_part(read, end - start, self._size, first * row, stop * row)
            elif end - start == self._size:
                data = file.read(start + first * row, start + stop * row)
            else:
                raise ValueError(f"it has {end - start:,} bytes, and not {self._size:,}")
            return np.frombuffer(data, array.dtype).reshape(len(rows), *array.chunks[1:])

    def _chunk(self, place: Shape) -> Array | None:
        array = self._array
        chunk: Array | None = self._cache.get((self, place))
        if chunk is not None:
            return chunk
        with self._decoding(place):
            if not (span := self._span(place)):
                return None
            is_varying = array.dtype.kind == "O"
            most = _MAX_CHUNK_BYTES if is_varying else self._size + self._size // 8 + 4096
            if span[2] - span[1] > 2 * most:
                raise ValueError(f"it has {span[2] - span[1]:,} bytes, which is too large")
            data: Any = span[0].read(*span[1:])
            for decode in self._decoders:
                data = decode(data, most)
            data = np.frombuffer(data, np.uint8)
            if is_varying:
                chunk = strings(data.copy(), math.prod(array.chunks))
            elif len(data) == self._size:
                chunk = data.view(array.dtype)
            else:
                raise ValueError(f"it holds {len(data):,} bytes, and not {self._size:,}")
        chunk = chunk.reshape(array.stored_shape).transpose(np.argsort(array.axes).tolist())
        if self.chunk_rows > 1:
            self._cache.put((self, place), chunk, len(data) + is_varying * 120 * chunk.size)
        return chunk

    def _file(self, place: Shape) -> File | ZipMember | None:
        name = self._array.file_name(tuple(map(int.__floordiv__, place, self._inside)))
        return self._keys.get(self._prefix + name)

    def _span(self, place: Shape) -> _Span | None:
        if (file := self._file(place)) is None:
            if self._lost:
                raise self._store.error(self._loss)
            return None
        if not self._array.index:
            return file, 0, file.size
        shard, inside = zip(*map(divmod, place, self._inside), strict=True)
        if (index := self._cache.get((self, "index", shard))) is None:
            is_last, has_checksum = self._array.index
            if (size := 16 * math.prod(self._inside) + 4 * has_checksum) > file.size:
                raise ValueError("it is shorter than its index")
            data = file.read(file.size - size, file.size) if is_last else file.read(0, size)
            data = without_crc32c(data) if has_checksum else data
            index = np.frombuffer(data, "<u8").reshape(*self._inside, 2)
            self._cache.put((self, "index", shard), index, size)
        start, length = index[inside].tolist()
        if start == length == _LEFT_OUT:  # by the writer, as it equals the fill value
            return None
        if start + length > file.size:
            raise ValueError("it is shorter than its index says")
        return file, start, start + length

    @contextlib.contextmanager
    def _decoding(self, place: Shape) -> Iterator[None]:
        try:
            yield
        except DemoError:
            raise
        except (ValueError, TypeError, RuntimeError, OverflowError, struct.error) as error:
            if isinstance(file := self._file(place), File):
                file.refuse_pointer()
            name = self._array.file_name(tuple(map(int.__floordiv__, place, self._inside)))
            found = "is damaged or truncated, or disagrees with its array's metadata"
            cause = f"({printable(str(error))}). Copy the store again."
            raise self._store.error(
                f"the chunk {shown(self.name)}/{name} {found} {cause}"
            ) from None


def _reader(span: _Span) -> Callable[[int, int], bytes]:
    file, first, last = span
    return lambda start, stop: file.read(min(first + start, last), min(first + stop, last))
