"""Registers `ArrayDict` as a torch pytree, without being the one to import torch."""

import importlib.util
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from obsbuf._arraydict.arraydict import ArrayDict, assemble
from obsbuf._contract.schema import Schema
from obsbuf._device.tensors import dtype_name, is_tensor

_PYTREE = "torch.utils._pytree"


def _flatten(block: ArrayDict) -> tuple[list[Any], Schema]:
    # Sorted, because schemas that differ only in the order of their keys are equal.
    leaves = dict(zip(block.schema.fields, block._leaves, strict=True))
    return [leaves[path] for path in sorted(leaves)], block.schema


def _unflatten(values: Iterable[Any], schema: Schema) -> Any:
    """An `ArrayDict` if the leaves still fit the schema, else plain dicts and tuples of them."""
    by_path = dict(zip(sorted(schema.fields), values, strict=True))
    leaves = [by_path[path] for path in schema.fields]
    batches = set()
    for leaf, field in zip(leaves, schema.fields.values(), strict=True):
        if not hasattr(leaf, "dtype") or dtype_name(leaf) != field.dtype.name:
            return schema._plan.nest(leaves)
        lead = max(leaf.ndim - len(field.shape), 0)
        batches.add(tuple(leaf.shape[:lead]) if leaf.shape[lead:] == field.shape else None)
    if len(batches) != 1 or (batch := batches.pop()) is None or len({*map(is_tensor, leaves)}) > 1:
        return schema._plan.nest(leaves)
    return assemble(schema, batch, leaves)


def _register(pytree: Any) -> None:
    def flatten_with_keys(block: ArrayDict) -> tuple[list[Any], Schema]:
        keys = map(pytree.MappingKey, sorted(block.schema.fields))
        return list(zip(keys, _flatten(block)[0], strict=True)), block.schema

    pytree.register_pytree_node(
        ArrayDict,
        _flatten,
        _unflatten,
        serialized_type_name="obsbuf.ArrayDict",
        to_dumpable_context=Schema.to_json,
        from_dumpable_context=Schema.from_json,
        flatten_with_keys_fn=flatten_with_keys,
    )


class _AfterImport:
    """A finder that lets the usual ones load torch's pytree module, and registers afterwards."""

    _searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _PYTREE or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _PYTREE:  # a bundler's loader serves many modules
                    _register(module)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register_with_torch() -> None:
    if _PYTREE in sys.modules:
        _register(sys.modules[_PYTREE])
    else:
        sys.meta_path.insert(0, _AfterImport())
