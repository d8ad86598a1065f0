"""Steps on their way from a collector to a shard, with each frame once."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from obsbuf._memory.packing import Array
from obsbuf._replay.adding import download_with_marks, host_marks
from obsbuf._replay.host import HostStorage
from obsbuf._replay.pieces import Layout, Piece, runs_to_export
from obsbuf._replay.records import Records
from obsbuf._replay.settings import Settings


class Chunk(NamedTuple):
    """Rows are the steps of each lane in turn. A chunk needs no earlier one to be read."""

    spans: list[tuple[int, int, int]]  # a lane of the shard; the writer's numbers for its steps
    piece: Piece  # laid out as `layout_of` says
    masses: Array | None  # 0 where none was given
    cuts: list[int]  # the lanes in which a row was not kept after those steps
    early_cuts: list[int]  # and those in which one was not kept before the writer's first step


def layout_of(settings: Settings) -> Layout:
    return dataclasses.replace(settings, alpha_and_eps=None).layout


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

    def add(
        self, step: object, lanes: list[int] | None, priority: Any = None, keep: Any = None
    ) -> None:
        if priority is None and keep is None:
            return super().add(step, lanes)
        rows = np.arange(self.settings.envs) if lanes is None else np.array(lanes, np.int64)
        settings = self._shards_settings
        step, priority, keep = download_with_marks(settings, len(rows), step, priority, keep)
        kept, masses = host_marks(settings, len(rows), priority, keep)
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
        runs, bases = runs_to_export(lanes, starts, stops), dict.fromkeys(settings.layout.tables, 0)
        piece = next(self.export(runs, len(lane), bases, at_once=True), {})
        masses = self._masses[places := (lane, step % settings.capacity)]
        self._masses[places] = 0
        skipped = np.flatnonzero(self.has_skipped[lanes])
        cuts = [int(names[row]) for row in skipped if self.lane(int(lanes[row])).cut]
        self.has_skipped[lanes] = False
        early_cuts = names[self._skipped_first[lanes] & (starts == 0)].tolist()
        spans = np.stack([names, starts, stops], 1)[counts > 0].tolist()
        given = masses if masses.any() else None
        return Chunk(list(map(tuple, spans)), piece, given, cuts, early_cuts)
