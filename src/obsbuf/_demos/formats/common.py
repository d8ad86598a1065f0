"""What readers share: episodes that are groups, and episodes that lie end to end."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from obsbuf._demos.collection import Collection, Columns, Recording, role_of
from obsbuf._demos.columns import Column, Held
from obsbuf._demos.errors import DemoError, shown
from obsbuf._demos.outline import Group, attributes
from obsbuf._memory.packing import Array

MAX_EPISODES = 1_000_000


def episode_keys(parent: Any, prefix: str) -> Mapping[str, Any]:
    """The entries of all numbered groups together, since any one may be empty."""
    names = parent.numbered(prefix) if isinstance(parent, Group) else []
    groups = (parent[name] for name in names if isinstance(parent[name], Group))
    return {key: node for group in groups for key, node in group.items()}


def by_role(group: Mapping[str, Any], **names: str) -> dict[str, Any]:
    """The entries that have these roles, and all others as `extras`."""
    parts = {role: group.get(name) for role, name in names.items()}
    return parts | {"extras": {k: node for k, node in group.items() if k not in names.values()}}


def lazy_attributes(group: Group) -> Callable[[], dict[str, Any]]:
    """Read only when wanted, since each episode may hold a whole scene."""
    return functools.partial(attributes, group.place, group.name)


def last_row(*candidates: Any) -> Column | None:
    """The first that is a column, to stand for an episode's success."""
    return next((node for node in candidates if isinstance(node, Column)), None)


def without(ends: Array, terminations: Array) -> Array:
    """The truncations, where a file flags every end."""
    return np.logical_and(ends, ~terminations)


def check_count(into: Collection, name: str, stated: Any, found: int, where: str = "") -> None:
    if stated is not None and stated not in (found, str(found)):
        counts = f"{where}{' ' if where else ''}says {str(stated)[:20]}, has {found}"
        into.note(f"{name} is stale, so lengths were taken from the data", counts)


def json_object(text: Any) -> dict[str, Any]:
    """The object in an attribute such as `env_args`, which may be empty or absent."""
    try:
        value = json.loads(text) if isinstance(text, str) else text
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def flagged_rows(flags: list[Column]) -> Array:
    """The rows on which any of these is set."""
    rows, count = [np.empty(0, np.int64)], 0
    for flag in flags:
        at = 0
        for piece in flag.pieces():
            rows.append(np.flatnonzero(piece) + at)
            at += len(piece)
            if (count := count + len(rows[-1])) > len(flags) * MAX_EPISODES:
                raise _too_many()
    return np.unique(np.concatenate(rows))


def spans(ends: Array, rows: int, max_steps: int | None) -> Iterator[tuple[int, int, bool]]:
    """Each episode's start and stop, and whether it ran to `max_steps`."""
    start = count = 0
    for end in [*(ends + 1).tolist(), rows]:
        while start < end:
            stop = min(end, start + (max_steps or rows))
            yield start, stop, stop - start == max_steps
            start = stop
            if (count := count + 1) > MAX_EPISODES:
                raise _too_many()


def add_spans(into: Collection, columns: Columns, cuts: Iterable[tuple[int, int, bool]]) -> None:
    for number, (start, stop, _) in enumerate(cuts):
        parts = {path: column.part(start, stop) for path, column in columns.items()}
        into.episodes.append(Recording(into.file, f"episode_{number}", parts))


def _too_many() -> DemoError:
    return DemoError(f"The flags cut more than {MAX_EPISODES:,} episodes, which is the limit.")


def add_end_to_end(into: Collection, columns: Columns, ends: list[Column]) -> None:
    """Cut columns into episodes after each flag in `ends`, and after `max_steps` without one."""
    rows = Recording("", "", columns).steps
    for path, column in [*columns.items(), *(("the end flag", end) for end in ends)]:
        if column.rows != rows and role_of(path) == "extras":
            into.note("left out, as it has no row for each step", path)
            del columns[path]
        elif column.rows != rows:
            found = f"{shown(path)} has {column.rows:,} rows for {rows:,} actions"
            raise DemoError(f"{shown(into.file)}: mismatched lengths: {found}.")
    flagged = flagged_rows(ends)
    cuts = list(spans(flagged, rows, max_steps := into.option("max_steps")))
    if max_steps:
        timeouts = columns["truncated"].whole() if "truncated" in columns else np.zeros(rows, bool)
        timeouts[[stop - 1 for _, stop, is_full in cuts if is_full]] = True
        columns["truncated"] = Held(timeouts)
    add_spans(into, columns, cuts)
    if cuts and not cuts[-1][2] and rows - 1 not in flagged[-1:]:
        into.note(f"no flag ends the last {rows - cuts[-1][0]:,} rows; they count as an episode")
