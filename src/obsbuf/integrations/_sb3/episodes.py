"""Finds the steps of a store whose episodes have ended and have lost nothing to eviction."""

import numpy as np

from obsbuf._memory.packing import Array
from obsbuf.integrations._sb3.store import Store


class CompleteEpisodes:
    """As of now, in a store that has a step.

    Only an env's oldest and newest episodes can be incomplete, so the others are one run of steps.
    None of them is evicted until the store's count passes `last_safe_count`.
    """

    def __init__(self, store: Store) -> None:
        storage, capacity = store.storage, store.storage.settings.capacity
        rows = min(store.count, capacity)
        envs, self._stride = storage.settings.envs, storage.stride
        edges = np.array([[store.count - rows], [store.count - 1]])  # the oldest, then the newest
        index = storage.settings.indices(np.arange(envs), edges)
        first, terminated, truncated = flags = list(np.empty((3, 2, envs), bool))
        store.read_into(flags, ("first", "terminated", "truncated"), index)
        before, after = storage.extent(index)
        ended = terminated[1] | truncated[1]
        is_cut = storage.lane(int(ended.argmin())).cut  # all running envs are cut together
        self.is_running = ~(ended | is_cut)
        head = np.where(first[0], 0, after[0] + 1)
        counts = np.maximum(rows - head - self.is_running * (before[1] + 1), 0)
        self._firsts, self._stops = index[0] + head * self._stride, counts.cumsum()
        self._origins = index[0] + (head + counts - self._stops) * self._stride
        self.steps = int(self._stops[-1])
        self.last_safe_count = store.count - rows + int(head.min()) + capacity

    def include(self, envs: Array, index: Array) -> Array:
        """Whether each of these steps, which belong to those envs, is one of them."""
        places = (index - self._firsts[envs]) // self._stride
        included: Array = (places >= 0) & (places < np.diff(self._stops, prepend=0)[envs])
        return included

    def draw(self, chances: Array) -> Array:
        """A step's index for each number from [0, 1). Every step has an equal share of those."""
        places = (chances * self.steps).astype(np.int64)
        origins: Array = self._origins[self._stops.searchsorted(places, "right")]
        return origins + places * self._stride
