"""The lanes of storage on a device: their counts there, and what the host knows of them."""

from typing import Any

import numpy as np

from obsbuf._device.tensors import to_host
from obsbuf._memory.packing import Array, Spec
from obsbuf._replay.device_columns import DeviceColumns
from obsbuf._replay.settings import Settings
from obsbuf._steps.device_memory import DeviceMemory

_NEVER = -(1 << 62)  # in the column `index`, of a slot that has had no step


class DeviceLanes:
    """Each tensor has an item for each lane. A lane's ring is its capacity and one spare slot.

    The envs' slots are the first rows of the columns, a step of all envs at a time. Those of the
    last lane follow, and are added as `extend` needs them.
    """

    def __init__(self, settings: Settings, memory: DeviceMemory, what: str) -> None:
        self._settings, self.memory, count = settings, memory, settings.envs + 1
        self._ring = settings.capacity + 1
        self._env_rows = settings.envs * self._ring
        self.most_rows = self._env_rows + settings.capacity_of(settings.envs) + 1
        self.columns = DeviceColumns(settings, memory, what, self._env_rows + 1)
        names = ("numbers", "limits", "counts", "floors")
        specs = {name: Spec((count,), np.dtype("int64")) for name in names}
        specs |= {name: Spec((count,), np.dtype("bool")) for name in ("ended", "cut")}
        specs["bookkeeping"] = Spec((self._ring * count,), np.dtype("int64"))
        tensors = memory.allocate(what, specs)
        self.numbers, self._limits, self.counts, self._floors = tensors[: len(names)]
        self.ended, self.cut, self._places = tensors[len(names) :]
        self.adds, self._known_floors = np.zeros((2, count), np.int64)  # at least the counts
        self.has_unseen_drops = settings.drops_reset_rows  # of rows that only the device knows
        self.has_open_checks = False  # of an `add`, whose answer has not come yet
        self.may_be_cut = True  # some env's lane
        self.generation = 0  # changes when steps are evicted other than by `add`
        self._before_extended = _NEVER  # the index before the last lane's first
        with memory.in_order():
            self.numbers.copy_(memory.upload(np.arange(count)))
            places = self._places.view(self._ring, count)
            places.add_(self.numbers).add_(counting(places[:, 0])[:, None], alpha=settings.envs)
            places[:, -1].fill_(self._env_rows)
            self.columns["index"].fill_(_NEVER)
            self.cut.fill_(True)
            self.share_capacity()

    @property
    def is_extended(self) -> bool:
        return bool(self.adds[-1])

    def places(self, indices: Any) -> Any:
        """The rows of the columns for these steps, flat. Any number gives some row."""
        import torch

        flat = indices.flatten()
        places = self._places.index_select(0, flat % len(self._places))
        if not self.is_extended:
            return places
        slots = flat // len(self.numbers) % (self.most_rows - self._env_rows)
        last = (slots + self._env_rows).clamp(max=len(self.columns["index"]) - 1)
        return torch.where(places == self._env_rows, last, places)

    def rows_of(self, step: int) -> slice:
        """Those of one step of every env."""
        start = step % self._ring * self._settings.envs
        return slice(start, start + self._settings.envs)

    def make_room_to_extend(self, count: int) -> None:
        """For the last lane to reach that count."""
        had = len(self.columns["index"])
        if had < (rows := min(self._env_rows + count, self.most_rows)):
            self.columns.lengthen(min(max(rows, had + (had - self._env_rows) // 2), self.most_rows))
            self.columns["index"][had:].fill_(self._before_extended)

    def known_counts(self) -> Array | None:
        """None if only the device knows them."""
        self.has_open_checks &= not self.memory.is_settled
        is_unsure = self.has_unseen_drops or self.has_open_checks
        return None if is_unsure else self.adds - self.memory.known_counters

    def live(self) -> Any:
        held = self.counts - self._floors
        return _live(held, self._limits) if self.is_extended else held.clip(max=self._limits)

    def last_evicted(self) -> Any:
        """The indices of the steps that one `add` can have evicted, or of none that is stored."""
        import torch

        settings = self._settings
        steps = self.counts - self.live() - 1
        indices = self.numbers.add(steps, alpha=len(self.numbers))[:-1]
        if not self.is_extended:
            return indices
        earliest = self.counts[-1] - (self.most_rows - self._env_rows)
        extended = (steps[-1] - self.numbers[:-1]).clamp(min=earliest.clamp(min=0))
        # Where that lane has lost none, the first env's stands in.
        return torch.cat(
            [indices, settings.indices(settings.envs, extended).where(steps[-1] >= 0, indices[0])]
        )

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
                self._skip_to(lane, start)
            self.ended[lane].fill_(ended)
            self.cut[lane].fill_(cut)
            self.may_be_cut = True

    def _skip_to(self, lane: int, start: int) -> None:
        """The indices before a lane's first step count as evicted, and not as unknown."""
        envs = self._settings.envs
        before = self._settings.indices(lane, start - 1) if start else _NEVER
        rows = slice(lane, self._env_rows, envs) if lane < envs else slice(self._env_rows, None)
        self.columns["index"][rows].fill_(before)
        self._before_extended = before if lane == envs else self._before_extended

    def clear(self) -> None:
        with self.memory.in_order():
            self._known_floors = self.spans()[:, 1].copy()
            self._floors.copy_(self.counts)
            self.cut.fill_(True)
            self.may_be_cut = True
            self.share_capacity()

    def share_capacity(self) -> None:
        """After the last lane has changed."""
        self.known_limits = self._settings.limits(int(self.adds[-1] - self._known_floors[-1]))
        self._limits.copy_(self.memory.upload(self.known_limits))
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
