"""The one allocator of the arrays that obsbuf hands out, and their way to the caller's device."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from obsbuf._device.names import resolve_device
from obsbuf._device.tensors import wrapper_for
from obsbuf._device.transfer import Delivery, Fill, Send, Staging, copy_each, staging_for
from obsbuf._memory.limits import require_memory
from obsbuf._memory.packing import Array, Packing, Spec
from obsbuf._memory.pool import Pool

_KEPT_LAYOUTS = 8  # a training step may read in several ways, and a mixture in two sizes


class BatchTransfer:
    """Lends arrays of fixed shapes to be filled, and delivers them on `device`. Thread-safe.

    With `device=None` it delivers NumPy arrays. Without `staging`, a device gets plain copies.
    `take()` gives the pooled host arrays themselves: hand out only views of those.
    """

    def __init__(
        self,
        specs: Mapping[str, Spec],
        device: str | None,
        staging: Staging | None = None,
        *,
        pooled: bool = True,
    ) -> None:
        self._paths, self._device, self._staging = list(specs), device, staging
        self._packing = packing = Packing(specs.values())
        self._wrap = wrapper_for(device)
        self.take: Callable[[], list[Array]] = (
            Pool(packing.specs).take if pooled else lambda: [np.empty(*s) for s in packing.specs]
        )

    def reserve(self) -> Send:
        """One `send` for a background thread. Its CUDA calls are made here and in the delivery."""
        return self._staging.reserve(self._paths, self._packing) if self._staging else self.send

    def send(self, fill: Fill) -> Delivery:
        """Fill the arrays, on a thread of the user's."""
        if self._staging:
            return self._staging.send(self._paths, self._packing, fill)
        fill(arrays := self.take())
        if wrap := self._wrap:
            return lambda: list(map(wrap, arrays))
        return functools.partial(copy_each, self._paths, arrays, cast(str, self._device))

    def fetch(self, fill: Callable[..., object], *arguments: Any) -> list[Any]:
        """`send` and its delivery, in fewer calls. `fill` gets the arrays, then `arguments`."""
        if self._wrap is None:
            return self.send(lambda arrays: fill(arrays, *arguments))()
        fill(arrays := self.take(), *arguments)
        return list(map(self._wrap, arrays))


Allocator = Callable[..., BatchTransfer]


def allocator(
    specs_for: Callable[..., Mapping[str, Spec]],
    device: Any,
    *,
    largest_kept: float = math.inf,
    checks_memory: bool = True,
) -> Allocator:
    """A function from the hashable arguments of `specs_for` to a transfer of those arrays.

    It checks that they fit in memory, and keeps the last few transfers with their pools, but pools
    no batch of more than `largest_kept` bytes. Only the first call looks for the device, so a
    process that never samples need not have it.
    """

    @functools.cache
    def route() -> tuple[str | None, Staging | None]:
        name = None if device is None else resolve_device(device)
        return name, staging_for(name)

    @functools.lru_cache(_KEPT_LAYOUTS)
    def transfer(*key: Any) -> BatchTransfer:
        specs = specs_for(*key)
        sizes = {path: spec.nbytes for path, spec in specs.items()}
        if checks_memory:
            rows = max((spec.shape[:1] for spec in specs.values()), default=())
            require_memory(
                f"A batch of {math.prod(rows):,}",
                sizes,
                "Lower the batch size, or read less of each step.",
            )
        return BatchTransfer(specs, *route(), pooled=sum(sizes.values()) <= largest_kept)

    return transfer
