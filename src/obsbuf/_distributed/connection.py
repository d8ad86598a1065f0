"""One process's way to the actors, and what it knows of their deaths."""

import threading
import time
import warnings
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, RayTaskError

from obsbuf._distributed.coordinator import Limit
from obsbuf._distributed.shard import Reply
from obsbuf._signals import Stopwatch

_PAUSE, _LONGEST_TURN = 0.05, 1  # seconds


class Connection:
    """Ray never repeats a call by itself here, as it might do so out of order."""

    def __init__(
        self,
        coordinator: Any,
        shards: list[Any],
        generations: list[int],
        limit: Limit | None,
        timeout: float,
    ) -> None:
        self.coordinator, self.shards = coordinator, shards
        self.limit, self.timeout = limit, timeout
        self._generations = generations
        self._reported = [each - 1 for each in generations]  # the last whose end was reported
        self._probes: dict[int, Any] = {}  # for each shard that is down, a call that tests it
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.coordinator, self.shards, self._generations, self.limit, self.timeout
        return Connection, arguments

    def send(self, shard: int, method: str, *arguments: Any) -> Any:
        return self.shards[shard].call.remote(method, *arguments)

    def receive(self, shard: int, call: Any) -> Reply | None:
        """None if the shard is down, in which case the call may or may not have run."""
        try:
            reply: Reply = ray.get(call)
        except RayTaskError as error:
            raise error.cause from None
        except (RayActorError, OutOfMemoryError, ObjectLostError):
            self.consult("lead")  # raises if the whole buffer is gone
            with self._lock:
                self._probes[shard] = self.send(shard, "measure", 0.0)
                self._report_death(shard, self._generations[shard])
            return None
        with self._lock:
            if reply.generation > self._generations[shard]:
                self._generations[shard] = reply.generation
                if reply.trouble:
                    self._reported[shard] = reply.generation - 1
                    _warn(f"shard {shard} has restarted empty: {reply.trouble!r}")
                self._report_death(shard, reply.generation - 1)
        return reply

    def ask(self, method: str, arguments: dict[int, tuple[Any, ...]]) -> dict[int, Reply]:
        """Call shards side by side. Those that turn out to be down are left out of the result."""
        calls = {shard: self.send(shard, method, *each) for shard, each in arguments.items()}
        replies = {shard: self.receive(shard, call) for shard, call in calls.items()}
        return {shard: reply for shard, reply in replies.items() if reply}

    def running(self) -> list[int]:
        """The shards that are not known to be down. This waits for none."""
        with self._lock:
            for shard, probe in list(self._probes.items()):
                if ray.wait([probe], timeout=0)[0]:
                    del self._probes[shard]
                    if reply := self.receive(shard, probe):  # perhaps it was only out of reach
                        self._reported[shard] = reply.generation - 1
            return [shard for shard in range(len(self.shards)) if shard not in self._probes]

    def consult(self, method: str, *arguments: Any) -> Any:
        try:
            return ray.get(getattr(self.coordinator, method).remote(*arguments))
        except RayActorError:
            raise RuntimeError(
                "The buffer is gone: the process that made it has closed it, or has ended."
            ) from None

    def attempts(self) -> Iterator[None]:
        """Turns of a loop, with pauses, until the timeout."""
        stopwatch = Stopwatch(_LONGEST_TURN)
        yield
        while stopwatch.seconds() < self.timeout:
            time.sleep(_PAUSE)
            yield

    def _report_death(self, shard: int, generation: int) -> None:
        if generation > self._reported[shard]:
            self._reported[shard] = generation
            _warn(
                f"shard {shard} has died, and what it took in since the last save is lost. "
                "Sampling goes on from the others while it restarts, and its writers wait."
            )


def _warn(message: str) -> None:
    warnings.warn(f"obsbuf: {message}", stacklevel=2)
