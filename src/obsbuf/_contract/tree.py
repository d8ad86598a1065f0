"""The structure of a schema: fields, nested in dicts and tuples."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Literal, cast

from obsbuf._contract.field import Field, replaced, with_remedies
from obsbuf._contract.remedies import FIXED, Remedies
from obsbuf._errors import ContractError, StructureError, brief

MAX_DEPTH = 32
MAX_FIELDS = 4096
_MAX_PATH_CHARACTERS = 1 << 25  # in all paths, each of which repeats the keys above it


@dataclass(frozen=True)
class Branch:
    """Children go by their names in paths. A key that is not text has `str(key)` as its name."""

    children: dict[str, "Node"]
    is_tuple: bool = False
    ignores_unknown: bool = False
    keys: dict[str, Hashable] | None = None  # by name, those that are not text
    padding: Literal["rows", "text"] | None = None  # for a `Padded`: see padding.py

    def key(self, name: str) -> Hashable:
        """What a child is called in values."""
        return self.keys.get(name, name) if self.keys else name

    def __hash__(self) -> int:
        return hash(frozenset(self.children.items()))


Node = Field | Branch


def name_of(key: object) -> str:
    return str.__str__(key) if isinstance(key, str) else str(key)


def keys_by_name(value: Mapping[Any, Any]) -> dict[str, Any]:
    """Of two keys with one name, the first."""
    keys = reversed(keys_of(value))
    return {key if type(key) is str else name_of(key): key for key in keys}


def parts_by_name(value: Mapping[Any, Any] | tuple[Any, ...]) -> dict[str, Any]:
    if isinstance(value, tuple):
        return {str(number): part for number, part in enumerate(value)}
    return {name: value[key] for name, key in keys_by_name(value).items()}


def keys_of(value: Mapping[Any, Any]) -> list[Any]:
    return list(value.keys())  # a TensorDict iterates over its batch


def join(path: str, key: str) -> str:
    return f"{path}/{key}" if path and key else path or key


def build_tree(declaration: object, expand: Callable[[Any], object]) -> Node:
    """Build a tree within the limits. `expand` turns a part into a node, a dict or a tuple."""
    paths: set[str] = set()
    fields = characters = 0

    def build(part: object, path: str, depth: int) -> Node:
        nonlocal fields, characters
        if (characters := characters + len(path)) > _MAX_PATH_CHARACTERS:
            expected = f"at most {_MAX_PATH_CHARACTERS:,} characters in all paths together"
            raise StructureError("", expected, "more", "Shorten the keys.")
        try:
            part = part if isinstance(part, Node) else expand(part)
        except ContractError as error:
            raise type(error)(path or error.path, error.expected, error.found, error.fix) from None
        if path in paths:
            raise StructureError(path, "one field at this path", "two", "Rename one of the keys.")
        paths.add(path)
        branch = None if isinstance(part, Field) else _as_branch(part, path)
        fields += branch is None or not branch.children
        if fields > MAX_FIELDS:
            fix = "Stack fields of one shape into one array."
            raise StructureError("", f"at most {MAX_FIELDS:,} fields", "more", fix)
        if branch is None:
            assert isinstance(part, Field)
            return part
        if depth == MAX_DEPTH:
            raise StructureError(path, f"at most {MAX_DEPTH} levels", "more", "Flatten the schema.")
        children, keys = {}, dict(branch.keys or {})
        for key, child in branch.children.items():
            if not (name := name_of(key)):
                raise StructureError(path, "keys that are not empty", brief(key), "Rename it.")
            children[name] = build(child, join(path, name), depth + 1)
            if not isinstance(key, str):
                keys[name] = key
        return replace(branch, children=children, keys=keys or None)

    return build(declaration, "", 0)


def _as_branch(part: object, path: str) -> Branch:
    if isinstance(part, Branch):
        return part
    if isinstance(part, Mapping):
        return Branch(dict(part))
    if isinstance(part, tuple):
        return Branch({str(i): child for i, child in enumerate(part)}, is_tuple=True)
    fix = "Write Field(shape, dtype), or use Schema.of for a space, a TypedDict or an example."
    raise StructureError(path, "a Field, or a dict or tuple of them", brief(part), fix)


def walk(node: Node, path: str = "") -> Iterator[tuple[str, Node]]:
    """Every node with its path, parents first. Leaves are numbered in this order everywhere."""
    yield path, node
    if isinstance(node, Branch):
        for key, child in node.children.items():
            yield from walk(child, join(path, key))


def fields_of(node: Node) -> dict[str, Field]:
    return {path: part for path, part in walk(node) if isinstance(part, Field)}


def map_fields(node: Node, change: Callable[[Field], Field], ignore: bool = False) -> Node:
    """The tree with each field changed. With `ignore`, every dict in it ignores unknown keys."""
    if isinstance(node, Field):
        return change(node)
    children = {key: map_fields(child, change, ignore) for key, child in node.children.items()}
    if node.padding:  # its length is always the same field, beside its values
        values, length = cast(list[Field], [children["values"], node.children["length"]])
        if values.device != length.device:
            length = replaced(length, device=values.device)
        children["length"] = with_remedies(length, FIXED)
    ignores = node.ignores_unknown or (ignore and not (node.is_tuple or node.padding))
    return replace(node, children=children, ignores_unknown=ignores)


def offering(node: Node, remedies: Remedies | None = None, **changes: str) -> Node:
    """An equal tree whose fields have these `remedies`, or their own, with some `changes`."""
    return map_fields(
        node, lambda field: with_remedies(field, (remedies or field._remedies)._replace(**changes))
    )


def as_nest(node: Branch, parts: Mapping[str, Any]) -> Any:
    """The parts, which are given by name, as the plain dict or tuple that the branch stands for."""
    if node.is_tuple:
        return tuple(parts.values())
    return {node.key(name): part for name, part in parts.items()}


_NESTS = Branch, tuple, dict


def nester(node: Any, numbers: Iterator[int] | None = None) -> Callable[[Sequence[Any]], Any]:
    """A function that puts leaves into plain dicts and tuples: the first, or the next `numbers`.

    `node` is a tree, or a nest of dicts and tuples, in which None stays None.
    """
    numbers = itertools.count() if numbers is None else numbers
    if isinstance(node, Branch):
        node = as_nest(node, node.children)
    if isinstance(node, tuple) and node[1:] and not any(isinstance(c, _NESTS) for c in node):
        pick = itemgetter(*(-1 if child is None else next(numbers) for child in node))
        return lambda leaves: pick((*leaves, None))  # sooner than a call for each member
    if isinstance(node, tuple):
        members = [nester(child, numbers) for child in node]
        return lambda leaves: tuple([member(leaves) for member in members])
    if isinstance(node, dict):
        items = [(key, nester(child, numbers)) for key, child in node.items()]
        return lambda leaves: {key: item(leaves) for key, item in items}
    return (lambda leaves: None) if node is None else itemgetter(next(numbers))
