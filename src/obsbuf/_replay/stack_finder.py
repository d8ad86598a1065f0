"""Notices a frame stack that was not declared, and so is stored whole at every step."""

import numpy as np

from obsbuf._contract import axes
from obsbuf._contract.field import Field, replaced
from obsbuf._errors import printable
from obsbuf._memory.packing import Array

RECENT_STEPS = 12
_MOVING_STEPS = 6  # in which the older frames change too, as a still picture fits any shift


def stack_warning(path: str, field: Field, obs: Array, next_obs: Array) -> str | None:
    """`obs` and `next_obs` hold the field's values in some recent steps."""
    found = find_stack(obs, next_obs) if field.history is None and field._remedies.option else None
    return _advice(path, field, *found) if found else None


def find_stack(obs: Array, next_obs: Array) -> tuple[int, int] | None:
    """The axis along which every row of `obs` shifts into `next_obs`, and its number of frames."""
    for axis, size in enumerate(obs.shape[1:]):
        old, new = np.moveaxis(obs, 1 + axis, 1), np.moveaxis(next_obs, 1 + axis, 1)
        for width in 1 + np.flatnonzero(size % np.arange(1, size // 2 + 1) == 0):
            steps = list(zip(old[:, width:], old[:, :-width], new[:, :-width], strict=True))
            if all(np.array_equal(shifted, found) for shifted, _, found in steps) and (
                sum(not np.array_equal(still, found) for _, still, found in steps) >= _MOVING_STEPS
            ):
                return axis, size // int(width)
    return None


def _advice(path: str, field: Field, axis: int, depth: int) -> str:
    names = list(field._names)
    name = names[axis] = names[axis] or ("frames" if "T" in names else "T")
    history = name if depth == field.shape[axis] else (name, depth)
    source = (field.source or "").split()
    if source and not field._names[axis]:
        source[field._layouts[-1].order[axis]] = name
    shape = axes.shape_text(tuple(names), field.shape)
    stacked = replaced(field, shape=shape, history=history, source=" ".join(source) or None)
    return (
        f"obsbuf: {printable(path)} keeps shifting like a stack of {depth} frames, so each frame "
        f"is stored {depth} times. To store it once, declare {stacked!r}."
    )
