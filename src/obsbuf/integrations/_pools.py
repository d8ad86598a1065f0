"""Memory for batches whose size the framework chooses anew at each call."""

import functools
from collections.abc import Callable, Iterable

import numpy as np

from obsbuf._memory.limits import require_memory
from obsbuf._memory.packing import Array, Shape, Spec
from obsbuf._memory.pool import Pool

_LARGEST_KEPT = 1 << 28  # a larger read is one of the whole buffer, and too rare to keep memory for


def pooled(specs_of: Callable[[Shape], Iterable[Spec]]) -> Callable[[Shape], list[Array]]:
    """A function from a batch shape to arrays nobody holds. Hand out views or tensors of them."""

    @functools.lru_cache(4)
    def source(shape: Shape) -> Callable[[], list[Array]]:
        specs = list(specs_of(shape))
        size = sum(spec.nbytes for spec in specs)
        require_memory("The batch", {"all fields": size}, "Read fewer rows at a time.")
        if size <= _LARGEST_KEPT:
            return Pool(specs).take
        return lambda: [np.empty(*spec) for spec in specs]

    return lambda shape: source(shape)()
