"""For the formats in which episodes lie end to end, and flags cut them."""

import numpy as np

from obsbuf._datasets.columns import Column, InMemory, pieces
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._datasets.roles import Columns, role_of
from obsbuf._memory.packing import Array

MAX_EPISODES = 1_000_000
_TOO_MANY = f"The flags cut more than {MAX_EPISODES:,} episodes, which is the limit."

Span = tuple[int, int]  # the start and stop of some rows


def add_flagged(into: Builder, columns: Columns, flags: list[Column]) -> None:
    """Cut columns into episodes after each flag, and after `max_steps` without one."""
    rows = LazyEpisode("", "", columns).steps
    for path, column in [*columns.items(), *(("the end flag", flag) for flag in flags)]:
        if column.rows != rows and role_of(path) == "extras":
            into.note("left out, as it has no row for each step", path)
            del columns[path]
        elif column.rows != rows:
            found = f"{shown(path)} has {column.rows:,} rows for {rows:,} actions"
            raise DemoError(f"{shown(into.file)}: mismatched lengths: {found}.")
    add_spans(into, columns, flagged_spans(into, columns, flagged_rows(flags), rows))


def flagged_spans(into: Builder, columns: Columns, flagged: Array, rows: int) -> list[Span]:
    """The episodes that end on these rows or at `max_steps`, where `truncated` is then set."""
    max_steps = into.option("max_steps")
    cuts = spans(flagged + 1, rows, max_steps)
    if max_steps:
        timeouts = columns["truncated"].whole() if "truncated" in columns else np.zeros(rows, bool)
        timeouts[[stop - 1 for start, stop in cuts if stop - start == max_steps]] = True
        columns["truncated"] = InMemory(timeouts)
    if cuts and (last := rows - cuts[-1][0]) != max_steps and rows - 1 not in flagged[-1:]:
        into.note(f"no flag ends the last {last:,} rows; they count as an episode")
    return cuts


def flagged_rows(flags: list[Column]) -> Array:
    """The rows on which any of these is set."""
    rows, count = [np.empty(0, np.int64)], 0
    for flag in flags:
        at = 0
        for piece in pieces([flag]):
            rows.append(np.flatnonzero(piece) + at)
            at, count = at + len(piece), count + len(rows[-1])
            if count > len(flags) * MAX_EPISODES:
                raise DemoError(_TOO_MANY)
    return np.unique(np.concatenate(rows))


def spans(stops: Array, rows: int, max_steps: int | None = None) -> list[Span]:
    """Each episode's start and stop."""
    cuts, start = [], 0
    for stop in [*stops.tolist(), rows]:
        while start < stop:
            cuts.append((start, min(stop, start + (max_steps or rows))))
            start = cuts[-1][1]
            if len(cuts) > MAX_EPISODES:
                raise DemoError(_TOO_MANY)
    return cuts


def add_spans(into: Builder, columns: Columns, cuts: list[Span]) -> None:
    for number, (start, stop) in enumerate(cuts):
        parts = {path: column.part(start, stop) for path, column in columns.items()}
        into.result.episodes.append(LazyEpisode(into.file, f"episode_{number}", parts))
