"""Replay storage on a device, for simulators whose data never leaves it.

The host must not wait for the device, so adding and sampling never branch on a stored value. Both
observations are kept, as sharing them would need an answer. The counts of steps live on the device
too: a step goes to each lane's spare slot, and the counts move only if its range checks passed
there. So a refused step is never sampled, although the host learns of it only on a later call.
"""

import math
from typing import Any

import numpy as np

from obsbuf._contract.placement import conform_onto, place
from obsbuf._device.faults import watched
from obsbuf._device.names import device_of
from obsbuf._device.tensors import dtype_name, indexable, to_host, torch_dtype
from obsbuf._device.transfer import Delivery, copying, upload
from obsbuf._memory.packing import Array, Spec
from obsbuf._replay.device_draws import (
    draw_by_mass,
    draw_uniformly,
    lane_limits,
    live_steps,
    random_numbers,
)
from obsbuf._replay.storage import Settings, stack_of
from obsbuf._steps.device_memory import DeviceMemory, range_faults
from obsbuf._steps.errors import empty
from obsbuf._steps.priorities import LEAST_MASS, bad_index, bad_priority, refuse_bad_priorities
from obsbuf._threads import Background

_NOTES = {"first": "bool", "index": "int64", "mass": "float32"}  # columns beside the fields
_LANES = {"numbers": "int64", "slots": "int64", "limits": "int64", "counts": "int64"}
_LANES |= {"floors": "int64", "ended": "bool", "cut": "bool"}


class DeviceStorage:
    def __init__(self, settings: Settings, device: str) -> None:
        self.settings, self._device, self._fields = settings, device, settings.plan.fields
        envs, capacity, self._lane_count = settings.envs, settings.capacity, settings.envs + 1
        faults = range_faults(self._fields, "whose step was dropped; all other steps are kept")
        faults |= {"index": bad_index("another"), "mass": bad_priority("another, in an update")}
        self._memory = home = DeviceMemory(device, faults, counters=envs + 1)

        rows = envs * (capacity + 1)  # `extend` adds those of its lane
        specs = dict(zip(self._fields, settings.plan.specs((rows,)), strict=True))
        names = list(_NOTES)[: None if settings.prioritized else 1]
        specs |= {name: Spec((rows,), np.dtype(_NOTES[name])) for name in names}
        what = f"A buffer of {envs * capacity:,} steps"
        self._columns = dict(zip(specs, home.allocate(what, specs), strict=True))
        specs = {name: Spec((envs + 1,), np.dtype(dtype)) for name, dtype in _LANES.items()}
        self._lanes = dict(zip(specs, home.allocate(what, specs), strict=True))

        wide = np.dtype("float32" if device.startswith("mps") else "float64")
        specs = {
            "powers": Spec((settings.reach + 1,), wide),
            "top": Spec((1,), np.dtype("float32")),
        }
        self._room_for_powers, self._top = home.allocate(what, specs)
        self.random = 0
        self._adds, self._floors = np.zeros((2, envs + 1), np.int64)  # as far as the host knows
        with home.in_order():
            self.change_returns(settings)
            self._put(self._lanes["numbers"], np.arange(envs + 1))
            self._put(self._lanes["slots"], lane_limits(envs, capacity, 0) + 1)
            self._lanes["cut"].fill_(True)
            self._share_capacity()

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self._columns.values())

    def __len__(self) -> int:
        return int(self._known_live().sum())

    def add(self, step: object, lanes: list[int] | None) -> None:
        settings, state = self.settings, self._lanes
        with self._memory.in_order():
            rows = settings.envs if lanes is None else len(lanes)
            devices = [self._device] * len(self._fields)
            leaves, checks = place(settings.plan, step, (rows,), devices, copy=False)
            numbers = (
                state["numbers"][:-1] if lanes is None else self._upload(np.array(lanes, np.int64))
            )
            steps, ended, cut = (
                state[k].index_select(0, numbers) for k in ("counts", "ended", "cut")
            )
            shared = self._continue(leaves, self._stored_next_obs(numbers, steps))
            self._write(numbers, steps, leaves, ended | cut | ~shared)

            drops = ended & (shared | ~cut) & settings.drops_reset_rows
            ends, kept, cut = self._ends(leaves), ~drops, drops
            if (failed := self._memory.any_failed(checks)) is not None:
                # The env has moved on, and that step cannot be tried again.
                kept, cut = kept & ~failed, cut | (failed & ~ends)
                self._memory.counters.index_add_(0, numbers, failed.long().expand(rows))
            state["ended"].index_copy_(0, numbers, ends & ~drops)
            state["cut"].index_copy_(0, numbers, cut)
            state["counts"].index_add_(0, numbers, kept.long())
            self._adds[slice(-1) if lanes is None else lanes] += 1
            self._memory.report()

    def extend(self, steps: object, firsts: Array, lane: int) -> None:
        import torch

        settings, state, rows = self.settings, self._lanes, len(firsts)
        with self._memory.in_order():
            oldest, (count, ended, cut) = self.spans()[lane, 0], self.lane(lane)
            leaves = conform_onto(settings.plan, steps, (rows,), [self._device] * len(self._fields))
            room = settings.capacity_of(lane)
            self._lengthen(lane * (settings.capacity + 1) + min(count + rows, room + 1))
            numbers = self._upload(np.full(rows, lane)), self._upload(count + np.arange(rows))
            n, ends = len(settings.obs_fields), self._ends(leaves)
            stored = self._stored_next_obs(numbers[0][:1], numbers[1][:1])
            before = [
                torch.cat([a, indexable(b)[:-1]]) for a, b in zip(stored, leaves[n:], strict=False)
            ]
            breaks = ~self._continue(leaves, before)
            breaks[1:] |= ends[:-1]
            if count == oldest or ended or cut:
                breaks[:1].fill_(bool(count > oldest))
            columns = [*numbers, breaks | self._upload(firsts), *leaves]
            lanes, numbered, marks, *kept = (column[-room:] for column in columns)
            self._write(lanes, numbered, kept, marks)
            state["ended"][lane : lane + 1].copy_(ends[-1:])
            state["cut"][lane].fill_(False)
            state["counts"][lane].add_(rows)
            self._adds[lane] += rows
            self._share_capacity()

    def sample(self, size: int, length: int, beta: float) -> list[Any]:
        settings, state, run = self.settings, self._lanes, length or 1
        with self._memory.in_order():
            self._require_run(length)
            numbers, self.random = random_numbers(self.random, size)
            live = self._live()
            oldest, starts = state["counts"] - live, (live - (run - 1)).clamp(min=0)
            if settings.prioritized:
                lanes, steps = self._split(self._columns["index"])
                ages = steps - oldest.index_select(0, lanes)
                masses = self._columns["mass"] * (
                    (ages >= 0) & (ages < starts.index_select(0, lanes))
                )
                places = draw_by_mass(
                    self._upload(numbers), masses, *self._host_order(lanes, steps)
                )
                lanes, steps, masses = (x.index_select(0, places) for x in (lanes, steps, masses))
                weights = ((masses.min() / masses) ** beta).clamp(min=LEAST_MASS)
            else:
                lanes, ages = draw_uniformly(self._upload(numbers), starts)
                steps, weights = oldest.index_select(0, lanes) + ages, self._top.new_ones(size)
            if length:
                steps = steps[:, None] + self._upload(np.arange(length))
                lanes, weights = (x[:, None].expand(size, length) for x in (lanes, weights))
            return self._deliver(self._gather(lanes, steps, weights.contiguous(), length > 0))

    def sample_later(
        self, size: int, length: int, beta: float, background: Background, spare_a_core: bool
    ) -> Delivery:
        """The device runs behind the host by itself, so this needs no thread."""
        leaves, gpu = self.sample(size, length, beta), self._memory.gpu
        if not gpu or self.settings.device != self._device:
            return lambda: leaves
        gathered = gpu.mark()

        def deliver() -> list[Any]:
            gpu.adopt(leaves, gathered)
            return leaves

        return deliver

    def get(self, indices: Array) -> list[Any]:
        with self._memory.in_order():
            found = self._split(self._upload(indices))
            return self._deliver(self._gather(*found, self._top.new_ones(indices.shape), False))

    def read(self, indices: Array, targets: list[Array]) -> None:
        with self._memory.in_order():
            found = self._split(self._upload(indices))
            masses = self._top.new_ones(indices.shape)
            if self.settings.prioritized:
                masses = self._columns["mass"].index_select(0, self._places(*found))
            copying(map(to_host, self._gather(*found, masses, True)))(targets)

    def prioritize(self, indices: Any, priorities: Any, alpha: float, eps: float) -> None:
        import torch

        if device_of(priorities) == "cpu":
            refuse_bad_priorities(to_host(priorities), alpha)
        if not math.prod(indices.shape):
            return
        with self._memory.in_order():
            lanes, steps = self._split(self._arrive(indices, "int64"))
            priorities, column = self._arrive(priorities, "float32"), self._columns["mass"]
            masses = ((priorities + eps) ** alpha).clamp(min=LEAST_MASS)
            counts = self._lanes["counts"].index_select(0, lanes)
            unknown = ((steps < 0) | (steps >= counts)).any()
            invalid = ~((priorities >= 0) & priorities.isfinite() & masses.isfinite()).all()
            self._memory.tally("index", unknown)
            self._memory.tally("mass", invalid)

            counted = (steps >= counts - self._live().index_select(0, lanes)) & ~(unknown | invalid)
            places = self._places(lanes, steps).clamp(max=len(column) - 1)
            turns = torch.ones_like(places).cumsum(0) * counted  # of each place, the last counts
            last = turns.new_zeros(len(column)).scatter_reduce_(0, places, turns, "amax")
            last = last.index_select(0, places)
            new = masses.index_select(0, (last - 1).clamp(min=0))
            new = torch.where(last > 0, new, column.index_select(0, places))
            column.index_copy_(0, places, new)
            self._top.copy_(torch.maximum(self._top, (new * (last > 0)).max()))
            self._memory.report()

    def spans(self) -> Array:
        with self._memory.in_order():
            counts = to_host(self._lanes["counts"])
        return np.stack([counts - live_steps(counts - self._floors, self._limits), counts], 1)

    def lane(self, lane: int) -> tuple[int, bool, bool]:
        with self._memory.in_order():
            count, ended, cut = (self._lanes[name][lane] for name in ("counts", "ended", "cut"))
            return int(count), bool(ended), bool(cut)

    def set_lane(self, lane: int, start: int, ended: bool, cut: bool) -> None:
        with self._memory.in_order():
            changes = {"ended": ended, "cut": cut}
            if not self._adds[lane]:
                self._adds[lane] = self._floors[lane] = start
                changes |= {"counts": start, "floors": start}  # type: ignore[dict-item]
            for name, value in changes.items():
                self._lanes[name][lane].fill_(value)

    def change_returns(self, settings: Settings) -> None:
        powers, room = np.cumprod([1.0, *[settings.gamma] * settings.reach]), self._room_for_powers
        with self._memory.in_order():
            if len(room) < len(powers):
                room = self._memory.lengthened("`n_step`", "discounts", room, len(powers))
            self._put(used := room[: len(powers)], powers.astype(dtype_name(room)))
            self.settings, self._room_for_powers, self._powers = settings, room, used

    def paused(self) -> Any:
        return self._memory.in_order()

    def clear(self) -> None:
        with self._memory.in_order():
            self._floors = self.spans()[:, 1].copy()
            self._lanes["floors"].copy_(self._lanes["counts"])
            self._lanes["cut"].fill_(True)
            self._share_capacity()

    def close(self) -> None:
        with self._memory.in_order():
            self._memory.report(wait=True)

    @property
    def top(self) -> float:
        with self._memory.in_order():
            return float(self._top)

    @top.setter
    def top(self, mass: float) -> None:
        with self._memory.in_order():
            self._top.fill_(mass)

    def _upload(self, array: Any) -> Any:
        return upload({"index": np.asarray(array)}, self._device)[0]

    def _put(self, tensor: Any, array: Array) -> None:
        tensor.copy_(self._upload(array))

    def _arrive(self, values: Any, dtype: str) -> Any:
        if device_of(values) == "cpu":
            return self._upload(to_host(values).astype(dtype).ravel())
        return values.to(self._device, torch_dtype(np.dtype(dtype))).flatten()

    def _deliver(self, leaves: list[Any]) -> list[Any]:
        if self.settings.device is None:
            return list(map(to_host, leaves))
        return [leaf.to(self.settings.device) for leaf in leaves]

    def _split(self, indices: Any) -> tuple[Any, Any]:
        return indices % self._lane_count, indices // self._lane_count

    def _places(self, lanes: Any, steps: Any) -> Any:
        slots = self._lanes["slots"].index_select(0, lanes)
        return lanes * (self.settings.capacity + 1) + steps % slots

    def _host_order(self, lanes: Any, steps: Any) -> tuple[Any, int]:
        """The places that steps would have in _core/store.h, and how many there are."""
        settings = self.settings
        depth = max((stack_of(field)[1] for field in settings.obs_fields), default=1)
        slots = self._lanes["slots"].index_select(0, lanes) + depth
        places = lanes * (settings.capacity + 1 + depth) + steps % slots
        return places, 2 * settings.envs * settings.capacity + self._lane_count * (1 + depth)

    def _live(self) -> Any:
        return live_steps(self._lanes["counts"] - self._lanes["floors"], self._lanes["limits"])

    def _known_live(self) -> Any:
        counts = self._adds - self._memory.known_counters
        if self.settings.drops_reset_rows:  # only the device knows which rows were dropped
            with self._memory.in_order():
                counts = to_host(self._lanes["counts"])
        return live_steps(counts - self._floors, self._limits)

    def _share_capacity(self) -> None:
        extended = int(self._adds[-1] - self._floors[-1])
        self._limits = lane_limits(self.settings.envs, self.settings.capacity, extended)
        self._put(self._lanes["limits"], self._limits)
        self._sure_run = 0

    def _require_run(self, length: int) -> None:
        """Waits for the device only until some lane is known to hold that many steps for good."""
        self._memory.report(wait=(length or 1) > self._sure_run)
        if (length or 1) > self._sure_run:
            if (live := self._known_live()).max() < (length or 1):
                raise empty(length)
            self._sure_run = max(*live[:-1], self._limits[-1] - self._limits[:-1].sum())

    def _lengthen(self, rows: int) -> None:
        most = 2 * self.settings.envs * self.settings.capacity + self._lane_count
        start = self.settings.envs * (self.settings.capacity + 1)
        for name, column in self._columns.items():
            if len(column) < rows:
                longer = min(max(rows, len(column) + (len(column) - start) // 2), most)
                self._columns[name] = self._memory.lengthened("`extend`", name, column, int(longer))

    def _ends(self, leaves: list[Any]) -> Any:
        terminated, truncated = leaves[2 * len(self.settings.obs_fields) :][:2]
        return terminated | truncated

    def _stored_next_obs(self, lanes: Any, steps: Any) -> list[Any]:
        places, n = self._places(lanes, (steps - 1).clamp(min=0)), len(self.settings.obs_fields)
        return [column.index_select(0, places) for column in [*self._columns.values()][n : 2 * n]]

    def _continue(self, leaves: list[Any], before: list[Any]) -> Any:
        """For each row, whether its obs has the bytes of `before`."""
        import torch

        same = torch.ones_like(self._ends(leaves))
        for path, old, new in zip(self._fields, before, leaves, strict=False):
            bits = torch_dtype(np.dtype(f"int{8 * old.itemsize}"))
            with watched(path, self._device):
                equal = old.view(bits) == new.view(bits)
            same &= equal.flatten(1).all(1) if equal.ndim > 1 else equal
        return same

    def _write(self, lanes: Any, steps: Any, leaves: list[Any], firsts: Any) -> None:
        places, notes = self._places(lanes, steps), [firsts]
        if self.settings.prioritized:
            notes += [self.settings.indices(lanes, steps), self._top.expand(len(places))]
        for (path, column), leaf in zip(self._columns.items(), leaves + notes, strict=True):
            with watched(path, self._device):
                column.index_copy_(0, places, indexable(leaf))

    def _gather(self, lanes: Any, steps: Any, weights: Any, one_step: bool) -> list[Any]:
        settings, shape, n = self.settings, tuple(steps.shape), len(self.settings.obs_fields)
        lanes, steps = lanes.flatten(), steps.flatten()
        places = lasts = self._places(lanes, steps)
        discounts, window = self._powers[1:2], None
        if not one_step and len(self._powers) > 2:
            window, inside = self._window(lanes, steps)
            taken = inside.sum(1)
            lasts = window.gather(1, taken[:, None] - 1).flatten()
            discounts = self._powers.index_select(0, taken)
        leaves = []
        for number, (path, field) in enumerate(self._fields.items()):
            with watched(path, self._device):
                if window is not None and number in settings.reward_leaves:
                    rows = self._returns(self._columns[path], window, inside)
                else:
                    chosen = lasts if n <= number < 2 * n + 2 else places
                    rows = self._columns[path].index_select(0, chosen)
                leaves.append(rows.view(torch_dtype(field.dtype)).view((*shape, *field.shape)))
        discounts = (discounts.float() * ~leaves[2 * n].flatten()).view(shape)
        leaves += [discounts, settings.indices(lanes, steps).view(shape), weights]
        return leaves + [self._columns["first"].index_select(0, places).view(shape)] * one_step

    def _window(self, lanes: Any, steps: Any) -> tuple[Any, Any]:
        """The places of the steps that each return may cover, and which of them it does."""
        wanted = steps[:, None] + self._upload(np.arange(len(self._powers) - 1))
        newest = self._lanes["counts"].index_select(0, lanes)[:, None] - 1
        lanes = lanes[:, None].expand(wanted.shape).flatten()
        places = self._places(lanes, wanted.clamp(max=newest).flatten())
        stops = self._columns["first"].index_select(0, places).view(wanted.shape) | (
            wanted > newest
        )
        stops[:, 0].fill_(False)
        return places.view(wanted.shape), stops.cumsum(1) == 0

    def _returns(self, column: Any, window: Any, inside: Any) -> Any:
        rewards = column.index_select(0, window.flatten()).unflatten(0, window.shape)
        each = (..., *[None] * (column.ndim - 1))
        terms = rewards.masked_fill(~inside[each], 0) * self._powers[:-1][each]
        return terms.sum(1).to(column.dtype)
