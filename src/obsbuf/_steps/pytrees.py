"""Makes batches pytrees of torch and JAX, without being the one to import either."""

import ast
import dataclasses
import functools
import json
from collections.abc import Iterable, Mapping
from typing import Any

from obsbuf._contract.nests import map_leaves, map_tree
from obsbuf._contract.serial import kept_key
from obsbuf._contract.tree import name_of
from obsbuf._imports import when_imported
from obsbuf._steps.batch import Rows


def register_batches(*kinds: type[Rows]) -> None:
    for kind in kinds:
        when_imported("torch.utils._pytree", functools.partial(_with_torch, kind))
        when_imported("jax.tree_util", functools.partial(_with_jax, kind))


@dataclasses.dataclass(frozen=True)
class _Structure:
    """All of a batch but its leaves. It is compared by its texts, which both libraries can hash.

    Batches whose keys differ only in order, as a file's and a buffer's may, have equal structures.
    """

    sorted_nest: str
    nest: Any = dataclasses.field(compare=False)  # with a number for each leaf
    task: str


def _flatten(batch: Rows) -> tuple[list[tuple[str, Any]], _Structure]:
    """The leaves with their paths. Nests are opened here, as torch counts a None as a leaf."""
    leaves: list[tuple[str, Any]] = []

    def number(path: str, leaf: Any) -> int:
        leaves.append((path, leaf))
        return len(leaves) - 1

    parts = batch._arrays()
    sorted_nest = map_leaves(number, {name: _sorted(part) for name, part in parts.items()})
    nest = map_leaves(lambda _path, _leaf, place: place, parts, sorted_nest)
    task = json.dumps(getattr(batch, "task", None))
    return leaves, _Structure(repr(sorted_nest), nest, task)


def _sorted(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _sorted(value[key]) for key in sorted(value, key=name_of)}
    return tuple(map(_sorted, value)) if isinstance(value, tuple) else value


def _dumped(structure: _Structure) -> dict[str, str]:
    def children(_: str, part: Any) -> Any:
        if isinstance(part, dict):
            return {kept_key(key): child for key, child in part.items()}
        return part if isinstance(part, tuple) else None

    nest = map_tree(lambda _, number: number, structure.nest, children)
    return vars(structure) | {"nest": repr(nest)}


def _loaded(texts: dict[str, str]) -> _Structure:
    return _Structure(**texts | {"nest": ast.literal_eval(texts["nest"])})


def _unflatten(kind: Any, structure: _Structure, leaves: Iterable[Any]) -> Any:
    values, task = list(leaves), json.loads(structure.task)
    parts = map_leaves(lambda _, number: values[number], structure.nest)
    return kind(**parts) if task is None else kind(**parts, task=task)


def _with_torch(kind: type[Rows], pytree: Any) -> None:
    class PathKey(pytree.MappingKey):  # type: ignore[misc]
        def get(self, batch: Rows) -> Any:
            return dict(_flatten(batch)[0])[self.key]

    def flatten(batch: Rows, *, keyed: bool = False) -> tuple[list[Any], _Structure]:
        leaves, structure = _flatten(batch)
        return [(PathKey(path), leaf) if keyed else leaf for path, leaf in leaves], structure

    pytree.register_pytree_node(
        kind,
        flatten,
        lambda leaves, structure: _unflatten(kind, structure, leaves),
        serialized_type_name=f"obsbuf.{kind.__name__}",
        to_dumpable_context=_dumped,
        from_dumpable_context=_loaded,
        flatten_with_keys_fn=functools.partial(flatten, keyed=True),
    )


def _with_jax(kind: type[Rows], tree_util: Any) -> None:
    def flatten(batch: Rows) -> tuple[list[Any], _Structure]:
        leaves, structure = _flatten(batch)
        return [(tree_util.DictKey(path), leaf) for path, leaf in leaves], structure

    tree_util.register_pytree_with_keys(kind, flatten, functools.partial(_unflatten, kind))
