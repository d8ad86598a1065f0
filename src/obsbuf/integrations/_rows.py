"""For frameworks that declare nothing: columns are sized by an example, and read by row."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from obsbuf._contract.field import Field
from obsbuf._contract.values import read_array
from obsbuf._core import native
from obsbuf._errors import ContractError, DTypeError, ShapeError, with_origin
from obsbuf._memory.limits import available_cores
from obsbuf._memory.packing import Array, Spec
from obsbuf._memory.pool import Pool

cached_field = functools.cache(Field)


def field_like(path: str, rows: Any) -> Field:
    """The field of one row of an array or a tensor."""
    array = read_array(rows, path)
    if not array.ndim:
        raise ShapeError(path, "a leading axis of rows", (), "Stack the rows.")
    try:
        return cached_field(tuple(array.shape[1:]), array.dtype)
    except DTypeError as error:
        raise DTypeError(path, error.expected, error.found, error.fix) from None


@contextlib.contextmanager
def set_by_first(what: str) -> Iterator[None]:
    """Errors advise changing a declaration, so say what stands for one here."""
    try:
        yield
    except ContractError as error:
        raise with_origin(error, f"The first {what} declares the keys, shapes and dtypes") from None


class Gatherer:
    """One native call for a whole batch, into pooled memory. It pickles without the pools."""

    def __init__(self) -> None:
        self._pool = functools.lru_cache(4)(Pool)
        self._threads = available_cores()

    def take(self, columns: Sequence[Array], rows: Array) -> list[Array]:
        """`column[rows]` for each C-contiguous, numeric column, given at least one int64 row."""
        specs = tuple(Spec((len(rows), *column.shape[1:]), column.dtype) for column in columns)
        targets = self._pool(specs).take()
        native.take_rows(targets, list(columns), rows, self._threads)
        return [target.view() for target in targets]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Gatherer, ()
