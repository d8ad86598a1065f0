"""Device names, parsed and validated before torch sees them: it reads `cuda:256` as `cuda:0`."""

import os
import re
import sys
from typing import Any

from obsbuf._errors import DeviceError, brief

_NAME = re.compile(r"([a-z_]+)(?::(0|[1-9][0-9]{0,8}))?")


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
    backend = _backend(kind)
    count = backend.device_count() if backend else 0
    index = int(number) if number else _current_index(backend)
    if index >= count:
        found = f"{name}, which does not exist"
        raise DeviceError(path, "a visible device", found, _choices(kind, count))
    return f"{kind}:{index}"


def device_of(value: Any) -> str:
    """The full name of the device that holds an array or a tensor."""
    device = getattr(value, "device", "cpu")
    return "cpu" if getattr(device, "type", "cpu") == "cpu" else str(device)


def _backend(kind: str) -> Any:
    import torch

    backend = getattr(torch, kind, None)
    return backend if kind != "cpu" and hasattr(backend, "device_count") else None


def _current_index(backend: Any) -> int:
    started = hasattr(backend, "is_initialized") and backend.is_initialized()
    return int(backend.current_device()) if started else 0


def _best_device(path: str) -> str:
    if _backend("cuda").device_count():
        rank = os.environ.get("LOCAL_RANK")
        return resolve_device(f"cuda:{rank}" if rank else "cuda", path)
    return "mps:0" if _backend("mps").device_count() else "cpu"


def _choices(kind: str, count: int) -> str:
    return f"Choose one of: {', '.join(['cpu', *(f'{kind}:{i}' for i in range(count))])}."
