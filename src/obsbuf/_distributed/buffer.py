"""The client of a sharded buffer: it starts the actors, and has a writer and a learner."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import ray

from obsbuf._arguments import fixed_arguments, whole_number
from obsbuf._contract.schema import as_schema
from obsbuf._contract.tree import offering
from obsbuf._device.names import parse_device, resolve_device
from obsbuf._device.tensors import to_host
from obsbuf._distributed import actors, saving
from obsbuf._distributed.connection import Connection
from obsbuf._distributed.coordinator import Limit, Saved
from obsbuf._distributed.learner import Learner
from obsbuf._distributed.writer import ShardWriter, first_envs
from obsbuf._errors import brief, warn_unused
from obsbuf._replay import saved
from obsbuf._replay.adding import AddCall
from obsbuf._replay.buffer import _AS_SAVED, ReplayBuffer
from obsbuf._replay.image_advice import image_advice
from obsbuf._replay.settings import Settings
from obsbuf._steps.batch import Batch
from obsbuf._steps.calls import SampleCalls
from obsbuf._steps.declarations import REWARD, env_numbers, random_state
from obsbuf._steps.plans import ReadPlan
from obsbuf._steps.priorities import (
    Prioritized,
    read_priorities,
    refuse_bad_priorities,
    uniform_error,
)
from obsbuf._steps.reads import Read
from obsbuf._steps.source import LaterBatch
from obsbuf._threads import Background

_USUAL_LEAD = 10_000


@fixed_arguments()
class ShardedReplayBuffer(AddCall, SampleCalls):
    """A `ReplayBuffer` in several Ray actors, each with a run of the envs. It pickles as a client.

    The actors live until the process that made the buffer closes it or ends. It draws as one buffer
    with all the steps would. Other processes see a step from `add` once its chunk has been sent.

    Args:
        capacity, obs, action, reward, extras, num_envs, n_step, gamma, sampler, autoreset_mode,
            seed, compress: As for `ReplayBuffer`, over all shards. Compressed steps travel so too.
        shards: How many actors, at most `num_envs`.
        device: Where batches arrive, in whichever process samples.
        samples_per_insert: Makes learners wait once they have drawn this many rows for each step.
        max_lead: With that, makes collectors wait once they are this many steps ahead.
        timeout: Seconds to wait for that limit, or for a shard to restart.
        actor_options: Ray's options for each shard, such as `resources`.

    Raises:
        MemoryError: The shards, once full, would not fit on the cluster's nodes.
    """

    def __init__(
        self,
        capacity: int,
        *,
        obs: Any,
        action: Any,
        shards: int,
        reward: Any = REWARD,
        extras: Any = None,
        num_envs: int = 1,
        device: Any = "cpu",
        n_step: int = 1,
        gamma: float = 0.99,
        sampler: Prioritized | None = None,
        autoreset_mode: Any = "SameStep",
        seed: int | None = None,
        samples_per_insert: float | None = None,
        max_lead: int = _USUAL_LEAD,
        timeout: float = 300.0,
        actor_options: Mapping[str, Any] | None = None,
        compress: bool = False,
    ) -> None:
        envs = whole_number("num_envs", num_envs, least=1)
        if (shards := whole_number("shards", shards, least=1)) > envs:
            raise ValueError(
                f"shards: expected at most num_envs, {envs}, found {shards}. An env's steps stay "
                "on one shard: set num_envs to the number of envs over all collectors."
            )
        options = {"obs": obs, "action": action, "reward": reward, "extras": extras}
        options |= {"n_step": n_step, "gamma": gamma, "autoreset_mode": autoreset_mode}
        options["compress"], limit = compress, None
        if samples_per_insert is not None:
            lead = whole_number("max_lead", max_lead, least=1)
            limit = Limit(_positive("samples_per_insert", samples_per_insert), lead)
        elif max_lead != _USUAL_LEAD:
            warn_unused("max_lead", "samples_per_insert is not given")
        state = {
            "capacity": whole_number("capacity", capacity, least=1),
            "num_envs": envs,
            "lives": [0] * shards,
            "device": device,
            "seed": random_state(seed),
            "draws": 0,
            "limit": limit,
            "lead": 0.0,
        }
        self._start(options, sampler, state, None, timeout, actor_options)

    def _start(
        self,
        options: dict[str, Any],
        sampler: Prioritized | None,
        state: dict[str, Any],
        saves: list[Saved] | None,
        timeout: float,
        actor_options: Mapping[str, Any] | None,
    ) -> None:
        """`state` is what a save's manifest holds."""
        device = None if state["device"] is None else parse_device(state["device"])
        timeout = math.inf if timeout == math.inf else _positive("timeout", timeout)
        envs, shards = state["num_envs"], len(state["lives"])
        each = -(-state["capacity"] // envs)
        reward = offering(as_schema(options["reward"])._tree, capacity="the capacity")
        options = options | {"reward": reward, "sampler": sampler, "device": None}
        with ReplayBuffer(1, **options) as one, ReplayBuffer(2, **options) as two:
            settings = dataclasses.replace(one._settings, envs=envs, capacity=each, device=device)
            options |= one._schemas
            step_bytes = two.nbytes - one.nbytes
        if not ray.is_initialized():  # Ray would start a cluster, or join any that it finds
            raise RuntimeError("Call ray.init(...) before making a ShardedReplayBuffer.")

        counts = np.diff(first_envs(envs, shards)).tolist()
        buffers = [options | {"capacity": count * each, "num_envs": count} for count in counts]
        size = max(counts) * each * step_bytes
        placing = actors.placement(size, shards, actor_options or {}, image_advice(settings))
        connection = actors.start(buffers, placing, state, saves, timeout)
        self.__setstate__((connection, settings, sampler))
        self._learner.seed, self._learner.draws = state["seed"], state["draws"]
        self._is_owner = True

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._connection: Connection | None = state[0]
        self._settings: Settings = state[1]
        self._sampler: Prioritized | None = state[2]
        self._learner = Learner(self._open(), self._settings)
        self._writer, self._is_owner = self.writer(), False

    def __getstate__(self) -> tuple[Any, ...]:
        return self._open(), self._settings, self._sampler

    def __deepcopy__(self, memo: object) -> Self:
        raise TypeError("A ShardedReplayBuffer cannot be copied. Use `save` and `load`.")

    def writer(self, envs: Iterable[int] | None = None) -> ShardWriter:
        """A picklable writer for `envs`, or all of them, which starts a new episode in each."""
        lanes = env_numbers(range(self.num_envs) if envs is None else envs, self.num_envs)
        if not lanes:
            raise ValueError("envs: expected at least one, found none.")
        return ShardWriter(self._open(), self._settings, lanes)

    def _add(self, step: object, envs: Iterable[int] | None, priority: Any, keep: Any) -> None:
        self._open()
        self._writer._add(step, envs, priority, keep)

    def flush(self) -> None:
        """Send the steps of this client's `add`, and wait until they are stored."""
        self._open()
        self._writer.flush()

    def update_priorities(self, index: Any, priorities: Any) -> None:
        """As `ReplayBuffer.update_priorities`. Rows of a shard that died since are passed over."""
        if (sampler := self._sampler) is None:
            raise uniform_error()
        self._open()
        index, priorities = (to_host(part).ravel() for part in read_priorities(index, priorities))
        refuse_bad_priorities(priorities, sampler.alpha)
        self._learner.prioritize(index, priorities)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder, in place of any earlier save there. Shards restart from it from now on.

        Every node must see the folder under the same path.

        Raises:
            RuntimeError: A shard is down. The earlier save stays.
        """
        self.flush()
        state = {
            "capacity": self.capacity,
            "num_envs": self.num_envs,
            "device": self._settings.device,
            "seed": self._learner.seed,
            "draws": self._learner.draws,
            "beta": self._sampler and self._sampler.beta,
        }
        saving.save(self._open(), Path(path).absolute(), state)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        device: Any = _AS_SAVED,
        timeout: float = 300.0,
        actor_options: Mapping[str, Any] | None = None,
    ) -> Self:
        """New actors that go on as the saved ones would have, and restart from that save.

        Raises:
            ValueError: A file is damaged, or the folder is not a saved buffer.
        """
        state, files = saving.read(Path(path).absolute())
        with saved.opened(files[0]) as file:
            header = file.header
            names = "n_step", "gamma", "autoreset_mode", "compress"
            options = file.schemas | {name: header[name] for name in names}
            given = header["sampler"]
            sampler = given and Prioritized(**given | {"beta": state["beta"]})
        state |= {} if device is _AS_SAVED else {"device": device}
        buffer, saves = cls.__new__(cls), [Saved(str(file), {}) for file in files]
        buffer._start(options, sampler, state, saves, timeout, actor_options)
        return buffer

    def _plan(self, read: Read) -> ReadPlan:
        return self._learner.plan(read)

    def _sample(self, size: int, read: Read) -> Batch:
        return self._order(size, read)()()

    def _sample_later(
        self, size: int, read: Read, background: Background, spare_a_core: bool
    ) -> LaterBatch:
        fetching = background.submit(self._order(size, read))
        return lambda: fetching.result()()

    def _order(self, size: int, read: Read) -> Callable[[], LaterBatch]:
        self._open()
        self._writer._offer()
        return self._learner.order(size, read, self._sampler.beta if self._sampler else 0.0)

    @property
    def _batch_device(self) -> str | None:
        return self._settings.device and resolve_device(self._settings.device)

    @property
    def _batch_gamma(self) -> float:
        return self._settings.gamma

    def _open(self) -> Connection:
        if self._connection is None:
            raise ValueError("The buffer is closed.")
        return self._connection

    def __len__(self) -> int:
        """The steps in the shards that are up."""
        if self._connection is None:
            return 0
        self._writer._offer()
        return sum(each.steps for each in self._learner.measure().values())

    @property
    def capacity(self) -> int:
        return self._settings.capacity * self._settings.envs

    @property
    def num_envs(self) -> int:
        return self._settings.envs

    @property
    def sampler(self) -> Prioritized | None:
        return self._sampler

    def close(self) -> None:
        """End the actors, if this is the client that made them. A pickled copy only flushes."""
        if (connection := self._connection) is None:
            return
        if self._is_owner:
            self._writer._routes = []  # its pending steps go with all the others
            actors.stop(connection)
        else:
            self._writer.close()
        self._connection = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ShardedReplayBuffer for {self.capacity:,} steps of {self.num_envs} envs>"


def _positive(name: str, value: Any) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{name}: expected a number above 0, found {brief(value)}.")
    return float(value)
