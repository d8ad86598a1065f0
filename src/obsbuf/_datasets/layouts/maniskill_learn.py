"""ManiSkill2-Learn, whose names carry types (`dict_str_obs`), and the first ManiSkill-Learn."""

import re
from collections.abc import Callable
from typing import Any

from obsbuf._datasets.columns import Column
from obsbuf._datasets.containers.base import Group, natural
from obsbuf._datasets.errors import DemoError
from obsbuf._datasets.layouts.builder import Builder, entry_counter
from obsbuf._datasets.layouts.groups import by_role, episode_keys, first_column
from obsbuf._datasets.roles import timeouts

_TYPED = re.compile(
    r"(?:dict|list)_(?:str|int|float|bool)_(.+)|int__(?:pyrl__)?([0-9]+)", re.DOTALL
)
_NAMES = {"obs": "obs", "next_obs": "next_obs", "action": "actions", "reward": "rewards"}
_NAMES |= {"terminated": "dones", "truncated": "episode_dones"}


def detect(root: Group) -> str | None:
    keys = episode_keys(root, "traj")
    return "maniskill_learn" if "dict_str_actions" in keys or "episode_dones" in keys else None


def read(root: Group, into: Builder) -> None:
    names = root.numbered("traj")
    if others := root.keys() - names:
        into.note("left out, as it is no episode", *sorted(others))
    for name in names:
        with into.attempt(name):
            entries = _untyped(group := root.find(name), entry_counter())
            parts = by_role(entries, _NAMES)
            dones, ends = parts["terminated"], parts["truncated"]
            if isinstance(dones, Column) and isinstance(ends, Column) and dones.rows == ends.rows:
                parts["truncated"] = timeouts(ends, dones)
            elif dones is None:  # an end of unknown kind
                parts["extras"]["episode_dones"] = parts.pop("truncated")
            infos = entries.get("infos")
            stated = infos.get("success") if isinstance(infos, dict) else None
            older = map(entries.get, ("info_eval_info_success", "info_success"))
            success = first_column(stated, *older)
            into.add(name, parts, metadata=group.lazy_attributes(), success=success)


def _untyped(node: Any, count: Callable[[], None]) -> Any:
    count()
    if not isinstance(node, Group):
        return node
    if list(node) == ["GDict"]:
        return _untyped(node["GDict"], count)
    if node and all(key.startswith("list_int_") for key in node):
        return tuple(_untyped(node[key], count) for key in sorted(node, key=natural))
    plain = {_plain(key): _untyped(child, count) for key, child in node.items()}
    if len(plain) < len(node):
        raise DemoError("two of its keys differ only in type.")
    return plain


def _plain(key: str) -> str:
    typed = _TYPED.fullmatch(key)
    return typed[1] or typed[2] if typed else key
