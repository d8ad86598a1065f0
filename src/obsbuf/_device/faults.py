"""OBSBUF_SYNC=1: CUDA reports a fault long after its cause, so synchronize around each field."""

import contextlib
import os
from collections.abc import Iterator

from obsbuf._device.cuda import gpu_for
from obsbuf._errors import DeviceError

_PENDING = (
    "was pending before this field's copy",
    "Earlier GPU work caused it, such as the simulator's or the renderer's. Run with "
    "CUDA_LAUNCH_BLOCKING=1 to find it.",
)
_AROSE = (
    "arose in this field's copy",
    "If the tensor wraps a simulator's memory, check that it is still mapped, and that its shape "
    "and device are the real ones.",
)


def is_synchronous() -> bool:
    return os.environ.get("OBSBUF_SYNC", "0") not in ("", "0")


@contextlib.contextmanager
def watched(path: str, *devices: str | None) -> Iterator[None]:
    """Surrounds the copy of one field between `devices`."""
    if not is_synchronous():
        yield
        return
    when, fix = _PENDING
    try:
        _synchronize(devices)
        when, fix = _AROSE
        yield
        _synchronize(devices)
    except RuntimeError as error:
        where = " or ".join(sorted({device for device in devices if device and device != "cpu"}))
        cause = str(error).partition("\n")[0]
        raise DeviceError(
            path, f"no fault on {where}", f"one that {when} ({cause})", fix
        ) from error


def _synchronize(devices: tuple[str | None, ...]) -> None:
    for gpu in filter(None, map(gpu_for, devices)):
        gpu.synchronize()
