"""Values as SB3 and CleanRL lay them out."""

import functools
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from obsbuf._contract.field import Field, replaced, with_remedies
from obsbuf._contract.plan import Plan
from obsbuf._contract.remedies import SPACE
from obsbuf._contract.tree import Branch, Node, fields_of, join
from obsbuf._errors import DTypeError, StructureError
from obsbuf._memory.packing import Array, Shape, Spec
from obsbuf._steps.declarations import SCALAR, arguments_plan
from obsbuf._vector.spaces import ARRAY_SPACES

_BOOL = np.dtype(bool)  # which compares sooner than the class


def field_of(path: str, space: Any) -> Field:
    """With no named axis, so that nothing is transposed."""
    if not isinstance(space, ARRAY_SPACES):
        expected = "a Box, Discrete, MultiDiscrete or MultiBinary space"
        fix = "Wrap the env to flatten it, to pad it into a Box, or to leave it out."
        raise StructureError(path, expected, f"a {type(space).__name__}", fix)
    remedies = SPACE if isinstance(space, spaces.Box) else SPACE._replace(dtype="")
    return with_remedies(Field(space.shape or (), np.dtype(space.dtype)), remedies)


def nested_fields(path: str, space: Any) -> Any:
    """A declaration for a vector env, whose `Dict` and `Tuple` spaces may be of any depth."""
    if isinstance(space, spaces.Dict):
        return {key: nested_fields(join(path, str(key)), part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nested_fields(join(path, str(i)), part) for i, part in enumerate(space))
    return field_of(path, space)


def in_float32(field: Field) -> Field:
    """For an action that is stored so, whatever dtype its space is given."""
    return with_remedies(Field(field.shape, "float32"), SPACE._replace(dtype=""))


def obs_tree(space: Any) -> Node:
    """As in SB3, keys that the space lacks are dropped."""
    if isinstance(space, spaces.Dict):
        parts = {key: field_of(join("obs", key), part) for key, part in space.spaces.items()}
        return Branch(dict(parts), ignores_unknown=True)
    return field_of("obs", space)


def obs_specs(tree: Node, batch: Shape) -> dict[str, Spec]:
    """A discrete value is a column."""
    return {
        join("obs", path): Spec((*batch, *(field.shape or (1,))), field.dtype)
        for path, field in fields_of(tree).items()
    }


def flat_spec(field: Field, batch: Shape) -> Spec:
    return Spec((*batch, math.prod(field.shape)), field.dtype)


def action_shapes(field: Field, envs: int) -> dict[Shape, Shape]:
    """The shapes that can mean only a step's actions, each with the shape that those have.

    They are flat rows, as the buffers give them, and the bare action of the only env.
    """
    size, usual = math.prod(field.shape), (envs, *field.shape)
    # A column of scalars is taken as it is.
    shapes: list[Shape] = [(envs, size)] if field.shape else []
    shapes += [(envs,)] if size == 1 else []
    shapes += [field.shape] if envs == 1 else []
    return {shape: usual for shape in shapes if shape != usual}


@functools.cache
def _scalar_plan(name: str) -> Plan:
    return arguments_plan(**{name: SCALAR})


def scalars(name: str, value: Any, envs: int) -> Array:
    """One float32 for each env."""
    return _scalar_plan(name).conform((value,), (envs,))[0]


def flags(name: str, value: Any, envs: int) -> Array:
    """One bool for each env, from bools or from the zeros and ones that SB3 keeps them as."""
    if type(value) is np.ndarray and value.dtype == _BOOL and value.shape == (envs,):
        return value
    numbers = scalars(name, value, envs)
    if (wrong := numbers[numbers != (truths := numbers.astype(bool))]).size:
        raise DTypeError(name, "0 or 1", wrong[0], "Pass bools.")
    return truths


def rounding(field: Field) -> Field:
    """For a value that SB3 computes in float32, whatever its space says."""
    return replaced(field, lossy=field.dtype.name == "float16")


class Fixed:
    """An attribute that may not be changed from outside, as the change would have no effect."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, buffer: Any, value: Any) -> None:
        if vars(buffer).setdefault(self._name, value) != value:
            raise AttributeError(f"{self._name} cannot be changed: make a new buffer.")
