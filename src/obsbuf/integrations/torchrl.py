"""A checked storage for TorchRL's replay buffers, and `ArrayDict` to and from `TensorDict`."""

import copy
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from obsbuf._arguments import whole_number
from obsbuf._arraydict.arraydict import ArrayDict, assemble
from obsbuf._contract.field import Field, with_remedies
from obsbuf._contract.nests import leaves_of, map_tree
from obsbuf._contract.schema import Schema, as_schema
from obsbuf._contract.tree import Branch, Node, build_tree, fields_of, join, offering
from obsbuf._contract.values import read_array
from obsbuf._core import native
from obsbuf._device.names import device_of
from obsbuf._device.outgoing import allocator
from obsbuf._device.tensors import dtype_name, to_host
from obsbuf._errors import DeviceError, StructureError, brief
from obsbuf._memory.limits import available_cores
from obsbuf._memory.packing import Array, Shape
from obsbuf._pickling import read_state, versioned
from obsbuf._steps.declarations import storable
from obsbuf.integrations._rows import set_by_first

try:
    from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
    from tensordict.utils import is_non_tensor
    from torchrl.data import LazyTensorStorage, RoundRobinWriter, TensorDictMaxValueWriter
except ImportError as error:
    raise ImportError('This adapter needs TorchRL: pip install "obsbuf[torchrl]"') from error

__all__ = ["Storage", "from_tensordict", "to_tensordict"]

_REBUILT = {"_tensors", "_arrays", "_addresses", "_transfer", "_build"}
_LARGEST_KEPT = 1 << 28  # a larger read is one of the whole buffer, and too rare to keep memory for
_FIRST = set_by_first("write", "schema=")
_FORKED = (
    "This process inherited the storage in a fork, so its parent would count these rows but never "
    "see them. Pass shared=True to the replay buffer."
)


def to_tensordict(block: ArrayDict) -> TensorDict:
    """A `TensorDict` over the same memory. A tuple's parts get the keys "0", "1" and so on."""
    if not isinstance(block, ArrayDict) or isinstance(block.schema._tree, Field):
        fix = "Put the fields in a dict, and use ArrayDict.zeros."
        raise StructureError("", "an ArrayDict with keys", brief(block), fix)
    tensors = map(torch.as_tensor, block._leaves)
    keyed = map_tree(
        lambda *_: next(tensors),
        block.schema._tree,
        lambda _, node: getattr(node, "children", None),
    )
    return TensorDict(keyed, block.batch_shape)


def from_tensordict(data: TensorDictBase, schema: Any = None) -> ArrayDict:
    """An `ArrayDict` of the same tensors. They must fit `schema` as they are, if one is given."""
    value, batch = _plain(data, copies=False), tuple(data.batch_size)
    if schema is None:
        schema = Schema(_inferred(value, len(batch), None, on_device=True))
    schema = as_schema(schema).stored
    (schema._plan if batch else schema._item_plan).check(value, batch)
    return assemble(schema, batch, _leaves(schema, value))


class Storage(LazyTensorStorage):  # type: ignore[misc]
    """In place of `LazyTensorStorage`. A write is conformed, or refused with nothing changed.

    Args:
        max_size, ndim: As in TorchRL.
        device: Only the CPU.
        schema: Fields for any of the keys; they hold under `"next"` too. Other keys take their
            shape and dtype from the first write.
    """

    _storage: Any
    initialized: bool
    max_size: int

    def __init__(
        self, max_size: int, *, device: Any = "cpu", ndim: int = 1, schema: Any = None
    ) -> None:
        self.device = device
        self._declared = None if schema is None else _declared(schema)
        size = whole_number("max_size", max_size, least=1)
        super().__init__(size, ndim=whole_number("ndim", ndim, least=1))

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @device.setter
    def device(self, device: Any) -> None:
        if str(device) != "cpu":
            fix = "Move batches with buffer.append_transform(lambda batch: batch.to(device))."
            raise DeviceError("device", "cpu", device, fix)

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        was_empty, size = not self.initialized, self.max_size
        index = _host_index(cursor)
        try:
            data = torch.stack(data) if isinstance(data, list) else data
            value = _plain(data)
            if was_empty:
                self._init(data if isinstance(index, int) else data[0])
            elif self._process != os.getpid() and not self._fork_safe():
                raise RuntimeError(_FORKED)
            if any(isinstance(w, TensorDictMaxValueWriter) for w in self._writers()):
                value.pop("index", None)  # this writer adds it in `add`, but not in `extend`
                if "index" in self._schema.fields:
                    value["index"] = np.asarray(index)
            self._write(index, value)
        except Exception:
            if was_empty:
                self._storage, self.initialized, self.max_size = None, False, size
            if set_cursor:
                self._rewind_writers(index)
            raise
        if set_cursor:
            self._set_last_cursor(cursor)
            self._get_new_len(data, cursor)
        self._bump_mutation_revision()

    def get(self, index: Any) -> Any:
        """Slices give views, as samplers need. Any other index gives rows that never change."""
        parts = index if isinstance(index, tuple) else (index,)
        if (rows := self._rows(parts)) is None:
            found = super().get(index)
            is_view = any(part is ... or isinstance(part, slice) for part in parts)
            return found if is_view else found.clone()
        fetch = self._transfer(rows.shape).fetch
        tensors = fetch(native.take_rows, self._columns(), rows.ravel(), self._threads)
        return self._build(iter(tensors), rows.shape)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["initialized"]:
            saved = TensorDict().load_state_dict(copy.copy(state_dict["_storage"]), strict=False)
            self.set(slice(None), saved, set_cursor=False)
        self._len = state_dict["_len"]
        self._bump_mutation_revision()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["_declared"] = self._declared and Schema(self._declared)
        return versioned({key: state[key] for key in state.keys() - _REBUILT})

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = read_state("TorchRL storage", state)
        super().__setstate__(state | {"_declared": state["_declared"] and state["_declared"]._tree})
        if self.initialized:
            self._adopt()

    def _init(self, data: TensorDictBase) -> None:
        """Allocate for items like `data`, which lacks the first axis."""
        inner = data.batch_size[: self.ndim - 1]
        shape = (-(-self.max_size // inner.numel()), *inner)
        self._schema = Schema(_inferred(_plain(data), len(inner), self._declared))
        with torch.inference_mode(False):  # or TorchRL could not update rows in place later
            storage = to_tensordict(ArrayDict.zeros(self._schema, shape)).to("cpu")
        _copy_batch_axes(data, storage)
        self._storage, self.initialized = storage, True
        self.max_size = shape[0] * inner.numel()
        self._adopt()
        if any(getattr(buffer, "shared", False) for buffer in self._attached_entities):
            self._share_memory_()

    def _adopt(self) -> None:
        plan = self._schema._plan
        self._storage.lock_()  # so that no tensor is replaced behind `_tensors`
        self._tensors = _leaves(self._schema, _plain(self._storage))
        self._arrays: list[Array] = []
        self._addresses: list[int] = []
        self._transfer = allocator(plan.specs_by_path, "cpu", largest_kept=_LARGEST_KEPT)
        self._build = _builder(plan.tree, self._storage, self.ndim)
        self._threads, self._process = available_cores(), os.getpid()

    def _columns(self) -> list[Array]:
        """Sharing the storage with another process moves its memory, and old arrays dangle."""
        if (addresses := list(map(torch.Tensor.data_ptr, self._tensors))) != self._addresses:
            self._arrays, self._addresses = [each.numpy() for each in self._tensors], addresses
        return self._arrays

    def _write(self, index: Any, value: dict[str, Any]) -> None:
        columns, shape = self._columns(), tuple(self._storage.batch_size)[: self.ndim]
        if run := _as_run(index, shape[0]):
            self._schema._plan.write(value, [column[run] for column in columns], atomic=True)
        else:
            assemble(self._schema, shape, columns)[index] = value

    def _rows(self, parts: tuple[Any, ...]) -> Array | None:
        """Flat rows, if `parts` are a sampler's: an array of filled places for each axis."""
        if not self.initialized or len(parts) != self.ndim:
            return None
        places = list(map(_host_index, parts))
        if not all(isinstance(p, np.ndarray) and p.dtype == np.int64 and p.size for p in places):
            return None
        try:
            return np.asarray(np.ravel_multi_index(places, tuple(self.shape)), np.int64)
        except ValueError:  # negative or out of range, which TorchRL reads or reports
            return None

    def _writers(self) -> list[Any]:
        return [getattr(buffer, "_writer", None) for buffer in self._attached_entities]

    def _rewind_writers(self, index: Any) -> None:
        """A writer moves on before it writes. Left there, it would skip slots that get sampled."""
        if not isinstance(index, int | np.ndarray) or not np.size(index):
            return
        slots = np.ravel(index)
        for writer in self._writers():
            if isinstance(writer, RoundRobinWriter) and (
                not self.initialized or writer._cursor == (slots[-1] + 1) % len(self._storage)
            ):
                writer._cursor = int(slots[0])
                writer._write_count = max(0, writer._write_count - len(slots))


def _declared(schema: Any) -> Node:
    tree = storable("schema", schema)
    if isinstance(tree, Field):
        raise StructureError("schema", "fields by key", "a lone field", 'Pass {"key": field}.')
    for path, field in fields_of(tree).items():
        if field.history is not None:
            fix = "TorchRL's writers choose any slot, so frames cannot be shared: remove it."
            raise StructureError(path, "a field without history=", brief(field), fix)
        if field.device not in (None, "cpu"):
            raise DeviceError(path, "cpu", field.device, "Remove the field's device.")
    return offering(tree, batch="", ignore="")  # ignoring would drop every undeclared key


def _plain(data: Any, path: str = "", *, copies: bool = True) -> dict[str, Any]:
    """Not by `map_tree`, whose calls for each leaf would add a tenth to a write."""
    if not isinstance(data, TensorDictBase) or is_non_tensor(data):
        fix = "Only tensors in TensorDicts can be held: wrap, convert or exclude it."
        raise StructureError(path, "a TensorDict of tensors", f"a {type(data).__name__}", fix)
    if not copies and isinstance(data, LazyStackedTensorDict):
        raise StructureError(path, "one tensor for each key", "a lazy stack", "Call .contiguous().")
    return {
        key: part
        if isinstance(part, torch.Tensor)
        else _plain(part, join(path, key), copies=copies)
        for key, part in data.items()
    }


def _inferred(
    value: dict[str, Any], lead: int, declared: Node | None, *, on_device: bool = False
) -> Node:
    """What is `declared`, and a field like its tensor for each other key of `value`."""

    def expand(pair: tuple[Any, Node | None]) -> object:
        part, node = pair
        if isinstance(node, Field) or (node and not isinstance(part, dict)):
            return node
        if not isinstance(part, dict):
            device = device_of(read_array(part, "")) if on_device else None
            field = Field(tuple(part.shape[lead:]), dtype_name(part), device=device)
            return field if on_device else with_remedies(field, _FIRST)
        known = node.children if node else {}
        if node and part is value and isinstance(after := part.get("next"), dict):
            own = known.get("next", Branch({}, ignores_unknown=node.ignores_unknown))
            if isinstance(own, Branch):
                common = {key: known[key] for key in known if key in after}
                known = known | {"next": Branch(common | own.children, False, own.ignores_unknown)}
        drops = bool(node and node.ignores_unknown)
        parts: Any = {
            key: (part.get(key), known.get(key)) for key in known | ({} if drops else part)
        }
        return Branch(parts, ignores_unknown=drops)

    return build_tree((value, declared), expand)


def _leaves(schema: Schema, value: dict[str, Any]) -> list[Any]:
    return list(map(leaves_of(value).__getitem__, schema.fields))


def _copy_batch_axes(item: TensorDictBase, storage: TensorDictBase) -> None:
    """A part may have further batch axes, such as one for agents, and names for them."""
    storage.batch_size = (len(storage), *item.batch_size)
    if any(item.names):
        storage.names = [None, *item.names]
    for key, part in storage.items():
        if isinstance(part, TensorDictBase) and isinstance(item.get(key, None), TensorDictBase):
            _copy_batch_axes(item[key], part)


def _builder(node: Node, part: Any, ndim: int) -> Callable[[Iterator[Any], Shape], Any]:
    """A function that nests gathered tensors like `part`, without checking their shapes again."""
    if isinstance(node, Field):
        return lambda tensors, shape: next(tensors)
    children = [(key, _builder(child, part[key], ndim)) for key, child in node.children.items()]
    inner, names, device = part.batch_size[ndim:], part.names[ndim:], part.device
    return lambda tensors, shape: TensorDict._new_unsafe(
        {key: build(tensors, shape) for key, build in children},
        torch.Size((*shape, *inner)),
        device,
        [*[None] * len(shape), *names] if any(names) else None,
    )


def _as_run(index: Any, size: int) -> slice | None:
    """The slice for an array of consecutive slots, which a writer gives unless it wraps around."""
    if not (isinstance(index, np.ndarray) and index.ndim == 1 and index.dtype == np.int64):
        return None
    stop = (start := int(index[0]) if len(index) else 0) + len(index)
    is_run = 0 <= start < stop <= size and index.tobytes() == np.arange(start, stop).tobytes()
    return slice(start, stop) if is_run else None


def _host_index(index: Any) -> Any:
    if isinstance(index, torch.Tensor):
        index = to_host(index)
    is_number = isinstance(index, np.ndarray | np.integer) and index.ndim == 0
    return index.item() if is_number else index
