"""Replay storage in host memory: its layout and budget. _core/store.h describes how it is used."""

import functools
import os
import threading
import warnings
from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Any, NamedTuple

from obsbuf._buffers.storage import Settings, empty
from obsbuf._core import native
from obsbuf._device.transfer import Courier, Delivery, Staging, staging_for
from obsbuf._memory.blocks import private_block
from obsbuf._memory.limits import available_cores, available_memory, require_memory, shortage
from obsbuf._memory.packing import Array, round_up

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

_LANE_BYTES = _CACHE_LINE = 64
_LINK_BYTES = 4
_LARGE_FIELD = 4096  # worth aligning to a cache line
_MAX_STEPS_PER_LANE = 2**31 - 2
_USUAL_EPISODE = 100  # steps; shorter episodes take memory that construction has not checked
_HEADROOM = 1 << 26  # left to the rest of the program: at the very limit, the system would kill it
_GRANT_BYTES = 1 << 22  # how much the overflow grows between looks at the memory left


class _Reservation(NamedTuple):
    """Steps that are drawn but not yet gathered. An `add` that could evict one waits for it."""

    safe_adds: int
    done: threading.Event
    pid: int  # a forked child has no thread to wait for


def _place(sizes: Iterable[int], start: int) -> tuple[list[int], int]:
    """Offsets for fields of `sizes`, and where the last one ends."""
    offsets = []
    for size in sizes:
        offsets.append(round_up(start, _CACHE_LINE if size >= _LARGE_FIELD else 1))
        start = offsets[-1] + size
    return offsets, start


class HostStorage:
    def __init__(self, settings: Settings) -> None:
        self._plan, self._lanes = plan, lanes = settings.plan, settings.lanes
        capacity = settings.capacity
        self._unsaid = dict(_WARNINGS)
        self._adding = threading.Lock()
        self._adds = 0
        self._reservations: list[_Reservation] = []
        make_courier = functools.partial(_courier, settings, staging_for(settings.device))
        self._courier = functools.lru_cache(4)(make_courier)

        sizes = [spec.nbytes for spec in plan.specs(())]
        obs_leaves = settings.obs_leaves
        frame_offsets, link_offset = _place(sizes[:obs_leaves], 0)
        other_offsets, end = _place(sizes[2 * obs_leaves :], link_offset + _LINK_BYTES)
        alignment = _CACHE_LINE if max(sizes) >= _LARGE_FIELD else 4
        self._entry_bytes = round_up(link_offset + _LINK_BYTES, alignment)
        record_bytes = round_up(end, alignment)

        slots = lanes * (capacity + 2)
        self._fixed_bytes = slots * record_bytes + lanes * _LANE_BYTES
        by_field = {
            path: slots * size
            for path, size in zip(plan.fields, sizes, strict=True)
            if not path.startswith("next_obs")
        }
        by_field["bookkeeping"] = self._fixed_bytes - sum(by_field.values())
        starts = lanes + lanes * capacity // _USUAL_EPISODE
        by_field["first observations of episodes"] = starts * self._entry_bytes
        fix = "Lower the capacity, or declare smaller fields."
        require_memory(f"A buffer of {lanes * capacity:,} steps", by_field, fix)
        if capacity > _MAX_STEPS_PER_LANE:
            raise ValueError(f"capacity: expected at most {_MAX_STEPS_PER_LANE:,} for each env.")

        self._store = native.Store(
            plan=plan.native,
            obs_leaves=obs_leaves,
            offsets=(*frame_offsets, *frame_offsets, *other_offsets),
            link_offset=link_offset,
            entry_bytes=self._entry_bytes,
            record_bytes=record_bytes,
            lanes=lanes,
            capacity=capacity,
            heads=private_block(lanes * _LANE_BYTES),
            ring=private_block(slots * record_bytes),
            overflow=private_block(lanes * (capacity + 1) * self._entry_bytes, sparse=True),
            drops_reset_rows=settings.drops_reset_rows,
            threads=available_cores(),
            gamma=settings.gamma,
            seed=settings.seed,
        )
        self._store.granted = starts

    @property
    def nbytes(self) -> int:
        return self._fixed_bytes + self._store.entries * self._entry_bytes

    def __len__(self) -> int:
        return len(self._store)

    def add(self, step: object, lanes: list[int] | None) -> None:
        with self._adding:
            if self._reservations:
                self._honour_reservations()
            if result := self._store.add(step, lanes):
                self._finish_add(step, lanes, result)
            self._adds += 1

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
                self._grow_overflow()
            else:  # this raises, or gives plain arrays, which the store always takes
                step = self._plan.nest(self._plan.conform(step, (rows,)))
            result = self._store.add(step, lanes)
        for flag in [flag for flag in self._unsaid if result & flag]:
            self._adds += 1  # in case the warning is raised as an error
            warnings.warn(self._unsaid.pop(flag), stacklevel=4)

    def _grow_overflow(self) -> None:
        entries = max(self._lanes, _GRANT_BYTES // self._entry_bytes)
        needed = entries * self._entry_bytes + _HEADROOM
        if needed > (available := available_memory()):
            fix = (
                "The step was not added. Each episode's first obs takes room of its own, as does "
                "any obs that differs from the previous next_obs: lower the capacity."
            )
            raise shortage("The buffer", {"unshared observations": needed}, available, fix)
        self._store.granted = self._store.entries + entries


def _courier(settings: Settings, staging: Staging | None, size: int) -> Courier:
    specs = settings.batch_specs(size)
    sizes = {"all fields": sum(spec.nbytes for spec in specs)}
    require_memory(f"A batch of {size:,}", sizes, "Lower the batch size.")
    return Courier(settings.batch_paths, specs, settings.device, staging)
