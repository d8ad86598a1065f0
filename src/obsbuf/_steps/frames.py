"""The frame codec: a run of steps' observations as a log that holds each frame once.

A field with `history=` is a stack of frames, and any other is one frame. In the log, each `obs` and
`next_obs` is a run of frames. Usually an `obs` is the previous `next_obs`, and adds none, and a
`next_obs` is its `obs` moved on, and adds one. Any other value is *whole*, and adds all of its own.

Saved files and the chunks for shards are such logs. _core/add.c shares frames by the same rule.
"""

import math
from collections.abc import Callable

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._memory.packing import Array, Shape

SIDES = ("obs", "next_obs")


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


def frames_of(field: Field, values: Array) -> Array:
    """A view of rows of values, whose second axis counts each one's frames."""
    (axis, depth), frame = stack_of(field), frame_shape(field)
    return np.moveaxis(
        values.reshape(len(values), *frame[:axis], depth, *frame[axis:]), 1 + axis, 1
    )


def find_whole(field: Field, obs: Array, next_obs: Array, last: Array | None) -> Array:
    """For each step and side, whether its value is whole. `last` is a row with the one before."""
    old, new = _as_words(field, obs), _as_words(field, next_obs)
    whole = np.ones((len(old), 2), bool)
    whole[1:, 0] = (old[1:] != new[:-1]).any((1, 2))
    whole[0, 0] = last is None or (old[:1] != _as_words(field, last)).any()
    whole[:, 1] = (new[:, :-1] != old[:, 1:]).any((1, 2))
    return whole


def starts_of(field: Field, whole: Array) -> Array:
    """For each step and side, the frame at which its value starts; below 0 in an earlier log."""
    depth = stack_of(field)[1]
    starts: Array = np.where(whole, depth, [0, 1]).cumsum().reshape(-1, 2) - depth
    return starts


def encode(field: Field, whole: Array, take: Callable[[str, Array], Array]) -> Array:
    """The log of some steps.

    `take(kind, rows)` gives a new array of the "obs" or "next_obs" of those steps, or of their
    "new_frame": the newest of `next_obs`.
    """
    starts, depth = starts_of(field, whole), stack_of(field)[1]
    added = np.diff(starts[:, 1], prepend=-depth)
    log = take("new_frame", np.arange(len(whole)).repeat(added))
    for side, kind in enumerate(SIDES):
        if len(rows := np.flatnonzero(whole[:, side])):
            log[starts[rows, side, None] + np.arange(depth)] = frames_of(field, take(kind, rows))
    return log


def decode(field: Field, log: Array, starts: Array) -> Array:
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


def _as_words(field: Field, values: Array) -> Array:
    """Each frame as a row of integers, so that bits are compared, and many at a time."""
    frames = frames_of(field, values)
    rows = np.ascontiguousarray(frames).reshape(*frames.shape[:2], math.prod(frames.shape[2:]))
    return rows.view(f"u{math.gcd(rows.shape[2] * rows.itemsize or rows.itemsize, 8)}")
