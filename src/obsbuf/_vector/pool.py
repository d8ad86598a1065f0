"""What a vector env asks of the place where its envs run: worker processes, or this one."""

import abc
import os
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError

from obsbuf._memory.blocks import UnsizedBlock
from obsbuf._vector.codec import Codec

Shares = list[tuple[range, range]]  # for each worker, its group's envs and its own


@dataclass(eq=False)
class Handle:
    """One `Runner`, as its pool sees it."""

    group: range
    envs: range


_Handle = TypeVar("_Handle", bound=Handle)
_pid = os.getpid()  # asking the system would cost each step a call


def _note_fork() -> None:
    global _pid
    _pid = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


class Pool(abc.ABC, Generic[_Handle]):
    """A request calls a method of some runners. `task` is what errors call it."""

    codec: Codec

    def __init__(self, shares: Shares) -> None:
        self.workers: list[_Handle] = []
        self.memories = {group: UnsizedBlock() for group in dict(shares)}  # for their exchanges
        self.has_warned_of_generators = False
        self._owner = _pid
        self._stopped = ""
        self._task = "start"
        self._is_waiting = False

    @abc.abstractmethod
    def request(self, method: str, *arguments: Any) -> Any:
        """A snapshot of the call, to `send`."""

    @abc.abstractmethod
    def send(self, task: str, workers: list[_Handle], request: Any) -> None: ...

    @abc.abstractmethod
    def receive(self, task: str, workers: list[_Handle]) -> list[Any]:
        """The items of all their replies, in order. Raises what a runner raised."""

    @abc.abstractmethod
    def first_ready(self, groups: dict[int, list[_Handle]], timeout: float | None) -> int | None:
        """The key of the workers that have all been ready longest. None after `timeout`."""

    @abc.abstractmethod
    def _end(self, seconds: float | None) -> None:
        """Close the envs, and empty `workers`."""

    def step(self, workers: list[_Handle], arguments: tuple[Any, ...]) -> list[Any]:
        """Send a step, and receive it."""
        self.send("step", workers, self.request("step", *arguments))
        return self.receive("step", workers)

    def survive_losses(self) -> None:
        """From now on, a worker that dies or hangs is listed by `losses`, and stops nothing."""

    def losses(self, workers: list[_Handle]) -> list[tuple[_Handle, Exception, int]]:
        """Each of them that is lost, with the cause, and the env that it was in or -1."""
        return []

    def replace(self, handle: _Handle, attach: Any) -> None:
        """Start a worker with no envs in place of a lost one. That may be lost in its turn."""
        raise NotImplementedError

    def ask(self, task: str, method: str, *arguments: Any) -> list[Any]:
        """Call a method of every runner, for a result from each env."""
        return self.ask_each(task, [self.request(method, *arguments)] * len(self.workers))

    def ask_each(self, task: str, requests: list[Any]) -> list[Any]:
        for handle, request in zip(self.workers, requests, strict=True):
            self.send(task, [handle], request)
        return self.answers(task)

    def answers(self, task: str) -> list[Any]:
        """Each env's, to a request that went to every runner."""
        results = self.receive(task, self.workers)
        for _, error, _ in self.losses(self.workers):
            raise type(error)(f"{error} The next step or reset replaces it.")
        return list(map(self.codec.loads, results))

    def set_attr(self, name: str, values: Any) -> None:
        count = self.workers[-1].envs.stop
        values = values if isinstance(values, list | tuple) else [values] * count
        if len(values) != count:
            raise ValueError(f"values: expected {count} of them, found {len(values)}.")
        shares = [[values[env] for env in handle.envs] for handle in self.workers]
        self.ask_each("set_attr", [self.request("set_attr", name, share) for share in shares])

    @property
    def is_stopped(self) -> bool:
        return not self.workers

    def require_running(self) -> None:
        if self._stopped or not self.workers or _pid != self._owner:
            self._require_open()
        if self._is_waiting:  # a new request would overwrite the reply
            raise AlreadyPendingCallError(
                f"A signal handler or another thread used the envs during {self._task}. Have it "
                "set a flag, and use them from the loop.",
                self._task,
            )

    def stop(self, reason: str = "is closed", seconds: float | None = None) -> None:
        """`seconds` is how long the workers get to close their envs, in place of the usual time."""
        self._stopped = self._stopped or reason
        if os.getpid() == self._owner:
            self._end(seconds)
            self.memories.clear()

    def _require_open(self) -> None:
        if self._stopped or not self.workers:
            reason = self._stopped or "was closed, as the program is ending"
            raise ClosedEnvironmentError(f"The vector env {reason}. Make a new one.")
        if os.getpid() != self._owner:
            raise RuntimeError("A vector env works only in the process that made it.")
