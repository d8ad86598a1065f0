"""A checked storage for TorchRL's replay buffers, and `ArrayDict` to and from `TensorDict`."""

import copy
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_map

from obsbuf._arguments import flag, whole_number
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
from obsbuf._errors import DeviceError, DTypeError, StructureError, brief
from obsbuf._memory.limits import available_cores
from obsbuf._memory.packing import Array, Shape
from obsbuf._pickling import read_state, versioned
from obsbuf._steps.declarations import storable
from obsbuf.integrations._rows import set_by_first
from obsbuf.integrations._widening import widened

try:
    from tensordict import (
        LazyStackedTensorDict,
        MemoryMappedTensor,
        TensorDict,
        TensorDictBase,
        is_tensor_collection,
        is_tensorclass,
    )
    from tensordict.utils import is_non_tensor
    from torchrl.data import (
        LazyTensorStorage,
        ReplayBuffer,
        RoundRobinWriter,
        TensorDictMaxValueWriter,
        TensorDictReplayBuffer,
    )
except ImportError as error:
    raise ImportError('This adapter needs TorchRL: pip install "obsbuf[torchrl]"') from error

__all__ = ["Storage", "from_tensordict", "to_tensordict"]

_REBUILT = {"_tensors", "_arrays", "_addresses", "_transfer", "_build", "_objects"}
_SAMPLED = frozenset({"index", "index_generation", "priority_weight"})  # put in each sample anew
_LARGEST_KEPT = 1 << 28  # a larger read is one of the whole buffer, and too rare to keep memory for
_FIRST = set_by_first("write", "schema=")
_ASSIGNMENT = inspect.unwrap(ReplayBuffer.__setitem__).__code__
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
    value, batch = _plain(_dense(data)), tuple(data.batch_size)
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
            whole_number("max_size", max_size, least=1),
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
            return torch.compiler.disable(self.set)(cursor, data, set_cursor=set_cursor)  # type: ignore[no-any-return]
        was_empty, size = not self.initialized, self.max_size
        index, objects = _host_index(cursor), list[tuple[str, ...]]()
        try:
            data = _stacked(data) if isinstance(data, list) else data
            value = _plain(data, objects)
            if was_empty:
                self._init(data if isinstance(index, int) else _first(data))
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
            except DTypeError:
                if not self._write_widened(index, value):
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
            self._get_new_len(data, cursor)
        self._bump_mutation_revision()

    def get(self, index: Any) -> Any:
        """Slices give views, as samplers need. Any other index gives rows that never change."""
        if self._compilable and torch.compiler.is_compiling():
            return torch.compiler.disable(self.get)(index)
        parts = index if isinstance(index, tuple) else (index,)
        if (rows := self._rows(parts)) is None:
            found = super().get(index)
            if not any(part is ... or isinstance(part, slice) for part in parts):
                return _mapped(found, lambda part: part.clone())
            _refuse_assignment_by_key()
            # The stored containers are locked, and a key that the caller sets is not to be stored.
            return _mapped(found, lambda part: part if torch.is_tensor(part) else part.copy())
        fetch = self._transfer(rows.shape).fetch
        tensors = fetch(native.take_rows, self._columns(), rows.ravel(), self._threads)
        return self._build(iter(tensors), rows.shape)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["initialized"]:
            if not torch.is_tensor(saved := state_dict["_storage"]):
                saved = TensorDict().load_state_dict(copy.copy(saved), strict=False)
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

    def _init(self, data: Any) -> None:
        """Allocate for items like `data`, which lacks the first axis."""
        value = _plain(data, [])
        leaves = list(leaves_of(value).values())
        for leaf in leaves if self._follows_data else ():
            self.device = leaf.device
        like = data if is_tensor_collection(data) else leaves[0]
        inner = like.shape[: self.ndim - 1]
        shape = (-(-self.max_size // inner.numel()), *inner)
        schema = Schema(_inferred(value, len(inner), self._declared))
        with torch.inference_mode(False):  # or TorchRL could not update rows in place later
            tensors = map(torch.as_tensor, ArrayDict.zeros(schema, shape)._leaves)
            storage = _holding(data, schema._tree, tensors, shape[0])
            if self.shared_init:  # TorchRL maps files, which every process then finds
                super()._init(_first(storage))
            else:
                self._storage = storage.consolidate() if self._consolidates(storage) else storage
        self.initialized, self.max_size = True, shape[0] * inner.numel()
        self._adopt()
        if any(getattr(buffer, "shared", False) for buffer in self._attached_entities):
            self._share_memory_()

    def _consolidates(self, storage: Any) -> bool:
        if self.consolidated and not is_tensor_collection(storage):
            raise ValueError("consolidated: only a storage of TensorDicts can be consolidated.")
        return bool(self.consolidated)

    def _wait_for_init(self) -> None:
        super()._wait_for_init()
        self.max_size = self._storage.shape[: self.ndim].numel()
        self._adopt()

    def _adopt(self) -> None:
        """Derive everything else from `_storage`."""
        self._objects: list[tuple[str, ...]] = []
        value = _plain(self._storage, self._objects)
        self._schema = Schema(_inferred(value, self.ndim, self._declared))
        plan = self._schema._plan
        # Locked, so that no tensor is replaced behind `_tensors`.
        _mapped(self._storage, lambda part: torch.is_tensor(part) or part.lock_())
        self._tensors = _leaves(self._schema, value)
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

    def _match_own_keys(self, index: Any, value: dict[str, Any]) -> None:
        """TorchRL puts keys of its own into some writes, and not into others."""
        fields = self._schema._plan.fields
        if any(isinstance(w, TensorDictMaxValueWriter) for w in self._writers()):
            value.pop("index", None)  # this writer adds it in `add`, but not in `extend`
            if "index" in fields:
                value["index"] = np.asarray(index)
        for key in [key for key in _SAMPLED if (key in value) != (key in fields)]:
            if any(isinstance(each, TensorDictReplayBuffer) for each in self._attached_entities):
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

    def _write_widened(self, index: Any, value: Any) -> bool:
        """Write into wider columns, if any can widen. Another process would go on with the old."""
        if any(each.is_shared() or isinstance(each, MemoryMappedTensor) for each in self._tensors):
            return False
        values, fields, columns = leaves_of(value), self._schema._plan.fields, self._columns()
        wider = [
            widened(path, column, values[path], self.ndim)
            if path in values and field._remedies == _FIRST
            else column
            for (path, field), column in zip(fields.items(), columns, strict=True)
        ]
        if all(new is old for new, old in zip(wider, columns, strict=True)):
            return False
        before = self._storage
        try:
            with torch.inference_mode(False):
                storage = _holding(before, self._schema._tree, map(torch.from_numpy, wider))
                self._storage = storage.consolidate() if self._consolidates(storage) else storage
            self._adopt()
            self._write(index, value)
        except Exception:
            self._storage = before
            self._adopt()
            raise
        return True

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
                raise TypeError(f"A column cannot be replaced: use buffer.set_({key!r}, value).")
        if not (frame := frame.f_back):
            return


def _parts(data: Any) -> dict[Any, Any] | None:
    """What a container holds, by key or by position. None for anything else."""
    if isinstance(data, TensorDictBase) or type(data) is dict:
        return dict(data.items())
    if is_tensorclass(data):
        return {key: part for key, part in data._tensordict.items() if part is not None}
    parts, layout = _one_level(data)
    if layout.is_leaf():
        return None
    return dict(
        zip(data if isinstance(data, dict) else map(str, range(len(parts))), parts, strict=True)
    )


def _one_level(data: Any) -> tuple[list[Any], Any]:
    return tree_flatten(data, is_leaf=lambda part: part is not data)


def _mapped(data: Any, change: Callable[[Any], Any]) -> Any:
    """Change each tensor and each outermost TensorDict of a pytree."""
    return (
        change(data)
        if is_tensor_collection(data)
        else tree_map(change, data, is_leaf=is_tensor_collection)
    )


def _first(data: Any) -> Any:
    return _mapped(data, lambda part: part[0])


def _stacked(items: list[Any]) -> Any:
    try:
        return tree_map(lambda *parts: torch.stack(parts), *items, is_leaf=is_tensor_collection)
    except (RuntimeError, TypeError, ValueError) as error:
        fix = "A list holds one item for each row. Pass a batch of several parts as a tuple."
        raise StructureError("", "a list of like items", f"others ({error})", fix) from None


def _plain(data: Any, objects: list[Any] | None = None, keys: tuple[Any, ...] = ()) -> Any:
    """The tensors, in dicts. The keys of a TensorDict's other entries are appended to `objects`.

    Not by `map_tree`, whose calls for each leaf would add a tenth to a write.
    """
    if isinstance(data, torch.Tensor):
        return data
    is_collection = type(data) is TensorDict or is_tensor_collection(data)
    parts = data if type(data) is TensorDict else None if is_non_tensor(data) else _parts(data)
    if parts is None:
        expected, fix = "a tensor, or a TensorDict or pytree of them", "Convert or exclude it."
        raise StructureError("/".join(map(str, keys)), expected, f"a {type(data).__name__}", fix)
    objects, value = objects if is_collection else None, {}
    for key, part in parts.items():
        if isinstance(part, torch.Tensor):
            value[key] = part
        elif objects is not None and type(part) is not TensorDict and is_non_tensor(part):
            objects.append((*keys, key))
        else:
            value[key] = _plain(part, objects, (*keys, key))
    return value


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


def _leaves(schema: Schema, value: Any) -> list[Any]:
    return list(map(leaves_of(value).__getitem__, schema.fields))


def _holding(like: Any, node: Node, tensors: Iterator[Any], size: int | None = None) -> Any:
    """The containers of `like` around `tensors`. With a `size`, `like` is one item of so many."""
    if isinstance(node, Field):
        return next(tensors)
    given = _parts(like) if like is not None and not torch.is_tensor(like) else None
    parts = {
        node.key(name): _holding((given or {}).get(node.key(name)), child, tensors, size)
        for name, child in node.children.items()
    }
    if given is None:  # only the schema has it, so this write will be refused
        return parts
    if not is_tensor_collection(like):
        return _container(like)(parts)
    lead = () if size is None else (size,)
    for key, part in given.items():
        if is_non_tensor(part) and not node.ignores_unknown:
            parts[key] = (
                part.copy() if size is None else torch.empty_like(part.expand(size, *part.shape))
            )
    names = [*[None] * len(lead), *like.names] if any(like.names) else None
    storage = TensorDict(parts, (*lead, *like.batch_size), device="cpu", names=names)
    return _container(like)(storage)


def _container(like: Any) -> Callable[[Any], Any]:
    """What makes a container of the kind of `like` from its parts: a TensorDict or a dict."""
    if is_tensorclass(like):
        absent = dict(like._non_tensordict)
        return lambda parts: type(like)._from_tensordict(parts, dict(absent))
    if isinstance(like, TensorDictBase) or type(like) is dict:
        return lambda parts: parts
    layout, keys = _one_level(like)[1], list(_parts(like) or ())
    return lambda parts: layout.unflatten([parts[key] for key in keys])


def _builder(node: Node, part: Any, ndim: int) -> Callable[[Iterator[Any], Shape], Any]:
    """A function that nests gathered tensors like `part`, without checking their shapes again."""
    if isinstance(node, Field):
        return lambda tensors, shape: next(tensors)
    parts: Any = _parts(part)
    keys, wrap = map(node.key, node.children), _container(part)
    children = [
        (key, _builder(child, parts[key], ndim))
        for key, child in zip(keys, node.children.values(), strict=True)
    ]
    if not is_tensor_collection(part):
        return lambda tensors, shape: wrap({key: build(tensors, shape) for key, build in children})
    inner, names, device = part.batch_size[ndim:], part.names[ndim:], part.device

    def build_all(tensors: Iterator[Any], shape: Shape) -> Any:
        return TensorDict._new_unsafe(
            {key: build(tensors, shape) for key, build in children},
            torch.Size((*shape, *inner)),
            device,
            [*[None] * len(shape), *names] if any(names) else None,
        )

    return (lambda *given: wrap(build_all(*given))) if is_tensorclass(part) else build_all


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
