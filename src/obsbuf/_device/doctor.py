"""What this process can see and has touched, its limits, and how fast it copies."""

import gc
import os
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from obsbuf._core import native
from obsbuf._device.cuda import gpu_for, has_context, pinned_bytes
from obsbuf._device.names import (
    accelerator,
    backend_of,
    device_of,
    resolve_device,
    visible_devices,
)
from obsbuf._device.tensors import dtype_name, to_device
from obsbuf._device.transfer import Staging
from obsbuf._errors import printable
from obsbuf._memory.limits import available_cores, available_memory, in_units
from obsbuf._memory.packing import Packing, Spec

_IMAGES = (512, 128, 128, 6)  # 50 MB, past the caches
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "LOCAL_RANK", "OBSBUF_KERNEL", "OBSBUF_SYNC")


def doctor(device: Any = None) -> dict[str, Any]:
    """Print the device map, the GPUs touched so far, the limits and the bandwidth; return them.

    The transfer is measured to `device`, or else to each GPU that is in use already, so that the
    call itself touches no other.
    """
    report = examine(device)
    print(describe(report))
    return report


def examine(device: Any) -> dict[str, Any]:
    import torch

    named = None if device is None else resolve_device(device)
    kind = accelerator()
    devices = [_examine_device(*names) for names in visible_devices(kind).items()] if kind else []
    report = {
        "torch": torch.__version__,
        "kernel": native.KERNEL,
        "cores": available_cores(),
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "devices": devices,
        "memory": _examine_memory(),
    }
    targets = [named] if named else [each["device"] for each in devices if each["touched"]]
    return {**report, "bytes_per_second": _measure([name for name in targets if name != "cpu"])}


def _examine_device(name: str, physical: str) -> dict[str, Any]:
    import torch

    touched = has_context(name)
    backend = backend_of(name.partition(":")[0])
    tensors = [
        each
        for each in (gc.get_objects() if touched else ())
        if issubclass(type(each), torch.Tensor) and device_of(each) == name
    ]
    tensors.sort(key=lambda tensor: -tensor.numel() * tensor.element_size())
    return {
        "device": name,
        "physical": physical,
        "touched": touched,
        # Asking for a name starts CUDA, after which forked children cannot use it.
        "model": backend.get_device_name(name) if touched else None,
        "tensors": len(tensors),
        "largest_tensors": [f"{dtype_name(each)} {tuple(each.shape)}" for each in tensors[:3]],
    }


def _examine_memory() -> dict[str, Any]:
    lock_limit = None
    if sys.platform != "win32":
        import resource

        soft_limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        lock_limit = None if soft_limit == resource.RLIM_INFINITY else soft_limit
    shm, available = Path("/dev/shm"), available_memory()
    return {
        "available": int(available) if np.isfinite(available) else None,
        "shared_by": "memfd" if sys.platform == "linux" else "multiprocessing.shared_memory",
        "dev_shm_free": shutil.disk_usage(shm).free if shm.is_dir() else None,
        "pinned": pinned_bytes(),
        "lock_limit": lock_limit,
    }


def _measure(devices: list[str]) -> dict[str, float]:
    images = np.ones(_IMAGES, np.uint8)
    planes = np.ones_like(images).reshape(-1, _IMAGES[3], *_IMAGES[1:3])

    def rate(copy: Callable[[], object], finish: Callable[[Any], object] = id) -> float:
        finish([copy() for _ in range(2)][-1])  # touches every page first
        start = time.perf_counter()
        for _ in range(5):
            last = copy()
        finish(last)
        return 5 * images.nbytes / (time.perf_counter() - start)

    def read_one(tensors: list[Any]) -> None:
        tensors[0].view(-1)[:1].cpu()

    rates = {
        "copy": rate(lambda: np.copyto(planes.reshape(_IMAGES), images)),
        "transpose": rate(lambda: native.copy(planes, images.transpose(0, 3, 1, 2), False)),
    }
    for device in devices:
        rates[f"pageable to {device}"] = rate(partial(to_device, [images], device), read_one)
        if gpu := gpu_for(device):
            ship = partial(Staging(gpu).send, [""], Packing([Spec(_IMAGES, images.dtype)]), id)
            rates[f"pinned to {device}"] = rate(lambda: ship()(), read_one)  # noqa: B023
    return rates


def describe(report: dict[str, Any]) -> str:
    def size(key: str, absent: str) -> str:
        return absent if (value := report["memory"][key]) is None else in_units(value)

    lines = [("torch", report["torch"]), ("kernel", report["kernel"]), ("cores", report["cores"])]
    lines += [(name, repr(value)) for name, value in report["environment"].items()]
    lines += [(each["device"], _describe_device(each)) for each in report["devices"]]
    lines += [] if report["devices"] else [("devices", "only the CPU")]
    shm = f"/dev/shm has {size('dev_shm_free', 'nothing')} free"
    limited = "which is not limited by it" if report["memory"]["shared_by"] == "memfd" else "in it"
    lines += [
        ("memory", f"{size('available', 'an unknown amount')} available"),
        ("shared memory", f"{shm}; obsbuf uses {report['memory']['shared_by']}, {limited}"),
        (
            "pinned memory",
            f"{size('pinned', '')} by obsbuf; ulimit -l: {size('lock_limit', 'none')}",
        ),
        *((name, f"{in_units(rate)}/s") for name, rate in report["bytes_per_second"].items()),
    ]
    return "\n".join(f"{name:<22}{value}" for name, value in lines)


def _describe_device(device: dict[str, Any]) -> str:
    text = f"physical {printable(device['physical'])}"
    if not device["touched"]:
        return text if device["touched"] is None else f"{text}; not touched"
    largest = f", the largest {', '.join(device['largest_tensors'])}" if device["tensors"] else ""
    return f"{text}, {device['model']}; touched, holds {device['tensors']} tensors{largest}"
