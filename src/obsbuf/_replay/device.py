"""Replay storage on a device, for simulators whose data never leaves it.

The host must not wait for the device, so adding and sampling never branch on a stored value. Both
observations are kept, as sharing them would need an answer. The counts of steps live on the device
too: a step goes to each lane's spare slot, and the counts move only if its range checks passed
there. So a refused step is never sampled, although the host learns of it only on a later call.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.nests import leaves_of
from obsbuf._contract.placement import conform_onto, place
from obsbuf._contract.plan import Plan
from obsbuf._device.faults import watched
from obsbuf._device.names import device_of
from obsbuf._device.tensors import dtype_name, indexable, to_host, torch_dtype
from obsbuf._memory.packing import Array, Shape, Spec
from obsbuf._replay.adding import KEEP, read_priority
from obsbuf._replay.device_draws import DeviceDraws
from obsbuf._replay.device_lanes import DeviceLanes, last_writers
from obsbuf._replay.settings import Settings
from obsbuf._replay.storage import ColumnReader, LaneState, Storage
from obsbuf._steps.batch import Batch
from obsbuf._steps.device_memory import DeviceMemory, range_faults
from obsbuf._steps.errors import bad_index
from obsbuf._steps.plans import Fit
from obsbuf._steps.priorities import LEAST_MASS, bad_priority, refuse_bad_priorities
from obsbuf._steps.reads import Read
from obsbuf._steps.source import LaterBatch, hand_out
from obsbuf._threads import Background


class DeviceStorage(Storage):
    def __init__(self, settings: Settings, device: str) -> None:
        super().__init__(settings)
        self._device, self._fields = device, settings.plan.fields
        faults = range_faults(self._fields, "whose step was dropped; all other steps are kept")
        faults |= range_faults(KEEP.fields, "whose step was dropped")
        updatable = settings.fields("action", "reward", "extras") | {"mask": KEEP.fields["keep"]}
        late = range_faults(updatable, "which changed nothing", call="update")
        faults |= {f"update {path}": fault for path, fault in late.items()}
        faults |= {"index": bad_index("another"), "mass": bad_priority("another, in an update")}
        faults["priority"] = bad_priority("another, whose step was dropped", "priority")
        # The counters are the steps refused in each lane.
        self._memory = memory = DeviceMemory(device, faults, counters=settings.envs + 1)

        rows = settings.envs * (settings.capacity + 1)  # `extend` adds those of its lane
        specs = {c: Spec((rows, *f.shape), f.dtype) for c, f in settings.columns.items()}
        specs["age"] = specs.pop("first")._replace(dtype=np.dtype("int64"))
        what = f"A buffer of {settings.envs * settings.capacity:,} steps"
        self._columns = dict(zip(specs, memory.allocate(what, specs), strict=True))
        wide = np.dtype("float32" if device.startswith("mps") else "float64")
        specs = {"powers": Spec((2,), wide), "max_mass": Spec((1,), np.dtype("float32"))}
        self._room_for_powers, self._max_mass = memory.allocate(what, specs)
        self._lanes = DeviceLanes(settings, memory, what)
        self._draws = DeviceDraws(settings, self._lanes, self._columns)
        self.change_returns(settings)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self._columns.values())

    def __len__(self) -> int:
        return int(self._lanes.known_live().sum())

    def add(
        self, step: object, lanes: list[int] | None, priority: Any = None, keep: Any = None
    ) -> None:
        settings, state, memory = self.settings, self._lanes, self._memory
        rows = settings.envs if lanes is None else len(lanes)
        with memory.in_order():
            columns, checks = self._place(settings.plan, step, (rows,))
            kept: Any = True  # as far as the host knows
            if keep is not None:
                (kept,), remote = KEEP.conform_on_host((keep,), (rows,))
                given, more = self._place(KEEP, (keep,), (rows,))
                keep, kept, checks = given["keep"], True if remote else kept, checks + more
                state.has_unseen_drops |= bool(remote)
            refused = None
            if priority is not None:
                columns["mass"], refused = self._new_masses(priority, rows, keep, kept)
            numbers = state.numbers[:-1] if lanes is None else self.array(np.array(lanes, np.int64))
            steps, ended, cut = (
                each.index_select(0, numbers) for each in (state.counts, state.ended, state.cut)
            )
            previous = state.places(numbers, (steps - 1).clamp(min=0))
            shared = self._continue(columns, self._stored_next_obs(previous))
            ages = self._columns["age"].index_select(0, previous) + 1
            self._write(numbers, steps, columns | {"age": ages * (shared & ~(ended | cut))})

            drops = ended & (shared | ~cut) & settings.drops_reset_rows
            drops = drops if keep is None else drops | ~keep
            ends, stored, cut = columns["terminated"] | columns["truncated"], ~drops, drops
            failed = memory.any_failed(checks)
            if refused is not None:
                memory.tally("priority", refused)
                failed = refused if failed is None else failed | refused
            if failed is not None:  # the env has moved on, and that step cannot be tried again
                memory.counters.index_add_(0, numbers, (failed & stored).long())
                stored, cut = stored & ~failed, cut | (failed & ~ends)
            if priority is not None and rows:
                self._raise_max_mass(columns["mass"], stored)
            state.ended.index_copy_(0, numbers, ends & ~drops)
            state.cut.index_copy_(0, numbers, cut)
            state.counts.index_add_(0, numbers, stored.long())
            state.adds[slice(-1) if lanes is None else lanes] += kept
            memory.report()

    def extend(self, steps: object, firsts: Array, lane: int) -> None:
        import torch

        settings, state, rows = self.settings, self._lanes, len(firsts)
        with self._memory.in_order():
            oldest, (count, ended, cut) = self.spans()[lane, 0], self.lane(lane)
            leaves = conform_onto(settings.plan, steps, (rows,), [self._device] * len(self._fields))
            columns, room = dict(zip(self._fields, leaves, strict=True)), settings.capacity_of(lane)
            self._lengthen(lane * (settings.capacity + 1) + min(count + rows, room + 1))
            lanes, numbers = self.array(np.full(rows, lane)), self.array(count + np.arange(rows))
            previous = state.places(lanes[:1], (numbers[:1] - 1).clamp(min=0))
            before = {
                name: torch.cat([stored, indexable(columns[f"next_{name}"])[:-1]])
                for name, stored in self._stored_next_obs(previous).items()
            }
            ends = columns["terminated"] | columns["truncated"]
            breaks = ~to_host(self._continue(columns, before))
            breaks[1:] |= to_host(ends)[:-1]
            if count == oldest or ended or cut:
                breaks[0] = count > oldest
            start = -1 - int(self._columns["age"].index_select(0, previous))
            starts = np.maximum.accumulate(np.where(breaks | firsts, np.arange(rows), start))
            columns["age"] = self.array(np.arange(rows) - starts)
            self._write(lanes[-room:], numbers[-room:], {n: c[-room:] for n, c in columns.items()})
            state.ended[lane : lane + 1].copy_(ends[-1:])
            state.cut[lane].fill_(False)
            state.counts[lane].add_(rows)
            state.adds[lane] += rows
            state.share_capacity()

    def update(self, indices: Any, plan: Plan, values: object) -> None:
        shape = tuple(indices.shape)
        with self._memory.in_order():
            columns, checks = self._place(plan, values, shape)
            if not math.prod(shape):
                return
            rows = {
                n: indexable(c).reshape(math.prod(shape), *c.shape[len(shape) :])
                for n, c in columns.items()
            }
            failed = self._memory.any_failed(checks, "update ")
            self._write_back(indices, rows, rows.pop("mask", None), failed)
            self._memory.report()

    def prioritize(self, indices: Any, priorities: Any, alpha: float, eps: float) -> None:
        if device_of(priorities) == "cpu":
            refuse_bad_priorities(to_host(priorities), alpha)
        if not math.prod(indices.shape):
            return
        with self._memory.in_order():
            masses, invalid = _masses(self._arrive(priorities, "float32"), alpha, eps)
            self._memory.tally("mass", failed := invalid.any())
            written, counted = self._write_back(indices, {"mass": masses}, None, failed)
            self._raise_max_mass(written["mass"], counted)
            self._memory.report()

    def extent(self, indices: Any, limit: int | None = None) -> tuple[Any, Any]:
        return self._draws.extent(indices, limit)

    def draw(self, size: int, fit: Fit) -> tuple[Any, Any]:
        return self._draws.draw(size, fit)

    def gather(self, column: str, indices: Any) -> Any:
        places = self._lanes.places(*self.settings.split(indices.flatten()))
        if column == "first":
            return (self._columns["age"].index_select(0, places) == 0).view(indices.shape)
        field = self.settings.columns[column]
        with watched(column, self._device):
            rows = self._columns[column].index_select(0, places)
        return rows.view(torch_dtype(field.dtype)).view((*indices.shape, *field.shape))

    def array(self, values: Array) -> Any:
        return self._lanes.upload(values)

    @property
    def powers(self) -> Any:
        return self._room_for_powers[: self.n_step + 1]

    def sample(self, size: int, read: Read, beta: float) -> Batch:
        with self._memory.in_order():
            return super().sample(size, read, beta)

    def sample_later(
        self, size: int, read: Read, beta: float, background: Background, spare_a_core: bool
    ) -> LaterBatch:
        """The device runs behind the host by itself, so this needs no thread."""
        batch, gpu = self.sample(size, read, beta), self._memory.gpu
        if not gpu or self.device != self._device:
            return lambda: batch
        gathered = gpu.mark()

        def deliver() -> Batch:
            gpu.adopt(list(leaves_of(batch._arrays()).values()), gathered)
            return batch

        return deliver

    def get(self, indices: Array, read: Read) -> Batch:
        with self._memory.in_order():
            return super().get(indices, read)

    def measure(self, indices: Array) -> tuple[Array, Array]:
        with self._memory.in_order():
            return super().measure(indices)

    def reader(self, columns: Mapping[str, Field], *, is_batch: bool = False) -> ColumnReader:
        def read(indices: Array) -> dict[str, Array]:
            with self._memory.in_order():
                steps = self.array(indices)
                return {column: to_host(self.gather(column, steps)) for column in columns}

        return read

    def newest(self) -> Any:
        with self._memory.in_order():
            state = self._lanes
            indices = self.settings.indices(state.numbers, state.counts - 1)
            return hand_out(indices.masked_fill(state.live() == 0, -1)[:-1], self.device)

    def spans(self) -> Array:
        return self._lanes.spans()

    def lane(self, lane: int) -> LaneState:
        with self._memory.in_order():
            state = self._lanes
            return LaneState(
                int(state.counts[lane]), bool(state.ended[lane]), bool(state.cut[lane])
            )

    def set_lane(self, lane: int, start: int, ended: bool, cut: bool) -> None:
        self._lanes.set_lane(lane, start, ended, cut)

    def change_returns(self, settings: Settings) -> None:
        with self._memory.in_order():
            if len(room := self._room_for_powers) <= (n_step := settings.longest_return):
                room = self._memory.lengthened("`n_step`", "discounts", room, n_step + 1)
            super().change_returns(settings)
            self._room_for_powers = room
            self.powers.copy_(self.array(super().powers.astype(dtype_name(room))))

    def paused(self) -> Any:
        return self._memory.in_order()

    def clear(self) -> None:
        self._lanes.clear()

    def close(self) -> None:
        with self._memory.in_order():
            self._memory.report(wait=True)

    @property
    def random(self) -> int:
        return self._draws.random

    @random.setter
    def random(self, state: int) -> None:
        self._draws.random = state

    @property
    def max_mass(self) -> float:
        with self._memory.in_order():
            return float(self._max_mass)

    @max_mass.setter
    def max_mass(self, mass: float) -> None:
        with self._memory.in_order():
            self._max_mass.fill_(mass)

    def _place(self, plan: Plan, value: object, batch: Shape) -> tuple[dict[str, Any], list[Any]]:
        leaves, checks = place(plan, value, batch, [self._device] * len(plan.fields), copy=False)
        return dict(zip(plan.fields, leaves, strict=True)), checks

    def _arrive(self, values: Any, dtype: str) -> Any:
        if device_of(values) == "cpu":
            return self.array(to_host(values).astype(dtype).ravel())
        return values.to(self._device, torch_dtype(np.dtype(dtype))).flatten()

    def _new_masses(self, priority: Any, rows: int, keep: Any, kept: Any) -> tuple[Any, Any]:
        """And whether any is refused. `kept` is `keep` as far as the host knows it."""
        priorities = read_priority(self.settings, priority, rows)
        alpha, eps = self.settings.alpha_and_eps or (1.0, 0.0)
        if device_of(priorities) == "cpu" and (keep is None or kept is not True):
            refuse_bad_priorities(np.where(kept, to_host(priorities), 0), alpha, "priority")
        masses, invalid = _masses(self._arrive(priorities, "float32"), alpha, eps)
        # A draw multiplies each slot's mass by 0 or 1, so not even a spare one may be NaN.
        return masses.masked_fill(invalid, 1), (invalid if keep is None else invalid & keep).any()

    def _raise_max_mass(self, masses: Any, counted: Any) -> None:
        self._max_mass.clamp_(min=masses.masked_fill(~counted, 0).max())

    def _lengthen(self, rows: int) -> None:
        settings = self.settings
        most = 2 * settings.envs * settings.capacity + settings.envs + 1
        start = settings.envs * (settings.capacity + 1)
        for name, column in self._columns.items():
            if len(column) < rows:
                longer = min(max(rows, len(column) + (len(column) - start) // 2), most)
                self._columns[name] = self._memory.lengthened("`extend`", name, column, int(longer))

    def _stored_next_obs(self, places: Any) -> dict[str, Any]:
        """By the names of the columns of `obs`."""
        names = self.settings.fields("obs")
        return {name: self._columns[f"next_{name}"].index_select(0, places) for name in names}

    def _continue(self, columns: dict[str, Any], before: dict[str, Any]) -> Any:
        """For each row, whether its obs has the bytes of `before`."""
        import torch

        same = torch.ones_like(columns["terminated"])
        for name, old in before.items():
            bits = torch_dtype(np.dtype(f"int{8 * old.itemsize}"))
            with watched(name, self._device):
                equal = old.view(bits) == columns[name].view(bits)
            same &= equal.flatten(1).all(1) if equal.ndim > 1 else equal
        return same

    def _write(self, lanes: Any, steps: Any, rows: dict[str, Any]) -> None:
        places = self._lanes.places(lanes, steps)
        rows = {"mass": self._max_mass.expand(len(places))} | rows
        for name, column in self._columns.items():
            with watched(name, self._device):
                column.index_copy_(0, places, indexable(rows[name]))

    def _write_back(
        self, indices: Any, rows: dict[str, Any], mask: Any, failed: Any
    ) -> tuple[dict[str, Any], Any]:
        """All rows that count, or none. Returns what each place now holds, and which were set."""
        import torch

        state, size = self._lanes, len(self._columns["age"])
        lanes, steps = self.settings.split(self._arrive(indices, "int64"))
        counts = state.counts.index_select(0, lanes)
        is_unknown = (steps < 0) | (steps >= counts)
        unknown = (is_unknown if mask is None else is_unknown & mask).any()
        self._memory.tally("index", unknown)
        counted = (steps >= counts - state.live().index_select(0, lanes)) & ~unknown
        counted = counted if mask is None else counted & mask
        counted = counted if failed is None else counted & ~failed
        # Repeated places all get the last one's value, as a GPU writes them in any order.
        places = state.places(lanes, steps).clamp(max=size - 1)
        writers = last_writers(places, counted, size)
        written = {}
        for name, values in rows.items():
            column, is_set = self._columns[name], (writers >= 0)[(..., *[None] * (values.ndim - 1))]
            new = values.index_select(0, writers.clamp(min=0))
            written[name] = torch.where(is_set, new, column.index_select(0, places))
            column.index_copy_(0, places, written[name])
        return written, writers >= 0


def _masses(priorities: Any, alpha: float, eps: float) -> tuple[Any, Any]:
    """And which of them are refused."""
    masses = ((priorities + eps) ** alpha).clamp(min=LEAST_MASS)
    return masses, ~((priorities >= 0) & priorities.isfinite() & masses.isfinite())
