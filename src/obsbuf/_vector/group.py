"""A contiguous share of the envs that steps as one, with workers and shared arrays of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError, ResetNeeded

from obsbuf._contract.tree import nester
from obsbuf._device.cuda import FROM_HOST, gpu_for
from obsbuf._errors import warn
from obsbuf._memory.packing import Array
from obsbuf._vector import infos
from obsbuf._vector.actions import ArrayActions, ObjectActions
from obsbuf._vector.exchange import Columns, Declared, Exchange
from obsbuf._vector.generators import SHARED_WARNING
from obsbuf._vector.pool import Pool
from obsbuf._vector.restarts import Restarts
from obsbuf._vector.result_slots import result_slots_for
from obsbuf._vector.runner import FINAL_INFO, INFO, Report, Resets

# The columns, the infos by row, and the rows that were restarted. Beside envs as cheap as CartPole,
# each Python call in a step costs about 1%, and that of a named tuple's constructor would be one.
Result = tuple[Columns, list[tuple[int, dict[Any, Any]]], Sequence[int]]


class Group:
    send_name, recv_name = "send()", "recv()"  # as its owner calls them

    def __init__(
        self,
        pool: Pool[Any],
        envs: range,
        declared: Declared,
        actions: ArrayActions | ObjectActions,
        mode: str,
        device: str | None = None,
        restarts: bool = False,
    ) -> None:
        self.envs = envs
        self.workers = [handle for handle in pool.workers if handle.group == envs]
        # The call that awaits `receive`: its slot, and unless it is a step, its resets.
        self.sent: tuple[int, Resets | None] | None = None
        self._pool, self._actions, self._mode = pool, actions, mode
        self._exchange = Exchange(declared, len(envs), pool.memories[envs], creates=True)
        self._action_targets = [leaf.data for leaf in self._exchange.actions]  # quicker to open
        self._nest_obs = nester(declared.obs)
        self._slots = result_slots_for(self._exchange, device)
        self._gpu = gpu_for(device)
        self._ended = np.zeros(len(envs), bool)
        self._has_reset = self._failed = False
        attach = pool.request("attach", declared, mode, restarts)
        self._restarts = Restarts(pool, self.workers, envs, attach) if restarts else None
        pool.send("start", self.workers, attach)
        pool.receive("start", self.workers)

    def require_idle(self) -> None:
        if self.sent:
            message = (
                f"Envs {self.envs[0]} to {self.envs[-1]} are stepping. Call {self.recv_name} first."
            )
            raise AlreadyPendingCallError(message, "step")

    def require_steppable(self) -> None:
        if self.sent:
            self.require_idle()
        if self._failed:
            raise ResetNeeded("The last call failed or was interrupted partway. Call reset().")
        if self._restarts and not self._has_reset:  # or the envs' own complaints would be survived
            raise ResetNeeded("Call reset() before the first step.")
        if self._mode == "Disabled" and self._ended.any():
            ended = [self.envs[row] for row in np.flatnonzero(self._ended)]
            raise ResetNeeded(
                f"Envs {ended} have ended, and autoreset is off. "
                'Call reset(options={"reset_mask": terminated | truncated}).'
            )

    def require_observations(self) -> None:
        """For a partial reset, which returns those of the other envs again."""
        self.require_idle()
        if self._failed or not self._has_reset:
            raise ResetNeeded("Reset every env before resetting only some.")

    def send_reset(self, seeds: list[int | None], options: Any, mask: Array) -> None:
        slot, rows = self._slots.next_slot(), np.flatnonzero(mask).tolist()
        resets = {row: {"seed": seeds[row], "options": options} for row in rows}
        self._send("reset", self._pool.request("reset", slot, resets, True), slot, resets)
        self._ended &= ~mask

    def send_step(self, actions: object) -> None:
        objects = self._actions.put(actions, self.envs, self._action_targets)
        slot = self._slots.next_slot()
        self._send("step", self._pool.request("step", slot, *objects), slot, None)

    def step(self, actions: object) -> Result:
        """`require_steppable`, `send_step` and `receive` in one."""
        if self.sent or self._failed or self._restarts or self._mode == "Disabled":
            self.require_steppable()
        if self._gpu:
            self._gpu.refuse_capture(FROM_HOST)
        objects = self._actions.put(actions, self.envs, self._action_targets)
        slot, self._failed = self._slots.next_slot(), True
        return self._result(slot, None, self._pool.step(self.workers, (slot, *objects)))

    def receive(self) -> Result:
        if not self.sent:
            raise NoAsyncCallError(
                f"That group is not stepping. Call {self.send_name} first.", "step"
            )
        if self._gpu:
            self._gpu.refuse_capture(FROM_HOST)
        (slot, resets), self.sent = self.sent, None
        reports = self._pool.receive("step" if resets is None else "reset", self.workers)
        return self._result(slot, resets, reports)

    def _result(self, slot: int, resets: Resets | None, reports: list[Report]) -> Result:
        restarted: Sequence[int] = ()
        if self._restarts:
            reports, restarted = self._restarts.mend(slot, resets, reports)
        if resets is not None:
            self._has_reset = True
        elif self._mode == "Disabled":
            columns = self._exchange.slots[slot]
            self._ended = columns.terminated | columns.truncated
        for row in restarted:
            self._ended[row], self._exchange.slots[slot].truncated[row] = False, True
        result = self._slots.take(slot), self._infos(reports) if reports else [], restarted
        self._failed = False
        return result

    def abandon(self) -> None:
        """Give up on the call in progress. Only a reset helps after that."""
        self._failed, self.sent = True, None

    def _send(self, task: str, request: Any, slot: int, resets: Resets | None) -> None:
        self._failed, self.sent = True, None  # until its result is in the caller's hands
        self._pool.send(task, self.workers, request)
        self.sent = slot, resets

    def _infos(self, reports: list[Report]) -> list[tuple[int, dict[Any, Any]]]:
        pool, found = self._pool, []
        for row, kind, data in reports:
            if kind == INFO:
                found.append((row, infos.thaw(data, pool.codec)))
            elif kind == FINAL_INFO:
                final = self._nest_obs(self._slots.take_final(row))
                info = infos.thaw(data, pool.codec) if data else {}
                found.append((row, {"final_obs": final, "final_info": info}))
            elif not pool.has_warned_of_generators:
                pool.has_warned_of_generators = True
                warn(SHARED_WARNING.format(data))
        return found
