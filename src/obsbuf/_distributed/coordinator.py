"""The one actor that outlives every shard: it knows the last save, and keeps the sampling ratio."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NamedTuple


class Limit(NamedTuple):
    samples_per_insert: float
    max_lead: int


class Saved(NamedTuple):
    """What a shard starts from."""

    path: str
    numbers: dict[int, int]  # of each writer's last chunk in the file


class Coordinator:
    """A shard's generation is a number that grows with each restart.

    A call that the limit admits goes through whole. So collectors and learners never both wait,
    whatever the sizes of their chunks and batches.
    """

    def __init__(
        self, generations: list[int], saves: list[Saved] | None, limit: Limit | None, lead: float
    ) -> None:
        self._generations = [generation - 1 for generation in generations]
        self._saves, self._limit = saves, limit
        self._lead = lead  # in samples: those that the steps so far allow, less those drawn
        self._changed = asyncio.Condition()

    async def start(self, shard: int) -> tuple[int, Saved | None]:
        self._generations[shard] += 1
        return self._generations[shard], self._saves[shard] if self._saves else None

    async def note_save(self, saves: list[Saved], generations: list[int]) -> list[int]:
        """Returns the shards that have restarted since the `generations` in which they saved."""
        self._saves = saves
        return [shard for shard, then in enumerate(generations) if then != self._generations[shard]]

    async def lead(self) -> float:
        return self._lead

    async def count(self, steps: int, samples: int) -> None:
        assert self._limit
        self._lead += steps * self._limit.samples_per_insert - samples
        async with self._changed:
            self._changed.notify_all()

    async def admit_steps(self, seconds: float) -> bool:
        assert self._limit
        most = self._limit.max_lead * self._limit.samples_per_insert
        return await self._wait(lambda: self._lead < most, seconds)

    async def admit_samples(self, samples: int, seconds: float) -> bool:
        if admitted := await self._wait(lambda: self._lead > 0, seconds):
            await self.count(0, samples)
        return admitted

    async def _wait(self, holds: Callable[[], bool], seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds), self._changed:
                await self._changed.wait_for(holds)
        return holds()
