"""Observations as a log of frames, which holds each frame once.

A field with `history=` is a stack of frames, and any other is one frame. In the log, each `obs` and
`next_obs` is a run of frames. Usually an `obs` is the previous `next_obs`, and adds none, and a
`next_obs` is its `obs` moved on, and adds one. Any other value adds all of its own.

_core/pieces.c writes such logs, for saved files and for shards.
"""

import math

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._core import native
from obsbuf._memory.packing import Array, Shape, Spec

SIDES = ("obs", "next_obs")
_LEAST_COMPRESSED = 256  # bytes; a smaller frame would hardly repay its handle
_WIDEST_PIXEL = 8


def stack_of(field: Field) -> tuple[int, int]:
    """The axis along which a field stacks frames, and how many; (0, 1) if it does not."""
    if field.history is None or not all(field.shape):
        return 0, 1
    name, depth = (field.history, None) if isinstance(field.history, str) else field.history
    axis = field._names.index(name)
    return axis, depth or field.shape[axis]


def frame_shape(field: Field) -> Shape:
    axis, depth = stack_of(field)
    return tuple(size // depth if i == axis else size for i, size in enumerate(field.shape))


def frame_spec(field: Field) -> Spec:
    return Spec(frame_shape(field), field.dtype)


def is_compressible(field: Field) -> bool:
    return _LEAST_COMPRESSED <= frame_spec(field).nbytes <= native.MAX_FRAME_BYTES


def pixel_bytes(field: Field) -> int:
    """How far back a key frame looks: over the last axis if that is short, or else one item."""
    size = math.prod(frame_shape(field)[-1:]) * field.dtype.itemsize
    return size if size <= _WIDEST_PIXEL else field.dtype.itemsize


def decompress(field: Field, ranges: Array, encoded: Array, base: int) -> Array:
    """The frames whose bytes start and end as in `ranges`.

    `encoded` has the bytes from number `base` on, and then `native.SLACK_BYTES` of any others.
    """
    frame = frame_spec(field)
    log, ranges = np.empty((len(ranges), *frame.shape), frame.dtype), np.ascontiguousarray(ranges)
    if not native.decode_frames(log, ranges, encoded, base, frame.nbytes, pixel_bytes(field)):
        raise ValueError("a compressed frame lacks its bytes")
    return log


def stacks_at(field: Field, log: Array, starts: Array) -> Array:
    """The values that start at these frames. If they are in a row, it may be a view of the log."""
    if not len(starts):
        return np.empty((0, *field.shape), field.dtype)
    axis, depth = stack_of(field)
    shape = len(log) - depth + 1, *log.shape[1 : 1 + axis], depth, *log.shape[1 + axis :]
    strides = *log.strides[: 1 + axis], log.strides[0], *log.strides[1 + axis :]
    stacks = np.lib.stride_tricks.as_strided(log, shape, strides)
    is_run = (np.diff(starts) == 1).all()
    rows = stacks[starts[0] : starts[-1] + 1] if is_run else stacks[starts]
    return rows.reshape(len(starts), *field.shape)
