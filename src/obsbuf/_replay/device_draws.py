"""Draws steps on a device, and finds their episodes' edges, without waiting for it.

Each step has an age: how many steps of its episode came before it. So the step `k` further on is of
the same episode exactly if its own age is at least `k`.
"""

from typing import Any, NamedTuple

import numpy as np

from obsbuf._device.tensors import to_host
from obsbuf._memory.packing import Array
from obsbuf._replay.device_lanes import DeviceLanes, counting
from obsbuf._replay.settings import Settings
from obsbuf._steps.errors import nothing_to_draw
from obsbuf._steps.plans import Fit

_GOLDEN = 0x9E3779B97F4A7C15
_UNITS = 2.0**44  # of the total mass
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

    def __init__(self, settings: Settings, lanes: DeviceLanes, columns: dict[str, Any]) -> None:
        self._settings, self._lanes, self._columns = settings, lanes, columns
        self.random = 0
        self._sure_length = 0, 0  # that some lane holds for good, in this generation of the lanes
        self._witnesses: dict[Fit, _Witness] = {}

    def extent(self, indices: Any, limit: int | None) -> tuple[Any, Any]:
        state, settings = self._lanes, self._settings
        lanes, steps = settings.split(indices)
        counts, live = state.counts.index_select(0, lanes), state.live().index_select(0, lanes)
        before = self._ages(lanes, steps).clamp(max=steps - (counts - live))
        room, after = (counts - 1 - steps)[:, None], steps * 0
        most = min(settings.envs * settings.capacity, 1 << 62 if limit is None else limit)
        for power in reversed(range(-(-most.bit_length() // 6))):
            stride = _PROBES**power
            probes = stride * np.arange(1, min(_PROBES - 1, most // stride) + 1)
            ahead = after[:, None] + state.upload(probes)
            ages = self._ages(lanes, steps[:, None] + ahead.clamp(max=room))
            after = after + stride * ((ahead <= room) & (ages >= ahead)).sum(1)
        return before, after

    def draw(self, size: int, fit: Fit) -> tuple[Any, Any]:
        state, settings = self._lanes, self._settings
        self._require_length(fit)
        live = state.live()
        oldest, starts = state.counts - live, (live - (fit.length - 1)).clamp(min=0)
        numbers, random = random_numbers(self.random, size)
        is_bound = fit.before or fit.after or fit.from_start
        if settings.prioritized or is_bound:
            lanes, steps = self._all_slots()
            ranks = steps - oldest.index_select(0, lanes)
            fits = (ranks >= 0) & (ranks < starts.index_select(0, lanes))
            if is_bound:
                fits &= self._leave_room(fit, lanes, steps, ranks)
                self._require_one(fit, fits * (ranks + 1), lanes, steps)
            masses = self._columns["mass"] * fits if settings.prioritized else fits.float()
            places = draw_by_mass(state.upload(numbers), masses, *self._host_order(lanes, steps))
            lanes, steps, masses = (each.index_select(0, places) for each in (lanes, steps, masses))
        else:
            lanes, ranks = draw_uniformly(state.upload(numbers), starts)
            steps, masses = oldest.index_select(0, lanes) + ranks, ranks.float()
            masses.fill_(1)
        self.random = random
        return settings.indices(lanes, steps), masses

    def _ages(self, lanes: Any, steps: Any) -> Any:
        ages = self._columns["age"]
        places = self._lanes.places(lanes, steps).flatten().clamp(max=len(ages) - 1)
        return ages.index_select(0, places).view(steps.shape)

    def _all_slots(self) -> tuple[Any, Any]:
        """The lane of each row of the columns, and the newest step that it can hold."""
        state, ring = self._lanes, self._settings.capacity + 1
        places = counting(self._columns["age"])
        lanes = (places // ring).clamp(max=self._settings.envs)
        newest = state.counts.index_select(0, lanes) - 1
        return lanes, newest - (newest - (places - lanes * ring)) % state.slots.index_select(
            0, lanes
        )

    def _leave_room(self, fit: Fit, lanes: Any, steps: Any, ranks: Any) -> Any:
        state, ages = self._lanes, self._columns["age"]
        fits = (ages.clamp(max=ranks) >= fit.before) & (
            self._ages(lanes, steps + fit.after) >= fit.after
        )
        fits &= steps + fit.after < state.counts.index_select(0, lanes)
        if fit.from_start:
            newest = state.counts - 1
            running = newest - self._ages(state.numbers, newest)  # where that episode starts
            whole_below = running + (state.ended | state.cut)
            fits &= (ages == 0) & (steps < whole_below.index_select(0, lanes))
        return fits

    def _host_order(self, lanes: Any, steps: Any) -> tuple[Any, int]:
        """The slots that host storage would give them, so that a seed draws alike on both."""
        settings, spare = self._settings, self._settings.spare_slots
        slots = self._lanes.slots.index_select(0, lanes) + (spare - 1)
        places = lanes * (settings.capacity + spare) + steps % slots
        return places, 2 * settings.envs * settings.capacity + (settings.envs + 1) * spare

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
    """63 bits each from SplitMix64, and its next state. So a seed draws alike on every storage."""
    z = np.uint64(state) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(_GOLDEN)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    z = (z ^ z >> np.uint64(31)) >> np.uint64(1)
    return z.view(np.int64), (state + count * _GOLDEN) % 2**64


def draw_uniformly(numbers: Any, counts: Any) -> tuple[Any, Any]:
    """Lanes in proportion to `counts`, and a number below its count for each."""
    import torch

    ends = counts.cumsum(0)
    ranks = numbers % ends[-1]
    lanes = torch.searchsorted(ends, ranks, right=True)
    return lanes, ranks - (ends - counts).index_select(0, lanes)


def draw_by_mass(numbers: Any, masses: Any, order: Any, size: int) -> Any:
    """Rows in proportion to `masses`, lined up by `order`, which is below `size`."""
    import torch

    # As integers, whose running sum is exact in whatever order a GPU adds.
    scaled = masses / masses.max()
    shares = (scaled * (_UNITS / scaled.sum())).ceil().long()
    ends = shares.new_zeros(size).index_add_(0, order, shares).cumsum(0)
    row_numbers = counting(shares) * (shares > 0)
    rows = shares.new_zeros(size).index_add_(0, order, row_numbers)
    ranks = 0
    for shift in (9, 27, 45):  # numbers / 2**63 of the total, with no product past 63 bits
        ranks = (ranks + (numbers >> shift & 2**18 - 1) * ends[-1]) >> 18
    return rows.index_select(0, torch.searchsorted(ends, ranks, right=True))
