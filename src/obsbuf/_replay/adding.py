"""The arguments of `add` and `update`, for buffers and for their writers."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.plan import Plan, conform_together, may_be_remote
from obsbuf._contract.tree import Branch, Node, join, keys_of, name_of, parts_by_name
from obsbuf._device.tensors import to_host
from obsbuf._errors import StructureError, brief
from obsbuf._memory.packing import Array
from obsbuf._replay.settings import Settings
from obsbuf._replay.storage import Storage
from obsbuf._steps.declarations import FLAG, KEEP, arguments_plan
from obsbuf._steps.priorities import masses_of, one_priority_each, uniform_error

_PRIORITY = arguments_plan(priority=Field((), "float64", lossy=True))


class AddCall:
    _storage: Storage | None = None
    """If there is one, a step of all envs goes straight to it."""

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        extras: Any = None,
        envs: Iterable[int] | None = None,
        priority: Any = None,
        keep: Any = None,
    ) -> None:
        """Copy in one step of each of its envs, or of `envs`. Each argument has a row for each.

        Args:
            priority: Each step's, in place of the largest so far.
            keep: Where it is False, the row is not stored, and the env's next starts an episode.

        Raises:
            ContractError: A value does not fit its field. Nothing was added.
            MemoryError: There is no room for an `obs` that cannot be shared. Likewise.
        """
        extras = {} if extras is None else extras
        # A plain tuple in the order of `Step`, which would cost a fifth of a small `add`.
        step = obs, next_obs, terminated, truncated, reward, action, extras
        if envs is None and (storage := self._storage) is not None:
            storage.add(step, None, priority, keep)
        else:
            self._add(step, envs, priority, keep)

    def _add(self, step: object, envs: Iterable[int] | None, priority: Any, keep: Any) -> None:
        raise NotImplementedError


def read_priority(settings: Settings, priority: Any, rows: int) -> Any:
    if not settings.prioritized:
        raise uniform_error()
    return one_priority_each(priority, (rows,), "priority").reshape(rows)


def download_with_marks(
    settings: Settings, rows: int, step: object, priority: Any, keep: Any
) -> tuple[object, Any, Any]:
    """The last three arguments again. If a mark is on a device, it comes down with the step."""
    if not (may_be_remote(priority) or may_be_remote(keep)):
        return step, priority, keep
    values = {settings.plan: step}
    if keep is not None:
        values[KEEP] = (keep,)
    if priority is not None:
        # `read_priority` would download a list's items one by one.
        is_list = settings.prioritized and isinstance(priority, list) and may_be_remote(priority)
        values[_PRIORITY] = (priority if is_list else read_priority(settings, priority, rows),)
    leaves = dict(zip(values, conform_together(list(values.items()), (rows,)), strict=True))
    (priority,), (keep,) = (leaves.get(plan, [None]) for plan in (_PRIORITY, KEEP))
    return settings.plan.nest(leaves[settings.plan]), priority, keep


def host_marks(settings: Settings, rows: int, priority: Any, keep: Any) -> tuple[Array, Array]:
    """For each row, whether it is kept, and its mass or 0."""
    kept = np.ones(rows, bool) if keep is None else KEEP.conform((keep,), (rows,))[0]
    if priority is None:
        return kept, np.zeros(rows, np.float32)
    priorities = np.where(kept, to_host(read_priority(settings, priority, rows)), 0)
    assert settings.alpha_and_eps
    return kept, masses_of(priorities, *settings.alpha_and_eps, "priority")


def update_plan(settings: Settings, given: dict[str, Any]) -> Plan:
    """For the arguments of `update` that are not None."""
    if not given.keys() - {"mask"}:
        raise TypeError("update: expected action, reward or extras, found none of them.")
    parts = settings.parts | {"mask": FLAG}
    if "extras" in given:
        parts["extras"] = _only_given(parts["extras"], given["extras"], "extras")
    return _plan_of(Branch({name: parts[name] for name in given}))


_plan_of = functools.lru_cache(16)(Plan)


def _only_given(node: Node, value: Any, path: str) -> Node:
    if isinstance(node, Field) or node.is_tuple or node.padding or not isinstance(value, Mapping):
        return node
    parts = parts_by_name(value)
    unknown = [key for key in keys_of(value) if name_of(key) not in node.children]
    if unknown and not node.ignores_unknown:
        expected, found = f"some of {brief([*node.children])}", f"the key {brief(unknown[0])}"
        fix = "Declare it in the buffer's extras=, or leave it out."
        raise StructureError(join(path, str(unknown[0])), expected, found, fix)
    children = {
        name: _only_given(child, parts[name], join(path, name))
        for name, child in node.children.items()
        if name in parts
    }
    return dataclasses.replace(node, children=children)
