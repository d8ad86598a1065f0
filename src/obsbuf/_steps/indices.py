"""Reads the indices and offsets that callers pass."""

import math
from typing import Any

import numpy as np

from obsbuf._contract.values import quick_array, read_array
from obsbuf._device.cuda import gpu_for
from obsbuf._device.names import device_of
from obsbuf._device.tensors import dtype_name, is_tensor, to_host
from obsbuf._errors import DTypeError
from obsbuf._memory.packing import Array
from obsbuf._steps.errors import bad_index

_INT64 = np.dtype(np.int64)


def read_numbers(value: Any, path: str, kinds: str, fix: str = "") -> Any:
    """An array, or a tensor on another device, whose dtype is of one of NumPy's `kinds`."""
    array = value if type(value) is np.ndarray else quick_array(value)
    if array is None or array.dtype.kind not in kinds:
        array = read_array(value, path)
        if "f" not in kinds and "int" not in dtype_name(array) and math.prod(array.shape):
            raise DTypeError(path, "integers", dtype_name(array), fix)
        if is_tensor(array) and not is_tensor(value) and (gpu := gpu_for(device_of(array))):
            array, borrowed = array.clone(), array  # its owner may use the memory again at once
            gpu.pace(0, borrowed)
    return array


def read_indices(index: Any) -> Any:
    return read_numbers(index, "index", "iu", "Pass values of `batch.index`.")


def host_indices(index: Any) -> Array:
    if (indices := to_host(read_indices(index))).dtype != _INT64:
        if indices.dtype == np.uint64 and (largest := int(indices.max(initial=0))) >> 63:
            raise bad_index(largest)
        indices = indices.astype(np.int64)
    return np.asarray(indices, order="C")


def read_offsets(offsets: Any) -> Array:
    array = to_host(read_numbers(offsets, "offsets", "iu", "Count them in whole steps."))
    if array.dtype is _INT64:
        return array
    if array.dtype == np.uint64:  # which would wrap around
        array = np.minimum(array, np.uint64(np.iinfo(np.int64).max))
    return np.asarray(array, np.int64)
