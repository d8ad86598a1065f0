"""Pickles hold plain state with a version, and name only public classes or `blank`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

State = dict[str, Any]
_Class = TypeVar("_Class", bound=type)

VERSION = 1
# By kind of object, what reads the state from before there were versions. `_compat` fills it.
UPGRADES: dict[str, Callable[[Any], State]] = {}
_PRIVATE_CLASSES: dict[str, type] = {}


def versioned(state: Mapping[str, Any]) -> State:
    return {"_version": VERSION, **state}


def read_state(kind: str, state: Any) -> State:
    """What `versioned` was given, from a pickle of any version up to this one."""
    if not (isinstance(state, dict) and "_version" in state):
        return UPGRADES[kind](state)
    if (version := state["_version"]) > VERSION:
        raise ValueError(
            f"This pickle of a {kind} has version {version}, and this release reads up to version "
            f"{VERSION}. Upgrade obsbuf."
        )
    return {name: value for name, value in state.items() if name != "_version"}


def pickled_as(kind: str) -> Callable[[_Class], _Class]:
    """For a private class with `__getstate__`: pickles hold `kind` in place of its name."""

    def decorate(private: _Class) -> _Class:
        _PRIVATE_CLASSES[kind] = private
        # The state may lead back to the object, so it cannot be an argument.
        private.__reduce__ = lambda self: (blank, (kind,), self.__getstate__())  # type: ignore[assignment,method-assign,misc]
        return private

    return decorate


def blank(kind: str) -> Any:
    """An object that awaits its state. Pickles name this function, so it must stay here."""
    if kind not in _PRIVATE_CLASSES:
        raise ValueError(f"This pickle holds a {kind}, which this release lacks. Upgrade obsbuf.")
    return object.__new__(_PRIVATE_CLASSES[kind])
