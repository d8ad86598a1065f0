"""Device names, parsed and validated before torch sees them: it reads `cuda:256` as `cuda:0`."""

import os
import re
import sys
from typing import Any

from obsbuf._errors import DeviceError, brief, printable

_NAME = re.compile(r"([a-z_]+)(?::(0|[1-9][0-9]{0,8}))?")
_VISIBLE = "CUDA_VISIBLE_DEVICES"


def parse_device(device: object, path: str = "device") -> str:
    """Return the device's name in its one spelling. It need not exist on this machine."""
    torch = sys.modules.get("torch")
    name = str(device) if torch and isinstance(device, torch.device) else device
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        fix = 'Write it as "cpu", "cuda:0", "mps" or "auto".'
        raise DeviceError(path, "a device name", brief(device), fix)
    return "cpu" if name == "cpu:0" else name


def resolve_device(device: object, path: str = "device") -> str:
    """Return the full name of a device that exists. This starts no CUDA context."""
    name = parse_device(device, path)
    if name == "cpu":
        return name
    if name == "auto":
        return _best_device(path)
    kind, _, number = name.partition(":")
    index = int(number) if number else _current_index(backend_of(kind))
    if index >= _count(kind):
        raise DeviceError(path, "a visible device", name, _explain_absence(kind, index))
    return f"{kind}:{index}"


def device_of(value: Any) -> str:
    """The full name of the device that holds an array or a tensor."""
    device = getattr(value, "device", "cpu")
    return "cpu" if getattr(device, "type", "cpu") == "cpu" else str(device)


def backend_of(kind: str) -> Any:
    """torch's module for a kind of device, such as `torch.cuda`; None if it has none."""
    import torch

    backend = vars(torch).get(kind)
    return backend if kind != "cpu" and hasattr(backend, "device_count") else None


def accelerator() -> str | None:
    """The kind of device to prefer, if there is any."""
    import torch

    kinds = ("cuda", "xpu", torch._C._get_privateuse1_backend_name(), "mps")
    return next(filter(_count, kinds), None)


def visible_devices(kind: str) -> dict[str, str]:
    """The physical name of each logical device of a kind."""
    listed = [entry.strip() for entry in _visibility(kind).split(",") if entry.strip()]
    return {f"{kind}:{i}": listed[i] if i < len(listed) else str(i) for i in range(_count(kind))}


def describe_devices(kind: str) -> str:
    devices = visible_devices(kind).items()
    names = [f"{name} (physical {printable(physical)})" for name, physical in devices]
    return f"Visible devices: {', '.join(['cpu', *names])}."


def _count(kind: str) -> int:
    backend = backend_of(kind)
    return int(backend.device_count()) if backend else 0


def _visibility(kind: str) -> str:
    return os.environ.get(_VISIBLE, "") if hasattr(backend_of(kind), "cudart") else ""


def _current_index(backend: Any) -> int:
    started = hasattr(backend, "is_initialized") and backend.is_initialized()
    return int(backend.current_device()) if started else 0


def _best_device(path: str) -> str:
    if (kind := accelerator()) is None:
        return "cpu"
    if kind == "mps" or not (rank := os.environ.get("LOCAL_RANK", "").strip()):
        return resolve_device(kind, path)
    if f"{kind}:{rank}" not in visible_devices(kind):
        fix = f"Start one process for each device, or name the device. {describe_devices(kind)}"
        raise DeviceError(path, "a device for this rank", f"LOCAL_RANK={printable(rank)}", fix)
    return f"{kind}:{rank}"


def _explain_absence(kind: str, index: int) -> str:
    import torch

    listing, visibility = describe_devices(kind), _visibility(kind)
    if devices := visible_devices(kind):
        if not visibility:
            return f"{listing} Choose one of them."
        logical = next((name for name in devices if devices[name] == str(index)), None)
        advice = f"physical GPU {index} is {logical}" if logical else "use the logical names"
        return f"{listing} {_VISIBLE}={printable(visibility)} numbers them again from 0: {advice}."
    if kind == "cuda" and not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        return f"{listing} torch {torch.__version__} was built without CUDA."
    if kind == "cuda" and _VISIBLE in os.environ:
        return f"{listing} Check {_VISIBLE}={visibility!r}, and the driver."
    return f"{describe_devices(accelerator() or kind)} Choose one of them."
