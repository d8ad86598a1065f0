"""A rollout on a device, for simulators whose data never leaves it.

The host must not wait, so it learns of a faulty value only on a later call. A step cannot be left
out, as those around it would be joined. So the device spoils the whole rollout, whose advantages
and returns come out as NaN, and the host refuses it as soon as it knows.
"""

import math
from contextlib import AbstractContextManager
from typing import Any

from obsbuf._contract.faults import range_fault
from obsbuf._contract.placement import place
from obsbuf._contract.tree import Branch
from obsbuf._device.faults import watched
from obsbuf._device.tensors import indexable, to_host, torch_dtype
from obsbuf._device.transfer import upload
from obsbuf._memory.packing import Array, Spec
from obsbuf._rollout.columns import (
    BatchLayout,
    RolloutColumns,
    RolloutSettings,
    missing_final_value,
    require_no_timeout,
    timeouts,
)
from obsbuf._steps.columns import FLAGS
from obsbuf._steps.declarations import FLAG, KEEP, arguments_plan
from obsbuf._steps.device_memory import DeviceMemory, range_faults

_SPOILT = "which spoilt its rollout: the advantages and returns are NaN"
_FLAG_PLAN = arguments_plan(terminated=FLAG, truncated=FLAG)


class DeviceRolloutColumns(RolloutColumns):
    def __init__(self, settings: RolloutSettings, device: str) -> None:
        faults = range_faults(Branch(settings.parts | KEEP.fields), _SPOILT)
        faults["timeout"] = missing_final_value(f"None in an `add`, {_SPOILT}")
        found = f"a value beyond that in a `finish`, {_SPOILT}"
        faults["last_value"] = range_fault("last_value", "float32", found)
        # The counter holds the serial of the last rollout that was spoilt.
        self._memory = DeviceMemory(device, faults, counters=1)
        super().__init__(settings)

    def in_order(self) -> AbstractContextManager[Any]:
        return self._memory.in_order()

    def report(self, *, wait: bool = False) -> None:
        self._memory.report(wait=wait)

    def _allocate(self, what: str, specs: dict[str, Spec]) -> list[Any]:
        return self._memory.allocate(what, specs)

    def _write(self, step: tuple[Any, ...], keep: Any, refuse_timeouts: bool) -> Any:
        t, device, lanes = self.steps, self._memory.device, (self.settings.lanes,)
        paths = self.plan.fields
        leaves, checks = place(self.plan, step, lanes, [device] * len(paths), copy=False)
        placed_keep = None
        if keep is not None:
            (placed_keep,), more = place(KEEP, (keep,), lanes, [device], copy=False)
            checks = [*checks, *more]
        must_check_later = refuse_timeouts and not self._check_timeouts_on_host(step, keep)
        for path, leaf in zip(paths, leaves, strict=True):
            with watched(path, device):
                self.columns[path][t].copy_(indexable(leaf))
        self._spoil(self._memory.any_failed(checks))
        if must_check_later:
            terminated, truncated = (self.columns[name][t] for name in FLAGS)
            failed = timeouts(terminated, truncated, placed_keep).any()
            self._memory.tally("timeout", failed)
            self._spoil(failed)
        return placed_keep

    def _check_timeouts_on_host(self, step: tuple[Any, ...], keep: Any) -> bool:
        """Returns False, having checked nothing, if the flags or `keep` are on a device."""
        given, lanes = dict(zip(self.settings.parts, step, strict=True)), (self.settings.lanes,)
        flags, remote = _FLAG_PLAN.split(tuple(map(given.get, FLAGS)), lanes)
        if keep is not None and not remote:
            (keep,), remote = KEEP.split((keep,), lanes)
        if not remote:
            require_no_timeout(flags[0], flags[1], keep)
        return not remote

    def _conform_last(self, last_value: Any) -> Any:
        lanes, devices = (self.settings.lanes,), [self._memory.device]
        (leaf,), checks = place(self.last_value_plan, (last_value,), lanes, devices, copy=False)
        self._spoil(self._memory.any_failed(checks))
        return leaf

    def _spoil(self, failed: Any) -> None:
        if failed is not None:
            self._memory.counters.masked_fill_(failed, self.serial)

    def _estimate(self, inputs: list[Any], last_value: Any, gamma: float, decay: float) -> None:
        import torch

        reward, value, final_value, *flags = inputs
        components = (None,) * (reward.ndim - 2)  # which share their row's flags
        terminated, truncated, mask = (f[(..., *components)] if components else f for f in flags)
        next_value = torch.cat([value[1:], last_value[None]])
        next_value = final_value.where(truncated, next_value).masked_fill_(terminated, 0)
        advantage = reward + gamma * next_value - value
        steps, ends = advantage.unbind(), ((terminated | truncated)[:-1] | ~mask[1:]).unbind()
        for t in reversed(range(self.steps - 1)):
            steps[t].add_((decay * steps[t + 1]).masked_fill_(ends[t], 0))
        advantage.masked_fill_(~mask, 0).masked_fill_(
            self._memory.counters == self.serial, math.nan
        )
        self.columns["advantage"][: self.steps] = advantage
        self.columns["returns"][: self.steps] = advantage + value

    def _gather(self, layout: BatchLayout, rows: Array, starts: Array) -> list[Any]:
        self.report()
        if self._memory.known_counters[0] == self.serial:
            raise ValueError("A faulty value spoilt this rollout. Call clear(), and collect anew.")
        device, leaves = self._memory.device, []
        indices = upload({"rows": rows, "starts": starts}, device)
        for index, fields in zip(indices, (layout.of_steps, layout.of_starts), strict=True):
            for path, field in fields.items():
                with watched(path, device):
                    leaf = self.columns[path].flatten(0, 1).index_select(0, index.flatten())
                leaves.append(leaf.view(torch_dtype(field.dtype)).view(*index.shape, *field.shape))
        if self.settings.device is None:
            return list(map(to_host, leaves))
        return [leaf.to(self.settings.device) for leaf in leaves]
