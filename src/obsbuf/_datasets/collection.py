"""What readers make of a file, and everything else works on: episodes of named columns.

A column's path starts with its role: one of `ROLES`. `obs/agent/qpos` and `reward` are paths.
"""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from obsbuf._contract import serial
from obsbuf._contract.field import Field
from obsbuf._contract.schema import Schema
from obsbuf._contract.tree import MAX_FIELDS, Node, fields_of, join
from obsbuf._datasets.columns import Chained, Column, Derived
from obsbuf._datasets.errors import DemoError, listed, shown
from obsbuf._datasets.options import Options
from obsbuf._errors import brief
from obsbuf._memory.packing import Array, Spec

FLAGS = ("terminated", "truncated")
SCALARS = ("reward", *FLAGS)  # the roles that are one column, and never a nest
ROLES = ("obs", "action", "reward", "next_obs", *FLAGS, "extras")
FLAG = Spec((), np.dtype(bool))

# Conventions and their values. Files store these texts.
FRAMES, UPRIGHT, UPSIDE_DOWN = "the way up of frames", "upright", "upside down"
TIMING = "the timing of observations"
BEFORE_ACTION, AFTER_ACTION = "before the action", "after the action"
JOINING = "the order of the parts of"  # starts the name of one

UNSEEN_FLAGS = (
    '"last" sets a flag on steps that have no stored successor;'
    " drop_last=True (--drop-last) sets it on the steps before them"
)

Columns = dict[str, Column]


@functools.lru_cache(MAX_FIELDS)  # it is asked for each column of each episode
def role_of(path: str) -> str:
    return path.partition("/")[0]


@dataclass(slots=True, eq=False)
class Recording:
    """An episode that has not been read."""

    file: str
    name: str
    columns: Columns
    metadata: Callable[[], dict[str, Any]] = dict
    success: bool | Column | None = None
    """A column says so in its last row."""
    splits: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return shown(self.name if self.name == self.file else f"{self.file}:{self.name}")

    @property
    def steps(self) -> int:
        return self.rows("action")

    @property
    def has_successors(self) -> bool:
        """Whether the observation after the last step is stored."""
        return self.rows("obs") > self.steps or self.rows("next_obs") > 0

    @property
    def lacks_last_obs(self) -> bool:
        """Whether the last step is no transition. Without any observations, every step is one."""
        return bool(self.of("obs")) and not self.has_successors

    def rows(self, role: str) -> int:
        for path, column in self.columns.items():
            if role_of(path) == role:
                return column.rows
        return 0

    def of(self, *roles: str) -> Columns:
        return {path: column for path, column in self.columns.items() if role_of(path) in roles}

    def succeeded(self) -> bool | None:
        """None if the file does not say, or says something that is neither 0 nor 1."""
        if not isinstance(self.success, Column):
            return self.success
        if not (rows := self.success.rows):
            return False
        last = self.success.read(rows - 1, rows)
        is_flag = last.dtype != object and np.array_equal(last, last.astype(bool))
        return bool(last.all()) if is_flag else None

    def paired(self) -> "Recording":
        """With T rows of `obs`, and T of `next_obs` where there were T + 1."""
        obs, steps, columns = self.of("obs"), self.steps, dict(self.columns)
        if any(column.rows != steps + 1 for column in obs.values()):
            return self
        for path, column in obs.items():
            columns[path] = column.part(0, steps)
            columns.setdefault(f"next_{path}", column.part(1, steps + 1))
        return replace(self, columns=columns)

    def chained(self) -> "Recording":
        """The other way round. If that would lose data, reading raises `NotRepeatedError`."""
        columns = dict(self.columns)
        for path, column in self.of("obs").items():
            if (later := columns.pop(f"next_{path}", None)) and later.rows:
                columns[path] = Chained(f"{self.name}/{path}", column, later)
        return replace(self, columns=columns)


class Fault(NamedTuple):
    """Why an episode, or a whole file, cannot be used."""

    title: str
    reason: str
    is_of_length: bool = False


@dataclass(eq=False)
class Collection:
    format: str = ""
    file: str = ""
    options: Options = field(default_factory=Options)
    episodes: list[Recording] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    conventions: dict[str, str] = field(default_factory=dict)
    """What equal shapes do not show, and must agree for episodes to be mixed."""
    declared: dict[str, Node] = field(default_factory=dict)
    """The schemas of `obs` and `action`, where they are known and not inferred."""
    tuples: set[str] = field(default_factory=set)
    """The paths whose children are a tuple's items, and not a dict's."""
    faults: list[Fault] = field(default_factory=list)
    notes: dict[str, dict[str, None]] = field(default_factory=dict)
    """Warnings, each with the names that it concerns."""
    used: set[str] = field(default_factory=set)
    """Of the options that only some files have a use for, those that had one."""
    ignored: list[str] = field(default_factory=list)
    """The warnings that something which the user gave had no effect."""

    @property
    def steps(self) -> int:
        return sum(episode.steps for episode in self.episodes)

    @property
    def warnings(self) -> list[str]:
        notes = (f"{text}: {listed(each)}" if each else text for text, each in self.notes.items())
        return [*self.ignored, *notes]

    @property
    def skipped(self) -> list[str]:
        return [f"{fault.title}: {fault.reason}" for fault in self.faults]

    @property
    def model(self) -> Recording:
        """An episode like every other, once they are known to agree."""
        first = self.episodes[0] if self.episodes else Recording("", "", {})
        return next((episode for episode in self.episodes if episode.steps), first)

    @property
    def examples(self) -> Columns:
        """A column for each path that any episode has."""
        return {path: column for each in self.episodes for path, column in each.columns.items()}

    def schemas_as_json(self) -> dict[str, Any]:
        trees = {role: self.tree(role) for role in ("obs", "action")}
        return {role: json.loads(serial.dumps(tree)) for role, tree in trees.items() if tree}

    def tree(self, role: str) -> Node | None:
        if not (columns := self.model.of(role)):
            return None
        if tree := self.declared.get(role):  # which may be that of an input that was skipped
            items = {join(role, path): (f.shape, f.dtype) for path, f in fields_of(tree).items()}
            if items == {path: column.item for path, column in columns.items()}:
                return tree
        return inferred(role, columns, self.tuples)

    def option(self, name: str, default: Any = None) -> Any:
        """For options that only some files have a use for."""
        self.used.add(name)
        return self.options.get(name, default)

    def note(self, text: str, *names: str) -> None:
        self.notes.setdefault(text, {}).update(dict.fromkeys(names))

    def declare(self, convention: str, value: str, where: str = "") -> None:
        if (known := self.conventions.setdefault(convention, value)) != value:
            raise DemoError(
                f"{where}{shown(convention)} is {brief(value)}, but {brief(known)} before it."
                " Episodes whose conventions differ cannot be mixed"
                + (": open or convert them separately." if where else ".")
                + " Or list the parts one by one in fields= (--field NAME=A,B)."
                * convention.startswith(JOINING)
            )

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """A `DemoError` in the block marks one episode as bad."""
        try:
            yield
        except DemoError as error:
            self.faults.append(Fault(Recording(self.file, name, {}).title, str(error)))

    def add(self, name: str, parts: Mapping[str, Any], **details: Any) -> Recording:
        """Add an episode, given a column or a nest of them for each role that it has."""
        episode = Recording(self.file, name, self.flatten(parts), **details)
        self.episodes.append(episode)
        return episode

    def flatten(self, parts: Mapping[str, Any]) -> Columns:
        columns: Columns = {}
        count = entry_counter()

        def visit(node: Any, path: str) -> None:
            count()
            if isinstance(node, DemoError):
                raise DemoError(*node.args)
            if type(node) is tuple:
                self.tuples.add(path)
                node = dict(enumerate(node))
            if isinstance(node, Mapping):
                for key, child in node.items():
                    visit(child, join(path, str(key)))
            elif isinstance(node, Column) and node.item.dtype != object:
                columns[_shared(path)] = per_step(path, node) if role_of(path) in SCALARS else node
            elif node is not None:
                kind = getattr(node, "kind", "bytes of varying length")
                self.note(f"left out, as it is {kind}", path)

        visit(parts, "")
        return columns


_shared = functools.lru_cache(MAX_FIELDS)(str)  # one copy of a path for all episodes


def entry_counter() -> Callable[[], None]:
    """To call for each entry of an episode. Links can give a small file any number of them."""
    counter = itertools.count(1)

    def count() -> None:
        if next(counter) > MAX_FIELDS:
            raise DemoError(f"it has more than {MAX_FIELDS:,} entries.")

    return count


def per_step(role: str, column: Column) -> Column:
    """Rewards without an axis of size 1, and flags as bools."""
    shape, dtype = column.item
    if role not in SCALARS or (role in FLAGS and shape not in ((), (1,))):
        raise DemoError(
            f"{shown(role)}: expected one value for each step, found a nest or {shape}."
        )
    if dtype.kind == "O":
        raise DemoError(f"{shown(role)}: expected numbers, found bytes of varying length.")
    if role in FLAGS:
        return column if column.item == FLAG else Derived(_as_flags, FLAG, column)
    return Derived(np.ravel, Spec((), dtype), column) if shape == (1,) else column


def timeouts(ends: Column, terminations: Column) -> Column:
    """`truncated`, where a file flags every end."""
    flags = per_step("truncated", ends), per_step("terminated", terminations)
    return Derived(np.greater, FLAG, *flags)


def _as_flags(values: Array) -> Array:
    flags = values.astype(bool)
    if len(odd := values[flags != values]):
        raise DemoError(f"An end flag is {odd[0]}, which is neither 0 nor 1.")
    return flags.ravel()


def nested(leaves: Mapping[str, Any], tuples: Container[str] = ()) -> Any:
    """Leaves by path, in dicts, or in tuples at those paths."""
    root: dict[str, Any] = {}
    for path, leaf in leaves.items():
        *parents, key = path.split("/")
        node = root
        for parent in parents:
            node = node.setdefault(parent, {}) if isinstance(node, dict) else node
        if not isinstance(node, dict) or key in node:
            raise DemoError(f"{shown(path)} is both a field and a group of fields. Rename one.")
        node[key] = leaf

    def finish(node: Any, path: str) -> Any:
        if not isinstance(node, dict):
            return node
        children = {key: finish(child, join(path, key)) for key, child in node.items()}
        is_tuple = path in tuples and list(node) == list(map(str, range(len(node))))
        return tuple(children.values()) if is_tuple else children

    return finish(root, "")


def inferred(role: str, columns: Columns, tuples: Container[str] = ()) -> Node:
    """The schema of the columns that have this role."""
    fields = {path: _field_for(c.item) for path, c in columns.items() if role_of(path) == role}
    return Schema(nested(fields, tuples)[role])._tree


@functools.lru_cache(MAX_FIELDS)
def _field_for(item: Spec) -> Field:
    """With its axes named if it is an image that has one reading."""
    return Schema.of(np.broadcast_to(np.zeros((), item.dtype), item.shape)).fields[""]
