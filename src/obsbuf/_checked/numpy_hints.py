"""Puts the arguments of `np.ndarray[shape, dtype]` in jaxtyping's terms.

NumPy takes anything in those brackets, so what has no meaning to a type checker asks nothing here.
"""

import itertools
import re
from collections.abc import Callable
from typing import Any, Literal, Unpack, get_args, get_origin

import numpy as np

from obsbuf._checked.generics import class_of, is_unpacked

Options = Callable[[Any], list[Any]]  # what a hint may stand for

_FAMILIES = {
    bool: np.bool_,
    int: np.integer,
    float: np.floating,
    complex: np.complexfloating,
    str: np.str_,
    bytes: np.bytes_,
}
_STRUCTURED = re.compile(r"[\[{|]")  # such a dtype is named by its fields, or as |V8


def shapes_in(hint: Any, options: Options) -> list[str]:
    """The shapes that fit: `tuple[int, Literal[3, 4]]` gives "_ 3" and "_ 4"."""
    shapes: list[str] = []
    for each in options(hint):
        if class_of(each) is not tuple or not hasattr(each, "__args__") or ... in get_args(each):
            return ["..."]
        axes = [_sizes(axis, options) for axis in get_args(each)]
        shapes += map(" ".join, itertools.product(*axes))
    return list(dict.fromkeys(shapes))


def dtypes_in(hint: Any, options: Options) -> tuple[tuple[Any, ...] | None, str]:
    """The names of the dtypes that fit, or None for all, and what to call them."""
    scalars = []
    for each in options(hint):
        is_wrapped = class_of(each) is np.dtype and get_args(each)
        scalars += options(get_args(each)[0]) if is_wrapped else [each]
    kinds = [_scalar_class(class_of(each)) for each in scalars]
    if np.generic in kinds:
        return None, ""
    known = {*np.sctypeDict.values()}
    equals = [np.dtype(kind) for kind in kinds if kind in known]  # longlong is int64
    fitting = {each for each in known if issubclass(each, (*kinds,)) or np.dtype(each) in equals}
    names = sorted(each.__name__ for each in {*fitting, *kinds})
    structured = [_STRUCTURED] if np.void in fitting else []
    return (*names, *structured), " | ".join(kind.__name__ for kind in kinds)


def _sizes(hint: Any, options: Options) -> list[str]:
    if is_unpacked(hint):
        inner = get_args(hint)[0] if get_origin(hint) is Unpack else hint
        return shapes_in(inner, options)
    sizes = [
        size
        for each in options(hint)
        for size in (get_args(each) if class_of(each) is Literal else [each])
    ]
    return [*map(str, sizes)] if all(type(size) is int and size >= 0 for size in sizes) else ["_"]


def _scalar_class(hint: Any) -> type:
    if not isinstance(hint, type) or hint is np.dtype:
        return np.generic
    if issubclass(hint, np.dtype):  # such as np.dtypes.StringDType
        return getattr(hint, "type", None) or np.generic
    return hint if issubclass(hint, np.generic) else _FAMILIES.get(hint, np.generic)
