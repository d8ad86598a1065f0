"""Walks values that are nested in dicts and tuples. None stands for a part that is absent."""

from collections.abc import Callable, Mapping
from typing import Any

from obsbuf._contract.tree import join
from obsbuf._errors import StructureError


def map_leaves(function: Callable[..., Any], value: Any, *others: Any, path: str = "") -> Any:
    """`function(path, leaf, *the others' leaves)` at each leaf, in plain dicts and tuples.

    Where any of the values is None, so is the result.

    Raises:
        StructureError: The values are not nested alike.
    """
    if value is None or any(other is None for other in others):
        return None
    for other in others:
        if _form(other) != _form(value):
            raise StructureError(path, _form(value), _form(other), "Give both the same fields.")
    if not isinstance(value, Mapping | tuple):
        return function(path, value, *others)
    keys = value if isinstance(value, Mapping) else range(len(value))
    children = {
        key: map_leaves(function, value[key], *(o[key] for o in others), path=join(path, str(key)))
        for key in keys
    }
    return children if isinstance(value, Mapping) else tuple(children.values())


def leaves_of(value: Any) -> dict[str, Any]:
    """Every leaf by its path, in order."""
    leaves: dict[str, Any] = {}
    map_leaves(leaves.__setitem__, value)
    return leaves


def _form(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"the keys {sorted(value)}"
    return f"a tuple of {len(value)}" if isinstance(value, tuple) else "an array"
