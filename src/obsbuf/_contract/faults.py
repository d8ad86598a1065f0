"""Words the error for a part that does not fit, with the likeliest fix that its caller has."""

from typing import Any

import numpy as np

from obsbuf._contract import axes
from obsbuf._contract.field import DTYPES, Field, replaced
from obsbuf._contract.padding import length_fault, outside
from obsbuf._contract.reading import FieldPart
from obsbuf._contract.remedies import FIXED, Remedies
from obsbuf._contract.values import declarable, quick_array
from obsbuf._core import native
from obsbuf._device.tensors import dtype_name, is_tensor, numpy_name, to_host
from obsbuf._errors import ContractError, DTypeError, ShapeError
from obsbuf._memory.packing import Array, Shape


def shape_fault(part: FieldPart) -> ShapeError:
    found = tuple(part.array.shape)
    expected = (*part.batch, *part.field.shape)
    return ShapeError(part.path, expected, found, _shape_fix(part, found))


def _shape_fix(part: FieldPart, found: Shape) -> str:
    field, batch, remedies = part.field, part.batch, part.field._remedies
    names, sizes, lead = field._names, field.shape, len(batch)
    item, count = found[lead:], " x ".join(map(str, batch))
    for layout in field._layouts:
        if found == (*batch, *layout.shape):  # only `check` refuses this
            fix = "`conform` converts it"
            if sorted(layout.shape) == sorted(sizes) and -1 not in layout.order:
                verb = "permute" if is_tensor(part.array) else "transpose"
                fix += f", as does {verb}{(*range(lead), *(lead + i for i in layout.order))}"
            return f"{fix}."
    shapes = [layout.shape for layout in field._layouts]
    if batch and item in shapes and len(found) >= lead:
        return f"Give one item for each of {count}; nothing is broadcast."
    if batch and found in shapes:
        hint = "pass [value]" if batch == (1,) else f"stack {count} of them"
        return f"That is one item without the batch axis: {hint}."
    if not batch and found[1:] in shapes:
        first = f"That is a batch of {found[0]}: pass one item"
        return remedies.either(first, remedies.batch.format(found[0]))

    if "C" in names and found[:lead] == batch:
        channels = names.index("C")
        for order in filter(None, (tuple(range(len(sizes))), axes.other_channel_order(names))):
            at = order.index(channels)
            before, after = ([sizes[i] for i in part] for part in (order[:at], order[at + 1 :]))
            source, rest = axes.source_text(names, sizes, order).split(), ", :" * len(after)
            if sizes[channels] == 3 and item == (*before, 4, *after):
                source[at] = "C=4"
                way = _option(field, "source", " ".join(source)) or f"pass value[..., :3{rest}]"
                return f"To drop alpha, {way}."
            if sizes[channels] > 1 and item in ((*before, 1, *after), (*before, *after)):
                first = "A grey image is not repeated: send every channel"
                return remedies.either(first, remedies.editing("have one channel in"))
            if item == (*before, *after):
                del source[at]
                way = _option(field, "source", " ".join(source)) or f"pass value[..., None{rest}]"
                return f"To add the channel axis, {way}."
    if found[:lead] == batch and sorted(item) == sorted(sizes):
        if any(names):
            way = remedies.option and "name that order with a Field's source="
            return remedies.either("Its axes are in another order: transpose it", way)
        is_image = remedies.option and len(sizes) > 2
        way = 'name the axes, as in Field("C=3 H=64 W=48", ...), to have images transposed'
        return remedies.either("Transpose it", way if is_image else remedies.editing("change"))
    change = remedies.editing(", or change")
    return remedies.either(f"Send that shape{change}; nothing is reshaped or broadcast")


def _option(field: Field, name: str, value: str | bool) -> str:
    """How the caller gives the field an option; empty if it cannot."""
    option = f'{name}="{value}"' if isinstance(value, str) else f"{name}={value}"
    return field._remedies.option.format(option=option, field=replaced(field, **{name: value}))


def cast_fault(part: FieldPart, values: Array) -> ContractError:
    """For arranged `values` that the C core would not cast, or that are no lengths."""
    field, dtype, lossy = part.field, part.field.dtype, part.field.lossy
    if not native.copy(np.empty(0, dtype), np.empty(0, values.dtype), lossy):
        return rounding_fault(part, values)
    if part.most is not None and (wrong := values[outside(values, part.most)]).size:
        return length_fault(part.path, part.most, wrong[0])
    if field.finite and (are_wrong := ~np.isfinite(values)).any():
        fix = field._remedies.either("Find where it arises", "drop finite=True if it is meant")
        return DTypeError(part.path, "finite values", first_of(values, are_wrong)[1], fix)

    suspects = values.ravel()
    while len(suspects) > 1:  # the C core alone knows the rule, so bisect with it
        first, second = np.array_split(suspects, 2)
        suspects = second if native.copy(np.empty(first.shape, dtype), first, lossy) else first
    found, remedies = f"{suspects[0]} ({values.dtype.name})", field._remedies
    is_rounded = native.copy(np.empty(1, dtype), suspects, True)
    if values.dtype.kind == "f" and takes_whole_floats(field) and (is_rounded or dtype.kind == "b"):
        fix = _rounding_fix(part.array, _name(part.untyped), values, field, converts=True)
        expected = "bool (0 or 1)" if dtype.kind == "b" else f"{dtype} (whole numbers)"
        return DTypeError(part.path, expected, found, fix)
    if is_rounded:
        cast = f"pass {_name(part.untyped)}.{_cast(part.array, dtype.name)}"
        rounded = _option(field, "lossy", True) or cast
        fix = remedies.either(remedies.dtype.format(values.dtype.name), f"{rounded} to round it")
        return DTypeError(part.path, f"integers that {dtype} holds exactly", found, fix)
    return range_fault(part.path, dtype.name, found, remedies, suspects)


def first_of(values: Array, wrong: Any) -> tuple[tuple[int, ...], str]:
    """The index of the first wrong value, and words for it."""
    index = tuple(map(int, np.unravel_index(np.argmax(wrong), values.shape)))
    count = np.count_nonzero(wrong)
    more = f" and {count - 1} more" if count > 1 else ""
    return index, f"{values[index]!s}{f' at {list(index)}' if index else ''}{more}"


def takes_whole_floats(field: Field) -> bool:
    """Whether floats become its dtype if, and only if, each is held exactly."""
    return field.dtype.kind != "f" and field.dtype != np.uint8 and not field.lossy


def late_fault(path: str, field: Field, when: str, most: int | None = None) -> ContractError:
    """For a check on a device, of which the host learns only that it failed."""
    found = f"a value beyond that {when}"
    if most is not None:
        return length_fault(path, most, found)
    fault = range_fault(path, field.dtype.name, found, field._remedies)
    if field.finite and field.dtype.kind == "f":
        expected, fix = f"finite {fault.expected}", "Find where it arises."
        return DTypeError(path, expected, f"NaN, infinity or {found}", fix)
    if takes_whole_floats(field):
        fix = f"{fault.fix} Floats must be whole."
        return DTypeError(path, fault.expected, f"a fraction or {found}", fix)
    return fault


def range_fault(
    path: str, dtype: str, found: str, remedies: Remedies = FIXED, values: Array | None = None
) -> DTypeError:
    return DTypeError(path, f"{dtype} ({_span(dtype)})", found, _range_fix(remedies, values))


def _range_fix(remedies: Remedies, values: Array | None) -> str:
    wider = remedies.dtype.format("float64" if values is None else values.dtype.name)
    if values is not None and np.isnan(values).any():
        return remedies.either("Clipping leaves NaN: replace it", wider)
    return remedies.either("Clip or rescale the values", wider)


def _span(dtype: str) -> str:
    if dtype.startswith("float"):
        return f"within ±{np.finfo(dtype).max:.5g}"
    return "0 or 1" if dtype == "bool" else f"{np.iinfo(dtype).min}..{np.iinfo(dtype).max}"


def rounding_fault(part: FieldPart, values: Array | None) -> DTypeError:
    """For floats that would have to be rounded. `values` are None if they are on a device."""
    fix = _rounding_fix(part.array, _name(part.untyped), values, part.field, converts=True)
    return DTypeError(part.path, part.field.dtype.name, dtype_name(part.array), fix)


def cast_fix(array: Any, field: Field, conform: str = "", *, untyped: bool = False) -> str:
    """For an array of another dtype, where nothing is converted. `conform` says how to have it."""
    remedies, dtype = field._remedies, field.dtype.name
    is_allowed, can_fail = cast_rule(array, field.dtype, False)
    if field.lossy and conform:
        return remedies.either(conform)
    if not is_allowed or (field.dtype.kind != "f" and "float" in _declarable(array)):
        values = to_host(array) if type(array) is np.ndarray else quick_array(array)
        return _rounding_fix(array, _name(untyped), values, field, converts=False)
    cast = f"Cast it with {_name(untyped)}.{_cast(array, dtype)}"
    if can_fail and field.dtype.kind != "f":  # NumPy and torch would wrap around
        cast += f" if its values are always {_span(dtype)}"
    return remedies.either(cast, conform, remedies.editing("change"))


def _rounding_fix(
    array: Any, value: str, values: Array | None, field: Field, *, converts: bool
) -> str:
    remedies, dtype = field._remedies, field.dtype
    keep = remedies.dtype.format(_declarable(array))
    if dtype.kind == "b":
        are_flags = values is None or np.isin(values, (0, 1)).all()
        way = f"such as `{value} != 0`" if are_flags else "by the test that you mean"
        return remedies.either(f"Pass bools, {way}")
    low, high = (values.min(), values.max()) if values is not None and values.size else (0, 0)
    if dtype == np.uint8 and -np.inf < low < 0 and high < 10:  # as -1..1, or standardized
        first = f"These run from {low:.3g} to {high:.3g}: pass them before they are normalized"
        return remedies.either(first, keep)
    if values is not None and not native.copy(np.empty(values.shape, dtype), values, True):
        return _range_fix(remedies, values)

    # obsbuf checks the range of an int64, where a cast to a narrow type would wrap around unseen.
    cast = _cast(array, "int64" if converts and dtype.kind != "f" else dtype.name)
    rounded = f"pass {value}{'' if dtype.kind == 'f' else '.round()'}.{cast}"
    rounded = (converts and _option(field, "lossy", True)) or rounded
    if dtype != np.uint8:
        return remedies.either(keep, f"{rounded} to round to the nearest {dtype}")
    scaled = f"pass ({value} * 255).round().{cast}"
    if high > 1:
        first = f"These reach {high:.3g}. If their scale is 0..255, {rounded}"
    elif values is not None and (values % 1).any():
        first = f"These look like a scale of 0..1. If so, {scaled}"
    else:  # such as a black frame
        first = f"If their scale is 0..255, {rounded}; if it is 0..1, {scaled}"
    return remedies.either(f"{first}; to keep floats, {keep}" if keep else first)


def cast_rule(array: Any, dtype: np.dtype[Any], lossy: bool) -> tuple[bool, bool]:
    """Whether the cast is allowed, and whether some values could still fail it."""
    return native.cast_rule(
        DTYPES.index(_declarable(array)), DTYPES.index(numpy_name(dtype)), lossy
    )


def _declarable(array: Any) -> str:
    return declarable(array) or "float32"


def _name(untyped: bool) -> str:
    """The value in a line to paste. Python's numbers and lists lack an array's methods."""
    return "np.array(value)" if untyped else "value"


def _cast(array: Any, dtype: str) -> str:
    return f"to(torch.{dtype})" if is_tensor(array) else f'astype("{dtype}")'
