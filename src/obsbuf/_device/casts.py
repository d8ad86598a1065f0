"""The casts of _core/cast.c as torch operations, for values that stay on their device."""

from typing import Any

import numpy as np

from obsbuf._device.tensors import dtype_name, torch_dtype


def checked_cast(
    values: Any, dtype: np.dtype[Any], lossy: bool, finite: bool = False
) -> tuple[Any, Any]:
    """Cast values that may not all fit. Returns them, and a bool tensor: whether any did not."""
    import torch

    target = torch_dtype(dtype)
    if values.is_floating_point() and values.itemsize < 4:
        values = values.float()  # exact, and float8 has few operations
    if values.is_floating_point() and dtype.kind == "f":
        through = _round_to_odd(values) if values.itemsize == 8 and dtype.itemsize == 2 else values
        result = through.to(target)
        bad = ~result.isfinite() if finite else result.isinf() & ~values.isinf()
    elif values.is_floating_point():
        whole = values.round()
        low, high = _span(dtype)
        bad = ~((whole >= float(low)) & (whole < float(high + 1)))  # powers of two; NaN fails both
        bad = bad if lossy else bad | (whole != values)
        result = whole.masked_fill(bad, 0).to(target)
    else:
        # torch cannot compare its wider unsigned types. A uint64 past 2**63 reads as negative here.
        unsigned = dtype_name(values) == "uint64"
        whole = values.view(torch.int64) if unsigned else values.to(torch.int64)
        result = values.to(target)
        if dtype.kind == "f":
            inexact = _inexact(whole if unsigned else whole.abs(), np.finfo(dtype).nmant + 1)
            bad = result.isinf() if lossy else result.isinf() | inexact
        else:
            low, high = _span(dtype)
            bad = (whole < (0 if unsigned else low)) | (whole > min(high, 2**63 - 1))
    return result, bad.any()


def _span(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _round_to_odd(doubles: Any) -> Any:
    """torch goes from float64 to float16 through float32, and rounding twice can miss."""
    import torch

    bits, cut = doubles.view(torch.int64), (1 << 29) - 1
    return ((bits | ((bits & cut) + cut)) & ~cut).view(torch.float64)


def _inexact(magnitudes: Any, precision: int) -> Any:
    """Where 64 unsigned bits span more than `precision` from their highest to their lowest one."""
    above = (magnitudes >> precision) & ((1 << (64 - precision)) - 1)
    lowest = magnitudes & -magnitudes
    return (lowest > 0) & (above >= lowest)
