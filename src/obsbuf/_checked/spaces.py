"""Reads a Gymnasium space into rules."""

import functools
from typing import Any

import numpy as np
from gymnasium import spaces

from obsbuf._checked import tracing
from obsbuf._checked.arrays import field_steps
from obsbuf._checked.containers import Fixed, Keyed
from obsbuf._checked.plain import AllOf
from obsbuf._checked.shapes import shape_fix
from obsbuf._checked.tracing import Step
from obsbuf._checked.walk import Rule, Scope, Walk
from obsbuf._contract.faults import cast_fix, first_of
from obsbuf._contract.field import DTYPES, Field, with_remedies
from obsbuf._contract.remedies import SPACE, Remedies
from obsbuf._contract.schema import Schema
from obsbuf._contract.tree import offering
from obsbuf._contract.values import read_array
from obsbuf._device.names import device_of
from obsbuf._device.tensors import dtype_name, is_tensor, to_host
from obsbuf._errors import DTypeError, ShapeError, StructureError, brief
from obsbuf._memory.packing import Array, Shape


def space_rule(space: Any, name: str, batch: int | None) -> Rule:
    """`name` is the env's attribute that has the space, and `batch` the size of its first axis."""
    if isinstance(space, spaces.Dict):
        return Keyed({k: space_rule(part, name, batch) for k, part in space.items()}, (), name)
    if isinstance(space, spaces.Tuple):
        return Fixed([space_rule(part, name, batch) for part in space.spaces], (tuple, list))
    if isinstance(space, spaces.Box) and str(space.dtype) in DTYPES:
        return _box_rule(space, name, batch)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        bounds = Bounds(space.start, space.start + (count - 1), name)
        return AllOf(Numbers(count.shape, count.dtype.name, name), bounds)
    if isinstance(space, spaces.MultiBinary):  # which holds 0.0 and 1.0, as policies draw them
        zeros = np.zeros(space.shape, np.int8)
        return AllOf(Numbers(space.shape, "float64", name), Bounds(zeros, zeros + 1, name))
    return Contained(space)


def _box_rule(box: Any, name: str, batch: int | None) -> Rule:
    kind, rule = box.dtype.kind, Numbers(box.shape, box.dtype.name, name)
    if name == "action_space":
        is_open = kind == "f"  # a Gaussian policy overshoots, and envs clip
    else:
        rule = Exact(box, name, batch)
        ends = {"f": (-np.inf, np.inf), "b": (0, 1)}.get(kind)
        low, high = ends or (np.iinfo(box.dtype).min, np.iinfo(box.dtype).max)
        is_open = (box.low == low).all() and (box.high == high).all()
    return rule if is_open else AllOf(rule, Bounds(box.low, box.high, name))


class Numbers(Rule):
    """An array of one shape, of any dtype of the right sort: floats are not integers or bools."""

    def __init__(self, shape: Shape, dtype: str, name: str) -> None:
        self._shape, self._dtype, self._name = shape, dtype, name

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        with walk.noting(path):
            array = read_array(value, "")
            is_number = not array.ndim and set(self._shape) == {1}
            needs_cast = array.shape == self._shape and not self._takes(dtype_name(array))
            if walk.conform and (is_number or needs_cast):
                device = device_of(value) if is_tensor(value) else None
                field = Field(self._shape, self._dtype, device=device)
                result = with_remedies(field, self._remedies()).conform(value)
                return result if device else result[()]
            if (shape := tuple(array.shape)) != self._shape:
                raise ShapeError("", self._shape, shape, self._shape_fix(array))
            if not self._takes(found := dtype_name(array)):
                field = with_remedies(Field((), self._dtype), self._remedies())
                fix = cast_fix(array, field, untyped=not hasattr(value, "dtype"))
                raise DTypeError("", self._dtype, found, fix)
        return value

    def trace_steps(self, scope: Scope) -> Step:
        # Which dtype a larger one has, if any, depends on its value.
        small = tracing.call(lambda number: abs(number) < 2**63 or tracing.untraceable(number))
        whole = tracing.if_instance(int, small, otherwise=field_steps())
        return tracing.if_instance((bool, float), tracing.TYPE, otherwise=whole)

    def _takes(self, dtype: str) -> bool:
        if self._dtype == "bool":
            return dtype == "bool"
        return "float" in self._dtype or "float" not in dtype

    def _remedies(self) -> Remedies:
        return Remedies(self._name)

    def _shape_fix(self, array: Any) -> str:
        fix = shape_fix(array, self._shape.__eq__, self._shape[:1])
        change = f", or change {self._name}" if self._name else ""
        return fix or f"Send that shape{change}; nothing is reshaped or broadcast."


class Exact(Numbers):
    """An observation of a Box, which `conform` converts as the schema of that space would."""

    def __init__(self, space: Any, name: str, batch: int | None) -> None:
        super().__init__(space.shape, space.dtype.name, name)
        self._batch = batch if space.shape[:1] == (batch,) else None

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        if not walk.conform:
            return super().check(value, path, walk)
        with walk.noting(path):
            array = read_array(value, "")
            if tuple(array.shape) == self._shape and self._takes(dtype_name(array)):
                return value
            device = device_of(value) if is_tensor(value) else None
            item = self._shape[self._batch is not None :]
            return _schema(item, self._dtype, device).conform(value, self._batch)
        return value

    def _takes(self, dtype: str) -> bool:
        return dtype == self._dtype

    def _remedies(self) -> Remedies:
        return SPACE


@functools.lru_cache(maxsize=256)
def _schema(shape: Shape, dtype: str, device: str | None) -> Schema:
    return Schema(offering(Schema.of(np.empty(shape, dtype))._tree, SPACE), device=device)


class Bounds(Rule):
    """Follows a rule that has checked the shape. NaN is outside any bound that is finite."""

    def __init__(self, low: Any, high: Any, name: str) -> None:
        self._low, self._high, self._name = low, high, name
        self._open = np.isneginf(low) & np.isposinf(high)
        self._is_whole = low.dtype.kind in "iu"
        self._range = range(int(low), int(high) + 1) if self._is_whole and not low.ndim else None

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        values = to_host(read_array(value, ""))
        if not (inside := self._inside(values)).all():
            index, found = first_of(values, ~inside)
            noun = "whole numbers" if self._is_whole and values.dtype.kind == "f" else "values"
            expected = f"{noun} in {self._low[index]!s}..{self._high[index]!s}"
            fix = f"Keep it within those bounds, or widen {self._name}."
            walk.faults.append(DTypeError(path, expected, found, fix))
        return value

    def trace_steps(self, scope: Scope) -> Step:
        return tracing.call(self._holds)

    def _holds(self, value: Any) -> bool:
        if self._range and isinstance(value, int | np.integer):
            return int(value) in self._range
        inside = self._inside(
            value if type(value) is np.ndarray else to_host(read_array(value, ""))
        )
        return bool(np.count_nonzero(inside) == inside.size)

    def _inside(self, values: Array) -> Any:
        if values.shape != self._low.shape:  # only while tracing; never broadcast it
            return np.False_
        inside = (values >= self._low) & (values <= self._high) | self._open
        is_rounded = self._is_whole and values.dtype.kind == "f"
        return inside & (values == np.rint(values)) if is_rounded else inside


class Contained(Rule):
    """Any other space judges for itself."""

    def __init__(self, space: Any) -> None:
        self._space = space

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        if not self._holds(value):
            fix = "Send a member of that space, or change the space."
            walk.faults.append(StructureError(path, brief(self._space), brief(value), fix))
        return value

    def trace_steps(self, scope: Scope) -> Step:
        return tracing.call(self._holds)

    def _holds(self, value: Any) -> bool:
        return bool(self._space.contains(value))
