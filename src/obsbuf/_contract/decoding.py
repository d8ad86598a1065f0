"""From stored uint8 images to a network's input, after they have crossed the bus."""

from typing import Any

from obsbuf._contract.faults import shape_fault
from obsbuf._contract.reading import FieldPart, read
from obsbuf._contract.tree import Node, fields_of
from obsbuf._device.tensors import dtype_name, is_tensor
from obsbuf._errors import DTypeError, brief


def decoded(tree: Node, value: Any, dtype: Any, channels_last: bool) -> list[Any]:
    import torch

    dtype = torch.float32 if dtype is None else dtype
    if not getattr(dtype, "is_floating_point", False):
        raise DTypeError("dtype", "a torch float type", brief(dtype), "Pass torch.float32, say.")
    leaves = dict.fromkeys(fields_of(tree))

    def visit(part: FieldPart) -> None:
        field, leaf = part.field, part.array
        if field.dtype.name == "uint8" and {"H", "W"} <= set(field._names):
            if not is_tensor(leaf) or leaf.dtype != torch.uint8:
                found = f"{dtype_name(leaf)} in a {type(leaf).__name__}"
                fix = "Decode once, and only values that arrived on a device."
                raise DTypeError(part.path, "a uint8 tensor", found, fix)
            lead = leaf.ndim - len(field.shape)
            if leaf.shape[lead:] != field.shape:
                raise shape_fault(part._replace(batch=tuple(leaf.shape[: max(lead, 0)])))
            moved = channels_last and field._names[-3:] == ("C", "H", "W")
            leaf = leaf.movedim(-3, -1) if moved else leaf
            leaf = leaf.to(dtype, memory_format=torch.contiguous_format).div_(255)
            leaf = leaf.movedim(-1, -3) if moved else leaf
        leaves[part.path] = leaf

    read(tree, value, (), visit)
    return list(leaves.values())
