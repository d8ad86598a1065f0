"""Take apart and rebuild what TorchRL stores: TensorDicts, tensorclasses, tensors and pytrees."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from tensordict import (
    LazyStackedTensorDict,
    TensorDict,
    TensorDictBase,
    is_tensor_collection,
    is_tensorclass,
)
from tensordict.utils import is_non_tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from obsbuf._contract.field import Field
from obsbuf._contract.nests import leaves_of
from obsbuf._contract.tree import Node
from obsbuf._errors import StructureError
from obsbuf._memory.packing import Shape


def plain(data: Any, objects: list[Any] | None = None, keys: tuple[Any, ...] = ()) -> Any:
    """The tensors, in dicts. The keys of a TensorDict's other entries are appended to `objects`.

    Not by `map_tree`, whose calls for each leaf would add a tenth to a write.
    """
    if isinstance(data, torch.Tensor):
        return data
    parts = data if type(data) is TensorDict else None if is_non_tensor(data) else _parts(data)
    if parts is None:
        expected, fix = "a tensor, or a TensorDict or pytree of them", "Convert or exclude it."
        raise StructureError("/".join(map(str, keys)), expected, type(data).__name__, fix)
    has_keys = type(data) is TensorDict or (is_tensor_collection(data) and not _is_ragged(data))
    objects, value = objects if has_keys else None, {}
    for key, part in parts.items():
        if isinstance(part, torch.Tensor):
            value[key] = part
        elif objects is not None and type(part) is not TensorDict and is_non_tensor(part):
            objects.append((*keys, key))
        else:
            value[key] = plain(part, objects, (*keys, key))
    return value


def map_outermost(data: Any, change: Callable[[Any], Any]) -> Any:
    """Change each tensor and each outermost TensorDict of a pytree."""
    return (
        change(data)
        if is_tensor_collection(data)
        else tree_map(change, data, is_leaf=is_tensor_collection)
    )


def first_row(data: Any) -> Any:
    return map_outermost(data, lambda part: part[0])


def leading_part(data: Any) -> Any:
    """Something with the leading axes of `data`."""
    return data if is_tensor_collection(data) else tree_leaves(data, is_tensor_collection)[0]


def stacked(data: Any, is_item: bool) -> Any:
    """`data`, with any list or lazy stack of rows made dense."""
    if type(data) is LazyStackedTensorDict and data.stack_dim == 0 and not is_item:
        data = list(data.tensordicts)
    if not isinstance(data, list):
        return data
    try:
        return tree_map(lambda *parts: torch.stack(parts), *data, is_leaf=is_tensor_collection)
    except (RuntimeError, TypeError, ValueError) as error:
        expected = "rows with the same keys and shapes"
        fix = "A list or a lazy stack holds one item for each row. Pass several parts as a tuple."
        raise StructureError("", expected, f"others ({error})", fix) from None


def holding(like: Any, node: Node, tensors: Iterator[Any], size: int | None = None) -> Any:
    """The containers of `like` around `tensors`. With a `size`, `like` is one item of so many."""
    if isinstance(node, Field):
        return next(tensors)
    given = _parts(like) if like is not None and not torch.is_tensor(like) else None
    parts = {
        node.key(name): holding((given or {}).get(node.key(name)), child, tensors, size)
        for name, child in node.children.items()
    }
    if given is None:  # only the schema has it, so this write will be refused
        return parts
    if not is_tensor_collection(like):
        return _container(like)(parts)
    lead = () if size is None else (size,)
    if _is_ragged(like):
        return LazyStackedTensorDict(*parts.values(), stack_dim=like.stack_dim + len(lead))
    for key, part in given.items():
        if is_non_tensor(part) and not node.ignores_unknown:
            parts[key] = (
                part.copy() if size is None else torch.empty_like(part.expand(size, *part.shape))
            )
    names = [*[None] * len(lead), *like.names] if any(like.names) else None
    storage = TensorDict(parts, (*lead, *like.batch_size), device="cpu", names=names)
    return _container(like)(storage)


def builder(node: Node, part: Any, ndim: int) -> Callable[[Iterator[Any], Shape], Any]:
    """A function that nests gathered tensors like `part`, without checking their shapes again."""
    if isinstance(node, Field):
        return lambda tensors, shape: next(tensors)
    parts: Any = _parts(part)
    keys, wrap = map(node.key, node.children), _container(part)
    children = [
        (key, builder(child, parts[key], ndim))
        for key, child in zip(keys, node.children.values(), strict=True)
    ]
    if not is_tensor_collection(part):
        return lambda tensors, shape: wrap({key: build(tensors, shape) for key, build in children})
    if isinstance(part, LazyStackedTensorDict):
        return lambda tensors, shape: LazyStackedTensorDict(
            *(build(tensors, shape) for _, build in children),
            stack_dim=part.stack_dim - ndim + len(shape),
        )
    inner, names, device = part.batch_size[ndim:], part.names[ndim:], part.device

    def build_all(tensors: Iterator[Any], shape: Shape) -> Any:
        return TensorDict._new_unsafe(
            {key: build(tensors, shape) for key, build in children},
            torch.Size((*shape, *inner)),
            device,
            [*[None] * len(shape), *names] if any(names) else None,
        )

    return (lambda *given: wrap(build_all(*given))) if is_tensorclass(part) else build_all


def read_dump(checkpointer: Any, path: Any, stored: Any) -> tuple[Any, int]:
    """The mapped files and the length that one of TorchRL's checkpointers would load.

    It finds the leaves of a pytree by the containers of `stored`.
    """
    is_pytree = stored is not None and not is_tensor_collection(stored)
    parts = map_outermost(stored, lambda _: _Receiver()) if is_pytree else _Receiver()
    storage = SimpleNamespace(initialized=is_pytree, _storage=parts, _init=lambda _: None)
    checkpointer.loads(storage, path)
    return tree_map(lambda part: part.received, parts), storage._len


class _Receiver:
    """Keeps what it is told to copy."""

    received: Any = None

    def copy_(self, value: Any) -> None:
        self.received = value

    update_ = copy_


def _parts(data: Any) -> dict[Any, Any] | None:
    """What a container holds, by key or by position. None for anything else."""
    if _is_ragged(data):
        return {str(place): member for place, member in enumerate(data.tensordicts)}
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


def _is_ragged(data: Any) -> bool:
    """Whether it is a lazy stack of unlike members, such as agents, with columns for each."""
    if not isinstance(data, LazyStackedTensorDict):
        return False
    first, *others = (
        {path: leaf.shape for path, leaf in leaves_of(plain(member, [])).items()}
        for member in data.tensordicts
    )
    return any(other != first for other in others)


def _one_level(data: Any) -> tuple[list[Any], Any]:
    return tree_flatten(data, is_leaf=lambda part: part is not data)


def _container(like: Any) -> Callable[[Any], Any]:
    """What makes a container of the kind of `like` from its parts: a TensorDict or a dict."""
    if is_tensorclass(like):
        absent = dict(like._non_tensordict)
        return lambda parts: type(like)._from_tensordict(parts, dict(absent))
    if isinstance(like, TensorDictBase) or type(like) is dict:
        return lambda parts: parts
    layout, keys = _one_level(like)[1], list(_parts(like) or ())
    return lambda parts: layout.unflatten([parts[key] for key in keys])
