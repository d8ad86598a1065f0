"""Checks of the plain arguments that several public functions share."""

import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type[Any])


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


def flag(name: str, value: Any) -> bool:
    """Return `value` as a bool. A text or a tuple would always read as true, so it is refused."""
    if getattr(value, "ndim", 0) > 0 or value not in (None, False, True):
        raise TypeError(f"{name}: expected True or False, found {value!r}.")
    return bool(value)


def autoreset_name(mode: Any) -> str:
    """Return the value of a `gymnasium.vector.AutoresetMode`, given it or that value."""
    name = getattr(mode, "value", mode)
    if name not in (names := ("SameStep", "NextStep", "Disabled")):
        raise ValueError(f"autoreset_mode: expected one of {names}, found {mode!r}.")
    return str(name)


def fixed_arguments(*names: str) -> Callable[[_Class], _Class]:
    """Make a class refuse assignments to `names`, by default its constructor's parameters.

    Such an attribute would read back and change nothing. A property keeps its own setter, and a
    subclass may use the names for its own ends. To show one read-only, put it in `vars(self)`.
    """

    def decorate(kind: _Class) -> _Class:
        fixed = set(names or inspect.signature(kind).parameters)
        for name in [name for name in fixed if getattr(getattr(kind, name, None), "fset", None)]:
            fixed.remove(name)
            setattr(kind, name, _plain_until_made(name, getattr(kind, name)))
        assign = kind.__setattr__

        def guarded(self: Any, name: str, value: Any) -> None:
            if name in fixed and type(self) is kind:
                fix = f"Pass {name}= when you make a new one."
                raise AttributeError(f"{name} cannot change once a {kind.__name__} exists. {fix}")
            assign(self, name, value)  # type: ignore[call-arg]

        kind.__setattr__ = guarded  # type: ignore[assignment]
        return kind

    return decorate


def _plain_until_made(name: str, setting: Any) -> property:
    """What a subclass assigns before it calls `__init__` is an attribute of its own."""

    def get(self: Any) -> Any:
        return vars(self)[name] if name in vars(self) else setting.fget(self)

    def assign(self: Any, value: Any) -> None:
        try:
            setting.fget(self)
        except AttributeError:
            vars(self)[name] = value
        else:
            setting.fset(self, value)
            vars(self).pop(name, None)

    return property(get, assign, doc=setting.__doc__)
