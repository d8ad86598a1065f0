"""A column that took its dtype from its first value widens when a later one needs it.

Write as usual, and come here only after a `DTypeError`. Whatever the column's own dtype takes by
the rules of a field needs no widening, so float64 is still rounded for a float32 column. Widen
every column first and keep them only if the whole write passes: a refusal changes nothing.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from obsbuf._contract.field import DTYPES
from obsbuf._contract.values import read_array
from obsbuf._core import native
from obsbuf._device.tensors import to_host
from obsbuf._memory.limits import require_memory
from obsbuf._memory.packing import Array, Shape

# An image in one of these was made small on purpose, and other values are mostly on another scale.
_PIXELS = ("uint8", "float16")


def wider_dtype(
    path: str, dtype: np.dtype[Any], item: Shape, value: Any, stored: Callable[[], Iterable[Array]]
) -> np.dtype[Any]:
    """A dtype that holds `value` and all of `stored()`, for a column whose rows have shape `item`.

    It is `dtype` itself if that will do, or if no other will: the write then raises its own error.
    """
    new = to_host(read_array(value, path))
    if (len(item) > 1 and dtype.name in _PIXELS) or _holds(dtype, new):
        return dtype
    choices = [np.promote_types(dtype, new.dtype)]
    if dtype.kind != "f" and new.dtype.kind == "f":  # NumPy's float64 would not suit a network
        choices.insert(0, np.promote_types(new.dtype, np.float32))
    for choice in choices:
        if _holds(choice, new) and all(_holds(choice, rows) for rows in stored()):
            return choice
    return dtype


def widened(path: str, column: Array, value: Any, batch_axes: int = 1) -> Array:
    """`column` itself, or a copy in its `wider_dtype`. Unfilled rows count, so zero them."""
    if column.dtype.name not in DTYPES:
        return column
    dtype = wider_dtype(path, column.dtype, column.shape[batch_axes:], value, lambda: [column])
    if dtype == column.dtype:
        return column
    sizes = {path: column.size * dtype.itemsize}
    require_memory(f"A column widened to {dtype}", sizes, f"Give it {dtype} from the start.")
    return column.astype(dtype)


def _holds(dtype: np.dtype[Any], values: Array) -> bool:
    return bool(native.copy(np.empty(values.shape, dtype), values, False))
