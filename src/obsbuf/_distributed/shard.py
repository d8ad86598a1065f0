"""The actor that holds the steps of some envs, in an ordinary replay buffer."""

import functools
from typing import Any, NamedTuple

import numpy as np
import ray

from obsbuf._device.outgoing import allocator
from obsbuf._distributed.chunks import Chunk, layout_of
from obsbuf._memory.packing import Array, Packing, Spec
from obsbuf._replay.buffer import ReplayBuffer
from obsbuf._replay.host import HostStorage
from obsbuf._replay.pieces import IMPORT_RUN
from obsbuf._steps.errors import NothingToDraw
from obsbuf._steps.plans import ReadPlan
from obsbuf._steps.reads import TRANSITIONS, Read


class Measure(NamedTuple):
    steps: int
    mass: float  # of those that fit a read
    max_mass: float


class Reply(NamedTuple):
    generation: int
    trouble: Exception | None  # why it has not started as it should
    value: Any


@functools.lru_cache(256)
def packing(plan: ReadPlan, size: int) -> Packing:
    """How a batch is laid out for the way back."""
    return Packing(plan.specs(size).values())


def _bytes(size: int) -> dict[str, Spec]:
    return {"all fields": Spec((size,), np.dtype(np.uint8))}


class Shard:
    """`options` are those of its `ReplayBuffer`. Ray runs the constructor again at each restart."""

    def __init__(self, coordinator: str, number: int, options: dict[str, Any]) -> None:
        start: Any = ray.get_actor(coordinator).start
        self._generation, saved = ray.get(start.remote(number))
        self._trouble: Exception | None = None
        self._numbers: dict[int, int] = {}  # of each writer's last chunk
        self._tails: dict[int, tuple[int, int]] = {}  # of each lane: its writer, and the next step
        self._outgoing = allocator(_bytes, None)
        try:
            self._hold(ReplayBuffer(**options))
            if saved:
                self._restore(saved.path, options)
                self._numbers = saved.numbers
        except Exception as error:  # raised here, it would reach the caller as text
            self._trouble = error

    def _hold(self, buffer: ReplayBuffer) -> None:
        storage = buffer._open()
        assert isinstance(storage, HostStorage)
        self._buffer, self._storage, self._settings = buffer, storage, buffer._settings
        self._layout = layout_of(buffer._settings)

    def _restore(self, path: str, options: dict[str, Any]) -> None:
        expected = self._settings
        del self._buffer, self._storage  # so that its memory is not counted twice
        try:
            loaded = ReplayBuffer.load(path, device=None, storage="cpu", shared=False)
            if loaded._settings != expected:
                raise ValueError(f"Cannot load {path!r}: it is a part of another buffer.")
        except Exception:
            self._hold(ReplayBuffer(**options))
            raise
        self._hold(loaded)

    def call(self, method: str, *arguments: Any) -> Reply:
        if not hasattr(self, "_buffer"):
            raise self._trouble or RuntimeError()
        return Reply(self._generation, self._trouble, getattr(self, f"_{method}")(*arguments))

    def _insert(self, writer: int, number: int, chunk: Chunk) -> bool:
        """Returns whether another writer has added to one of its envs since this one last did."""
        if number <= self._numbers.get(writer, 0):
            return False
        self._numbers[writer] = number
        row, contested = 0, False
        for lane in chunk.early_cuts:
            self._storage.set_lane(lane, 0, False, True)
        for lane, start, stop in chunk.spans:
            tail, (count, ended, _) = self._tails.pop(lane, None), self._storage.lane(lane)
            if tail != (writer, start):  # steps are missing, so no return may reach across
                self._storage.cut(lane)
                contested |= bool(start and tail and tail[0] != writer)
            low, row, is_added = row, row + stop - start, 0
            try:
                # A new writer cannot know whether its first row only resets the env. `add` does.
                if ended and not start and self._settings.drops_reset_rows:
                    columns = self._layout.decode(chunk.piece, low, low := low + 1)
                    self._storage.add(self._settings.step_of(columns), [lane])
                    is_added = self._storage.lane(lane).count - count
                run = np.array([(lane, low, row, False)], IMPORT_RUN)
                self._storage.import_(self._layout, chunk.piece, run)
            finally:
                if chunk.masses is not None:
                    masses = chunk.masses[low - is_added : row]
                    self._give_masses(lane, count, masses[: self._storage.lane(lane).count - count])
            self._tails[lane] = writer, stop
        for lane in chunk.cuts:
            self._storage.set_lane(lane, 0, False, True)
        return contested

    def _give_masses(self, lane: int, start: int, masses: Array) -> None:
        indices = self._settings.indices(lane, start + np.flatnonzero(masses))
        self._storage.prioritize(indices, masses[masses > 0], 1.0, 0.0)

    def _measure(self, max_mass: float, read: Read = TRANSITIONS) -> Measure:
        """The mass of a new step is raised to `max_mass`."""
        storage = self._storage
        storage.max_mass = max(max_mass, storage.max_mass)
        return Measure(len(storage), storage.mass(storage.plan(read)), storage.max_mass)

    def _sample(self, size: int, seed: int, read: Read) -> Array | None:
        """A packed batch with masses for weights, or None if no step fits."""
        plan = self._storage.plan(read).with_masses
        layout, self._storage.random = packing(plan, size), seed
        (memory,) = self._outgoing(1 << layout.nbytes.bit_length()).take()
        try:
            self._storage.sample_into(layout.views(memory), plan, size)
        except NothingToDraw:
            return None
        return memory[: layout.nbytes]

    def _prioritize(
        self, generations: Array, indices: Array, priorities: Array, most: int
    ) -> float:
        """Rows of an earlier generation are passed over, as other steps have their numbers now."""
        ours = generations == self._generation % most
        self._buffer.update_priorities(indices[ours], priorities[ours])
        return self._storage.max_mass

    def _save(self, path: str) -> dict[int, int]:
        self._buffer.save(path)
        return self._numbers
