"""Columns: arrays whose rows are read, or computed, only when asked for."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from obsbuf._memory.packing import Array, Spec, round_up

PIECE_BYTES = 1 << 22
_AHEAD_BYTES = 1 << 27


class Column:
    """`rows` items. `chunk_rows` of them cost as much to read as one.

    A row takes `cost` bytes to make. What `read` returns may be shared, so it is never changed.
    """

    __slots__ = ("chunk_rows", "cost", "item", "rows")

    def __init__(self, rows: int, item: Spec, chunk_rows: int = 1, cost: int = 0) -> None:
        self.rows, self.item, self.chunk_rows, self.cost = (
            rows,
            item,
            chunk_rows,
            cost or item.nbytes or 1,
        )

    def read(self, start: int, stop: int, ahead: "ReadAhead | None" = None) -> Array:
        raise NotImplementedError

    def take(self, rows: Array) -> Array:
        """The rows with these numbers, which increase."""
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
        parts = [self.read(int(run[0]), int(run[-1]) + 1) for run in runs]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def each(self, rows: list[int]) -> Iterable[Array]:
        """As `take`, for a caller that needs them in no one array."""
        return self.take(np.array(rows))

    def part(self, start: int, stop: int) -> "Column":
        return self if (start, stop) == (0, self.rows) else _Window(self, start, stop)

    def whole(self) -> Array:
        return joined([self])


def rows_per_piece(columns: Iterable[Column]) -> int:
    return max(1, PIECE_BYTES // sum(column.cost for column in columns))


def pieces(columns: Sequence[Column]) -> Iterator[Array]:
    """Like columns end to end, a few megabytes at a time. They may be windows on one dataset."""
    ahead = ReadAhead(columns[:1])
    for whole, first, stop in _stretches(columns):
        size = rows_per_piece([whole])
        for start in range(first, stop, size):
            yield whole.read(start, min(start + size, stop), ahead)


def _stretches(columns: Sequence[Column]) -> Iterator[tuple[Column, int, int]]:
    """Windows that adjoin are read as one, since a read costs as much as many short episodes."""
    whole, first, stop = None, 0, 0
    for column in columns:
        source, start = (column.source, column.start) if type(column) is _Window else (column, 0)
        if source is not whole or start != stop:
            if whole:
                yield whole, first, stop
            whole, first = source, start
        stop = start + column.rows
    if whole:
        yield whole, first, stop


def joined(columns: Sequence[Column]) -> Array:
    """Like columns end to end, in one new array."""
    shape, dtype = columns[0].item
    result, at = np.empty((sum(column.rows for column in columns), *shape), dtype), 0
    for piece in pieces(columns):
        result[at : at + len(piece)] = piece
        at += len(piece)
    return result


class ReadAhead:
    """For reading some columns from start to end: keeps the rest of each chunk that was inflated.

    A chunk too large to keep is inflated once for each part of it that fits.
    """

    def __init__(self, columns: Iterable[Column]) -> None:
        self._rows = _AHEAD_BYTES // (sum(column.cost for column in columns) or 1)
        self._kept: dict[Column, tuple[int, Array]] = {}

    def read(self, column: Column, start: int, stop: int) -> Array:
        first, block = self._kept.pop(column, (0, np.empty(0)))
        if not first <= start < first + len(block):
            del block
            end = min(round_up(stop, column.chunk_rows), column.rows, max(stop, start + self._rows))
            self._make_room((end - start) * column.cost)
            first, block = start, column.read(start, end)
        rows = block[start - first : stop - first]
        if block.nbytes > 2 * PIECE_BYTES and len(rows) < len(block):
            rows = rows.copy()  # a view would keep all of the block alive
        if stop < first + len(block):
            self._kept[column] = first, block
        del block
        if (done := start + len(rows)) < stop:
            return np.concatenate([rows, self.read(column, done, stop)])
        return rows

    def _make_room(self, size: int) -> None:
        kept = self._kept
        while kept and size + sum(block.nbytes for _, block in kept.values()) > _AHEAD_BYTES:
            del kept[next(iter(kept))]


class InMemory(Column):
    """Rows that are in memory."""

    __slots__ = ("_array",)

    def __init__(self, array: Array) -> None:
        super().__init__(len(array), Spec(array.shape[1:], array.dtype))
        self._array = array

    def read(self, start: int, stop: int, ahead: ReadAhead | None = None) -> Array:
        return self._array[start:stop]


def constant(rows: int, item: Spec, value: object = 0) -> Column:
    return InMemory(np.broadcast_to(np.array(value, item.dtype), (rows, *item.shape)))


class LastFlag(Column):
    """Flags, of which only the last may be set."""

    __slots__ = ("_is_set",)
    _ITEM = Spec((), np.dtype(bool))

    def __init__(self, rows: int, is_set: bool = True) -> None:
        super().__init__(rows, self._ITEM)
        self._is_set = is_set

    def read(self, start: int, stop: int, ahead: ReadAhead | None = None) -> Array:
        flags = np.zeros(stop - start, bool)
        flags[-1:] = self._is_set and stop == self.rows
        return flags


class _Window(Column):
    __slots__ = ("source", "start")

    def __init__(self, source: Column, start: int, stop: int) -> None:
        super().__init__(stop - start, source.item, source.chunk_rows, source.cost)
        self.source, self.start = source, start

    def read(self, start: int, stop: int, ahead: ReadAhead | None = None) -> Array:
        return self.source.read(self.start + start, self.start + stop, ahead)

    def take(self, rows: Array) -> Array:
        return self.source.take(self.start + rows)

    def each(self, rows: list[int]) -> Iterable[Array]:
        return self.source.each([self.start + row for row in rows])


class Derived(Column):
    """A function of the same rows of other columns."""

    __slots__ = ("_function", "_sources")

    def __init__(self, function: Callable[..., Array], item: Spec, *sources: Column) -> None:
        cost = max(item.nbytes, sum(source.cost for source in sources))
        super().__init__(sources[0].rows, item, max(source.chunk_rows for source in sources), cost)
        self._function, self._sources = function, sources

    def read(self, start: int, stop: int, ahead: ReadAhead | None = None) -> Array:
        return self._function(*[source.read(start, stop, ahead) for source in self._sources])

    def take(self, rows: Array) -> Array:
        return self._function(*[source.take(rows) for source in self._sources])


class NotRepeatedError(Exception):
    """A stored `next_obs` is not the following `obs`, so one column cannot stand for both."""


class Chained(Column):
    """The T + 1 observations in T of `obs` and T of `next_obs`, compared as they are read."""

    __slots__ = ("_name", "_next", "_now")

    def __init__(self, name: str, now: Column, following: Column) -> None:
        super().__init__(now.rows + 1, now.item, now.chunk_rows, now.cost + following.cost)
        self._name, self._now, self._next = name, now, following

    def read(self, start: int, stop: int, ahead: ReadAhead | None = None) -> Array:
        now = self._now.read(start, min(stop, self._now.rows), ahead)
        following = self._next.read(max(start - 1, 0), stop - 1, ahead)
        repeats = now if start else now[1:]
        if not _are_same(repeats, following[: len(repeats)]):
            raise NotRepeatedError(self._name)
        return now if stop < self.rows else np.concatenate([now, following[-1:]])


def _are_same(now: Array, following: Array) -> bool:
    if np.array_equal(now, following, equal_nan=now.dtype.kind == "f"):
        return True
    with np.errstate(over="ignore"):  # some writers keep `next_obs` alone in single precision
        return now.dtype == "f8" and np.array_equal(now.astype("f4"), following, equal_nan=True)
