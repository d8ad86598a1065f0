"""What a replay buffer asks of the place where its steps live."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.plan import Plan
from obsbuf._contract.tree import Branch, Node, fields_of
from obsbuf._device.transfer import Delivery
from obsbuf._memory.packing import Array, Shape, Spec
from obsbuf._threads import Background

PARTS = ("obs", "next_obs", "terminated", "truncated", "reward", "action", "extras")
_PIECE_BYTES = 1 << 22
_DERIVED = {"discount": "float32", "index": "int64", "weight": "float32", "first": "bool"}


@dataclass(frozen=True)
class Settings:
    """Each env has a lane, and lane `envs` is for `extend`."""

    parts: dict[str, Node]  # of a step, in the order of PARTS
    envs: int
    capacity: int  # of one env
    n_step: int
    gamma: float
    drops_reset_rows: bool
    prioritized: bool
    device: str | None  # of batches

    @cached_property
    def plan(self) -> Plan:
        return Plan(Branch(self.parts, is_tuple=True))

    @cached_property
    def obs_fields(self) -> list[Field]:
        return list(fields_of(self.parts["obs"]).values())

    @cached_property
    def reward_leaves(self) -> range:
        start = 2 * len(self.obs_fields) + 2
        return range(start, start + len(fields_of(self.parts["reward"])))

    @cached_property
    def rows_per_piece(self) -> int:
        """When steps are moved in bulk."""
        return _PIECE_BYTES // sum(spec.nbytes for spec in self.plan.specs(())) + 1

    @property
    def reach(self) -> int:
        """The most steps that a return can cover."""
        return min(self.n_step, self.capacity * self.envs, 2**31 - 1)

    def batch_specs(self, shape: Shape, *, first: bool) -> dict[str, Spec]:
        """A batch is these leaves: those of a step, then those derived."""
        specs = dict(zip(self.plan.fields, self.plan.specs(shape), strict=True))
        names = list(_DERIVED)[: None if first else -1]
        return specs | {name: Spec(shape, np.dtype(_DERIVED[name])) for name in names}

    def sample_specs(
        self, size: int, length: int = 0, shape: Shape | None = None
    ) -> dict[str, Spec]:
        """For `size` transitions, perhaps in some `shape`, or as many sequences of a `length`."""
        if length:
            return self.batch_specs((size, length), first=True)
        return self.batch_specs((size,) if shape is None else shape, first=False)

    def capacity_of(self, lane: int) -> int:
        return self.capacity * (self.envs if lane == self.envs else 1)

    def indices(self, lane: Any, steps: Any) -> Any:
        return steps * (self.envs + 1) + lane


class Storage(Protocol):
    """Thread-safe. A `length` of 0 asks for transitions, and any other for sequences.

    A step's mass is `(priority + eps) ** alpha`, and `top` is the one that new steps get.
    """

    random: int
    top: float

    @property
    def nbytes(self) -> int: ...
    def __len__(self) -> int: ...
    def add(self, step: object, lanes: list[int] | None) -> None: ...
    def extend(self, steps: object, firsts: Array, lane: int) -> None: ...
    def sample(self, size: int, length: int, beta: float) -> list[Any]: ...
    def sample_later(
        self, size: int, length: int, beta: float, background: Background, spare_a_core: bool
    ) -> Delivery: ...
    def get(self, indices: Array) -> list[Any]:
        """For steps that `spans` has shown. Rows that it then shows as evicted are junk."""

    def read(self, indices: Array, targets: list[Array]) -> None:
        """As `get`, but single steps into arrays, with `first`, and masses for weights."""

    def prioritize(self, indices: Any, priorities: Any, alpha: float, eps: float) -> None: ...
    def spans(self) -> Array:
        """For each lane, its oldest step and its count."""

    def lane(self, lane: int) -> tuple[int, bool, bool]:
        """Its count, whether its last row ended an episode, and whether the next must start one."""

    def set_lane(self, lane: int, start: int, ended: bool, cut: bool) -> None:
        """`start` numbers the first step, if the lane has had none."""

    def change_returns(self, settings: Settings) -> None:
        """Take settings that differ in `n_step` or `gamma`, for all later draws."""

    def paused(self) -> AbstractContextManager[Any]:
        """Keeps other threads from writing."""

    def clear(self) -> None: ...
    def close(self) -> None: ...


def stack_of(field: Field) -> tuple[int, int]:
    """The axis along which a field stacks frames, and how many; (0, 1) if it does not."""
    if field.history is None or not all(field.shape):
        return 0, 1
    name, depth = (field.history, None) if isinstance(field.history, str) else field.history
    axis = field._names.index(name)
    return axis, depth or field.shape[axis]
