"""Casts a file's rows by the rules of contracts, with fixes that its reader can apply."""

import itertools
from collections.abc import Callable

import numpy as np

from obsbuf._contract.faults import takes_whole_floats
from obsbuf._contract.field import Field, replaced
from obsbuf._contract.plan import Plan
from obsbuf._contract.tree import Branch
from obsbuf._datasets.columns import Column, pieces
from obsbuf._errors import DTypeError, ShapeError
from obsbuf._memory.packing import Array


def conformed(path: str, field: Field, fix: str = "") -> Callable[[Array], Array]:
    """Gives rows a field's layout and dtype. `fix` is for a field that no user declared."""
    plan = _plan(path, field)

    def conform(rows: Array) -> Array:
        try:
            return plan.conform({path: rows}, (len(rows),))[0]
        except DTypeError as error:
            wider = f'Declare a dtype that holds it, such as "{rows.dtype}".'
            if field.finite and not np.isfinite(rows).all():
                wider = "Repair that value, or drop finite=True if it is meant."
            raise DTypeError(path, error.expected, error.found, fix or wider) from None

    return conform


def check_fit(path: str, field: Field, column: Column) -> None:
    """Raises whatever does not depend on the values. Some are read to word the fix.

    Floats that must be whole seldom are, so the first of them are tried too.
    """
    shape, dtype = column.item
    try:
        _plan(path, field).conform({path: np.zeros(shape, dtype)}, ())
        if dtype.kind == "f" and takes_whole_floats(field):
            for rows in itertools.islice(pieces([column]), 1):
                _plan(path, field).conform({path: rows}, (len(rows),))
    except ShapeError as error:
        is_of_axes = "source=" in error.fix or sorted(shape) == sorted(field.shape)
        fix = error.fix if is_of_axes else "Declare that shape; nothing is reshaped or broadcast."
        raise ShapeError(path, error.expected, error.found, fix) from None
    except DTypeError as error:
        fix = f'Declare "{dtype}"{_or_rounding(column, field.dtype)}.'
        raise DTypeError(path, error.expected, error.found, fix) from None


def _plan(path: str, field: Field) -> Plan:
    return Plan(Branch({path: replaced(field, device=None)}))


def _or_rounding(column: Column, dtype: np.dtype[np.generic]) -> str:
    rounding = f", or lossy=True to round to the nearest {dtype}"
    values = next(pieces([column]), np.empty(0))
    if dtype != np.uint8 or not (known := values[np.isfinite(values)]).size:
        return rounding
    seen = f". Its first {len(values):,} rows hold values from {known.min():g} to {known.max():g}"
    return f"{seen}, which uint8 would ruin" if np.abs(known).max() <= 1 else rounding + seen
