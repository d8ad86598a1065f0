"""A checked storage for TorchRL's replay buffers, and `ArrayDict` to and from `TensorDict`."""

import copy
import inspect
import math
import os
import sys
from typing import Any

import numpy as np
import torch

from obsbuf._arguments import flag, whole_number
from obsbuf._arraydict.arraydict import ArrayDict, assemble
from obsbuf._contract.field import DTYPES, Field, with_remedies
from obsbuf._contract.nests import leaves_of, map_tree
from obsbuf._contract.schema import Schema, as_schema
from obsbuf._contract.tree import Branch, Node, build_tree, fields_of, join, offering
from obsbuf._contract.values import read_array
from obsbuf._core import native
from obsbuf._device.names import device_of
from obsbuf._device.outgoing import allocator
from obsbuf._device.tensors import dtype_name, to_host
from obsbuf._errors import DeviceError, DTypeError, ShapeError, StructureError, brief
from obsbuf._memory.limits import available_cores
from obsbuf._memory.packing import Array
from obsbuf._pickling import read_state, versioned
from obsbuf._steps.declarations import storable
from obsbuf.integrations._rows import row_count, set_by_first
from obsbuf.integrations._widening import widened

try:
    from tensordict import (
        LazyStackedTensorDict,
        MemoryMappedTensor,
        TensorDict,
        TensorDictBase,
        is_tensor_collection,
    )
    from tensordict.utils import is_non_tensor
    from torchrl.data import (
        LazyTensorStorage,
        ReplayBuffer,
        RoundRobinWriter,
        TensorDictMaxValueWriter,
        TensorDictReplayBuffer,
        TensorStorageCheckpointer,
    )

    from obsbuf.integrations._torchrl_items import (
        builder,
        first_row,
        holding,
        leading_part,
        map_outermost,
        plain,
        read_dump,
        stacked,
    )
except ImportError as error:
    raise ImportError('This adapter needs TorchRL: pip install "obsbuf[torchrl]"') from error

__all__ = ["Storage", "from_tensordict", "to_tensordict"]

_REBUILT = {"_tensors", "_arrays", "_addresses", "_transfer", "_build", "_objects"}
_SAMPLED = frozenset({"index", "index_generation", "priority_weight"})  # put in each sample anew
_LARGEST_KEPT = 1 << 28  # a larger read is one of the whole buffer, and too rare to keep memory for
_FIRST = set_by_first("write", "schema=")
_ASSIGNMENT = inspect.unwrap(ReplayBuffer.__setitem__).__code__
_uncompiled: Any = torch.compiler.disable
_CALLS_FROM_BUFFER = 8  # at most, from there to `get`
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
    value, batch = plain(_dense(data)), tuple(data.batch_size)
    if schema is None:
        schema = Schema(_inferred(value, len(batch), None, on_device=True))
    schema = as_schema(schema).stored
    (schema._plan if batch else schema._item_plan).check(value, batch)
    return assemble(schema, batch, _leaves(schema, value))


class Storage(LazyTensorStorage):  # type: ignore[misc]
    """In place of `LazyTensorStorage`. A write is conformed, or refused with nothing changed.

    Args:
        device: Only the CPU.
        schema: Fields for any of the keys; they hold under `"next"` too. Other keys take their
            shape and dtype from the first write, and a dtype widens if it must.

    The other arguments are TorchRL's.
    """

    _storage: Any
    initialized: bool
    max_size: int
    _follows_data = False

    def __init__(
        self,
        max_size: int,
        *,
        device: Any = "cpu",
        ndim: int = 1,
        compilable: bool = False,
        consolidated: bool = False,
        shared_init: bool = False,
        cleanup_memmap: bool = True,
        schema: Any = None,
    ) -> None:
        self.device, self._follows_data = device, device == "auto"
        self._declared = None if schema is None else _declared(schema)
        super().__init__(
            row_count("max_size", max_size),
            ndim=whole_number("ndim", ndim, least=1),
            compilable=flag("compilable", compilable),
            consolidated=flag("consolidated", consolidated),
            shared_init=flag("shared_init", shared_init),
            cleanup_memmap=flag("cleanup_memmap", cleanup_memmap),
        )

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @device.setter
    def device(self, device: Any) -> None:
        if str(device) not in ("cpu", "cpu:0", "auto"):
            fix = "Move batches with buffer.append_transform(lambda batch: batch.to(device))."
            raise DeviceError("device", "cpu", device, fix)

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        if self._compilable and torch.compiler.is_compiling():
            _uncompiled(self.set)(cursor, data, set_cursor=set_cursor)
            return
        was_empty, size = not self.initialized, self.max_size
        index = _host_index(cursor)
        objects: list[tuple[str, ...]] = []
        try:
            data = stacked(data, isinstance(index, int))
            value = plain(data, objects)
            if was_empty:
                self._init(data if isinstance(index, int) else first_row(data))
            elif self._process != os.getpid() and not self._fork_safe():
                raise RuntimeError(_FORKED)
            if objects and getattr(self._declared, "ignores_unknown", False):
                objects.clear()
            if objects or self._objects:
                _require_same(objects, self._objects)
            if isinstance(value, dict):
                self._match_own_keys(index, value)
            try:
                self._write(index, value)
            except (DTypeError, StructureError):
                if not self._write_enlarged(index, data, value):
                    raise
            if objects:
                self._storage[cursor] = data.select(*objects)
        except Exception:
            if was_empty:
                self._storage, self.initialized, self.max_size = None, False, size
            if set_cursor:
                self._rewind_writers(index)
            raise
        if set_cursor:
            self._set_last_cursor(cursor)
            if self._len < self.max_size:
                self._get_new_len(data, cursor)
        self._bump_mutation_revision()

    def get(self, index: Any) -> Any:
        """Slices and keys give views, as samplers need. Rows by other indices never change."""
        if self._compilable and torch.compiler.is_compiling():
            return _uncompiled(self.get)(index)
        parts = index if isinstance(index, tuple) else (index,)
        if (rows := self._rows(parts)) is None:
            found = super().get(index)
            if not any(part is ... or isinstance(part, slice | str) for part in parts):
                return map_outermost(found, lambda part: part.clone())
            _refuse_assignment_by_key()
            # The stored containers are locked, and a key that the caller sets is not to be stored.
            return map_outermost(found, lambda part: part if torch.is_tensor(part) else part.copy())
        fetch = self._transfer(rows.shape).fetch
        tensors = fetch(native.take_rows, self._columns(), rows.ravel(), self._threads)
        return self._build(iter(tensors), rows.shape)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = super().state_dict()
        if self.initialized and self._objects:  # which a TensorDict's own state leaves out
            state["_objects"] = {keys: self._storage.get(keys).copy() for keys in self._objects}
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["_storage"]
        if state_dict["initialized"] and not torch.is_tensor(saved):
            saved = TensorDict().load_state_dict(copy.copy(saved), strict=False)
            for keys, entry in state_dict.get("_objects", {}).items():
                saved.set(keys, entry)
        self._restore(saved, state_dict["_len"])

    def loads(self, path: Any) -> None:
        if isinstance(self.checkpointer, TensorStorageCheckpointer):
            self._restore(*read_dump(self.checkpointer, path, self._storage))
        else:
            super().loads(path)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["_declared"] = self._declared and Schema(self._declared)
        return versioned({key: state[key] for key in state.keys() - _REBUILT})

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = read_state("TorchRL storage", state)
        super().__setstate__(state | {"_declared": state["_declared"] and state["_declared"]._tree})
        if self.initialized:
            self._adopt()

    def _restore(self, saved: Any, length: int) -> None:
        """Write a checkpoint's filled rows, which TorchRL would cast. The others may hold junk."""
        if length:
            size, *inner = leading_part(saved).shape[: self.ndim]
            if size != -(-self.max_size // (width := math.prod(inner))):
                fix = "Make the storage with the size that it was saved with."
                raise ShapeError("max_size", size * width, self.max_size, fix)
            count = -(-length // width)
            rows = map_outermost(saved, lambda part: part[:count])
            self.set(np.arange(count), rows, set_cursor=False)
        else:
            self._bump_mutation_revision()
        self._len = length

    def _init(self, data: Any) -> None:
        """Allocate for items like `data`, which lacks the first axis."""
        value = plain(data, [])
        for leaf in leaves_of(value).values() if self._follows_data else ():
            self.device = leaf.device
        inner = leading_part(data).shape[: self.ndim - 1]
        shape = (-(-self.max_size // inner.numel()), *inner)
        schema = Schema(_inferred(value, len(inner), self._declared))
        with torch.inference_mode(False):  # or TorchRL could not update rows in place later
            tensors = map(torch.as_tensor, ArrayDict.zeros(schema, shape)._leaves)
            storage = holding(data, schema._tree, tensors, shape[0])
            if self.shared_init:  # TorchRL maps files, which every process then finds
                super()._init(first_row(storage))
            else:
                self._storage = self._as_stored(storage)
        self.initialized, self.max_size = True, shape[0] * inner.numel()
        self._adopt()
        if any(getattr(buffer, "shared", False) for buffer in self._attached_entities):
            self._share_memory_()

    def _as_stored(self, storage: Any) -> Any:
        if self.consolidated and not is_tensor_collection(storage):
            raise ValueError("consolidated: only a storage of TensorDicts can be consolidated.")
        return storage.consolidate() if self.consolidated else storage

    def _wait_for_init(self) -> None:
        super()._wait_for_init()
        self.max_size = self._storage.shape[: self.ndim].numel()
        self._adopt()

    def _adopt(self) -> None:
        """Derive everything else from `_storage`."""
        self._objects: list[tuple[str, ...]] = []
        value = plain(self._storage, self._objects)
        self._schema = Schema(_inferred(value, self.ndim, self._declared))
        plan = self._schema._plan
        # Locked, so that no tensor is replaced behind `_tensors`.
        map_outermost(self._storage, lambda part: torch.is_tensor(part) or part.lock_())
        self._tensors = _leaves(self._schema, value)
        self._arrays: list[Array] = []
        self._addresses: list[int] = []
        self._transfer = allocator(plan.specs_by_path, "cpu", largest_kept=_LARGEST_KEPT)
        self._build = builder(plan.tree, self._storage, self.ndim)
        self._threads, self._process = available_cores(), os.getpid()

    def _columns(self) -> list[Array]:
        """Sharing the storage with another process moves its memory, and old arrays dangle."""
        if (addresses := list(map(torch.Tensor.data_ptr, self._tensors))) != self._addresses:
            self._arrays, self._addresses = [each.numpy() for each in self._tensors], addresses
        return self._arrays

    def _match_own_keys(self, index: Any, value: dict[str, Any]) -> None:
        """TorchRL puts keys of its own into some writes, and not into others."""
        fields = self._schema._plan.fields
        # Not `isinstance`, which is slow for an abstract class.
        if any(TensorDictMaxValueWriter in type(each).__mro__ for each in self._writers()):
            value.pop("index", None)  # this writer adds it in `add`, but not in `extend`
            if "index" in fields:
                value["index"] = np.asarray(index)
        for key in _SAMPLED:
            if (key in value) != (key in fields) and any(
                isinstance(each, TensorDictReplayBuffer) for each in self._attached_entities
            ):
                if key in fields:
                    value[key] = self._storage.get(key).numpy()[index]
                else:
                    del value[key]

    def _write(self, index: Any, value: Any) -> None:
        columns = self._columns()
        shape = columns[0].shape[: self.ndim] if columns else self._storage.shape[: self.ndim]
        if run := _as_run(index, shape[0]):
            self._schema._plan.write(value, [column[run] for column in columns], atomic=True)
        else:
            assemble(self._schema, tuple(shape), columns)[index] = value

    def _write_enlarged(self, index: Any, data: Any, value: Any) -> bool:
        """Write with wider or more columns, if any would help and no stored row would lack one."""
        if any(each.is_shared() or isinstance(each, MemoryMappedTensor) for each in self._tensors):
            return False  # another process would go on with the old ones
        values, fields = leaves_of(value), self._schema._plan.fields
        old = dict(zip(fields, self._columns(), strict=True))
        columns = old | {
            path: widened(path, old[path], values[path], self.ndim)
            for path, field in fields.items()
            if path in values and field._remedies == _FIRST
        }
        tree, like, size = self._schema._tree, self._storage, None
        if values.keys() > old.keys() and self._replaces_all(index):
            is_item, shape = isinstance(index, int), tuple(self._total_shape)
            tree = _inferred(value, self.ndim - is_item, self._declared)
            like, size = data if is_item else first_row(data), shape[0]
            if new := {path: field for path, field in fields_of(tree).items() if path not in old}:
                columns.update(zip(new, ArrayDict.zeros(new, shape)._leaves, strict=True))
        if all(column is old.get(path) for path, column in columns.items()):
            return False
        before = self._storage
        try:
            with torch.inference_mode(False):
                tensors = (torch.as_tensor(columns[path]) for path in fields_of(tree))
                storage = holding(like, tree, tensors, size)
                self._storage = self._as_stored(storage)
            self._adopt()
            self._write(index, value)
        except Exception:
            self._storage = before
            self._adopt()
            raise
        return True

    def _replaces_all(self, index: Any) -> bool:
        is_kept = np.zeros(self._total_shape, bool)
        is_kept[: self._len_along_dim0] = True
        is_kept[index] = False
        return not is_kept.any()

    def _rows(self, parts: tuple[Any, ...]) -> Array | None:
        """Flat rows, if `parts` are a sampler's: an array of filled places for each axis."""
        if not self.initialized or self._objects or len(parts) != self.ndim:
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
                not self.initialized or writer._cursor == (slots[-1] + 1) % self._total_shape[0]
            ):
                writer._cursor = int(slots[0])
                writer._write_count = max(0, writer._write_count - len(slots))


def _declared(schema: Any) -> Node:
    tree = storable("schema", schema)
    for path, field in fields_of(tree).items():
        if field.history is not None:
            fix = "TorchRL's writers choose any slot, so frames cannot be shared: remove it."
            raise StructureError(path, "a field without history=", brief(field), fix)
        if field.device not in (None, "cpu"):
            raise DeviceError(path, "cpu", field.device, "Remove the field's device.")
    return offering(tree, batch="", ignore="")  # ignoring would drop every undeclared key


def _refuse_assignment_by_key() -> None:
    """TorchRL runs `buffer[key] = value` as `buffer[:][key] = value`, which would be lost.

    It tells the storage nothing, so only the stack shows that it is about to.
    """
    frame: Any = sys._getframe(2)
    for _ in range(_CALLS_FROM_BUFFER):
        if frame.f_code is _ASSIGNMENT:
            key = frame.f_locals["index"]
            if isinstance(key, str) or (isinstance(key, tuple) and isinstance(key[0], str)):
                raise TypeError(
                    f"A column cannot be assigned. Use buffer.set_({key!r}, value) to change one; "
                    "to add one, set it on buffer[:] and pass that to buffer.write_all."
                )
        if not (frame := frame.f_back):
            return


def _dense(data: Any, path: str = "") -> Any:
    if isinstance(data, LazyStackedTensorDict):
        raise StructureError(path, "one tensor for each key", "a lazy stack", "Call .contiguous().")
    if not is_tensor_collection(data):
        raise StructureError(path, "a TensorDict", f"a {type(data).__name__}", "Wrap it in one.")
    for key, part in data.items():
        if not (torch.is_tensor(part) or is_non_tensor(part)):
            _dense(part, join(path, key))
    return data


def _require_same(given: list[tuple[str, ...]], stored: list[tuple[str, ...]]) -> None:
    for keys in sorted(set(given) ^ set(stored)):
        words = "no non-tensor entry", "a non-tensor entry"
        expected, found = words[keys in stored], words[keys in given]
        raise StructureError("/".join(keys), expected, found, _FIRST.note)


def _inferred(value: Any, lead: int, declared: Node | None, *, on_device: bool = False) -> Node:
    """What is `declared`, and a field like its tensor for each other key of `value`."""

    def expand(pair: tuple[Any, Node | None]) -> object:
        part, node = pair
        if isinstance(node, Field) or (node and not isinstance(part, dict)):
            return node
        if not isinstance(part, dict):
            array = read_array(part, "")
            if (dtype := dtype_name(array)) not in DTYPES:
                raise DTypeError("", "a dtype of NumPy's", dtype, "Pass value.float().")
            device = device_of(array) if on_device else None
            field = Field(tuple(array.shape[lead:]), dtype, device=device)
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


def _leaves(schema: Schema, value: Any) -> list[Any]:
    return list(map(leaves_of(value).__getitem__, schema.fields))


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
