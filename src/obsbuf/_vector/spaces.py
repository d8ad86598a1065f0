"""From an env's own space to the schema and the space of what a vector env returns."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from obsbuf._contract import axes
from obsbuf._contract.field import Field, replaced, with_remedies
from obsbuf._contract.padding import values_of
from obsbuf._contract.remedies import SPACE, read_from
from obsbuf._contract.tree import Node, name_of

WRAP_THEM = "Wrap the envs so that they agree."
ARRAY_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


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


def leaves_of(own: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """For each leaf of the first space, in its order, that leaf of them all."""
    if not isinstance(own[0], spaces.Dict | spaces.Tuple):
        yield own
        return
    for key in keys_of(own[0]):
        yield from leaves_of([space[key] for space in own])


def widest(own: Sequence[Any], fix: str) -> Any:
    """The least space that holds those of all the envs, which may differ only in their bounds."""
    for env, space in enumerate(own):
        if form_of(space) != form_of(own[0]):
            expected = f"env 0's space {own[0]}, or one with other bounds"
            raise ValueError(f"env {env}: expected {expected}; found {space}. {fix}")
    return _union(own)


def batched(single: Any, own: Sequence[Any]) -> Any:
    """Each row has its own env's bounds, if Gymnasium can say so for that kind of space."""
    if any(space is not single and space != single for space in own):
        with contextlib.suppress(TypeError):
            return batch_differing_spaces(list(own))
    return batch_space(single, len(own))


def keys_of(space: Any) -> Any:
    return space.keys() if isinstance(space, spaces.Dict) else range(len(space))


def form_of(space: Any) -> object:
    """Equal for spaces that differ only in their bounds."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return isinstance(space, spaces.Dict), {key: form_of(space[key]) for key in keys_of(space)}
    kind = [isinstance(space, each) for each in ARRAY_SPACES]
    return kind, getattr(space, "shape", None), str(getattr(space, "dtype", None))


def _union(own: Sequence[Any]) -> Any:
    first = own[0]
    if all(space is first or space == first for space in own):
        return first
    if isinstance(first, spaces.Dict | spaces.Tuple):
        pairs = [(key, _union([space[key] for space in own])) for key in keys_of(first)]
        is_dict = isinstance(first, spaces.Dict)
        return spaces.Dict(pairs) if is_dict else spaces.Tuple(part for _, part in pairs)
    if isinstance(first, spaces.Box):
        low = functools.reduce(np.minimum, (space.low for space in own))
        high = functools.reduce(np.maximum, (space.high for space in own))
        return spaces.Box(np.asarray(low), np.asarray(high), first.shape, first.dtype)
    if isinstance(first, spaces.Discrete | spaces.MultiDiscrete):
        union, count = copy.deepcopy(first), "n" if isinstance(first, spaces.Discrete) else "nvec"
        union.start = np.min([space.start for space in own], axis=0)
        stop = np.max([space.start + getattr(space, count) for space in own], axis=0)
        setattr(union, count, stop - union.start)
        return union
    if all(isinstance(space, spaces.Text) for space in own):
        characters = "".join(sorted(set().union(*(space.character_set for space in own))))
        least, most = min(each.min_length for each in own), max(each.max_length for each in own)
        return spaces.Text(most, min_length=least, charset=characters)
    return first


def conformed_space(node: Node, space: Any) -> spaces.Space[Any]:
    """The space of values of `space` once conformed. Where the two disagree, `node` decides."""
    if isinstance(node, Field):
        return _leaf_space(node, space)
    parts = getattr(space, "spaces", {})
    if isinstance(parts, tuple):
        parts = {str(i): part for i, part in enumerate(parts)}
    parts = {name_of(key): part for key, part in parts.items()}
    children: dict[Any, Any] = {
        node.key(name): conformed_space(child, parts.get(name))
        for name, child in node.children.items()
    }
    if node.padding:
        children["length"] = spaces.Box(0, values_of(node).shape[0], (), np.int64)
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
