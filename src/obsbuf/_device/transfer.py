"""Carries batches of arrays from the host to a device, behind whatever the device is computing."""

import functools
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np

from obsbuf._device.cuda import FROM_HOST, Gpu, gpu_for
from obsbuf._device.faults import is_synchronous, watched
from obsbuf._device.tensors import to_device, torch_dtype
from obsbuf._memory.packing import Array, Packing, Spec

# Called by the consumer, in its own thread, for the tensors of a copy that may still be running.
Delivery = Callable[[], list[Any]]
Fill = Callable[[list[Array]], object]
Send = Callable[[Fill], Delivery]
OnSent = Callable[[Any], object] | None  # is given the packed bytes on the device, if there are any

RING_SLOTS = 2  # one is filled while the other is copied
_LARGEST_UPLOAD = 1 << 28  # a larger one is too rare to keep that much memory pinned for


class Ring:
    """Pinned slots, each sent as one flat copy on the side stream. Three orderings hold:

    1. The host refills a slot only after its copy has finished (`await_copy`).
    2. The consumer waits for the copy (`Gpu.wait_for`).
    3. Device memory is freed only after the consumer is done (`Gpu.pace`).
    """

    def __init__(self, gpu: Gpu, memory: Array, slots: int = RING_SLOTS) -> None:
        self._gpu = gpu
        self.slots = np.split(memory, slots)
        self._copied: list[Any] = [None] * slots
        self._slot = 0
        gpu.pin(self, memory, self._copied)

    def next_slot(self) -> int:
        self._gpu.refuse_capture(FROM_HOST)
        self._slot = (self._slot + 1) % len(self.slots)
        self.await_copy(self._slot)
        return self._slot

    def await_copy(self, slot: int) -> None:
        if (event := self._copied[slot]) is not None:
            self._gpu.has_passed(event, wait=True)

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
    gpu.wait_for(copied)
    # Cloned, as views of one tensor would share a version counter (changing a reward in place would
    # break a backward pass through obs), could not be saved, and would keep all of it alive.
    tensors = [
        flat[at : at + spec.nbytes].view(torch_dtype(spec.dtype)).view(spec.shape).clone()
        for spec, at in zip(packing.specs, packing.offsets, strict=True)
    ]
    gpu.pace(packing.nbytes, flat)  # or the next copy would get its memory, on the side stream
    return tensors


class _Lease:
    """The use of one slot for one batch, until that is delivered or this is dropped."""

    def __init__(self, arrays: list[Array], start_copy: Callable[[], Delivery]) -> None:
        self._arrays, self._start_copy = arrays, start_copy
        self._starting = threading.Lock()
        self._unpack: Delivery | None = None
        self._is_filled = self.is_delivered = False

    def fill(self, fill: Fill) -> Delivery:
        """This makes no CUDA call."""
        fill(self._arrays)
        self._is_filled = True
        return self._deliver

    def start_if_filled(self) -> None:
        with self._starting:
            if self._is_filled and not self._unpack:
                self._unpack = self._start_copy()

    def _deliver(self) -> list[Any]:
        self.start_if_filled()
        self.is_delivered = True
        return cast(Delivery, self._unpack)()


class Staging:
    """Pinned slots for any arrays, and any threads. More are pinned only if all are held or small.

    `sample` takes turns with two, and `prefetch` with three.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        # What last held each slot, the longest ago first.
        self._leases: dict[tuple[Ring, int], Callable[[], _Lease | None]] = {}
        self._size = 0
        self._choosing, self._process = threading.Lock(), os.getpid()

    def reserve(self, paths: Sequence[str], packing: Packing, on_sent: OnSent = None) -> Send:
        """Take a slot, which any thread may then fill without a CUDA call.

        Its copy starts at the first `reserve` after that, or else at its delivery. So a batch
        that is gathered behind one training step crosses the bus behind the next.
        """
        # A child shares the pinned slots with its parent, and may have inherited the lock held.
        if os.getpid() != self._process:
            raise RuntimeError(
                f"A forked child cannot use {self._gpu.name}, as its parent did. Start it with "
                '"spawn" or "forkserver".'
            )
        self._gpu.refuse_capture(FROM_HOST)
        with self._choosing:
            free = []
            for place, reference in self._leases.items():
                if (holder := reference()) and not holder.is_delivered:
                    holder.start_if_filled()
                else:
                    free.append(place)
            if packing.nbytes > self._size or not self._leases:
                size = max(packing.nbytes, 2 * self._size, mmap.PAGESIZE)
                free = self._pin(RING_SLOTS, size)
                self._leases, self._size = dict.fromkeys(free, lambda: None), size
            ring, slot = place = (free or self._pin(1, self._size))[0]
            start_copy = functools.partial(ring.send, slot, paths, packing, on_sent)
            lease = _Lease(packing.views(ring.slots[slot]), start_copy)
            self._leases.pop(place, None)
            self._leases[place] = weakref.ref(lease)
        ring.await_copy(slot)
        return lease.fill

    def send(
        self, paths: Sequence[str], packing: Packing, fill: Fill, on_sent: OnSent = None
    ) -> Delivery:
        return self.reserve(paths, packing, on_sent)(fill)

    def _pin(self, slots: int, size: int) -> list[tuple[Ring, int]]:
        ring = Ring(self._gpu, pinnable(slots * size), slots)
        return [(ring, slot) for slot in range(slots)]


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


def pinnable(size: int) -> Array:
    """Shared, because after a fork a private page could move while the device still reads it."""
    return np.frombuffer(mmap.mmap(-1, size), np.uint8)


def copy_each(paths: Sequence[str], arrays: Sequence[Array], device: str) -> list[Any]:
    if gpu := gpu_for(device):
        gpu.refuse_capture(FROM_HOST)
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
        memory = pinnable(spec.nbytes)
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
