"""Host storage that several processes can reach, with one writer for each lane."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from obsbuf._contract.plan import Plan
from obsbuf._errors import brief
from obsbuf._memory.blocks import FileBlock
from obsbuf._memory.claims import Claim
from obsbuf._memory.packing import Array
from obsbuf._replay.adding import AddCall
from obsbuf._replay.host import HostStorage
from obsbuf._replay.records import Records
from obsbuf._replay.settings import Settings
from obsbuf._steps.declarations import owned_envs, random_state


class SharedStorage(HostStorage):
    """Its own `add`, `extend` and `update` claim their lanes for the length of the call."""

    def __init__(self, settings: Settings, records: Records) -> None:
        super().__init__(settings, records)
        assert records.block
        self.block, self._claim = records.block, Claim(records.block)

    def add(
        self, step: object, lanes: list[int] | None, priority: Any = None, keep: Any = None
    ) -> None:
        with self._adding:
            try:
                self.take(self._claim, range(self.settings.envs) if lanes is None else lanes)
                super().add(step, lanes, priority, keep)
            finally:
                self._claim.release()

    add_claimed = HostStorage.add

    def extend(self, steps: object, firsts: Array, lane: int) -> None:
        with self._adding:
            try:
                self.take(self._claim, [lane])
                super().extend(steps, firsts, lane)
            finally:
                self._claim.release()

    def update(self, indices: Any, plan: Plan, values: object) -> None:
        with self._adding:
            try:
                self.take(self._claim, range(self.settings.envs + 1))
                super().update(indices, plan, values)
            finally:
                self._claim.release()

    def close(self) -> None:
        self.block.remove_file()

    def take(self, claim: Claim, lanes: Iterable[int]) -> None:
        if claim is not self._claim:
            with self._adding:
                self._claim.release()  # which an interrupt may have kept `add` from doing
        if (lane := claim.take(lanes)) == self.settings.envs:
            raise RuntimeError("Another process is in `extend`: call it from one at a time.")
        if lane is not None:
            raise RuntimeError(
                f"Env {lane} has another writer, whose process is running or stopped. Close that "
                "writer, or give each process its own envs with buffer.writer(envs=...)."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (self.settings, self._records.path, self.block, self.random)


def _attach(settings: Settings, path: Path | None, block: FileBlock, seed: int) -> SharedStorage:
    storage = SharedStorage(settings, records := Records(settings, True, path, block))
    storage.random = random_state(seed, 1, records.store.enlist())
    return storage


class Writer(AddCall):
    """Adds the steps of some envs to a shared buffer, from any process. See `ReplayBuffer.writer`.

    It owns those envs until it is closed or its process ends. Until its first `add`, pickling it or
    forking hands them on, to whichever copy adds first.
    """

    def __init__(self, storage: SharedStorage, envs: list[int]) -> None:
        self._shared: SharedStorage | None = storage
        self._envs, self._claim = envs, Claim(storage.block)
        self._claim.is_used = False

    @property
    def envs(self) -> tuple[int, ...]:
        return tuple(self._envs)

    def _add(self, step: object, envs: Iterable[int] | None, priority: Any, keep: Any) -> None:
        storage, lanes = self._open(), self._envs
        if envs is not None:
            lanes = owned_envs(envs, storage.settings.envs, self._envs)
        with storage.paused():
            self._open()  # another thread may have closed it
            if not (self._claim.is_held and self._claim.is_used):
                self._claim.is_used = True
                storage.take(self._claim, self._envs)
                for lane in self._envs:
                    storage.cut(lane)
            storage.add_claimed(step, lanes, priority, keep)

    def _open(self) -> SharedStorage:
        if self._shared is None:
            raise ValueError("The writer is closed.")
        return self._shared

    def close(self) -> None:
        """Give up the envs, so that another writer can take them."""
        if (storage := self._shared) is not None:
            with storage.paused():
                self._shared = None
                self._claim.release()
                del self._claim

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        with (storage := self._open()).paused():
            if not self._claim.is_used:
                self._claim.release()
        return Writer, (storage, self._envs)

    def __repr__(self) -> str:
        return f"<Writer for envs {brief(self._envs)}>"
