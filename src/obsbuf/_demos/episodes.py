"""Reads episodes in order: one whole, or all of them a piece at a time."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from obsbuf._contract.tree import Node, fields_of, join, nester
from obsbuf._demos.collection import FLAGS, Collection, Recording, nested
from obsbuf._demos.columns import Ahead, NotRepeatedError, rows_per_piece
from obsbuf._memory.limits import require_memory
from obsbuf._memory.packing import Array

_SINGLE = ("reward", *FLAGS)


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


def read_episode(collection: Collection, episode: Recording) -> Episode:
    sizes = {path: column.rows * column.item.nbytes for path, column in episode.columns.items()}
    require_memory(episode.title, sizes, "Read it in parts, with `sample_sequences` or `dataset`.")
    arrays = {path: c.whole() for path, c in episode.of("action", *_SINGLE).items()}
    try:
        arrays |= {path: c.whole() for path, c in episode.chained().of("obs").items()}
    except NotRepeatedError:
        arrays |= {path: c.whole() for path, c in episode.of("obs", "next_obs").items()}
    extras = nested({path: column.whole() for path, column in episode.of("extras").items()})
    return Episode(
        **_by_role(_trees(collection), arrays),
        extras=extras.get("extras", {}),
        name=episode.name,
        success=episode.succeeded(),
        metadata=episode.metadata(),
    )


def transitions(collection: Collection) -> Iterator[dict[str, Any]]:
    """Every step that has a stored successor."""
    model, trees = collection.model, _trees(collection)
    roles = ("obs", "next_obs", "action", *_SINGLE)
    ahead, size = Ahead(model.of(*roles).values()), rows_per_piece(model.of(*roles).values())
    for episode in collection.episodes:
        steps = episode.steps - (bool(model.of("obs")) and not model.has_successors)
        shifted = {} if episode.of("next_obs") else episode.of("obs")
        others = {path: c for path, c in episode.of(*roles).items() if path not in shifted}
        for start in range(0, steps, size):
            if start == 0:  # each row is read once, so that no band is inflated twice
                last = {path: column.read(0, 1, ahead) for path, column in shifted.items()}
            stop = min(start + size, steps)
            arrays = {path: column.read(start, stop, ahead) for path, column in others.items()}
            for path, column in shifted.items():
                rows = np.concatenate([last[path], column.read(start + 1, stop + 1, ahead)])
                arrays[path], arrays[f"next_{path}"], last[path] = rows[:-1], rows[1:], rows[-1:]
            yield _by_role(trees, arrays) | {"first": np.arange(start, stop) == 0}


def _trees(collection: Collection) -> dict[str, Node | None]:
    obs = collection.tree("obs")
    return {"obs": obs, "next_obs": obs, "action": collection.tree("action")}


def _by_role(trees: dict[str, Node | None], arrays: dict[str, Array]) -> dict[str, Any]:
    fields: dict[str, Any] = {name: arrays.get(name) for name in _SINGLE}
    for role, tree in trees.items():
        leaves = [arrays.get(join(role, path)) for path in (fields_of(tree) if tree else ())]
        is_present = tree and all(leaf is not None for leaf in leaves)
        fields[role] = nester(tree, itertools.count())(leaves) if tree and is_present else None
    return fields
