"""Minari's Arrow and Parquet storage, as the tree that its HDF5 storage has."""

import re
from typing import Any

from obsbuf._datasets.containers.base import Group, attempt
from obsbuf._datasets.containers.folder import Folder
from obsbuf._datasets.errors import DemoError, needing, shown
from obsbuf._datasets.text_files import json_object, read_sidecar
from obsbuf._errors import brief

with needing("minari", "Reading Minari's Arrow or Parquet storage"):
    from obsbuf._datasets.containers.parquet import ArrowFile, ParquetFile, TableColumn

_PADDED = ("actions", "rewards", "terminations", "truncations")  # with a last row of zeros
_SPACES = {"observations": "observation_space", "actions": "action_space"}
_TABLES = {"part-0.arrow": ArrowFile, "part-0.parquet": ParquetFile}


class MinariFolder(Folder):
    kind = "minari_arrow"

    def read_tree(self, *, allow_external: bool) -> Group:
        self.allow_external = allow_external
        self._data = "data/" if self.has("data/0") else ""
        self._attributes = {"": self._sidecar(self._data)}
        spaces = {key: json_object(self._attributes[""].get(at)) for key, at in _SPACES.items()}
        if not all(spaces.values()):
            missing = f"{self._data}metadata.json does not give the spaces, and so the shapes"
            raise self.error(f"{missing} of observations and actions. Copy it again.")
        root = Group(self, "")
        names = [path.name for path in (self.path / self._data).glob("[0-9]*")]
        for number in sorted(int(n) for n in names if re.fullmatch("0|[1-9][0-9]{0,17}", n)):
            name = f"episode_{number}"
            root[name] = attempt(self._episode, name, f"{self._data}{number}/", spaces)
        self.record_stamp()
        return root

    def attributes(self, name: str, *only: str) -> dict[str, Any]:
        return dict(self._attributes.get(name, {}))

    def _sidecar(self, folder: str) -> dict[str, Any]:
        name = f"{folder}metadata.json"
        return (self.has(name) and read_sidecar(self.text_file(name))) or {}

    def _episode(self, name: str, folder: str, spaces: dict[str, Any]) -> Group:
        parts = sorted(path.name for path in (self.path / folder).glob("part-*"))
        if len(parts) != 1 or parts[0] not in _TABLES:
            expected = " or ".join(_TABLES)
            raise self.error(f"expected {expected} alone in {folder}, found {brief(parts)}.")
        table = _TABLES[parts[0]](self.file(folder + parts[0]))
        self._attributes[name] = stated = dict(sorted(self._sidecar(folder).items()))
        if stated.get("total_steps", steps := table.rows - 1) != steps or steps < 0:
            said = f"its metadata.json says {brief(stated.get('total_steps'))} steps"
            raise table.file.error(f"has {table.rows:,} rows, one more than its steps, but {said}.")
        episode = Group(self, name)
        for path, leaf in sorted(table.leaves.items()):
            group, key, space = episode, path[0], spaces.get(path[0], {})
            for inner in path[1:]:
                group = group.setdefault(key, Group(self, f"{group.name}/{key}"))
                key, space = _subspace(space, inner)
            rows = steps if path[0] in _PADDED else table.rows
            group[key] = entry = table.entry(leaf, group.name, key, 0, rows)
            if isinstance(entry, TableColumn) and entry.item.dtype != object:
                shape = _shape(space, leaf.stated_shape, f"{group.name}/{key}")
                entry.unflatten(entry.item.shape if shape is None else shape)
        return episode


def _subspace(space: dict[str, Any], key: str) -> tuple[str, dict[str, Any]]:
    """The name that HDF5 storage gives a member, and its space."""
    if isinstance(inner := space.get("subspaces"), list):
        members = {str(i): each for i, each in enumerate(inner)}
        return f"_index_{key}", json_object(members.get(key))
    return key, json_object(json_object(inner).get(key))


def _shape(space: dict[str, Any], stated: str | None, name: str) -> tuple[int, ...] | None:
    """Every array is stored flat. An info has its shape beside it."""
    shape: Any = space.get("shape")
    if space.get("type") == "MultiBinary":
        shape = n if isinstance(n := space.get("n"), list) else [n]
    elif space.get("type") == "MultiDiscrete":
        shape, sizes = [], space.get("nvec")
        while isinstance(sizes, list) and sizes:
            shape, sizes = [*shape, len(sizes)], sizes[0]
    elif stated is not None:
        lengths = filter(None, stated.split(","))
        shape = [int(n) if re.fullmatch("[0-9]{1,18}", n) else n for n in lengths]
    if shape is None:
        return None
    if not isinstance(shape, list) or not all(type(n) is int and n >= 0 for n in shape):
        raise DemoError(f"{shown(name)}: expected a shape in the metadata, found {brief(shape)}.")
    return tuple(shape)
