"""Lays out and budgets the memory of a native store. _core/store.h describes how it is used."""

from collections.abc import Iterable

from obsbuf._buffers.storage import Settings
from obsbuf._core import native
from obsbuf._memory.blocks import private_block
from obsbuf._memory.limits import available_cores, available_memory, require_memory, shortage
from obsbuf._memory.packing import round_up

_LANE_BYTES = _CACHE_LINE = 64
_LINK_BYTES = 4
_LARGE_FIELD = 4096  # worth aligning to a cache line
_MAX_STEPS_PER_LANE = 2**31 - 2
_USUAL_EPISODE = 100  # steps; shorter episodes take memory that construction has not checked
_HEADROOM = 1 << 26  # left to the rest of the program: at the very limit, the system would kill it
_GRANT_BYTES = 1 << 22  # how much the overflow grows between looks at the memory left


def _place(sizes: Iterable[int], start: int) -> tuple[list[int], int]:
    """Offsets for fields of `sizes`, and where the last one ends."""
    offsets = []
    for size in sizes:
        offsets.append(round_up(start, _CACHE_LINE if size >= _LARGE_FIELD else 1))
        start = offsets[-1] + size
    return offsets, start


class Records:
    def __init__(self, settings: Settings) -> None:
        plan, lanes, capacity = settings.plan, settings.lanes, settings.capacity
        self._lanes = lanes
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

        self.store = native.Store(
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
        self.store.granted = starts

    @property
    def nbytes(self) -> int:
        return self._fixed_bytes + self.store.entries * self._entry_bytes

    def grow_overflow(self) -> None:
        entries = max(self._lanes, _GRANT_BYTES // self._entry_bytes)
        needed = entries * self._entry_bytes + _HEADROOM
        if needed > (available := available_memory()):
            fix = (
                "The step was not added. Each episode's first obs takes room of its own, as does "
                "any obs that differs from the previous next_obs: lower the capacity."
            )
            raise shortage("The buffer", {"unshared observations": needed}, available, fix)
        self.store.granted = self.store.entries + entries
