"""The structure of a schema: fields, nested in dicts and tuples."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from obsbuf._contract.field import Field, with_remedies
from obsbuf._contract.remedies import Remedies
from obsbuf._errors import ContractError, StructureError, brief

MAX_DEPTH = 32
MAX_FIELDS = 4096
_MAX_PATH_CHARACTERS = 1 << 25  # in all paths, each of which repeats the keys above it


@dataclass(frozen=True)
class Branch:
    children: dict[str, "Node"]
    is_tuple: bool = False
    ignores_unknown: bool = False

    def __hash__(self) -> int:
        return hash(frozenset(self.children.items()))


Node = Field | Branch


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
        children = {}
        for key, child in branch.children.items():
            if not isinstance(key, str) or not key:
                raise StructureError(path, "keys that are text", brief(key), "Rename that key.")
            children[str.__str__(key)] = build(child, join(path, key), depth + 1)
        return replace(branch, children=children)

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
    return Branch(children, node.is_tuple, node.ignores_unknown or (ignore and not node.is_tuple))


def offering(node: Node, remedies: Remedies | None = None, **changes: str) -> Node:
    """An equal tree whose fields have these `remedies`, or their own, with some `changes`."""
    return map_fields(
        node, lambda field: with_remedies(field, (remedies or field._remedies)._replace(**changes))
    )


_NESTS = Branch, tuple, dict


def nester(node: Any, numbers: Iterator[int] | None = None) -> Callable[[Sequence[Any]], Any]:
    """A function that puts leaves into plain dicts and tuples: the first, or the next `numbers`.

    `node` is a tree, or a nest of dicts and tuples, in which None stays None.
    """
    numbers = itertools.count() if numbers is None else numbers
    if isinstance(node, Branch):
        node = tuple(node.children.values()) if node.is_tuple else node.children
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
