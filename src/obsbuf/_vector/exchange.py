"""The shared arrays through which actions go out and results come back."""

import os
import weakref
from typing import Any

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.plan import Plan
from obsbuf._contract.tree import Branch, Node
from obsbuf._core import native
from obsbuf._memory.blocks import SharedBlock, shared_block
from obsbuf._memory.limits import require_memory
from obsbuf._memory.packing import Array, Packing

# Workers write a step into a slot, and the caller is given views of that very slot. One more, the
# staging slot, is never lent: results are copied out of it while all the others are held.
LENT_SLOTS = 4
STAGING = LENT_SLOTS
_FINAL = STAGING + 1  # the last observations of episodes

_FLAG = Field((), "bool", source="1")
_REWARD = Field((), "float64", source="1")


class Exchange:
    """Pickles as a handle. A slot's leaves are the observation's, then reward and the two flags."""

    def __init__(self, obs: Node, action: Node, num_envs: int, block: SharedBlock | None = None):
        self._declaration = obs, action, num_envs
        name = "obs" if isinstance(obs, Field) else ""
        parts = {name: obs, "reward": _REWARD, "terminated": _FLAG, "truncated": _FLAG}
        self.result_plan = Plan(Branch(parts, is_tuple=True))
        self.action_plan = Plan(Branch({"action": action}, is_tuple=True))
        self.packing = Packing(self.result_plan.specs((num_envs,)))
        actions = Packing(self.action_plan.specs((num_envs,)))

        size, slots = self.packing.nbytes, _FINAL + 1
        if block is None:
            specs = zip(self.result_plan.fields, self.packing.specs, strict=True)
            sizes = {path: slots * spec.nbytes for path, spec in specs}
            require_memory("The vector env", sizes, "Use fewer envs or smaller observations.")
            block = shared_block(slots * size + actions.nbytes)
        self._block = block

        def root(slot: int, count: int = size) -> Array:
            return np.frombuffer(self._block.mapping, np.uint8, count, slot * size)

        self.slots = [self.packing.views(root(slot)) for slot in range(STAGING + 1)]
        self.final = self.packing.views(root(_FINAL))[:-3]
        self.actions = actions.views(root(slots, -1))

        # Roots that only lent views refer to, so that their reference counts tell what is held.
        self._shelf = [root(slot) for slot in range(LENT_SLOTS)]
        self._numbers = {id(lent): slot for slot, lent in enumerate(self._shelf)}
        _exchanges.add(self)

    def lend(self) -> tuple[int, Array | None]:
        """A slot that nobody holds and its root, which holds it; or the staging slot and None."""
        (root,) = native.lease((self._shelf,))
        return (STAGING, None) if root is None else (self._numbers[id(root)], root)

    def retire_held_slots(self) -> None:
        free = []
        while (root := self.lend()[1]) is not None:
            free.append(root)
        self._shelf = free

    def __reduce__(self) -> tuple[Any, ...]:
        return Exchange, (*self._declaration, self._block)


_exchanges: weakref.WeakSet[Exchange] = weakref.WeakSet()


def _before_fork() -> None:
    """A forked child keeps the observations held now, and this process cannot see it let go."""
    for exchange in list(_exchanges):
        exchange.retire_held_slots()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
