"""A replay buffer as a torch dataset. Importing this imports torch."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch.utils.data import IterableDataset, get_worker_info

from obsbuf._steps.batch import Batch
from obsbuf._steps.declarations import random_state
from obsbuf._steps.reads import Read

if TYPE_CHECKING:
    from obsbuf._replay.buffer import ReplayBuffer


class Batches(IterableDataset[Batch]):
    def __init__(self, buffer: "ReplayBuffer", size: int, read: Read) -> None:
        self._buffer, self._size, self._read = buffer, size, read
        self._seed, self._epochs = buffer._open().random, 0

    def __iter__(self) -> Iterator[Batch]:
        if worker := get_worker_info():
            if not self._buffer._shared:
                raise ValueError("A worker would miss later steps: pass shared=True to the buffer.")
            self._epochs += 1  # a persistent worker keeps its seed
            self._buffer._open().random = random_state(self._seed, 2, worker.seed, self._epochs)
        while True:
            yield self._buffer._sample(self._size, self._read)
