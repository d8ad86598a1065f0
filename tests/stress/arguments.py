"""Arrays beside a page that cannot be touched, and ways to spoil an argument.

ASan does not watch mapped memory, where stores and shared arrays live. With these, a step outside
an array ends the process, whether or not the core was built with it.
"""

import ctypes
import math
import mmap
import weakref

import numpy as np

from tests.support import DTYPES

MAPPINGS = weakref.WeakSet()
_EDGES = (-1, 0, 1, 2, 17, 2**31 - 1, 2**31, 2**32 + 1, 2**62, 2**63 - 1, -(2**63), 2**64)
_JUNK = (None, "text", b"bytes", 0.5, math.nan, 3, (), [], {}, object(), len)


def fenced_bytes(rng, size):
    """Zeros that end at one forbidden page, or start at another."""
    page = mmap.PAGESIZE
    inside = -(-size // page) * page
    MAPPINGS.add(mapping := mmap.mmap(-1, inside + 2 * page, mmap.MAP_PRIVATE))
    whole = np.frombuffer(mapping, np.uint8)
    for fence in (0, page + inside):
        assert not _LIBC.mprotect(ctypes.c_void_p(whole.ctypes.data + fence), page, 0)
    start = page + (inside - size) * (rng.random() < 0.7)
    return whole[start : start + size]


def fenced(rng, values):
    """A contiguous copy."""
    values = np.asarray(values)
    array = np.ndarray(values.shape, values.dtype, fenced_bytes(rng, values.nbytes))
    array[...] = values
    return array


def strided(rng, values, *, may_swap=True):
    """A copy with its axes in any order and direction, and maybe with gaps or odd addresses."""
    if not values.size or rng.random() < 0.3:
        return fenced(rng, values)
    dtype = values.dtype.newbyteorder() if may_swap and rng.random() < 0.1 else values.dtype
    strides, stride = [0] * values.ndim, values.itemsize
    for axis in rng.sample(range(values.ndim), values.ndim):
        stride += rng.choice((0, 0, 0, 0, values.itemsize, 1))
        strides[axis] = stride * rng.choice((1, 1, 1, -1))
        stride *= values.shape[axis]
    reaches = [(size - 1) * stride for size, stride in zip(values.shape, strides, strict=True)]
    memory = fenced_bytes(rng, sum(map(abs, reaches)) + values.itemsize)
    array = np.ndarray(values.shape, dtype, memory, -sum(min(0, r) for r in reaches), strides)
    array[...] = values
    return array


def spoiled(rng, value):
    """The value with one fault, somewhere inside it."""
    if rng.random() < 0.05:
        return rng.choice(_JUNK)
    if isinstance(value, dict) and value:
        key = rng.choice(list(value))
        return value | {key: spoiled(rng, value[key])}
    if isinstance(value, list | tuple) and value:
        items, at = list(value), rng.randrange(len(value))
        copies = rng.choice((0, 2)) if rng.random() < 0.15 else None
        items[at : at + 1] = [spoiled(rng, items[at])] if copies is None else [items[at]] * copies
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.ndarray):
        return _spoiled_array(rng, value)
    if isinstance(value, bytearray) and value:
        words = _spoiled_item(rng, np.frombuffer(value, np.int64))
        return rng.choice((bytearray(words), bytearray(words), value[:-8], value * 2))
    if type(value) is int:
        return rng.choice((value - 1, value + 1, value + 1, 2 * value, rng.choice(_EDGES)))
    if type(value) is float:
        return rng.choice((-1.0, 0.0, 1e300, math.inf, -math.inf, math.nan))
    return not value if type(value) is bool else rng.choice(_JUNK)


def _spoiled_item(rng, array):
    array = fenced(rng, array)
    at = rng.randrange(array.size)
    array.flat[at] = rng.choice((int(array.flat[at]) % 2**62 + 1, *_EDGES[:-1]))
    return array


def _spoiled_array(rng, array):
    if array.dtype == np.int64 and array.size and rng.random() < 0.5:
        return _spoiled_item(rng, array)
    shape = list(array.shape) or [1]
    axis = rng.randrange(len(shape))
    match rng.randrange(8):
        case 0 | 1 | 2:
            shape[axis] = rng.choice(
                (0, max(0, shape[axis] - 1), shape[axis] // 2, shape[axis] + 1)
            )
        case 3:
            shape[axis : axis + 1] = rng.choice(([], [1, shape[axis]]))
        case 4:
            dtype = rng.choice((*DTYPES, "complex64", "longdouble", "S3", "M8[s]", "i4,i4"))
            return fenced(rng, np.zeros(array.shape, dtype))
        case 5:
            return strided(rng, array)
        case 6:  # read-only, and one element for all
            return np.broadcast_to(fenced(rng, np.ones((), array.dtype)), array.shape)
        case 7:  # at an odd address
            return np.ndarray(array.shape, array.dtype, fenced_bytes(rng, array.nbytes + 1), 1)
    return fenced(rng, np.zeros(shape, array.dtype))


_LIBC = ctypes.CDLL(None) if hasattr(mmap, "MAP_PRIVATE") else None
