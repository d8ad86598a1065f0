"""Builds the frame stacks that a buffer declares, from demonstrations that have single frames."""

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._memory.packing import Array, Shape
from obsbuf._steps.frames import stack_of


class Stacker:
    """For one field's frames, a piece at a time and in order."""

    def __init__(self, frame: Shape, axis: int, depth: int) -> None:
        self._frame, self._axis, self.depth = frame, axis, depth
        self._past = np.empty(0)

    def stacks(self, obs: Array, next_obs: Array, *, is_start: bool) -> tuple[Array, Array]:
        """An episode's first frame is repeated, as by Gymnasium's `FrameStackObservation`."""
        obs, next_obs = (rows.reshape(len(rows), *self._frame) for rows in (obs, next_obs))
        past = obs[:1].repeat(self.depth - 1, 0) if is_start else self._past
        frames = np.concatenate([past, obs])
        self._past, axis = frames[len(obs) :], 1 + self._axis
        parts = [frames[age : age + len(obs)] for age in range(self.depth)]
        return np.concatenate(parts, axis), np.concatenate([*parts[1:], next_obs], axis)


def stacker_for(field: Field, shape: Shape) -> Stacker | None:
    """None unless this is the shape of one frame of the field, in a layout that it takes."""
    declared_axis, depth = stack_of(field)
    if depth == 1 or any(shape == layout.shape for layout in field._layouts):
        return None
    for layout in field._layouts:
        axis = layout.order[declared_axis]
        frame = tuple(size // depth if i == axis else size for i, size in enumerate(layout.shape))
        if [size for size in frame if size != 1] == [size for size in shape if size != 1]:
            return Stacker(frame, axis, depth)
    return None
