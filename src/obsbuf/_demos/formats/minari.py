"""Minari: `<id>/data/main_data.hdf5` with `episode_N` groups, and `metadata.json` beside it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from obsbuf._demos.collection import Collection, entry_counter
from obsbuf._demos.errors import DemoError, shown
from obsbuf._demos.files import read_sidecar
from obsbuf._demos.formats.common import (
    by_role,
    check_count,
    episode_keys,
    json_object,
    last_row,
    lazy_attributes,
)
from obsbuf._demos.formats.robomimic import CONVENTIONS
from obsbuf._demos.jpeg import Jpeg, holds_bytes
from obsbuf._demos.outline import Group, attributes
from obsbuf._errors import brief

DATA, METADATA = "main_data.hdf5", "metadata.json"
NAMES = {"obs": "observations", "action": "actions", "reward": "rewards"}
NAMES |= {"terminated": "terminations", "truncated": "truncations"}
SPACES = {"obs": "observation_space", "action": "action_space"}


def data_file(folder: Path) -> Path | None:
    """The HDF5 file of a dataset's folder, or None if it is some other folder."""
    for data in (folder / "data", folder):
        if (data / DATA).exists():
            return data / DATA
    if kind := (read_sidecar(folder / "data" / METADATA) or {}).get("data_format"):
        found = f"{DATA} is missing" if kind == "hdf5" else f"its data_format is {brief(kind)}"
        raise DemoError(f"{shown(folder)}: expected a Minari dataset in HDF5, but {found}.")
    return None


def detect(root: Group) -> str | None:
    keys = episode_keys(root, "episode")
    return "minari" if "observations" in keys and "terminations" in keys else None


def read(root: Group, into: Collection) -> None:
    into.metadata = root.attributes() | (read_sidecar(root.place.path.with_name(METADATA)) or {})
    carried = json_object(into.metadata.pop(CONVENTIONS, None))
    into.conventions = {key: str(value) for key, value in carried.items()}
    spaces = {role: json_object(into.metadata.get(key)) for role, key in SPACES.items()}
    for name in (names := root.numbered("episode")):
        with into.attempt(name):
            parts = by_role(group := root.find(name), **NAMES)
            for role, space in spaces.items():
                parts[role] = _decoded(parts[role], space, into, entry_counter())
            stated = attributes(group.place, group.name, ("total_steps", "success"))
            success: Any = last_row(group.find("infos/success"), group.find("infos/is_success"))
            success = bool(stated["success"]) if stated.get("success") in (0, 1) else success
            episode = into.add(name, parts, metadata=lazy_attributes(group), success=success)
            check_count(into, "total_steps", stated.get("total_steps"), episode.steps, name)
    check_count(into, "total_episodes", into.metadata.get("total_episodes"), len(names))
    if not into.faults:
        check_count(into, "total_steps", into.metadata.get("total_steps"), into.steps)


def subspace(space: Any, key: str) -> dict[str, Any]:
    inner = json_object(space).get("subspaces")
    if isinstance(inner, list):
        inner = {str(i): each for i, each in enumerate(inner)}
    return json_object(json_object(inner).get(key))


def _decoded(node: Any, space: dict[str, Any], into: Collection, count: Callable[[], None]) -> Any:
    count()
    if isinstance(node, Group):
        keys = {str(i): f"_index_{i}" for i in range(len(node))}
        is_tuple = bool(node) and node.keys() == set(keys.values())
        children = {
            key: _decoded(node[name], subspace(space, key), into, count)
            for key, name in (keys if is_tuple else {key: key for key in node}).items()
        }
        return tuple(children.values()) if is_tuple else children
    if not holds_bytes(node) or not node.rows:
        return node
    shape = space.get("shape")
    is_image = len(shape) > 1 if isinstance(shape, list) else _starts_as_jpeg(node)
    return Jpeg(node, into.option("jpeg_order", "rgb")) if is_image else node


def _starts_as_jpeg(column: Any) -> bool:
    return bytes(column.read(0, 1)[0][:3]) == b"\xff\xd8\xff"
