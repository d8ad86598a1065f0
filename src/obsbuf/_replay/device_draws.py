"""Chooses the rows of a batch on a device, without waiting for it. As _core/draw.c on the host."""

from typing import Any

import numpy as np

from obsbuf._memory.packing import Array

_GOLDEN = 0x9E3779B97F4A7C15
_UNITS = 2.0**44  # of the total mass


def random_numbers(state: int, count: int) -> tuple[Array, int]:
    """63 bits each from SplitMix64, and its next state. So a seed draws alike on every storage."""
    z = np.uint64(state) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(_GOLDEN)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    z = (z ^ z >> np.uint64(31)) >> np.uint64(1)
    return z.view(np.int64), (state + count * _GOLDEN) % 2**64


def lane_limits(envs: int, capacity: int, extended: int) -> Array:
    """The most steps that each lane may hold, when the last was given `extended`."""
    room = envs * capacity
    each, larger = divmod(room - min(extended, room // (envs + 1)), envs)
    return np.append(each + (np.arange(envs) < larger), room)


def live_steps(held: Any, limits: Any) -> Any:
    """For arrays or tensors, with an item for each lane."""
    live = held.clip(max=limits)
    live[-1:] = live[-1:].clip(max=limits[-1:] - live[:-1].sum())
    return live


def draw_uniformly(numbers: Any, counts: Any) -> tuple[Any, Any]:
    """Lanes in proportion to `counts`, and a number below its count for each."""
    import torch

    ends = counts.cumsum(0)
    ranks = numbers % ends[-1]
    lanes = torch.searchsorted(ends, ranks, right=True)
    return lanes, ranks - (ends - counts).index_select(0, lanes)


def draw_by_mass(numbers: Any, masses: Any, order: Any, size: int) -> Any:
    """Rows in proportion to `masses`, lined up by `order`, which is below `size`."""
    import torch

    # As integers, whose running sum is exact in whatever order a GPU adds.
    scaled = masses / masses.max()
    shares = (scaled * (_UNITS / scaled.sum())).ceil().long()
    ends = shares.new_zeros(size).index_add_(0, order, shares).cumsum(0)
    row_numbers = (torch.ones_like(shares).cumsum(0) - 1) * (shares > 0)
    rows = shares.new_zeros(size).index_add_(0, order, row_numbers)
    ranks = 0
    for shift in (9, 27, 45):  # numbers / 2**63 of the total, with no product past 63 bits
        ranks = (ranks + (numbers >> shift & 2**18 - 1) * ends[-1]) >> 18
    return rows.index_select(0, torch.searchsorted(ends, ranks, right=True))
