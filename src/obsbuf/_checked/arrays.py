"""The rules for arrays: a jaxtyping annotation, and a schema."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from obsbuf._checked import tracing
from obsbuf._checked.devices import device_name
from obsbuf._checked.finite import is_finite
from obsbuf._checked.leaves import holds_objects
from obsbuf._checked.plain import kind_fault
from obsbuf._checked.shapes import Pattern
from obsbuf._checked.tracing import Step
from obsbuf._checked.walk import Rule, Scope, Walk
from obsbuf._contract.faults import cast_fix
from obsbuf._contract.field import DTYPES, Field, is_ambiguous, with_remedies
from obsbuf._contract.padding import outside, values_of
from obsbuf._contract.plan import MAX_BATCH_AXES
from obsbuf._contract.remedies import ANNOTATION
from obsbuf._contract.schema import Schema
from obsbuf._contract.tree import Branch, Node, keys_by_name, offering
from obsbuf._contract.values import declarable, read_array
from obsbuf._device.names import device_of
from obsbuf._device.tensors import dtype_name, is_tensor
from obsbuf._errors import ContractError, DTypeError, ShapeError
from obsbuf._memory.packing import Shape


class ArrayRule(Rule):
    """`dtypes` are names or regular expressions, or None for any; `kinds` may be `object`."""

    def __init__(self, kinds: Any, shape: str, dtypes: tuple[Any, ...] | None, family: str) -> None:
        self.kinds, self._pattern, self._dtypes = kinds, Pattern(shape), dtypes
        self.gives_shapes = self._pattern.text != "..."
        names = {str(name).rstrip("_") for name in dtypes or ()}  # bool is also bool_
        names -= {"longlong", "ulonglong"}  # NumPy's other names for int64 and uint64
        self._dtype = names.pop() if len(names) == 1 and names <= {*DTYPES} else None
        self._family = self._dtype or f"a dtype in {family}"

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        if walk.conform and self._can_convert():
            count = len(walk.faults)
            with walk.noting(path):
                value = self._conform(value, walk)
            if len(walk.faults) > count:
                return value
        if not self._is_array(value):
            expected = "an array" if self.kinds is object else self.kinds
            walk.faults.append(kind_fault(path, expected, value))
            return value
        if self._pattern.check(value, path, walk) and not self._takes(value.dtype):
            fix = "Cast it, or change the annotation."
            is_castable = dtype_name(value) in DTYPES or (
                is_tensor(value) and value.is_floating_point()
            )
            if self._dtype and is_castable:
                fix = cast_fix(value, _field((), self._dtype, None))
            walk.faults.append(DTypeError(path, self._family, _name(value.dtype), fix))
        return value

    def trace_steps(self, scope: Scope) -> Step:
        # NumPy's longlong equals its int64, but jaxtyping knows it by another name.
        exact = any(not isinstance(name, str) or "int" in name for name in self._dtypes or ())
        steps = [tracing.attribute("dtype", *([tracing.NOTE, tracing.TYPE] if exact else []))]
        if self._pattern.text != "..." or self.kinds is object:
            steps.append(tracing.attribute("shape", self._pattern.trace_steps(scope)))
        if self.kinds is object:
            return tracing.every(tracing.TYPE, *steps)
        return tracing.if_instance(self.kinds, *steps)

    def _is_array(self, value: Any) -> bool:
        return isinstance(value, self.kinds) and hasattr(value, "shape") and hasattr(value, "dtype")

    def _takes(self, dtype: Any) -> bool:
        if self._dtypes is None:
            return True
        name = _name(dtype)
        return any(name == one if isinstance(one, str) else one.match(name) for one in self._dtypes)

    def _can_convert(self) -> bool:
        return self.kinds in (np.ndarray, object) or is_tensor_class(self.kinds)

    def _conform(self, value: Any, walk: Walk) -> Any:
        """Faults in its shape are left for `check`."""
        array = value if self._is_array(value) or is_tensor(value) else read_array(value, "")
        sizes = [] if array.shape else [a.rpartition("=")[2] for a in self._pattern.text.split()]
        if set(sizes) == {"1"}:  # a number can mean only that array
            array = value = array.reshape((1,) * len(sizes))
        order = self._transposition(tuple(array.shape), walk)
        fits = self._takes(array.dtype)
        if (fits and not order and self._is_array(value)) or not (fits or self._dtype):
            return value
        if order:
            array = array.permute(order) if is_tensor(array) else array.transpose(order)
        as_tensor = is_tensor(array) if self.kinds is object else self.kinds is not np.ndarray
        if fits and is_tensor(array) == as_tensor:
            return array.contiguous() if as_tensor else array.copy()
        dtype = (declarable(array) or dtype_name(array)) if fits else self._dtype
        result = _field(tuple(array.shape), dtype, as_tensor and device_of(array)).conform(array)
        if as_tensor and is_tensor(array) and array.requires_grad:
            return array.to(result.dtype).contiguous()  # the same values, and still in the graph
        return result

    def _transposition(self, shape: Shape, walk: Walk) -> Shape | None:
        pattern = self._pattern
        order = pattern.channel_order(len(shape))
        if not order or not pattern.fits(tuple(shape[i] for i in order), walk):
            return None
        if not pattern.fits(shape, walk):
            return order
        long = [axis for axis in order if shape[axis] > 1]
        if long != sorted(long) and pattern.fixes_channels(walk.bound):
            expected = "sizes that tell channels-first from channels-last"
            fix = "Say how it arrives, with Annotated[..., Field(..., source=...)]."
            raise ShapeError("", expected, shape, fix)
        return None


class NumpyRule(ArrayRule):
    """`np.ndarray[shape, dtype]`. Often it gives just a rank, so it replaces no space."""

    def __init__(self, *details: Any) -> None:
        super().__init__(*details)
        self.gives_shapes = False


class SchemaRule(Rule):
    """`Annotated[..., schema, batch]`. `batch` gives the leading axes; one item has none."""

    gives_shapes = True

    def __init__(self, schema: Schema, batch: str) -> None:
        naming = 'name the batch axis: Annotated[..., schema, "N"]'
        self._schema, self._batch = Schema(offering(schema._tree, batch=naming)), Pattern(batch)
        self._always_moves = any(map(is_ambiguous, schema.fields.values()))

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        found = list(_batches(self._schema._tree, value)) if self._batch.axes else []
        batch = max(found, key=lambda shape: self._batch.fits(shape, walk), default=())
        count = len(walk.faults)
        with walk.noting(path):
            value = self._fitted(value, batch, walk.conform)
        axes = np.broadcast_to(0, batch)
        if len(walk.faults) == count and not self._batch.check(axes, path, walk):
            walk.faults[-1].fix = f"Those are its batch axes. {walk.faults[-1].fix}"
        return value

    def trace_steps(self, scope: Scope) -> Step:
        if not self._batch.axes:
            return _node_steps(self._schema._tree, itertools.repeat(None))
        if not self._schema.fields:  # no array shows the batch that it binds
            return tracing.call(tracing.untraceable)
        # All fields share their leading axes, even those that have no name.
        shared = tracing.size(f"*{id(self)}")
        first = tracing.every(shared, self._batch.trace_steps(scope))
        return _node_steps(self._schema._tree, itertools.chain([first], itertools.repeat(shared)))

    def _fitted(self, value: Any, batch: Shape, conform: bool) -> Any:
        if not (conform and self._always_moves):
            with contextlib.suppress(ContractError) if conform else contextlib.nullcontext():
                self._schema.check(value, batch)
                return value
        return self._schema.conform(value, batch)


def is_tensor_class(kind: object) -> bool:
    return "torch" in sys.modules and kind is sys.modules["torch"].Tensor


def field_steps(shape: Step = tracing.NOTE) -> Step:
    """Notes the shape, dtype and device of an array, a NumPy scalar or a tensor."""
    masked = tracing.if_instance(np.ma.MaskedArray, tracing.call(tracing.untraceable))
    kind = tracing.if_instance(
        np.ndarray, masked, tracing.attribute("dtype"), otherwise=tracing.call(_facts)
    )
    return tracing.every(kind, tracing.attribute("shape", shape))


def _facts(value: Any) -> object:
    if isinstance(value, np.generic):
        return type(value)
    if not is_tensor(value):
        tracing.untraceable(value)  # whether Python numbers fit depends on their values
    return value.dtype, value.device, value.layout


def _node_steps(node: Node, batches: Iterator[Step | None]) -> Step:
    """`batches` has the step for the leading axes of each field in turn, or None for none."""
    if isinstance(node, Field):
        wanted = [tracing.call(lambda _: device_name(node.device))] if node.device else []
        wanted += [tracing.call(is_finite)] if node.finite else []
        batch, own = next(batches), map(tracing.fixed, node.shape)
        shape = tracing.axes(batch, *own, many=0) if batch else tracing.NOTE
        return tracing.every(field_steps(shape), *wanted)
    parts = {key: _node_steps(child, batches) for key, child in node.children.items()}
    if node.padding:
        most = values_of(node).shape[0]
        is_outside = tracing.call(lambda length: bool(outside(length, most).any()))
        parts["length"] = tracing.every(parts["length"], is_outside)
    by_key = [tracing.item(node.key(name), part) for name, part in parts.items()]
    # A key that is not text may also arrive as its name.
    by_key += [tracing.item(name, parts[name]) for name in node.keys or ()]
    by_place = [tracing.item(i, part, i) for i, part in enumerate(parts.values())]
    otherwise = tracing.if_instance(list, tracing.call(tracing.untraceable))  # an item for each env
    if node.is_tuple:
        otherwise = tracing.if_instance(tuple, tracing.LENGTH, *by_place, otherwise=otherwise)
    return tracing.if_instance((dict, Mapping), tracing.KEY_COUNT, *by_key, otherwise=otherwise)


def _batches(node: Node, value: Any, lead: Shape = ()) -> Iterator[Shape]:
    """The leading axes of each field whose own axes fit. The schema then holds all to one."""
    is_array = isinstance(node, Field) or (node.padding and not isinstance(value, Mapping))
    shape = (*lead, *getattr(value, "shape", ()))
    if isinstance(value, (list, tuple) if is_array else list) and value:
        yield from _batches(node, value[0], (*lead, len(value)))
    elif is_array and isinstance(node, Branch):
        is_whole = node.padding == "text" or isinstance(value, list | tuple) or holds_objects(value)
        yield (shape if is_whole else shape[: -len(values_of(node).shape)])[:MAX_BATCH_AXES]
    elif isinstance(node, Field):
        for own in (node.shape, *(layout.shape for layout in node._layouts)):
            if 0 <= (cut := len(shape) - len(own)) <= MAX_BATCH_AXES and shape[cut:] == own:
                yield shape[:cut]
        if shape == lead and set(node.shape) == {1}:  # a number for each item
            yield lead[:MAX_BATCH_AXES]
    elif isinstance(value, Mapping | tuple):
        parts = dict(zip(node.children, value, strict=False)) if isinstance(value, tuple) else value
        keys = keys_by_name(parts)
        for name, child in node.children.items():
            if name in keys:
                yield from _batches(child, parts[keys[name]], lead)


@functools.lru_cache(maxsize=256)
def _field(shape: Shape, dtype: str, device: Any) -> Field:
    return with_remedies(Field(shape, dtype, device=device or None), ANNOTATION)


def _name(dtype: Any) -> str:
    """The name by which jaxtyping knows a dtype."""
    if isinstance(dtype, np.dtype) and dtype.kind == "V" and dtype.type is np.void:
        return str(dtype) if dtype.itemsize else "void"
    scalar = getattr(dtype, "type", None) or getattr(dtype, "as_numpy_dtype", None)
    if hasattr(scalar, "__name__"):
        return str(scalar.__name__)  # type: ignore[union-attr]
    return dtype if isinstance(dtype, str) else repr(dtype).rpartition(".")[2]
