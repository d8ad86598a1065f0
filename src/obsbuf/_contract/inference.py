"""Reads a declaration out of a TypedDict, a Gymnasium space or an example."""

import sys
import types
import typing
from collections.abc import Mapping
from typing import Any

from obsbuf._contract import axes
from obsbuf._contract.field import Field, with_remedies
from obsbuf._contract.padding import padded_branch
from obsbuf._contract.remedies import DECLARED, read_from
from obsbuf._contract.values import declarable, read_array
from obsbuf._device.names import device_of
from obsbuf._errors import DTypeError, StructureError, brief
from obsbuf._memory.packing import Shape

_CHANNELS = (1, 3, 4)
_UNBOUNDED_TEXT = 512  # bytes, for a space that names no limit; every MiniGrid mission fits
_SCALARS: dict[object, str] = {bool: "bool", int: "int64", float: "float64"}


def expand(part: Any, *, history: bool) -> object:
    """One level of `part`: a field, or a dict or tuple of further parts."""
    if is_space(part):
        if (size := _text_bytes(part)) is not None:
            values = _described(Field((size,), "uint8"), "the space", False)
            return padded_branch(typing.cast(Field, values), is_text=True)
        return _described(_from_space(part, history), "the space", hasattr(part, "low"))
    if isinstance(part, type) or typing.get_origin(part) is not None:
        return _described(_from_annotation(part), "the annotation")
    if isinstance(part, Mapping | tuple):
        return part
    array = read_array(part, "")
    device = None if device_of(array) == "cpu" else device_of(array)
    return _described(
        _field(tuple(array.shape), str(declarable(array)), history, device), "the example"
    )


def _described(part: object, description: str, takes_any_dtype: bool = True) -> object:
    """Whoever gave a description can give a Field in its place."""
    if not isinstance(part, Field):
        return part
    remedies = read_from(description)._replace(option="declare it as {field}", batch=DECLARED.batch)
    return with_remedies(part, remedies if takes_any_dtype else remedies._replace(dtype=""))


def is_space(value: object) -> bool:
    gymnasium = sys.modules.get("gymnasium")
    return gymnasium is not None and isinstance(value, gymnasium.Space)


def _text_bytes(space: Any) -> int | None:
    """The longest UTF-8 of a Text space, or of another space of texts. None for any other space."""
    if getattr(getattr(space, "dtype", None), "kind", "") != "U" or space.shape:
        return None
    if not hasattr(space, "character_set"):
        return _UNBOUNDED_TEXT
    sizes = (len(character.encode(errors="replace")) for character in space.character_set)
    return int(space.max_length) * max(sizes, default=1)


def _from_space(space: Any, history: bool) -> object:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict | spaces.Tuple):
        return space.spaces
    if isinstance(space, spaces.Box):
        return _field(space.shape, str(space.dtype), history)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return Field(space.shape or (), space.dtype)
    fix = "Declare a Padded in its place, or wrap the env to give a padded Box or leave it out."
    raise StructureError("", "a space of fixed size", f"a {type(space).__name__} space", fix)


def _field(shape: Shape, dtype: str, history: bool, device: str | None = None) -> Field:
    names = _image_axes(shape) if dtype == "uint8" else None
    if history and dtype == "uint8" and len(shape) == 4:
        names = ("T", *(_image_axes(shape[1:]) or (None, None, None)))
    elif history and dtype == "uint8" and len(shape) == 3 and names != ("H", "W", "C"):
        names = ("T", "H", "W")
    if names is None:
        return Field(shape, dtype, device=device)
    stacked = "T" if "T" in names else None
    return Field(axes.shape_text(names, shape), dtype, device=device, history=stacked)


def _image_axes(shape: Shape) -> axes.Names | None:
    if len(shape) != 3 or (shape[0] in _CHANNELS) == (shape[2] in _CHANNELS):
        return None
    return ("C", "H", "W") if shape[0] in _CHANNELS else ("H", "W", "C")


def _from_annotation(hint: Any) -> object:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Annotated, typing.Required):
        return _from_annotation(parts[0])
    if origin is tuple and ... not in parts:
        return parts
    if isinstance(hint, type) and hasattr(hint, "__optional_keys__"):
        return _from_typed_dict(hint)
    if hasattr(hint, "dim_str"):
        return Field(hint.dim_str, _one_dtype(hint))
    if origin is None and hint in _SCALARS:
        return Field((), _SCALARS[hint])
    if origin in (typing.Union, types.UnionType):
        # Float32[np.ndarray | Tensor, "3"] becomes a union of two annotations that agree.
        fields = {_from_annotation(part) for part in parts if hasattr(part, "dim_str")}
        if len(fields) == 1 and all(hasattr(part, "dim_str") for part in parts):
            return fields.pop()
    fix = 'Annotate it as in Float32[np.ndarray, "38"]; every field is present in every value.'
    raise StructureError("", "a jaxtyping annotation or a TypedDict", brief(hint), fix)


def _from_typed_dict(hint: Any) -> dict[str, Any]:
    try:
        hints = typing.get_type_hints(hint, include_extras=True)
    except NameError as error:
        fix = "Define that name at the top level of the module that defines the TypedDict."
        raise StructureError("", "annotations that resolve", error, fix) from None
    for key in hint.__optional_keys__:
        if typing.get_origin(hints[key]) is not typing.Required:
            hints[key] = typing.NotRequired[hints[key]]
    return hints


def _one_dtype(hint: Any) -> str:
    names = hint.dtypes if isinstance(hint.dtypes, tuple) else ()
    if len(distinct := {str(name).rstrip("_") for name in names}) != 1:  # bool is also bool_
        fix = "Use an annotation such as Float32 or UInt8."
        raise DTypeError("", "one dtype", hint.__name__, fix)
    return distinct.pop()
