"""Observations by slot, for a framework that indexes whole columns, kept in a `ReplayBuffer`.

Saved Tianshou buffers name this module.
"""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.schema import Schema
from obsbuf._contract.tree import Branch, nester, offering
from obsbuf._errors import ContractError
from obsbuf._memory.packing import Array
from obsbuf._replay.buffer import ReplayBuffer
from obsbuf._steps.columns import Step
from obsbuf.integrations._gathered import Gathered

_ROWS_PER_READ = 1024


class Observations:
    """The leaves of `obs`, then those of `next_obs`, for `size` slots that `envs` share equally.

    Without `has_next`, each step is an episode that has its one observation on both sides.
    """

    def __init__(
        self, schema: Schema, size: int, envs: int, compress: bool, has_next: bool
    ) -> None:
        nothing = Schema(Branch({}))
        self.indices = np.full(size, -1)  # the buffer's, for each slot that is filled
        self._counts = [0] * envs
        self._open(
            ReplayBuffer(
                size,
                obs=schema,
                action=nothing,
                reward=offering(Field((), "bool"), capacity="total_size"),
                num_envs=envs,
                device=None,
                compress=compress,
            ),
            has_next,
        )

    def _open(self, buffer: ReplayBuffer, has_next: bool) -> None:
        self._buffer, self._settings = buffer, (settings := buffer._settings)
        columns = settings.fields("obs", "next_obs") if has_next else settings.fields("obs")
        self._read = buffer._open().reader(columns, is_batch=True)
        self._rewards = np.ones(settings.envs, bool)  # no row is to be taken for a next-step reset
        self.fields, self.keys = list(columns.values()), ("obs", "obs_next")[: 1 + has_next]
        self.paths = list(map(_as_tianshous, columns))
        self.tree = settings.parts["obs"]

    def add(self, obs: Any, next_obs: Any, done: Array, envs: list[int], slots: list[int]) -> None:
        ones = self._rewards[: len(envs)]
        next_obs, done = (obs, ones) if next_obs is None else (next_obs, done)
        step = Step(obs, next_obs, done, done, ones, {}, {})
        try:
            self._buffer._open().add(step, envs)
        except ContractError as error:
            for each in error.errors:
                each.path = _as_tianshous(each.path)
                each.args = (each.path, *each.args[1:])
            raise
        for env, slot in zip(envs, slots, strict=True):
            self.indices[slot] = self._settings.indices(env, self._counts[env])
            self._counts[env] += 1

    def read(self, slots: Array) -> list[Array]:
        indices = np.asarray(self.indices[slots])
        if indices.min(initial=0) < 0:
            raise IndexError(f"index: slot {slots[indices < 0][0]} holds no step.")
        return self.gather(indices)

    def gather(self, indices: Array) -> list[Array]:
        return [column[()] for column in self._read(indices).values()]

    def copy_into(self, other: "Observations", done: Array) -> None:
        """Add each env's steps to `other`, oldest first and in the same slots."""
        table = self.indices.reshape(len(self._counts), -1)
        order = table.argsort(axis=1) + np.arange(0, table.size, table.shape[1])[:, None]
        nest = nester(Branch(dict.fromkeys(self.keys, self.tree)))
        for slots in order.T[(table < 0).sum(axis=1).min() :]:
            envs = np.flatnonzero(self.indices[slots] >= 0)
            step, filled = nest(self.read(slots[envs])), slots[envs]
            other.add(
                step["obs"], step.get("obs_next"), done[filled], envs.tolist(), filled.tolist()
            )

    def clear(self) -> None:
        self._buffer.clear()
        self.indices[:] = -1
        self._counts = self._buffer._open().spans()[:-1, 1].tolist()

    def __getstate__(self) -> tuple[Array, list[int], bytes]:
        with tempfile.TemporaryDirectory() as folder:
            self._buffer.save(path := Path(folder, "observations.h5"))
            return self.indices, self._counts, path.read_bytes()

    def __setstate__(self, state: tuple[Array, list[int], bytes], has_next: bool = True) -> None:
        self.indices, self._counts, saved = state
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "observations.h5")).write_bytes(saved)
            self._open(ReplayBuffer.load(path), has_next)


class Column(Gathered):
    """One leaf of some slots, or of all. Slots that hold no step read as zeros."""

    observations: Observations
    leaf: int
    indices: Array  # a view of those in `observations`

    def __init__(self, observations: Observations, leaf: int, slots: slice = slice(None)) -> None:
        field, indices = observations.fields[leaf], observations.indices[slots]
        read = functools.partial(_rows, observations, leaf, indices)
        super().__init__(observations.paths[leaf], indices.shape, field.shape, field.dtype, read)
        vars(self).update(observations=observations, leaf=leaf, indices=indices)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Tianshou's `update` sizes a column like this one only if `isinstance` finds an array."""
        return np.ndarray

    def chunks(self) -> Iterator[Array]:
        """Its values, without the memory of a whole copy."""
        for start in range(0, len(self), _ROWS_PER_READ):
            yield self[start : start + _ROWS_PER_READ]


def _rows(observations: Observations, leaf: int, indices: Array, slots: Array) -> Array:
    field, indices = observations.fields[leaf], indices[slots]
    values = np.zeros((len(slots), *field.shape), field.dtype)
    values[indices >= 0] = observations.gather(indices[indices >= 0])[leaf]
    return values


def _as_tianshous(path: str) -> str:
    return f"obs_next{path.removeprefix('next_obs')}" if path.startswith("next_obs") else path
