"""Makes batches pytrees of torch and JAX, without being the one to import either."""

import ast
import functools
import json
from collections.abc import Iterable
from typing import Any

from obsbuf._contract.nests import map_leaves
from obsbuf._imports import when_imported
from obsbuf._steps.batch import Rows


def register_batches(*kinds: type[Rows]) -> None:
    for kind in kinds:
        when_imported("torch.utils._pytree", functools.partial(_with_torch, kind))
        when_imported("jax.tree_util", functools.partial(_with_jax, kind))


def _flatten(batch: Rows) -> tuple[list[tuple[str, Any]], tuple[str, str]]:
    """The leaves with their paths, and the rest as two texts, which both libraries can hash.

    The nests are flattened here, as torch would count each None in them as a leaf.
    """
    leaves: list[tuple[str, Any]] = []

    def number(path: str, leaf: Any) -> int:
        leaves.append((path, leaf))
        return len(leaves) - 1

    structure = map_leaves(number, batch._arrays())
    return leaves, (repr(structure), json.dumps(getattr(batch, "task", None)))


_structure = functools.lru_cache(64)(ast.literal_eval)


def _unflatten(kind: Any, context: tuple[str, str], leaves: Iterable[Any]) -> Any:
    values, task = list(leaves), json.loads(context[1])
    parts = map_leaves(lambda _, number: values[number], _structure(context[0]))
    return kind(**parts) if task is None else kind(**parts, task=task)


def _with_torch(kind: type[Rows], pytree: Any) -> None:
    def flatten(batch: Rows, *, keyed: bool = False) -> tuple[list[Any], tuple[str, str]]:
        leaves, context = _flatten(batch)
        return [(pytree.MappingKey(p), leaf) if keyed else leaf for p, leaf in leaves], context

    pytree.register_pytree_node(
        kind,
        flatten,
        lambda leaves, context: _unflatten(kind, context, leaves),
        serialized_type_name=f"obsbuf.{kind.__name__}",
        to_dumpable_context=list,
        from_dumpable_context=tuple,
        flatten_with_keys_fn=functools.partial(flatten, keyed=True),
    )


def _with_jax(kind: type[Rows], tree_util: Any) -> None:
    def flatten(batch: Rows) -> tuple[list[Any], tuple[str, str]]:
        leaves, context = _flatten(batch)
        return [(tree_util.DictKey(path), leaf) for path, leaf in leaves], context

    tree_util.register_pytree_with_keys(kind, flatten, functools.partial(_unflatten, kind))
