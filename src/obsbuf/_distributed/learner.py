"""A learner's side of a sharded buffer: it draws from all shards as from one, and prioritizes."""

import functools
import threading
from collections.abc import Callable

import numpy as np

from obsbuf._device.outgoing import allocator
from obsbuf._device.transfer import Delivery
from obsbuf._distributed.link import Link
from obsbuf._distributed.shard import Reply, packings
from obsbuf._memory.packing import Array
from obsbuf._replay.storage import Settings
from obsbuf._steps.batch import batch_maker
from obsbuf._steps.declarations import random_state
from obsbuf._steps.errors import empty
from obsbuf._steps.priorities import LEAST_MASS, bad_index

# An index is `life * _LIFE + own * shards + shard`, where `own` is that of the shard's buffer.
_LIVES, _LIFE = 1 << 8, 1 << 48


class Learner:
    """`seed` and `draws` are the state of its random stream."""

    def __init__(self, link: Link, settings: Settings, has_extras: bool) -> None:
        self._link = link
        self.seed, self.draws, self._counting = random_state(None), 0, threading.Lock()
        self._top = 0.0  # the largest mass that any shard is known to give new steps
        self.batch = batch_maker(settings.parts, has_extras)
        self._outgoing = allocator(settings.sample_specs, settings.device)
        self._packings = packings(settings)

    def order(self, size: int, beta: float) -> Callable[[], Delivery]:
        """Does what belongs on the caller's thread, and returns the rest."""
        link, transfer = self._link, self._outgoing(size)
        if link.limit and not link.consult("admit_samples", size, link.timeout):
            raise TimeoutError(
                f"For {link.timeout:g} s, too few steps have arrived to sample with "
                f"samples_per_insert={link.limit.samples_per_insert:g}. Are the collectors running?"
            )
        with self._counting:
            self.draws = draws = self.draws + 1
        random = np.random.default_rng([self.seed, draws])
        return lambda: transfer.send(
            functools.partial(self._join, *self._fetch(size, random), beta)
        )

    def prioritize(self, index: Array, priorities: Array) -> None:
        link = self._link
        lives, rest = np.divmod(index.astype(np.int64), _LIFE)
        own, shards = np.divmod(rest, len(link.shards))
        if len(bad := index[(lives < 0) | (lives >= _LIVES)]):
            raise bad_index(bad[0])
        rows = {shard: shards == shard for shard in link.running()}
        parts = {s: (lives[r], own[r], priorities[r], _LIVES) for s, r in rows.items() if r.any()}
        top = max((reply.value for reply in link.ask("prioritize", parts).values()), default=0.0)
        if top > self._top:
            self._top = top
            self.measure()

    def measure(self) -> dict[int, tuple[int, float, float]]:
        """For each shard that is up: its steps, their mass, and that of a new step."""
        replies = self._link.ask("measure", dict.fromkeys(self._link.running(), (self._top,)))
        self._top = max([self._top, *(reply.value[2] for reply in replies.values())])
        return {shard: reply.value for shard, reply in replies.items()}

    def _fetch(self, size: int, random: np.random.Generator) -> tuple[Array, dict[int, Reply]]:
        """Each row picks a shard in proportion to its mass, and the shard picks the step."""
        link, count = self._link, len(self._link.shards)
        for _ in link.attempts():
            if count > 1:
                masses = {shard: mass for shard, (_, mass, _) in self.measure().items()}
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
                    return shards, parts
                if count > 1 or not parts:  # a shard has died meanwhile
                    continue
            if len(masses) == count and not link.limit:  # with a limit, steps are on their way
                raise empty(0)
        raise TimeoutError(f"For {link.timeout:g} s, no shard that is up has had any steps.")

    def _join(
        self, shards: Array, parts: dict[int, Reply], beta: float, targets: list[Array]
    ) -> None:
        (*_, index, weight), count = targets, len(self._link.shards)
        for shard, (life, _, flat) in parts.items():
            rows = np.flatnonzero(shards == shard)
            place = rows if len(parts) > 1 else slice(None)
            for target, leaf in zip(targets, self._packings(len(rows)).views(flat), strict=True):
                target[place] = leaf
            index[place] = index[place] * count + (shard + life % _LIVES * _LIFE)
        weight[:] = np.maximum((weight.min() / weight.astype(np.float64)) ** beta, LEAST_MASS)
