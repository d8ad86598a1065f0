"""For frameworks that declare nothing: columns are sized by an example, and read by row."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from obsbuf._arguments import whole_number
from obsbuf._contract.field import Field, with_remedies
from obsbuf._contract.plan import fixed_plan
from obsbuf._contract.remedies import Remedies, read_from
from obsbuf._contract.values import read_array
from obsbuf._core import native
from obsbuf._device.outgoing import allocator
from obsbuf._errors import DTypeError, ShapeError
from obsbuf._memory.limits import available_cores
from obsbuf._memory.packing import Array, Shape, Spec


def set_by_first(what: str, argument: str = "") -> Remedies:
    """For fields like the first value that arrived, unless an `argument` declares them."""
    note = f"The first {what} declares the keys, shapes and dtypes."
    return read_from(f"the first {what}", argument, note)


def row_count(name: str, value: Any) -> int:
    """A capacity, which scripts often write as 1e6."""
    is_whole = isinstance(value, float) and value.is_integer()
    return whole_number(name, int(value) if is_whole else value, least=1)


@functools.cache
def cached_field(shape: Shape, dtype: Any, remedies: Remedies) -> Field:
    return with_remedies(Field(shape, dtype), remedies)


def conformed(path: str, value: Any, shape: Shape, dtype: Any) -> Array:
    """`value` as such an array, by the rules of a field that the caller cannot change."""
    return fixed_plan(path, shape, dtype).conform((value,), ())[0]


def field_like(path: str, rows: Any, remedies: Remedies) -> Field:
    """The field of one row of an array or a tensor."""
    array = read_array(rows, path)
    if not array.ndim:
        raise ShapeError(path, "a leading axis of rows", (), "Stack the rows.")
    try:
        return cached_field(tuple(array.shape[1:]), array.dtype, remedies)
    except DTypeError as error:  # such as bfloat16
        raise DTypeError(path, "a dtype of NumPy's", error.found, "Pass value.float().") from None


def gatherer(device: str | None) -> Callable[[Mapping[str, Array], Array], list[Any]]:
    """A function that gives `column[rows]` for each column, in one native call.

    The columns are C-contiguous and numeric, and there is at least one int64 row.
    """
    threads = available_cores()
    transfer = allocator(
        lambda count, *columns: {
            path: Spec((count, *shape[1:]), dtype) for path, shape, dtype in columns
        },
        device,
    )

    def gather(columns: Mapping[str, Array], rows: Array) -> list[Any]:
        layout = [(path, column.shape, column.dtype) for path, column in columns.items()]
        return transfer(len(rows), *layout).fetch(
            native.take_rows, list(columns.values()), rows, threads
        )

    return gather
