"""Takes a replay buffer's state to a file and back. docs/formats.md describes the file."""

import json
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._files.names import dataset_names
from obsbuf._memory.packing import Array, Spec
from obsbuf._replay.bulk import read_lane
from obsbuf._replay.saved import FORMAT, VERSION, SavedSteps, frame_shape, frames_of, row_names
from obsbuf._replay.storage import Settings, Storage, stack_of

_CHUNK_BYTES = 1 << 17


def write(
    file: Any,
    storage: Storage,
    settings: Settings,
    header: dict[str, Any],
    check: Callable[[], None],
) -> None:
    """Fill a new `h5py.File` from a paused storage. `check` raises if a write has failed."""
    expected, n = len(storage), len(settings.obs_fields)
    header = header | {"random": storage.random, "top": storage.top, "lanes": []}
    specs = [Spec((), np.dtype(np.int64))] * (2 * n) + settings.plan.specs(())[2 * n :]
    specs += [Spec((), np.dtype(np.float32))] * settings.prioritized + [Spec((), np.dtype(bool))]
    names = row_names(settings.parts, settings.prioritized)
    columns = [_Column(file, *pair, expected) for pair in zip(names, specs, strict=True)]
    names = dataset_names(settings.parts["obs"], "frames")
    logs = [
        _FrameLog(file, *pair, expected) for pair in zip(names, settings.obs_fields, strict=True)
    ]

    for lane, span in enumerate(storage.spans()):
        before = columns[-1].rows
        for leaves in read_lane(storage, settings, lane, span):
            for i, log in enumerate(logs):
                leaves[i], leaves[n + i] = log.enter(leaves[i], leaves[n + i])
            del leaves[-4 : -2 if settings.prioritized else -1]  # discount, index; mass
            for column, leaf in zip(columns, leaves, strict=True):
                column.append(leaf)
            check()
        steps, (count, ended, cut) = columns[-1].rows - before, storage.lane(lane)
        start = int(span[0])
        if count != span[1]:  # another process has moved on: use numbers that no step has had
            start, cut = count, True
        header["lanes"].append({"start": start, "steps": steps, "ended": ended, "cut": cut})

    for lane, saved in enumerate(header["lanes"][:-1] if settings.drops_reset_rows else ()):
        if saved["ended"] and not saved["steps"]:  # a reset row is known by the step before it
            last = np.array([saved["start"] - 1, saved["start"]])
            for leaves in read_lane(storage, settings, lane, last):
                pairs = zip(logs, leaves[n:], strict=False)
                saved["last_obs"] = [int(log.enter(obs, obs)[0][0]) for log, obs in pairs]

    header["crc32"] = {each.name: each.finish() for each in [*columns, *logs]}
    text = np.array([json.dumps(header).encode()])
    file.create_dataset("header", data=text, chunks=(1,), fletcher32=True)
    file.attrs.update(format=np.bytes_(FORMAT), version=VERSION)


def restore(file: SavedSteps, storage: Storage, settings: Settings) -> None:
    """Fill a new storage."""
    for lane, saved in enumerate(file.header["lanes"]):
        if "last_obs" in saved:
            step = [np.zeros(*spec) for spec in settings.plan.specs((1,))]
            obs = [file.values(i, np.array([row])) for i, row in enumerate(saved["last_obs"])]
            step[: 2 * len(obs)] = obs + obs
            storage.set_lane(lane, saved["start"] - 1, False, True)
            storage.extend(settings.plan.nest(step), np.ones(1, bool), lane)
    storage.clear()

    row, rows = 0, settings.rows_per_piece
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
    """A field's frames, in which each of its values is a run of rows."""

    def __init__(self, file: Any, name: str, field: Field, expected: int) -> None:
        super().__init__(file, name, Spec(frame_shape(field), field.dtype), expected + 1)
        self._field, self._depth = field, stack_of(field)[1]
        self._last: Array | None = None

    def enter(self, obs: Array, next_obs: Array) -> tuple[Array, Array]:
        """Returns the row at which each value starts."""
        old, new = (_as_words(frames_of(self._field, values)) for values in (obs, next_obs))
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
        self.append(frames.view(obs.dtype).reshape(len(frames), *frame_shape(self._field)))
        return ends[:, 0] - self._depth, ends[:, 1] - self._depth


def _as_words(frames: Array) -> Array:
    """Each frame as a row of integers, so that bits are compared, and many at a time."""
    rows = np.ascontiguousarray(frames).reshape(*frames.shape[:2], math.prod(frames.shape[2:]))
    return rows.view(f"u{math.gcd(rows.shape[2] * rows.itemsize or rows.itemsize, 8)}")


def _same(left: Array, right: Array) -> Any:
    return (left == right).all((1, 2))
