"""Finds the episodes that are not like the others, or whose own columns differ in length."""

import functools
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._datasets.casts import conformed
from obsbuf._datasets.collection import Collection
from obsbuf._datasets.columns import Column, Derived, constant
from obsbuf._datasets.errors import listed, shown
from obsbuf._datasets.findings import Fault
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._datasets.options import spelled
from obsbuf._datasets.roles import ROLES, SCALARS, role_of
from obsbuf._memory.packing import Spec

_MAIN = ROLES[:-1]


def drop_outliers(collection: Collection) -> None:
    """Move such episodes to `faults`. All others then have the same paths, but for their extras."""
    episodes = collection.episodes
    if not episodes:
        return
    if any(episode.rows("next_obs") for episode in episodes):
        episodes = [episode.with_next_obs() if episode.steps else episode for episode in episodes]
    firsts: dict[object, LazyEpisode] = {}  # only the first episode of each layout is examined
    kinds = [firsts.setdefault(_layout(episode), episode) for episode in episodes]
    typical = _usual(Counter(kinds))
    blanks = {kind for kind in firsts.values() if _is_blank(kind, typical)}
    faults = {kind: _fault(kind, typical) for kind in firsts.values() if kind not in blanks}

    collection.episodes = []
    for episode, kind in zip(episodes, kinds, strict=True):
        if fault := faults.get(kind):
            collection.findings.faults.append(fault._replace(title=episode.title))
            continue
        if kind in blanks:
            blank = {path: constant(0, column.item) for path, column in typical.of(*_MAIN).items()}
            episode.columns = blank | episode.of("extras")
        collection.episodes.append(episode)
        if not episode.steps:
            collection.findings.note("episodes with no actions", episode.name)
    _unify_dtypes(collection)
    _drop_ragged_extras(collection)


def _layout(episode: LazyEpisode) -> object:
    return tuple([(path, column.rows, column.item) for path, column in episode.columns.items()])


def _usual(counts: Counter[LazyEpisode]) -> LazyEpisode:
    """The first episode that has the paths and items of most."""
    voters = [episode for episode in counts if episode.steps]
    voters = voters or [episode for episode in counts if episode.of(*_MAIN)] or [*counts]
    voters = [episode for episode in voters if not _odd_length(episode)] or voters
    votes: Counter[object] = Counter()
    for episode in voters:
        votes[_signature(episode)] += counts[episode]
    return max(voters, key=lambda episode: votes[_signature(episode)])


def _is_blank(episode: LazyEpisode, typical: LazyEpisode) -> bool:
    """Whether it is empty, and so may lack what the others have."""
    is_empty = not episode.steps and episode.rows("obs") <= 1
    return is_empty and _signature(episode) != _signature(typical)


def _fault(episode: LazyEpisode, typical: LazyEpisode) -> Fault | None:
    if difference := _difference(episode, typical):
        return Fault(episode.title, difference)
    oddity = _odd_length(episode) or _odd_end(episode, typical)
    return Fault(episode.title, oddity, is_of_length=True) if oddity else None


def _items(episode: LazyEpisode) -> dict[str, Any]:
    """Rewards of any dtype can be joined, and `next_obs` takes that of `obs`."""
    return {
        path: column.item.shape if role_of(path) in ("reward", "next_obs") else column.item
        for path, column in episode.of(*_MAIN).items()
    }


def _signature(episode: LazyEpisode) -> frozenset[tuple[str, Any]]:
    return frozenset(_items(episode).items())


def _difference(episode: LazyEpisode, typical: LazyEpisode) -> str | None:
    found, expected = _items(episode), _items(typical)
    reasons = []
    if more := [path for path in found if path not in expected]:
        reasons.append(f"it also has {listed(more, 3)}")
    if fewer := [path for path in expected if path not in found]:
        reasons.append(f"it lacks {listed(fewer, 3)}")
    reasons += [
        f"{shown(path)} is {_text(episode.columns[path])}, not {_text(typical.columns[path])}"
        for path in found
        if found[path] != expected.get(path, found[path])
    ][:3]
    if reasons:
        odd = [name for name in SCALARS if name in more + fewer and episode.file != typical.file]
        fills = " and ".join(spelled(name, 0.0 if name == "reward" else False) for name in odd)
        fix = f" To fill in what an input lacks, pass {fills}." if fills else ""
        return f"it disagrees with {typical.title}: {'; '.join(reasons)}.{fix}"
    now = {f"next_{path}": column.item.shape for path, column in episode.of("obs").items()}
    later = {path: column.item.shape for path, column in episode.of("next_obs").items()}
    if later and (odd := sorted({path for path, _ in now.items() ^ later.items()})):
        return f"next_obs disagrees with obs in the keys or shapes of {listed(odd, 3)}."
    return None


def _text(column: Column) -> str:
    return f"{column.item.dtype} {column.item.shape}"


def _odd_length(episode: LazyEpisode) -> str | None:
    has_actions = bool(episode.of("action"))
    steps, frames = episode.steps, episode.rows("obs")
    if not has_actions:
        steps = episode.rows("reward") or frames
    frames = frames if frames == steps + 1 and not episode.of("next_obs") else steps
    for path, column in episode.of(*_MAIN).items():
        if column.rows != (frames if role_of(path) == "obs" else steps):
            others = f"{steps:,} actions" if has_actions else f"{steps:,} steps"
            others += f" and {frames:,} observations" if frames != steps else ""
            return f"mismatched lengths: {shown(path)} has {column.rows:,} rows for {others}."
    return None


def _odd_end(episode: LazyEpisode, typical: LazyEpisode) -> str | None:
    if not episode.steps or episode.has_successors == typical.has_successors:
        return None
    counts = [
        f"{each.rows('obs'):,} rows for {each.steps:,} actions" for each in (episode, typical)
    ]
    fix = f" {spelled('drop_last')} gives every step a successor." * (episode.file != typical.file)
    return f"mismatched lengths: obs has {counts[0]}, but in {typical.title} {counts[1]}.{fix}"


def _unify_dtypes(collection: Collection) -> None:
    dtypes = defaultdict(set)  # of the reward, or of each of its parts
    for episode in collection.episodes:
        for path, column in episode.of("reward").items():
            dtypes[path].add(column.item.dtype)
    widest = {path: np.result_type(bool, *found) for path, found in dtypes.items()}
    fix = (
        "Rewards take one dtype in all episodes, and next_obs takes that of obs. Store them so, or"
        " leave this out with a mapping."
    )
    cast = functools.cache(lambda path, i: conformed(path, Field(i.shape, i.dtype), fix=fix))
    for episode in collection.episodes:
        for path, column in episode.of("reward", "next_obs").items():
            like = episode.columns.get(path.removeprefix("next_"), column).item
            item = Spec(like.shape, widest[path]) if path in widest else like
            if column.item != item:
                episode.columns[path] = Derived(cast(path, item), item, column)


def _drop_ragged_extras(collection: Collection) -> None:
    items = defaultdict(set)
    for episode in collection.episodes:
        for path, column in episode.of("extras").items():
            items[path].add(column.item)
    groups = {path[:at] for path in items for at, sign in enumerate(path) if sign == "/"}
    if ragged := [path for path, kinds in items.items() if len(kinds) > 1 or path in groups]:
        collection.findings.note("left out, as its shape or dtype varies between episodes", *ragged)
        for episode in collection.episodes:
            for path in ragged:
                episode.columns.pop(path, None)
