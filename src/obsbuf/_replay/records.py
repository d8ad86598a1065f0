"""Finds and budgets the memory of a native store. _core/store.h describes how it is used."""

import errno
import mmap
import os
import shutil
import sys
from pathlib import Path
from typing import cast

import numpy as np

from obsbuf._core import native
from obsbuf._memory.blocks import FileBlock, UnsizedBlock
from obsbuf._memory.limits import (
    available_cores,
    available_memory,
    count_as_used,
    in_units,
    require_memory,
    shortage,
)
from obsbuf._memory.packing import Spec
from obsbuf._memory.private import private_block
from obsbuf._replay.image_advice import image_advice
from obsbuf._replay.settings import Settings
from obsbuf._steps.declarations import adapter_capacity
from obsbuf._steps.frames import frame_spec, pixel_bytes, stack_of

_USUAL_EPISODE = 100  # steps; shorter episodes take memory that construction has not checked
_HEADROOM = 1 << 26  # left to the rest of the program: at the very limit, the system would kill it
_GRANT_BYTES = 1 << 22  # the least that the overflow grows between looks at the memory left
_UNSHARED = (
    "Each episode's first obs takes room of its own, as do frames that match no earlier ones: "
    "lower the capacity."
)
_INCOMPRESSIBLE = "Frames take more room the more they change. Lower the capacity."
_LENT = "The steps from `extend` took the memory that was set aside for the envs."


class Records:
    """`block` opens the memory of another process's store. `path` puts a new one on disk."""

    def __init__(
        self, settings: Settings, shared: bool, path: Path | None, block: FileBlock | None
    ) -> None:
        if (shared or path) and sys.platform != "linux":
            raise NotImplementedError("Shared and file-backed buffers need Linux.")
        if settings.envs * settings.capacity >= 1 << 56:
            raise MemoryError("No machine holds this buffer: lower the capacity.")
        self._settings, self._shared, self.path, self.block = settings, shared, path, block
        self._stacks = tuple(
            (*stack_of(field), pixel_bytes(field) if settings.compresses(field) else 0)
            for field in settings.fields("obs").values()
        )
        self._spare_slots = settings.spare_slots
        self._first_allowance = self._granted = 0
        self.store = native.Store(
            plan=settings.plan.native,
            stacks=self._stacks,
            reward_leaves=len(settings.fields("reward")),
            envs=settings.envs,
            capacity=settings.capacity,
            spare_slots=settings.spare_slots,
            drops_reset_rows=settings.drops_reset_rows,
            prioritized=settings.prioritized,
            threads=available_cores(),
            allocate=self._allocate,
        )
        self.store.allowance = self._first_allowance
        self._extendable = self._last_ring_bytes(0)  # how much of the last ring has been checked

    def _allocate(
        self, record: int, last_ring: int, sparse: int, size: int
    ) -> tuple[mmap.mmap, int]:
        self._record_bytes, self._last_ring = record, last_ring
        if self.block is None:
            self._require_room()
            if self.path:
                self.block = _sparse_file(self.path, size, last_ring)
            elif self._shared:
                self.block = cast(FileBlock, UnsizedBlock().create(size))
        self.mapping = self.block.mapping if self.block else private_block(size, sparse)
        if self.path and self.block:
            return self.mapping, self.block.fd
        count_as_used(self.mapping, last_ring)
        return self.mapping, -1

    def _require_room(self) -> None:
        settings, plan = self._settings, self._settings.plan
        slots = settings.envs * (settings.capacity + self._spare_slots)
        sizes = stored_bytes(settings)
        by_field = {path: slots * size for path, size in sizes.items() if size}
        by_field["bookkeeping"] = self._last_ring - sum(by_field.values())
        frames = sum(sizes[column] for column in settings.fields("obs"))
        starts = settings.envs + settings.envs * settings.capacity // _USUAL_EPISODE
        self._first_allowance = by_field["first observations of episodes"] = starts * frames
        if newest := [f for f in settings.fields("obs").values() if settings.compresses(f)]:
            each = sum(frame_spec(field).nbytes * (stack_of(field)[1] + 1) for field in newest)
            by_field["each env's newest frames"] = settings.envs * each
        what = f"A buffer of {settings.envs * settings.capacity:,} steps"
        fix = "Lower the capacity, declare smaller fields, or use a disk with storage=Path(...)."
        fix = f"Lower {name}." if (name := adapter_capacity(plan.fields.values())) else fix
        if self.path is None:
            require_memory(what, by_field, fix + image_advice(settings))
        elif sum(by_field.values()) > (free := shutil.disk_usage(_folder(self.path)).free):
            fix = "Lower the capacity, or choose another disk." + image_advice(settings)
            raise OSError(errno.ENOSPC, str(shortage(what, by_field, free, fix)))

    @property
    def nbytes(self) -> int:
        """Extended steps count against the envs' slots for as long as those are empty."""
        counts = np.frombuffer(self.store.spans(), np.int64)[1:-2:2]
        slots = self._settings.capacity + self._spare_slots
        empty = int((slots - counts).clip(0).sum()) * self._record_bytes
        extended = max(0, self._last_ring_bytes(0) - (0 if self.path else empty))
        return self._last_ring + extended + self.store.grown_bytes()

    def _last_ring_bytes(self, further_steps: int) -> int:
        settings = self._settings
        steps = self.store.lane(settings.envs)[0] + further_steps
        most = settings.envs * settings.capacity + self._spare_slots
        return min(steps and steps + 2, most) * self._record_bytes

    def make_room_to_extend(self, steps: int) -> None:
        """The last ring gets its memory only when it is used; if need be, that of the others."""
        if (needed := (size := self._last_ring_bytes(steps)) - self._extendable) <= 0:
            return
        if self.path and self.block:
            os.posix_fallocate(self.block.fd, self._last_ring + self._extendable, needed)
            self._extendable = size
            return
        if size > _GRANT_BYTES and (needed := needed + _HEADROOM) > (room := self._available()):
            room += native.untouched_bytes(memoryview(self.mapping)[: self._promised_bytes])
            if needed > room:
                fix = "Lower the capacity, or use a disk with storage=Path(...)."
                fix += image_advice(self._settings)
                raise shortage(f"Extending by {steps:,} steps", {"steps": needed}, room, fix)
            self.store.lend(True)
        self._extendable = size + _GRANT_BYTES

    def grow_overflow(self, outcome: str) -> None:
        reason = _INCOMPRESSIBLE if self._settings.compress else _UNSHARED
        if self.path:
            raise OSError(errno.ENOSPC, f"The buffer's disk is full. {outcome} {reason}")
        grant = max(_GRANT_BYTES, 2 * self.store.allowance)
        if grant + _HEADROOM > (available := self._available()):
            fix = f"{outcome} {_LENT if self.store.lend(False) else reason}"
            fix += image_advice(self._settings)
            raise shortage("The buffer", {"further steps": grant + _HEADROOM}, available, fix)
        self._granted += (
            grant := max(grant, int(min(self._granted // 4, _HEADROOM, available / 4)))
        )
        self.store.allowance = grant

    @property
    def _promised_bytes(self) -> int:
        return 0 if self.store.lend(False) else self._last_ring

    def _available(self) -> float:
        count_as_used(self.mapping, self._promised_bytes)
        return available_memory()


def stored_bytes(settings: Settings) -> dict[str, int]:
    """What a step is sure to add to each column: one frame, or the handle of a compressed one."""
    sizes = {c: Spec(f.shape, f.dtype).nbytes for c, f in settings.plan.fields.items()}
    for column, field in settings.fields("obs").items():
        sizes[column] = (
            native.HANDLE_BYTES if settings.compresses(field) else frame_spec(field).nbytes
        )
        del sizes[f"next_{column}"]
    return sizes


def _sparse_file(path: Path, size: int, reserved: int) -> FileBlock:
    try:
        return FileBlock.on_disk(path, size, reserved)
    except OSError as error:
        if error.errno != errno.EFBIG:
            raise
        cause = f"The buffer's file would span {in_units(size)}, most of it never written"
        fix = "Lower the capacity, or choose a file system that allows that."
        raise OSError(errno.EFBIG, f"{cause}. {fix}") from None


def _folder(path: Path) -> Path:
    return path if path.is_dir() else path.parent
