"""Replay storage in host memory or in a file. The C core fuses each read into one call."""

import functools
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.plan import Plan
from obsbuf._core import native
from obsbuf._device.outgoing import allocator
from obsbuf._device.tensors import to_host
from obsbuf._errors import warn
from obsbuf._memory.packing import Array
from obsbuf._memory.private import DROPPED, lose_when_dropped
from obsbuf._replay.adding import download_with_marks, host_marks
from obsbuf._replay.advice import Adviser
from obsbuf._replay.pieces import Layout, Piece
from obsbuf._replay.records import Records
from obsbuf._replay.settings import Settings
from obsbuf._replay.storage import ColumnReader, LaneState, Storage
from obsbuf._steps.batch import Batch
from obsbuf._steps.declarations import random_state
from obsbuf._steps.errors import nothing_to_draw
from obsbuf._steps.indices import host_indices
from obsbuf._steps.plans import NOTES, Fit, Output, ReadPlan, as_array, is_return, plan_columns
from obsbuf._steps.priorities import bad_priority
from obsbuf._steps.reads import Read
from obsbuf._steps.source import LaterBatch
from obsbuf._threads import Background, Latch, fork_safe_lock

_NEEDS_MEMORY = -1  # from Store.add
_MOST_TRIES = 1000
_LARGEST_KEPT = 1 << 28  # a larger read of columns is one of the whole buffer, and is rare

_storages: weakref.WeakSet["HostStorage"] = weakref.WeakSet()


class _Reservation(NamedTuple):
    """Steps that are drawn but not yet gathered. An `add` that could evict one waits for it."""

    safe_adds: int
    done: Latch


class HostStorage(Storage):
    def __init__(self, settings: Settings, records: Records) -> None:
        super().__init__(settings)
        self._records, self._store = records, records.store
        self._readings = functools.lru_cache(64)(functools.partial(_compile, self._store, settings))
        self._adviser = Adviser(settings)
        self._adding = fork_safe_lock()
        self._adds = self._forks = 0
        self._start()
        _storages.add(self)
        lose_when_dropped(self, records.mapping, "_store", "_records")

    def _start(self) -> None:
        """All that a forked child must not inherit."""
        self._reservations: list[_Reservation] = []
        self._outgoing = allocator(ReadPlan.specs, self.device)

    @property
    def nbytes(self) -> int:
        return self._records.nbytes

    def __len__(self) -> int:
        return len(self._store)

    def reword(self, unsaid: dict[int, str]) -> None:
        """For an owner whose users declare no fields. Each warning leaves `unsaid` when given."""
        self._adviser.reword(unsaid)

    def add(
        self, step: object, lanes: list[int] | None, priority: Any = None, keep: Any = None
    ) -> None:
        marks = None
        if priority is not None or keep is not None:
            rows = self._rows(lanes)
            step, priority, keep = download_with_marks(self.settings, rows, step, priority, keep)
            marks = host_marks(self.settings, rows, priority, keep)
        with self._adding:
            if self._reservations:
                self._honour_reservations()
            self._adds += 1  # first, since counting one too many is harmless
            result = self._store.add(step, lanes, marks)
            if result or self._adds >= self._adviser.next_look:
                self._finish_add(step, lanes, marks, result)

    def extend(self, steps: object, firsts: Array, lane: int) -> None:
        plan, done = self.settings.plan, 0
        with self._adding:
            self._await_gathers()
            if lane == self.settings.envs:
                self._records.make_room_to_extend(len(firsts))
            while (reached := self._store.extend(steps, firsts, lane, done)) < len(firsts):
                if reached < 0:
                    steps = plan.nest(plan.conform(steps, firsts.shape))
                else:
                    done = reached
                    self._records.grow_overflow(f"Only the first {done:,} rows were added.")

    def export(
        self, runs: Array, rows: int, bases: dict[str, int], *, at_once: bool = False
    ) -> Iterator[Piece]:
        """As `Layout.export`."""
        return self.settings.layout.export(self._store, runs, rows, bases, at_once)

    def import_(self, layout: Layout, piece: Piece, runs: Array) -> None:
        if layout.encoded.keys() != self.settings.layout.encoded.keys():
            return super().import_(layout, piece, runs)
        tables = tuple(piece[name] for name in layout.tables)
        with self._adding:
            self._await_gathers()
            if extended := (runs["stop"] - runs["row"])[runs["lane"] == self.settings.envs].sum():
                self._records.make_room_to_extend(int(extended))
            while result := self._store.import_(layout.places, tables, runs):
                if result != _NEEDS_MEMORY:
                    raise ValueError("a step lacks its frames, or its priority")
                self._records.grow_overflow("Only some of the steps were added.")

    def update(self, indices: Any, plan: Plan, values: object) -> None:
        indices, leaves = host_indices(indices), _leaves(self.settings)
        columns = dict(zip(plan.fields, plan.conform(values, indices.shape), strict=True))
        mask = columns.pop("mask") if "mask" in columns else np.ones(indices.shape, bool)
        with self._adding:
            self._await_gathers()
            pairs = tuple((leaves[column], array) for column, array in columns.items())
            while not self._store.update(indices, mask, pairs):
                self.require_stored(indices[mask], or_evicted=True)

    def prioritize(self, indices: Any, priorities: Any, alpha: float, eps: float) -> None:
        indices = np.ascontiguousarray(to_host(indices), np.int64)
        priorities = np.ascontiguousarray(to_host(priorities), np.float64)
        if (bad := self._store.prioritize(indices, priorities, alpha, eps)) >= 0:
            self.require_stored(indices.ravel()[bad : bad + 1], or_evicted=True)
            raise bad_priority(f"{priorities.flat[bad]} as item {bad}")

    def extent(self, indices: Array, limit: int | None = None) -> tuple[Array, Array]:
        before, after = np.empty(indices.shape, np.int64), np.empty(indices.shape, np.int64)
        while not self._store.extent(indices, before, after):
            self.require_stored(indices)
        return before, after

    measure = extent

    def draw(self, size: int, fit: Fit) -> tuple[Array, Array]:
        plan = _plan_to_draw(fit)
        self.sample_into(targets := [np.empty(*s) for s in plan.specs(size).values()], plan, size)
        return targets[0], targets[1]

    def gather(self, column: str, indices: Array) -> Array:
        return self.reader({column: self.settings.columns[column]})(indices)[column]

    def reader(self, columns: Mapping[str, Field], *, is_batch: bool = False) -> ColumnReader:
        plan = plan_columns(columns)
        reading = _compile(self._records.store, self.settings, plan)
        outgoing = allocator(plan.specs, None, largest_kept=_LARGEST_KEPT, checks_memory=is_batch)

        def read(indices: Array) -> dict[str, Array]:
            picks = self._store.find(reading, np.asarray(indices, np.int64, order="C"), True)
            arrays = outgoing(*indices.shape).fetch(self._store.gather, reading, picks, 1, 1.0)
            return dict(zip(columns, arrays, strict=True))

        return read

    def mass(self, plan: ReadPlan) -> float:
        """That of all the steps that fit. Without priorities, each has 1."""
        return self._store.mass(self._readings(plan))

    def sample(self, size: int, read: Read, beta: float) -> Batch:
        plan = self.plan(read)
        arrays = self._outgoing(plan, size).fetch(self.sample_into, plan, size, beta)
        return Batch(*plan.build(arrays))

    def sample_into(
        self, targets: list[Array], plan: ReadPlan, size: int, beta: float = 0.0
    ) -> None:
        """Into an array for each of the plan's outputs."""
        reading = self._readings(plan)
        if not self._store.sample(targets, reading, size, self.n_step, self.gamma, beta):
            raise nothing_to_draw(plan.fit)

    def sample_later(
        self, size: int, read: Read, beta: float, background: Background, spare_a_core: bool
    ) -> LaterBatch:
        plan = self.plan(read)
        send, reading = self._outgoing(plan, size).reserve(), self._readings(plan)
        others_write = self._records.block is not None  # and know nothing of reservations
        with self._adding:
            if (drawn := self._store.draw(reading, size)) is None:
                raise nothing_to_draw(plan.fit)
            picks, margin = drawn
            how = reading, picks, self.n_step, self.gamma, beta, others_write, spare_a_core
            gathering = background.submit(send, functools.partial(self._gather, how))
            self._reservations = [each for each in self._reservations if not each.done.is_open]
            self._reservations.append(_Reservation(self._adds + margin, gathering.done))
        return lambda: plan.batch(gathering.result()())

    def get(self, indices: Array, read: Read) -> Batch:
        plan = self.plan(read)
        return plan.batch(self._outgoing(plan, *indices.shape).fetch(self.get_into, plan, indices))

    def spans(self) -> Array:
        return np.frombuffer(self._store.spans(), np.int64).reshape(-1, 2)

    def lane(self, lane: int) -> LaneState:
        return LaneState(*self._store.lane(lane))

    def set_lane(self, lane: int, start: int, ended: bool, cut: bool) -> None:
        self._store.set_lane(lane, start, ended, cut)

    def paused(self) -> Any:
        return self._adding

    def clear(self) -> None:
        with self._adding:
            self._store.clear()

    def close(self) -> None:
        """The memory goes with the last reference, which a gather in progress may hold."""

    @property
    def random(self) -> int:
        return self._store.random

    @random.setter
    def random(self, state: int) -> None:
        self._store.random = state

    @property
    def max_mass(self) -> float:
        return self._store.max_mass

    @max_mass.setter
    def max_mass(self, mass: float) -> None:
        self._store.max_mass = mass

    def _gather(self, how: tuple[Any, ...], targets: list[Array]) -> None:
        if not self._store.gather(targets, *how):
            raise RuntimeError("A step was evicted or cleared between its draw and its gather.")

    def get_into(self, targets: list[Array], plan: ReadPlan, indices: Array) -> None:
        """A writer may evict an earlier step of a window meanwhile, which shortens its episode."""
        reading = self._readings(plan)
        for _ in range(_MOST_TRIES):
            if (picks := self._store.find(reading, indices, False)) is None:
                self.require_stored(indices)
            elif self._store.gather(targets, reading, picks, self.n_step, self.gamma):
                return
        raise RuntimeError("Steps are overwritten faster than they can be read.")

    def _await_gathers(self) -> None:
        for each in self._reservations:
            each.done.wait()

    def _honour_reservations(self) -> None:
        for each in self._reservations:
            if self._adds >= each.safe_adds:
                each.done.wait()
        self._reservations = [each for each in self._reservations if self._adds < each.safe_adds]

    def _rows(self, lanes: list[int] | None) -> int:
        return self.settings.envs if lanes is None else len(lanes)

    def _finish_add(self, step: object, lanes: list[int] | None, marks: Any, result: int) -> None:
        plan, rows = self.settings.plan, self._rows(lanes)
        while result < 0:
            if result == _NEEDS_MEMORY:
                self._records.grow_overflow("The step was not added.")
            else:  # this raises, or gives plain arrays, which the store always takes
                step = plan.nest(plan.conform(step, (rows,)))
            result = self._store.add(step, lanes, marks)
        lane = None if not rows else lanes[0] if lanes else 0
        for message in self._adviser.advise(self, self._adds, result, lane):
            warn(message)


def _leaves(settings: Settings) -> dict[str, int]:
    return {column: leaf for leaf, column in enumerate(settings.plan.fields)}


def _compile(store: native.Store, settings: Settings, plan: ReadPlan) -> native.Reading:
    leaves, outputs = _leaves(settings), list(plan.outputs.values())

    def described(number: int) -> tuple[str, int, int]:
        if (column := outputs[number].column) in leaves:
            return "field", leaves[column], number
        return column, 0, number

    windows = tuple(
        (
            as_array(offsets).tobytes(),
            any(is_return(outputs[number]) for number in numbers),
            tuple(map(described, numbers)),
        )
        for offsets, numbers in plan.windows.items()
    )
    fit = plan.fit
    return native.Reading(
        store,
        windows,
        in_episode=any(plan.reach) and not plan.length,
        before=fit.before,
        after=fit.after,
        length=fit.length,
        from_start=fit.from_start,
    )


@functools.lru_cache(16)
def _plan_to_draw(fit: Fit) -> ReadPlan:
    return ReadPlan({name: Output(name, NOTES[name]) for name in ("index", "mass")}, fit)


def _count_fork() -> None:
    for storage in list(_storages):
        storage._forks += 1


def _start_in_child() -> None:
    for storage in _storages:
        storage._start()
        if storage._store is DROPPED:
            continue
        if storage._records.block is None:
            storage._adviser.note_fork(storage._adds)
        storage.random = random_state(storage.random, 0, storage._forks)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_start_in_child)
