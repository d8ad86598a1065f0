"""Demonstrations as a source of steps. An index counts steps from the first episode's first."""

import functools
import itertools
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from obsbuf._contract.field import DTYPES, Field
from obsbuf._contract.tree import Branch, Node, fields_of, map_fields
from obsbuf._datasets.casts import conformed
from obsbuf._datasets.collection import Collection, inferred
from obsbuf._datasets.errors import DemoError
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._datasets.sampling import Tables
from obsbuf._device.outgoing import allocator
from obsbuf._memory.packing import Array, Shape
from obsbuf._steps.batch import Batch
from obsbuf._steps.columns import FLAGS, part_of
from obsbuf._steps.declarations import FLAG, SCALAR, random_state
from obsbuf._steps.errors import UnreadableStepError, bad_index, no_step_fits
from obsbuf._steps.plans import Fit, ReadPlan, axis_of
from obsbuf._steps.reads import Read
from obsbuf._steps.source import LaterBatch, Source
from obsbuf._steps.windows import Gather, resolve
from obsbuf._threads import Background, delaying_exit

_REWARD_FIX = (
    "Batches of demonstrations have float32 rewards. Rescale them in the file, or read them as they"
    " are from episodes, or with `extend` into a buffer that declares their dtype."
)
_COPIES = itertools.count()  # so that no two unpickled copies draw the same stream


class DemoSource(Source):
    """The seed's own stream is drawn only in the process `opener`."""

    sequences_cross_episodes = False

    def __init__(
        self,
        collection: Collection,
        device: str | None,
        n_step: int,
        gamma: float,
        seed: int,
        opener: int | None,
    ) -> None:
        if not collection.steps:
            raise DemoError("There are no steps to sample.")
        episodes = [episode for episode in collection.episodes if episode.steps]
        typical, extras = episodes[0], _extras_of_steps(episodes)
        parts = _parts(collection, extras)
        super().__init__(parts, device, on_request=("extras", "task"))
        self._fields = fields_of(Branch(parts))
        paths = [path for path in typical.columns if part_of(path) != "extras"]
        self._tables = Tables(episodes, paths, extras)
        self._episodes = episodes
        self._lengths = np.array([episode.steps for episode in episodes])
        self._starts = np.cumsum([0, *self._lengths])
        self.lacks_last_obs = typical.lacks_last_obs
        self.inner_flags = tuple(flag for flag in FLAGS if flag in typical.columns)
        self.n_step, self.gamma = min(n_step, int(self._lengths.max()) + 1), gamma
        self._casts = {
            path: conformed(path, Field(column.item.shape, "float32"), _REWARD_FIX)
            for path, column in typical.of("reward").items()
            if column.item.dtype != np.float32
        }
        self._seed, self._streams = seed, {opener: np.random.default_rng(seed)}
        numbering = functools.partial(_numbering, self._lengths, self.lacks_last_obs)
        self._numbering = functools.lru_cache(8)(numbering)
        self._outgoing = allocator(ReadPlan.specs, device)
        self._located: tuple[Any, Any, Any] = None, None, None

    def extent(self, indices: Array, limit: int | None = None) -> tuple[Array, Array]:
        episodes, rows = self._locate(indices)
        return rows, self._lengths[episodes] - 1 - rows

    def draw(self, size: int, fit: Fit) -> tuple[Array, Array]:
        if (pid := os.getpid()) not in self._streams:
            self._streams[pid] = np.random.default_rng(random_state(self._seed, pid, next(_COPIES)))
        numbers = self._streams[pid].integers(self.count(fit), size=size)
        return self.nth(fit, numbers), np.ones(size, np.float32)

    def gather(self, column: str, indices: Array) -> Array:
        item = self._fields[column]
        values = np.empty((*indices.shape, *item.shape), item.dtype)
        self._copy([(Gather(column, indices), values)])
        return values

    def require_stored(self, indices: Array) -> None:
        if len(unknown := indices[(indices < 0) | (indices >= self._starts[-1])]):
            raise bad_index(int(unknown[0]))

    def count(self, fit: Fit) -> int:
        """How many steps fit."""
        return int(self._numbering(fit)[-1])

    def nth(self, fit: Fit, numbers: Array) -> Array:
        """The indices of the steps that fit, by their numbers among those."""
        firsts = self._numbering(fit)
        if firsts[-1] == self._starts[-1]:  # all fit
            return numbers.astype(np.int64)
        episodes = firsts[1:].searchsorted(numbers, "right")
        indices: Array = self._starts.take(episodes) - firsts.take(episodes) + numbers + fit.before
        return indices

    def get(self, indices: Array, read: Read) -> Batch:
        is_unmasked = read.paths is None and self.lacks_last_obs
        if is_unmasked and len(lasts := indices[np.asarray(self.measure(indices)[1] == 0)]):
            fix = "Name the parts that you want in `read`, and look at `batch.mask`."
            raise UnreadableStepError(int(lasts[0]), f"has no stored successor. {fix}")
        return super().get(indices, read)

    def read(self, plan: ReadPlan, indices: Array, weights: Array, shape: Shape) -> Batch:
        arrays = self._outgoing(plan, *shape).fetch(self.fill, plan, indices, weights)
        return self._batch(plan, arrays, indices.reshape(shape))

    def sample_later(
        self, size: int, read: Read, beta: float, background: Background, spare_a_core: bool
    ) -> LaterBatch:
        plan = self.plan(read)
        send, (indices, weights) = self._outgoing(plan, size).reserve(), self.draw(size, plan.fit)
        task = background.submit(send, lambda out: self.fill(out, plan, indices, weights))
        return lambda: self._batch(plan, task.result()(), indices)

    def fill(self, targets: list[Array], plan: ReadPlan, indices: Array, weights: Array) -> None:
        """All columns are read in one pass, so that a row which several want is read once."""
        with delaying_exit():
            pairs = list(zip(resolve(self, plan, indices, weights), targets, strict=True))
            self._copy(pair for pair in pairs if isinstance(pair[0], Gather))
        for values, target in pairs:
            if not isinstance(values, Gather):
                target[...] = values.reshape(target.shape)

    def tasks(self, plan: ReadPlan, indices: Array, missing: str | None = None) -> Any:
        with delaying_exit():  # a task may be read from the file
            texts = [
                self._episodes[number].task or missing
                for number in self._locate(indices.ravel())[0]
            ]
        axis = () if plan.length else axis_of(plan.outputs["mask/task"].offsets)
        column = np.array(texts, object).reshape((*indices.shape, *[1] * len(axis)))
        return np.broadcast_to(column, (*indices.shape, *axis)).tolist()

    def _batch(self, plan: ReadPlan, arrays: list[Any], indices: Array) -> Batch:
        batch = plan.batch(arrays)
        if batch.task is not None:
            batch.task = self.tasks(plan, indices)
        return batch

    def _locate(self, indices: Array) -> tuple[Array, Array]:
        """The episode and row of each, flat. The columns of a window all ask for the same."""
        if (located := self._located)[0] is not indices:
            episodes = self._starts[1:].searchsorted(flat := indices.ravel(), "right")
            located = self._located = indices, episodes, flat - self._starts.take(episodes)
        return located[1:]

    def _copy(self, wishes: Iterable[tuple[Gather, Array]]) -> None:
        wanted, uncast = [], []
        for (column, indices), target in wishes:
            episodes, rows = self._locate(indices)
            if column == "first":
                target[...] = (rows == 0).reshape(target.shape)
                continue
            if column in self._casts:
                shape, dtype = self._tables.item(column)
                uncast.append((column, target, target := np.empty((len(rows), *shape), dtype)))
            elif part_of(column) == "next_obs" and column not in self._tables:
                column, rows = column.removeprefix("next_"), rows + 1
                if self.lacks_last_obs:
                    rows = np.minimum(rows, self._lengths[episodes] - 1)
            wanted.append((column, episodes, rows, target))
        self._tables.copy(wanted)
        for column, target, stored in uncast:
            target[...] = self._casts[column](stored).reshape(target.shape)


def _extras_of_steps(episodes: list[LazyEpisode]) -> list[str]:
    """Those that have a row for each step. Loading has left out any whose kind varies."""
    paths = [path for path, c in episodes[0].of("extras").items() if c.item.dtype.name in DTYPES]
    return [path for path in paths if all(episode.covers(path) for episode in episodes)]


def _parts(collection: Collection, extras: list[str]) -> dict[str, Node]:
    columns, obs = collection.typical.columns, collection.tree("obs")
    parts = {"obs": obs, "next_obs": obs, "action": collection.tree("action")}
    if rewards := collection.typical.of("reward"):
        stored = inferred("reward", rewards, collection.tuples)
        parts["reward"] = map_fields(stored, lambda field: Field(field.shape, "float32"))
    parts |= {flag: FLAG for flag in FLAGS if flag in columns}
    parts |= {"discount": SCALAR if "terminated" in columns else None, "first": FLAG}
    if extras:
        parts["extras"] = inferred("extras", {p: columns[p] for p in extras}, collection.tuples)
    parts["task"] = Branch({})  # texts, and no array
    return {name: part for name, part in parts.items() if part is not None}


def _numbering(lengths: Array, lacks_last_obs: bool, fit: Fit) -> Array:
    """How many steps fit before each episode, and in all."""
    usable = lengths - (fit.needs_successor and lacks_last_obs)
    stops = np.minimum(lengths - fit.after, usable - (fit.length - 1))
    stops = np.minimum(stops, 1) if fit.from_start else stops
    firsts: Array = np.cumsum([0, *np.maximum(stops - fit.before, 0)])
    if firsts[-1]:
        return firsts
    if not usable.any():
        fix = "Sampled by themselves, the demonstrations give their steps with next_obs=False."
        raise DemoError(f"No step has a stored successor. {fix} In `read`, leave next_obs out.")
    if fit.length == 1:
        raise DemoError(no_step_fits(fit))
    longest = f"the longest episode has {usable.max():,} that can be sampled"
    fix = "Lower it. Sampled by themselves, the demonstrations also take pad=True."
    raise DemoError(f"length: {fit.length:,} steps do not fit, as {longest}. {fix}")
