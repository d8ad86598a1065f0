"""For the formats in which each episode is a group."""

from collections.abc import Mapping
from typing import Any

from obsbuf._datasets.columns import Column
from obsbuf._datasets.containers.base import Group
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.layouts.tasks import TASK_ATTRIBUTES, as_task, episode_task
from obsbuf._datasets.lazy_episode import SOURCE
from obsbuf._datasets.text_files import json_object

CONVENTIONS = "obsbuf_conventions"  # where an export keeps them, in its metadata


def episode_keys(parent: Any, prefix: str) -> Mapping[str, Any]:
    """The entries of all numbered groups together, since any one may be empty."""
    names = parent.numbered(prefix) if isinstance(parent, Group) else []
    groups = (parent[name] for name in names if isinstance(parent[name], Group))
    return {key: node for group in groups for key, node in group.items()}


def by_role(group: Mapping[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """The entries that have these roles, and all others as `extras`."""
    parts = {role: group.get(name) for role, name in names.items()}
    return parts | {"extras": {k: node for k, node in group.items() if k not in names.values()}}


def first_column(*candidates: Any) -> Column | None:
    return next((node for node in candidates if isinstance(node, Column)), None)


def add_group(
    into: Builder, name: str, group: Group, parts: dict[str, Any], count: str, **details: Any
) -> None:
    """Add an episode whose attributes may state its success and task, and in `count` its steps."""
    stated = group.attributes(count, "success", SOURCE, *TASK_ATTRIBUTES)
    if task := episode_task(stated):
        details["stated_task"] = task
    if stated.get("success") in (0, 1):
        details["success"] = bool(stated["success"])
    episode = into.add(name, parts, metadata=group.lazy_attributes(), **details)
    episode.source = as_task(stated.get(SOURCE))
    check_count(into, count, stated.get(count), episode.steps, name)


def check_count(into: Builder, name: str, stated: Any, found: int, where: str = "") -> None:
    if stated is not None and stated not in (found, str(found)):
        counts = f"{where} says {str(stated)[:20]}, has {found}".lstrip()
        into.note(f"{name} is stale, so lengths were taken from the data", counts)


def restore_conventions(into: Builder) -> None:
    carried = json_object(into.result.metadata.pop(CONVENTIONS, None))
    into.result.conventions = {key: str(value) for key, value in carried.items()}
