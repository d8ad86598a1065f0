"""Finds the rows of each episode in arrays that hold many: end to end, or stacked."""

import numpy as np

from obsbuf._datasets.columns import Column, ReadAhead, pieces
from obsbuf._datasets.containers.base import StoredColumn
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.layouts.flat import MAX_EPISODES, Span, flagged_rows
from obsbuf._datasets.roles import per_step
from obsbuf._memory.packing import Array, Spec


class Unstacked(StoredColumn):
    """An `(episode, time, ...)` array as `(episode * time, ...)`, with its padding."""

    __slots__ = ("_stored", "width")

    def __init__(self, stored: StoredColumn) -> None:
        self.width, *shape = stored.item.shape
        item, cost = Spec(tuple(shape), stored.item.dtype), stored.cost // (self.width or 1)
        super().__init__(stored.rows * self.width, item, stored.chunk_rows * self.width or 1, cost)
        self._stored, self._folder, self._key = stored, "", stored.name

    def read(self, start: int, stop: int, ahead: ReadAhead | None = None) -> Array:
        if start == stop:
            return np.empty((0, *self.item.shape), self.item.dtype)
        if ahead:
            return ahead.read(self, start, stop)
        first, skipped = divmod(start, self.width)
        block = self._stored.read(first, -(-stop // self.width))
        rows = block.reshape(len(block) * self.width, *self.item.shape)
        return rows if len(rows) == stop - start else rows[skipped:][: stop - start].copy()


def last_rows(key: str, column: Column, rows: int) -> Array:
    """The last row of each episode that lies end to end. `key` says what `column` holds."""
    if key in ("ends", "starts", "ids"):
        _check_rows(key, column, rows)
        if key == "ends":
            return flagged_rows([per_step("truncated", column)])
        stops = _changes(column) if key == "ids" else flagged_rows([per_step("truncated", column)])
    elif key == "lengths":
        stops = np.cumsum(_counts(key, column, rows))
        if (total := int(stops[-1:].sum())) != rows:
            fix = "If the arrays are (episode, time, ...), add stacked = true."
            raise DemoError(f"lengths: they add up to {total:,}, for {rows:,} actions. {fix}")
    elif (np.diff(stops := _counts(key, column, rows)) < 0).any():
        fix = "Name flags with `ends` or `starts`, and counts with `lengths`."
        raise DemoError(f"offsets: expected row numbers that rise, but some fall. {fix}")
    stops = np.union1d(stops, [rows])
    return np.array(stops[stops > 0] - 1)


def stacked_spans(key: str | None, column: Column | None, count: int, width: int) -> list[Span]:
    """The rows of each episode in an `Unstacked`."""
    if count > MAX_EPISODES:
        raise DemoError(f"stacked: more than {MAX_EPISODES:,} episodes, which is the limit.")
    lengths = np.full(count, width)
    if column and key == "ends":
        _check_rows(key, column, count * width)
        flagged = flagged_rows([per_step("truncated", column)])
        np.minimum.at(lengths, flagged // width, flagged % width + 1)
    elif column and len(lengths := _counts("lengths", column, width)) != count:
        raise DemoError(
            f"lengths: expected one for each of {count:,} episodes, not {column.rows:,}."
        )
    return [(i * width, i * width + length) for i, length in enumerate(lengths.tolist())]


def _check_rows(key: str, column: Column, rows: int) -> None:
    if column.rows != rows:
        found = f"`{key}` has {column.rows:,} rows for {rows:,} actions"
        raise DemoError(f"mismatched lengths: {found}. If it holds row numbers, use `offsets`.")


def _changes(column: Column) -> Array:
    if column.item.shape not in ((), (1,)) or column.item.dtype == object:
        raise DemoError("ids: expected one number for each step.")
    found, at, last = [np.empty(0, np.int64)], 0, None
    for piece in map(np.ravel, pieces([column])):
        before = np.concatenate([piece[:1] if last is None else last, piece[:-1]])
        found.append(np.flatnonzero(piece != before) + at)
        at, last = at + len(piece), piece[-1:]
        if sum(map(len, found)) >= MAX_EPISODES:
            raise DemoError(f"ids: more than {MAX_EPISODES:,} episodes, which is the limit.")
    return np.concatenate(found)


def _counts(key: str, column: Column, most: int) -> Array:
    shape, dtype = column.item
    if shape not in ((), (1,)) or dtype.kind not in "iuf" or column.rows > MAX_EPISODES + 1:
        found = shown(f"{(column.rows, *shape)} {dtype}")
        raise DemoError(f"{key}: expected a number for each episode, found {found}.")
    values = column.whole().ravel()
    if len(odd := values[~((values >= 0) & (values <= most) & (values == np.round(values)))]):
        raise DemoError(f"{key}: expected whole numbers from 0 to {most:,}, found {odd[0]}.")
    return values.astype(np.int64)
