"""Walks values that are nested in dicts and tuples. None stands for a part that is absent."""

from collections.abc import Callable, Container, Mapping
from typing import Any

from obsbuf._contract.tree import join, keys_of, name_of, parts_by_name
from obsbuf._errors import StructureError


def map_leaves(function: Callable[..., Any], value: Any, *others: Any, path: str = "") -> Any:
    """`function(path, leaf, *the others' leaves)` at each leaf, in plain dicts and tuples.

    Keys match by name, and the result has those of `value`. Where any value is None, so is it.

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
    named, children = list(map(parts_by_name, others)), {}
    for key in keys_of(value) if isinstance(value, Mapping) else range(len(value)):
        name = name_of(key)
        parts = value[key], *(other[name] for other in named)
        children[key] = map_leaves(function, *parts, path=join(path, name))
    return children if isinstance(value, Mapping) else tuple(children.values())


def map_tree(
    function: Callable[[str, Any], Any],
    value: Any,
    children: Callable[[str, Any], Any],
    path: str = "",
    rebuild: Callable[[dict[Any, Any]], Any] | None = None,
) -> Any:
    """`function(path, leaf)` at each leaf of a value in containers of any kind, None included.

    `children(path, value)` gives None for a leaf, and else a dict, a list or a tuple. The result
    has those in place of the containers, or for a dict, what `rebuild` makes of it.
    """
    parts = children(path, value)
    return (
        function(path, value)
        if parts is None
        else _map_parts(function, parts, children, path, rebuild)
    )


def _map_parts(function: Any, parts: Any, children: Any, path: str, rebuild: Any) -> Any:
    is_dict, prefix, mapped = isinstance(parts, dict), path and f"{path}/", {}
    for key, part in parts.items() if is_dict else enumerate(parts):
        if (inner := children(place := f"{prefix}{key}", part)) is None:
            mapped[key] = function(place, part)
        else:
            mapped[key] = _map_parts(function, inner, children, place, rebuild)
    if not is_dict:
        return type(parts)(mapped.values())
    return rebuild(mapped) if rebuild else mapped


def leaves_of(value: Any) -> dict[str, Any]:
    """Every leaf by its path, in order."""
    leaves: dict[str, Any] = {}
    map_leaves(leaves.__setitem__, value)
    return leaves


def from_paths(leaves: Mapping[str, Any], tuples: Container[str] = ()) -> Any:
    """The inverse of `leaves_of`: dicts, but tuples where a path in `tuples` has keys 0, 1, ...

    Raises:
        StructureError: A path is both a field and a group of fields.
    """
    if list(leaves) == [""]:
        return leaves[""]

    def build(members: list[tuple[list[str], Any]], path: str) -> Any:
        if not all(keys for keys, _ in members):
            if len(members) > 1:
                raise StructureError(path, "a field or a group of fields", "both", "Rename one.")
            return members[0][1]
        groups: dict[str, list[tuple[list[str], Any]]] = {}
        for (key, *rest), leaf in members:
            groups.setdefault(key, []).append((rest, leaf))
        children = {key: build(group, join(path, key)) for key, group in groups.items()}
        is_tuple = path in tuples and list(children) == list(map(str, range(len(children))))
        return tuple(children.values()) if is_tuple else children

    return build([(path.split("/"), leaf) for path, leaf in leaves.items()], "")


def _form(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"the keys {sorted(map(name_of, keys_of(value)))}"
    return f"a tuple of {len(value)}" if isinstance(value, tuple) else "an array"
