"""Gathers steps from disk: finds where each lies, and reads each chunk of rows once."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from obsbuf._datasets.columns import Column, joined, rows_per_piece
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._datasets.pool import run_in_parallel
from obsbuf._memory.packing import Array, Spec

_KEPT_BYTES = 96 << 20
_SMALL_ROW = 1 << 12
_Wish = tuple[Array, Array, Array]  # episodes, rows in them, and the array that they go to
_Run = dict[int, list[tuple[Array, int]]]  # rows that lie close together, and where each goes


class _Table:
    """One path over all episodes."""

    def __init__(self, columns: list[Column]) -> None:
        self.columns, self.item = columns, columns[0].item
        self._starts = np.cumsum([0, *(column.rows for column in columns)])
        self.nbytes = int(self._starts[-1]) * self.item.nbytes
        self.is_kept = False
        self._whole: Array | None = None

    def copy_kept(self, episodes: Array, rows: Array, target: Array) -> None:
        if self._whole is None:
            self._whole = joined(self.columns)
        out = target.reshape(rows.shape + self.item.shape)
        # The rows are known to exist, and the default mode would copy them twice.
        self._whole.take(self._starts.take(episodes) + rows, 0, out, "clip")

    def jobs(self, wanted: list[_Wish]) -> Iterator[Callable[[], None]]:
        """Calls that fill the targets. Each reads one run."""
        places, targets = [], []
        for episodes, rows, target in wanted:
            places.append((self._starts[episodes] + rows).ravel())
            targets.append(target.reshape(rows.size, *self.item.shape))
        rows = np.concatenate(places)
        order = np.argsort(rows)
        owners = np.searchsorted(self._starts, rows[order], "right") - 1
        local = (rows[order] - self._starts[owners]).tolist()
        slots = [(target, i) for target in targets for i in range(len(target))]
        run: _Run = {}
        episode, last, most = 0, 0, rows_per_piece(self.columns[:1])
        for owner, row, number in zip(owners.tolist(), local, order.tolist(), strict=True):
            is_near = owner == episode and row - last <= self.columns[owner].chunk_rows
            if run and not (is_near and len(run) < most):
                yield functools.partial(_read_run, self.columns[episode], run)
                run = {}
            episode, last = owner, row
            run.setdefault(row, []).append(slots[number])
        yield functools.partial(_read_run, self.columns[episode], run)


def _read_run(column: Column, run: _Run) -> None:
    for values, slots in zip(column.each([*run]), run.values(), strict=True):
        for target, i in slots:
            target[i] = values


class Tables:
    """Some paths over all episodes. The `rare` ones get only the memory that the others leave."""

    def __init__(self, episodes: list[LazyEpisode], paths: list[str], rare: list[str]) -> None:
        tables = {path: _Table([each.columns[path] for each in episodes]) for path in paths + rare}
        room = _KEPT_BYTES  # for small rows, which cost as much to seek as a frame
        for path in sorted(tables, key=lambda path: (path in rare, tables[path].nbytes)):
            table = tables[path]
            table.is_kept = table.item.nbytes <= _SMALL_ROW and table.nbytes <= room
            room -= table.nbytes * table.is_kept
        self._tables = tables

    def __contains__(self, path: str) -> bool:
        return path in self._tables

    def item(self, path: str) -> Spec:
        return self._tables[path].item

    def copy(self, wishes: list[tuple[str, Array, Array, Array]]) -> None:
        """Each wish is a path, episodes, rows in them, and the array that those go to."""
        wanted: dict[str, list[_Wish]] = {}
        for path, episodes, rows, target in wishes:
            if (table := self._tables[path]).is_kept:
                table.copy_kept(episodes, rows, target)
            elif rows.size:
                wanted.setdefault(path, []).append((episodes, rows, target))
        if wanted:
            jobs = [job for path, each in wanted.items() for job in self._tables[path].jobs(each)]
            run_in_parallel(lambda job: job(), jobs)
