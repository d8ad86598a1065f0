"""Words the error for a piece that does not fit, with the likeliest fix."""

import numpy as np

from obsbuf._contract import axes
from obsbuf._contract.field import Field
from obsbuf._contract.reading import Piece
from obsbuf._core import native
from obsbuf._device.tensors import dtype_name
from obsbuf._errors import DTypeError, ShapeError
from obsbuf._memory.packing import Array, Shape


def shape_fault(piece: Piece) -> ShapeError:
    found = tuple(piece.array.shape)
    expected = (*piece.batch, *piece.field.shape)
    return ShapeError(piece.path, expected, found, _shape_fix(piece.field, piece.batch, found))


def _shape_fix(field: Field, batch: Shape, found: Shape) -> str:
    names, sizes, lead = field._names, field.shape, len(batch)
    item = found[lead:]
    for layout in field._layouts:
        if found == (*batch, *layout.shape):  # only `check` refuses this
            fix = "`conform` converts it"
            if sorted(layout.shape) == sorted(sizes) and -1 not in layout.order:
                fix += f", as does transpose{(*range(lead), *(lead + i for i in layout.order))}"
            return f"{fix}."
    shapes = [layout.shape for layout in field._layouts]
    if batch and item in shapes and len(found) >= lead:
        return f"Give one item for each of {' x '.join(map(str, batch))}; nothing is broadcast."
    if batch and found in shapes:
        hint = "pass value[None] or [value]" if batch == (1,) else "stack an item for each env"
        return f"That is one item without the batch axis: {hint}."
    if not batch and found[1:] in shapes:
        return f"That is a batch of {found[0]}: pass one item, or say batch={found[0]}."

    if "C" in names:
        channels = names.index("C")
        for order in filter(None, (tuple(range(len(sizes))), axes.other_channel_order(names))):
            at = order.index(channels)
            before, after = ([sizes[i] for i in part] for part in (order[:at], order[at + 1 :]))
            source = axes.source_text(names, sizes, order).split()
            if sizes[channels] == 3 and item == (*before, 4, *after):
                source[at] = "C=4"
                return f'To drop alpha, declare source="{" ".join(source)}".'
            if sizes[channels] > 1 and item in ((*before, 1, *after), (*before, *after)):
                return "A grey image is not repeated: send every channel, or declare C=1."
            if item == (*before, *after):
                del source[at]
                return f'To add the channel axis, declare source="{" ".join(source)}".'
    if found[:lead] == batch and sorted(item) == sorted(sizes):
        if any(names):
            return "Its axes are in another order: transpose it, or name that order with source=."
        return 'Transpose it, or name the axes, as in "C=3 H=64 W=64", to have images transposed.'
    return "Send that shape, or change the declaration; nothing is reshaped or broadcast."


def cast_fault(piece: Piece, values: Array) -> DTypeError:
    """For arranged `values` that the C core would not cast."""
    dtype, lossy = piece.field.dtype, piece.field.lossy
    if not native.copy(np.empty(0, dtype), np.empty(0, values.dtype), lossy):
        return rule_fault(piece, unit_range=bool(np.all((values >= 0) & (values <= 1))))

    suspects = values.ravel()
    while len(suspects) > 1:  # the C core alone knows the rule, so bisect with it
        first, second = np.array_split(suspects, 2)
        suspects = second if native.copy(np.empty(first.shape, dtype), first, lossy) else first
    found = f"{suspects[0]} ({values.dtype.name})"
    if native.copy(np.empty(1, dtype), suspects, True):
        fix = "Declare a wider dtype, or lossy=True to round it."
        return DTypeError(piece.path, f"integers that {dtype} holds exactly", found, fix)
    return range_fault(piece.path, dtype.name, found)


def rule_fault(piece: Piece, *, unit_range: bool = False) -> DTypeError:
    """For floats that would have to be rounded."""
    dtype, found = piece.field.dtype, dtype_name(piece.array)
    fix = f'Declare "{found}", or lossy=True to round to the nearest {dtype}.'
    if dtype == np.bool_:
        fix = "Pass bools, such as `value != 0`."
    elif dtype == np.uint8 and unit_range:
        fix = 'These are on a scale of 0..1: pass (value * 255).round().astype("uint8").'
    elif dtype == np.uint8:
        fix = f"Check that the scale is 0..255. {fix}"
    return DTypeError(piece.path, dtype.name, found, fix)


def range_fault(path: str, dtype: str, found: str) -> DTypeError:
    if dtype == "bool":
        span = "0 or 1"
    elif dtype.startswith("float"):
        span = f"within ±{np.finfo(dtype).max:.5g}"
    else:
        span = f"{np.iinfo(dtype).min}..{np.iinfo(dtype).max}"
    fix = "Clip or rescale the values, or declare a wider dtype."
    return DTypeError(path, f"{dtype} ({span})", found, fix)
