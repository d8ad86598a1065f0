"""What every buffer that lives on a device needs: its uses in order, and faults reported late."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from obsbuf._contract.faults import range_fault
from obsbuf._contract.field import Field
from obsbuf._contract.placement import DeferredCheck
from obsbuf._device.cuda import gpu_for
from obsbuf._device.faults import is_synchronous, watched
from obsbuf._device.tensors import dtype_name, indexable, to_host, torch_dtype
from obsbuf._device.transfer import Readback
from obsbuf._errors import ContractError, together
from obsbuf._memory.limits import shortage
from obsbuf._memory.packing import Array, Spec


def range_faults(
    fields: Mapping[str, Field], outcome: str, call: str = "add"
) -> dict[str, ContractError]:
    """The error for a late range check of each field."""
    found = f"a value beyond that in an `{call}`, {outcome}"
    return {path: range_fault(path, f.dtype.name, found, f._remedies) for path, f in fields.items()}


class DeviceMemory:
    """Call everything else inside `in_order`.

    A check that depends on values adds to a tally on the device. The tallies travel to the host
    behind the work, and `report` raises `faults[cause]` for each that has grown. `counters` more
    numbers travel with them, for the owner to add to and to read back from `known_counters`.
    """

    def __init__(self, device: str, faults: Mapping[str, ContractError], counters: int = 0) -> None:
        self.device, self.gpu = device, gpu_for(device)
        self._faults = faults
        self._numbers = {cause: number for number, cause in enumerate(faults)}
        self._using = threading.RLock()
        self._tensors: list[Any] = []
        self._known = np.zeros(len(faults) + counters, np.int64)
        spec = Spec(self._known.shape, self._known.dtype)
        (self._tallies,) = self.allocate("A buffer", {"bookkeeping": spec})
        self.counters = self._tallies[len(faults) :]
        self._readback = self.gpu and Readback(self.gpu, spec)
        self._has_checks = False  # that no readback has yet been started for

    def allocate(self, what: str, specs: Mapping[str, Spec]) -> list[Any]:
        """Zeroed tensors that live as long as this, with unsigned types viewed as signed."""
        import torch

        try:
            with torch.inference_mode(False):  # or they could not be written outside that mode
                tensors = [
                    indexable(torch.empty(shape, dtype=torch_dtype(dtype), device=self.device))
                    for shape, dtype in specs.values()
                ]
                self._tensors += [tensor.zero_() for tensor in tensors]
        except torch.OutOfMemoryError:
            sizes = {name: spec.nbytes for name, spec in specs.items()}
            fix = 'Store fewer steps, or use storage="cpu".'
            raise shortage(f"{what} on {self.device}", sizes, None, fix) from None
        self._last_use = self.gpu and self.gpu.mark()
        return tensors

    def lengthened(self, what: str, name: str, tensor: Any, rows: int) -> Any:
        """A tensor with more rows, to use in place of one from `allocate`."""
        spec = Spec((rows, *tensor.shape[1:]), np.dtype(dtype_name(tensor)))
        (longer,) = self.allocate(what, {name: spec})
        longer[: len(tensor)].copy_(tensor)
        self._tensors = [kept for kept in self._tensors if kept is not tensor]
        return longer

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        """Orders this use after the last one, which may have been on another thread's stream."""
        with self._using:
            if self.gpu:
                with watched("storage", self.device):
                    self.gpu.adopt(self._tensors, self._last_use)
            try:
                yield
            finally:
                # After a fault this fails too, and must not hide the diagnosis.
                with contextlib.suppress(RuntimeError):
                    self._last_use = self.gpu and self.gpu.mark()

    def tally(self, cause: str, failed: Any) -> None:
        """Note the answer of a check, a bool tensor with no axes."""
        self._tallies[self._numbers[cause]].add_(failed)
        self._has_checks = True

    def any_failed(self, checks: list[DeferredCheck], prefix: str = "") -> Any:
        """Tally range checks. Returns whether any failed, as a tensor; None if there were none."""
        failed = None
        for check in checks:
            self.tally(prefix + check.part.path, check.failed)
            failed = check.failed if failed is None else failed | check.failed
        return failed

    @property
    def known_counters(self) -> Array:
        return self._known[len(self._faults) :]

    def report(self, *, wait: bool = False) -> None:
        """Raise for the faults that have newly reached the host; with `wait`, for all so far."""
        tallies = None
        if self._readback:
            self._ask(self._readback)
            while (result := self._readback.result(wait=wait or is_synchronous())) is not None:
                tallies = result
                self._ask(self._readback)
        elif self._has_checks:
            tallies, self._has_checks = to_host(self._tallies).copy(), False
        if tallies is None:
            return
        new, self._known = tallies - self._known, tallies
        faulty = [fault for fault, count in zip(self._faults.values(), new, strict=False) if count]
        if faulty:
            raise together([type(fault)(*fault.args) for fault in faulty])

    def _ask(self, readback: Readback) -> None:
        if self._has_checks and not readback.is_busy:
            readback.start(self._tallies)
            self._has_checks = False
