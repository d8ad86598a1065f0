"""The npz files of OGBench, DrQ-v2, dreamerv3-torch, Stable Baselines 2 and imitation.

Each aligns its rows in its own way, and none says who wrote it. So a writer is recognised only by
all of its keys, and any other file needs a mapping.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from obsbuf._datasets.columns import Column, Derived, LastFlag
from obsbuf._datasets.containers.base import Group
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.layouts.flat import (
    add_spans,
    common_rows,
    flagged_rows,
    require_rows,
    spans,
    spans_between,
)
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._datasets.options import spelled
from obsbuf._datasets.roles import FLAG, per_step, role_of, timeouts
from obsbuf._memory.packing import Spec

_WRITER = "the writer of the npz"
_SIMULATOR_STATES = {"qpos", "qvel", "button_states"}
_RESULTS = {"action", "reward", "discount"}
_DRQ_NAME = re.compile(r"[0-9]{8}T[0-9]{6}_[0-9]+_([0-9]+)")
_DREAMER_NAME = re.compile(r".+-([0-9]+)")
_DREAMER_EXTRAS = re.compile(r"discount|is_first|is_last|is_terminal|logprob|log_.*")
_is_zero = functools.partial(np.equal, 0)
_Reader = Callable[[Group, Builder], None]


def detect(root: Group) -> str | None:
    return "npz" if _writer(root) else None


def read(root: Group, into: Builder) -> None:
    if writer := _writer(root):
        into.result.declare(_WRITER, writer[0])
        writer[1](root, into)


def _writer(root: Group) -> tuple[str, _Reader] | None:
    keys, name = root.keys(), root.container.path.stem
    if keys - {"rews", "infos", "terminal"} == {"obs", "acts", "indices"}:
        return "imitation", _read_imitation
    if keys == {"obs", "actions", "rewards", "episode_returns", "episode_starts"}:
        return "Stable Baselines 2", _read_stable_baselines
    if keys - _SIMULATOR_STATES == {"observations", "actions", "terminals"}:
        return ("OGBench", _read_ogbench) if _row(root, "terminals", -1).any() else None
    if not keys > _RESULTS:
        return None
    if keys - _RESULTS == {"observation"} and _DRQ_NAME.fullmatch(name):
        return "DrQ-v2", _read_drq
    is_named = _DREAMER_NAME.fullmatch(name)
    has_dummies = not (_row(root, "action", 0).any() or _row(root, "reward", 0).any())
    if keys - _RESULTS == {"observation"} and has_dummies and not is_named:
        return "DrQ-v2", _read_drq
    if has_dummies and (is_named or "is_first" in keys):
        return "dreamerv3-torch", _read_dreamer
    return None


def _row(root: Group, key: str, number: int) -> Any:
    if not (isinstance(column := root.find(key), Column) and column.rows):
        return np.zeros(0)
    return column.read(start := number % column.rows, start + 1)


def _column(root: Group, key: str) -> Column:
    if not isinstance(column := root.find(key), Column):
        raise root.container.error(f"{key} is {getattr(column, 'kind', 'a group')}, not an array.")
    return column


def _flags(root: Group, into: Builder, key: str, rows: int) -> Column:
    return per_step("terminated", require_rows(into, key, _column(root, key), rows))


def _read_ogbench(root: Group, into: Builder) -> None:
    """A flagged row holds the last observation, and an action that was not taken."""
    extras = {key: root[key] for key in root if key in _SIMULATOR_STATES}
    parts = {"obs": _column(root, "observations"), "action": root["actions"], "extras": extras}
    rows = common_rows(into, columns := into.flatten(parts))
    add_spans(into, columns, spans(flagged_rows([_flags(root, into, "terminals", rows)]) + 1, rows))
    for episode in into.result.episodes:
        for path, column in episode.of("action").items():
            episode.columns[path] = column.part(0, column.rows - 1)
    into.note("read as OGBench: terminals only marks each last observation, whose action is unused")


def _read_stable_baselines(root: Group, into: Builder) -> None:
    if getattr(root["obs"], "kind", None) == "text":
        into.note("the frames are outside the file, which has only their names, and are not read")
    columns = into.flatten(
        {"obs": root["obs"], "action": root["actions"], "reward": root["rewards"]}
    )
    rows = common_rows(into, columns)
    starts = flagged_rows([_flags(root, into, "episode_starts", rows)])
    add_spans(into, columns, cuts := spans(starts, rows))
    if rows and 0 not in starts[:1]:
        into.note(f"no flag starts the first {cuts[0][1]:,} rows; they count as an episode")
    elif (count := _column(root, "episode_returns").rows) != len(cuts):
        into.note(f"episode_starts cuts {len(cuts):,} episodes, but episode_returns has {count:,}")


def _read_imitation(root: Group, into: Builder) -> None:
    """Each episode has one more row of `obs` than of `acts`, in which `indices` counts."""
    steps = into.flatten({"action": root["acts"], "reward": root.get("rews")})
    into.flatten({"infos": root.get("infos")})  # for its warning
    rows, obs = common_rows(into, steps), _column(root, "obs")
    cuts = spans_between(into, "indices", _column(root, "indices"), rows, lacks_last=True)
    if obs.rows != rows + len(cuts):
        found = f"obs has {obs.rows:,} rows for {rows:,} actions in {len(cuts):,} episodes"
        raise root.container.error(f"mismatched lengths: {found}, and not one more for each.")
    ends = None
    if "terminal" in root:
        if (terminal := _column(root, "terminal")).rows != len(cuts):
            found = f"terminal has {terminal.rows:,} rows for {len(cuts):,} episodes"
            raise root.container.error(f"mismatched lengths: {found}.")
        ends = per_step("terminated", terminal).whole().tolist()
    for number, (start, stop) in enumerate(cuts):
        parts = {path: column.part(start, stop) for path, column in steps.items()}
        if ends:
            parts["terminated"] = LastFlag(stop - start, ends[number])
            parts["truncated"] = LastFlag(stop - start, not ends[number])
        parts = {"obs": obs.part(start + number, stop + number + 1), **parts}
        into.result.episodes.append(LazyEpisode(into.file, f"episode_{number}", parts))
    if ends and any(ends) and "dones" not in into.options:
        fix = f"for those pass {spelled('dones', 'truncated')}"
        into.note(f"terminal is read as terminated, though imitation sets it at time limits; {fix}")


def _read_drq(root: Group, into: Builder) -> None:
    extras = {"discount": root["discount"]}
    _add_file(root, into, {"obs": _column(root, "observation"), "extras": extras}, _DRQ_NAME, 1)


def _read_dreamer(root: Group, into: Builder) -> None:
    extras = {key: root[key] for key in root if _DREAMER_EXTRAS.fullmatch(key)}
    obs = {key: root[key] for key in root if key not in extras and key not in _RESULTS}
    _add_file(root, into, {"obs": obs, "extras": extras}, _DREAMER_NAME, 0)


def _add_file(
    root: Group, into: Builder, parts: dict[str, Any], name: re.Pattern[str], uncounted: int
) -> None:
    """One episode, in which each row has an observation and the action that led to it."""
    columns = into.flatten({**parts, "action": root["action"], "reward": root["reward"]})
    if not (rows := common_rows(into, columns)):
        raise root.container.error("it has no rows, and so no first observation.")
    if (
        "is_first" in root
        and (starts := flagged_rows([_flags(root, into, "is_first", rows)])).any()
    ):
        fix = 'If it holds several episodes, pass a mapping with starts = "is_first".'
        raise root.container.error(f"is_first is set in row {starts[-1]:,}, and not only 0. {fix}")
    if "is_terminal" in root:  # which Dreamer goes by: it may give a time limit a discount of 0
        terminated = _flags(root, into, "is_terminal", rows)
    elif discount := columns.get("extras/discount"):
        is_zero = Derived(_is_zero, Spec(discount.item.shape, FLAG.dtype), discount)
        terminated = per_step("terminated", is_zero)
    else:
        raise root.container.error("discount does not hold a number for each row.")
    columns |= {"terminated": terminated, "truncated": timeouts(LastFlag(rows), terminated)}
    for path, column in columns.items():
        if role_of(path) != "obs":
            columns[path] = column.part(1, rows)
    into.result.episodes.append(LazyEpisode(into.file, into.file, columns))
    if not (match := name.fullmatch(root.container.path.stem)):
        fix = "if they are real, pass a mapping"
        into.note(
            f"the zeros in row 0 of action and reward are taken for dummies; {fix}", into.file
        )
    elif int(match[1]) != rows - uncounted:
        into.note("the length in the file's name is not that of its arrays", into.file)
