"""A column's path starts with its role, one of `ROLES`: `obs/agent/qpos` and `reward` are paths."""

import functools

import numpy as np

from obsbuf._contract.tree import MAX_FIELDS
from obsbuf._datasets.columns import Column, Derived
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._memory.packing import Array, Spec
from obsbuf._steps.columns import FLAGS, part_of

SCALARS = ("reward", *FLAGS)  # the roles that are one column, and never a nest
ROLES = ("obs", "action", "reward", "next_obs", *FLAGS, "extras")
FLAG = Spec((), np.dtype(bool))

Columns = dict[str, Column]


role_of = functools.lru_cache(MAX_FIELDS)(part_of)  # it is asked for each column of each episode


def per_step(role: str, column: Column) -> Column:
    """Rewards without an axis of size 1, and flags as bools."""
    shape, dtype = column.item
    if role not in SCALARS or (role in FLAGS and shape not in ((), (1,))):
        raise DemoError(
            f"{shown(role)}: expected one value for each step, found a nest or {shape}."
        )
    if dtype.kind == "O":
        raise DemoError(f"{shown(role)}: expected numbers, found bytes of varying length.")
    if role in FLAGS:
        return column if column.item == FLAG else Derived(_as_flags, FLAG, column)
    return Derived(np.ravel, Spec((), dtype), column) if shape == (1,) else column


def timeouts(ends: Column, terminations: Column) -> Column:
    """`truncated`, where a file flags every end."""
    flags = per_step("truncated", ends), per_step("terminated", terminations)
    return Derived(np.greater, FLAG, *flags)


def _as_flags(values: Array) -> Array:
    flags = values.astype(bool)
    if len(odd := values[flags != values]):
        raise DemoError(f"An end flag is {odd[0]}, which is neither 0 nor 1.")
    return flags.ravel()
