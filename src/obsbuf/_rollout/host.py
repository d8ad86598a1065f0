"""A rollout in host memory."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from obsbuf._contract.plan import conform_together, may_be_remote
from obsbuf._core import native
from obsbuf._device.outgoing import allocator
from obsbuf._errors import warn
from obsbuf._memory.limits import available_cores, count_as_used, require_memory
from obsbuf._memory.packing import Array, Packing, Shape, Spec
from obsbuf._memory.private import lose_when_dropped, private_block
from obsbuf._rollout.columns import BatchLayout, RolloutColumns, RolloutSettings, require_no_timeout
from obsbuf._steps.declarations import KEEP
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


class HostRolloutColumns(RolloutColumns):
    def __init__(self, settings: RolloutSettings) -> None:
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
        count_as_used(mapping := private_block(packing.nbytes, packing.nbytes), packing.nbytes)
        lose_when_dropped(self, mapping, "plan", "columns")
        return packing.views(np.frombuffer(mapping, np.uint8))

    def _write(self, step: tuple[Any, ...], keep: Any, refuse_timeouts: bool) -> Any:
        t, columns = self.steps, self.columns
        if keep is not None:
            lanes = (self.settings.lanes,)
            if may_be_remote(keep):
                (keep,), leaves = conform_together([(KEEP, (keep,)), (self.plan, step)], lanes)
                step = self.plan.nest(leaves)
            else:
                (keep,) = KEEP.conform((keep,), lanes)
        self.plan.write(step, self._targets, t)
        if refuse_timeouts and columns["truncated"][t].tobytes() != self._no_timeout:
            require_no_timeout(columns["terminated"][t], columns["truncated"][t], keep)
        return keep

    def _conform_last(self, last_value: Any) -> Any:
        return self.last_value_plan.conform((last_value,), (self.settings.lanes,))[0]

    def _estimate(self, inputs: list[Any], last_value: Any, gamma: float, decay: float) -> None:
        outputs = [self.columns[name][: self.steps] for name in ("advantage", "returns")]
        native.gae(outputs, [*inputs, last_value], gamma, decay)

    def _gather(self, layout: BatchLayout, rows: Array, starts: Array) -> list[Any]:
        def fill(targets: list[Array]) -> None:
            split = len(layout.of_steps)
            for part, paths, numbers in (
                (targets[:split], layout.of_steps, rows),
                (targets[split:], layout.of_starts, starts),
            ):
                if part and numbers.size:
                    columns = [self.columns[path] for path in paths]
                    native.take_rows(part, columns, numbers, self._threads)

        return self._outgoing(len(rows), rows.shape[1:], layout).fetch(fill)

    def _look_for_reset_rows(self, suspects: int) -> None:
        """Gymnasium gives them no reward, which tells only where the other rows have one."""
        kept = self.columns["mask"][1 : self.steps]
        rewarded = self._is_rewarded()[1:][kept]
        after_end = rewarded[self._follows_an_end()[kept]]
        if after_end.any():
            self._suspects = None
        elif np.count_nonzero(rewarded) > 0.9 * (rewarded.size - after_end.size):
            self._suspect(suspects + after_end.size, _RESET_ROWS)

    def _look_for_real_rows(self, suspects: int) -> None:
        reward, mask = self._is_rewarded(), self.columns["mask"][: self.steps]
        # The mask does not tell a reset row from one that the caller dropped.
        left_out = reward[1:][self._follows_an_end()] if self.was_given_keep else reward[~mask]
        self._suspect(suspects + len(left_out) if left_out.all() else 0, _REAL_ROWS)

    def _is_rewarded(self) -> Any:
        nonzero = self.columns["reward"][: self.steps] != 0
        return nonzero.any(tuple(range(2, nonzero.ndim))) if nonzero.ndim > 2 else nonzero

    def _follows_an_end(self) -> Any:
        """For each step but the first."""
        before = slice(self.steps - 1)
        return self.columns["mask"][before] & self._ended(before)

    def _suspect(self, rows: int, message: str) -> None:
        self._suspects = rows if rows < _TELLING_ROWS else None
        if self._suspects is None:
            warn(message)


def _batch_specs(size: int, length: Shape, layout: BatchLayout) -> dict[str, Spec]:
    return {
        path: Spec((size, *axes, *field.shape), field.dtype)
        for axes, fields in ((length, layout.of_steps), ((), layout.of_starts))
        for path, field in fields.items()
    }
