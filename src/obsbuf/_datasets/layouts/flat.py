"""For the formats in which episodes lie end to end, and flags or offsets cut them."""

import itertools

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


def common_rows(into: Builder, columns: Columns) -> int:
    """The number of actions. Extras of another length are taken out."""
    if not (episode := LazyEpisode("", "", columns)).of("action"):
        raise DemoError(f"{shown(into.file)}: the actions are not an array of numbers.")
    rows = episode.steps
    for path, column in [*columns.items()]:
        if column.rows != rows and role_of(path) == "extras":
            into.note("left out, as it has no row for each step", path)
            del columns[path]
        else:
            require_rows(into, path, column, rows)
    return rows


def require_rows(into: Builder, name: str, column: Column, rows: int) -> Column:
    if column.rows != rows:
        found = f"{shown(name)} has {column.rows:,} rows for {rows:,} actions"
        raise DemoError(f"{shown(into.file)}: mismatched lengths: {found}.")
    return column


def spans_between(
    into: Builder, name: str, ends: Column, rows: int, *, lacks_last: bool = False
) -> list[Span]:
    """Each episode's start and stop, given the offset at which each stops."""

    def refusal(text: str) -> DemoError:
        return DemoError(f"{shown(into.file)}: {name} {text}")

    if ends.rows > MAX_EPISODES:
        raise refusal(f"cuts more than {MAX_EPISODES:,} episodes, which is the limit.")
    if ends.item.shape or ends.item.dtype.kind not in "iuf":
        raise refusal(f"has items of {ends.item.dtype} {ends.item.shape}, and not offsets.")
    values = ends.whole()
    if len(odd := values[~np.isfinite(values) | (values != values.round())]):
        raise refusal(f"holds {odd[0]}, which is no offset.")
    cuts = list(itertools.pairwise([0, *map(int, values), *[rows] * lacks_last]))
    if (last := max((stop for _, stop in cuts), default=0)) > rows:
        raise refusal(f"reaches row {last:,}, but the arrays have {rows:,}. Copy them again.")
    if fall := next((span for span in cuts if span[1] < span[0]), None):
        raise refusal(f"falls from {fall[0]:,} to {fall[1]:,}. Expected offsets, and not lengths.")
    if last < rows:
        fix = "If its recorder was stopped in an episode, cut the arrays to that length."
        raise refusal(f"ends at row {last:,}, but the arrays have {rows:,}. {fix}")
    return cuts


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
