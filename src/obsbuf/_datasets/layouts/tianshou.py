"""Tianshou's `save_hdf5`: the arrays of `_meta`, which are one ring, or one for each env."""

from collections.abc import Callable
from typing import Any

import numpy as np

from obsbuf._datasets.columns import Column, ReadAhead
from obsbuf._datasets.containers.base import Group, NonColumn, StoredColumn
from obsbuf._datasets.layouts.builder import Builder, entry_counter
from obsbuf._datasets.layouts.flat import MAX_EPISODES, flagged_rows, require_rows, spans
from obsbuf._datasets.layouts.groups import by_role
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._memory.packing import Array
from obsbuf._steps.columns import FLAGS

_NAMES = {"obs": "obs", "next_obs": "obs_next", "action": "act", "reward": "rew"}
_NAMES |= {flag: flag for flag in FLAGS}
_TYPE = "__data_type__"


def detect(root: Group) -> str | None:
    return "tianshou" if isinstance(root.get("_meta"), Group) and "last_index" in root else None


def read(root: Group, into: Builder) -> None:
    facts = root.attributes()
    into.result.metadata = {key: value for key, value in facts.items() if key[:1] != "_"}
    if not (entries := _without_pickles(root["_meta"], entry_counter())):
        return
    done = entries.pop("done", None)
    entries.setdefault("terminated", done)  # which is all that early versions have
    columns = into.flatten(by_role(entries, _NAMES))
    whole = LazyEpisode("", "", columns)
    if lacking := [_NAMES[role] for role in ("obs", "action", "terminated") if not whole.of(role)]:
        raise root.container.error(f"_meta/{lacking[0]} is missing or pickled, so it is not read.")
    for path, column in columns.items():
        require_rows(into, path, column, whole.steps)
    if isinstance(stack := facts.get("stack_num"), int) and stack > 1:
        fix = f'sample with read={{"obs": range({1 - stack}, 1)}} and pad=True'
        into.note(f"observations are single frames, as stored; for Tianshou's stacks, {fix}")
    for first, size, oldest in _rings(root, facts, whole.steps):
        ring = {path: _Ring(c.part(first, first + size), oldest) for path, c in columns.items()}
        ends = flagged_rows([ring[flag] for flag in FLAGS if flag in ring])
        for start, stop in spans(ends + 1, size):
            name = f"episode_{len(into.result.episodes)}"
            parts = {path: column.part(start, stop) for path, column in ring.items()}
            into.result.episodes.append(LazyEpisode(into.file, name, parts))
            if oldest and not start:
                into.note("the buffer was full, so the first steps may be overwritten", name)
            if stop == size and size - 1 not in ends[-1:]:
                into.note("still running when the buffer was saved", name)


def _without_pickles(node: Any, count: Callable[[], None]) -> Any:
    """A pickle is stored as an array of int8, which only an attribute tells from data."""
    count()
    if isinstance(node, Group):
        return {
            key: NonColumn("pickled") if _is_pickle(node, child) else _without_pickles(child, count)
            for key, child in node.items()
        }
    return node


def _is_pickle(parent: Group, node: Any) -> bool:
    if not isinstance(node, StoredColumn) or node.item.shape or node.item.dtype != np.int8:
        return False
    return parent.container.attributes(node.name, _TYPE).get(_TYPE) not in ("ndarray", "Tensor")


def _rings(root: Group, facts: dict[str, Any], rows: int) -> list[tuple[int, int, int]]:
    """Each ring's first row, how many are filled, and which of those is the oldest."""
    if "_offset" in root:
        firsts, sizes, newest = (_integers(root, k) for k in ("_offset", "_lengths", "last_index"))
        heads = [last + 1 - first for first, last in zip(firsts, newest, strict=False)]
    else:
        size, head = facts.get("_size"), facts.get("_insertion_idx", facts.get("_index"))
        if not (isinstance(size, int) and isinstance(head, int)):
            raise root.container.error(
                "the buffer's size is pickled, as it is after load_hdf5, and pickles are not read."
                " Copy it to a new ReplayBuffer with update(), and save that."
            )
        firsts, sizes, heads = [0], [size], [head]
    rings = list(zip(firsts, sizes, heads, [*firsts[1:], rows], strict=False))
    if not len(firsts) == len(sizes) == len(heads) or not all(
        0 <= first <= first + size <= stop <= rows and 0 <= head <= max(size, 1)
        for first, size, head, stop in rings
    ):
        raise root.container.error(f"the buffer's sizes and indices do not fit its {rows:,} rows.")
    return [(first, size, head % size) for first, size, head, _ in rings if size]


def _integers(root: Group, name: str) -> list[int]:
    node = root.find(name)
    if not isinstance(node, Column) or node.item.shape or node.item.dtype.kind != "i":
        raise root.container.error(f"{name} is not an array of integers.")
    if node.rows > MAX_EPISODES or _is_pickle(root, node):
        raise root.container.error(f"{name} is pickled, or too long.")
    return list(node.whole().tolist())


class _Ring(Column):
    """The rows from the oldest to the end, and then from the start."""

    __slots__ = ("_oldest", "_stored")

    def __init__(self, stored: Column, oldest: int) -> None:
        super().__init__(stored.rows, stored.item, stored.chunk_rows, stored.cost)
        self._stored, self._oldest = stored, oldest

    def read(self, start: int, stop: int, ahead: ReadAhead | None = None) -> Array:
        first = (start + self._oldest) % self.rows
        if (end := first + stop - start) <= self.rows:
            return self._stored.read(first, end, ahead)
        older = self._stored.read(first, self.rows, ahead)
        return np.concatenate([older, self._stored.read(0, end - self.rows, ahead)])
