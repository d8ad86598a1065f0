"""D4RL and d3rlpy 1: every episode end to end in one dataset for each key."""

from typing import Any

from obsbuf._datasets.columns import Column
from obsbuf._datasets.containers.base import Group, NonColumn
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.layouts.flat import (
    add_spans,
    common_rows,
    flagged_rows,
    flagged_spans,
    require_rows,
)
from obsbuf._datasets.layouts.groups import by_role
from obsbuf._datasets.options import spelled
from obsbuf._datasets.roles import per_step, timeouts

_NAMES = {"obs": "observations", "next_obs": "next_observations", "action": "actions"}
_NAMES |= {"reward": "rewards", "terminated": "terminals", "truncated": "timeouts"}
_CUTS = {
    "either": ("terminated", "truncated"),
    "terminals": ("terminated",),
    "timeouts": ("truncated",),
}


def detect(root: Group) -> str | None:
    return "d4rl" if {"observations", "actions", "terminals"} <= root.keys() else None


def read(root: Group, into: Builder) -> None:
    parts = by_role(root, _NAMES)
    into.result.metadata = root.attributes() | _facts(parts["extras"].pop("metadata", None), into)
    stated_ends = parts["extras"].pop("episode_terminals", None)
    columns = into.flatten(parts)
    if "terminated" not in columns:
        raise root.container.error("terminals is not an array of numbers.")
    if isinstance(stated_ends, Column):
        ends = [per_step("truncated", stated_ends)]
        columns["truncated"] = timeouts(stated_ends, columns["terminated"])
    else:
        cut = into.option("episode_ends", "either")
        if not (ends := [columns[role] for role in _CUTS[cut] if role in columns]):
            raise DemoError(f"episode_ends: {shown(root.container.path)} has no timeouts.")
        if "truncated" not in columns and "max_steps" not in into.options:
            fix = f"if the env had a step limit, pass it, as in {spelled('max_steps', 1000)}"
            into.note(f"no timeouts, so episodes end only at terminals; {fix}")
    rows = common_rows(into, columns)
    flagged = flagged_rows([require_rows(into, "the end flag", flag, rows) for flag in ends])
    add_spans(into, columns, flagged_spans(into, columns, flagged, rows))


def _facts(group: Any, into: Builder) -> dict[str, Any]:
    """The text and the lone numbers of `metadata`. The rest are a policy's weights."""
    facts = {}
    for key, node in group.items() if isinstance(group, Group) else ():
        if isinstance(node, NonColumn) and (value := node.value()) is not None:
            facts[key] = value
        else:
            into.note("left out, as it has no row for each step", f"metadata/{key}")
    return facts
