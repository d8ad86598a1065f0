"""Reads episodes in order: one whole, or all of them a piece at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from obsbuf._contract.tree import Node, fields_of, join, nester
from obsbuf._datasets.collection import Collection, nested
from obsbuf._datasets.columns import NotRepeatedError, ReadAhead, rows_per_piece
from obsbuf._datasets.errors import DemoError, listed
from obsbuf._datasets.frames import channel_axis
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._datasets.roles import SCALARS, role_of
from obsbuf._datasets.transforms.stacking import stacker_for
from obsbuf._errors import ContractError, StructureError
from obsbuf._memory.limits import require_memory
from obsbuf._steps.columns import FLAGS
from obsbuf._threads import delaying_exit

_NESTS = ("obs", "next_obs", "action", "reward")
_ABSENT = dict.fromkeys((*FLAGS, *_NESTS))
_WITH_FRAMES = ("obs", "next_obs", "extras")
_IN_PARTS = "Read it in parts, with `sample_sequences` or `dataset`."
Nest = Callable[[dict[str, Any]], dict[str, Any]]


class _Deferred:
    """Attributes that are left unset until one of them is wanted."""

    __slots__ = ("__weakref__", "_read_rest")
    _read_rest: Callable[[str], dict[str, Any]]

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in _WITH_FRAMES:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            for key, value in self._read_rest(name).items():
                try:  # the user, or another thread, may have set it
                    object.__getattribute__(self, key)
                except AttributeError:
                    setattr(self, key, value)
            return object.__getattribute__(self, name)


@dataclass(slots=True, eq=False)
class Episode(_Deferred):
    """One episode as NumPy arrays, with time first. What the file lacks is None.

    Observations and extras that hold camera frames are read when they are first used.
    """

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
    source: str | None = None
    """The path of the file that it came from, before any conversion."""

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {name: getattr(self, name) for name in self.__dataclass_fields__}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        Episode.__init__(self, **state[1])  # older pickles have no `task` or `source`


def read_episode(episode: LazyEpisode, nest: Nest) -> Episode:
    sizes = {path: c.rows * c.item.nbytes for path, c in episode.of("action", *SCALARS).items()}
    require_memory(episode.title, sizes, _IN_PARTS)
    arrays = {path: episode.columns[path].whole() for path in sizes}
    details = episode.name, episode.succeeded(), episode.metadata(), episode.task, episode.source
    action, reward, terminated, truncated = map(nest(arrays).get, ("action", *SCALARS))
    result = Episode(None, action, reward, terminated, truncated, None, {}, *details)
    result._read_rest = functools.partial(_read_rest, episode, nest)
    del result.obs, result.next_obs, result.extras
    for role in ("obs", "extras"):
        if all(channel_axis(column.item) is None for column in episode.of(role).values()):
            getattr(result, role)
    return result


def finish_reading(episode: Episode) -> None:
    """Before its file is closed. What cannot be read raises when it is used."""
    for role in ("obs", "extras"):
        with contextlib.suppress(DemoError, ContractError, MemoryError):
            getattr(episode, role)


@delaying_exit()
def _read_rest(episode: LazyEpisode, nest: Nest, role: str) -> dict[str, Any]:
    columns = episode.of(role) if role == "extras" else episode.of("obs", "next_obs")
    require_memory(
        episode.title, {p: c.rows * c.item.nbytes for p, c in columns.items()}, _IN_PARTS
    )
    if role == "extras":
        return {role: nested({path: c.whole() for path, c in columns.items()}).get(role, {})}
    try:
        arrays = {path: c.whole() for path, c in episode.without_next_obs().of("obs").items()}
    except NotRepeatedError:
        arrays = {path: column.whole() for path, column in columns.items()}
    return {"obs": None, "next_obs": None} | nest(arrays)


def transitions(
    collection: Collection, extras: Node | None, obs: Node | None
) -> Iterator[dict[str, Any]]:
    """Every step that has a stored successor, with the declared extras and frame stacks."""
    typical, nest, roles = collection.typical, nesting(collection), (*_NESTS, *FLAGS)
    names = _extra_paths(collection, extras) if extras else []
    columns = [c for path, c in typical.columns.items() if role_of(path) in roles or path in names]
    ahead, size = ReadAhead(columns), rows_per_piece(columns) if columns else 1
    declared = {join("obs", path): field for path, field in fields_of(obs).items()} if obs else {}
    stackers = {
        path: stacker
        for path, column in typical.of("obs").items()
        if path in declared and (stacker := stacker_for(declared[path], column.item.shape))
    }
    size = max(1, size // max([1, *(stacker.depth for stacker in stackers.values())]))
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
            for path, stacker in stackers.items():
                frames = arrays[path], arrays[f"next_{path}"]
                arrays[path], arrays[f"next_{path}"] = stacker.stacks(*frames, is_start=not start)
            piece = _ABSENT | nest(arrays) | {"first": np.arange(start, stop) == 0}
            if extras:
                leaves = [episode.columns[name].read(start, stop, ahead) for name in names]
                piece["extras"] = nester(extras)(leaves)
            yield piece


def _extra_paths(collection: Collection, tree: Node) -> list[str]:
    """The columns for a buffer's extras, which each episode must have. A bare one is `value`."""
    paths = [join("extras", path or "value") for path in fields_of(tree)]
    for episode in collection.episodes:
        fitting = list(filter(episode.covers, episode.of("extras")))
        if episode.steps and (missing := [path for path in paths if path not in fitting]):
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
