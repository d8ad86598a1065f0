"""Between NumPy arrays and torch tensors. torch is imported when a tensor is first made."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from obsbuf._device.cuda import TO_HOST, gpu_for
from obsbuf._device.names import backend_of
from obsbuf._memory.packing import Array

_ADDED_TO_NUMPY = 2  # as a dtype's `isbuiltin`


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def dtype_name(array: Any) -> str:
    """NumPy's name for the dtype of an array or a tensor, whatever its byte order."""
    dtype = array.dtype
    return numpy_name(dtype) if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


@functools.lru_cache(256)
def numpy_name(dtype: np.dtype[Any]) -> str:
    """NumPy works it out anew each time, which takes microseconds."""
    return dtype.name


def widened(dtype: np.dtype[Any]) -> str | None:
    """For a type that ml_dtypes adds to NumPy, such as JAX's bfloat16, one that holds it."""
    if dtype.isbuiltin != _ADDED_TO_NUMPY:
        return None
    wider = "int8" if dtype.name.startswith(("int", "uint")) else "float32"
    return wider if np.can_cast(dtype, wider) else None


@functools.cache
def torch_dtype(dtype: np.dtype[Any]) -> Any:
    import torch

    return getattr(torch, dtype.name)


def indexable(leaf: Any) -> Any:
    """A view that can be indexed: torch lacks that for unsigned types wider than a byte."""
    if is_tensor(leaf) and (name := dtype_name(leaf)) in ("uint16", "uint32", "uint64"):
        return leaf.view(torch_dtype(np.dtype(name[1:])))
    return leaf


def viewed_like(result: Any, leaf: Any) -> Any:
    """Undoes `indexable`."""
    return result if result.dtype == leaf.dtype else result.view(leaf.dtype)


def from_dlpack(producer: Any) -> Any:
    """An array for a producer on the CPU, else a tensor, ordered after the producer's stream."""
    try:
        is_on_host, dtype = producer.__dlpack_device__()[0] == 1, getattr(producer, "dtype", None)
    except BufferError:
        if not hasattr(producer, "__array__"):
            raise
        return np.asarray(producer)  # such as a JAX array in shards, which has no one device
    if isinstance(dtype, np.dtype) and widened(dtype) and (is_on_host or dtype.name != "bfloat16"):
        return np.asarray(producer)  # DLPack cannot bring this type to NumPy, or to torch
    if is_on_host:
        return np.from_dlpack(producer)
    from torch.utils import dlpack

    return dlpack.from_dlpack(producer)


def from_cuda_array(producer: object, interface: Mapping[str, Any]) -> Any:
    """A tensor that views the producer's memory and holds it, ordered after its stream."""
    import torch

    # torch refuses read-only memory, which obsbuf only reads, and it holds what it is given.
    writable = {**interface, "data": (interface["data"][0], False)}
    holder = SimpleNamespace(__cuda_array_interface__=writable, producer=producer)
    with torch._C.DisableTorchFunction():  # or `set_default_device` would decide where it is
        tensor = torch.as_tensor(holder)
    # torch ignores this key (tensor_from_cuda_array_interface in csrc/utils/tensor_numpy.cpp).
    if (handle := interface.get("stream")) is not None:
        cuda, index = backend_of(tensor.device.type), tensor.device.index
        with cuda.device(index):
            # 1 is CUDA's legacy default stream, which is torch's default, and is no address.
            theirs = cuda.default_stream() if handle in (0, 1) else cuda.ExternalStream(handle)
            cuda.current_stream().wait_event(theirs.record_event())
    return tensor


def concatenate(parts: Sequence[Any]) -> Any:
    return sys.modules["torch"].cat(parts) if is_tensor(parts[0]) else np.concatenate(parts)


def to_host(value: Any) -> Array:
    """An array's or a tensor's values as an array, which may share its memory."""
    if isinstance(value, np.ndarray):
        if value.dtype.isbuiltin == _ADDED_TO_NUMPY and (wider := widened(value.dtype)):
            return value.astype(wider)
        return value
    if not value.is_cpu:
        if gpu := gpu_for(str(value.device)):
            gpu.refuse_capture(TO_HOST)
        value = value.cpu()  # in stream order, and complete when it returns
    try:
        array: Array = value.numpy(force=True)
    except TypeError:
        if not value.is_floating_point():
            raise
        array = value.float().numpy(force=True)  # exact; NumPy has no bfloat16 or float8
    return array


@functools.cache
def wrapper_for(device: str | None) -> Callable[[Array], Any] | None:
    """What hands an array out on `device` without a copy. None if it takes one."""
    if device != "cpu":
        return None if device else np.ndarray.view
    import torch

    return torch.from_numpy


def to_device(arrays: Iterable[Array], device: str) -> list[Any]:
    """Plain, blocking copies to a resolved device. On the CPU they share the arrays' memory."""
    import torch

    tensors = list(map(torch.from_numpy, arrays))
    return tensors if device == "cpu" else [tensor.to(device) for tensor in tensors]
