"""A rollout in host memory."""

import warnings
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from obsbuf._core import native
from obsbuf._device.outgoing import allocator
from obsbuf._memory.limits import available_cores, promise, require_memory
from obsbuf._memory.packing import Array, Packing, Shape, Spec
from obsbuf._memory.private import lose_when_dropped, private_block
from obsbuf._rollout.columns import (
    LAST_VALUE,
    Columns,
    Reading,
    Settings,
    require_no_timeout,
)
from obsbuf._threads import fork_safe_lock

_TELLING_ROWS = 10
_RESET_ROWS = (
    "obsbuf: the row after an episode's end never has a reward, although nearly all others do. If "
    'the env resets on the next step, as Gymnasium does by default, pass autoreset_mode="NextStep" '
    "so that such rows are not trained on."
)
_REAL_ROWS = (
    'obsbuf: the rows that autoreset_mode="NextStep" leaves out keep having a reward. If the env '
    "resets on the same step, as obsbuf's VectorEnv does by default, leave that option out."
)


class HostColumns(Columns):
    def __init__(self, settings: Settings) -> None:
        self._using = fork_safe_lock()
        super().__init__(settings)
        # The core takes hold of a memoryview sooner than of an array.
        self._targets = [self.columns[path].data for path in self.plan.fields]
        self._no_timeout = bytes(settings.lanes)
        self._threads = available_cores()
        self._outgoing = allocator(_batch_specs, settings.device)
        self._suspects: int | None = 0  # None: it is settled

    def in_order(self) -> AbstractContextManager[Any]:
        return self._using

    def report(self, *, wait: bool = False) -> None:
        """The host sees each fault at once."""

    def finish(self, last_value: Any, gamma: float, decay: float) -> None:
        super().finish(last_value, gamma, decay)
        if self._suspects is not None:
            look = (
                self._look_for_real_rows
                if self.settings.has_reset_rows
                else self._look_for_reset_rows
            )
            look(self._suspects)

    def _allocate(self, what: str, specs: dict[str, Spec]) -> list[Any]:
        sizes = {path: spec.nbytes for path, spec in specs.items()}
        require_memory(what, sizes, "Take fewer steps, or declare smaller fields.")
        packing = Packing(specs.values())
        promise(mapping := private_block(packing.nbytes, packing.nbytes), packing.nbytes)
        lose_when_dropped(self, mapping, "plan", "columns")
        return packing.views(np.frombuffer(mapping, np.uint8))

    def _write(self, step: tuple[Any, ...], refuse_timeouts: bool) -> None:
        t, columns = self.steps, self.columns
        if not self.plan.native.write(step, self._targets, t, False):
            leaves = self.plan.conform(step, (self.settings.lanes,))
            for path, leaf in zip(self.plan.fields, leaves, strict=True):
                columns[path][t] = leaf
        if refuse_timeouts and columns["truncated"][t].tobytes() != self._no_timeout:
            require_no_timeout(columns["terminated"][t], columns["truncated"][t])

    def _conform_last(self, last_value: Any) -> Any:
        return LAST_VALUE.conform((last_value,), (self.settings.lanes,))[0]

    def _estimate(self, inputs: list[Any], last_value: Any, gamma: float, decay: float) -> None:
        outputs = [self.columns[name][: self.steps] for name in ("advantage", "returns")]
        native.gae(outputs, [*inputs, last_value], gamma, decay)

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

        return self._outgoing(len(rows), rows.shape[1:], reading).fetch(fill)

    def _look_for_reset_rows(self, suspects: int) -> None:
        """Gymnasium gives them no reward, which tells only where the other rows have one."""
        rewarded = self.columns["reward"][1 : self.steps] != 0
        after_end = rewarded[self.columns["first"][1 : self.steps]]
        if after_end.any():
            self._suspects = None
        elif np.count_nonzero(rewarded) > 0.9 * (rewarded.size - after_end.size):
            self._suspect(suspects + after_end.size, _RESET_ROWS)

    def _look_for_real_rows(self, suspects: int) -> None:
        left_out = self.columns["reward"][: self.steps][~self.columns["mask"][: self.steps]]
        self._suspect(suspects + len(left_out) if left_out.all() else 0, _REAL_ROWS)

    def _suspect(self, rows: int, message: str) -> None:
        self._suspects = rows if rows < _TELLING_ROWS else None
        if self._suspects is None:
            warnings.warn(message, stacklevel=5)


def _batch_specs(size: int, length: Shape, reading: Reading) -> dict[str, Spec]:
    return {
        path: Spec((size, *axes, *field.shape), field.dtype)
        for axes, fields in ((length, reading.of_steps), ((), reading.of_starts))
        for path, field in fields.items()
    }
