"""Several arrays, one after another in one run of bytes."""

import math
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
Shape = tuple[int, ...]

_ALIGNMENT = 256  # what CUDA gives its own allocations


class Spec(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Packing:
    def __init__(self, specs: Iterable[Spec]) -> None:
        self.specs = list(specs)
        self.offsets: list[int] = []
        self.nbytes = 0
        for spec in self.specs:
            self.offsets.append(self.nbytes)
            self.nbytes += round_up(spec.nbytes, _ALIGNMENT)
        self._shapes = [shape for shape, _ in self.specs]
        self._dtypes = [dtype for _, dtype in self.specs]

    def views(self, root: Array) -> list[Array]:
        """The arrays inside `root`, a uint8 array that each of them, and any view, keeps alive."""
        view: Callable[..., Array] = np.ndarray
        return list(map(view, self._shapes, self._dtypes, repeat(root), self.offsets))
