"""Takes a replay buffer's state to a file and back. docs/formats.md describes the file."""

import json
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._memory.packing import Array, Spec
from obsbuf._replay.bulk import read_lane
from obsbuf._replay.saved import FORMAT, VERSION, SavedSteps, datasets_of
from obsbuf._replay.storage import Storage
from obsbuf._steps import frames

_CHUNK_BYTES = 1 << 17


def write(file: Any, storage: Storage, header: dict[str, Any], check: Callable[[], None]) -> None:
    """Fill a new `h5py.File` from a paused storage. `check` raises if a write has failed."""
    settings, expected = storage.settings, len(storage)
    header = header | {"random": storage.random, "top": storage.max_mass, "lanes": []}
    rows, of_frames = datasets_of(settings.parts, settings.prioritized)
    columns = {name: _Column(file, *dataset, expected) for name, dataset in rows.items()}
    logs = {
        name: _FrameLog(file, *of_frames[name], expected, field)
        for name, field in settings.fields("obs").items()
    }
    read = storage.reader(settings.columns)

    for lane, span in enumerate(storage.spans()):
        before = columns["first"].rows
        for piece in read_lane(storage, read, lane, span):
            for name, log in logs.items():
                piece[name], piece[f"next_{name}"] = log.enter(piece[name], piece[f"next_{name}"]).T
            for name, column in columns.items():
                column.append(piece[name])
            check()
        steps, (count, ended, cut) = columns["first"].rows - before, storage.lane(lane)
        start = int(span[0])
        if count != span[1]:  # another process has moved on: use numbers that no step has had
            start, cut = count, True
        header["lanes"].append({"start": start, "steps": steps, "ended": ended, "cut": cut})

    for lane, saved in enumerate(header["lanes"][:-1] if settings.drops_reset_rows else ()):
        if saved["ended"] and not saved["steps"]:  # a reset row is known by the step before it
            last = np.array([saved["start"] - 1, saved["start"]])
            for piece in read_lane(storage, read, lane, last):
                pairs = ((log, piece[f"next_{name}"]) for name, log in logs.items())
                saved["last_obs"] = [int(log.enter(obs, obs)[0, 0]) for log, obs in pairs]

    header["crc32"] = {each.name: each.finish() for each in [*columns.values(), *logs.values()]}
    text = np.array([json.dumps(header).encode()])
    file.create_dataset("header", data=text, chunks=(1,), fletcher32=True)
    file.attrs.update(format=np.bytes_(FORMAT), version=VERSION)


def restore(file: SavedSteps, storage: Storage) -> None:
    """Fill a new storage."""
    settings = storage.settings
    for lane, saved in enumerate(file.header["lanes"]):
        if "last_obs" in saved:
            step = {n: np.zeros((1, *f.shape), f.dtype) for n, f in settings.plan.fields.items()}
            for name, row in zip(settings.fields("obs"), saved["last_obs"], strict=True):
                step[name] = step[f"next_{name}"] = file.values(name, np.array([[row]]))[0]
            storage.set_lane(lane, saved["start"] - 1, False, True)
            storage.extend(settings.step_of(step), np.ones(1, bool), lane)
    storage.clear()

    row, rows = 0, settings.rows_per_piece
    for lane, saved in zip(range(settings.envs + 1), file.header["lanes"], strict=True):
        start, steps = saved["start"], saved["steps"]
        storage.set_lane(lane, start, False, True)
        for done in range(0, steps, rows):
            piece = file.read(row + done, row + min(done + rows, steps))
            storage.extend(settings.step_of(piece), piece["first"], lane)
            if settings.prioritized:
                indices = settings.indices(lane, start + done + np.arange(len(piece["first"])))
                storage.prioritize(indices, piece["mass"], 1.0, 0.0)
        storage.set_lane(lane, start, saved["ended"], saved["cut"])
        row += steps
    file.verify()
    storage.random, storage.max_mass = file.header["random"], file.header["top"]


class _Column:
    """A dataset that grows by rows."""

    def __init__(self, file: Any, name: str, spec: Spec, expected: int) -> None:
        self.name, self.rows, self._crc = name, 0, 0
        row = tuple(size or 1 for size in spec.shape)
        self._chunk = max(1, min(_CHUNK_BYTES // spec.dtype.itemsize // math.prod(row), expected))
        self._waiting: list[Array] = []  # a write costs far more than a small lane's rows
        self._dataset = file.create_dataset(
            name,
            (0, *spec.shape),
            spec.dtype,
            maxshape=(None, *(size or None for size in spec.shape)),
            chunks=(self._chunk, *row),
            fletcher32=True,
            rdcc_nbytes=0,
        )
        self._written = 0

    def append(self, rows: Array) -> None:
        self._waiting.append(np.ascontiguousarray(rows))
        self._crc = zlib.crc32(self._waiting[-1].ravel().view(np.uint8).data, self._crc)
        self.rows += len(rows)
        self._write(self.rows - self.rows % self._chunk)

    def finish(self) -> int:
        self._write(self.rows)
        return self._crc

    def _write(self, stop: int) -> None:
        if stop > self._written:
            rows, rest = np.split(np.concatenate(self._waiting), [stop - self._written])
            self._dataset.resize(stop, 0)
            if rows.size:
                self._dataset[self._written :] = rows
            self._waiting, self._written = [rest.copy()], stop


class _FrameLog(_Column):
    """One field's observations, as _steps/frames.py encodes them."""

    def __init__(self, file: Any, name: str, spec: Spec, expected: int, field: Field) -> None:
        super().__init__(file, name, spec, expected + 1)
        self._field = field
        self._last: Array | None = None

    def enter(self, obs: Array, next_obs: Array) -> Array:
        """Returns the rows at which each step's two values start."""
        field, first_row = self._field, self.rows
        whole = frames.find_whole(field, obs, next_obs, self._last)
        newest = frames.frames_of(field, next_obs)[:, -1]
        values = {"obs": obs, "next_obs": next_obs, "new_frame": newest}
        self.append(frames.encode(field, whole, lambda kind, rows: values[kind][rows]))
        self._last = next_obs[-1:].copy()
        return first_row + frames.starts_of(field, whole)
