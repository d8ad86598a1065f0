"""The lanes of storage on a device: their counts there, and what the host knows of them."""

from typing import Any

import numpy as np

from obsbuf._device.tensors import to_host
from obsbuf._device.transfer import upload
from obsbuf._memory.packing import Array, Spec
from obsbuf._replay.settings import Settings
from obsbuf._steps.device_memory import DeviceMemory


class DeviceLanes:
    """Each tensor has an item for each lane. A lane's ring is its capacity and one spare slot."""

    def __init__(self, settings: Settings, memory: DeviceMemory, what: str) -> None:
        self._settings, self.memory, count = settings, memory, settings.envs + 1
        names = ("numbers", "slots", "limits", "counts", "floors")
        specs = {name: Spec((count,), np.dtype("int64")) for name in names}
        specs |= {name: Spec((count,), np.dtype("bool")) for name in ("ended", "cut")}
        tensors = memory.allocate(what, specs)
        self.numbers, self.slots, self._limits, self.counts, self._floors = tensors[: len(names)]
        self.ended, self.cut = tensors[len(names) :]
        self.adds, self._known_floors = np.zeros((2, count), np.int64)  # at least the counts
        self.has_unseen_drops = settings.drops_reset_rows  # of rows that only the device knows
        self.generation = 0  # changes when steps are evicted other than by `add`
        with memory.in_order():
            self.numbers.copy_(self.upload(np.arange(count)))
            self.slots.copy_(self.upload(settings.limits(0) + 1))
            self.cut.fill_(True)
            self.share_capacity()

    def upload(self, values: Array) -> Any:
        return upload({"index": np.asarray(values)}, self.memory.device)[0]

    def places(self, lanes: Any, steps: Any) -> Any:
        """The rows of the columns that hold these steps. `lanes` has one axis."""
        slots = self.slots.index_select(0, lanes)
        each = (..., *[None] * (steps.ndim - 1))
        return lanes[each] * (self._settings.capacity + 1) + steps % slots[each]

    def live(self) -> Any:
        return _live(self.counts - self._floors, self._limits)

    def live_with(self, counts: Array) -> Array:
        """As `live`, on the host, if the counts were these."""
        live: Array = _live(counts - self._known_floors, self.known_limits)
        return live

    def known_live(self) -> Array:
        if self.has_unseen_drops:
            return np.diff(self.spans()).ravel()
        return self.live_with(self.adds - self.memory.known_counters)

    def spans(self) -> Array:
        with self.memory.in_order():
            counts = to_host(self.counts)
        return np.stack([counts - self.live_with(counts), counts], 1)

    def set_lane(self, lane: int, start: int, ended: bool, cut: bool) -> None:
        with self.memory.in_order():
            if not self.adds[lane]:
                self.adds[lane] = self._known_floors[lane] = start
                self.counts[lane].fill_(start)
                self._floors[lane].fill_(start)
            self.ended[lane].fill_(ended)
            self.cut[lane].fill_(cut)

    def clear(self) -> None:
        with self.memory.in_order():
            self._known_floors = self.spans()[:, 1].copy()
            self._floors.copy_(self.counts)
            self.cut.fill_(True)
            self.share_capacity()

    def share_capacity(self) -> None:
        """After the last lane has changed."""
        self.known_limits = self._settings.limits(int(self.adds[-1] - self._known_floors[-1]))
        self._limits.copy_(self.upload(self.known_limits))
        self.generation += 1


def counting(like: Any) -> Any:
    """0, 1, 2 and so on, for each item of an int64 tensor with one axis."""
    return like.new_ones(like.shape).cumsum(0) - 1


def last_writers(places: Any, counted: Any, size: int) -> Any:
    """For each row, the last counted row that has the same place, or -1."""
    turns = (counting(places) + 1) * counted
    last = turns.new_zeros(size).scatter_reduce_(0, places, turns, "amax")
    return last.index_select(0, places) - 1


def _live(held: Any, limits: Any) -> Any:
    """For arrays or tensors."""
    live = held.clip(max=limits)
    live[-1:] = live[-1:].clip(max=limits[-1:] - live[:-1].sum())
    return live
