"""Takes a replay buffer's state to a file and back. docs/saving.md describes the format."""

import json
import os
import zlib
from typing import Any

import numpy as np

from obsbuf._buffers.bulk import read_lane, rows_per_piece
from obsbuf._buffers.saved import FORMAT, VERSION, SavedSteps, frame_shape, frames_of, row_names
from obsbuf._buffers.storage import Settings, Storage, stack_of
from obsbuf._contract.field import Field
from obsbuf._files.atomic import replacing_hdf5
from obsbuf._files.names import dataset_names
from obsbuf._memory.packing import Array, Spec

_CHUNK_BYTES = 1 << 17


def save(
    path: str | os.PathLike[str], storage: Storage, settings: Settings, header: dict[str, Any]
) -> None:
    with storage.paused(), replacing_hdf5(path) as (file, check):
        expected, n = len(storage), len(settings.obs_fields)
        header = header | {"random": storage.random, "top": storage.top, "lanes": []}
        specs = [Spec((), np.dtype(np.int64))] * (2 * n) + settings.plan.specs(())[2 * n :]
        specs += [Spec((), np.dtype(np.float32))] * settings.prioritized + [
            Spec((), np.dtype(bool))
        ]
        names = row_names(settings.parts, settings.prioritized)
        columns = [_Column(file, *pair, expected) for pair in zip(names, specs, strict=True)]
        names = dataset_names(settings.parts["obs"], "frames")
        logs = [
            _FrameLog(file, *pair, expected)
            for pair in zip(names, settings.obs_fields, strict=True)
        ]

        for lane in range(settings.envs + 1):
            before, start, stop = columns[-1].rows, None, int(storage.spans()[lane, 1])
            for step, leaves in read_lane(storage, settings, lane):
                start, stop = step if start is None else start, step + len(leaves[-1])
                for i, log in enumerate(logs):
                    leaves[i], leaves[n + i] = log.enter(leaves[i], leaves[n + i])
                del leaves[-4 : -2 if settings.prioritized else -1]  # discount, index; mass
                for column, leaf in zip(columns, leaves, strict=True):
                    column.append(leaf)
                check()
            steps, (ended, cut) = columns[-1].rows - before, storage.lane(lane)
            count = int(storage.spans()[lane, 1])
            if start is None or (start + steps, stop) != (count, count):
                # Another process has moved on, so the steps get numbers that none has had.
                start, cut = count, True
            header["lanes"].append({"start": start, "steps": steps, "ended": ended, "cut": cut})

        header["crc32"] = {each.name: each.finish() for each in [*columns, *logs]}
        text = np.array([json.dumps(header).encode()])
        file.create_dataset("header", data=text, chunks=(1,), fletcher32=True)
        file.attrs.update(format=np.bytes_(FORMAT), version=VERSION)


def restore(file: SavedSteps, storage: Storage, settings: Settings) -> None:
    """Fill a new storage."""
    row, rows = 0, rows_per_piece(settings)
    for lane, saved in zip(range(settings.envs + 1), file.header["lanes"], strict=True):
        start, steps = saved["start"], saved["steps"]
        storage.set_lane(lane, start, False, True)
        for done in range(0, steps, rows):
            leaves = file.read(row + done, row + min(done + rows, steps))
            storage.extend(settings.plan.nest(leaves), leaves[-1], lane)
            if settings.prioritized:
                indices = settings.indices(lane, start + done + np.arange(len(leaves[-1])))
                storage.prioritize(indices, leaves[-2], 1.0, 0.0)
        storage.set_lane(lane, start, saved["ended"], saved["cut"])
        row += steps
    file.verify()
    storage.random, storage.top = file.header["random"], file.header["top"]


class _Column:
    """A dataset that grows by rows."""

    def __init__(self, file: Any, name: str, spec: Spec, expected: int) -> None:
        self.name, self.rows, self._crc = name, 0, 0
        self._chunk = max(1, min(_CHUNK_BYTES // max(spec.nbytes, 1), expected))
        self._waiting: list[Array] = []  # a write costs far more than a small lane's rows
        self._dataset = file.create_dataset(
            name,
            (0, *spec.shape),
            spec.dtype,
            maxshape=(None, *(size or None for size in spec.shape)),
            chunks=(self._chunk, *(size or 1 for size in spec.shape)),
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
    """A field's frames, in which each of its values is a run of rows."""

    def __init__(self, file: Any, name: str, field: Field, expected: int) -> None:
        super().__init__(file, name, Spec(frame_shape(field), field.dtype), expected + 1)
        self._field, self._depth = field, stack_of(field)[1]
        self._last: Array | None = None

    def enter(self, obs: Array, next_obs: Array) -> tuple[Array, Array]:
        """Returns the row at which each value starts."""
        old, new = frames_of(self._field, obs), frames_of(self._field, next_obs)
        continues = np.zeros(len(old), bool)
        continues[1:] = _same(old[1:], new[:-1])
        if self._last is not None:
            continues[:1] = _same(old[:1], self._last)
        self._last = new[-1:].copy()

        written = np.zeros((len(old), 2, self._depth), bool)
        written[~continues, 0] = written[~_same(new[:, :-1], old[:, 1:]), 1] = True
        written[:, 1, -1] = True
        ends = self.rows + written.sum(2).cumsum().reshape(-1, 2)
        frames = np.empty((ends[-1, 1] - self.rows, *old.shape[2:]), old.dtype)
        is_new = written.nonzero()[1] == 1
        frames[~is_new], frames[is_new] = old[written[:, 0]], new[written[:, 1]]
        self.append(frames)
        return ends[:, 0] - self._depth, ends[:, 1] - self._depth


def _same(left: Array, right: Array) -> Any:
    """For each row, whether the bits agree."""
    bits = f"u{left.itemsize}"
    return (left.view(bits) == right.view(bits)).all(tuple(range(1, left.ndim)))
