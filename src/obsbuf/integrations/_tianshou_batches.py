"""Walk, read and write the columns of a Tianshou `Batch`, whose keys may come and go."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tianshou.data import Batch
from tianshou.data.batch import create_value

from obsbuf._contract.field import DTYPES
from obsbuf._contract.nests import map_tree
from obsbuf._contract.tree import join
from obsbuf._device.tensors import to_host
from obsbuf._errors import DTypeError, ShapeError, StructureError, brief
from obsbuf._memory.packing import Array
from obsbuf.integrations._rows import conformed
from obsbuf.integrations._tianshou_columns import Column

Write = tuple[dict[str, Any], str, Any, Any]  # a Batch's keys, one of them, its column, new rows
NESTED = object()  # for the rows of a column that is a Batch
_is_batch = functools.partial(type.__instancecheck__, Batch)  # a protocol's `isinstance` is slow


def as_dicts(value: Any) -> Any:
    """Not by `map_tree`, whose calls for each leaf would add a tenth to `add`."""
    if _is_batch(value):
        return {
            k: as_dicts(part) if _is_batch(part) else part for k, part in value.__dict__.items()
        }
    return value


def map_columns(value: Any, change: Callable[[str, Any], Any]) -> Any:
    return map_tree(change, value, _children, "", _as_batch)


def take(column: Any, slots: Array, leaves: list[Array]) -> Any:
    """`leaves` are the observations at `slots`."""

    def rows(_: str, leaf: Any) -> Any:
        if isinstance(leaf, Column):
            return leaves[leaf.leaf]
        return leaf.take(slots, 0) if isinstance(leaf, np.ndarray) else leaf[slots].clone()

    return column.take(slots, 0) if type(column) is np.ndarray else map_columns(column, rows)


def has_null(value: Any) -> bool:
    if _is_batch(value):
        return any(map(has_null, value.values()))
    if value.dtype == object:
        return bool(Batch(value=value).hasnull())
    return (isinstance(value, torch.Tensor) or value.dtype.kind in "fc") and bool(
        (value != value).any()
    )


def list_writes(
    writes: list[Write], batch: Any, values: dict[str, Any], count: int, size: int, path: str
) -> bool:
    """Append what would store `values`, and return whether any column would be new.

    A key may come and go, and a column widens to hold its values.
    """
    columns, is_new = batch.__dict__, False
    is_closed = path.startswith("obs") and columns  # its schema deals with other keys
    for key in columns if is_closed else columns | values:
        column = old = columns.get(key)
        rows = values.get(key)
        if type(column) is Column:
            continue
        if type(rows) is type(column) is np.ndarray and (
            rows.dtype == column.dtype and rows.shape == (count, *column.shape[1:])
        ):
            writes.append((columns, key, column, rows))
            continue
        if column is None or (_is_batch(column) and not column.__dict__):
            if column is not None and (rows is None or (type(rows) is dict and not rows)):
                continue
            column = Batch() if isinstance(rows, dict) else _column(rows, size)
        if _is_batch(column):
            if not isinstance(rows, dict | None):
                fix = "Give a key the same kind of value in every step."
                raise StructureError(join(path, key), "a dict", brief(rows), fix)
            is_new |= list_writes(writes, column, rows or {}, count, size, join(path, key))
            rows = NESTED
        elif rows is None or (isinstance(rows, dict) and not rows):
            rows = None if column.dtype == object else 0
        else:
            column, rows = _fitted(column, rows, count, join(path, key))
        is_new |= column is not old
        writes.append((columns, key, column, rows))
    return is_new


def cast(path: str, array: Any, dtype: Any) -> Any:
    """By the rules of a field, if both types are numbers."""
    if array.dtype == dtype or not {array.dtype.name, dtype.name} <= {*DTYPES}:
        return array.astype(dtype, copy=False)
    return conformed(path, array, array.shape, dtype)


def _children(_: str, value: Any) -> dict[str, Any] | None:
    if type(value) is np.ndarray:
        return None
    return value.__dict__ if _is_batch(value) else value if isinstance(value, dict) else None


def _as_batch(parts: dict[str, Any]) -> Any:
    """Its constructor would convert a `Column`."""
    batch = Batch.__new__(Batch)
    batch.__dict__.update(parts)
    return batch


def _column(value: Any, size: int) -> Any:
    if isinstance(value, np.ndarray) and value.ndim and value.dtype != object:
        return np.zeros((size, *value.shape[1:]), value.dtype)  # takes memory only as it fills
    return create_value(value, size, stack=np.ndim(value) == 0)


def _fitted(column: Any, value: Any, count: int, path: str) -> tuple[Any, Any]:
    expected, found = (count, *column.shape[1:]), getattr(value, "shape", type(value).__name__)
    if found != expected:
        fix = "Give a key a row for each env, of the same shape in every step."
        raise ShapeError(path, expected, found, fix)
    if isinstance(column, torch.Tensor):
        value = torch.as_tensor(value, device=column.device).detach()
        wide = torch.promote_types(column.dtype, value.dtype)
        dtypes = {column.dtype, value.dtype} - {torch.bool}
        if len({dtype.is_floating_point for dtype in dtypes}) > 1:
            wide = torch.float64  # torch would squeeze the integers into the float, however narrow
            if column.dtype == torch.int64 and not column.to(wide).long().equal(column):
                exact = cast(path, to_host(value.to(wide)), np.dtype(np.int64))
                return column, torch.from_numpy(exact).to(column.device)
            if value.dtype == torch.int64:
                cast(path, to_host(value), np.dtype(np.float64))  # refuses what it would round
        return column.to(wide), value.to(wide)
    value = to_host(value) if isinstance(value, torch.Tensor) else value
    dtype = np.result_type(column.dtype, value.dtype)
    may_round = dtype.kind == "f" and value.dtype.name in ("int64", "uint64")
    try:
        column = cast(path, column, dtype)
    except DTypeError:  # a stored integer would be rounded, so the new value must fit as it is
        return column, cast(path, value, column.dtype)
    return column, cast(path, value, dtype) if may_round else value
