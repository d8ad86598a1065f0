"""Reads episodes in order: one whole, or all of them a piece at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from obsbuf._contract.tree import Node, fields_of, join, nester
from obsbuf._datasets.collection import Collection, nested
from obsbuf._datasets.columns import NotRepeatedError, ReadAhead, rows_per_piece
from obsbuf._datasets.errors import listed
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._datasets.roles import SCALARS, role_of
from obsbuf._errors import StructureError
from obsbuf._memory.limits import require_memory
from obsbuf._steps.columns import FLAGS

_NESTS = ("obs", "next_obs", "action", "reward")
_ABSENT = dict.fromkeys((*FLAGS, *_NESTS))
Nest = Callable[[dict[str, Any]], dict[str, Any]]


@dataclass(slots=True, eq=False)
class Episode:
    """One episode as NumPy arrays, with time first. What the file lacks is None."""

    obs: Any
    """T + 1 rows for T actions, or T where the file has no last observation."""
    action: Any
    reward: Any
    terminated: Any
    truncated: Any
    next_obs: Any
    """Only where the file stores one that is not the following `obs`. Both then have T rows."""
    extras: dict[str, Any]
    """The episode's other arrays, such as simulator states, with the rows that they have."""
    name: str
    success: bool | None
    metadata: dict[str, Any]
    task: str | None = None
    """The instruction that the episode follows."""

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        Episode.__init__(self, **state[1])  # older pickles have no `task`


def read_episode(episode: LazyEpisode, nest: Nest) -> Episode:
    sizes = {path: column.rows * column.item.nbytes for path, column in episode.columns.items()}
    require_memory(episode.title, sizes, "Read it in parts, with `sample_sequences` or `dataset`.")
    arrays = {path: c.whole() for path, c in episode.of("action", *SCALARS).items()}
    try:
        arrays |= {path: c.whole() for path, c in episode.without_next_obs().of("obs").items()}
    except NotRepeatedError:
        arrays |= {path: c.whole() for path, c in episode.of("obs", "next_obs").items()}
    extras = nested({path: column.whole() for path, column in episode.of("extras").items()})
    return Episode(
        **_ABSENT | nest(arrays),
        extras=extras.get("extras", {}),
        name=episode.name,
        success=episode.succeeded(),
        metadata=episode.metadata(),
        task=episode.task,
    )


def transitions(collection: Collection, extras: Node | None) -> Iterator[dict[str, Any]]:
    """Every step that has a stored successor, with the extras that are declared."""
    typical, nest, roles = collection.typical, nesting(collection), (*_NESTS, *FLAGS)
    names = _extra_paths(collection, extras) if extras else []
    columns = [c for path, c in typical.columns.items() if role_of(path) in roles or path in names]
    ahead, size = ReadAhead(columns), rows_per_piece(columns) if columns else 1
    for episode in collection.episodes:
        steps = episode.steps - typical.lacks_last_obs
        shifted = {} if episode.of("next_obs") else episode.of("obs")
        others = {path: c for path, c in episode.of(*roles).items() if path not in shifted}
        for start in range(0, steps, size):
            if start == 0:  # each row is read once, so that no chunk is inflated twice
                last = {path: column.read(0, 1, ahead) for path, column in shifted.items()}
            stop = min(start + size, steps)
            arrays = {path: column.read(start, stop, ahead) for path, column in others.items()}
            for path, column in shifted.items():
                rows = np.concatenate([last[path], column.read(start + 1, stop + 1, ahead)])
                arrays[path], arrays[f"next_{path}"], last[path] = rows[:-1], rows[1:], rows[-1:]
            piece = _ABSENT | nest(arrays) | {"first": np.arange(start, stop) == 0}
            if extras:
                leaves = [episode.columns[name].read(start, stop, ahead) for name in names]
                piece["extras"] = nester(extras)(leaves)
            yield piece


def _extra_paths(collection: Collection, tree: Node) -> list[str]:
    """The columns for a buffer's extras, which each episode must have. A bare one is `value`."""
    paths = [join("extras", path or "value") for path in fields_of(tree)]
    for episode in collection.episodes:
        steps, extras = episode.steps, episode.of("extras")
        fitting = [path for path, column in extras.items() if column.rows in (steps, steps + 1)]
        if steps and (missing := [path for path in paths if path not in fitting]):
            fix = f"Pass extras= to fill in, or declare those that it has: {listed(fitting, 20)}."
            raise StructureError(missing[0], "a row for each step", f"none in {episode.title}", fix)
    return paths


def nesting(collection: Collection) -> Nest:
    """A function that gives the `_NESTS`, among leaves by path, their structure."""
    nests = [
        (role, [join(role, path) for path in fields_of(tree)], nester(tree))
        for role in _NESTS
        if (tree := collection.tree(role.removeprefix("next_")))
    ]

    def nest(leaves: dict[str, Any]) -> dict[str, Any]:
        fields = {path: leaf for path, leaf in leaves.items() if role_of(path) not in _NESTS}
        for role, paths, build in nests:
            if paths[0] in leaves:
                fields[role] = build([leaves[path] for path in paths])
        return fields

    return nest
