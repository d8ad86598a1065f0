"""Registers `ArrayDict` as a torch pytree, without being the one to import torch."""

from collections.abc import Iterable
from typing import Any

from obsbuf._arraydict.arraydict import ArrayDict, assemble
from obsbuf._contract.schema import Schema
from obsbuf._device.tensors import dtype_name, is_tensor
from obsbuf._imports import when_imported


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


def register_with_torch() -> None:
    when_imported("torch.utils._pytree", _register)
