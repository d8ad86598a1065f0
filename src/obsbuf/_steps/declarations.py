"""Reads the arguments that buffers have in common."""

from collections.abc import Collection, Iterable, Set
from typing import Any

import numpy as np

from obsbuf._arguments import whole_number
from obsbuf._contract.field import Field, is_ambiguous, replaced, with_remedies
from obsbuf._contract.plan import Plan
from obsbuf._contract.remedies import FIXED, Remedies
from obsbuf._contract.schema import as_schema
from obsbuf._contract.tree import Branch, Node, fields_of, join, map_fields
from obsbuf._device.tensors import is_tensor, to_host
from obsbuf._errors import ShapeError, brief

FLAG = with_remedies(Field((), "bool"), FIXED)
SCALAR = with_remedies(Field((), "float32"), FIXED)
REWARD = with_remedies(  # the default of a `reward=` argument
    SCALAR, Remedies("reward=", 'pass reward=Field((), "{}")', "pass reward={field}")
)


def storable(name: str, declaration: Any) -> Node:
    """The tree of an argument such as `obs=`, for values that may be conformed already."""
    tree = as_schema(declaration)._tree
    for path, field in fields_of(tree).items():
        if is_ambiguous(field):
            fix = "Conform values first, as VectorEnv does, and give the buffer `schema.stored`."
            found = f"{field!r}, which would transpose a conformed value again"
            raise ShapeError(join(name, path), "a shape that shows its layout", found, fix)
    # A scalar for each env may also arrive as a column.
    return map_fields(tree, lambda field: field if field.shape else replaced(field, source="1"))


def arguments_plan(**declarations: Any) -> Plan:
    """For a tuple of these arguments, whose errors name them."""
    parts = {name: storable(name, part) for name, part in declarations.items()}
    return Plan(Branch(parts, is_tuple=True))


KEEP = arguments_plan(keep=FLAG)


def adapter_capacity(fields: Iterable[Field]) -> str:
    """For the buffer inside an adapter, that adapter's name for the capacity; else empty."""
    return max((field._remedies.capacity for field in fields), default="")


def fraction(name: str, value: Any) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{name}: expected a number from 0 to 1, found {brief(value)}.")
    return float(value)


def env_numbers(envs: Iterable[int], count: int, name: str = "envs") -> list[int]:
    if isinstance(envs, Set):
        found = brief(envs)
        raise TypeError(f"{name}: expected a list or range, in the rows' order, found {found}.")
    envs = to_host(envs).tolist() if is_tensor(envs) or isinstance(envs, np.ndarray) else envs
    lanes = [whole_number(name, env, least=0) for env in envs]
    if len(set(lanes)) < len(lanes) or max(lanes, default=0) >= count:
        raise ValueError(f"{name}: expected distinct numbers below {count}, found {brief(lanes)}.")
    return lanes


def owned_envs(envs: Iterable[int], count: int, owned: Collection[int]) -> list[int]:
    """As `env_numbers`, for a writer that has only the `owned` ones."""
    lanes = env_numbers(envs, count)
    if not set(lanes).issubset(owned):
        raise ValueError(f"envs: expected some of {brief(owned)}, found {brief(lanes)}.")
    return lanes


def random_state(seed: int | None, *branch: int) -> int:
    """64 bits from a seed, or from the system for None. Each `branch` gives others."""
    return int(np.random.SeedSequence(seed, spawn_key=branch).generate_state(1, np.uint64)[0])
