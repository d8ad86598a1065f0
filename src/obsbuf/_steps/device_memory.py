"""What every buffer that lives on a device needs: its uses in order, and faults reported late."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from obsbuf._contract.faults import late_fault
from obsbuf._contract.padding import values_of
from obsbuf._contract.placement import DeferredCheck
from obsbuf._contract.tree import Branch, Node, fields_of, join, walk
from obsbuf._device.cuda import gpu_for
from obsbuf._device.faults import is_synchronous, watched
from obsbuf._device.tensors import dtype_name, indexable, to_host, torch_dtype
from obsbuf._device.transfer import Readback, upload
from obsbuf._errors import ContractError, together
from obsbuf._memory.limits import shortage
from obsbuf._memory.packing import Array, Spec

_MOST_CONSTANTS, _LARGEST_CONSTANT = 64, 1 << 17  # bytes


def range_faults(tree: Node, outcome: str, call: str = "an `add`") -> dict[str, ContractError]:
    """The error for a late check of each field."""
    padded = {path: n for path, n in walk(tree) if isinstance(n, Branch) and n.padding}
    most = {join(path, "length"): values_of(node).shape[0] for path, node in padded.items()}
    return {
        path: late_fault(path, field, f"in {call}, {outcome}", most.get(path))
        for path, field in fields_of(tree).items()
    }


class DeviceMemory:
    """Call everything else inside `in_order`.

    A check that depends on values adds to a tally on the device. The tallies travel to the host
    behind the work, and `report` raises `faults[cause]` for each that has grown. `counters` more
    numbers travel with them, for the owner to add to and to read back from `known_counters`.
    `advice` ends the message of a `MemoryError`.
    """

    def __init__(
        self, device: str, faults: Mapping[str, ContractError], counters: int = 0, advice: str = ""
    ) -> None:
        self.device, self.gpu = device, gpu_for(device)
        self._faults, self._advice = faults, advice
        self._numbers = {cause: number for number, cause in enumerate(faults)}
        self._using = threading.RLock()
        self._tensors: list[Any] = []
        self._constants: dict[tuple[Any, ...], Any] = {}
        self._stream = self.gpu and self.gpu.stream()  # of the last use
        self._has_streams = False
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
            fix = f'Store fewer steps, or use storage="cpu".{self._advice}'
            raise shortage(f"{what} on {self.device}", sizes, None, fix) from None
        self._note_use()
        return tensors

    def upload(self, values: Array) -> Any:
        return upload({"index": np.asarray(values)}, self.device)[0]

    def constant(self, values: Array) -> Any:
        """As `upload`, for values that come again and again. Never change the result."""
        if values.nbytes > _LARGEST_CONSTANT:
            return self.upload(values)
        if (
            tensor := self._constants.get(key := (values.dtype, values.shape, values.tobytes()))
        ) is None:
            tensor = self.upload(values)
            if len(self._constants) < _MOST_CONSTANTS:
                (kept,) = self.allocate(
                    "A buffer", {"bookkeeping": Spec(values.shape, values.dtype)}
                )
                self._constants[key] = kept.copy_(tensor)
        return tensor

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
                    self.gpu.refuse_capture("A buffer with storage on a GPU")
                    if self.gpu.stream() != self._stream:
                        self.gpu.adopt(self._tensors, self._last_use)
                        self._has_streams = True
            in_use = list(self._tensors) if self._has_streams else None
            try:
                yield
            finally:
                # After a fault this fails too, and must not hide the diagnosis.
                with contextlib.suppress(RuntimeError):
                    self._note_use()
                    if self.gpu and in_use:  # for allocators that ignore `record_stream`
                        self.gpu.pace(0, in_use + self._tensors)

    def _note_use(self) -> None:
        if self.gpu:
            self._stream, self._last_use = self.gpu.stream(), self.gpu.mark()

    def tally(self, cause: str, failed: Any) -> None:
        """Note the answer of a check, a bool tensor. With an axis, it has the next causes too."""
        self._tallies[self._numbers[cause] :][: failed.numel()].add_(failed)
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

    @property
    def is_settled(self) -> bool:
        """Whether the host has the answer of every check so far."""
        return not (self._has_checks or (self._readback and self._readback.is_busy))

    def report(self, *, wait: bool = False) -> None:
        """Raise for the faults that have newly reached the host; with `wait`, for all so far."""
        tallies = None
        if self._readback:
            # Without waiting, only the answers for earlier calls count, however idle the device is.
            for waits in [True] * 2 if wait or is_synchronous() else [False]:
                result = self._readback.result(wait=waits)
                tallies = tallies if result is None else result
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
