"""Finds and replaces what lies inside a value, whatever its annotation says."""

import copy
import dataclasses
from collections import UserList, deque
from collections.abc import Callable, ItemsView, Iterable, Mapping, MutableMapping, ValuesView
from typing import Any

import numpy as np

from obsbuf._contract.tree import join

_COLLECTIONS = (list, tuple, deque, set, frozenset, UserList, ValuesView, ItemsView)


def with_parts(value: Any, changes: Mapping[Any, Any]) -> Any:
    """A container like `value`, with some of its items, entries or attributes replaced."""
    if not changes:
        return value
    if isinstance(value, dict | list | deque | UserList) or holds_objects(value):
        result = copy.copy(value)  # which keeps a subclass, and a deque's limit
        for key, part in changes.items():
            result[key] = part
        return result
    if isinstance(value, MutableMapping) and hasattr(value, "copy"):
        (result := value.copy()).update(changes)
        return result
    if isinstance(value, Mapping):
        return {**value, **changes}
    if dataclasses.is_dataclass(value):
        result = copy.copy(value)
        for name, part in changes.items():
            object.__setattr__(result, name, part)  # it may be frozen
        return result
    names = getattr(value, "_fields", None) or range(len(value))
    parts = [changes.get(i, changes.get(names[i], part)) for i, part in enumerate(value)]
    if isinstance(value, ValuesView):
        return dict(enumerate(parts)).values()
    if isinstance(value, ItemsView):
        return dict(parts).items()
    is_known = isinstance(value, tuple | set | frozenset)
    return getattr(value, "_make", type(value))(parts) if is_known else parts


def holds_objects(value: Any) -> bool:
    """Whether it is an array such as a vector env's `info["final_obs"]`."""
    return isinstance(value, np.ndarray) and value.dtype.kind == "O" and value.ndim > 0


def map_leaves(
    value: Any, path: str, change: Callable[[Any, str], Any], within: tuple[int, ...] = ()
) -> Any:
    """Apply `change` to everything inside mappings, the usual collections and dataclasses."""
    parts: Iterable[tuple[Any, Any]]
    if isinstance(value, dict | Mapping):
        parts = value.items()
    elif isinstance(value, _COLLECTIONS) or holds_objects(value):
        parts = zip(getattr(value, "_fields", None) or range(len(value)), value, strict=True)
    elif dataclasses.is_dataclass(type(value)):
        parts = [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    else:
        return change(value, path)
    if id(value) in within:  # it holds itself
        return value
    inner = (*within, id(value))
    changes = {
        key: new
        for key, part in parts
        if (new := map_leaves(part, join(path, str(key)), change, inner)) is not part
    }
    return with_parts(value, changes)


def leaves_of(value: Any, path: str) -> list[tuple[str, Any]]:
    leaves = []

    def keep(leaf: Any, place: str) -> Any:
        leaves.append((place, leaf))
        return leaf

    map_leaves(value, path, keep)
    return leaves
