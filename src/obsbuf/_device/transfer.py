"""Carries batches of arrays from the host to a device, behind whatever the device is computing."""

import functools
import mmap
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from obsbuf._device.cuda import Gpu, gpu_for
from obsbuf._device.faults import is_synchronous, watched
from obsbuf._device.tensors import to_device, torch_dtype
from obsbuf._memory.packing import Array, Packing, Spec

# Called by the consumer, in its own thread, for the tensors of a copy that may still be running.
Delivery = Callable[[], list[Any]]
Fill = Callable[[list[Array]], object]
OnSent = Callable[[Any], object] | None  # is given the packed bytes on the device, if there are any

RING_SLOTS = 2  # one is filled while the other is copied
_LARGEST_UPLOAD = 1 << 28  # a larger one is too rare to keep that much memory pinned for


class Ring:
    """Pinned slots, each sent as one flat copy on the side stream. Three orderings hold:

    1. The host refills a slot only after its copy has finished (`next_slot`).
    2. The consumer waits for the copy (`Gpu.adopt`).
    3. Device memory is reused only after the consumer is done (`Gpu.adopt`).
    """

    def __init__(self, gpu: Gpu, memory: Array, slots: int = RING_SLOTS) -> None:
        self._gpu = gpu
        self.slots = np.split(memory, slots)
        self._copied: list[Any] = [None] * slots
        self._slot = 0
        gpu.pin(self, memory, self._copied)

    def next_slot(self) -> int:
        self._slot = (self._slot + 1) % len(self.slots)
        if (event := self._copied[self._slot]) is not None:
            self._gpu.has_passed(event, wait=True)
        return self._slot

    def send(
        self, slot: int, paths: Sequence[str], packing: Packing, on_sent: OnSent = None
    ) -> Delivery:
        if is_synchronous():
            tensors = copy_each(paths, packing.views(self.slots[slot]), self._gpu.name)
            return lambda: tensors
        flat, self._copied[slot] = self._gpu.upload(self.slots[slot][: packing.nbytes])
        if on_sent:
            on_sent(flat)
        return functools.partial(_unpack, self._gpu, packing, flat, self._copied[slot])


def _unpack(gpu: Gpu, packing: Packing, flat: Any, copied: Any) -> list[Any]:
    gpu.adopt([flat], copied)
    # Cloned, as views of one tensor would share a version counter (changing a reward in place would
    # break a backward pass through obs), could not be saved, and would keep all of it alive.
    tensors = [
        flat[at : at + spec.nbytes].view(torch_dtype(spec.dtype)).view(spec.shape).clone()
        for spec, at in zip(packing.specs, packing.offsets, strict=True)
    ]
    gpu.pace(packing.nbytes)
    return tensors


class Staging:
    """A ring that any thread may fill with any arrays. It is pinned anew only to grow."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._ring: Ring | None = None
        self._size = 0
        self._filling, self._process = threading.Lock(), os.getpid()

    def send(
        self, paths: Sequence[str], packing: Packing, fill: Fill, on_sent: OnSent = None
    ) -> Delivery:
        # A child shares the pinned slots with its parent, and may have inherited the lock held.
        if os.getpid() != self._process:
            raise RuntimeError(
                f"A forked child cannot use {self._gpu.name}, as its parent did. Start it with "
                '"spawn" or "forkserver".'
            )
        with self._filling:
            if self._ring is None or packing.nbytes > self._size:
                size = max(packing.nbytes, 2 * self._size, mmap.PAGESIZE)
                self._ring = Ring(self._gpu, _pinnable(RING_SLOTS * size))
                self._size = size
            fill(packing.views(self._ring.slots[slot := self._ring.next_slot()]))
            return self._ring.send(slot, paths, packing, on_sent)


def staging_for(device: str | None) -> Staging | None:
    return Staging(gpu) if (gpu := gpu_for(device)) else None


def copying(arrays: Iterable[Array]) -> Fill:
    def fill(targets: list[Array]) -> None:
        for target, array in zip(targets, arrays, strict=True):
            target[...] = array

    return fill


def upload(arrays: dict[str, Array], device: str, on_sent: OnSent = None) -> list[Any]:
    """Tensors for arrays given by path. On the CPU they share the arrays' memory."""
    packing = Packing(Spec(array.shape, array.dtype) for array in arrays.values())
    if (staging := _common_staging(device)) and 0 < packing.nbytes <= _LARGEST_UPLOAD:
        return staging.send(list(arrays), packing, copying(arrays.values()), on_sent)()
    return copy_each(list(arrays), list(arrays.values()), device)


_common_staging = functools.cache(staging_for)


def _pinnable(size: int) -> Array:
    """Shared, because after a fork a private page could move while the device still reads it."""
    return np.frombuffer(mmap.mmap(-1, size), np.uint8)


def copy_each(paths: Sequence[str], arrays: Sequence[Array], device: str) -> list[Any]:
    tensors = []
    for path, array in zip(paths, arrays, strict=True):
        forward = array.copy() if min(array.strides, default=0) < 0 else array  # as torch needs
        with watched(path, device):
            tensors += to_device([forward], device)
    return tensors


class Readback:
    """Brings a small tensor to the host without making the host wait for the device."""

    def __init__(self, gpu: Gpu, spec: Spec) -> None:
        self._gpu = gpu
        memory = _pinnable(spec.nbytes)
        self._host = memory.view(spec.dtype).reshape(spec.shape)
        self._copied: list[Any] = [None]
        gpu.pin(self, memory, self._copied)

    @property
    def is_busy(self) -> bool:
        return self._copied[0] is not None

    def start(self, tensor: Any) -> None:
        self._copied[0] = self._gpu.download(self._host, tensor)

    def result(self, *, wait: bool) -> Array | None:
        """The values, once and only if their copy has finished."""
        if not (self.is_busy and self._gpu.has_passed(self._copied[0], wait=wait)):
            return None
        self._copied[0] = None
        return self._host.copy()
