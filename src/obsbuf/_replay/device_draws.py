"""Draws steps on a device, and finds their episodes' edges, without waiting for it.

Each step has an age: how many steps of its episode came before it. So the step `k` further on is of
the same episode exactly if it is stored, and its own age is at least `k`.
"""

from typing import Any, NamedTuple

import numpy as np

from obsbuf._device.tensors import to_host
from obsbuf._memory.packing import Array
from obsbuf._replay.device_lanes import DeviceLanes
from obsbuf._replay.device_masses import LEVELS, DeviceMasses
from obsbuf._replay.settings import Settings
from obsbuf._steps.errors import nothing_to_draw
from obsbuf._steps.plans import Fit

_GOLDEN = 0x9E3779B97F4A7C15
_UNITS = 2.0**44  # of the total mass
_NOTES = "index", "age"
_PROBES = 64  # in each round of the search for an episode's end


class _Witness(NamedTuple):
    """A step that the host has seen to fit, and the lanes as they were then."""

    lane: int
    earliest: int  # the first step that it needs
    counts: Array
    adds: Array
    generation: int


class DeviceDraws:
    """Call everything inside `in_order`."""

    def __init__(self, settings: Settings, lanes: DeviceLanes, masses: DeviceMasses | None) -> None:
        self._settings, self._lanes, self._columns = settings, lanes, lanes.columns
        self._masses, self._memory, self.random = masses, lanes.memory, 0
        self._sure_length = 0, 0  # that some lane holds for good, in this generation of the lanes
        self._witnesses: dict[Fit, _Witness] = {}

    def extent(self, indices: Any, limit: int | None) -> tuple[Any, Any]:
        state, settings = self._lanes, self._settings
        lanes, steps = settings.split(indices)
        oldest = (state.counts - state.live()).index_select(0, lanes)
        before = self._ages(indices).clamp(max=steps - oldest)
        after = steps * 0
        most = min(settings.envs * settings.capacity, 1 << 62 if limit is None else limit)
        for power in reversed(range(-(-most.bit_length() // 6))):
            stride = _PROBES**power
            probes = stride * np.arange(1, min(_PROBES - 1, most // stride) + 1)
            ahead = after[:, None] + self._memory.constant(probes)
            after = after.add(self.look_ahead(indices[:, None], ahead)[1].sum(1), alpha=stride)
        return before, after

    def look_ahead(self, indices: Any, ahead: Any) -> tuple[Any, Any]:
        """The rows of the steps that much later, and whether each is of the same episode."""
        later = indices.add(ahead, alpha=self._settings.envs + 1)
        places = self._lanes.places(later)
        stored, ages = (self._columns[n].index_select(0, places).view(later.shape) for n in _NOTES)
        return places.view(later.shape), (stored == later).logical_and_(ages >= ahead)

    def draw(self, size: int, fit: Fit) -> tuple[Any, Any]:
        self._require_length(fit)
        if fit.before or fit.after or fit.from_start or (self._masses and fit.length > 1):
            numbers, random = random_numbers(self.random, size)
            drawn = self._draw_from_all(numbers, fit)
        elif self._masses:
            numbers, random = random_numbers(self.random, LEVELS * size)
            places = self._masses.draw(numbers.reshape(LEVELS, size))
            drawn = tuple(
                c.index_select(0, places) for c in (self._columns["index"], self._masses.masses)
            )
        else:
            numbers, random = random_numbers(self.random, size)
            ones = self._memory.constant(np.ones(1, np.float32)).expand(size)
            drawn = self._draw_uniformly(numbers, fit.length), ones
        self.random = random
        return drawn[0], drawn[1]

    def _draw_uniformly(self, numbers: Any, length: int) -> Any:
        """On the host if that knows the counts, which gives the same steps."""
        import torch

        state, upload = self._lanes, self._memory.upload
        if (counts := state.known_counts()) is not None:
            live, search, take = state.live_with(counts), np.searchsorted, np.take
        else:
            counts, live, numbers = state.counts, state.live(), upload(numbers)
            search, take = torch.searchsorted, torch.take  # type: ignore[assignment]
        starts = (live - (length - 1)).clip(min=0) if length > 1 else live
        ends = starts.cumsum(0)
        lanes = search(ends, ranks := numbers % ends[-1], side="right")
        steps = take(counts - live - (ends - starts), lanes) + ranks
        indices = self._settings.indices(lanes, steps)
        return upload(indices) if isinstance(indices, np.ndarray) else indices

    def _draw_from_all(self, numbers: Array, fit: Fit) -> tuple[Any, ...]:
        """Passes over every slot, to find those that fit."""
        state, indices = self._lanes, self._columns["index"]
        lanes, steps = self._settings.split(indices)
        ranks = steps - (state.counts - state.live()).index_select(0, lanes)
        fits = (ranks >= 0) & (steps + fit.length <= state.counts.index_select(0, lanes))
        if fit.before or fit.after or fit.from_start:
            fits &= self._leave_room(fit, lanes, steps, ranks)
            self._require_one(fit, fits * (ranks + 1), lanes, steps)
        masses = self._masses.masses[: len(fits)] * fits if self._masses else fits.float()
        places = draw_by_mass(self._memory.upload(numbers), masses)
        return indices.index_select(0, places), masses.index_select(0, places)

    def _ages(self, indices: Any) -> Any:
        return self._columns["age"].index_select(0, self._lanes.places(indices))

    def _leave_room(self, fit: Fit, lanes: Any, steps: Any, ranks: Any) -> Any:
        state, ages = self._lanes, self._columns["age"]
        fits = ages.clamp(max=ranks) >= fit.before
        fits &= self.look_ahead(self._columns["index"], min(fit.after, state.most_rows))[1]
        if fit.from_start:
            newest = state.counts - 1
            running = newest - self._ages(self._settings.indices(state.numbers, newest))
            whole_below = running + (state.ended | state.cut)  # than where that episode starts
            fits &= (ages == 0) & (steps < whole_below.index_select(0, lanes))
        return fits

    def _require_length(self, fit: Fit) -> None:
        """Waits for the device only until some lane is known to hold that many steps for good."""
        state, (length, generation) = self._lanes, self._sure_length
        is_sure = generation == state.generation and fit.length <= length
        state.memory.report(wait=not is_sure)
        if not is_sure:
            if (live := state.known_live()).max() < fit.length:
                raise nothing_to_draw(fit)
            limits = state.known_limits
            self._sure_length = max(*live[:-1], limits[-1] - limits[:-1].sum()), state.generation

    def _require_one(self, fit: Fit, ranks: Any, lanes: Any, steps: Any) -> None:
        """Waits for the device only if the last step that was seen to fit may have been evicted.

        `ranks` are 0 for steps that do not fit, and largest for the one that will last longest.
        """
        state = self._lanes
        if (seen := self._witnesses.get(fit)) and seen.generation == state.generation:
            most = seen.counts + (state.adds - seen.adds)
            if (most - state.live_with(most))[seen.lane] <= seen.earliest:
                return
        best = ranks.argmax().view(1)
        rank, lane, step = (int(each.index_select(0, best)) for each in (ranks, lanes, steps))
        if not rank:
            raise nothing_to_draw(fit)
        counts = to_host(state.counts).copy()
        seen = _Witness(lane, step - fit.before, counts, state.adds.copy(), state.generation)
        self._witnesses[fit] = seen


def random_numbers(state: int, count: int) -> tuple[Array, int]:
    """63 bits each from SplitMix64, and its next state."""
    z = np.uint64(state) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(_GOLDEN)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    z = (z ^ z >> np.uint64(31)) >> np.uint64(1)
    return z.view(np.int64), (state + count * _GOLDEN) % 2**64


def draw_by_mass(numbers: Any, masses: Any) -> Any:
    """Rows in proportion to `masses`."""
    import torch

    # As integers, whose running sum is exact in whatever order a GPU adds.
    scaled = masses / masses.max()
    ends = (scaled * (_UNITS / scaled.sum())).ceil().long().cumsum(0)
    ranks = 0
    for shift in (9, 27, 45):  # numbers / 2**63 of the total, with no product past 63 bits
        ranks = (ranks + (numbers >> shift & 2**18 - 1) * ends[-1]) >> 18
    return torch.searchsorted(ends, ranks, right=True)
