"""A tree of fields, compiled once and then run on many values."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from obsbuf._arguments import whole_number
from obsbuf._contract import faults
from obsbuf._contract.axes import Layout
from obsbuf._contract.field import DTYPES, Field
from obsbuf._contract.padding import outside, quick_padded
from obsbuf._contract.reading import FieldPart, read
from obsbuf._contract.remedies import FIXED
from obsbuf._contract.tree import Branch, Node, fields_of, nester, offering, walk
from obsbuf._contract.values import quick_array
from obsbuf._core import native
from obsbuf._device.download import download
from obsbuf._device.names import describe_devices, device_of, resolve_device
from obsbuf._device.tensors import dtype_name, is_tensor, numpy_name, to_host
from obsbuf._errors import DeviceError, DTypeError
from obsbuf._memory.packing import Array, Shape, Spec

MAX_BATCH_AXES = 8


class Plan:
    """Works on flat lists of leaves, one for each field; `nest` gives them their structure."""

    def __init__(self, tree: Node) -> None:
        self.tree = tree
        self.fields = fields_of(tree)
        self._numbers = {path: number for number, path in enumerate(self.fields)}
        self.nest = nester(tree)
        nodes = tuple(None if isinstance(n, Field) else _native_node(n) for _, n in walk(tree))
        leaves = tuple(
            (DTYPES.index(field.dtype.name), field.lossy, field.shape, field._layouts, field.finite)
            for field in self.fields.values()
        )
        self.native = native.Plan(nodes, leaves, np.ndarray, quick_array)

    def specs(self, batch: Shape) -> list[Spec]:
        return [Spec((*batch, *field.shape), field.dtype) for field in self.fields.values()]

    def specs_by_path(self, batch: Shape) -> dict[str, Spec]:
        return dict(zip(self.fields, self.specs(batch), strict=True))

    def check(self, value: object, batch: Shape) -> None:
        read(self.tree, value, batch, _check_part)

    def write(
        self, value: object, targets: list[Any], row: int | None = None, *, atomic: bool = False
    ) -> None:
        """Conform `value` into `targets`, a host array for each field, or into one row of them.

        Only with `atomic` does a refused value leave the targets unchanged, and only with it may
        the value share memory with them.
        """
        if self.native.write(value, targets, -1 if row is None else row, atomic):
            return
        places = [np.asarray(target)[... if row is None else (row, ...)] for target in targets]
        pairs = zip(places, self.fields.values(), strict=True)
        batch = next((place.shape[: place.ndim - len(field.shape)] for place, field in pairs), ())
        for place, leaf in zip(places, self.conform(value, batch), strict=True):
            place[...] = leaf

    def conform(self, value: object, batch: Shape) -> list[Array]:
        """The value in new arrays."""
        leaves, remote = self.split(value, batch)
        if remote:
            download_into([(self, leaves, remote)])
        return leaves

    def split(self, value: object, batch: Shape) -> tuple[list[Array], list[FieldPart]]:
        """New arrays, filled but for the parts on other devices, which are returned as given.

        So every fault that can be seen from the host is raised before any device is used.
        """
        leaves = [np.empty((*batch, *field.shape), field.dtype) for field in self.fields.values()]
        remote = []

        def visit(part: FieldPart) -> None:
            if (device := device_of(part.array)) == "cpu":
                part = arranged(part)
                _write_part(part, leaves[self._numbers[part.path]], to_host(part.array))
                return
            resolve_device(device, part.path)
            _layout_of(part)
            if not _rule(part)[0]:
                raise faults.rounding_fault(part, None)
            remote.append(part)

        if not self.native.write(value, leaves, -1, False):
            read(self.tree, value, batch, visit, converts=True)
        return leaves, remote

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.tree,)


@functools.lru_cache(64)
def fixed_plan(path: str, shape: Shape, dtype: Any) -> Plan:
    """For a tuple of one array, whose shape and dtype the caller has no way to declare."""
    return Plan(offering(Branch({path: Field(shape, dtype)}, is_tuple=True), FIXED))


def _native_node(node: Branch) -> tuple[tuple[Any, ...], bool, bool, Any]:
    as_dict = functools.partial(quick_padded, node) if node.padding else None
    return tuple(map(node.key, node.children)), node.is_tuple, node.ignores_unknown, as_dict


def conform_together(values: Sequence[tuple[Plan, object]], batch: Shape) -> list[list[Array]]:
    """Each value in new arrays, by its own plan, with one download for all of them."""
    splits = [(plan, *plan.split(value, batch)) for plan, value in values]
    download_into(splits)
    return [leaves for _, leaves, _ in splits]


def download_into(splits: Sequence[tuple[Plan, list[Array], list[FieldPart]]]) -> None:
    """Finish the leaves that `Plan.split` began. Some may be replaced in their lists."""
    jobs = [(leaves, plan._numbers[p.path], p) for plan, leaves, parts in splits for p in parts]
    arrays = download([part.path for *_, part in jobs], [part.array for *_, part in jobs])
    taken = set()
    for (leaves, number, part), array in zip(jobs, arrays, strict=True):
        leaf, layout = leaves[number], _layout_of(part)
        is_leaf = (array.shape, array.dtype) == (leaf.shape, leaf.dtype)
        is_leaf = is_leaf and not (part.place or layout.moves_data or can_fail(part))
        if is_leaf and array.flags.owndata and id(array) not in taken:
            leaves[number] = array
            taken.add(id(array))
        else:
            _write_part(part, leaf, layout.arrange(array, part.field.shape))


def may_be_remote(value: Any) -> bool:
    """A quick look at a value for one field. Of a list it sees only the first item."""
    if value is None or type(value) is np.ndarray:
        return False
    if type(value) is list:
        return bool(value) and may_be_remote(value[0])
    if isinstance(value, int | float | np.generic):
        return False
    return not (is_tensor(value) and value.is_cpu)


def batch_shape(batch: int | Shape | None) -> Shape:
    sizes = () if batch is None else batch if isinstance(batch, tuple | list) else (batch,)
    if len(sizes) > MAX_BATCH_AXES:
        raise ValueError(f"batch: expected at most {MAX_BATCH_AXES} axes, found {len(sizes)}.")
    return tuple(whole_number("batch", size, least=0) for size in sizes)


def arranged(part: FieldPart) -> FieldPart:
    """The part as a view in its field's layout."""
    return part._replace(array=_layout_of(part).arrange(part.array, part.field.shape))


def _layout_of(part: FieldPart) -> Layout:
    for layout in part.field._layouts:
        if part.array.shape == (*part.batch, *layout.shape):
            return layout
    raise faults.shape_fault(part)


def _rule(part: FieldPart) -> tuple[bool, bool]:
    return faults.cast_rule(part.array, part.field.dtype, part.field.lossy)


def can_fail(part: FieldPart) -> bool:
    return _rule(part)[1] or _looks_at_values(part)


def _looks_at_values(part: FieldPart) -> bool:
    """Whether a value can be wrong although it has the declared dtype."""
    return part.most is not None or (part.field.finite and part.field.dtype.kind == "f")


def _write_part(part: FieldPart, leaf: Any, values: Array) -> None:
    _cast(part, leaf[(*part.place, ...)], values)


def _cast(part: FieldPart, target: Array, values: Array) -> None:
    if not native.copy(target, values, part.field.lossy, part.field.finite) or (
        part.most is not None and outside(target, part.most).any()
    ):
        raise faults.cast_fault(part, values)


def _check_part(part: FieldPart) -> None:
    field, array = part.field, part.array
    if array.shape != (*part.batch, *field.shape):
        raise faults.shape_fault(part)
    if part.untyped:
        if faults.takes_whole_floats(field) and array.dtype.kind == "f":
            raise faults.rounding_fault(part, array)
        _cast(part, np.empty(array.shape, field.dtype), array)
    elif dtype_name(array) != numpy_name(field.dtype):
        fix = faults.cast_fix(array, field, "call `conform`")
        raise DTypeError(part.path, field.dtype.name, dtype_name(array), fix)
    found = resolve_device(device_of(array), part.path)
    if field.device and found != (device := resolve_device(field.device, part.path)):
        kind = (found if device == "cpu" else device).partition(":")[0]
        tensor = "value" if is_tensor(array) else "torch.as_tensor(value)"
        fix = f'Move it with {tensor}.to("{device}"), or call `conform`. {describe_devices(kind)}'
        raise DeviceError(part.path, device, found, fix)
    if _looks_at_values(part) and not part.untyped:
        fails = ~array.isfinite() if is_tensor(array) else ~np.isfinite(array)
        if (fails if part.most is None else outside(array, part.most)).any():
            raise faults.cast_fault(part, to_host(array))
