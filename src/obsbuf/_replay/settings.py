"""What is fixed about a replay buffer: its columns, its lanes, and how steps are numbered."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.plan import Plan
from obsbuf._contract.schema import Schema
from obsbuf._contract.tree import Branch, Node, fields_of
from obsbuf._memory.packing import Array
from obsbuf._replay.pieces import PIECE_BYTES, Layout
from obsbuf._steps.columns import PARTS, part_of
from obsbuf._steps.declarations import FLAG, SCALAR
from obsbuf._steps.frames import is_compressible, stack_of
from obsbuf._steps.plans import NOTES


@dataclass(frozen=True)
class Settings:
    """Each env has a lane, and lane `envs` is for `extend`."""

    parts: dict[str, Node]  # of a step, in the order of PARTS
    has_extras: bool
    envs: int
    capacity: int  # of one env
    n_step: int
    gamma: float
    drops_reset_rows: bool
    alpha_and_eps: tuple[float, float] | None  # if it is prioritized
    device: str | None  # of batches
    compress: bool = False

    @cached_property
    def plan(self) -> Plan:
        return Plan(Branch(self.parts, is_tuple=True))

    @cached_property
    def readable_parts(self) -> dict[str, Node]:
        stored = {n: part for n, part in self.parts.items() if n != "extras" or self.has_extras}
        return stored | {"discount": SCALAR, "first": FLAG}

    @cached_property
    def columns(self) -> dict[str, Field]:
        """Everything that is kept of a step."""
        masses = {"mass": NOTES["mass"]} if self.prioritized else {}
        return self.plan.fields | masses | {"first": FLAG}

    @cached_property
    def layout(self) -> Layout:
        """Of its steps in a file or on the wire."""
        return Layout(self.parts, prioritized=self.prioritized, compress=self.compress)

    def compresses(self, field: Field) -> bool:
        """For a field of `obs`."""
        return self.compress and is_compressible(field)

    def fields(self, *parts: str) -> dict[str, Field]:
        """The columns of some parts. That of `next_obs` for `obs/rgb` is `next_obs/rgb`."""
        return {c: field for c, field in self.plan.fields.items() if part_of(c) in parts}

    def step_of(self, columns: dict[str, Any]) -> Any:
        """The columns, nested as the arguments of `add`."""
        return self.plan.nest([columns[column] for column in self.plan.fields])

    @property
    def longest_return(self) -> int:
        """`n_step`, or a smaller number that no lane's steps reach either."""
        return min(self.n_step, self.capacity * self.envs + 1)

    @property
    def prioritized(self) -> bool:
        return self.alpha_and_eps is not None

    @cached_property
    def spare_slots(self) -> int:
        """In each lane's ring, beyond its capacity. _core/store.h says what they are for."""
        return 1 + max((stack_of(f)[1] for f in fields_of(self.parts["obs"]).values()), default=1)

    @cached_property
    def rows_per_piece(self) -> int:
        """When steps are moved in bulk."""
        return PIECE_BYTES // sum(spec.nbytes for spec in self.plan.specs(())) + 1

    def capacity_of(self, lane: int) -> int:
        return self.capacity * (self.envs if lane == self.envs else 1)

    def limits(self, extended: int) -> Array:
        """The most steps that each lane may hold, when the last was given `extended`."""
        envs, room = self.envs, self.envs * self.capacity
        each, larger = divmod(room - min(extended, room // (envs + 1)), envs)
        return np.append(each + (np.arange(envs) < larger), room)

    def indices(self, lanes: Any, steps: Any) -> Any:
        return steps * (self.envs + 1) + lanes

    def split(self, indices: Any) -> tuple[Any, Any]:
        """Their lanes and steps."""
        return indices % (self.envs + 1), indices // (self.envs + 1)


def parts_of(schemas: dict[str, Schema | None]) -> dict[str, Node]:
    """The trees of a step, from the schemas of obs, action, reward and extras."""
    trees = {name: Branch({}) if s is None else s._tree for name, s in schemas.items()}
    trees |= {"next_obs": trees["obs"], "terminated": FLAG, "truncated": FLAG}
    return {name: trees[name] for name in PARTS}
