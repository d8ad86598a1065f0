"""Takes a value apart along a tree, and collects what is wrong with it.

The C core does the same for the usual kinds of value, and comes here when it meets any other.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.padding import pad, values_of
from obsbuf._contract.remedies import DECLARED, Remedies
from obsbuf._contract.tree import Branch, Node, fields_of, join, keys_by_name, keys_of, name_of
from obsbuf._contract.values import is_untyped, quick_array, read_array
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
    most: int | None = None  # for the length of a `Padded`, the largest


def read(
    tree: Node,
    value: object,
    batch: Shape,
    visit: Callable[[FieldPart], None],
    *,
    converts: bool = False,
) -> None:
    """Call `visit` on every part, then raise the first fault of each field, `visit`'s included.

    With `converts`, a `Padded` is padded, and a tuple or a number is the array that it must mean.
    """
    reader = _Reader(batch, visit, converts)
    reader.descend(tree, value, "", ())
    if reader.faults:
        raise together(list(reader.faults.values()))


class _Reader:
    """A class, since a recursive closure is a cycle, and would keep large tensors alive."""

    def __init__(self, batch: Shape, visit: Callable[[FieldPart], None], converts: bool) -> None:
        self._batch, self._visit, self._converts = batch, visit, converts
        self.faults: dict[str, ContractError] = {}

    def descend(
        self, node: Node, value: Any, path: str, place: Shape, most: int | None = None
    ) -> None:
        rest = self._batch[len(place) :]
        if self._converts and _is_sequence_for(node, value, rest):
            value = list(value)
        try:
            if rest and isinstance(value, list) and not _is_whole(node, value):
                if len(value) != rest[0]:
                    fix = "A list holds one item for each place in the batch."
                    raise ShapeError(path, f"{rest[0]} items", f"a list of {len(value)}", fix)
                for i, item in enumerate(value):
                    self.descend(node, item, path, (*place, i), most)
            elif isinstance(node, Field):
                array = self._array(node, value, path, rest)
                borrowed = is_tensor(array) and not is_tensor(value)
                self._visit(
                    FieldPart(path, node, place, rest, array, is_untyped(value), borrowed, most)
                )
            elif node.padding and self._converts and not isinstance(value, Mapping):
                arrays = pad(node, value, rest, path)
                for (name, field), array in zip(fields_of(node).items(), arrays, strict=True):
                    self._visit(
                        FieldPart(join(path, name), field, place, rest, array, False, False)
                    )
            else:
                self._descend_branch(node, value, path, place)
        except ContractError as error:
            self._note(error, place)

    def _array(self, field: Field, value: Any, path: str, rest: Shape) -> Any:
        if isinstance(value, tuple) and not self._converts:
            fix = "Here a tuple is structure, not a row of values: pass list(value)."
            raise StructureError(path, "an array", "a tuple", fix)
        array = read_array(value, path)
        if self._converts and not (rest or array.ndim) and _holds_one_number(field):
            return array.reshape(field.shape)
        return array

    def _descend_branch(self, node: Branch, value: Any, path: str, place: Shape) -> None:
        if self._converts and _reads_both_ways(node, value, self._batch[len(place) :]):
            fix = "Pass a list with a tuple for each item of the batch, or a tuple of lists."
            raise StructureError(path, "tuples with one reading", "a square of tuples", fix)
        given = _children(node, value, path)
        keys = keys_by_name(given)
        for name, child in node.children.items():
            if name in keys or name in given:
                most = values_of(node).shape[0] if node.padding and name == "length" else None
                part = given[keys.get(name, name)]
                self.descend(_as_held_by(value, name, child), part, join(path, name), place, most)
            else:
                self._note(_missing(join(path, name), child), place)
        for key in () if node.ignores_unknown else keys_of(given):
            name = key if type(key) is str else name_of(key)
            if name not in node.children or keys[name] != key:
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
    return (
        isinstance(node, Field) and not _holds_one_number(node) and quick_array(items) is not None
    )


def _holds_one_number(field: Field) -> bool:
    """As one of shape (1,) does."""
    return bool(field.shape) and math.prod(field.shape) == 1


def _is_sequence_for(node: Node, value: object, batch: Shape) -> bool:
    """Whether the value means there what a list of its items would."""
    if isinstance(node, Field):
        return isinstance(value, tuple)
    if node.padding and batch and isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "OUT"  # ragged arrays, or texts
    return isinstance(value, tuple) and bool(node.padding or (batch and not node.is_tuple))


def _reads_both_ways(node: Branch, value: object, batch: Shape) -> bool:
    """Whether its tuples could be the fields' rows, and could also be the batch's items."""
    size = len(node.children)
    return (
        node.is_tuple
        and "0" in node.children  # the arguments of a call have names, and one reading
        and isinstance(value, tuple)
        and batch[:1] == (len(value),) == (size,) != (1,)
        and all(isinstance(part, tuple | list) and len(part) == size for part in value)
        and any(map(_is_sequence_for, node.children.values(), value, itertools.repeat(batch)))
    )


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
