"""Demonstrations as a torch dataset. Importing this imports torch."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from obsbuf._arguments import fixed_arguments
from obsbuf._memory.packing import Array


@fixed_arguments("length", "next_obs", "pad", "obs_length", "read", "from_start")
class Steps(Dataset[dict[str, Any]]):
    """Each item is a dict of the fields of a `Batch` that the file has, as NumPy arrays."""

    def __init__(self, count: int, read: Callable[[Array], list[dict[str, Any]]]) -> None:
        self._count, self._read = count, read

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """What a `DataLoader` calls, so that a batch is read in one pass."""
        numbers = [range(self._count)[operator.index(index)] for index in indices]
        return self._read(np.array(numbers, np.int64)) if numbers else []
