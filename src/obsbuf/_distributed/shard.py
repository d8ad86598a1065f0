"""The actor that holds the steps of some envs, in an ordinary replay buffer."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import ray

from obsbuf._distributed.chunks import Chunk, Reader
from obsbuf._memory.limits import require_memory
from obsbuf._memory.packing import Array, Packing, round_up
from obsbuf._replay.buffer import ReplayBuffer
from obsbuf._replay.host import _MASSES, HostStorage
from obsbuf._replay.storage import Settings

_BLOCK = 256
_PICK = np.dtype("u8, i8, i8, u4, f4")  # step, slot, lane, reach and mass, as in _core/store.h


class Reply(NamedTuple):
    life: int
    trouble: Exception | None  # why it has not started as it should
    value: Any


def packings(settings: Settings) -> Callable[[int], Packing]:
    """How a batch of each size is laid out for the way back."""
    return functools.lru_cache(256)(
        lambda size: Packing(settings.batch_specs((size,), first=False).values())
    )


class _Masses:
    """The sum of a buffer's masses. Blocks are summed afresh, so that no error builds up."""

    def __init__(self, storage: HostStorage) -> None:
        self._storage, self._capacity = storage, storage.settings.capacity
        self._masses = np.zeros(round_up(storage.settings.envs * self._capacity, _BLOCK), "f4")
        self.sums = np.zeros(len(self._masses) // _BLOCK)
        for lane, span in enumerate(storage.spans()[:-1]):
            self.read(storage.settings.indices(lane, np.arange(*span)))

    def read(self, indices: Array) -> None:
        steps, lanes = np.divmod(indices, self._storage.settings.envs + 1)
        live = steps >= self._storage.spans()[lanes, 0]
        picks = self._storage._store.find(indices[live], True)
        assert picks is not None
        places = (lanes * self._capacity + steps % self._capacity)[live]
        self._masses[places] = np.frombuffer(picks, _PICK)["f4"]
        blocks = np.unique(places // _BLOCK)
        self.sums[blocks] = self._masses.reshape(-1, _BLOCK)[blocks].sum(1, np.float64)


class Shard:
    """`options` are those of its `ReplayBuffer`. Ray runs the constructor again at each restart."""

    def __init__(self, ledger: str, number: int, options: dict[str, Any]) -> None:
        start: Any = ray.get_actor(ledger).start
        self._life, saved = ray.get(start.remote(number))
        self._trouble: Exception | None = None
        self._numbers: dict[int, int] = {}  # of each writer's last chunk
        self._tails: dict[int, tuple[int, int]] = {}  # of each lane: its writer, and the next step
        self._flat: Array = np.empty(0, np.uint8)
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
        self._masses = _Masses(storage) if buffer.sampler else None
        self._packings = packings(self._settings)

    def _restore(self, path: str, options: dict[str, Any]) -> None:
        expected = self._settings
        del self._buffer, self._storage, self._masses  # so that its memory is not counted twice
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
        return Reply(self._life, self._trouble, getattr(self, f"_{method}")(*arguments))

    def _insert(self, writer: int, number: int, chunk: Chunk) -> bool:
        """Returns whether another writer has added to one of its envs since this one last did."""
        if number <= self._numbers.get(writer, 0):
            return False
        self._numbers[writer] = number
        reader, row, contested = Reader(chunk, self._settings), 0, False
        for lane, start, stop in chunk.spans:
            tail, (count, ended, _) = self._tails.pop(lane, None), self._storage.lane(lane)
            if tail != (writer, start):  # steps are missing, so no return may reach across
                self._storage.set_lane(lane, 0, ended, True)
                contested |= bool(start and tail and tail[0] != writer)
            low, row = row, row + stop - start
            try:
                # A new writer cannot know whether its first row only resets the env. `add` does.
                if ended and not start and self._settings.drops_reset_rows:
                    self._storage.add(next(reader.pieces(low, low := low + 1))[0], [lane])
                for steps, firsts in reader.pieces(low, row) if low < row else ():
                    self._storage.extend(steps, firsts, lane)
            finally:
                if self._masses:
                    added = np.arange(count, self._storage.lane(lane)[0])
                    self._masses.read(self._settings.indices(lane, added))
            self._tails[lane] = writer, stop
        return contested

    def _measure(self, top: float) -> tuple[int, float, float]:
        """Its steps, their mass, and that of a new step, which is raised to `top`."""
        self._storage.top = top = max(top, self._storage.top)
        steps = len(self._storage)
        return steps, float(self._masses.sums.sum()) if self._masses else steps, top

    def _sample(self, size: int, seed: int) -> Array | None:
        """A packed batch with masses for weights, or None if the shard is empty."""
        packing = self._packings(size)
        if packing.nbytes > len(self._flat):
            require_memory(f"A batch of {size:,}", {"all": packing.nbytes}, "Lower its size.")
            self._flat = np.empty(packing.nbytes, np.uint8)
        flat, self._storage.random = self._flat[: packing.nbytes], seed
        # Ray has copied the result before it runs the next call.
        return flat if self._storage._store.sample(0, _MASSES, packing.views(flat)) else None

    def _prioritize(self, lives: Array, indices: Array, priorities: Array, most: int) -> float:
        """Rows of an earlier life are passed over, since their numbers have gone to other steps."""
        assert self._masses
        ours = lives == self._life % most
        self._buffer.update_priorities(indices[ours], priorities[ours])
        self._masses.read(indices[ours])
        return self._storage.top

    def _save(self, path: str) -> dict[int, int]:
        self._buffer.save(path)
        return self._numbers
