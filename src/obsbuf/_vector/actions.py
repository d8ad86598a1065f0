"""A batch of actions on its way to the envs: as arrays in the exchange, or else as objects."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

from obsbuf._contract.field import Field, replaced
from obsbuf._contract.plan import Plan
from obsbuf._contract.schema import Schema
from obsbuf._contract.tree import Branch, map_fields
from obsbuf._errors import StructureError, brief, printable, warn
from obsbuf._memory.packing import Array
from obsbuf._steps.declarations import storable
from obsbuf._vector.spaces import ARRAY_SPACES, leaves_of, unnamed


class ArrayActions:
    """With `takes_columns`, a scalar for each env may also arrive as a column, as in SB3."""

    def __init__(self, own: Sequence[Any], takes_columns: bool = False) -> None:
        tree = map_fields(Schema.of(own[0])._tree, _action_field)
        self.tree = storable("action", Schema(tree)) if takes_columns else tree
        self._plan = Plan(Branch({"action": self.tree}, is_tuple=True))
        self._count = len(own)
        # For each leaf that has choices: its number, each env's first and last, and as a set,
        # those that every env has for every item. Emptied by the one warning.
        self._choices = []
        for number, leaf in enumerate(leaves_of(own)):
            if not isinstance(leaf[0], spaces.Box):
                low, high = (np.stack(ends) for ends in zip(*map(_ends, leaf), strict=True))
                first, last = (int(low.max()), int(high.min())) if low.size else (0, -1)
                safe = frozenset(range(first, last + 1)[:4096])
                self._choices.append((number, low, high, safe))

    def split(self, actions: Any, groups: Iterable[range]) -> list[Any]:
        """Those of each group, for `put`. All are checked first."""
        leaves = self._plan.conform((actions,), (self._count,))
        shares = ([leaf[envs.start : envs.stop] for leaf in leaves] for envs in groups)
        return [self._plan.nest(share)[0] for share in shares]

    def put(self, actions: Any, envs: range, targets: list[memoryview]) -> tuple[Any, ...]:
        """Write a group's actions. Returns what else its runners need for the step."""
        if not self._plan.native.write((actions,), targets, -1, False):
            self._plan.write((actions,), targets)
        for number, low, high, safe in self._choices:
            view = targets[number]
            if not safe.issuperset(view if view.ndim == 1 else np.ravel(view).tolist()):
                values = np.asarray(view)
                low, high = low[envs.start : envs.stop], high[envs.start : envs.stop]
                for place in map(tuple, np.argwhere((values < low) | (values > high))[:1]):
                    self._choices = []
                    path, ends = list(self._plan.fields)[number], f"{low[place]}..{high[place]}"
                    _warn_outside(envs[place[0]], printable(path), values[place], ends)
                    return ()
        return ()


class ObjectActions:
    """For spaces such as Text, Sequence and OneOf, in a list or in Gymnasium's batches."""

    tree = Branch({})

    def __init__(self, own: Sequence[Any]) -> None:
        self._own, self._has_warned = own, False
        self._batched: dict[int, Any] = {}

    def split(self, actions: Any, groups: Iterable[range]) -> list[Any]:
        each = self._per_env(actions, len(self._own))
        return [each[envs.start : envs.stop] for envs in groups]

    def put(self, actions: Any, envs: range, targets: list[memoryview]) -> tuple[Any, ...]:
        each = self._per_env(actions, len(envs))
        for env, action in zip(envs, each, strict=True):
            if not self._has_warned and _is_outside(action, self._own[env]):
                self._has_warned = True
                _warn_outside(env, "action", brief(action), brief(self._own[env]))
        return (each,)

    def _per_env(self, actions: Any, count: int) -> list[Any]:
        if count not in self._batched:
            self._batched[count] = batch_space(self._own[0], count)
        each = actions if isinstance(actions, list) else []
        if not isinstance(actions, list | str):
            with contextlib.suppress(LookupError, TypeError, ValueError):
                each = list(iterate(self._batched[count], actions))
        if len(each) != count:
            fix = "Pass a batch like `envs.action_space.sample()`."
            raise StructureError("action", f"one for each of {count} envs", brief(actions), fix)
        return each


def actions_for(
    own: Sequence[Any], for_arrays: type[ArrayActions] = ArrayActions
) -> ArrayActions | ObjectActions:
    """`own` has each env's action space."""
    is_arrays = all(isinstance(leaf[0], ARRAY_SPACES) for leaf in leaves_of(own))
    return for_arrays(own) if is_arrays else ObjectActions(own)


def _action_field(field: Field) -> Field:
    """A policy computes in float32 or wider, whatever the space says."""
    return replaced(unnamed(field), lossy=field.dtype == np.float16)


def _is_outside(action: Any, space: Any) -> bool:
    try:
        return action not in space
    except Exception:  # a custom space need not be able to tell
        return False


def _ends(space: Any) -> tuple[Array, Array]:
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, np.int8), np.ones(space.shape, np.int8)
    count = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.asarray(space.start), np.asarray(space.start + (count - 1))


def _warn_outside(env: int, path: str, value: object, space: str) -> None:
    warn(
        f"obsbuf: env {env}: {path}: {value} is outside its space, {space}. It is passed on as it "
        "is, and later ones get no warning. Keep actions within the space, or widen it."
    )
