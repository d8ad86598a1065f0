"""Whatever users pass for one field, as an array or a tensor with exactly the same values."""

from typing import Any

import numpy as np

from obsbuf._contract.axes import MAX_AXES
from obsbuf._contract.field import DTYPES
from obsbuf._core import native
from obsbuf._device.tensors import (
    dtype_name,
    from_cuda_array,
    from_dlpack,
    is_tensor,
    to_host,
    widened,
)
from obsbuf._errors import DTypeError, ShapeError, StructureError, brief
from obsbuf._memory.packing import Array

_PLAIN_NUMBERS: dict[type, type] = {bool: np.bool_, int: np.int64, float: np.float64}


def quick_array(value: Any) -> Array | None:
    """For the C core: the common non-arrays as arrays. None sends it to `read_array`."""
    try:
        if is_tensor(value):
            return to_host(value) if value.is_cpu else None
        if isinstance(value, np.generic):
            return np.asarray(value)
        if type(value) is list and len(kinds := set(map(type, value))) == 1:
            return np.array(value, _PLAIN_NUMBERS[kinds.pop()])
    except (KeyError, OverflowError, TypeError, RuntimeError):
        pass
    return None


def read_array(value: Any, path: str, depth: int = 0) -> Any:
    """Return a numeric array, or a tensor on whichever device it is."""
    if is_tensor(value):
        if value.is_meta or value.is_nested or str(value.layout) != "torch.strided":
            fix = "Pass a dense tensor that holds its values."
            raise DTypeError(path, "a dense tensor", "a meta, nested or sparse one", fix)
        array = value.detach() if value.requires_grad else value
    elif isinstance(value, list | tuple):
        array = quick_array(value := list(value))
        if array is None:
            array = _stack(value, path, depth)
    elif np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        raise DTypeError(path, "a value in every place", "masked ones", "Pass value.filled(...).")
    elif isinstance(value, np.ndarray | np.generic | int | float | complex):
        array = np.asarray(value)
    elif (view := foreign_view(value, path)) is not value:
        return read_array(view, path)
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
    else:
        fix = "Pass an array, a tensor, a number or a list."
        found = "None" if value is None else f"a {type(value).__name__}"
        raise StructureError(path, "an array", found, fix)

    if not declarable(array):
        found = brief(value) if isinstance(value, int) else dtype_name(array)
        raise _not_real(path, found)
    return array


def declarable(array: Any) -> str | None:
    """The dtype that a field can have for these values: theirs, or one that they widen to."""
    if (name := dtype_name(array)) in DTYPES:
        return name
    if is_tensor(array):
        is_packed = name.endswith("_x2")  # two numbers in each item, which torch cannot cast
        return "float32" if array.is_floating_point() and not is_packed else None
    return widened(array.dtype) if isinstance(array.dtype, np.dtype) else None


def is_untyped(value: object) -> bool:
    """Whether it is only Python's numbers, which have no dtype."""
    if isinstance(value, list | tuple):
        return all(map(is_untyped, value))
    return type(value) in (bool, int, float)


def foreign_view(value: Any, path: str) -> Any:
    """An array or a tensor that views another library's array. Any other value comes back as is.

    That library knows nothing of torch's streams, so whoever queues work on the view must keep it
    alive until the work has run, as `placement.place` does.
    """
    if is_tensor(value) or isinstance(value, np.ndarray):
        return value
    if hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__"):
        return from_dlpack(value)
    if is_tensor(tensor := getattr(value, "torch", None)):  # Isaac Lab's ProxyArray
        return tensor
    if (interface := getattr(value, "__cuda_array_interface__", None)) is not None:
        return _cuda_array(value, interface, path)
    return value


def _cuda_array(producer: object, interface: Any, path: str) -> Any:
    dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
    if dtype.name not in DTYPES or not dtype.isnative:
        raise _not_real(path, dtype.name if dtype.isnative else dtype.str)
    if interface.get("mask") is not None:
        raise DTypeError(path, "a value in every place", "a masked array", "Fill it first.")
    if 0 in shape:  # it has no address, and torch would put it on the current device
        return np.empty(shape, dtype)
    if any(step < 0 or step % dtype.itemsize for step in interface.get("strides") or ()):
        expected, found = "strides of whole items, none negative", tuple(interface["strides"])
        raise ShapeError(path, expected, found, "Pass a contiguous copy.")
    return from_cuda_array(producer, interface)


def _not_real(path: str, found: str) -> DTypeError:
    fix = "Convert it to bools, or to integers or floats of at most 64 bits."
    return DTypeError(path, "real numbers", found, fix)


def _stack(items: list[Any], path: str, depth: int) -> Array:
    if depth > MAX_AXES:
        raise ShapeError(path, f"at most {MAX_AXES} axes", "deeper lists", "Pass an array.")
    rows = [to_host(read_array(item, path, depth + 1)) for item in items]
    if len(shapes := {row.shape for row in rows}) > 1:
        raise ShapeError(path, "rows of one shape", sorted(shapes), "Pad them to one shape.")
    dtype = np.result_type(bool, *{row.dtype for row in rows})
    stacked = np.empty((len(rows), *(shapes.pop() if rows else ())), dtype)
    for i, row in enumerate(rows):
        if not native.copy(stacked[i, ...], row, False):
            fix = "Pass an array of the dtype that you mean."
            raise DTypeError(path, "numbers that one dtype holds exactly", brief(items), fix)
    return stacked
