"""A learner's side of a sharded buffer: it draws from all shards as from one, and prioritizes."""

import functools
import threading
from collections.abc import Callable

import numpy as np

from obsbuf._core import native
from obsbuf._device.outgoing import allocator
from obsbuf._distributed.connection import Connection
from obsbuf._distributed.shard import Measure, Reply, packing
from obsbuf._memory.limits import available_cores
from obsbuf._memory.packing import Array
from obsbuf._replay.settings import Settings
from obsbuf._steps.declarations import random_state
from obsbuf._steps.errors import bad_index, nothing_to_draw
from obsbuf._steps.plans import ReadPlan, planner
from obsbuf._steps.priorities import importance_weights
from obsbuf._steps.reads import TRANSITIONS, Read
from obsbuf._steps.source import LaterBatch

# An index is `generation * _PER_GENERATION + own * shards + shard`, where `own` is the shard's.
_GENERATIONS, _PER_GENERATION = 1 << 8, 1 << 44  # a `Mixture` may take all but 52 bits


class Learner:
    """`seed` and `draws` are the state of its random stream."""

    def __init__(self, connection: Connection, settings: Settings) -> None:
        self._connection, self._n_step = connection, settings.n_step
        self.seed, self.draws, self._counting = random_state(None), 0, threading.Lock()
        self._max_mass = 0.0  # the largest that any shard is known to give new steps
        self._plans = planner(settings.readable_parts)
        self._outgoing = allocator(ReadPlan.specs, settings.device)
        self._threads = available_cores()

    def plan(self, read: Read) -> ReadPlan:
        if read.length:
            fix = 'For windows within episodes, pass read={"obs": range(...)} to `sample`.'
            raise ValueError(f"length: a ShardedReplayBuffer has no sequences. {fix}")
        return self._plans(read).for_n_step(self._n_step)

    def order(self, size: int, read: Read, beta: float) -> Callable[[], LaterBatch]:
        """Does what belongs on the caller's thread, and returns the rest."""
        connection, plan = self._connection, self.plan(read)
        send = self._outgoing(plan, size).reserve()
        if connection.limit and not connection.consult("admit_samples", size, connection.timeout):
            raise TimeoutError(
                f"For {connection.timeout:g} s, too few steps have arrived to sample with "
                f"samples_per_insert={connection.limit.samples_per_insert:g}. "
                "Are the collectors running?"
            )
        with self._counting:
            self.draws = draws = self.draws + 1
        random = np.random.default_rng([self.seed, draws])

        def fetch() -> LaterBatch:
            replies = self._fetch(size, read, random)
            delivery = send(functools.partial(self._join, plan, *replies, beta))
            return lambda: plan.batch(delivery())

        return fetch

    def prioritize(self, index: Array, priorities: Array) -> None:
        connection = self._connection
        generations, rest = np.divmod(index.astype(np.int64), _PER_GENERATION)
        own, shards = np.divmod(rest, len(connection.shards))
        if len(bad := index[(generations < 0) | (generations >= _GENERATIONS)]):
            raise bad_index(bad[0])
        rows = {shard: shards == shard for shard in connection.running()}
        parts = {
            s: (generations[r], own[r], priorities[r], _GENERATIONS)
            for s, r in rows.items()
            if r.any()
        }
        max_mass = max(
            (reply.value for reply in connection.ask("prioritize", parts).values()), default=0.0
        )
        if max_mass > self._max_mass:
            self._max_mass = max_mass
            self.measure()

    def measure(self, read: Read = TRANSITIONS) -> dict[int, Measure]:
        """Of each shard that is up."""
        arguments = dict.fromkeys(self._connection.running(), (self._max_mass, read))
        found = {s: reply.value for s, reply in self._connection.ask("measure", arguments).items()}
        self._max_mass = max([self._max_mass, *(each.max_mass for each in found.values())])
        return found

    def _fetch(
        self, size: int, read: Read, random: np.random.Generator
    ) -> tuple[Array, dict[int, Reply]]:
        """Each row picks a shard in proportion to its mass, and the shard picks the step."""
        connection, count = self._connection, len(self._connection.shards)
        for _ in connection.attempts():
            if count > 1:
                masses = {shard: each.mass for shard, each in self.measure(read).items()}
            else:
                masses = dict.fromkeys(connection.running(), 1.0)
            if total := sum(masses.values()):
                shards = np.zeros(size, np.int64)
                if count > 1:
                    shards = random.choice([*masses], size, p=[m / total for m in masses.values()])
                sizes = np.bincount(shards).tolist()
                orders = {
                    s: (n, int(random.integers(1 << 63)), read) for s, n in enumerate(sizes) if n
                }
                parts = connection.ask("sample", orders)
                if sum(part.value is not None for part in parts.values()) == len(orders):
                    return shards, parts
                if count > 1 or not parts:  # a shard has died meanwhile
                    continue
            if len(masses) == count and not connection.limit:  # with one, steps are on their way
                raise nothing_to_draw(self.plan(read).fit)
        raise TimeoutError(
            f"For {connection.timeout:g} s, no shard that is up has had a step to draw."
        )

    def _join(
        self,
        plan: ReadPlan,
        shards: Array,
        parts: dict[int, Reply],
        beta: float,
        targets: list[Array],
    ) -> None:
        named, count = dict(zip(plan.outputs, targets, strict=True)), len(self._connection.shards)
        index, weight = named["index"], named["weight"]
        for shard, (generation, _, flat) in parts.items():
            rows = np.flatnonzero(shards == shard)
            place = rows if len(parts) > 1 else slice(None)
            leaves = packing(plan, len(rows)).views(flat)
            if len(parts) == 1:  # on several threads, which NumPy's copy is not
                native.take_rows(targets, leaves, rows, self._threads)
            else:
                for target, leaf in zip(targets, leaves, strict=True):
                    target[rows] = leaf
            index[place] = index[place] * count + (
                shard + generation % _GENERATIONS * _PER_GENERATION
            )
        weight[:] = importance_weights(weight.astype(np.float64), beta)
