"""Infos on their way from an env to Gymnasium's dict of arrays and masks."""

from typing import Any

import numpy as np

from obsbuf._core import native
from obsbuf._memory.packing import Array
from obsbuf._vector.codec import Codec

_PLAIN = frozenset({bool, int, float, str, type(None)})
_NUMBERS = frozenset({bool, int, float})
_is_dict = dict.__instancecheck__


def freeze(value: Any, codec: Codec) -> Any:
    """A snapshot that `marshal` can write. Only what is not numbers or text gets pickled."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, dict) and _PLAIN.issuperset(map(type, value)):
        return {key: freeze(item, codec) for key, item in value.items()}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        return value.dtype.str, value.shape if kind is np.ndarray else None, value.tobytes()
    return codec.dumps(value)


def thaw(frozen: Any, codec: Codec) -> Any:
    kind = type(frozen)
    if kind in _PLAIN:
        return frozen
    if kind is dict:
        return {key: thaw(item, codec) for key, item in frozen.items()}
    if kind is tuple:
        dtype, shape, data = frozen
        flat = np.frombuffer(data, dtype)
        return flat[0] if shape is None else flat.reshape(shape).copy()
    return codec.loads(frozen)


def merge(infos: list[tuple[int, dict[Any, Any]]], size: int) -> dict[Any, Any]:
    """Join (row, info) pairs as Gymnasium does, but never change a value to fit another's type.

    They must come in the order of their rows.
    """
    columns: dict[Any, dict[int, Any]] = {}
    for row, info in infos:
        for key, value in info.items():
            columns.setdefault(key, {})[row] = value

    merged: dict[Any, Any] = {}
    for key, column in columns.items():
        if key == "final_obs":
            merged[key] = _objects(column, size)
        elif all(map(_is_dict, column.values())):
            merged[key] = merge(list(column.items()), size) if any(column.values()) else {}
        else:
            merged[key] = _column(column, size)
        merged[f"_{key}"] = mask = np.zeros(size, bool)
        for rows in column if len(column) < size else (...,):  # sooner than one fancy index
            mask[rows] = True
    return merged


def _rows(column: dict[int, Any], size: int) -> Any:
    return ... if len(column) == size else list(column)


def _column(column: dict[int, Any], size: int) -> Array:
    values = list(column.values())
    kinds = set(map(type, values))
    if len(kinds) == 1 and (values[0].__class__ in _NUMBERS or isinstance(values[0], np.number)):
        array = np.zeros(size, type(values[0]))
        try:
            array[_rows(column, size)] = values
        except OverflowError:
            return _objects(column, size)
        return array
    if kinds == {np.bool_} or not all(
        kind in _NUMBERS or issubclass(kind, np.ndarray | np.number | np.bool_) for kind in kinds
    ):
        return _objects(column, size)

    rows = [np.asarray(value) for value in values]
    dtypes = {row.dtype for row in rows}
    if len({row.shape for row in rows}) > 1 or (
        len(dtypes) > 1 and any(dtype.kind not in "biuf" or dtype.itemsize > 8 for dtype in dtypes)
    ):
        return _objects(column, size)
    array = np.zeros((size, *rows[0].shape), np.result_type(*dtypes))
    for at, row in zip(column, rows, strict=True):
        if len(dtypes) == 1:
            array[at] = row
        elif not native.copy(array[at, ...], row, False):
            return _objects(column, size)
    return array


def _objects(column: dict[int, Any], size: int) -> Array:
    array = np.empty(size, object)  # of None
    for row, value in column.items():
        array[row] = value
    return array
