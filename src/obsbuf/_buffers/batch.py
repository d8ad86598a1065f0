"""What a buffer hands to the learner."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from obsbuf._contract.tree import Node, nester

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(slots=True, eq=False)
class Batch:
    """Transitions as tensors, with the batch axis first. They are yours to keep or change.

    In a batch of demonstrations, what their file lacks is None.
    """

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: "Tensor"
    truncated: "Tensor"
    discount: "Tensor"
    """What to multiply the value of `next_obs` by: `gamma ** steps`, or 0 after termination."""
    index: "Tensor"
    """An opaque int64 for each transition, never reused."""
    weight: "Tensor"
    """Importance weights; 1 under uniform sampling."""
    extras: Any = None
    first: "Tensor | None" = None
    """In sequences: whether the step starts an episode."""


def batch_maker(parts: Mapping[str, Node], has_extras: bool) -> Callable[[list[Any]], Batch]:
    """Makes a batch from the leaves of `Settings.batch_specs`."""
    numbers = itertools.count()
    nest = {name: nester(part, numbers) for name, part in parts.items()}
    obs, action, reward, next_obs, terminated, truncated = map(
        nest.__getitem__, Batch.__slots__[:6]
    )
    extras, count = nest["extras"] if has_extras else None, next(numbers)
    derived = itemgetter(count, count + 1, count + 2)

    def make(leaves: list[Any]) -> Batch:
        discount, index, weight = derived(leaves)
        return Batch(
            obs(leaves),
            action(leaves),
            reward(leaves),
            next_obs(leaves),
            terminated(leaves),
            truncated(leaves),
            discount,
            index,
            weight,
            extras and extras(leaves),
            leaves[-1] if len(leaves) > count + 3 else None,
        )

    return make
