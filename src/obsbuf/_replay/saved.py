"""Reads a replay buffer's file, and trusts nothing in it. docs/formats.md describes it."""

import contextlib
import json
import math
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from obsbuf._contract.schema import Schema
from obsbuf._contract.serial import MAX_CHARACTERS
from obsbuf._core import native
from obsbuf._errors import DeviceError, DTypeError, brief, printable
from obsbuf._files.deflate import crc32
from obsbuf._files.hdf5 import obstacle, open_to_read, transfer
from obsbuf._memory.packing import Array, Shape
from obsbuf._replay.pieces import PIECE_BYTES, Layout, Piece, Rows
from obsbuf._replay.settings import parts_of

FORMAT, VERSION = "obsbuf-replay", 2
_MAX_HEADER = 8 * MAX_CHARACTERS
CHUNK_BYTES = 1 << 20


class SavedSteps:
    """The steps of all lanes in turn, in an open `h5py.File`. Raises if it is not as described."""

    def __init__(self, file: Any) -> None:
        self._file = file
        _expect(_attribute(file, "format") == FORMAT.encode(), "it is not a saved replay buffer")
        version = _attribute(file, "version")
        upgrade = f"its version is {brief(version)}, not {VERSION}: upgrade obsbuf"
        _expect(version in (1, VERSION), upgrade)
        text = self._dataset("header", (), None, has_checksums=True)
        _expect(text.dtype.kind == "S" and text.nbytes <= _MAX_HEADER, "its header is not text")
        self.header = header = {"compress": False} | json.loads(text[0])
        self.schemas: dict[str, Any] = {
            name: header[name] and Schema.from_json(json.dumps(header[name]))
            for name in ("obs", "action", "reward", "extras")
        }
        self.parts = parts_of(self.schemas)
        self.lane_steps = [lane["steps"] for lane in header["lanes"]]
        _expect(all(type(n) is int and n >= 0 for n in self.lane_steps), "a lane has no length")
        self.steps = sum(self.lane_steps)

        options = {"prioritized": bool(header["sampler"]), "compress": bool(header["compress"])}
        self.layout = layout = Layout(self.parts, **options, may_join=version > 1)
        self._datasets = {
            name: self._dataset(name, *row, has_checksums=version == 1)
            for name, row in layout.tables.items()
        }
        self._lengths = {name: len(dataset) for name, dataset in self._datasets.items()}
        lengths = {self._lengths[name] for name in layout.step_tables}
        _expect(lengths == {self.steps}, "its lengths disagree")
        size = sum(self._lengths[name] * row.nbytes for name, row in layout.tables.items())
        _expect(size <= file.id.get_filesize(), "it is shorter than its contents")
        self._rows_per_piece = PIECE_BYTES * self.steps // (size or 1) + 1
        self._checked = dict.fromkeys(self._datasets, (0, 0))  # rows, and their CRC
        self._rooms: dict[str, Array] = {}  # which stay in the cache

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, int, Piece]]:
        """Those rows, each piece with the rows at which it starts and stops, until the next."""
        rows = self._rows_per_piece
        while start < stop:
            end = min(start + rows, stop)
            piece = {name: self._rows(name, start, end) for name in self.layout.step_tables}
            if not self._add_frames(piece, end - start):
                rows = (end - start) // 2
                continue
            yield start, end, piece
            start, rows = end, min(2 * rows, self._rows_per_piece)

    def step_at(self, starts: list[int]) -> dict[str, Array]:
        """A step of zeros, but for the observations, which both start at these rows of frames."""
        layout = self.layout
        piece = {
            n: Rows(np.zeros((1, layout.tables[n].nbytes), np.uint8)) for n in layout.step_tables
        }
        for column, start in zip(layout.frames, starts, strict=True):
            layout.column(piece, column)[0] = layout.column(piece, f"next_{column}")[0] = start
        self._add_frames(piece, 1)
        return layout.decode(piece, 0, 1)

    def first_rows(self) -> Array:
        """The steps that start an episode."""
        place = self.layout.columns["first"]
        found = [
            rows.base + np.flatnonzero(place.view(rows.data)) for rows in self._rest(place.table, 0)
        ]
        return np.concatenate([np.zeros(0, np.int64), *found])

    def verify(self) -> None:
        """Check every byte. Rows that were read in order are not read again."""
        for name in self._datasets:
            deque(self._rest(name, self._checked[name][0]), 0)
            is_intact = self._checked[name][1] == self.header["crc32"][name]
            _expect(is_intact, f"it is damaged (the checksum of {printable(name)} does not match)")

    def _add_frames(self, piece: Piece, steps: int) -> bool:
        """False if its steps have far more compressed bytes than most, and should be fewer."""
        for table, log in self.layout.logs.items():
            sides = [place.view(piece[place.table].data) for place in (log.obs, log.next_obs)]
            low, high = int(min(s.min() for s in sides)), int(max(s.max() for s in sides))
            _expect(high - low < 2 * log.depth * steps, f"{printable(table)} lacks frames")
            piece[table] = self._rows(table, low, high + log.depth)
            if log.encoded:
                ranges = piece[table].data.view(np.int64)
                low, high = int(ranges.min()), int(ranges.max())
                if steps > 1 and high - low > 2 * self.layout.encoded[log.encoded]:
                    return False
                piece[log.encoded] = self._rows(log.encoded, low, high, native.SLACK_BYTES)
        return True

    def _rest(self, name: str, start: int) -> Iterator[Rows]:
        step = PIECE_BYTES // (self.layout.tables[name].nbytes or 1) + 1
        for low in range(start, self._lengths[name], step):
            yield self._rows(name, low, min(low + step, self._lengths[name]))

    def _rows(self, name: str, start: int, stop: int, slack: int = 0) -> Rows:
        _expect(0 <= start <= stop <= self._lengths[name], f"{printable(name)} lacks frames")
        row, (checked, crc) = self.layout.tables[name], self._checked[name]
        if name not in self._rooms or len(self._rooms[name]) < stop - start + slack:
            self._rooms[name] = np.empty(((stop - start) * 9 // 8 + slack, row.nbytes), np.uint8)
        data = self._rooms[name][: stop - start + slack]
        if (rows := data[: stop - start]).size:
            values = rows.view(row.dtype).reshape(-1, *row.shape)
            transfer(self._datasets[name].id, start, values, writes=False)
        if start <= checked < stop:
            self._checked[name] = stop, crc32(rows[checked - start :], crc)
        return Rows(data, start)

    def _dataset(self, name: str, shape: Shape, dtype: Any, *, has_checksums: bool) -> Any:
        """Only a chunked dataset in this very file: a link or a filter could lead anywhere."""
        import h5py

        node = self._file
        for key in name.split("/"):
            link = node.get(key, getlink=True) if isinstance(node, h5py.Group) else None
            _expect(isinstance(link, h5py.HardLink), f"it lacks {printable(name)}")
            node = node[key]
        is_plain = isinstance(node, h5py.Dataset) and node.chunks
        _expect(
            is_plain
            and node.id.get_create_plist().get_nfilters() == node.fletcher32 == has_checksums
            and (node.shape[1:], node.dtype) == (shape, node.dtype if dtype is None else dtype)
            and math.prod(node.chunks) <= max(CHUNK_BYTES, math.prod(filter(None, shape))),
            f"{printable(name)} is not stored as declared",
        )
        return node


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[SavedSteps]:
    """Whatever goes wrong with the file's contents, in the block too, is one `ValueError`."""
    Path(path).open("rb").close()  # a file that is absent or forbidden gets its usual error
    try:
        with open_to_read(path, rdcc_nbytes=0) as file:
            yield SavedSteps(file)
    except (DeviceError, DTypeError):  # which come from the options of `load`
        raise
    except (OSError, ValueError, LookupError, TypeError, ArithmeticError, RuntimeError) as error:
        reason = obstacle(error)
        if isinstance(error, FileExistsError) or (isinstance(error, OSError) and error.errno):
            if reason:
                raise OSError(error.errno, f"The file {reason}", os.fspath(path)) from error
            raise
        cause = f"it {reason}" if reason else f"it is damaged ({brief(error)})"
        cause = str(error) if isinstance(error, _Unsound) else cause
        raise ValueError(f"Cannot load {os.fspath(path)!r}: {cause}.") from error


class _Unsound(ValueError):
    pass


def _expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise _Unsound(otherwise)


def _attribute(file: Any, name: str) -> Any:
    value = file.attrs.get(name)
    return value.item() if isinstance(value, np.generic) else None
