"""Brings the tensors of one call to the host, with one pinned copy and one wait for each GPU."""

import mmap
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from obsbuf._core import native
from obsbuf._device import origins
from obsbuf._device.cuda import Gpu, gpu_for
from obsbuf._device.faults import is_synchronous, watched
from obsbuf._device.names import device_of
from obsbuf._device.tensors import dtype_name, to_host
from obsbuf._device.transfer import pinnable
from obsbuf._memory.packing import Array

_LARGEST_DOWNLOAD = 1 << 30  # a larger one is too rare to keep that much memory pinned for
_KEPT_BLOCKS = 4  # a block serves one thread at a time
_NUMPY_FLOATS = ("float16", "float32", "float64")


def download(paths: Sequence[str], tensors: Sequence[Any]) -> list[Array]:
    """Each tensor's values, as `to_host` gives them. The same tensor gives the same array.

    An array that owns its data is the caller's to keep. Drop the others soon, as they hold pinned
    memory.
    """
    by_device: dict[str, dict[int, Any]] = defaultdict(dict)
    names: dict[int, str] = {}
    for path, tensor in zip(paths, tensors, strict=True):
        by_device[device_of(tensor)][id(tensor)] = tensor
        names.setdefault(id(tensor), path)

    arrays: dict[int, Array] = {}
    for device, group in by_device.items():
        if gpu := gpu_for(device):
            gpu.refuse_capture(f"Copying {names[next(iter(group))] or 'a value'} to the host")
        if gpu and not is_synchronous():
            arrays |= _download_unknown(gpu, group)
            continue
        for key, tensor in group.items():
            with watched(names[key], device):
                arrays[key] = to_host(tensor)
    return [arrays[id(tensor)] for tensor in tensors]


def _download_unknown(gpu: Gpu, tensors: dict[int, Any]) -> dict[int, Array]:
    """For those that the host still has, only one byte comes down: whether any has changed."""
    known = {key: found for key, tensor in tensors.items() if (found := origins.recall(tensor))}
    if not known:
        return _download(gpu, tensors)
    now = _packed([tensors[key] for key in known])
    has_changed = (now != _joined([part for _, sent in known.values() for part in sent])).any()
    others = {key: tensor for key, tensor in tensors.items() if key not in known}
    arrays = _download(gpu, others | {id(has_changed): has_changed})
    if not arrays.pop(id(has_changed)):
        return arrays | {key: array for key, (array, _) in known.items()}
    for key in known:
        origins.forget(tensors[key])
    return arrays | _download(gpu, {key: tensors[key] for key in known})


def _download(gpu: Gpu, tensors: dict[int, Any]) -> dict[int, Array]:
    if sum(tensor.nbytes for tensor in tensors.values()) > _LARGEST_DOWNLOAD:
        return {key: to_host(tensor) for key, tensor in tensors.items()}
    # The widest dtypes come first. Then all are aligned with no padding, and one kernel packs them.
    widened = ((key, _widened(tensor)) for key, tensor in tensors.items())
    ordered = dict(sorted(widened, key=lambda item: -item[1].element_size()))
    flat = _packed(list(ordered.values()))
    block, memory = _take_block(gpu, len(flat))
    block.fill(flat)
    arrays: dict[int, Array] = {}
    at = 0
    for key, tensor in ordered.items():
        arrays[key] = np.ndarray(tensor.shape, dtype_name(tensor), memory, at)
        at += tensor.nbytes
    return arrays


def _widened(tensor: Any) -> Any:
    """NumPy has no bfloat16 or float8, which float32 holds exactly."""
    is_foreign = tensor.is_floating_point() and dtype_name(tensor) not in _NUMPY_FLOATS
    return tensor.float() if is_foreign else tensor


def _packed(tensors: list[Any]) -> Any:
    """Their bytes, one after another."""
    uint8 = sys.modules["torch"].uint8
    dense = (tensor.resolve_neg().contiguous() for tensor in tensors)
    # Not `view(-1)`, which leaves a lone element whatever stride it has.
    return _joined([each.as_strided((each.numel(),), (1,)).view(uint8) for each in dense])


def _joined(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else sys.modules["torch"].cat(parts)


class _Block:
    """Pinned memory, which is free while no array views it."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.size, self._gpu = size, gpu
        self._memory = pinnable(size)
        self._roots = [np.frombuffer(self._memory.data, np.uint8)]
        self._copied: list[Any] = [None]
        gpu.pin(self, self._memory, self._copied)

    def take(self) -> Array | None:
        """The array to make views of, if the block is free."""
        root: Array | None = native.take_unused((self._roots,))[0]
        return root

    def fill(self, flat: Any) -> None:
        self._wait()  # for the copy of a call that was interrupted, perhaps on another stream
        self._copied[0] = self._gpu.download(self._memory[: len(flat)], flat)
        self._wait()

    def _wait(self) -> None:
        if self._copied[0] is not None:
            self._gpu.has_passed(self._copied[0], wait=True)
            self._copied[0] = None


_blocks: dict[Gpu, list[_Block]] = {}


def _take_block(gpu: Gpu, size: int) -> tuple[_Block, Array]:
    """Memory is pinned anew only to grow, or while all the blocks are in use."""
    blocks = _blocks.get(gpu, [])
    roomy = [block for block in blocks if block.size >= size]
    for block in roomy:
        if (memory := block.take()) is not None:
            return block, memory
    if blocks and not roomy:
        size = max(size, min(2 * max(block.size for block in blocks), _LARGEST_DOWNLOAD))
    block = _Block(gpu, max(size, mmap.PAGESIZE))
    memory = block.take()
    assert memory is not None
    _blocks[gpu] = [*roomy[1 - _KEPT_BLOCKS :], block]
    return block, memory
