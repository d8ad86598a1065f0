"""D4RL and d3rlpy 1: every episode end to end in one dataset for each key."""

from typing import Any

from obsbuf._datasets.collection import Collection, per_step, timeouts
from obsbuf._datasets.columns import Column
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.formats.flat import add_flagged
from obsbuf._datasets.formats.groups import by_role
from obsbuf._datasets.hdf5.tree import Group, Other
from obsbuf._datasets.options import spelled

_NAMES = {"obs": "observations", "next_obs": "next_observations", "action": "actions"}
_NAMES |= {"reward": "rewards", "terminated": "terminals", "truncated": "timeouts"}
_CUTS = {
    "either": ("terminated", "truncated"),
    "terminals": ("terminated",),
    "timeouts": ("truncated",),
}


def detect(root: Group) -> str | None:
    return "d4rl" if {"observations", "actions", "terminals"} <= root.keys() else None


def read(root: Group, into: Collection) -> None:
    parts = by_role(root, _NAMES)
    into.metadata = root.attributes() | _facts(parts["extras"].pop("metadata", None), into)
    stated_ends = parts["extras"].pop("episode_terminals", None)
    columns = into.flatten(parts)
    if "terminated" not in columns:
        raise root.file.error("terminals is not an array of numbers.")
    if isinstance(stated_ends, Column):
        ends = [per_step("truncated", stated_ends)]
        columns["truncated"] = timeouts(stated_ends, columns["terminated"])
    else:
        cut = into.option("episode_ends", "either")
        if not (ends := [columns[role] for role in _CUTS[cut] if role in columns]):
            raise DemoError(f"episode_ends: {shown(root.file.path)} has no timeouts.")
        if "truncated" not in columns and "max_steps" not in into.options:
            fix = f"if the env had a step limit, pass it, as in {spelled('max_steps', 1000)}"
            into.note(f"no timeouts, so episodes end only at terminals; {fix}")
    add_flagged(into, columns, ends)


def _facts(group: Any, into: Collection) -> dict[str, Any]:
    """The text and the lone numbers of `metadata`. The rest are a policy's weights."""
    facts = {}
    for key, node in group.items() if isinstance(group, Group) else ():
        if isinstance(node, Other) and (value := node.value()) is not None:
            facts[key] = value
        else:
            into.note("left out, as it has no row for each step", f"metadata/{key}")
    return facts
