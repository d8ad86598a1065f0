"""Checks the lengths and the offsets of episodes that lie end to end."""

import itertools

import numpy as np

from obsbuf._datasets.columns import Column
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.layouts.flat import MAX_EPISODES
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._datasets.roles import Columns, role_of


def common_rows(into: Builder, columns: Columns) -> int:
    """The number of actions. Extras of another length are taken out."""
    if not (episode := LazyEpisode("", "", columns)).of("action"):
        raise DemoError(f"{shown(into.file)}: the actions are not an array of numbers.")
    rows = episode.steps
    for path, column in [*columns.items()]:
        if column.rows != rows and role_of(path) == "extras":
            into.note("left out, as it has no row for each step", path)
            del columns[path]
        elif column.rows != rows:
            found = f"{shown(path)} has {column.rows:,} rows for {rows:,} actions"
            raise DemoError(f"{shown(into.file)}: mismatched lengths: {found}.")
    return rows


def spans_between(
    into: Builder, name: str, ends: Column, rows: int, *, lacks_last: bool = False
) -> list[tuple[int, int]]:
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
    spans = list(itertools.pairwise([0, *map(int, values), *[rows] * lacks_last]))
    if (last := max((stop for _, stop in spans), default=0)) > rows:
        raise refusal(f"reaches row {last:,}, but the arrays have {rows:,}. Copy them again.")
    if fall := next((span for span in spans if span[1] < span[0]), None):
        raise refusal(f"falls from {fall[0]:,} to {fall[1]:,}. Expected offsets, and not lengths.")
    if last < rows:
        fix = "If its recorder was stopped in an episode, cut the arrays to that length."
        raise refusal(f"ends at row {last:,}, but the arrays have {rows:,}. {fix}")
    return spans
