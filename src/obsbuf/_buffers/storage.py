"""Lays out and budgets the memory of a replay store. _core/store.h describes how it is used."""

import warnings
from collections.abc import Iterable

import numpy as np

from obsbuf._contract.plan import Plan
from obsbuf._contract.tree import Branch, Node, fields_of
from obsbuf._core import native
from obsbuf._memory.blocks import private_block
from obsbuf._memory.limits import available_cores, available_memory, require_memory, shortage
from obsbuf._memory.packing import Spec, round_up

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
_GRANT_BYTES = 1 << 22  # how much the overflow grows between looks at the memory left

_DERIVED = [np.dtype(name) for name in ("float32", "int64", "float32")]  # discount, index, weight


def _place(sizes: Iterable[int], start: int) -> tuple[list[int], int]:
    """Offsets for fields of `sizes`, and where the last one ends."""
    offsets = []
    for size in sizes:
        offsets.append(round_up(start, _CACHE_LINE if size >= _LARGE_FIELD else 1))
        start = offsets[-1] + size
    return offsets, start


class Storage:
    """`parts` are obs, next_obs, terminated, truncated and reward, in that order, then others."""

    def __init__(
        self,
        parts: dict[str, Node],
        *,
        lanes: int,
        capacity: int,
        drops_reset_rows: bool,
        gamma: float,
        seed: int,
    ) -> None:
        self.plan = Plan(Branch(parts, is_tuple=True))
        self._lanes = lanes
        self._unsaid = dict(_WARNINGS)

        sizes = [spec.nbytes for spec in self.plan.specs(())]
        obs_leaves = len(fields_of(parts["obs"]))
        frame_offsets, link_offset = _place(sizes[:obs_leaves], 0)
        other_offsets, end = _place(sizes[2 * obs_leaves :], link_offset + _LINK_BYTES)
        alignment = _CACHE_LINE if max(sizes) >= _LARGE_FIELD else 4
        self._entry_bytes = round_up(link_offset + _LINK_BYTES, alignment)
        record_bytes = round_up(end, alignment)

        slots = lanes * (capacity + 2)
        self._fixed_bytes = slots * record_bytes + lanes * _LANE_BYTES
        by_field = {
            path: slots * size
            for path, size in zip(self.plan.fields, sizes, strict=True)
            if not path.startswith("next_obs")
        }
        by_field["bookkeeping"] = self._fixed_bytes - sum(by_field.values())
        by_field["first observations"] = lanes * self._entry_bytes
        fix = "Lower the capacity, or declare smaller fields."
        require_memory(f"A buffer of {lanes * capacity:,} steps", by_field, fix)
        if capacity > _MAX_STEPS_PER_LANE:
            raise ValueError(f"capacity: expected at most {_MAX_STEPS_PER_LANE:,} for each env.")

        self.store = native.Store(
            plan=self.plan.native,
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
            drops_reset_rows=drops_reset_rows,
            threads=available_cores(),
            gamma=gamma,
            seed=seed,
        )
        self.store.granted = lanes

    @property
    def nbytes(self) -> int:
        return self._fixed_bytes + self.store.entries * self._entry_bytes

    def batch_specs(self, size: int) -> list[Spec]:
        """The targets of `store.sample`."""
        return [*self.plan.specs((size,)), *(Spec((size,), dtype) for dtype in _DERIVED)]

    def finish_add(self, step: object, result: int) -> None:
        """Deal with whatever `store.add` returned other than 0."""
        while result < 0:
            if result == _NEEDS_MEMORY:
                self._grow_overflow()
            else:  # this raises, or gives plain arrays, which the store always takes
                step = self.plan.nest(self.plan.conform(step, (self._lanes,)))
            result = self.store.add(step)
        for flag in [flag for flag in self._unsaid if result & flag]:
            warnings.warn(self._unsaid.pop(flag), stacklevel=3)

    def _grow_overflow(self) -> None:
        entries = max(self._lanes, _GRANT_BYTES // self._entry_bytes)
        # Leave the rest of the program some room: at the very limit, the system would kill it.
        needed = entries * self._entry_bytes + 16 * _GRANT_BYTES
        if needed > (available := available_memory()):
            fix = (
                "The step was not added. An obs that differs from the previous next_obs takes room "
                "of its own: lower the capacity, or pass the same values twice."
            )
            raise shortage("The buffer", {"unshared observations": needed}, available, fix)
        self.store.granted = self.store.entries + entries
