"""Replay storage on a device, for simulators whose data never leaves it.

The host must not wait for the device, so nothing here branches on a stored value. Both observations
are kept, as comparing them would need an answer. The counts of steps live on the device too: a step
goes to each lane's spare slot, and the counts move only if its range checks passed there. So a
refused step is never sampled, although the host learns of it only on a later call.
"""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any

import numpy as np

from obsbuf._buffers.storage import Settings, empty
from obsbuf._contract.faults import range_fault
from obsbuf._contract.placement import Doubt, place
from obsbuf._device.cuda import gpu_for
from obsbuf._device.faults import is_synchronous, watched
from obsbuf._device.tensors import indexable, to_host, torch_dtype
from obsbuf._device.transfer import Delivery, Readback, upload
from obsbuf._errors import together
from obsbuf._memory.limits import shortage
from obsbuf._memory.packing import Array, Spec


class DeviceStorage:
    def __init__(self, settings: Settings, device: str) -> None:
        import torch

        self._settings, self._device, self._gpu = settings, device, gpu_for(device)
        self._fields = fields = settings.plan.fields
        self._random = np.random.default_rng(settings.seed)
        self._using = threading.Lock()
        specs = settings.plan.specs((settings.lanes * (settings.capacity + 1),))
        sizes = {path: spec.nbytes for path, spec in zip(fields, specs, strict=True)}
        self.nbytes = sum(sizes.values())

        with torch.inference_mode(False):  # or they could not be written outside that mode
            try:
                self._columns = [
                    indexable(torch.empty(shape, dtype=torch_dtype(dtype), device=device))
                    for shape, dtype in specs
                ]
            except torch.OutOfMemoryError:
                what = f"A buffer of {settings.lanes * settings.capacity:,} steps on {device}"
                raise shortage(what, sizes, None, "Lower the capacity, or use the CPU.") from None
            self._all_lanes = upload({"envs": np.arange(settings.lanes)}, device)[0].clone()
            self._counts = torch.zeros_like(self._all_lanes)
            self._ended = torch.zeros_like(self._all_lanes, dtype=torch.bool)
            # For each field, the steps that it spoiled. Then, for each lane, the steps refused.
            self._refusals = self._all_lanes.new_zeros(len(fields) + settings.lanes)
        self._last_use = self._gpu and self._gpu.mark()

        self._adds = np.zeros(settings.lanes, np.int64)
        self._known_refusals = np.zeros(len(self._refusals), np.int64)
        spec = Spec(self._known_refusals.shape, self._known_refusals.dtype)
        self._readback = self._gpu and Readback(self._gpu, spec)
        self._has_doubts = False  # that no readback has yet been started for
        self._surely_filled = False

    def __len__(self) -> int:
        if self._settings.drops_reset_rows:  # only the device knows which rows were dropped
            with self._in_order():
                counts = to_host(self._counts)
        else:
            counts = self._adds - self._refused_by_lane
        return int(np.minimum(counts, self._settings.capacity).sum())

    def add(self, step: object, lanes: list[int] | None) -> None:
        settings = self._settings
        with self._in_order():
            rows = settings.lanes if lanes is None else len(lanes)
            devices = [self._device] * len(self._fields)
            leaves, doubts = place(settings.plan, step, (rows,), devices, copy=False)
            index = self._all_lanes
            if lanes is not None:
                (index,) = upload({"envs": np.array(lanes, np.int64)}, self._device)

            places = self._places(index, self._counts.index_select(0, index))
            for path, column, leaf in zip(self._fields, self._columns, leaves, strict=True):
                with watched(path, self._device):
                    column.index_copy_(0, places, indexable(leaf))
            self._publish(index, leaves, doubts)
            self._adds[slice(None) if lanes is None else lanes] += 1
            self._surely_filled |= rows > 0 and not doubts
            if doubts:
                self._has_doubts = True
                self._ask()
            self._report(wait=is_synchronous())

    def sample(self, size: int) -> list[Any]:
        import torch

        settings = self._settings
        with self._in_order():
            self._report(wait=not self._surely_filled)
            if not self._surely_filled and not (self._adds > self._refused_by_lane).any():
                raise empty()
            self._surely_filled = True

            # Drawn on the host, so that a seed gives the same batches on every kind of device.
            (draws,) = upload({"index": self._random.integers(1 << 62, size=size)}, self._device)
            ends = self._counts.clamp(max=settings.capacity).cumsum(0)
            ranks = draws % ends[-1]
            lanes = torch.searchsorted(ends, ranks, right=True)
            steps = (self._counts - ends).index_select(0, lanes) + ranks
            places = self._places(lanes, steps)
            leaves = []
            for (path, field), column in zip(self._fields.items(), self._columns, strict=True):
                with watched(path, self._device):
                    leaves.append(column.index_select(0, places).view(torch_dtype(field.dtype)))
        discount = (~leaves[2 * settings.obs_leaves]).float() * settings.gamma
        leaves += [discount, steps * settings.lanes + lanes, torch.ones_like(discount)]
        if settings.device is None:
            return list(map(to_host, leaves))
        return [leaf.to(settings.device) for leaf in leaves]

    def sample_later(self, size: int, executor: Executor, spare_a_core: bool) -> Delivery:
        """The device runs behind the host by itself, so this needs no thread."""
        leaves = self.sample(size)
        if not self._gpu or self._settings.device != self._device:
            return lambda: leaves
        gpu, gathered = self._gpu, self._gpu.mark()

        def deliver() -> list[Any]:
            gpu.adopt(leaves, gathered)
            return leaves

        return deliver

    def close(self) -> None:
        with self._in_order():
            self._report(wait=True)

    @property
    def _refused_by_lane(self) -> Array:
        return self._known_refusals[len(self._fields) :]

    def _places(self, lanes: Any, steps: Any) -> Any:
        return steps % (self._settings.capacity + 1) * self._settings.lanes + lanes

    @contextlib.contextmanager
    def _in_order(self) -> Iterator[None]:
        """Orders this use after the last one, which may have been on another thread's stream."""
        with self._using:
            if self._gpu:
                state = [self._all_lanes, self._counts, self._ended, self._refusals]
                with watched("storage", self._device):
                    self._gpu.adopt([*self._columns, *state], self._last_use)
            try:
                yield
            finally:
                # After a fault this fails too, and must not hide the diagnosis.
                with contextlib.suppress(RuntimeError):
                    self._last_use = self._gpu and self._gpu.mark()

    def _publish(self, lanes: Any, leaves: list[Any], doubts: list[Doubt]) -> None:
        import torch

        accepted = torch.ones_like(lanes, dtype=torch.bool)
        if doubts:
            numbers = {path: number for number, path in enumerate(self._fields)}
            for doubt in doubts:
                accepted &= ~doubt.failed
                self._refusals[numbers[doubt.piece.path]].add_(doubt.failed)
            self._refusals[len(numbers) :].index_add_(0, lanes, (~accepted).long())
        kept = accepted
        if self._settings.drops_reset_rows:
            terminated, truncated = leaves[2 * self._settings.obs_leaves :][:2]
            ended = self._ended.index_select(0, lanes)
            kept = accepted & ~ended
            # Also after a refused step: the env has moved on, and that step cannot be tried again.
            self._ended.index_copy_(0, lanes, ~ended & (terminated | truncated))
        self._counts.index_add_(0, lanes, kept.long())

    def _ask(self) -> None:
        if self._readback and self._has_doubts and not self._readback.is_busy:
            self._readback.start(self._refusals)
            self._has_doubts = False

    def _report(self, *, wait: bool) -> None:
        """Raise for the refusals that have newly reached the host; with `wait`, for all so far."""
        refusals = None
        if self._readback:
            while (result := self._readback.result(wait=wait)) is not None:
                refusals = result
                self._ask()
        elif self._has_doubts:
            refusals, self._has_doubts = to_host(self._refusals).copy(), False
        if refusals is None:
            return
        new, self._known_refusals = refusals - self._known_refusals, refusals
        found = "a value beyond that in an `add`, whose step was dropped; all other steps are kept"
        faulty = zip(self._fields.items(), new, strict=False)
        if errors := [range_fault(path, f.dtype.name, found) for (path, f), n in faulty if n]:
            raise together(errors)
