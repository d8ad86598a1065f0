"""Steps in bulk, as tables of bytes: what a saved file holds, and what travels to a shard.

A table has a row for each step, for each frame of a log, or for each compressed byte. The columns
`obs` and `next_obs` hold the row of the log at which each value starts. See docs/formats.md.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.tree import Branch, Node, fields_of
from obsbuf._core import native
from obsbuf._files.names import dataset_names
from obsbuf._memory.packing import Array, Spec
from obsbuf._steps import frames
from obsbuf._steps.columns import part_of

PIECE_BYTES = 1 << 22
IMPORT_RUN = np.dtype([(name, np.int64) for name in ("lane", "row", "stop", "is_cut")])
"""Rows of a piece, for one lane. With `is_cut`, they do not follow that lane's last step."""
_EXPORT_RUN = np.dtype([(name, np.int64) for name in ("lane", "step", "left", "done", "follower")])
_FRAMES_PER_PIECE = 32  # at least, since each piece repeats the chain that it starts in
_MOST_TABLES = 64  # each costs time in every piece, so more columns than this are joined
_BYTE, _START = np.dtype(np.uint8), Spec((), np.dtype(np.int64))
_RANGE = Spec((2,), _START.dtype)


class Place(NamedTuple):
    table: str
    offset: int  # in each row
    item: Spec

    def view(self, rows: Array) -> Array:
        """The column, in rows of its table's bytes."""
        cells = rows[:, self.offset : self.offset + self.item.nbytes]
        return cells.view(self.item.dtype).reshape(len(rows), *self.item.shape)


class Log(NamedTuple):
    """A table of frames. The fields in it have the same starts."""

    obs: Place
    next_obs: Place
    depth: int
    encoded: str | None  # the table of their bytes, if its rows are only ranges of those
    frame_bytes: int


class Rows(NamedTuple):
    """A part of a table. One of compressed bytes ends with `native.SLACK_BYTES` of no meaning."""

    data: Array  # (rows, bytes)
    base: int = 0  # the number of the first


Piece = dict[str, Rows]


class Layout:
    """Which table holds each column. `tables` has the row of each, as a file declares it."""

    def __init__(
        self, parts: dict[str, Node], *, prioritized: bool, compress: bool, may_join: bool = True
    ) -> None:
        self.fields = fields_of(Branch(parts))
        names = [name for part, node in parts.items() for name in dataset_names(node, part)]
        self._joins = may_join and len(names) > _MOST_TABLES
        self.tables: dict[str, Spec] = {}
        self.columns: dict[str, Place] = {}
        self.frames: dict[str, Place] = {}  # by the column of obs
        self.logs: dict[str, Log] = {}  # by table
        for (column, field), name in zip(self.fields.items(), names, strict=True):
            if part_of(column) == "obs":
                self._add_frames(column, field, name.removeprefix("obs"), compress)
            elif part_of(column) != "next_obs":
                self.columns[column] = self._of_steps(name, Spec(field.shape, field.dtype))
        for name, dtype in {"mass": "float32", "first": "bool"}.items():
            if prioritized or name != "mass":
                self.columns[name] = self._of_steps(name, Spec((), np.dtype(dtype)))
        self.step_tables = [*dict.fromkeys(place.table for place in self.columns.values())]
        self.places = self._numbered()
        sizes = {log.encoded: log.frame_bytes for log in self.logs.values() if log.encoded}
        share = PIECE_BYTES // (len(sizes) or 1)
        self.encoded = {name: max(share, _FRAMES_PER_PIECE * size) for name, size in sizes.items()}
        """The tables of compressed bytes, and how much of each a piece holds."""
        self.step_bytes = sum(row.nbytes for row in self.tables.values())
        """What the usual step takes, without those."""

    def _add_frames(self, column: str, field: Field, path: str, compress: bool) -> None:
        depth = frames.stack_of(field)[1]
        encoded = f"compressed{path}" if compress and frames.is_compressible(field) else None
        is_joined = self._joins and not encoded
        table = f"joined/frames-{depth}" if is_joined else f"frames{path}"
        item = _RANGE if encoded else frames.frame_spec(field)
        self.frames[column] = self._place(table, item, is_joined)
        if table not in self.logs:
            obs, next_obs = (self._of_steps(side + path, _START) for side in frames.SIDES)
            self.logs[table] = Log(obs, next_obs, depth, encoded, frames.frame_spec(field).nbytes)
        self.columns[column], self.columns[f"next_{column}"] = self.logs[table][:2]
        if encoded:
            self.tables[encoded] = Spec((), _BYTE)

    def _of_steps(self, name: str, item: Spec) -> Place:
        return self._place("joined/steps" if self._joins else name, item, self._joins)

    def _place(self, table: str, item: Spec, is_joined: bool) -> Place:
        offset = self.tables[table].nbytes if table in self.tables else 0
        self.tables[table] = Spec((offset + item.nbytes,), _BYTE) if is_joined else item
        return Place(table, offset, item)

    def _numbered(self) -> Array:
        """The places as _core/pieces.c reads them."""
        numbers = {name: number for number, name in enumerate(self.tables)}
        places = [*map(self.columns.get, [*self.fields, "first", "mass"]), *self.frames.values()]
        pairs = [(numbers[place.table], place.offset) if place else (-1, 0) for place in places]
        logs = [self.logs[place.table] for place in self.frames.values()]
        return np.array(pairs + [(numbers.get(log.encoded or "", -1), 0) for log in logs], np.int64)

    def is_joined(self, place: Place) -> bool:
        """Whether its table is declared as bytes, and may hold other columns too."""
        return place.table.startswith("joined/")

    def column(self, piece: Piece, name: str) -> Array:
        return (place := self.columns[name]).view(piece[place.table].data)

    def decode(self, piece: Piece, start: int, stop: int) -> dict[str, Array]:
        """The columns of one or more rows, with the observations themselves."""
        values = {name: self.column(piece, name)[start:stop] for name in self.columns}
        for column, place in self.frames.items():
            field, log, rows = self.fields[column], self.logs[place.table], piece[place.table]
            sides = {side: values[side] - rows.base for side in (column, f"next_{column}")}
            low = min(starts.min() for starts in sides.values())
            found = place.view(rows.data[low : max(s.max() for s in sides.values()) + log.depth])
            if log.encoded:
                found = frames.decompress(field, found, *piece[log.encoded])
            values |= {s: frames.stacks_at(field, found, at - low) for s, at in sides.items()}
        return values

    def export(
        self, store: native.Store, runs: Array, rows: int, bases: dict[str, int], at_once: bool
    ) -> Iterator[Piece]:
        """Pieces of up to `rows` steps, all in the same memory. `runs` and `bases` move on.

        With `at_once`, there is only one.
        """
        sizes = dict.fromkeys(self.tables, rows)
        for table, log in self.logs.items():
            sizes[table] += (rows // 8 + min(rows, len(runs))) * log.depth
            if log.encoded:
                sizes[log.encoded] = min(self.encoded[log.encoded], log.frame_bytes * sizes[table])
        slack = dict.fromkeys(sizes, 0) | dict.fromkeys(self.encoded, native.SLACK_BYTES)
        room: dict[str, Array] = {}
        while runs["left"].any():
            room = room or {
                name: np.empty((size + slack[name], self.tables[name].nbytes), _BYTE)
                for name, size in sizes.items()
            }
            tables = tuple((room[name][:size], bases[name]) for name, size in sizes.items())
            counts = store.export(self.places, tables, tried := runs.copy())
            used = dict(zip(sizes, counts, strict=True))
            if tried["left"].any() and (at_once or not used[self.step_tables[0]]):
                sizes, room = {name: 2 * size for name, size in sizes.items()}, {}
                continue
            piece = {n: Rows(room[n][: count + slack[n]], bases[n]) for n, count in used.items()}
            runs[:] = tried
            bases |= {name: bases[name] + count for name, count in used.items()}
            yield piece


def runs_to_export(lanes: Any, starts: Any, stops: Any) -> Array:
    """Its field "done" will count the steps of each. _core/pieces.c has the others."""
    runs = np.zeros(len(lanes), _EXPORT_RUN)
    runs["lane"], runs["step"], runs["left"] = lanes, starts, np.subtract(stops, starts)
    return runs
