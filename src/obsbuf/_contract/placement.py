"""Conforms a value onto devices. What is on a device already never comes back to the host."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from obsbuf._contract import faults
from obsbuf._contract.padding import outside
from obsbuf._contract.plan import Plan, arranged, can_fail, download_into
from obsbuf._contract.reading import FieldPart
from obsbuf._device.casts import checked_cast
from obsbuf._device.cuda import gpu_for
from obsbuf._device.faults import watched
from obsbuf._device.names import device_of
from obsbuf._device.tensors import to_host, torch_dtype
from obsbuf._device.transfer import upload
from obsbuf._errors import together
from obsbuf._memory.packing import Shape


class DeferredCheck(NamedTuple):
    """A check of values whose answer is still on the device."""

    part: FieldPart
    failed: Any


def conform_onto(
    plan: Plan, value: object, batch: Shape, devices: Sequence[str | None]
) -> list[Any]:
    """New leaves on resolved `devices`. Waits for a device only if a cast there could fail."""
    leaves, checks = place(plan, value, batch, devices, copy=True)
    failures = {check.part.path: check.part for check in checks if to_host(check.failed)}
    if failures:
        raise together([faults.cast_fault(each, to_host(each.array)) for each in failures.values()])
    return leaves


def place(
    plan: Plan, value: object, batch: Shape, devices: Sequence[str | None], *, copy: bool
) -> tuple[list[Any], list[DeferredCheck]]:
    """Never waits for a device that it writes to. Without `copy`, leaves may view `value`."""
    arrays, elsewhere = plan.split(value, batch)
    targets = dict(zip(plan.fields, devices, strict=True))
    remote, uploads = defaultdict(list), defaultdict(dict)  # type: ignore[var-annotated]
    for_host = []
    for part in elsewhere:
        if targets[part.path] in (None, "cpu"):
            for_host.append(part)
        else:
            remote[part.path].append(arranged(part))
    if for_host:
        download_into([(plan, arrays, for_host)])
    host = dict(zip(plan.fields, arrays, strict=True))
    for path, device in targets.items():
        covered = sum(math.prod(part.batch) for part in remote.get(path, ()))
        if device and not (path in remote and covered == math.prod(batch)):
            uploads[device][path] = host[path]

    leaves: dict[str, Any] = {path: None if path in remote else host[path] for path in host}
    for device, group in uploads.items():
        leaves.update(zip(group, upload(group, device), strict=True))
    checks: list[DeferredCheck] = []
    for path, parts in remote.items():
        for part in parts:
            with watched(path, device_of(part.array), device := targets[path]):
                values = _cast(part, device, checks)
                if not (part.place or copy or part.borrowed):
                    leaves[path] = values
                    continue
                if leaves[path] is None:
                    leaves[path] = values.new_empty(host[path].shape)
                leaves[path][part.place].copy_(values)
            if part.borrowed and (gpu := gpu_for(device_of(part.array))):
                gpu.pace(0, part.array)
    return list(leaves.values()), checks


def _cast(part: FieldPart, device: str | None, checks: list[DeferredCheck]) -> Any:
    values, field = part.array.to(device), part.field
    if not can_fail(part):
        return values.to(torch_dtype(field.dtype))
    result, failed = checked_cast(values, field.dtype, field.lossy, field.finite)
    if part.most is not None:
        failed = failed | outside(result, part.most).any()
    checks.append(DeferredCheck(part, failed))
    return result
