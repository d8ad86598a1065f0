"""Replay storage in host memory."""

import functools
import os
import threading
import warnings
from concurrent.futures import Executor
from typing import Any, NamedTuple

from obsbuf._buffers.records import Records
from obsbuf._buffers.storage import Settings, empty
from obsbuf._device.transfer import Courier, Delivery, Staging, staging_for
from obsbuf._memory.limits import require_memory
from obsbuf._memory.packing import Array

# The results of Store.add.
_NEEDS_MEMORY = -1
_WARNINGS = {
    1: "obsbuf: obs keeps differing from the previous next_obs although no episode ended, so each "
    "step starts a new episode and both observations are stored. Pass the same values twice, and "
    "normalize after sampling.",
    2: "obsbuf: the row after an episode's end keeps starting from its last observation, with no "
    'reward. If the env resets on the next step, pass autoreset_mode="NextStep" to drop such rows; '
    "if it resets on the same step, pass with_final_obs(obs, info) as next_obs.",
}


class _Reservation(NamedTuple):
    """Steps that are drawn but not yet gathered. An `add` that could evict one waits for it."""

    safe_adds: int
    done: threading.Event
    pid: int  # a forked child has no thread to wait for


class HostStorage:
    def __init__(self, settings: Settings) -> None:
        self._plan, self._lanes = settings.plan, settings.lanes
        self._unsaid = dict(_WARNINGS)
        self._adding = threading.Lock()
        self._adds = 0
        self._reservations: list[_Reservation] = []
        make_courier = functools.partial(_courier, settings, staging_for(settings.device))
        self._courier = functools.lru_cache(4)(make_courier)
        self._records = Records(settings)
        self._store = self._records.store

    @property
    def nbytes(self) -> int:
        return self._records.nbytes

    def __len__(self) -> int:
        return len(self._store)

    def add(self, step: object, lanes: list[int] | None) -> None:
        with self._adding:
            if self._reservations:
                self._honour_reservations()
            self._adds += 1  # first, since counting one too many is harmless
            if result := self._store.add(step, lanes):
                self._finish_add(step, lanes, result)

    def sample(self, size: int) -> list[Any]:
        return self._courier(size).ship(self._fill)()

    def sample_later(self, size: int, executor: Executor, spare_a_core: bool) -> Delivery:
        """Draw now and gather in `executor`, so that the batch does not depend on timing."""
        courier = self._courier(size)
        with self._adding:
            if (drawn := self._store.draw(size)) is None:
                raise empty()
            indices, margin = drawn
            gather = functools.partial(self._gather, indices, spare_a_core)
            gathering = executor.submit(courier.ship, gather)
            # An event, as the future would keep its batch alive for as long as it was listed.
            done = threading.Event()
            gathering.add_done_callback(lambda _: done.set())
            self._reservations = [each for each in self._reservations if not each.done.is_set()]
            self._reservations.append(_Reservation(self._adds + margin, done, os.getpid()))
        return lambda: gathering.result()()

    def close(self) -> None:
        """The memory goes with the last reference, which a gather in progress may hold."""

    def _fill(self, targets: list[Array]) -> None:
        if not self._store.sample(targets):
            raise empty()

    def _gather(self, indices: bytes, spare_a_core: bool, targets: list[Array]) -> None:
        if not self._store.gather(targets, indices, spare_a_core):
            raise RuntimeError("A step was evicted between its draw and its gather.")

    def _honour_reservations(self) -> None:
        for each in self._reservations:
            if self._adds >= each.safe_adds and each.pid == os.getpid():
                each.done.wait()
        self._reservations = [each for each in self._reservations if self._adds < each.safe_adds]

    def _finish_add(self, step: object, lanes: list[int] | None, result: int) -> None:
        rows = self._lanes if lanes is None else len(lanes)
        while result < 0:
            if result == _NEEDS_MEMORY:
                self._records.grow_overflow()
            else:  # this raises, or gives plain arrays, which the store always takes
                step = self._plan.nest(self._plan.conform(step, (rows,)))
            result = self._store.add(step, lanes)
        for flag in [flag for flag in self._unsaid if result & flag]:
            warnings.warn(self._unsaid.pop(flag), stacklevel=4)


def _courier(settings: Settings, staging: Staging | None, size: int) -> Courier:
    specs = settings.batch_specs(size)
    sizes = {"all fields": sum(spec.nbytes for spec in specs)}
    require_memory(f"A batch of {size:,}", sizes, "Lower the batch size.")
    return Courier(settings.batch_paths, specs, settings.device, staging)
