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

from obsbuf._contract.field import Field
from obsbuf._contract.schema import Schema
from obsbuf._contract.serial import MAX_CHARACTERS
from obsbuf._contract.tree import Branch, Node, fields_of
from obsbuf._errors import DeviceError, brief, printable
from obsbuf._files.hdf5 import obstacle, open_to_read
from obsbuf._files.names import dataset_names
from obsbuf._memory.packing import Array, Shape
from obsbuf._replay.storage import PARTS, stack_of
from obsbuf._steps.declarations import FLAG

FORMAT, VERSION = "obsbuf-replay", 1
_MAX_HEADER = 8 * MAX_CHARACTERS
_MAX_CHUNK_ROWS = 1 << 17


def parts_of(schemas: dict[str, Schema | None]) -> dict[str, Node]:
    """The trees of a step, from the schemas of obs, action, reward and extras."""
    trees = {name: Branch({}) if s is None else s._tree for name, s in schemas.items()}
    trees |= {"next_obs": trees["obs"], "terminated": FLAG, "truncated": FLAG}
    return {name: trees[name] for name in PARTS}


def row_names(parts: dict[str, Node], prioritized: bool) -> list[str]:
    """The datasets that have a row for each step."""
    names = [name for part, node in parts.items() for name in dataset_names(node, part)]
    return [*names, *["mass"] * prioritized, "first"]


def frame_shape(field: Field) -> Shape:
    axis, depth = stack_of(field)
    return tuple(size // depth if i == axis else size for i, size in enumerate(field.shape))


def frames_of(field: Field, values: Array) -> Array:
    """A view of rows of values, whose second axis counts each one's frames."""
    (axis, depth), frame = stack_of(field), frame_shape(field)
    return np.moveaxis(
        values.reshape(len(values), *frame[:axis], depth, *frame[axis:]), 1 + axis, 1
    )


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

        self._obs = list(fields_of(self.parts["obs"]).values())
        fields = [Field((), "int64")] * (2 * len(self._obs))
        fields += [field for name in PARTS[2:] for field in fields_of(self.parts[name]).values()]
        fields += [Field((), "float32")] * bool(header["sampler"]) + [FLAG]
        self._names = row_names(self.parts, bool(header["sampler"]))
        self._frame_names = dataset_names(self.parts["obs"], "frames")
        self._datasets = {
            name: self._dataset(name, field.shape, field.dtype)
            for name, field in zip(self._names, fields, strict=True)
        }
        _expect({len(d) for d in self._datasets.values()} == {self.steps}, "its lengths disagree")
        for name, field in zip(self._frame_names, self._obs, strict=True):
            self._datasets[name] = self._dataset(name, frame_shape(field), field.dtype)
        self._checked = dict.fromkeys(self._datasets, (0, 0))  # rows, and their CRC

    def read(self, start: int, stop: int) -> list[Array]:
        """One or more rows: the leaves of a step, then the mass if there is any, and `first`."""
        leaves, n = [self._rows(name, start, stop) for name in self._names], len(self._obs)
        for i in range(n):
            leaves[i], leaves[n + i] = self.values(i, np.stack([leaves[i], leaves[n + i]]))
        return leaves

    def values(self, leaf: int, starts: Array) -> Array:
        """Of one leaf of the observation, the values that start at these nearby rows of frames."""
        name, field = self._frame_names[leaf], self._obs[leaf]
        axis, depth = stack_of(field)
        low, high = int(starts.min()), int(starts.max()) + depth
        is_sound = low >= 0 and high <= min(len(self._datasets[name]), low + depth * starts.size)
        _expect(is_sound, f"{printable(name)} lacks frames")
        frames = self._rows(name, low, high)[(starts - low)[..., None] + np.arange(depth)]
        stacks: Array = np.moveaxis(frames, starts.ndim, starts.ndim + axis)
        return stacks.reshape(*starts.shape, *field.shape)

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
