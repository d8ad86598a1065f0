"""A replay buffer whose steps are spread over the nodes of a Ray cluster."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

try:
    import ray
except ModuleNotFoundError as error:
    if error.name != "ray":
        raise
    raise ImportError('ShardedReplayBuffer needs Ray: pip install "obsbuf[ray]"') from None
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from obsbuf._arguments import whole_number
from obsbuf._buffers import saved
from obsbuf._buffers.batch import Batch
from obsbuf._buffers.declarations import SCALAR, env_numbers, random_state
from obsbuf._buffers.host_storage import _courier
from obsbuf._buffers.prefetch import prefetched
from obsbuf._buffers.replay import _AS_SAVED, ReplayBuffer
from obsbuf._buffers.sampler import (
    LEAST_MASS,
    Prioritized,
    bad_index,
    read_priorities,
    refuse_bad_priorities,
)
from obsbuf._buffers.storage import Settings, empty
from obsbuf._contract.tree import nester
from obsbuf._device.names import parse_device, resolve_device
from obsbuf._device.tensors import to_host
from obsbuf._device.transfer import Courier, Delivery, staging_for
from obsbuf._errors import brief
from obsbuf._memory.blocks import new_name
from obsbuf._memory.packing import Array
from obsbuf.integrations._ray import manifest
from obsbuf.integrations._ray.ledger import Ledger, Limit, Saved
from obsbuf.integrations._ray.link import Link
from obsbuf.integrations._ray.shard import Reply, Shard, packings
from obsbuf.integrations._ray.writer import ShardWriter, first_envs

__all__ = ["ShardedReplayBuffer"]

# An index is `life * _LIFE + own * shards + shard`, where `own` is that of the shard's buffer.
_LIVES, _LIFE = 1 << 8, 1 << 48
_LEAST_START = 120.0  # seconds that the actors get to start, however short `timeout` is


class ShardedReplayBuffer:
    """A `ReplayBuffer` in several Ray actors, each with a run of the envs. It pickles as a client.

    The actors live until the process that made the buffer closes it or ends.

    Args:
        capacity, obs, action, reward, extras, num_envs, n_step, gamma, sampler, autoreset_mode,
            seed: As for `ReplayBuffer`, over all shards.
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
        reward: Any = SCALAR,
        extras: Any = None,
        num_envs: int = 1,
        device: Any = "cpu",
        n_step: int = 1,
        gamma: float = 0.99,
        sampler: Prioritized | None = None,
        autoreset_mode: Any = "SameStep",
        seed: int | None = None,
        samples_per_insert: float | None = None,
        max_lead: int = 10_000,
        timeout: float = 300.0,
        actor_options: Mapping[str, Any] | None = None,
    ) -> None:
        envs = whole_number("num_envs", num_envs, least=1)
        if (shards := whole_number("shards", shards, least=1)) > envs:
            raise ValueError(
                f"shards: expected at most num_envs, {envs}, found {shards}. An env's steps stay "
                "on one shard: set num_envs to the number of envs over all collectors."
            )
        options = {"obs": obs, "action": action, "reward": reward, "extras": extras}
        options |= {"n_step": n_step, "gamma": gamma, "autoreset_mode": autoreset_mode}
        limit = None
        if samples_per_insert is not None:
            lead = whole_number("max_lead", max_lead, least=1)
            limit = Limit(_positive("samples_per_insert", samples_per_insert), lead)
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
        files: list[Path] | None,
        timeout: float,
        actor_options: Mapping[str, Any] | None,
    ) -> None:
        """`state` is what a save's manifest holds."""
        device = None if state["device"] is None else parse_device(state["device"])
        timeout = math.inf if timeout == math.inf else _positive("timeout", timeout)
        envs, lives, limit = state["num_envs"], state["lives"], state["limit"]
        each, limit = -(-state["capacity"] // envs), limit and Limit(*limit)
        options = options | {"sampler": sampler, "device": None}
        with ReplayBuffer(1, **options) as one, ReplayBuffer(2, **options) as two:
            settings = dataclasses.replace(one._settings, envs=envs, capacity=each, device=device)
            options |= one._schemas
            step_bytes, has_extras = two.nbytes - one.nbytes, options["extras"] is not None
        if not ray.is_initialized():  # Ray would start a cluster, or join any that it finds
            raise RuntimeError("Call ray.init(...) before making a ShardedReplayBuffer.")

        counts = np.diff(first_envs(envs, len(lives))).tolist()
        placing = _placing(max(counts) * each * step_bytes, len(lives), actor_options or {})
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        saves = [Saved(str(file), {}) for file in files] if files else None
        name = new_name()  # Ray warns of a handle among the arguments of an actor that restarts
        fixed = {"name": name, "num_cpus": 0, "scheduling_strategy": here, "max_concurrency": 10**6}
        ledger = _actor(Ledger, **fixed)(lives, saves, limit, state["lead"])
        link = Link(ledger, [], list(lives), limit, timeout)
        self.__setstate__((link, settings, sampler, has_extras))
        self._seed, self._draws, self._is_owner = state["seed"], state["draws"], True
        try:
            for number, count in enumerate(counts):
                own = options | {"capacity": count * each, "num_envs": count}
                link.shards.append(_actor(Shard, **placing)(name, number, own))
            calls = [link.send(shard, "measure", 0.0) for shard in range(len(counts))]
            seconds = None if timeout == math.inf else max(timeout, _LEAST_START)
            if late := ray.wait(calls, num_returns=len(calls), timeout=seconds)[1]:
                raise TimeoutError(f"No node has room for {len(late)} shards with {placing}.")
            for shard, call in enumerate(calls):
                if (reply := link.receive(shard, call)) is None:
                    raise RuntimeError(f"Shard {shard} died as it started: see Ray's logs.")
                if reply.trouble:
                    raise reply.trouble
        except BaseException:
            self.close()
            raise

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._link: Link | None = state[0]
        self._settings: Settings = state[1]
        self._sampler: Prioritized | None = state[2]
        self._has_extras: bool = state[3]
        self._seed, self._draws, self._is_owner = random_state(None), 0, False
        self._top = 0.0  # the largest mass that any shard is known to give new steps
        self._writer = self.writer()
        numbers, parts = itertools.count(), self._settings.parts
        self._nest = {name: nester(part, numbers) for name, part in parts.items()}
        self._couriers, self._packings = _couriers(self._settings), packings(self._settings)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._open(), self._settings, self._sampler, self._has_extras

    def __deepcopy__(self, memo: object) -> Self:
        raise TypeError("A ShardedReplayBuffer cannot be copied. Use `save` and `load`.")

    def writer(self, envs: Iterable[int] | None = None) -> ShardWriter:
        """A picklable writer for `envs`, or all of them, which starts a new episode in each."""
        lanes = env_numbers(range(self.num_envs) if envs is None else envs, self.num_envs)
        if not lanes:
            raise ValueError("envs: expected at least one, found none.")
        return ShardWriter(self._open(), self._settings, lanes)

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        extras: Any = None,
        envs: Iterable[int] | None = None,
    ) -> None:
        """As `ReplayBuffer.add`. Other processes see the step once its chunk has been sent."""
        self._open()
        step = obs, action, reward, next_obs, terminated, truncated
        self._writer.add(*step, extras=extras, envs=envs)

    def flush(self) -> None:
        """Send the steps of this client's `add`, and wait until they are stored."""
        self._open()
        self._writer.flush()

    def sample(self, batch_size: int) -> Batch:
        """Draw transitions, with replacement, as one buffer with all the steps would."""
        return self._batch(self._order(whole_number("batch_size", batch_size, least=1))()())

    def prefetch(self, batch_size: int) -> Iterator[Batch]:
        """Yield batches without end, fetching and copying the next two behind the caller."""
        size = whole_number("batch_size", batch_size, least=1)

        def order(executor: Executor, spare_a_core: bool) -> Delivery:
            fetching = executor.submit(self._order(size))
            return lambda: fetching.result()()

        return prefetched(order, self._batch)

    def update_priorities(self, index: Any, priorities: Any) -> None:
        """As `ReplayBuffer.update_priorities`. Rows of a shard that died since are passed over."""
        if (sampler := self._sampler) is None:
            raise ValueError("This buffer samples uniformly: pass sampler=Prioritized() to it.")
        link = self._open()
        index, priorities = (to_host(part).ravel() for part in read_priorities(index, priorities))
        refuse_bad_priorities(priorities, sampler.alpha)
        lives, rest = np.divmod(index.astype(np.int64), _LIFE)
        own, shards = np.divmod(rest, len(link.shards))
        if len(bad := index[(lives < 0) | (lives >= _LIVES)]):
            raise bad_index(bad[0])
        rows = {shard: shards == shard for shard in link.running()}
        parts = {s: (lives[r], own[r], priorities[r], _LIVES) for s, r in rows.items() if r.any()}
        top = max((reply.value for reply in link.ask("prioritize", parts).values()), default=0.0)
        if top > self._top:
            self._top = top
            self._measure()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder, in place of any earlier save there. Shards restart from it from now on.

        Every node must see the folder under the same path.

        Raises:
            RuntimeError: A shard is down. The earlier save stays.
        """
        link, folder, token = self._open(), Path(path).absolute(), secrets.token_hex(8)
        self.flush()
        folder.mkdir(parents=True, exist_ok=True)
        files, stale = manifest.files_of(folder, token, len(link.shards)), []
        with contextlib.suppress(FileNotFoundError, ValueError):
            old = manifest.read(folder)
            stale = manifest.files_of(folder, old["token"], len(old["lives"]))
        calls = {shard: link.send(shard, "save", str(files[shard])) for shard in link.running()}
        try:
            ray.wait(
                [*calls.values()], num_returns=len(calls) or 1
            )  # so none writes after an error
            replies = [r for shard, call in calls.items() if (r := link.receive(shard, call))]
            if len(replies) < len(files):
                raise RuntimeError("Nothing was saved, as a shard is down. Try again later.")
            if not all(file.exists() for file in files):
                raise OSError(f"Nothing was saved: the nodes do not share {str(folder)!r}.")
            state = {
                "token": token,
                "capacity": self.capacity,
                "num_envs": self.num_envs,
                "lives": [reply.life for reply in replies],
                "device": self._settings.device,
                "seed": self._seed,
                "draws": self._draws,
                "limit": link.limit,
                "lead": link.consult("lead"),
                "beta": self._sampler and self._sampler.beta,
            }
        except BaseException:
            _remove(files)
            raise
        manifest.write(folder, state)
        saves = [Saved(str(file), reply.value) for file, reply in zip(files, replies, strict=True)]
        link.consult("note_save", saves)
        _remove(stale)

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
        state = manifest.read(folder := Path(path).absolute())
        files = manifest.files_of(folder, state["token"], len(state["lives"]))
        with saved.opened(files[0]) as file:
            header = file.header
            options = file.schemas | {k: header[k] for k in ("n_step", "gamma", "autoreset_mode")}
            sampler = header["sampler"] and Prioritized(
                **header["sampler"] | {"beta": state["beta"]}
            )
        state |= {} if device is _AS_SAVED else {"device": device}
        (buffer := cls.__new__(cls))._start(options, sampler, state, files, timeout, actor_options)
        return buffer

    def _order(self, size: int) -> Callable[[], Delivery]:
        """Does what belongs on the caller's thread, and returns the rest."""
        link, courier = self._open(), self._couriers(size)
        self._writer._offer()
        if link.limit and not link.consult("admit_samples", size, link.timeout):
            raise TimeoutError(
                f"For {link.timeout:g} s, too few steps have arrived to sample with "
                f"samples_per_insert={link.limit.samples_per_insert:g}. Are the collectors running?"
            )
        with link._lock:
            self._draws = draws = self._draws + 1
        beta = self._sampler.beta if self._sampler else 0.0
        random = np.random.default_rng([self._seed, draws])
        return lambda: courier.ship(
            functools.partial(self._join, *self._fetch(link, size, random), beta)
        )

    def _fetch(
        self, link: Link, size: int, random: np.random.Generator
    ) -> tuple[int, Array, dict[int, Reply]]:
        """Each row picks a shard in proportion to its mass, and the shard picks the step."""
        count = len(link.shards)
        for _ in link.attempts():
            if count > 1:
                masses = {shard: mass for shard, (_, mass, _) in self._measure().items()}
            else:
                masses = dict.fromkeys(link.running(), 1.0)
            if total := sum(masses.values()):
                shards = np.zeros(size, np.int64)
                if count > 1:
                    shards = random.choice([*masses], size, p=[m / total for m in masses.values()])
                sizes = np.bincount(shards).tolist()
                orders = {s: (n, int(random.integers(1 << 63))) for s, n in enumerate(sizes) if n}
                parts = link.ask("sample", orders)
                if sum(part.value is not None for part in parts.values()) == len(orders):
                    return count, shards, parts
                if count > 1 or not parts:  # a shard has died meanwhile
                    continue
            if len(masses) == count and not link.limit:  # with a limit, steps are on their way
                raise empty(0)
        raise TimeoutError(f"For {link.timeout:g} s, no shard that is up has had any steps.")

    def _join(
        self, count: int, shards: Array, parts: dict[int, Reply], beta: float, targets: list[Array]
    ) -> None:
        *_, index, weight = targets
        for shard, (life, _, flat) in parts.items():
            rows = np.flatnonzero(shards == shard)
            place = rows if len(parts) > 1 else slice(None)
            for target, leaf in zip(targets, self._packings(len(rows)).views(flat), strict=True):
                target[place] = leaf
            index[place] = index[place] * count + (shard + life % _LIVES * _LIFE)
        weight[:] = np.maximum((weight.min() / weight.astype(np.float64)) ** beta, LEAST_MASS)

    def _batch(self, leaves: list[Any]) -> Batch:
        parts = {name: nest(leaves) for name, nest in self._nest.items()}
        parts |= {} if self._has_extras else {"extras": None}
        return Batch(**parts, discount=leaves[-3], index=leaves[-2], weight=leaves[-1])

    def _measure(self) -> dict[int, tuple[int, float, float]]:
        link = self._open()
        replies = link.ask("measure", dict.fromkeys(link.running(), (self._top,)))
        self._top = max([self._top, *(reply.value[2] for reply in replies.values())])
        return {shard: reply.value for shard, reply in replies.items()}

    def _open(self) -> Link:
        if self._link is None:
            raise ValueError("The buffer is closed.")
        return self._link

    def __len__(self) -> int:
        """The steps in the shards that are up."""
        if self._link is None:
            return 0
        self._writer._offer()
        return sum(steps for steps, *_ in self._measure().values())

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
        if (link := self._link) is None:
            return
        if not self._is_owner:
            self._writer.close()
        elif ray.is_initialized():
            self._writer._routes = []  # its pending steps go with all the others
            for actor in (link.ledger, *link.shards):
                ray.kill(actor)
        self._link = None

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


def _actor(kind: type, **options: Any) -> Any:
    return ray.remote(**options)(kind).remote


def _placing(size: int, shards: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """A shard asks for its memory and no CPU, so that it never keeps a collector from starting."""
    if kept := sorted({"max_concurrency", "max_task_retries", "lifetime", "name"} & set(given)):
        raise ValueError(f"actor_options: obsbuf sets {kept} itself. Leave them out.")
    size = max(size, 1 << 20)
    nodes = cast(Any, ray).nodes()
    free = [node["Resources"].get("memory", 0) for node in nodes if node["Alive"]]
    if "memory" not in given and (fit := int(sum(each // size for each in free))) < shards:
        raise MemoryError(
            f"The cluster has room for {fit} of {shards} shards of {size / 1e9:,.2f} GB. Lower the "
            'capacity or add nodes. To wait for an autoscaler, set "memory" in actor_options.'
        )
    usual = {"num_cpus": 0, "memory": size, "scheduling_strategy": "SPREAD", "max_restarts": -1}
    return usual | dict(given)


def _couriers(settings: Settings) -> Callable[[int], Courier]:
    """The device is looked for at the first batch, so that a collector's node need not have it."""
    device = functools.cache(lambda: settings.device and resolve_device(settings.device))
    staging = functools.cache(lambda: staging_for(device()))
    return functools.lru_cache(4)(
        lambda size: _courier(
            dataclasses.replace(settings, device=device()), staging(), (size,), False
        )
    )


def _remove(files: list[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)
