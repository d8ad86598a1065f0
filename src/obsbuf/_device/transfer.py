"""Carries batches of arrays from the host to a device, behind whatever the device is computing."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from obsbuf._device.cuda import Gpu, gpu_for
from obsbuf._device.faults import is_synchronous, watched
from obsbuf._device.tensors import to_device, torch_dtype
from obsbuf._memory.blocks import private_block
from obsbuf._memory.packing import Array, Packing, Spec
from obsbuf._memory.pool import Pool

# Called by the consumer, in its own thread, for the tensors of a copy that may still be running.
Delivery = Callable[[], list[Any]]

RING_SLOTS = 2  # one is filled while the other is copied
_MOST_PINNED = 1 << 29  # for one slot; beyond it, a copy is a rare event and not worth the memory


class Ring:
    """Pinned slots, each sent as one flat copy on the side stream. Three orderings hold:

    1. The host refills a slot only after its copy has finished (`next_slot`).
    2. The consumer waits for the copy (`Gpu.adopt`).
    3. Device memory is reused only after the consumer is done (`Gpu.adopt`).
    """

    def __init__(self, gpu: Gpu, paths: Sequence[str], packing: Packing, memory: Array) -> None:
        self._gpu, self._paths, self._packing = gpu, paths, packing
        self._slots = np.split(memory[: RING_SLOTS * packing.nbytes], RING_SLOTS)
        self._copied: list[Any] = [None] * RING_SLOTS
        self._slot = 0
        self.arrays = [packing.views(slot) for slot in self._slots]
        gpu.pin(self, memory, self._copied)

    def next_slot(self) -> int:
        self._slot = (self._slot + 1) % RING_SLOTS
        if (event := self._copied[self._slot]) is not None:
            self._gpu.has_passed(event, wait=True)
        return self._slot

    def send(self, slot: int) -> Delivery:
        if is_synchronous():
            tensors = _copy_each(self._paths, self.arrays[slot], self._gpu.name)
            return lambda: tensors
        flat, copied = self._gpu.upload(self._slots[slot])
        self._copied[slot] = copied
        return functools.partial(self._unpack, flat, copied)

    def _unpack(self, flat: Any, copied: Any) -> list[Any]:
        self._gpu.adopt([flat], copied)
        # Cloned, as views of one tensor would share a version counter (changing a reward in place
        # would break a backward pass through obs), could not be saved, and would keep it all alive.
        placed = zip(self._packing.specs, self._packing.offsets, strict=True)
        return [
            flat[at : at + spec.nbytes].view(torch_dtype(spec.dtype)).view(spec.shape).clone()
            for spec, at in placed
        ]


class Courier:
    """Lends arrays of fixed shapes to be filled, and delivers them on `device`. Thread-safe.

    With `device=None` it delivers NumPy arrays.
    """

    def __init__(self, paths: Sequence[str], specs: Sequence[Spec], device: str | None) -> None:
        self._paths, self._device = paths, device
        self._pool = Pool(specs)
        self._ring: Ring | None = None
        self._filling = threading.Lock()
        packing = Packing(specs)
        if (gpu := gpu_for(device)) and 0 < packing.nbytes <= _MOST_PINNED:
            memory = np.frombuffer(private_block(RING_SLOTS * packing.nbytes), np.uint8)
            self._ring = Ring(gpu, paths, packing, memory)

    def ship(self, fill: Callable[[list[Array]], object]) -> Delivery:
        if ring := self._ring:
            with self._filling:
                fill(ring.arrays[slot := ring.next_slot()])
                return ring.send(slot)
        fill(arrays := self._pool.take())
        if self._device is None:
            return lambda: [array.view() for array in arrays]
        if self._device == "cpu":
            return lambda: to_device(arrays, "cpu")
        return functools.partial(_copy_each, self._paths, arrays, self._device)

    def copy(self, arrays: Sequence[Array]) -> list[Any]:
        """Deliver copies of `arrays`, which the caller may overwrite at once."""

        def fill(targets: list[Array]) -> None:
            for target, array in zip(targets, arrays, strict=True):
                target[...] = array

        return self.ship(fill)()


def upload(arrays: dict[str, Array], device: str) -> list[Any]:
    """Tensors for arrays given by path. On the CPU they share the arrays' memory."""
    if gpu_for(device) is None:
        return _copy_each(list(arrays), list(arrays.values()), device)
    specs = tuple(Spec(array.shape, array.dtype) for array in arrays.values())
    return _recent_courier(tuple(arrays), specs, device).copy(list(arrays.values()))


_recent_courier = functools.lru_cache(8)(Courier)


def _copy_each(paths: Sequence[str], arrays: Sequence[Array], device: str) -> list[Any]:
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
        memory = np.frombuffer(private_block(spec.nbytes), np.uint8)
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
