"""Arrays that are used again once nobody holds them. Fresh pages cost more than a copy."""

from collections.abc import Iterable

import numpy as np

from obsbuf._core import native
from obsbuf._memory.packing import Array, Spec

_KEPT = 4


class Pool:
    """Each array is pooled by itself, so keeping a batch's rewards does not keep its images.

    An array is free when only the pool refers to it. That is exact because the array owns its
    data: every view, tensor and DLPack export made from it refers to the array itself.
    """

    def __init__(self, specs: Iterable[Spec]) -> None:
        self._specs = list(specs)
        self._shelves: tuple[list[Array], ...] = tuple([] for _ in self._specs)

    def take(self) -> list[Array]:
        """One array for each spec. Hand out views or tensors of them, not the arrays themselves."""
        arrays = native.lease(self._shelves)
        for i, array in enumerate(arrays):
            if array is None:
                arrays[i] = np.empty(*self._specs[i])
                self._shelves[i][:] = [*self._shelves[i][1 - _KEPT :], arrays[i]]
        return arrays
