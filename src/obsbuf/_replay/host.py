"""Replay storage in host memory or in a file."""

import functools
import os
import warnings
import weakref
from typing import Any, NamedTuple

import numpy as np

from obsbuf._device.outgoing import allocator
from obsbuf._device.tensors import to_host
from obsbuf._device.transfer import Delivery
from obsbuf._memory.packing import Array
from obsbuf._memory.private import DROPPED, lose_when_dropped
from obsbuf._replay.advice import Adviser
from obsbuf._replay.records import Records
from obsbuf._replay.storage import Settings
from obsbuf._steps.declarations import random_state
from obsbuf._steps.errors import empty
from obsbuf._steps.priorities import bad_index, bad_priority
from obsbuf._threads import Background, Latch, fork_safe_lock

_NEEDS_MEMORY = -1  # from Store.add
_MASSES = -1.0  # as beta

_storages: weakref.WeakSet["HostStorage"] = weakref.WeakSet()


class _Reservation(NamedTuple):
    """Steps that are drawn but not yet gathered. An `add` that could evict one waits for it."""

    safe_adds: int
    done: Latch


class HostStorage:
    def __init__(self, settings: Settings, records: Records) -> None:
        self.settings, self._records, self._store = settings, records, records.store
        self._adviser = Adviser(settings)
        self._adding = fork_safe_lock()
        self._adds = self._forks = 0
        self._start()
        _storages.add(self)
        lose_when_dropped(self, records.mapping, "_store", "_records")

    def _start(self) -> None:
        """All that a forked child must not inherit."""
        self._reservations: list[_Reservation] = []
        self._outgoing = allocator(self.settings.sample_specs, self.settings.device)

    @property
    def nbytes(self) -> int:
        return self._records.nbytes

    def __len__(self) -> int:
        return len(self._store)

    def reword(self, unsaid: dict[int, str]) -> None:
        """For an owner whose users declare no fields. Each warning leaves `unsaid` when given."""
        self._adviser.reword(unsaid)

    def add(self, step: object, lanes: list[int] | None) -> None:
        with self._adding:
            if self._reservations:
                self._honour_reservations()
            self._adds += 1  # first, since counting one too many is harmless
            if (result := self._store.add(step, lanes)) or self._adds >= self._adviser.next_look:
                self._finish_add(step, lanes, result)

    def extend(self, steps: object, firsts: Array, lane: int) -> None:
        plan, done = self.settings.plan, 0
        with self._adding:
            for each in self._reservations:
                each.done.wait()
            if lane == self.settings.envs:
                self._records.make_room_to_extend(len(firsts))
            while (reached := self._store.extend(steps, firsts, lane, done)) < len(firsts):
                if reached < 0:
                    steps = plan.nest(plan.conform(steps, firsts.shape))
                else:
                    done = reached
                    self._records.grow_overflow(f"Only the first {done:,} rows were added.")

    def sample(self, size: int, length: int, beta: float) -> list[Any]:
        return self._outgoing(size, length).fetch(self.sample_into, length, beta)

    def sample_into(self, targets: list[Array], length: int = 0, beta: float = 0.0) -> None:
        """Into arrays of the sizes that `Settings.sample_specs` gives."""
        if not self._store.sample(length, beta, targets):
            raise empty(length)

    def sample_later(
        self, size: int, length: int, beta: float, background: Background, spare_a_core: bool
    ) -> Delivery:
        """Draw now and gather in the background, so that the batch does not depend on timing."""
        transfer = self._outgoing(size, length)
        with self._adding:
            if (drawn := self._store.draw(size * (length or 1), length)) is None:
                raise empty(length)
            picks, margin = drawn
            gather = functools.partial(self._gather, picks, length, beta, spare_a_core)
            gathering = background.submit(transfer.send, gather)
            self._reservations = [each for each in self._reservations if not each.done.is_open]
            self._reservations.append(_Reservation(self._adds + margin, gathering.done))
        return lambda: gathering.result()()

    def get(self, indices: Array) -> list[Any]:
        picks = self._store.find(indices, False)
        assert picks is not None
        fill = functools.partial(self._store.gather, picks, 0, 0.0, False, False)
        return self._outgoing(indices.size, 0, indices.shape).fetch(fill)

    def read(self, indices: Array, targets: list[Array]) -> None:
        picks = self._store.find(indices, True)
        assert picks is not None
        self._store.gather(picks, 1, _MASSES, False, False, targets)

    def prioritize(self, indices: Any, priorities: Any, alpha: float, eps: float) -> None:
        indices = np.ascontiguousarray(to_host(indices), np.int64)
        priorities = np.ascontiguousarray(to_host(priorities), np.float64)
        if (bad := self._store.prioritize(indices, priorities, alpha, eps)) >= 0:
            if self._store.find(index := indices.ravel()[bad : bad + 1], True) is None:
                raise bad_index(index[0])
            raise bad_priority(f"{priorities.flat[bad]} as item {bad}")

    def spans(self) -> Array:
        return np.frombuffer(self._store.spans(), np.int64).reshape(-1, 2)

    def lane(self, lane: int) -> tuple[int, bool, bool]:
        return self._store.lane(lane)[:3]

    def set_lane(self, lane: int, start: int, ended: bool, cut: bool) -> None:
        self._store.set_lane(lane, start, ended, cut)

    def change_returns(self, settings: Settings) -> None:
        with self._adding:
            for each in self._reservations:
                each.done.wait()
            self._store.set_returns(settings.reach, settings.gamma)
            self.settings = settings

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
    def top(self) -> float:
        return self._store.top

    @top.setter
    def top(self, mass: float) -> None:
        self._store.top = mass

    def _gather(
        self, picks: bytearray, length: int, beta: float, spare_a_core: bool, targets: list[Array]
    ) -> None:
        others_write = self._records.block is not None  # and know nothing of reservations
        if not self._store.gather(picks, length, beta, others_write, spare_a_core, targets):
            raise RuntimeError("A step was evicted or cleared between its draw and its gather.")

    def _honour_reservations(self) -> None:
        for each in self._reservations:
            if self._adds >= each.safe_adds:
                each.done.wait()
        self._reservations = [each for each in self._reservations if self._adds < each.safe_adds]

    def _finish_add(self, step: object, lanes: list[int] | None, result: int) -> None:
        plan, rows = self.settings.plan, self.settings.envs if lanes is None else len(lanes)
        while result < 0:
            if result == _NEEDS_MEMORY:
                self._records.grow_overflow("The step was not added.")
            else:  # this raises, or gives plain arrays, which the store always takes
                step = plan.nest(plan.conform(step, (rows,)))
            result = self._store.add(step, lanes)
        lane = None if not rows else lanes[0] if lanes else 0
        for message in self._adviser.advise(self, self._adds, result, lane):
            warnings.warn(message, stacklevel=4 if self._records.block is None else 5)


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
