"""The shared arrays through which actions go out and results come back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.plan import Plan
from obsbuf._contract.remedies import FIXED
from obsbuf._contract.tree import Branch, Node, offering
from obsbuf._memory.blocks import UnsizedBlock, shared_block
from obsbuf._memory.limits import require_memory
from obsbuf._memory.packing import Array, Packing

# Workers write a step into a slot, and the caller is given views of that very slot. One more, the
# staging slot, is never lent: results are copied out of it while all the others are held.
LENT_SLOTS = 4
STAGING = LENT_SLOTS
_FINAL = STAGING + 1  # the last observations of episodes; with autoreset off, the latest ones

_FLAG = offering(Field((), "bool", source="1"), FIXED)
SCALAR_REWARD = offering(Field((), "float64", source="1"), FIXED)


class Declared(NamedTuple):
    """What one env gives and takes."""

    obs: Node
    action: Node
    reward: Node = SCALAR_REWARD


class Columns(NamedTuple):
    """What a slot holds, in the order of its leaves. Each has a row for each env."""

    obs: list[Any]
    reward: Any
    terminated: Any
    truncated: Any


def columns_of(leaves: Sequence[Any]) -> Columns:
    *obs, reward, terminated, truncated = leaves
    return Columns(obs, reward, terminated, truncated)


class Exchange:
    """The parent `creates` the memory, and each worker then makes its own exchange over it."""

    def __init__(
        self, declared: Declared, num_envs: int, memory: UnsizedBlock, *, creates: bool
    ) -> None:
        obs, action, reward = declared
        parts = {"obs": obs, "reward": reward, "terminated": _FLAG, "truncated": _FLAG}
        self.result_plan = Plan(offering(Branch(parts, is_tuple=True), batch=""))
        self.obs_plan = Plan(offering(Branch({"obs": obs}, is_tuple=True), batch=""))
        self.action_plan = Plan(Branch({"action": action}, is_tuple=True))
        self.packing = Packing(self.result_plan.specs((num_envs,)))
        actions = Packing(self.action_plan.specs((num_envs,)))

        size, slots = self.packing.nbytes, _FINAL + 1
        if creates:
            specs = zip(self.result_plan.fields, self.packing.specs, strict=True)
            sizes = {path: slots * spec.nbytes for path, spec in specs}
            require_memory("The vector env", sizes, "Use fewer envs or smaller observations.")
            block = shared_block(slots * size + actions.nbytes, memory)
        else:
            block = memory.open()
        self._block = block

        self.slots = [columns_of(self.leaves(slot)) for slot in range(STAGING + 1)]
        self.final = columns_of(self.leaves(_FINAL)).obs
        self.actions = actions.views(np.frombuffer(block.mapping, np.uint8, -1, slots * size))

    def leaves(self, slot: int) -> list[Array]:
        return self.packing.views(self.root(slot))

    def root(self, slot: int, count: int = 1) -> Array:
        """A new array over the bytes of `count` slots."""
        size = self.packing.nbytes
        return np.frombuffer(self._block.mapping, np.uint8, count * size, slot * size)
