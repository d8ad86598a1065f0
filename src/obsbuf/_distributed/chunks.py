"""Steps on their way from a collector to a shard, with each frame once."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._memory.packing import Array
from obsbuf._replay.adding import host_marks
from obsbuf._replay.host import HostStorage
from obsbuf._replay.records import Records
from obsbuf._replay.settings import Settings
from obsbuf._steps import frames
from obsbuf._steps.columns import FLAGS

_LARGE_STEP = 1 << 14  # bytes; copying a smaller one costs less than a further call
_SIDES = Field("2", "bool")


class Chunk(NamedTuple):
    """Rows are the steps of each lane in turn. A chunk needs no earlier one to be read."""

    spans: list[tuple[int, int, int]]  # a lane of the shard; the writer's numbers for its steps
    logs: dict[str, Array]  # for each column of obs, as _steps/frames.py encodes it
    whole: dict[str, Array]  # likewise
    columns: dict[str, Array]  # the others, with "first"; and "mass", which is 0 if none was given
    cuts: list[int]  # the lanes in which a row was not kept after those steps
    early_cuts: list[int]  # and those in which one was not kept before the writer's first step


class Outbox(HostStorage):
    """A small store, which checks steps and compares their frames as any buffer's does."""

    def __init__(self, settings: Settings, envs: int, steps: int) -> None:
        self._shards_settings = settings
        settings = dataclasses.replace(
            settings, envs=envs, capacity=steps, n_step=1, alpha_and_eps=None, device=None
        )
        super().__init__(settings, Records(settings, False, None, None))
        self._masses = np.zeros((envs, steps), np.float32)
        self.has_skipped = np.zeros(envs, bool)  # since the lane's last chunk
        self._skipped_first = np.zeros(envs, bool)
        obs = settings.fields("obs")
        others = settings.fields(*FLAGS, "reward", "action", "extras")
        others |= {"first": settings.columns["first"]} | {f"whole/{name}": _SIDES for name in obs}
        self._read_others = self.reader(others)
        self._readers = {}
        for name, field in obs.items():
            frame = Field(frames.frame_shape(field), field.dtype)
            self._readers[name, "new_frame"] = self.reader({f"new_frame/{name}": frame})
            self._readers[name, "obs"] = self.reader({name: field})
            self._readers[name, "next_obs"] = self.reader({f"next_{name}": field})

    def add(
        self, step: object, lanes: list[int] | None, priority: Any = None, keep: Any = None
    ) -> None:
        if priority is None and keep is None:
            return super().add(step, lanes)
        rows = np.arange(self.settings.envs) if lanes is None else np.array(lanes, np.int64)
        kept, masses = host_marks(self._shards_settings, len(rows), priority, keep)
        before, is_added = self.spans()[rows, 1], False
        try:
            super().add(step, lanes, keep=kept)
            is_added = True
        finally:  # a warning that is an error follows a stored step
            stored = self.spans()[rows, 1] > before
            self._masses[rows[stored], before[stored] % self.settings.capacity] = masses[stored]
            self.has_skipped[rows[~kept]] = True
            self._skipped_first[rows] |= ~kept & (before == 0) & (is_added or stored.any())

    def chunk(self, lanes: Array, names: Array, starts: Array, stops: Array) -> Chunk:
        """The steps from `starts` to before `stops` of `lanes`, which the shard calls `names`."""
        settings, counts = self.settings, stops - starts
        lane = lanes.repeat(counts)
        step = np.arange(len(lane)) + (stops - counts.cumsum()).repeat(counts)
        indices, logs, wholes = settings.indices(lane, step), {}, {}
        columns = self._read_others(indices)
        for name, field in settings.fields("obs").items():
            whole = wholes[name] = columns.pop(f"whole/{name}")
            whole[step == starts.repeat(counts), 0] = True
            logs[name] = frames.encode(field, whole, functools.partial(self._take, name, indices))
        if (masses := self._masses[places := (lane, step % settings.capacity)]).any():
            columns["mass"], self._masses[places] = masses, 0
        skipped = np.flatnonzero(self.has_skipped[lanes])
        cuts = [int(names[row]) for row in skipped if self.lane(int(lanes[row])).cut]
        self.has_skipped[lanes] = False
        early_cuts = names[self._skipped_first[lanes] & (starts == 0)].tolist()
        spans = np.stack([names, starts, stops], 1)[counts > 0].tolist()
        return Chunk(list(map(tuple, spans)), logs, wholes, columns, cuts, early_cuts)

    def _take(self, name: str, indices: Array, kind: str, rows: Array) -> Array:
        (values,) = self._readers[name, kind](indices[rows]).values()
        return values


class ChunkReader:
    """Gives a chunk's rows as the arguments of `extend`. Large stacks stay views of its logs."""

    def __init__(self, chunk: Chunk, settings: Settings) -> None:
        self._chunk, self._settings, self._fields = chunk, settings, settings.fields("obs")
        self._starts = {n: frames.starts_of(f, chunk.whole[n]) for n, f in self._fields.items()}
        self._jumps = np.zeros(len(chunk.columns["first"]), bool)
        if sum(spec.nbytes for spec in settings.plan.specs(())) >= _LARGE_STEP:
            for starts in self._starts.values():
                self._jumps[1:] |= (np.diff(starts, axis=0) != 1).any(1)

    def pieces(self, start: int, stop: int) -> Iterator[tuple[Any, Array]]:
        cuts = start + 1 + np.flatnonzero(self._jumps[start + 1 : stop])
        for low, high in itertools.pairwise([start, *cuts.tolist(), stop]):
            piece = {name: column[low:high] for name, column in self._chunk.columns.items()}
            for name, field in self._fields.items():
                piece[name], piece[f"next_{name}"] = (
                    frames.decode(field, self._chunk.logs[name], starts)
                    for starts in self._starts[name][low:high].T
                )
            yield self._settings.step_of(piece), piece["first"]
