"""Replay storage in host memory or in a file."""

import functools
import os
import threading
import warnings
import weakref
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from obsbuf._buffers.declarations import random_state
from obsbuf._buffers.records import Records
from obsbuf._buffers.sampler import bad_index, bad_priority
from obsbuf._buffers.stack_finder import RECENT_STEPS, stack_warning
from obsbuf._buffers.storage import Settings, empty
from obsbuf._device.tensors import to_host
from obsbuf._device.transfer import Courier, Delivery, Staging, staging_for
from obsbuf._memory.limits import require_memory
from obsbuf._memory.packing import Array, Shape

# The results of Store.add.
_NEEDS_MEMORY = -1
KEEPS_BREAKING, KEEPS_JUMPING, LOOKS_NEXT_STEP, _LOOKS_SAME_STEP = 1, 2, 4, 8
_WARNINGS = {
    KEEPS_BREAKING: (
        "obsbuf: obs keeps differing from the previous next_obs although no episode ended, so "
        "each step starts a new episode and both observations are stored. Pass the same values "
        "twice, and normalize after sampling."
    ),
    KEEPS_JUMPING: (
        "obsbuf: next_obs keeps not being obs moved on by one frame, so its frames are stored "
        "again. Check history=: the newest frame goes last."
    ),
    LOOKS_NEXT_STEP: (
        "obsbuf: the row after an episode's end keeps starting from its last observation, with no "
        'reward. If the env resets on the next step, pass autoreset_mode="NextStep" to drop such '
        "rows; if it resets on the same step, pass with_final_obs(obs, info) as next_obs."
    ),
    _LOOKS_SAME_STEP: (
        'obsbuf: the rows that autoreset_mode="NextStep" drops keep looking like real steps. If '
        "the env resets on the same step, as obsbuf's VectorEnv does by default, remove it."
    ),
}
_FORKED = (
    "obsbuf: this process adds to its own copy of a buffer that it inherited in a fork, and the "
    "parent will not see the steps. Pass shared=True to the buffer."
)
_FIRST_LOOK, _LAST_LOOK = 16, 4096  # adds, after which to look for an undeclared stack
_MASSES = -1.0  # as beta

_storages: weakref.WeakSet["HostStorage"] = weakref.WeakSet()


class _Reservation(NamedTuple):
    """Steps that are drawn but not yet gathered. An `add` that could evict one waits for it."""

    safe_adds: int
    done: threading.Event


class HostStorage:
    def __init__(self, settings: Settings, records: Records) -> None:
        self.settings, self._records, self._store = settings, records, records.store
        self._unsaid = dict(_WARNINGS)
        self._adds = self._forks = 0
        self._next_look, self._is_inherited = _FIRST_LOOK, False
        self._start()
        _storages.add(self)

    def _start(self) -> None:
        """All that a forked child must not inherit."""
        self._adding = threading.RLock()
        self._reservations: list[_Reservation] = []
        # Made for the first batch, so that a process which only adds starts no CUDA context.
        staging = functools.cache(functools.partial(staging_for, self.settings.device))
        settings = self.settings
        self._courier = functools.lru_cache(4)(lambda *key: _courier(settings, staging(), *key))

    @property
    def nbytes(self) -> int:
        return self._records.nbytes

    def __len__(self) -> int:
        return len(self._store)

    def reword(self, unsaid: dict[int, str]) -> None:
        """For an owner whose users declare no fields. Each warning leaves `unsaid` when given."""
        self._unsaid, self._next_look = unsaid, 0

    def add(self, step: object, lanes: list[int] | None) -> None:
        with self._adding:
            if self._reservations:
                self._honour_reservations()
            self._adds += 1  # first, since counting one too many is harmless
            if (result := self._store.add(step, lanes)) or self._adds == self._next_look:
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
        def fill(targets: list[Array]) -> None:
            if not self._store.sample(length, beta, targets):
                raise empty(length)

        courier = self._courier((size, length) if length else (size,), length > 0)
        return courier.ship(fill)()

    def sample_into(self, targets: list[Array]) -> None:
        """Uniform transitions, into arrays of the sizes that `Settings.batch_specs` gives."""
        if not self._store.sample(0, 0.0, targets):
            raise empty(0)

    def sample_later(
        self, size: int, length: int, beta: float, executor: Executor, spare_a_core: bool
    ) -> Delivery:
        """Draw now and gather in `executor`, so that the batch does not depend on timing."""
        courier = self._courier((size, length) if length else (size,), length > 0)
        with self._adding:
            if (drawn := self._store.draw(size * (length or 1), length)) is None:
                raise empty(length)
            picks, margin = drawn
            gather = functools.partial(self._gather, picks, length, beta, spare_a_core)
            gathering = executor.submit(courier.ship, gather)
            # An event, as the future would keep its batch alive for as long as it was listed.
            done = threading.Event()
            gathering.add_done_callback(lambda _: done.set())
            self._reservations = [each for each in self._reservations if not each.done.is_set()]
            self._reservations.append(_Reservation(self._adds + margin, done))
        return lambda: gathering.result()()

    def get(self, indices: Array) -> list[Any]:
        picks = self._store.find(indices, False)
        assert picks is not None
        fill = functools.partial(self._store.gather, picks, 0, 0.0, False, False)
        return self._courier(indices.shape, False).ship(fill)()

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
        looks = self._adds == self._next_look
        if looks and self._adds < _LAST_LOOK:
            self._next_look = max(_FIRST_LOOK, 4 * self._adds)
        while result < 0:
            if result == _NEEDS_MEMORY:
                self._records.grow_overflow("The step was not added.")
            else:  # this raises, or gives plain arrays, which the store always takes
                step = plan.nest(plan.conform(step, (rows,)))
            result = self._store.add(step, lanes)
        messages = [self._unsaid.pop(flag) for flag in list(self._unsaid) if result & flag]
        messages += [_FORKED] * self._is_inherited
        self._is_inherited = False
        if looks and rows:
            messages += self._undeclared_stacks(lanes[0] if lanes else 0)
        for message in messages:
            warnings.warn(message, stacklevel=4 if self._records.block is None else 5)

    def _undeclared_stacks(self, lane: int) -> list[str]:
        settings, (oldest, count) = self.settings, self.spans()[lane]
        steps = np.arange(max(oldest, count - RECENT_STEPS), count)
        leaves = [
            np.empty(*spec) for spec in settings.batch_specs(steps.shape, first=True).values()
        ]
        self.read(settings.indices(lane, steps), leaves)
        n = len(settings.obs_fields)
        running = ~(leaves[2 * n] | leaves[2 * n + 1])  # a last next_obs may be the reset's
        found = [
            stack_warning(path, field, leaves[i][running], leaves[n + i][running])
            for i, (path, field) in zip(range(n), settings.plan.fields.items(), strict=False)
        ]
        self._next_look *= not any(found)
        return list(filter(None, found))


def _courier(settings: Settings, staging: Staging | None, shape: Shape, first: bool) -> Courier:
    specs = settings.batch_specs(shape, first=first)
    sizes = {"all fields": sum(spec.nbytes for spec in specs.values())}
    require_memory(f"A batch of {' × '.join(f'{n:,}' for n in shape)}", sizes, "Lower its size.")
    return Courier(list(specs), list(specs.values()), settings.device, staging)


def _count_fork() -> None:
    for storage in list(_storages):
        storage._forks += 1


def _start_in_child() -> None:
    for storage in _storages:
        storage._start()
        if storage._records.block is None:
            storage._next_look, storage._is_inherited = storage._adds + 1, True
        storage.random = random_state(storage.random, 0, storage._forks)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_start_in_child)
