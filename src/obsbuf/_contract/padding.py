"""What `Padded` stands for: a branch of `values`, padded along their first axis, and `length`."""

from typing import Any, cast

import numpy as np

from obsbuf._contract.field import Field, arguments, with_remedies
from obsbuf._contract.remedies import FIXED
from obsbuf._contract.tree import Branch
from obsbuf._contract.values import quick_array, read_array
from obsbuf._device.cuda import gpu_for
from obsbuf._device.names import device_of, resolve_device
from obsbuf._device.tensors import indexable, is_tensor, to_host, viewed_like
from obsbuf._errors import ContractError, DTypeError, ShapeError, StructureError, brief
from obsbuf._memory.packing import Array, Shape


def padded_branch(values: Field, *, is_text: bool = False) -> Branch:
    if not values.shape or any(layout.order[0] for layout in values._layouts):
        fix = 'Put the axis that varies first, with its largest size, as in "N=1024 3".'
        raise ShapeError("shape", "a first axis to pad", brief(arguments(values)["shape"]), fix)
    if is_text and (len(values.shape), values.dtype.name) != (1, "uint8"):
        raise DTypeError("", "one axis of uint8", values, "Write Padded.text(size).")
    length = with_remedies(Field((), "int64", device=values.device), FIXED)
    return Branch({"values": values, "length": length}, padding="text" if is_text else "rows")


def values_of(node: Branch) -> Field:
    return cast(Field, node.children["values"])


def padded_text(node: Branch, size: int | None = None) -> str:
    """How the branch is written in Python, or one like it with another size."""
    field = values_of(node)
    given = arguments(field)
    shape, dtype, size = given.pop("shape"), given.pop("dtype"), size or field.shape[0]
    options = "".join(f", {name}={value!r}" for name, value in given.items())
    if node.padding == "text":
        return f"Padded.text({size}{options})"
    first = f"{field._names[0]}={size}" if field._names[0] else str(size)
    return f"Padded({' '.join([first, *shape.split()[1:]])!r}, {dtype!r}{options})"


def pad(node: Branch, value: Any, batch: Shape, path: str) -> tuple[Any, Array]:
    """One text, or items of one length, padded on their own device; and that length for each."""
    field, lead = values_of(node), len(batch)
    array = _encoded(value, batch, path) if node.padding == "text" else read_array(value, path)
    shape, most = tuple(array.shape), field.shape[0]
    rows = [layout.shape[1:] for layout in field._layouts]
    if shape == (*batch, 0):  # as `[]` has, which shows no other axis
        shape = (*shape, *rows[0])
    if len(shape) <= lead or shape[:lead] != batch or shape[lead + 1 :] not in rows:
        expected = ", ".join(map(str, (*batch, "n", *rows[0])))
        fix = "Send that shape, or a list with one array for each." if batch else "Send that shape."
        raise ShapeError(path, f"shape ({expected}) with n <= {most}", shape, fix)
    if (length := shape[lead]) > most:
        raise _too_long(node, length, path)

    full = (*batch, most, *shape[lead + 1 :])
    if not length:  # so its dtype, often float64 by default, does not matter
        array = np.empty(shape, field.dtype)
    if (device := device_of(array)) == "cpu":
        values = np.zeros(full, (array := to_host(array)).dtype)
    else:
        resolve_device(device, path)
        values = indexable(array).new_zeros(full)
    values[(*[slice(None)] * lead, slice(length))] = indexable(array)
    if device != "cpu" and not is_tensor(value) and (gpu := gpu_for(device)):
        gpu.pace(0, array)  # another library's memory, which must outlive the copy
    return viewed_like(values, array), np.full(batch, length, np.int64)


def quick_padded(node: Branch, value: Any, batch: Shape) -> dict[str, Any] | None:
    """For the C core: the usual values as the branch's two parts. None sends it to `read`.

    A tuple goes there too, as only its parent can tell whether it has one reading.
    """
    if type(value) is dict:
        length = value.get("length")
        length = length if type(length) is np.ndarray else quick_array(length)
        is_sound = length is not None and length.dtype.kind == "i"
        return value if is_sound and not outside(length, values_of(node).shape[0]).any() else None
    is_each = len(batch) == 1 and type(value) is list and len(value) == batch[0] > 0
    items = value if is_each else [value]
    if not all(isinstance(x, str | np.ndarray) or (is_tensor(x) and x.is_cpu) for x in items):
        return None
    try:
        values, lengths = zip(*(pad(node, x, batch[is_each:], "") for x in items), strict=True)
    except ContractError:
        return None
    if not is_each:
        return {"values": values[0], "length": lengths[0]}
    if len({(each.shape, each.dtype) for each in values}) > 1:
        return None
    return {"values": np.array(values), "length": np.array(lengths)}


def outside(lengths: Any, most: int) -> Any:
    """Where an array or a tensor has no length of a value."""
    return (lengths < 0) | (lengths > most)


def length_fault(path: str, most: int, found: object) -> ShapeError:
    fix = "Give the number of rows that are not padding, or pass the value without padding."
    return ShapeError(path, f"a length from 0 to {most}", found, fix)


def _encoded(value: Any, batch: Shape, path: str) -> Array:
    if batch or not isinstance(value, str):
        expected = f"a list of {batch[0]} texts" if batch else "a str"
        fix = "Pass one for each place in the batch." if batch else "Pass the text itself."
        raise StructureError(path, expected, f"a {type(value).__name__}", fix)
    try:
        return np.frombuffer(value.encode(), np.uint8)
    except UnicodeEncodeError as error:
        found, fix = brief(value[error.start]), "Remove or replace that lone surrogate."
        raise DTypeError(path, "text that UTF-8 can hold", found, fix) from None


def _too_long(node: Branch, length: int, path: str) -> ShapeError:
    field, unit = values_of(node), "bytes of UTF-8" if node.padding == "text" else "rows"
    remedies = field._remedies
    larger = remedies.option.format(option=(text := padded_text(node, length)), field=text)
    fix = remedies.either("Nothing is cut: send less", larger or remedies.editing("enlarge"))
    return ShapeError(path, f"at most {field.shape[0]} {unit}", length, fix)
