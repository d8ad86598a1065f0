"""What a read means: its windows, masks and n-step returns, from a source's extents and columns.

The arrays here are NumPy's or torch's, whichever the source uses. Nothing branches on their values,
so a GPU is never waited for. _core/cells.c gives the same results for steps in host memory.
"""

import functools
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from obsbuf._device.tensors import is_tensor, torch_dtype
from obsbuf._steps.columns import RETURN_PARTS, part_of
from obsbuf._steps.plans import Output, ReadPlan, as_array
from obsbuf._steps.reads import Offsets

if TYPE_CHECKING:
    from obsbuf._steps.source import Source


class Gather(NamedTuple):
    """An output that is a stored column at some steps. Its source chooses when to copy it."""

    column: str
    indices: Any


def resolve(source: "Source", plan: ReadPlan, indices: Any, weights: Any) -> list[Any]:
    """For each output, its values or a `Gather`. `indices` and `weights` have one axis."""
    n_step = source.n_step if plan.has_returns else 1
    clamps = any(plan.reach) and not (plan.length and source.sequences_cross_episodes)
    before = after = None
    if clamps or n_step > 1 or (source.lacks_last_obs and "mask" in plan.parts):
        before, after = source.extent(indices, plan.reach[1] + n_step - 1)
        if plan.length and plan.fit.needs_successor and source.lacks_last_obs:
            after = after - 1
    outputs = list(plan.outputs.values())
    results: dict[int, Any] = {}
    for offsets, numbers in plan.windows.items():
        window = _Window(source, indices, offsets, before, after, n_step)
        results |= {n: window.output(outputs[n], weights, bool(plan.length)) for n in numbers}
    return [results[number] for number in range(len(outputs))]


class _Window:
    """The steps at some offsets from each drawn one."""

    def __init__(
        self, source: "Source", indices: Any, offsets: Offsets, before: Any, after: Any, n_step: int
    ) -> None:
        self._source, self._has_axis = source, not isinstance(offsets, int)
        self._n_step = 1 if self._has_axis else n_step
        self._steps, self._inside, self._room = indices, None, after  # room: steps after each
        if offsets == 0:
            return
        each = (..., None) if self._has_axis else ...
        moved = wished = source.constant(as_array(offsets).ravel())
        if after is not None:
            moved = wished.clip(min=-before[each]).clip(max=after[each])
            self._inside, self._room = moved == wished, after[each] - moved
        self._steps = indices[each] + moved * source.stride

    def output(self, output: Output, weights: Any, is_sequence: bool) -> Any:
        column, source = output.column, self._source
        if column == "index":
            return self._steps if self._has_axis else self._steps + 0  # not the caller's own array
        if column == "mask":
            needs_next = source.lacks_last_obs and part_of(output.path) == "next_obs"
            return self._mask() & (self._room > 0 if needs_next and not is_sequence else True)
        # A sequence's padding has no weight, and starts no episode.
        if column == "weight":
            return weights[:, None] * self._mask() if is_sequence else weights
        if column == "first" and is_sequence and self._inside is not None:
            return source.gather(column, self._steps) & self._inside
        if column == "discount":
            taken = self._covered.sum(1) if self._n_step > 1 else None
            powers = source.powers[1:2] if taken is None else source.powers.take(taken)
            return _cast(powers, output.field.dtype) * ~source.gather("terminated", self._lasts)
        if part_of(column) == "reward" and self._n_step > 1:
            return _cast(self._returns(column), output.field.dtype)
        return Gather(column, self._lasts if part_of(column) in RETURN_PARTS else self._steps)

    def _mask(self) -> Any:
        return self._steps >= 0 if self._inside is None else self._inside

    @functools.cached_property
    def _following(self) -> tuple[Any, Any]:
        """The steps that each return might cover, and which of them its episode has."""
        source = self._source
        room = (self._room - 1).clip(min=0) if source.lacks_last_obs else self._room
        ahead = source.constant(np.arange(self._n_step))
        steps = self._steps[:, None] + ahead.clip(max=room[:, None]) * source.stride
        return steps, ahead <= room[:, None]

    @functools.cached_property
    def _covered(self) -> Any:
        steps, covered = self._following
        for flag in self._source.inner_flags:
            ends = self._source.gather(flag, steps)
            covered = covered & (ends.cumsum(1) == ends)  # no earlier step has the flag
        return covered

    @functools.cached_property
    def _lasts(self) -> Any:
        """The step at which each return ends."""
        if self._n_step == 1:
            return self._steps
        return self._steps + (self._covered.sum(1) - 1) * self._source.stride

    def _returns(self, column: str) -> Any:
        rewards = self._source.gather(column, self._following[0])
        each = (..., *[None] * (rewards.ndim - 2))
        library: Any = sys.modules["torch"] if is_tensor(rewards) else np
        kept = library.where(self._covered[each], rewards, library.zeros_like(rewards))
        return (kept * self._source.powers[:-1][each]).sum(1)


def _cast(values: Any, dtype: np.dtype[Any]) -> Any:
    return values.to(torch_dtype(dtype)) if is_tensor(values) else values.astype(dtype)
