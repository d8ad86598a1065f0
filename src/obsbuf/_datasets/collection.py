"""What layouts make of a file, and everything else works on: episodes and what they share."""

import functools
import json
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from obsbuf._contract import serial
from obsbuf._contract.field import Field
from obsbuf._contract.nests import from_paths
from obsbuf._contract.schema import Schema
from obsbuf._contract.tree import MAX_FIELDS, Node, fields_of, join
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.findings import Findings
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._datasets.roles import Columns, role_of
from obsbuf._datasets.text_files import json_object, json_value
from obsbuf._errors import StructureError, brief
from obsbuf._memory.packing import Spec

# Conventions and their values. Files store these texts.
FRAMES, UPRIGHT, UPSIDE_DOWN = "the way up of frames", "upright", "upside down"
TIMING = "the timing of observations"
BEFORE_ACTION, AFTER_ACTION = "before the action", "after the action"
ORIGINAL = "the original format"
JOINING = "the order of the parts of"  # starts the name of one


@dataclass(eq=False)
class Collection:
    format: str = ""
    file: str = ""
    episodes: list[LazyEpisode] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    conventions: dict[str, str] = field(default_factory=dict)
    """What equal shapes do not show, and must agree for episodes to be mixed."""
    declared: dict[str, Node] = field(default_factory=dict)
    """The schemas of `obs` and `action`, where they are known and not inferred."""
    tuples: set[str] = field(default_factory=set)
    """The paths whose children are a tuple's items, and not a dict's."""
    findings: Findings = field(default_factory=Findings)

    @property
    def steps(self) -> int:
        return sum(episode.steps for episode in self.episodes)

    @property
    def typical(self) -> LazyEpisode:
        """An episode like every other, once they are known to agree."""
        first = self.episodes[0] if self.episodes else LazyEpisode("", "", {})
        return next((episode for episode in self.episodes if episode.steps), first)

    @property
    def column_per_path(self) -> Columns:
        """A column for each path that any episode has."""
        return {path: column for each in self.episodes for path, column in each.columns.items()}

    def schemas_as_json(self) -> dict[str, Any]:
        trees = {role: self.tree(role) for role in ("obs", "action")}
        return {role: json.loads(serial.dumps(tree)) for role, tree in trees.items() if tree}

    def tree(self, role: str) -> Node | None:
        if not (columns := self.typical.of(role)):
            return None
        if tree := self.declared.get(role):  # which may be that of an input that was skipped
            items = {join(role, path): (f.shape, f.dtype) for path, f in fields_of(tree).items()}
            if items == {path: column.item for path, column in columns.items()}:
                return tree
        return inferred(role, columns, self.tuples)

    def declare(self, convention: str, value: str, where: str = "") -> None:
        if (known := self.conventions.setdefault(convention, value)) != value:
            raise DemoError(
                f"{where}{shown(convention)} is {brief(value)}, but {brief(known)} before it."
                " Episodes whose conventions differ cannot be mixed"
                + (": open or convert them separately." if where else ".")
                + " Or list the parts one by one in fields= (--field NAME=A,B)."
                * convention.startswith(JOINING)
            )


def with_inputs(metadata: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A file's metadata, and that of each input which was merged into it."""
    found = [metadata]
    for each in found:
        if isinstance(inputs := json_value(each.get("inputs")), list):
            entries = map(json_object, inputs)
            found += [json_object(entry["metadata"]) for entry in entries if "metadata" in entry]
    return found


def nested(leaves: Mapping[str, Any], tuples: Container[str] = ()) -> Any:
    try:
        return from_paths(leaves, tuples)
    except StructureError as error:
        clash = f"{shown(error.path)} is both a field and a group of fields"
        raise DemoError(f"{clash}. Rename one.") from None


def inferred(role: str, columns: Columns, tuples: Container[str] = ()) -> Node:
    """The schema of the columns that have this role."""
    fields = {path: _field_for(c.item) for path, c in columns.items() if role_of(path) == role}
    return Schema(nested(fields, tuples)[role])._tree


@functools.lru_cache(MAX_FIELDS)
def _field_for(item: Spec) -> Field:
    """With its axes named if it is an image that has one reading."""
    return Schema.of(np.broadcast_to(np.zeros((), item.dtype), item.shape)).fields[""]
