"""The declaration of one array."""

import contextlib
import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from obsbuf._contract import axes
from obsbuf._contract.remedies import DECLARED, Remedies
from obsbuf._device.names import parse_device
from obsbuf._errors import DTypeError, ShapeError, brief
from obsbuf._memory.packing import Shape
from obsbuf._pickling import State, read_state, versioned

# In the order of Dtype in _core/kernels.h.
DTYPES = (
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "float32", "float64"),
)
OPTIONS = ("source", "lossy", "device", "history", "finite")
_MAX_BYTES = 1 << 48


@dataclass(frozen=True, init=False, repr=False)
class Field:
    """One item's shape and dtype, and the conversions that may lead to them.

    Args:
        shape: `"C=3 H=64 W=64"`, `"9"`, `""` or a tuple, without the batch axis.
        dtype: A bool, integer or float type, by name or as a NumPy or torch dtype.
        source: The order in which the axes arrive, such as `"H W C=4"`.
        lossy: Allow rounding, beyond float64 to float32.
        device: Where values must be. With a device, `conform` returns tensors.
        history: The axis that stacks frames, or `(axis, frames)` if it joins them end to end.
        finite: Refuse NaN and infinity, which only floats can hold.
    """

    shape: Shape
    dtype: np.dtype[Any]
    source: str | None
    lossy: bool
    device: str | None
    history: str | tuple[str, int] | None
    finite: bool
    _names: axes.Names
    _layouts: tuple[axes.Layout, ...]
    _remedies = DECLARED  # not annotated, so that it is neither compared nor hashed
    _schema_class: ClassVar[Any]  # set by schema.py, which builds on this module

    def __init__(
        self,
        shape: str | Shape,
        dtype: Any,
        *,
        source: str | None = None,
        lossy: bool = False,
        device: Any = None,
        history: str | tuple[str, int] | None = None,
        finite: bool = False,
    ) -> None:
        names, sizes = axes.parse_shape(shape)
        for name, flag in (("lossy", lossy), ("finite", finite)):
            if not isinstance(flag, bool):
                raise DTypeError(name, "True or False", brief(flag), "Pass one of them.")
        vars(self).update(
            shape=sizes,
            dtype=_parse_dtype(dtype),
            _layouts=axes.layouts(names, sizes, source),
            source=None if source is None else " ".join(source.split()),
            lossy=lossy,
            device=None if device is None else parse_device(device),
            history=_parse_history(history, names, sizes),
            finite=finite,
            _names=names,
        )
        if math.prod(filter(None, sizes)) * self.dtype.itemsize > _MAX_BYTES:
            raise ShapeError("shape", "at most 2**48 bytes", brief(shape), "Check the sizes.")

    def check(self, value: object, batch: int | Shape | None = None) -> None:
        """As `Schema.check`, for a bare array."""
        self._schema.check(value, batch)

    def conform(self, value: object, batch: int | Shape | None = None) -> Any:
        """As `Schema.conform`, for a bare array."""
        return self._schema.conform(value, batch)

    def decode(self, value: Any, *, dtype: Any = None, channels_last: bool = False) -> Any:
        """As `Schema.decode`, for a bare tensor."""
        return self._schema.decode(value, dtype=dtype, channels_last=channels_last)

    def to_json(self) -> str:
        """As `Schema.to_json`."""
        return str(self._schema.to_json())

    @cached_property
    def stored(self) -> "Field":
        """The field of values that are conformed already."""
        try:
            return replaced(self, source=None)
        except ShapeError:  # its sizes fit both channel orders
            return replaced(self, source=axes.source_text(self._names, self.shape))

    @cached_property
    def _schema(self) -> Any:
        return self._schema_class(self)

    def __repr__(self) -> str:
        shape, dtype, *options = arguments(self).items()
        words = [repr(shape[1]), repr(dtype[1]), *(f"{name}={value!r}" for name, value in options)]
        return f"Field({', '.join(words)})"

    def __getstate__(self) -> State:
        return versioned(arguments(self) | {"remedies": own_remedies(self)})

    def __setstate__(self, state: State) -> None:
        state = read_state("Field", state)
        vars(self)["_remedies"] = DECLARED._replace(**state.pop("remedies"))
        Field.__init__(self, **state)


_ATTRIBUTES = [each.name for each in fields(Field)]


def arguments(field: Field) -> dict[str, Any]:
    """What `Field` needs to build it again, without the defaults."""
    options = {name: getattr(field, name) for name in OPTIONS}
    return {
        "shape": axes.shape_text(field._names, field.shape),
        "dtype": field.dtype.name,
        **{name: value for name, value in options.items() if value not in (None, False)},
    }


def replaced(field: Field, **changes: Any) -> Field:
    return with_remedies(Field(**arguments(field) | changes), field._remedies)


def with_remedies(field: Field, remedies: Remedies) -> Field:
    """An equal field, whose errors offer these."""
    if remedies == field._remedies:
        return field
    result = object.__new__(Field)
    vars(result).update({name: vars(field)[name] for name in _ATTRIBUTES})
    vars(result)["_remedies"] = remedies
    return result


def is_ambiguous(field: Field) -> bool:
    """Whether conforming a conformed value would transpose it again."""
    return field._layouts[0].moves_data


def own_remedies(field: Field) -> dict[str, str]:
    """Those that differ from a declared field's."""
    remedies = field._remedies._asdict()
    return {name: text for name, text in remedies.items() if text != getattr(DECLARED, name)}


def _parse_dtype(dtype: Any) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    if isinstance(dtype, np.dtype | type):
        with contextlib.suppress(TypeError):
            name = np.dtype(dtype).name
    if name not in DTYPES:
        fix = f"Choose one of: {', '.join(DTYPES)}."
        raise DTypeError("dtype", "a bool, integer or float type", brief(dtype), fix)
    return np.dtype(name)


def _parse_history(history: Any, names: axes.Names, sizes: Shape) -> str | tuple[str, int] | None:
    match history:
        case None:
            return None
        case str(axis) if axis in names:
            return axis
        case [str(axis), int(frames)] if axis in names and frames > 0:
            if sizes[names.index(axis)] % frames == 0:
                return axis, int(frames)
    expected = f"an axis of {axes.shape_text(names, sizes)!r}"
    fix = 'Write history="T", or history=("C", 4) if axis C holds 4 frames of equal size.'
    raise ShapeError("history", expected, brief(history), fix)
