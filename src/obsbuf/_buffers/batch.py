"""What a buffer hands to the learner."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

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
