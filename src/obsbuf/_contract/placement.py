"""Conforms a value onto devices. What is on a device already never comes back to the host."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from obsbuf._contract import faults
from obsbuf._contract.plan import Plan, can_fail, write_piece
from obsbuf._contract.reading import Piece
from obsbuf._device.casts import checked_cast
from obsbuf._device.cuda import gpu_for
from obsbuf._device.faults import watched
from obsbuf._device.names import device_of
from obsbuf._device.tensors import to_host, torch_dtype
from obsbuf._device.transfer import upload
from obsbuf._errors import together
from obsbuf._memory.packing import Shape


class DeferredCheck(NamedTuple):
    """A range check whose answer is still on the device."""

    piece: Piece
    failed: Any


def conform_onto(
    plan: Plan, value: object, batch: Shape, devices: Sequence[str | None]
) -> list[Any]:
    """New leaves on resolved `devices`. Waits for a device only if a cast there could fail."""
    leaves, checks = place(plan, value, batch, devices, copy=True)
    failures = {check.piece.path: check.piece for check in checks if check.failed}
    if failures:
        raise together([faults.cast_fault(each, to_host(each.array)) for each in failures.values()])
    return leaves


def place(
    plan: Plan, value: object, batch: Shape, devices: Sequence[str | None], *, copy: bool
) -> tuple[list[Any], list[DeferredCheck]]:
    """Never waits for a device that it writes to. Without `copy`, leaves may view `value`."""
    arrays, pieces = plan.conform_on_host(value, batch)
    host = dict(zip(plan.fields, arrays, strict=True))
    targets = dict(zip(plan.fields, devices, strict=True))
    remote, uploads = defaultdict(list), defaultdict(dict)  # type: ignore[var-annotated]
    for piece in pieces:
        if targets[piece.path] in (None, "cpu"):
            write_piece(piece, host[piece.path])
        else:
            remote[piece.path].append(piece)
    for path, device in targets.items():
        covered = sum(math.prod(piece.batch) for piece in remote.get(path, ()))
        if device and not (path in remote and covered == math.prod(batch)):
            uploads[device][path] = host[path]

    leaves: dict[str, Any] = {path: None if path in remote else host[path] for path in host}
    for device, group in uploads.items():
        leaves.update(zip(group, upload(group, device), strict=True))
    checks: list[DeferredCheck] = []
    for path, parts in remote.items():
        for piece in parts:
            with watched(path, device_of(piece.array), device := targets[path]):
                values = _cast(piece, device, checks)
                if not (piece.place or copy or piece.borrowed):
                    leaves[path] = values
                    continue
                if leaves[path] is None:
                    leaves[path] = values.new_empty(host[path].shape)
                leaves[path][piece.place].copy_(values)
            if piece.borrowed and (gpu := gpu_for(device_of(piece.array))):
                gpu.pace(0, piece.array)
    return list(leaves.values()), checks


def _cast(piece: Piece, device: str | None, checks: list[DeferredCheck]) -> Any:
    values, field = piece.array.to(device), piece.field
    if not can_fail(piece):
        return values.to(torch_dtype(field.dtype))
    result, failed = checked_cast(values, field.dtype, field.lossy)
    checks.append(DeferredCheck(piece, failed))
    return result
