"""Tells camera frames from other arrays, and copies them fast."""

import numpy as np

from obsbuf._memory.packing import Array, Spec

_LEAST_SIDE = 8


def channel_axis(item: Spec) -> int | None:
    """For what looks like a frame: 0 or 2, which is past the end for a frame without channels."""
    shape = item.shape
    if len(shape) == 2:
        return 2 if min(shape) >= (_LEAST_SIDE if item.dtype == np.uint8 else 32) else None
    if len(shape) != 3:
        return None
    axis = 0 if shape[0] < shape[2] else 2
    least = 2 if item.dtype == np.uint8 and shape[axis] in (1, 3, 4) else _LEAST_SIDE
    return axis if min(shape[:axis] + shape[axis + 1 :]) >= least else None


def assign(target: Array, source: Array) -> None:
    """`target[...] = source`, which NumPy does slowly into some of an image's channels."""
    channels = target.shape[-1]
    if target.ndim > 2 and channels <= 4 and target.strides[-2] > channels * target.itemsize:
        for channel in range(channels):
            target[..., channel] = source[..., channel]
    else:
        target[...] = source
