"""Camera tensors of Isaac Lab and Isaac Gym as one batch. Neither simulator is imported."""

import functools
import sys
from typing import Any

from obsbuf._contract.field import Field
from obsbuf._contract.plan import Plan
from obsbuf._contract.remedies import FIXED
from obsbuf._contract.schema import Schema
from obsbuf._contract.tree import Branch, offering
from obsbuf._contract.values import foreign_view, read_array
from obsbuf._device.faults import watched
from obsbuf._device.names import device_of, resolve_device
from obsbuf._device.outgoing import allocator
from obsbuf._device.tensors import dtype_name, is_tensor
from obsbuf._errors import DTypeError, ShapeError
from obsbuf._memory.packing import Array, Shape

__all__ = ["batch_cameras"]

# What may follow H and W in an arriving image.
_CHANNELS: dict[str, list[Shape]] = {
    "rgb": [(4,), (3,)],
    "depth": [(), (1,)],
    "segmentation": [(), (1,), (4,)],
}
_ON_HOST = {
    device: allocator(lambda plan, envs: plan.specs_by_path((envs,)), device)
    for device in (None, "cpu")
}


def batch_cameras(
    *, rgb: Any = None, depth: Any = None, segmentation: Any = None, state: Any = None, device: Any
) -> dict[str, Any]:
    """Copy one camera's channels-last images into `(N, C, H, W)` tensors on `device`.

    Each argument is a list with an item for each env, or is batched already, as Isaac Lab's
    `ProxyArray`s are. The result has a key for each one given. With `device=None` it holds NumPy
    arrays.

    Args:
        rgb: RGBA or RGB. Alpha is dropped.
        depth: Comes back as float32, with the simulator's sign and infinities.
        segmentation: Integer ids, or RGBA colours, which keep the alpha that tells classes apart.
        state: Any other array for each env. It is checked and moved, and keeps its shape.
    """
    given = {"rgb": rgb, "depth": depth, "segmentation": segmentation, "state": state}
    given = {name: value for name, value in given.items() if value is not None}
    if not given.keys() & _CHANNELS.keys():
        raise TypeError("batch_cameras: expected rgb, depth or segmentation, found none of them.")
    views = {name: _viewed(name, value) for name, value in given.items()}
    items = tuple((name, *_first_item(name, value)) for name, value in views.items())
    device = None if device is None else resolve_device(device)
    schema, envs, places = _schema(items, device), len(next(iter(views.values()))), {device}
    for name, value in views.items():  # all of them, before any kernel runs
        found = set(map(device_of, value if isinstance(value, list) else [value]))
        places |= {resolve_device(place, name) for place in found}
    if places <= {None, "cpu"}:
        leaves = _ON_HOST[device](schema._plan, envs).fetch(_fill, schema._plan, views, envs)
        return dict(zip(given, leaves, strict=True))
    # Not the views: `conform` keeps another library's memory alive only if it sees whose it is.
    stacked = {name: _stacked(name, value) for name, value in given.items()}
    return dict(schema.conform(stacked, batch=envs))


def _viewed(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [foreign_view(item, name) for item in value]
    return foreign_view(value, name)


def _fill(targets: list[Array], plan: Plan, given: dict[str, Any], envs: int) -> None:
    """Lists take one native call for each env, which is quicker than reading them in Python."""
    values = given.values()
    if list in map(type, values) and all(len(value) == envs for value in values):
        rows = (dict(zip(given, row, strict=True)) for row in zip(*values, strict=True))
        if all(plan.native.write(row, targets, i, False) for i, row in enumerate(rows)):
            return
    plan.write(given, targets)


def _stacked(name: str, value: Any) -> Any:
    """Tensors that are alike take one kernel. `conform` reads any other list item by item."""
    if not (isinstance(value, list) and all(map(is_tensor, value))):
        return value
    if len({(item.shape, item.dtype, item.device) for item in value}) > 1:
        return value
    with watched(name, device_of(value[0])):
        return sys.modules["torch"].stack(value)


def _first_item(name: str, value: Any) -> tuple[Shape, str]:
    """The shape and dtype of one env's item, read without touching its device."""
    if isinstance(value, list) and value:
        array = read_array(value[0], name)
        return tuple(array.shape), dtype_name(array)
    array = read_array(value, name)
    shape = tuple(array.shape)
    is_lone_image = name in _CHANNELS and len(shape) == 3 and shape[2:] in _CHANNELS[name]
    if not shape or not shape[0] or is_lone_image:
        fix = "Pass a list with an item for each env, or a tensor whose first axis is the envs."
        raise ShapeError(name, "a batch of envs", shape, fix)
    return shape[1:], dtype_name(array)


@functools.lru_cache(16)
def _schema(items: tuple[tuple[str, Shape, str], ...], device: str | None) -> Schema:
    fields, size = {}, items[0][1][:2]
    for name, shape, dtype in items:
        fields[name] = (
            _image(name, shape, dtype, size) if name in _CHANNELS else Field(shape, dtype)
        )
    return Schema(offering(Branch(dict(fields)), FIXED), device=device)


def _image(name: str, shape: Shape, dtype: str, size: Shape) -> Field:
    if len(shape) < 2 or shape[2:] not in _CHANNELS[name]:
        layouts = (", ".join(map(str, ("H", "W", *tail))) for tail in _CHANNELS[name])
        expected = f"images of shape ({') or ('.join(layouts)})"
        raise ShapeError(name, expected, shape, "Pass them as the simulator gives them.")
    if shape[:2] != size:
        fix = "Give each camera a call of its own."
        raise ShapeError(name, f"images of {size[0]} x {size[1]}, like the others", shape, fix)
    if name == "segmentation" and "int" not in dtype:
        raise DTypeError(name, "integers", dtype, "Pass the simulator's ids or colours.")
    if name == "depth" and "float" not in dtype:
        raise DTypeError(name, "floats", dtype, "Pass the simulator's distances.")
    channels = 3 if name == "rgb" else shape[2] if shape[2:] else 1
    return Field(
        f"C={channels} H={size[0]} W={size[1]}",
        {"rgb": "uint8", "depth": "float32"}.get(name, dtype),
        source=f"H W C={shape[2]}" if shape[2:] else "H W",
    )
