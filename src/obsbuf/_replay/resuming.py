"""Which rows of a saved buffer go to which lanes of a new one, of any size."""

import heapq
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from obsbuf._memory.packing import Array
from obsbuf._replay.pieces import IMPORT_RUN
from obsbuf._replay.saved import SavedSteps
from obsbuf._replay.settings import Settings

_MOST_RUNS = 2048  # each is read by itself, so short episodes move together


class _Run(NamedTuple):
    newer: int  # steps of its env after it
    row: int
    stop: int


def runs_to_load(file: SavedSteps, settings: Settings) -> tuple[Array, list[int]]:
    """The runs in the order of their import, and the number of each lane's first step."""
    steps, stops = np.array(file.lane_steps), np.cumsum(file.lane_steps)
    kept = np.minimum(steps, settings.capacity)
    kept[-1] = min(steps[-1], settings.capacity_of(settings.envs))
    saved = zip(file.header["lanes"], (steps - kept).tolist(), strict=True)
    starts = [lane["start"] + dropped for lane, dropped in saved]
    runs = np.zeros(len(steps), IMPORT_RUN)
    runs["lane"], runs["row"], runs["stop"] = np.arange(len(steps)), stops - kept, stops
    if len(steps) != settings.envs + 1:
        runs["lane"], starts = settings.envs, [0] * settings.envs + starts[-1:]
        limits = settings.limits(int(kept[-1]))[:-1]
        dealt = _deal(_episodes(file, stops[:-1], _newest(steps[:-1], limits.sum())), limits)
        runs = np.array([*dealt, runs[-1].item()], IMPORT_RUN)
    return runs[runs["row"] < runs["stop"]], starts


def _newest(steps: Array, room: int) -> Array:
    """How many each lane keeps, if none keeps a step that is older than another's dropped one."""
    kept = np.zeros_like(steps)
    for done, lane in enumerate(np.argsort(steps, kind="stable")):
        kept[lane] = min(steps[lane], room // (len(steps) - done))
        room -= kept[lane]
    return kept


def _episodes(file: SavedSteps, stops: Array, kept: Array) -> list[_Run]:
    """Whole episodes, or several short ones together, oldest first."""
    firsts = file.first_rows()
    firsts = firsts[np.unique(firsts // (kept.sum() // _MOST_RUNS + 1), return_index=True)[1]]
    runs = []
    for low, high in zip((stops - kept).tolist(), stops.tolist(), strict=True):
        inner = firsts[slice(*firsts.searchsorted([low + 1, high]))].tolist()
        runs += [_Run(high - b, a, b) for a, b in itertools.pairwise([low, *inner, high])]
    return sorted(runs, key=lambda run: -run.newer)


def _deal(runs: list[_Run], limits: Array) -> Iterator[tuple[int, int, int, bool]]:
    """Each goes to the emptiest lane. It is split only where that is full."""
    rooms = [(-limit, lane) for lane, limit in enumerate(limits.tolist())]
    for _, row, stop in runs:
        while row < stop:
            room, lane = rooms[0]
            yield lane, row, (end := min(stop, row - room)), True
            heapq.heapreplace(rooms, (room + end - row, lane))
            row = end
