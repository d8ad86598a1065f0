"""A tree of fields, compiled once and then run on many values."""

import itertools
from typing import Any

import numpy as np

from obsbuf._arguments import whole_number
from obsbuf._contract import faults
from obsbuf._contract.field import DTYPES, Field
from obsbuf._contract.reading import Piece, read
from obsbuf._contract.tree import Node, fields_of, nester, walk
from obsbuf._contract.values import quick_array
from obsbuf._core import native
from obsbuf._device.names import device_of, resolve_device
from obsbuf._device.tensors import dtype_name, to_host
from obsbuf._errors import DeviceError, DTypeError
from obsbuf._memory.packing import Array, Shape, Spec

MAX_BATCH_AXES = 8


class Plan:
    """Works on flat lists of leaves, one for each field; `nest` gives them their structure."""

    def __init__(self, tree: Node) -> None:
        self.tree = tree
        self.fields = fields_of(tree)
        self.nest = nester(tree, itertools.count())
        nodes = tuple(
            None
            if isinstance(node, Field)
            else (tuple(node.children), node.is_tuple, node.ignores_unknown)
            for _, node in walk(tree)
        )
        leaves = tuple(
            (DTYPES.index(field.dtype.name), field.lossy, field.shape, field._layouts)
            for field in self.fields.values()
        )
        self.native = native.Plan(nodes, leaves, np.ndarray, quick_array)

    def specs(self, batch: Shape) -> list[Spec]:
        return [Spec((*batch, *field.shape), field.dtype) for field in self.fields.values()]

    def check(self, value: object, batch: Shape) -> None:
        read(self.tree, value, batch, _check_piece)

    def conform(self, value: object, batch: Shape) -> list[Array]:
        """The value in new arrays."""
        leaves = [np.empty(*spec) for spec in self.specs(batch)]
        if not self.native.write(value, leaves, -1, False):
            targets = dict(zip(self.fields, leaves, strict=True))
            read(self.tree, value, batch, lambda piece: _write_piece(piece, targets[piece.path]))
        return leaves

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.tree,)


def batch_shape(batch: int | Shape | None) -> Shape:
    sizes = () if batch is None else batch if isinstance(batch, tuple | list) else (batch,)
    if len(sizes) > MAX_BATCH_AXES:
        raise ValueError(f"batch: expected at most {MAX_BATCH_AXES} axes, found {len(sizes)}.")
    return tuple(whole_number("batch", size, least=0) for size in sizes)


def arranged(piece: Piece) -> Any:
    """A view of the piece in its field's layout."""
    for layout in piece.field._layouts:
        if piece.array.shape == (*piece.batch, *layout.shape):
            return layout.arrange(piece.array, piece.field.shape)
    raise faults.shape_fault(piece)


def _write_piece(piece: Piece, leaf: Any) -> None:
    _cast(piece, leaf[(*piece.place, ...)], to_host(arranged(piece)))


def _cast(piece: Piece, target: Array, values: Array) -> None:
    if not native.copy(target, values, piece.field.lossy):
        raise faults.cast_fault(piece, values)


def _check_piece(piece: Piece) -> None:
    field, array = piece.field, piece.array
    if array.shape != (*piece.batch, *field.shape):
        raise faults.shape_fault(piece)
    if piece.untyped:
        _cast(piece, np.empty(array.shape, field.dtype), array)
    elif dtype_name(array) != field.dtype.name:
        fix = "Cast it, or call `conform`, which makes the casts that lose nothing."
        raise DTypeError(piece.path, field.dtype.name, dtype_name(array), fix)
    if field.device and device_of(array) != (device := resolve_device(field.device, piece.path)):
        fix = f'Move it with .to("{device}"), or call `conform`.'
        raise DeviceError(piece.path, device, device_of(array), fix)
