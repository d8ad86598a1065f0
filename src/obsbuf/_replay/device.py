"""Replay storage on a device, for simulators whose data never leaves it.

The host must not wait for the device, so adding and sampling never branch on a stored value. Both
observations are kept, as sharing them would need an answer. The counts of steps live on the device
too: a step goes to each lane's spare slot, and the counts move only if its range checks passed
there. So a refused step is never sampled, although the host learns of it only on a later call.

With thousands of envs, the cost is the number of kernels. So while nothing can have been refused or
dropped unseen, the host works out slots and draws by itself.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.placement import conform_onto, place
from obsbuf._contract.plan import Plan
from obsbuf._contract.tree import Branch
from obsbuf._device.faults import watched
from obsbuf._device.names import device_of
from obsbuf._device.tensors import indexable, to_host, torch_dtype
from obsbuf._memory.packing import Array, Shape
from obsbuf._replay.adding import read_priority
from obsbuf._replay.device_columns import put, take
from obsbuf._replay.device_draws import DeviceDraws
from obsbuf._replay.device_lanes import DeviceLanes, last_writers
from obsbuf._replay.device_masses import DeviceMasses
from obsbuf._replay.image_advice import image_advice
from obsbuf._replay.settings import Settings
from obsbuf._replay.storage import ColumnReader, LaneState, Storage
from obsbuf._steps.batch import Batch
from obsbuf._steps.columns import RETURN_PARTS, part_of
from obsbuf._steps.declarations import KEEP
from obsbuf._steps.device_memory import DeviceMemory, range_faults
from obsbuf._steps.errors import bad_index
from obsbuf._steps.plans import Fit, ReadPlan
from obsbuf._steps.priorities import LEAST_MASS, bad_priority, refuse_bad_priorities
from obsbuf._steps.reads import Read
from obsbuf._steps.source import LaterBatch, hand_out
from obsbuf._threads import Background

_MARGIN = 0.9999  # for the rounding of a power


class DeviceStorage(Storage):
    def __init__(self, settings: Settings, device: str) -> None:
        super().__init__(settings)
        self._device, self._fields = device, settings.plan.fields
        faults = range_faults(
            settings.plan.tree, "whose step was dropped; all other steps are kept"
        )
        faults |= range_faults(KEEP.tree, "whose step was dropped")
        updatable = {name: settings.parts[name] for name in ("action", "reward", "extras")}
        updatable["mask"] = KEEP.fields["keep"]
        late = range_faults(Branch(updatable), "which changed nothing", "an `update`")
        faults |= {f"update {path}": fault for path, fault in late.items()}
        faults |= {"index": bad_index("another"), "mass": bad_priority("another, in an update")}
        faults["priority"] = bad_priority("another, whose step was dropped", "priority")
        advice = image_advice(settings, "For images on the host")
        # The counters are the steps refused in each lane.
        self._memory = memory = DeviceMemory(device, faults, settings.envs + 1, advice)

        what = f"A buffer of {settings.envs * settings.capacity:,} steps"
        self._lanes = DeviceLanes(settings, memory, what)
        self._columns, self._masses = self._lanes.columns, None
        self._wide = np.dtype("float32" if device.startswith("mps") else "float64")
        if settings.prioritized:
            with memory.in_order():
                self._masses = DeviceMasses(memory, what, self._lanes.most_rows, self._wide)
        self._draws = DeviceDraws(settings, self._lanes, self._masses)
        self._placed: tuple[Any, Any] = None, None  # the last indices gathered, and their rows

    @property
    def nbytes(self) -> int:
        return self._columns.nbytes + (self._masses.nbytes if self._masses else 0)

    def __len__(self) -> int:
        return int(self._lanes.known_live().sum())

    def add(
        self, step: object, lanes: list[int] | None, priority: Any = None, keep: Any = None
    ) -> None:
        state, rows = self._lanes, self.settings.envs if lanes is None else len(lanes)
        with self._memory.in_order():
            values, checks = self._place(self.settings.plan, step, (rows,))
            is_plain = lanes is None and priority is None and keep is None and not checks
            is_plain &= not (self._masses and state.is_extended)  # which may evict any slot
            counts = state.known_counts() if is_plain else None
            if counts is not None and (counts[:-1] == counts[0]).all():
                self._add_in_step(values, int(counts[0]))
            else:
                self._add_by_lane(values, checks, lanes, priority, keep)
            self._memory.report()

    def _add_in_step(self, values: dict[str, Any], count: int) -> None:
        """The short way: the host knows that all envs are at this count, and keep their rows."""
        import torch

        state, columns = self._lanes, self._columns
        previous, rows, evicted = (state.rows_of(count + k) for k in (-1, 0, 1))
        columns.write(rows, values)
        breaks = columns.breaks(rows, previous, values).logical_or_(state.ended[:-1])
        if state.may_be_cut:
            breaks |= state.cut[:-1]
            state.cut[:-1].fill_(False)
            state.may_be_cut = False
        torch.add(columns["age"][previous], 1, out=(ages := columns["age"][rows]))
        ages.masked_fill_(breaks, 0)
        torch.add(state.numbers[:-1], count * self.stride, out=columns["index"][rows])
        torch.logical_or(values["terminated"], values["truncated"], out=state.ended[:-1])
        if self._masses:
            self._masses.advance(rows, evicted)
        state.counts[:-1].add_(1)
        state.adds[:-1] += 1

    def _add_by_lane(
        self,
        values: dict[str, Any],
        checks: list[Any],
        lanes: list[int] | None,
        priority: Any,
        keep: Any,
    ) -> None:
        state, columns, memory = self._lanes, self._columns, self._memory
        rows = len(values["terminated"])
        kept: Any = True  # as far as the host knows
        if keep is not None:
            (kept,), remote = KEEP.split((keep,), (rows,))
            given, more = self._place(KEEP, (keep,), (rows,))
            keep, kept, checks = given["keep"], True if remote else kept, checks + more
            state.has_unseen_drops |= bool(remote)
        masses = refused = None
        if priority is not None:
            masses, refused = self._new_masses(priority, rows, keep, kept)
        numbers = state.numbers[:-1] if lanes is None else self.array(np.array(lanes, np.int64))
        chosen = slice(-1) if lanes is None else numbers
        steps, ended, cut = (take(each, chosen) for each in (state.counts, state.ended, state.cut))
        indices = numbers.add(steps, alpha=self.stride)
        places, previous = state.places(indices), state.places(indices - self.stride)
        columns.write(places, values)
        breaks = columns.breaks(places, previous, values)
        ages = take(columns["age"], previous).add_(1).masked_fill_(breaks | ended | cut, 0)
        put(columns["age"], places, ages)

        drops = ended & ~(breaks & cut) if self.settings.drops_reset_rows else ended & False
        drops = drops if keep is None else drops | ~keep
        ends, unstored, cut = values["terminated"] | values["truncated"], drops, drops
        failed = memory.any_failed(checks)
        if refused is not None:
            memory.tally("priority", refused)
            failed = refused if failed is None else failed | refused
        if failed is not None:  # the env has moved on, and that step cannot be tried again
            memory.counters.index_add_(0, numbers, (failed & ~drops).long())
            unstored, cut = drops | failed, cut | (failed & ~ends)
            state.has_open_checks = True
        put(columns["index"], places, take(columns["index"], places).where(unstored, indices))
        put(state.ended, chosen, ends & ~drops)
        put(state.cut, chosen, cut)
        state.counts.index_add_(0, numbers, (~unstored).long())
        state.adds[slice(-1) if lanes is None else lanes] += kept
        state.may_be_cut = True
        if self._masses:
            self._masses.enter(places, masses, unstored)
            self._masses.evict(state.places(state.last_evicted()))

    def extend(self, steps: object, firsts: Array, lane: int) -> None:
        import torch

        settings, state, columns, rows = self.settings, self._lanes, self._columns, len(firsts)
        with self._memory.in_order():
            spans, (count, ended, cut) = self.spans(), self.lane(lane)
            leaves = conform_onto(settings.plan, steps, (rows,), [self._device] * len(self._fields))
            values, room = dict(zip(self._fields, leaves, strict=True)), settings.capacity_of(lane)
            if lane == settings.envs:
                state.make_room_to_extend(count + rows)
            state.adds[lane] += rows
            indices = self.array(settings.indices(lane, count + np.arange(-1, rows)))
            previous, places = state.places(indices).tensor_split([1])
            pairs = {
                c: (values[c], torch.cat([take(columns[n], previous), indexable(values[n])[:-1]]))
                for c, n in zip(settings.fields("obs"), settings.fields("next_obs"), strict=True)
            }
            ends = values["terminated"] | values["truncated"]
            breaks = to_host(columns.differ(pairs)) if pairs else np.zeros(rows, bool)
            breaks[1:] |= to_host(ends)[:-1]
            if count == spans[lane, 0] or ended or cut:
                breaks[0] = count > spans[lane, 0]
            start = -1 - int(take(columns["age"], previous))
            starts = np.maximum.accumulate(np.where(breaks | firsts, np.arange(rows), start))
            values |= {"age": self.array(np.arange(rows) - starts), "index": indices[1:]}
            columns.write(places[-room:], {name: each[-room:] for name, each in values.items()})
            state.ended[lane : lane + 1].copy_(ends[-1:])
            state.cut[lane].fill_(False)
            state.counts[lane].add_(rows)
            state.share_capacity()
            if self._masses:
                oldest = self.spans()[:, 0]
                gone = np.minimum(oldest, spans[:, 1]) - spans[:, 0]
                steps = np.arange(gone.sum()) + (spans[:, 0] + gone - gone.cumsum()).repeat(gone)
                evicted = settings.indices(np.arange(len(gone)).repeat(gone), steps)
                self._masses.evict(state.places(self.array(evicted)))
                is_gone = self.array(count + np.arange(rows)[-room:] < oldest[lane])
                self._masses.enter(places[-room:], None, is_gone)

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
        import torch

        if device_of(priorities) == "cpu":
            refuse_bad_priorities(to_host(priorities), alpha)
        if not math.prod(indices.shape):
            return
        assert self._masses
        with self._memory.in_order():
            indices = self._arrive(indices, "int64")
            priorities = self._arrive(priorities, "float32")
            stored = take(self._columns["index"], places := self._lanes.places(indices))
            faults = indices.new_empty((2, len(indices)), dtype=torch.bool)  # "index" and "mass"
            zero = self._memory.constant(np.zeros(1, np.int64))
            torch.ne(indices.clamp(zero, stored), indices, out=faults[0])
            torch.ne(_allowed(priorities, alpha), priorities, out=faults[1])
            self._memory.tally("index", failed := faults.any(1))
            is_skipped = (stored != indices).logical_or_(failed.any())
            self._masses.update(places, _masses(priorities, alpha, eps), is_skipped)
            self._memory.report()

    def extent(self, indices: Any, limit: int | None = None) -> tuple[Any, Any]:
        return self._draws.extent(indices, limit)

    def draw(self, size: int, fit: Fit) -> tuple[Any, Any]:
        return self._draws.draw(size, fit)

    def gather(self, column: str, indices: Any) -> Any:
        if self._placed[0] is not indices:
            self._placed = indices, self._lanes.places(indices)
        return self._take(column, self._placed[1], indices.shape)

    def read(self, plan: ReadPlan, indices: Any, weights: Any, shape: Shape) -> Batch:
        """Whole transitions take a third of the kernels of _steps/windows.py, for the same."""
        import torch

        if plan.length or "mask" in plan.parts:
            return super().read(plan, indices, weights, shape)
        powers, n_step, made = self.powers, self.n_step, {"index": indices, "weight": weights}
        if n_step == 1:
            firsts = lasts = self._lanes.places(indices)
            discounts = self.constant(np.array([self.gamma], np.float32))
        else:
            places, covered = self._draws.look_ahead(
                indices[:, None], self.constant(np.arange(n_step))
            )
            taken = covered.sum(1)
            firsts, lasts = places[:, 0], places.gather(1, taken[:, None] - 1)[:, 0]
            discounts = powers.take(taken).float()
            for column in self.settings.fields("reward"):
                rewards = self._take(column, places.flatten(), places.shape)
                each = (..., *[None] * (rewards.ndim - 2))
                kept = rewards.where(covered[each], self.constant(np.zeros(1, np.float32)))
                made[column] = (kept * powers[:-1][each]).sum(1).to(rewards.dtype)
        for column in self._fields.keys() - made.keys():
            places = lasts if part_of(column) in RETURN_PARTS else firsts
            made[column] = self._take(column, places, indices.shape)
        zero = self.constant(np.zeros(1, np.float32))
        made["discount"] = torch.where(made["terminated"], zero, discounts)
        specs = plan.specs(*shape).items()
        return plan.batch([hand_out(made[n].reshape(spec.shape), self.device) for n, spec in specs])

    def array(self, values: Array) -> Any:
        return self._memory.upload(values)

    def constant(self, values: Array) -> Any:
        return self._memory.constant(values)

    @property
    def powers(self) -> Any:
        return self.constant(super().powers.astype(self._wide))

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
        made_on, gathered = gpu.stream(), gpu.mark()

        def deliver() -> Batch:
            if gpu.stream() == made_on:
                return batch
            gpu.wait_for(gathered)  # and copied, as an allocator may know only the first stream
            own = batch._mapped(lambda _, leaf: leaf.clone())
            gpu.pace(0, batch)
            return own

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

    def paused(self) -> Any:
        return self._memory.in_order()

    def clear(self) -> None:
        with self._memory.in_order():
            self._lanes.clear()
            if self._masses:
                self._masses.clear()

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
            return float(self._masses.largest) if self._masses else 1.0

    @max_mass.setter
    def max_mass(self, mass: float) -> None:
        if self._masses:
            with self._memory.in_order():
                self._masses.largest.fill_(mass)

    def _take(self, column: str, places: Any, shape: Shape) -> Any:
        if column == "first":
            return (take(self._columns["age"], places) == 0).view(shape)
        field, masses = self.settings.columns[column], self._masses
        with watched(column, self._device):
            rows = take(
                masses.masses if masses and column == "mass" else self._columns[column], places
            )
        return rows.view(torch_dtype(field.dtype)).view((*shape, *field.shape))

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
        allowed = _allowed(priorities := self._arrive(priorities, "float32"), alpha)
        invalid = allowed != priorities
        return _masses(allowed, alpha, eps), (invalid if keep is None else invalid & keep).any()

    def _write_back(self, indices: Any, rows: dict[str, Any], mask: Any, failed: Any) -> None:
        """All rows that count, or none."""
        import torch

        state = self._lanes
        lanes, steps = self.settings.split(indices := self._arrive(indices, "int64"))
        counts = state.counts.index_select(0, lanes)
        is_unknown = (steps < 0) | (steps >= counts)
        unknown = (is_unknown if mask is None else is_unknown & mask).any()
        self._memory.tally("index", unknown)
        counted = (steps >= counts - state.live().index_select(0, lanes)) & ~unknown
        counted = counted if mask is None else counted & mask
        counted = counted if failed is None else counted & ~failed
        # Repeated places all get the last one's value, as a GPU writes them in any order.
        places = state.places(indices)
        writers = last_writers(places, counted, len(self._columns["age"]))
        for name, values in rows.items():
            column, is_set = self._columns[name], (writers >= 0)[(..., *[None] * (values.ndim - 1))]
            new = values.index_select(0, writers.clamp(min=0))
            put(column, places, torch.where(is_set, new, take(column, places)))


def _allowed(priorities: Any, alpha: float) -> Any:
    """Differs from each one that is negative, NaN, or too large for its mass to be a float32."""
    largest = float(np.finfo(np.float32).max)
    return priorities.clamp(0, largest if alpha <= 1 else (largest * _MARGIN) ** (1 / alpha))


def _masses(priorities: Any, alpha: float, eps: float) -> Any:
    masses = (priorities + eps) ** alpha
    return masses if min(eps, eps**alpha) > 2 * LEAST_MASS else masses.clamp_(min=LEAST_MASS)
