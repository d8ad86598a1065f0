"""From an env's own space to the schema and the space of what a vector env returns."""

from typing import Any

import numpy as np
from gymnasium import spaces

from obsbuf._contract import axes
from obsbuf._contract.field import Field, replaced, with_remedies
from obsbuf._contract.remedies import SPACE, read_from
from obsbuf._contract.tree import Node


def channels_first(field: Field) -> Field:
    """The field that a vector env without `obs=` has for one of its env's space."""
    option = read_from("the space", "obs=").option
    field = with_remedies(field, field._remedies._replace(option=option))
    if field._names != ("H", "W", "C"):
        return field
    height, width, channels = field.shape
    return replaced(field, shape=axes.shape_text(("C", "H", "W"), (channels, height, width)))


def unnamed(field: Field) -> Field:
    """For a space's field that is never transposed, and that no argument can replace."""
    remedies = SPACE._replace(dtype=field._remedies.dtype)
    return with_remedies(Field(field.shape, field.dtype), remedies)


def conformed_space(node: Node, space: Any) -> spaces.Space[Any]:
    """The space of values of `space` once conformed. Where the two disagree, `node` decides."""
    if isinstance(node, Field):
        return _leaf_space(node, space)
    parts = getattr(space, "spaces", {})
    if isinstance(parts, tuple):
        parts = {str(i): part for i, part in enumerate(parts)}
    children = {key: conformed_space(child, parts.get(key)) for key, child in node.children.items()}
    # Given as pairs, since Dict would sort the keys of a dict.
    return spaces.Tuple(children.values()) if node.is_tuple else spaces.Dict(list(children.items()))


def _leaf_space(field: Field, space: Any) -> spaces.Space[Any]:
    shape, dtype = getattr(space, "shape", None), field.dtype
    layout = next((layout for layout in field._layouts if layout.shape == shape), None)
    if layout and shape == field.shape and not layout.moves_data and space.dtype == dtype:
        return space  # type: ignore[no-any-return]

    if dtype.kind == "f":
        least, most = -np.inf, np.inf
    else:
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    bounds = [np.full(field.shape, end, dtype) for end in (least, most)]
    if layout and isinstance(space, spaces.Box):
        for bound, given in zip(bounds, (space.low, space.high), strict=True):
            given = layout.arrange(given, field.shape)
            given = np.rint(given) if given.dtype.kind == "f" != dtype.kind else given
            wide = given.astype(np.float64)
            bound[...] = np.where(wide <= least, dtype.type(least), dtype.type(most))
            with np.errstate(over="ignore", invalid="ignore"):
                np.copyto(bound, given, "unsafe", where=(wide > least) & (wide < most))
    return spaces.Box(bounds[0], bounds[1], field.shape, dtype.type)
