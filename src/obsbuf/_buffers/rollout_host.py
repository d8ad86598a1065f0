"""A rollout in host memory."""

import functools
import threading
import warnings
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from obsbuf._buffers.rollout_columns import (
    LAST_VALUE,
    Columns,
    Reading,
    Settings,
    require_no_timeout,
)
from obsbuf._core import native
from obsbuf._device.transfer import Courier, Staging, staging_for
from obsbuf._memory.blocks import private_block
from obsbuf._memory.limits import available_cores, promise, require_memory
from obsbuf._memory.packing import Array, Packing, Shape, Spec

_TELLING_ROWS = 10
_RESET_ROWS = (
    "obsbuf: the row after an episode's end never has a reward, although nearly all others do. If "
    'the env resets on the next step, as Gymnasium does by default, pass autoreset_mode="NextStep" '
    "so that such rows are not trained on."
)


class HostColumns(Columns):
    def __init__(self, settings: Settings) -> None:
        self._using = threading.Lock()
        super().__init__(settings)
        self._targets = [self.columns[path] for path in self.plan.fields]
        self._threads = available_cores()
        make_courier = functools.partial(_courier, settings.device, staging_for(settings.device))
        self._courier = functools.lru_cache(4)(make_courier)
        self._suspects: int | None = None if settings.has_reset_rows else 0  # None: it is settled

    def in_order(self) -> AbstractContextManager[Any]:
        return self._using

    def report(self, *, wait: bool = False) -> None:
        """The host sees each fault at once."""

    def finish(self, last_value: Any) -> None:
        super().finish(last_value)
        if self._suspects is not None:
            self._look_for_reset_rows(self._suspects)

    def _allocate(self, what: str, specs: dict[str, Spec]) -> list[Any]:
        sizes = {path: spec.nbytes for path, spec in specs.items()}
        require_memory(what, sizes, "Take fewer steps, or declare smaller fields.")
        packing = Packing(specs.values())
        promise(mapping := private_block(packing.nbytes, packing.nbytes), packing.nbytes)
        return packing.views(np.frombuffer(mapping, np.uint8))

    def _write(self, step: tuple[Any, ...], *, refuse_timeouts: bool) -> None:
        t = self.steps
        if not self.plan.native.write(step, self._targets, t, False):
            leaves = self.plan.conform(step, (self.settings.lanes,))
            for target, leaf in zip(self._targets, leaves, strict=True):
                target[t] = leaf
        if refuse_timeouts:
            require_no_timeout(self.columns["terminated"][t], self.columns["truncated"][t])

    def _conform_last(self, last_value: Any) -> Any:
        return LAST_VALUE.conform((last_value,), (self.settings.lanes,))[0]

    def _estimate(self, inputs: list[Any], last_value: Any) -> None:
        outputs = [self.columns[name][: self.steps] for name in ("advantage", "returns")]
        gamma = self.settings.gamma
        native.gae(outputs, [*inputs, last_value], gamma, gamma * self.settings.gae_lambda)

    def _gather(self, reading: Reading, rows: Array, starts: Array) -> list[Any]:
        def fill(targets: list[Array]) -> None:
            split = len(reading.of_steps)
            for part, paths, numbers in (
                (targets[:split], reading.of_steps, rows),
                (targets[split:], reading.of_starts, starts),
            ):
                if part:
                    columns = [self.columns[path] for path in paths]
                    native.take_rows(part, columns, numbers, self._threads)

        return self._courier(reading, rows.shape).ship(fill)()

    def _look_for_reset_rows(self, suspects: int) -> None:
        """Gymnasium gives them no reward, which tells only where the other rows have one."""
        rewarded = self.columns["reward"][1 : self.steps] != 0
        after_end = rewarded[self.columns["first"][1 : self.steps]]
        if after_end.any():
            self._suspects = None
        elif np.count_nonzero(rewarded) > 0.9 * (rewarded.size - after_end.size):
            self._suspects = suspects + after_end.size
            if self._suspects >= _TELLING_ROWS:
                self._suspects = None
                warnings.warn(_RESET_ROWS, stacklevel=4)


def _courier(device: str | None, staging: Staging | None, reading: Reading, rows: Shape) -> Courier:
    specs = {
        path: Spec((*batch, *field.shape), field.dtype)
        for batch, fields in ((rows, reading.of_steps), (rows[:1], reading.of_starts))
        for path, field in fields.items()
    }
    sizes = {path: spec.nbytes for path, spec in specs.items()}
    require_memory(f"A batch of {rows[0]:,}", sizes, "Lower the batch size.")
    return Courier(list(specs), list(specs.values()), device, staging)
