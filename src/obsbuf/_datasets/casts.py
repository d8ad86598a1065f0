"""Casts a file's rows by the rules of contracts, with fixes that its reader can apply."""

import functools
import itertools
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from obsbuf._contract.faults import takes_whole_floats
from obsbuf._contract.field import Field, replaced
from obsbuf._contract.plan import Plan
from obsbuf._contract.tree import Branch, Node, join, walk
from obsbuf._datasets.columns import Column, Derived, pieces
from obsbuf._errors import DTypeError, ShapeError, StructureError
from obsbuf._memory.packing import Array, Spec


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


def padded_parts(role: str, tree: Node, given: Container[str]) -> dict[str, Callable[..., Any]]:
    """For each field of a `Padded` that is `given` as one column, what prepares its making."""
    return {
        join(path, name): functools.partial(_padder, path, node, number)
        for path, node in walk(tree, role)
        if isinstance(node, Branch) and node.padding and path in given
        for number, name in enumerate(node.children)
    }


def _padder(
    path: str, node: Branch, number: int, _: str, examples: list[Column], field: Field
) -> Callable[[Column], Column]:
    if len(examples) > 1:
        raise StructureError(path, "one source to pad", len(examples), "Pad each on its own.")
    plan = Plan(Branch({path: node}))
    plan.conform({path: np.zeros(*examples[0].item)}, ())

    def part(rows: Array) -> Array:
        return plan.conform({path: rows}, (len(rows),))[number]

    return functools.partial(Derived, part, Spec(field.shape, field.dtype))


def _plan(path: str, field: Field) -> Plan:
    return Plan(Branch({path: replaced(field, device=None)}))


def _or_rounding(column: Column, dtype: np.dtype[np.generic]) -> str:
    rounding = f", or lossy=True to round to the nearest {dtype}"
    values = next(pieces([column]), np.empty(0))
    if dtype != np.uint8 or not (known := values[np.isfinite(values)]).size:
        return rounding
    seen = f". Its first {len(values):,} rows hold values from {known.min():g} to {known.max():g}"
    return f"{seen}, which uint8 would ruin" if np.abs(known).max() <= 1 else rounding + seen
