"""Checks of the plain arguments that several public functions share."""

import operator
from typing import Any


def whole_number(name: str, value: Any, *, least: int) -> int:
    """Return `value` as an int, or raise an error that names the argument."""
    if type(value) is int and value >= least:
        return value
    if type(value) is bool or not hasattr(value, "__index__"):
        raise TypeError(f"{name}: expected an integer, found {value!r}.")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name}: expected at least {least}, found {number}.")
    return number


def autoreset_name(mode: Any) -> str:
    """Return the value of a `gymnasium.vector.AutoresetMode`, given it or that value."""
    name = getattr(mode, "value", mode)
    if name not in (names := ("SameStep", "NextStep", "Disabled")):
        raise ValueError(f"autoreset_mode: expected one of {names}, found {mode!r}.")
    return str(name)
