"""Any other layout, as a mapping names it. docs/mappings.md describes the keys."""

import contextlib
import fnmatch
import itertools
import math
import re
from typing import Any

import numpy as np

from obsbuf._contract.tree import join
from obsbuf._datasets.columns import Column, Derived, InMemory, LastFlag
from obsbuf._datasets.containers.base import Group, NonColumn, StoredColumn, natural
from obsbuf._datasets.encoded import EncodedFrames, holds_bytes
from obsbuf._datasets.errors import DemoError, listed, shown
from obsbuf._datasets.layouts.builder import Builder, entry_counter
from obsbuf._datasets.layouts.flat import (
    MAX_EPISODES,
    Span,
    flagged_rows,
    flagged_spans,
    require_rows,
)
from obsbuf._datasets.layouts.listing import contents, described
from obsbuf._datasets.layouts.mapping_cuts import Unstacked, last_rows, stacked_spans
from obsbuf._datasets.layouts.mapping_file import CUTS, NESTS, NUMBER, SKIPS, Table, strays
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._datasets.roles import ROLES, Columns, role_of
from obsbuf._datasets.text_files import MAX_TEXT_BYTES
from obsbuf._errors import brief
from obsbuf._memory.packing import Array, Spec
from obsbuf._steps.columns import FLAGS

RECURRING_IDS = "an episode's number comes back, so rows of several envs may be mixed"


def read(root: Group, into: Builder, table: Table) -> None:
    for nest in NESTS:
        if keys := strays(table, nest):
            into.note(f"read as part of {nest}; if it is not, move it above [{nest}]", *keys)
    into.result.metadata = root.attributes()
    names = matches(root, table["episodes"]) if "episodes" in table else [""]
    if not names:
        raise DemoError(f"episodes: no group matches {brief(table['episodes'])}. {contents(root)}")
    for name in names:
        with into.attempt(name) if "episodes" in table else contextlib.nullcontext():
            group = root.find(name)
            for number in _numbers(group, table["action"]):
                title = join(name, f"episode_{number}") if number else name
                with into.attempt(title) if number else contextlib.nullcontext():
                    _Place(group, number, table, into).add(title)


def matches(root: Group, pattern: str) -> list[str]:
    found = [""]
    for part in filter(None, pattern.split("/")):
        deeper = (
            join(name, key)
            for name in found
            for key, node in (root.find(name) or {}).items()
            if isinstance(node, Group | DemoError) and fnmatch.fnmatchcase(key, part)
        )
        if len(found := list(itertools.islice(deeper, MAX_EPISODES + 1))) > MAX_EPISODES:
            raise DemoError(f"episodes: more than {MAX_EPISODES:,} groups match.")
    return sorted(found, key=natural)


def _numbers(group: Group, action: Any) -> list[str]:
    """What `{n}` stands for in the path of the actions. One empty text if it has none."""
    while not isinstance(action, str):
        action = action[0] if isinstance(action, list) else next(iter(action.values()))
    if NUMBER not in action or group.find(action) is not None:
        return [""]
    before, _, after = action.partition(NUMBER)
    folder, _, prefix = before.rpartition("/")
    pattern = re.compile(f"{re.escape(prefix)}([0-9]+){re.escape(after.partition('/')[0])}")
    keys = parent if isinstance(parent := group.find(folder), Group) else ()
    if not (numbers := [match[1] for match in map(pattern.fullmatch, keys) if match]):
        raise DemoError(f"action: nothing matches {brief(action)}. {contents(group)}")
    return sorted(numbers, key=natural)


class _Place:
    """A group, or one number of `{n}` in it, where the mapping's paths lead to arrays."""

    def __init__(self, group: Group, number: str, table: Table, into: Builder) -> None:
        self._group, self._number, self._table, self._into = group, number, table, into
        self._is_stacked = table.get("stacked", False)
        self._stacks: set[int] = set()  # how many episodes each stacked array has
        self._encoded = {self._column(name): name for name in table["encoded"]}
        self._unread, self._count = dict(self._encoded), entry_counter()
        for node, name in self._encoded.items():
            if not holds_bytes(self._unstacked(node)):
                raise DemoError(f"{shown(name)} does not hold a JPEG or a PNG in each row.")

    def add(self, name: str) -> None:
        table, into = self._table, self._into
        columns = self._columns()
        success = self._verdicts(table["success"]) if "success" in table else None
        rows = LazyEpisode("", "", columns).steps
        cuts = self._cuts(columns, rows)
        if cuts is None:
            if success and success.rows > 1 and abs(success.rows - rows) > 1:
                require_rows(into, "success", success, rows)
            episodes = [LazyEpisode(into.file, name or into.file, columns, success=success)]
        else:
            if success:
                columns.setdefault("extras/success", success)
            episodes = self._cut(name, columns, success, cuts, rows)
        tasks = self._tasks(cuts or [(0, rows)], rows)
        for episode, task in zip(episodes, tasks, strict=False):
            episode.stated_task = task
            if "episodes" in table:
                episode.metadata = self._group.lazy_attributes()
            self._align(episode)
        into.result.episodes += episodes

    def _columns(self) -> Columns:
        table, into = self._table, self._into
        parts = {
            role: self._verdicts(table[role]) if role in FLAGS else self._resolve(table[role])
            for role in ROLES
            if role in table
        }
        if self._unread:
            into.note("left out, as it is only encoded; name it in obs too", *self._unread.values())
        if not into.flatten({"action": parts["action"]}):
            name, found = brief(table["action"]), contents(self._group)
            raise DemoError(f"the mapping names {name}, which holds no numbers. {found}")
        if not isinstance(parts.setdefault("extras", {}), dict):
            parts["extras"] = {table["extras"].rpartition("/")[2]: parts["extras"]}
        return into.flatten(parts)

    def _resolve(self, value: Any) -> Any:
        self._count()
        if isinstance(value, list):
            return side_by_side([(name, self._resolve(name)) for name in value])
        node = self._entry(value) if isinstance(value, str) else value
        if isinstance(value, str) and isinstance(node, Group) and not node:
            self._into.note("left out, as it is an empty group", value)
        if isinstance(node, dict):
            return {key: self._resolve(child) for key, child in node.items()}
        if not isinstance(node, StoredColumn):
            return node
        if node not in self._encoded:
            return self._unstacked(node)
        self._unread.pop(node, None)
        return EncodedFrames(self._unstacked(node), self._into.option("jpeg_order", "rgb"))

    def _unstacked(self, column: StoredColumn) -> StoredColumn:
        column.require_stored(0, column.rows)
        if not (self._is_stacked and column.item.shape):
            return column
        self._stacks.add(column.rows)
        return Unstacked(column)

    def _verdicts(self, name: str) -> Column:
        """Flags, which may also be one lone number for a whole episode."""
        node = self._find(name)
        if isinstance(node, NonColumn) and isinstance(value := node.value(), int | float):
            return InMemory(np.array([value]))
        return self._unstacked(self._column(name))

    def _cuts(self, columns: Columns, rows: int) -> list[Span] | None:
        """None if the arrays are one episode."""
        table, into = self._table, self._into
        key = next((key for key in CUTS if key in table), None)
        column = self._column(table[key]) if key else None
        if self._is_stacked:
            column = self._unstacked(column) if column and key == "ends" else column
            actions = [each for path, each in columns.items() if role_of(path) == "action"]
            count = min(self._stacks, default=0)
            if len(self._stacks) != 1 or (rows == count and not actions[0].item.shape):
                found = f"first axes of {listed(map(str, sorted(self._stacks)))}"
                raise DemoError(f"stacked: expected (episode, time, ...) arrays, found {found}.")
            return stacked_spans(key, column, count, rows // (count or 1))
        if key and column:
            ends = last_rows(key, column, rows)
            if key == "offsets" and rows - 2 in ends[-2:]:
                into.note("offsets leaves a last episode of one step; they must not be last rows")
            if key == "ids" and len(ends) > len(np.unique(column.take(ends)) if rows else ends):
                into.note(RECURRING_IDS, table[key])
            return flagged_spans(into, columns, ends, rows)
        flags = [columns[flag] for flag in FLAGS if flag in columns]
        flags = [flag for flag in flags if flag.rows == rows or flag.rows != 1]
        if "episodes" in table or self._number or not (flags or "max_steps" in into.options):
            return None
        for flag in flags:
            require_rows(into, "the end flag", flag, rows)
        return flagged_spans(into, columns, flagged_rows(flags), rows)

    def _cut(
        self, name: str, columns: Columns, success: Column | None, cuts: list[Span], rows: int
    ) -> list[LazyEpisode]:
        titles = (join(name, f"episode_{number}") for number in range(len(cuts)))
        episodes = [LazyEpisode(self._into.file, title, {}) for title in titles]
        longer = ("obs", "extras", *(role for key in SKIPS for role in self._table[key]))
        for path, column in columns.items():
            role = role_of(path)
            if parts := _parts(column, cuts, rows, role in longer, role in FLAGS):
                for episode, part in zip(episodes, parts, strict=True):
                    episode.columns[path] = part
            elif role == "extras":
                if column is not success or column.rows != len(cuts):
                    self._into.note("left out, as it has no row for each step", path)
            elif cuts or column.rows:
                require_rows(self._into, path, column, rows)
        verdicts = _parts(success, cuts, rows, True, True) if success else []
        for episode, verdict in zip(episodes, verdicts, strict=False):
            episode.success = verdict
        return episodes

    def _align(self, episode: LazyEpisode) -> None:
        """Drop the rows that are no step, and spread a whole episode's flag over its steps."""
        first, last = (self._table[key] for key in SKIPS)
        for path, column in episode.of(*first, *last).items():
            start = min(int(role_of(path) in first), column.rows)
            stop = max(column.rows - (role_of(path) in last), start)
            if path in FLAGS and column.read(stop, column.rows).any():
                self._into.note("skip_last drops a flag that is set; skip_first may be meant", path)
            episode.columns[path] = column.part(start, stop)
        for path, column in episode.of(*FLAGS).items():
            if column.rows == 1 != episode.steps and path not in (*first, *last):
                episode.columns[path] = LastFlag(episode.steps, bool(column.read(0, 1)[0]))

    def _tasks(self, cuts: list[Span], rows: int) -> list[str | None]:
        if not isinstance(name := self._table.get("task", {}), str):
            return [name.get("text") or None] * len(cuts)
        folder, is_attribute, key = name.rpartition("@")
        if isinstance(node := self._find(name), NonColumn):
            value = node.value()
        elif holds_bytes(node) and node.rows * node.cost <= MAX_TEXT_BYTES:  # npz's and Zarr's text
            value = [bytes(row).rstrip(b"\0").decode(errors="replace") for row in node.whole()]
        elif is_attribute and isinstance(owner := self._find(folder), Group):
            value = owner.attributes(key).get(key, self._into.result.metadata.get(key))
        else:
            value = None
        texts = np.array(value, object).ravel().tolist()
        if not texts or not all(isinstance(text, str) for text in texts):
            raise DemoError(f"task: {shown(name)} is not there, or is not text.")
        if len(set(texts)) == 1 or len(texts) == len(cuts):
            return [texts[i % len(texts)] or None for i in range(len(cuts))]
        if len(texts) != rows:
            expected = "one text, or one for each episode or step"
            raise DemoError(f"task: expected {expected}, found {len(texts):,} in {shown(name)}.")
        if any(len(set(texts[start:stop])) > 1 for start, stop in cuts):
            self._into.note("the task changes within an episode, whose last one is kept", name)
        return [texts[max(start, stop - 1)] or None for start, stop in cuts]

    def _find(self, name: str) -> Any:
        return self._group.find(name.replace(NUMBER, self._number or NUMBER))

    def _entry(self, name: str) -> StoredColumn | Group:
        if isinstance(node := self._find(name), StoredColumn | Group):
            return node
        found = "is not there" if node is None else f"is {node.kind}"
        # An accent has two spellings that look alike, so the list could seem to hold this name.
        spelt = "" if name.isascii() else f" (spelt {shown(ascii(name))})"
        raise DemoError(
            f"the mapping names {shown(name)}{spelt}, which {found}. {contents(self._group)}"
        )

    def _column(self, name: str) -> StoredColumn:
        if isinstance(node := self._entry(name), Group):
            raise DemoError(f"the mapping names {shown(name)}, which is a group and not a dataset.")
        node.require_stored(0, node.rows)
        return node


def _parts(
    column: Column, cuts: list[Span], rows: int, may_be_longer: bool, may_be_single: bool
) -> list[Column]:
    """Each episode's rows, if the column has one for each step, or one more, or just one."""
    if column.rows == rows:
        return [column.part(*cut) for cut in cuts]
    if may_be_longer and column.rows == rows + len(cuts):
        return [column.part(start + i, stop + i + 1) for i, (start, stop) in enumerate(cuts)]
    if may_be_single and column.rows == len(cuts):
        values = InMemory(column.whole())
        return [values.part(i, i + 1) for i in range(len(cuts))]
    return []


def side_by_side(named: list[tuple[str, Any]]) -> Column:
    """One vector of several arrays' values."""
    for name, node in named:
        if not isinstance(node, Column) or node.item.dtype == object:
            raise DemoError(f"only arrays of numbers can be joined, and {shown(name)} is not one.")
        if node.rows != named[0][1].rows:
            found = (f"{shown(key)} is {described(each)}" for key, each in (named[0], (name, node)))
            raise DemoError(f"arrays that are joined need equal rows: {', but '.join(found)}.")
    parts = [node for _, node in named]
    sizes = [math.prod(part.item.shape) for part in parts]

    def join_rows(*rows: Array) -> Array:
        return np.hstack([each.reshape(len(each), n) for each, n in zip(rows, sizes, strict=True)])

    dtype = np.result_type(*(part.item.dtype for part in parts))
    return Derived(join_rows, Spec((sum(sizes),), dtype), *parts)
