"""Tries a draft on its file, and asks about whatever in the first episodes looks wrong."""

from collections.abc import Iterator

import numpy as np

from obsbuf._datasets.columns import PIECE_BYTES, Column, rows_per_piece
from obsbuf._datasets.containers.base import Group
from obsbuf._datasets.errors import DemoError
from obsbuf._datasets.layouts import mapping, mapping_file
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.layouts.draft_names import ALIVE, CLOCK, EPISODE, INDEX, words
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._datasets.roles import role_of
from obsbuf._datasets.transforms.outliers import drop_outliers
from obsbuf._memory.packing import Array
from obsbuf._steps.columns import FLAGS

_EPISODES, _COLUMNS, _SMALL = 20, 2000, 1 << 12  # how much is read, and the bytes of a small row
_SKIPPING = 'If so, list each role in skip_first or skip_last, as in skip_last = ["action"].'


def doubts(root: Group, text: str) -> list[str]:
    into = Builder(root.container.path.name, {})
    try:
        mapping.read(root, into, mapping_file.parse(text))
        drop_outliers(into.result)
        if faults := into.findings.faults:
            raise DemoError(f"{faults[0].title}: {faults[0].reason}")
        episodes = [episode for episode in into.result.episodes if episode.steps]
        count = min(_EPISODES, 1 + _COLUMNS // len(into.result.typical.columns or [0]))
        chosen = episodes[:: max(1, len(episodes) // count)][: 2 * count]
        found = [question for each in [*chosen, *episodes[-1:]] for question in _doubts(each)]
        found += _padding(chosen)
        for episode in chosen[:1]:
            large = {path: c for path, c in episode.of("obs").items() if c.cost > _SMALL}
            if sum(column.cost for column in large.values()) <= PIECE_BYTES:
                found += _leaks({path: c.read(0, min(c.rows, 4)) for path, c in large.items()})
        if mapping.RECURRING_IDS in into.findings.notes:
            found.append("An episode's number comes back. Are the rows of several envs mixed?")
        if sum(episode.steps == 1 for episode in episodes) > max(1, len(episodes) // 10):
            found.append("Many episodes have one step. Does the flag stay set after an end?")
        if len({each.steps for each in episodes}) == 1 and _is_time_limit(episodes):
            found.append("Every episode is terminated at the same step. Is that flag `truncated`?")
    except DemoError as error:
        return [f"As it stands, this fails: {str(error).splitlines()[0]}"]
    return list(dict.fromkeys(found))


def _is_time_limit(episodes: list[LazyEpisode]) -> bool:
    """For episodes of one length. A few short ones may be so by chance."""
    flags, steps = episodes[0].of(*FLAGS), episodes[0].steps
    is_telling = len(episodes) > 2 and steps >= 20 and [*flags] == ["terminated"]
    return is_telling and bool(flags["terminated"].read(steps - 1, steps)[0])


def _head(column: Column) -> Array:
    return column.read(0, min(column.rows, rows_per_piece([column])))


def _doubts(episode: LazyEpisode) -> Iterator[str]:
    small = {path: c for path, c in episode.columns.items() if c.cost <= _SMALL}
    data = {path: _head(column) for path, column in small.items() if column.rows}
    inside = {path: rows[: episode.steps - 1] for path, rows in data.items()}
    for path, rows in data.items():
        role, said = role_of(path), {*words(path.partition("/")[2])}
        if role in FLAGS and inside[path].any():
            yield f"{path} is set inside an episode. Does it end there (`ends`, `lengths`)?"
        elif role in ("action", "reward") and np.isnan(rows).any():
            yield f"{path} holds NaN. Is that padding? {_SKIPPING}"
        elif role == "extras" and rows.size == len(rows) and _marks_ends(said, rows, inside[path]):
            yield f"{path} may mark ends or padding inside an episode. Does it (`ends`, `ids`)?"
    if data.keys() >= {*FLAGS} and (data["terminated"][-1] & data["truncated"][-1]):
        yield "terminated is set where truncated is. Does it mean any end (`ends`)?"
    yield from _leaks(data)
    breaks = (
        not np.allclose(data[f"next_{path}"][: len(rows) - 1], rows[1:], equal_nan=True)
        for path, rows in data.items()
        if f"next_{path}" in data and len(data[f"next_{path}"]) >= len(rows) - 1
    )
    if any(breaks):
        yield "next_obs is not always the following obs. Do episodes end there, or are rows mixed?"


def _marks_ends(said: set[str], rows: Array, inside: Array) -> bool:
    """A clock that goes back, an episode's number that changes, or a mask that falls to 0."""
    values = rows.ravel()
    if said & ALIVE:
        return not inside.all()
    if said & EPISODE and not said & CLOCK and said <= EPISODE | INDEX:
        return bool((values != values[0]).any())
    return bool(said & (CLOCK | INDEX) and (values[1:] < values[:-1]).any())


def _leaks(data: dict[str, Array]) -> Iterator[str]:
    """Observations that repeat, under another name, what comes after them."""
    later: dict[int, str] = {}
    varied = {
        path: rows for path, rows in data.items() if len(rows) > 2 and (rows != rows[0]).any()
    }
    length = min(map(len, varied.values()), default=0) - 1
    for path, rows in varied.items():
        if role_of(path) == "obs":
            later[_values(rows[1 : length + 1])] = f"the next row of {path}"
        elif role_of(path) in ("reward", *FLAGS):
            later[_values(rows[:length])] = path
    for path, rows in varied.items():
        is_varied = (rows[:length] != rows[0]).any()
        if role_of(path) == "obs" and is_varied and (twin := later.get(_values(rows[:length]))):
            yield f"{path} equals {twin}. Is it an observation?"


def _values(rows: Array) -> int:
    return hash(rows.astype(np.float64).tobytes())


def _padding(episodes: list[LazyEpisode]) -> Iterator[str]:
    """A first or last action that is blank in every episode is seldom a step."""
    actions = [c for each in episodes for c in each.of("action").values() if c.rows > 1]
    if not any(_head(column).any() for column in actions):
        return
    for key, at in (("first", 0), ("last", -1)):
        if not any(column.take(np.array([at % column.rows])).any() for column in actions):
            yield f"Each {key} action is zero. Is that row no step? {_SKIPPING}"
    for episode in episodes:
        columns = episode.of("action", "obs").values()
        last = (c.read(episode.steps - 1, episode.steps) for c in columns)
        if episode.steps > 1 and episode.of("obs") and not any(rows.any() for rows in last):
            yield "An episode ends in rows of zeros. Are they padding, or unfilled?"
