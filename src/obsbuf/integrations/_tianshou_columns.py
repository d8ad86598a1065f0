"""Observations by slot, for a framework that indexes whole columns, kept in a `ReplayBuffer`.

Saved Tianshou buffers name this module.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from obsbuf._contract.field import Field
from obsbuf._contract.schema import Schema
from obsbuf._contract.tree import Branch, nester, offering
from obsbuf._memory.packing import Array
from obsbuf._replay.buffer import ReplayBuffer
from obsbuf._steps.columns import Step

_READ_ONLY = "Stored observations share their memory, and cannot be changed in place."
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
        self.tree = settings.parts["obs"]

    def add(self, obs: Any, next_obs: Any, done: Array, envs: list[int], slots: list[int]) -> None:
        ones = self._rewards[: len(envs)]
        next_obs, done = (obs, ones) if next_obs is None else (next_obs, done)
        step = Step(obs, next_obs, done, done, ones, {}, {})
        self._buffer._open().add(step, envs)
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


class Column(NDArrayOperatorsMixin):
    """One leaf of some slots, or of all. It reads as an array does, and cannot be written."""

    slots = slice(None)

    def __init__(self, observations: Observations, leaf: int, slots: slice = slots) -> None:
        self.observations, self.leaf, self.slots = observations, leaf, slots
        field = observations.fields[leaf]
        self.shape, self.dtype = (len(observations.indices[slots]), *field.shape), field.dtype
        self.ndim = len(self.shape)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Tianshou's `update` sizes a column like this one only if `isinstance` finds an array."""
        return np.ndarray

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("shape", "dtype") or not hasattr(np.ndarray, name):
            raise AttributeError(f"A column of observations has no attribute {name!r}.")
        return getattr(self.__array__(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is a plain array."""
        return np.array, (self._rows(slice(None)),)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        """Slots that hold no step read as zeros."""
        first, *rest = index if isinstance(index, tuple) else (index,)
        if first is ... or first is None or not all(isinstance(r, int | slice) for r in rest):
            return np.asarray(self)[index]
        values = self._rows(first)
        # Where an array would give a view, a write to this copy would be lost.
        values.flags.writeable = not isinstance(first, int | np.integer | slice)
        return values[(*[slice(None)] * (values.ndim - self.ndim + 1), *rest)]

    def chunks(self) -> Iterator[Array]:
        """Its values, without the memory of a whole copy."""
        filled = np.flatnonzero(self.observations.indices[self.slots] >= 0)
        for start in range(0, len(filled), _ROWS_PER_READ):
            yield self._rows(filled[start : start + _ROWS_PER_READ])

    def _rows(self, index: Any) -> Array:
        indices = np.asarray(self.observations.indices[self.slots][index])
        values = np.zeros((*indices.shape, *self.shape[1:]), self.dtype)
        values[indices >= 0] = self.observations.gather(indices[indices >= 0])[self.leaf]
        return values

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError(_READ_ONLY)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("Stored observations share their memory, so an array is a copy.")
        values = self._rows(slice(None))
        values.flags.writeable = bool(copy)  # `np.asarray` of an array would write through
        return np.asarray(values, dtype)

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(target, Column) for target in options.get("out", ())) or method == "at":
            raise TypeError(_READ_ONLY)
        arrays = [np.asarray(each) if isinstance(each, Column) else each for each in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __repr__(self) -> str:
        return f"<column of shape {self.shape} and dtype {self.dtype}>"
