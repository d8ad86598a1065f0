"""Takes a value apart along a tree, and collects what is wrong with it.

The C core does the same for the usual kinds of value, and comes here when it meets any other.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from obsbuf._contract.field import Field
from obsbuf._contract.remedies import DECLARED, Remedies
from obsbuf._contract.tree import Branch, Node, fields_of, join
from obsbuf._contract.values import quick_array, read_array
from obsbuf._device.tensors import is_tensor
from obsbuf._errors import ContractError, ShapeError, StructureError, brief, together
from obsbuf._memory.packing import Shape


class Conformed:
    """A mapping that knows the layout of its arrays, so that none is transposed a second time."""

    _tree: Node


class FieldPart(NamedTuple):
    """The part of one field that one array holds. A per-env list gives a part for each env."""

    path: str
    field: Field
    place: Shape  # among the leading batch axes
    batch: Shape  # the batch axes that remain
    array: Any
    untyped: bool  # it was Python numbers, so its dtype says nothing
    borrowed: bool  # it is another library's memory, as `foreign_view` gives it


def read(tree: Node, value: object, batch: Shape, visit: Callable[[FieldPart], None]) -> None:
    """Call `visit` on every part, then raise the first fault of each field, `visit`'s included."""
    reader = _Reader(batch, visit)
    reader.descend(tree, value, "", ())
    if reader.faults:
        raise together(list(reader.faults.values()))


class _Reader:
    """A class, since a recursive closure is a cycle, and would keep large tensors alive."""

    def __init__(self, batch: Shape, visit: Callable[[FieldPart], None]) -> None:
        self._batch, self._visit = batch, visit
        self.faults: dict[str, ContractError] = {}

    def descend(self, node: Node, value: Any, path: str, place: Shape) -> None:
        rest = self._batch[len(place) :]
        try:
            if rest and isinstance(value, list) and not _is_whole(node, value):
                if len(value) != rest[0]:
                    fix = "A list holds one item for each place in the batch."
                    raise ShapeError(path, f"{rest[0]} items", f"a list of {len(value)}", fix)
                for i, item in enumerate(value):
                    self.descend(node, item, path, (*place, i))
            elif isinstance(node, Field):
                array = read_array(value, path)
                borrowed = is_tensor(array) and not is_tensor(value)
                self._visit(FieldPart(path, node, place, rest, array, _is_untyped(value), borrowed))
            else:
                self._descend_branch(node, value, path, place)
        except ContractError as error:
            self._note(error, place)

    def _descend_branch(self, node: Branch, value: Any, path: str, place: Shape) -> None:
        given = _children(node, value, path)
        for key, child in node.children.items():
            if key in given:
                self.descend(_as_held_by(value, key, child), given[key], join(path, key), place)
            else:
                self._note(_missing(join(path, key), child), place)
        for key in () if node.ignores_unknown else given:
            if key not in node.children:
                self._note(_unknown(path, key, node), place)

    def _note(self, error: ContractError, place: Shape) -> None:
        if place:
            error.fix += f" (Item {', '.join(map(str, place))} of the list.)"
        self.faults.setdefault(error.path, error.with_traceback(None))


def _as_held_by(container: object, key: str, node: Node) -> Node:
    if isinstance(container, Conformed) and isinstance(node, Field):
        own = container._tree.children.get(key) if isinstance(container._tree, Branch) else None
        if isinstance(own, Field) and (own._names, own.shape) == (node._names, node.shape):
            return node.stored
    return node


def _is_whole(node: Node, items: list[Any]) -> bool:
    return isinstance(node, Field) and quick_array(items) is not None


def _is_untyped(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_is_untyped, value))
    return type(value) in (bool, int, float)


def _children(node: Branch, value: Any, path: str) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if node.is_tuple and isinstance(value, tuple | list):
        keys = itertools.chain(node.children, map(str, itertools.count(len(node.children))))
        return dict(zip(keys, value, strict=False))
    expected = f"a tuple of {len(node.children)}" if node.is_tuple else "a dict"
    fix = f"Pass one with the parts {_keys(node.children)}."
    fix = fix if node.children else "Nothing is declared here: declare it, or leave it out."
    raise StructureError(path, expected, f"a {type(value).__name__}", fix)


def _missing(path: str, node: Node) -> StructureError:
    expected = f"a {node.dtype} value" if isinstance(node, Field) else _keys(node.children)
    remedies = _remedies_of(node)
    fix = remedies.either("add it", remedies.editing("remove it from"))
    return StructureError(path, expected, "no such key", fix)


def _unknown(path: str, key: object, node: Branch) -> StructureError:
    remedies = _remedies_of(node)
    add = "declare it" if remedies.ignore else remedies.editing("add it to")
    fix = remedies.either(add, "remove it", "" if node.is_tuple else remedies.ignore)
    found = f"the key {brief(key)}"
    return StructureError(join(path, str(key)), f"only {_keys(node.children)}", found, fix)


def _remedies_of(node: Node) -> Remedies:
    """The keys of a dict are the caller's own declaration only if all of its fields are."""
    found = [field._remedies for field in fields_of(node).values()]
    return min(found, key=lambda each: (bool(each.ignore), not each.declaration), default=DECLARED)


def _keys(mapping: Mapping[Any, Any]) -> str:
    return brief(list(itertools.islice(mapping, 30)))
