"""A batch of structured values, as one array for each field."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, SupportsIndex

import numpy as np

from obsbuf._arguments import flag
from obsbuf._contract.field import Field, is_ambiguous, replaced
from obsbuf._contract.placement import conform_onto
from obsbuf._contract.plan import batch_shape
from obsbuf._contract.reading import Conformed
from obsbuf._contract.schema import Schema, as_schema
from obsbuf._contract.tree import Branch, Node, fields_of, join, map_fields, walk
from obsbuf._device.names import device_of, resolve_device
from obsbuf._device.tensors import indexable, is_tensor, to_host, viewed_like
from obsbuf._device.transfer import upload
from obsbuf._memory.blocks import SharedBlock, shared_block
from obsbuf._memory.limits import require_memory
from obsbuf._memory.packing import Array, Packing, Shape
from obsbuf._pickling import State, read_state, versioned


class ArrayDict(Mapping[str, Any], Conformed):
    """A mapping from keys to arrays that also indexes along its batch axes like an array.

    Whatever is assigned is conformed to the schema first; an assignment that is refused changes
    nothing. Make one with `ArrayDict.zeros`.
    """

    _schema: Schema
    _batch_shape: Shape
    _leaves: list[Any]  # arrays, or tensors after `to`
    _block: SharedBlock | None  # the one owner of the shared memory that the leaves view

    def __init__(self) -> None:
        raise TypeError("Make an ArrayDict with ArrayDict.zeros(schema, batch).")

    @classmethod
    def zeros(
        cls, schema: Any, batch: int | Shape | None = None, *, shared: bool = False
    ) -> "ArrayDict":
        """Allocate NumPy arrays. With `shared`, the result and its views pickle as handles."""
        schema, shape = as_schema(schema), batch_shape(batch)
        specs = schema._plan.specs(shape)
        sizes = {path: spec.nbytes for path, spec in zip(schema.fields, specs, strict=True)}
        require_memory("The ArrayDict", sizes, "Lower the batch size, or declare smaller fields.")
        if not flag("shared", shared):
            return assemble(schema, shape, [np.zeros(*spec) for spec in specs])
        packing = Packing(specs)
        block = shared_block(packing.nbytes)
        return assemble(schema, shape, packing.views(_bytes_of(block)), block)

    @property
    def schema(self) -> Schema:
        return self._schema

    @property
    def batch_shape(self) -> Shape:
        return self._batch_shape

    def to(self, device: Any) -> Any:
        """The same values as tensors on `device`, in one copy. On the CPU they are views."""
        device = resolve_device(device)
        leaves = self._leaves
        if leaves and is_tensor(leaves[0]):
            leaves = [leaf.to(device) for leaf in leaves]
        else:
            leaves = upload(dict(zip(self._schema.fields, leaves, strict=True)), device)
        tree = map_fields(self._schema._tree, lambda field: replaced(field, device=device))
        return _value(Schema(tree), self._batch_shape, leaves, None)

    def __getitem__(self, key: Any) -> Any:
        """A field or a nested part by its key or path; otherwise, items along the batch axes."""
        if isinstance(key, str):
            node, leaves = self._part(key)
            if isinstance(node, Field):
                return leaves[0]
            return assemble(Schema(node), self._batch_shape, leaves, self._block)
        index, shape = self._select(key)
        leaves = [viewed_like(indexable(leaf)[index], leaf) for leaf in self._leaves]
        are_views = all(part is None or isinstance(part, int | slice) for part in index[:-1])
        return _value(self._schema, shape, leaves, self._block if are_views else None)

    def __setitem__(self, key: Any, value: object) -> None:
        schema, leaves = self._schema, self._leaves
        if isinstance(key, str):
            node, leaves = self._part(key)
            parent, _, name = key.rpartition("/")
            if name == "length" and getattr(dict(walk(schema._tree)).get(parent), "padding", None):
                self[parent or ...] = {"values": self[join(parent, "values")], "length": value}
                return  # only the whole `Padded` knows which lengths it may have
            schema, key = as_schema(node), ...
        if (
            isinstance(schema._tree, Field)
            and is_ambiguous(schema._tree)
            and _views(value, *leaves)
        ):
            schema = schema.stored  # as in `block[key] += 1`, which assigns the field to itself
        on_host, batch = bool(leaves) and isinstance(leaves[0], np.ndarray), self._batch_shape
        is_row = type(key) is int and len(batch) > 0 and 0 <= key < batch[0]
        if on_host and (is_row or _is_everything(key)):
            plan = schema._plan if len(batch) > is_row else schema._item_plan
            plan.write(value, leaves, key if is_row else None, atomic=True)
            return
        index, shape = self._select(key)
        plan = schema._plan if shape else schema._item_plan
        devices = [None if on_host else device_of(leaf) for leaf in leaves]
        for leaf, new in zip(leaves, conform_onto(plan, value, shape, devices), strict=True):
            indexable(leaf)[index] = indexable(new)

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_") and name in self:
            raise AttributeError(f"{name} is a key of this ArrayDict: assign to [{name!r}].")
        if name in ("batch", "shared"):
            raise AttributeError(f"{name} cannot change: pass {name}= to ArrayDict.zeros.")
        super().__setattr__(name, value)

    def __iter__(self) -> Iterator[str]:
        tree = self._schema._tree
        return iter(tree.children if isinstance(tree, Branch) else [""])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and super().__contains__(key)

    __eq__ = object.__eq__  # Mapping's would ask for the truth of an array
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        shared = ", shared" if self._block else ""
        return f"<ArrayDict of {self._schema!r}, batch={self._batch_shape}{shared}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "ArrayDict":
        leaves = [leaf.clone() if is_tensor(leaf) else leaf.copy() for leaf in self._leaves]
        return assemble(self._schema, self._batch_shape, leaves)

    def __getstate__(self) -> State:
        leaves = dict(zip(self._schema.fields, self._leaves, strict=True))
        return versioned({"schema": self._schema, "batch": self._batch_shape, "leaves": leaves})

    def __setstate__(self, state: State) -> None:
        state = read_state("ArrayDict", state)
        leaves = [state["leaves"][path] for path in state["schema"].fields]
        vars(self).update(vars(assemble(state["schema"], state["batch"], leaves)))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if self._block is None:
            return super().__reduce_ex__(protocol)
        start = _bytes_of(self._block).ctypes.data
        places = [(leaf.size and leaf.ctypes.data - start, leaf.strides) for leaf in self._leaves]
        return _attach, (self._schema, self._batch_shape, self._block, places)

    def _part(self, path: str) -> tuple[Node, list[Any]]:
        first = 0
        for place, node in walk(self._schema._tree):
            if place == path and (path or isinstance(node, Field)):
                return node, self._leaves[first : first + len(fields_of(node))]
            first += isinstance(node, Field)
        raise KeyError(path)

    def _select(self, key: Any) -> tuple[tuple[Any, ...], Shape]:
        """An index that leaves each field's own axes alone, and the batch shape that it gives."""
        parts = [_plain_index(part) for part in (key if isinstance(key, tuple) else (key,))]
        shape = np.broadcast_to(False, self._batch_shape)[tuple(parts)].shape
        for at, part in enumerate(parts):
            if part is ...:
                used = sum(_axes_taken(other) for other in parts)
                parts[at : at + 1] = [slice(None)] * (len(self._batch_shape) - used)
                break
        return (*parts, ...), shape


def assemble(
    schema: Schema, batch: Shape, leaves: list[Any], block: SharedBlock | None = None
) -> ArrayDict:
    result = object.__new__(ArrayDict)
    state = result.__dict__  # past `__setattr__`
    state["_schema"], state["_batch_shape"], state["_leaves"] = schema, batch, leaves
    state["_tree"], state["_block"] = schema._tree, block
    return result


def _value(schema: Schema, batch: Shape, leaves: list[Any], block: SharedBlock | None) -> Any:
    """A lone field's values are bare arrays."""
    return leaves[0] if isinstance(schema._tree, Field) else assemble(schema, batch, leaves, block)


def _attach(
    schema: Schema, batch: Shape, block: SharedBlock, places: list[tuple[int, Shape]]
) -> ArrayDict:
    root = _bytes_of(block)
    leaves: list[Array] = [
        np.ndarray(shape, dtype, root, *place) if math.prod(shape) else np.empty(shape, dtype)
        for (shape, dtype), place in zip(schema._plan.specs(batch), places, strict=True)
    ]
    return assemble(schema, batch, leaves, block)


def _bytes_of(block: SharedBlock) -> Array:
    return np.frombuffer(block.mapping, np.uint8)


def _views(value: object, leaf: Any) -> bool:
    if isinstance(value, np.ndarray) and isinstance(leaf, np.ndarray):
        return np.may_share_memory(value, leaf)
    return value is leaf


def _is_everything(key: object) -> bool:
    return key is ... or (isinstance(key, slice) and key == slice(None))


def _plain_index(part: Any) -> Any:
    if part is None or part is ... or isinstance(part, slice):
        return part
    array = to_host(part) if is_tensor(part) else np.asarray(part, None if np.size(part) else int)
    return int(array) if array.ndim == 0 and array.dtype.kind in "iu" else array


def _axes_taken(part: Any) -> int:
    if isinstance(part, np.ndarray) and part.dtype == np.bool_:
        return part.ndim
    return part is not None and part is not ...
