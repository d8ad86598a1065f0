"""Reads a replay buffer's file, and trusts nothing in it. docs/formats.md describes it."""

import contextlib
import json
import math
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from obsbuf._contract.schema import Schema
from obsbuf._contract.serial import MAX_CHARACTERS
from obsbuf._contract.tree import Branch, Node, fields_of
from obsbuf._errors import DeviceError, brief, printable
from obsbuf._files.hdf5 import obstacle, open_to_read
from obsbuf._files.names import dataset_names
from obsbuf._memory.packing import Array, Shape, Spec
from obsbuf._replay.settings import parts_of
from obsbuf._steps import frames
from obsbuf._steps.columns import part_of

FORMAT, VERSION = "obsbuf-replay", 1
_MAX_HEADER = 8 * MAX_CHARACTERS
_MAX_CHUNK_ROWS = 1 << 17


Datasets = dict[str, tuple[str, Spec]]


def datasets_of(parts: dict[str, Node], prioritized: bool) -> tuple[Datasets, Datasets]:
    """By column, the name and the row of each dataset: those of steps, and those of frames."""
    fields = fields_of(Branch(parts))
    names = (name for part, node in parts.items() for name in dataset_names(node, part))
    rows, logs = {}, {}
    for (column, field), name in zip(fields.items(), names, strict=True):
        is_start = part_of(column) in frames.SIDES
        rows[column] = (
            name,
            Spec((), np.dtype(np.int64)) if is_start else Spec(field.shape, field.dtype),
        )
        if part_of(column) == "obs":
            log = Spec(frames.frame_shape(field), field.dtype)
            logs[column] = f"frames{name.removeprefix('obs')}", log
    notes = {"mass": np.float32, "first": bool} if prioritized else {"first": bool}
    return rows | {name: (name, Spec((), np.dtype(each))) for name, each in notes.items()}, logs


class SavedSteps:
    """The steps of all lanes in turn, in an open `h5py.File`. Raises if it is not as described."""

    def __init__(self, file: Any) -> None:
        self._file = file
        _expect(_attribute(file, "format") == FORMAT.encode(), "it is not a saved replay buffer")
        version = _attribute(file, "version")
        _expect(
            version == VERSION, f"its version is {brief(version)}, not {VERSION}: upgrade obsbuf"
        )
        text = self._dataset("header", (), None)
        _expect(text.dtype.kind == "S" and text.nbytes <= _MAX_HEADER, "its header is not text")
        self.header = header = json.loads(text[0])
        self.schemas: dict[str, Any] = {
            name: header[name] and Schema.from_json(json.dumps(header[name]))
            for name in ("obs", "action", "reward", "extras")
        }
        self.parts = parts_of(self.schemas)
        self.lane_steps = [lane["steps"] for lane in header["lanes"]]
        _expect(all(type(n) is int and n >= 0 for n in self.lane_steps), "a lane has no length")
        self.steps = sum(self.lane_steps)

        self._fields = fields_of(Branch(self.parts))
        self._columns, self._logs = datasets_of(self.parts, bool(header["sampler"]))
        self._datasets = {name: self._dataset(name, *row) for name, row in self._columns.values()}
        _expect({len(d) for d in self._datasets.values()} == {self.steps}, "its lengths disagree")
        self._datasets |= {name: self._dataset(name, *row) for name, row in self._logs.values()}
        self._checked = dict.fromkeys(self._datasets, (0, 0))  # rows, and their CRC

    def read(self, start: int, stop: int) -> dict[str, Array]:
        """One or more rows of each column."""
        piece = {c: self._rows(name, start, stop) for c, (name, _) in self._columns.items()}
        for column in self._logs:
            starts = np.stack([piece[column], piece[f"next_{column}"]])
            piece[column], piece[f"next_{column}"] = self.values(column, starts)
        return piece

    def values(self, column: str, starts: Array) -> list[Array]:
        """For each row of `starts`, the observations that start at those nearby frames."""
        (name, _), field = self._logs[column], self._fields[column]
        depth = frames.stack_of(field)[1]
        low, high = int(starts.min()), int(starts.max()) + depth
        is_sound = low >= 0 and high <= min(len(self._datasets[name]), low + depth * starts.size)
        _expect(is_sound, f"{printable(name)} lacks frames")
        log = self._rows(name, low, high)
        return [frames.decode(field, log, each - low) for each in starts]

    def verify(self) -> None:
        """Check every byte. Rows that were read in order are not read again."""
        for name, dataset in self._datasets.items():
            for start in range(
                self._checked[name][0], len(dataset), step := 16 * dataset.chunks[0]
            ):
                self._rows(name, start, min(start + step, len(dataset)))
            is_intact = self._checked[name][1] == self.header["crc32"][name]
            _expect(is_intact, f"the checksum of {printable(name)} does not match")

    def _rows(self, name: str, start: int, stop: int) -> Array:
        dataset, (checked, crc) = self._datasets[name], self._checked[name]
        is_empty = 0 in dataset.shape[1:]
        rows: Array = (
            np.empty((stop - start, *dataset.shape[1:]), dataset.dtype)
            if is_empty
            else dataset[start:stop]
        )
        if start <= checked < stop:
            self._checked[name] = (
                stop,
                zlib.crc32(rows[checked - start :].ravel().view(np.uint8).data, crc),
            )
        return rows

    def _dataset(self, name: str, shape: Shape, dtype: Any) -> Any:
        """Only a chunked dataset in this very file: a link or a filter could lead anywhere."""
        import h5py

        node = self._file
        for key in name.split("/"):
            link = node.get(key, getlink=True) if isinstance(node, h5py.Group) else None
            _expect(isinstance(link, h5py.HardLink), f"it lacks {printable(name)}")
            node = node[key]
        is_plain = isinstance(node, h5py.Dataset) and node.chunks and node.fletcher32
        _expect(
            is_plain
            and node.id.get_create_plist().get_nfilters() == 1
            and (node.shape[1:], node.dtype) == (shape, node.dtype if dtype is None else dtype)
            and math.prod(node.chunks) <= max(_MAX_CHUNK_ROWS, math.prod(filter(None, shape))),
            f"{printable(name)} is not stored as declared",
        )
        return node


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[SavedSteps]:
    """Whatever goes wrong with the file's contents, in the block too, is one `ValueError`."""
    Path(path).open("rb").close()  # a file that is absent or forbidden gets its usual error
    try:
        with open_to_read(path) as file:
            yield SavedSteps(file)
    except DeviceError:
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
