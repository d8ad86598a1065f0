"""Arrays that are used again once nobody holds them. Fresh pages cost more than a copy."""

import functools
from collections.abc import Iterable

import numpy as np

from obsbuf._core import native
from obsbuf._memory.packing import Array, Spec

_KEPT = 4


class Pool:
    """Each array is pooled by itself, so keeping a batch's rewards does not keep its images.

    An array is free when only the pool refers to it. That is exact because the array owns its
    data: every view, tensor and DLPack export made from it refers to the array itself.

    `take()` gives one array for each spec. Hand out views or tensors of them, not the arrays.
    """

    def __init__(self, specs: Iterable[Spec]) -> None:
        shelved = list(specs)
        shelves: tuple[list[Array], ...] = tuple([] for _ in shelved)

        def restock(number: int) -> Array:
            array: Array = np.empty(*shelved[number])
            shelves[number][:] = [*shelves[number][1 - _KEPT :], array]
            return array

        self.take = functools.partial(native.take_unused, shelves, restock)
