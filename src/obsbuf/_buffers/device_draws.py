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


def draw(numbers: Any, shares: Any) -> tuple[Any, Any]:
    """Positions in proportion to integer `shares`, and how far into its share each draw fell."""
    import torch

    ends = shares.cumsum(0)
    ranks = numbers % ends[-1]
    found = torch.searchsorted(ends, ranks, right=True)
    return found, ranks - (ends - shares).index_select(0, found)


def shares_of(masses: Any) -> Any:
    """Integers in proportion, as their running sum is exact in whatever order a GPU adds."""
    scaled = masses / masses.max()
    return (scaled * (_UNITS / scaled.sum())).ceil().long()
