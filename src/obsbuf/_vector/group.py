"""A contiguous share of the envs that steps as one, with workers and shared arrays of its own."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError, ResetNeeded

from obsbuf._contract.tree import Node, nester
from obsbuf._device.cuda import FROM_HOST, gpu_for
from obsbuf._memory.packing import Array
from obsbuf._vector import infos, worker
from obsbuf._vector.exchange import Columns, Exchange
from obsbuf._vector.result_slots import result_slots_for
from obsbuf._vector.worker_pool import WorkerPool


class Result(NamedTuple):
    columns: Columns
    infos: list[tuple[int, dict[Any, Any]]]  # by row


class Group:
    send_name, recv_name = "send()", "recv()"  # as its owner calls them

    def __init__(
        self, pool: WorkerPool, envs: range, obs: Node, action: Node, mode: str, device: str | None
    ) -> None:
        self.envs = envs
        self._pool, self._mode = pool, mode
        self._workers = [handle for handle in pool.workers if handle.group == envs]
        self._exchange = Exchange(obs, action, len(envs), pool.memories.pop(envs), creates=True)
        self._nest_obs = nester(obs)
        self._slots = result_slots_for(self._exchange, device)
        self._gpu = gpu_for(device)
        self._ended = np.zeros(len(envs), bool)
        self._sent: tuple[str, int] | None = None  # the call that awaits `receive`, and its slot
        self._has_reset = self._failed = False
        request = pool.codec.dumps(("attach", (obs, action, len(envs), mode)))
        pool.send("start", self._workers, request)
        pool.receive("start", self._workers)

    def require_idle(self) -> None:
        if self._sent:
            message = (
                f"Envs {self.envs[0]} to {self.envs[-1]} are stepping. Call {self.recv_name} first."
            )
            raise AlreadyPendingCallError(message, "step")

    def require_steppable(self) -> None:
        self.require_idle()
        if self._failed:
            raise ResetNeeded("The last call failed or was interrupted partway. Call reset().")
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
        slot = self._slots.next_slot()
        self._send("reset", slot, self._pool.codec.dumps(("reset", (slot, seeds, options, mask))))
        self._ended &= ~mask

    def send_step(self, actions: object) -> None:
        self._exchange.action_plan.write((actions,), self._exchange.actions)
        slot = self._slots.next_slot()
        self._send("step", slot, worker.STEP + bytes([slot]))

    def receive(self) -> Result:
        if not self._sent:
            raise NoAsyncCallError(
                f"That group is not stepping. Call {self.send_name} first.", "step"
            )
        if self._gpu:
            self._gpu.refuse_capture(FROM_HOST)
        (task, slot), self._sent = self._sent, None
        frozen = self._pool.receive(task, self._workers)
        if task == "reset":
            self._has_reset = True
        elif self._mode == "Disabled":
            columns = self._exchange.slots[slot]
            self._ended = columns.terminated | columns.truncated
        result = Result(self._slots.take(slot), [self._info(*each) for each in frozen])
        self._failed = False
        return result

    def abandon(self) -> None:
        """Give up on the call in progress. Only a reset helps after that."""
        self._failed, self._sent = True, None

    def _send(self, task: str, slot: int, request: bytes) -> None:
        self.abandon()  # until its result is in the caller's hands
        self._pool.send(task, self._workers, request)
        self._sent = task, slot

    def _info(self, row: int, frozen: Any, is_final: bool) -> tuple[int, dict[Any, Any]]:
        info = infos.thaw(frozen, self._pool.codec)
        if not is_final:
            return row, info
        return row, {"final_obs": self._nest_obs(self._slots.take_final(row)), "final_info": info}
