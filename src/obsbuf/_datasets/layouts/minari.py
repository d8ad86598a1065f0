"""Minari: `<id>/data/main_data.hdf5` with `episode_N` groups, and `metadata.json` beside it.

The container of its Arrow and Parquet storage gives the same tree.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from obsbuf._datasets.containers.base import Group, NonColumn
from obsbuf._datasets.encoded import JPEG_START, EncodedFrames, holds_bytes
from obsbuf._datasets.inputs import MINARI_METADATA
from obsbuf._datasets.layouts.builder import Builder, entry_counter
from obsbuf._datasets.layouts.groups import (
    add_group,
    by_role,
    check_count,
    episode_keys,
    first_column,
    restore_conventions,
)
from obsbuf._datasets.layouts.tasks import as_task, file_task
from obsbuf._datasets.text_files import json_object, read_sidecar

NAMES = {"obs": "observations", "action": "actions", "reward": "rewards"}
NAMES |= {"terminated": "terminations", "truncated": "truncations"}
SPACES = {"obs": "observation_space", "action": "action_space"}


def detect(root: Group) -> str | None:
    keys = episode_keys(root, "episode")
    has_keys = "observations" in keys and "terminations" in keys
    return "minari" if has_keys or root.container.kind == "minari_arrow" else None


def read(root: Group, into: Builder) -> None:
    into.result.metadata = root.attributes()
    if root.container.kind == "hdf5":
        into.result.metadata |= read_sidecar(root.container.path.with_name(MINARI_METADATA)) or {}
    restore_conventions(into)
    spaces = {role: json_object(into.result.metadata.get(key)) for role, key in SPACES.items()}
    task = file_task(into.result.metadata)
    for name in (names := root.numbered("episode")):
        with into.attempt(name):
            parts = by_role(group := root.find(name), NAMES)
            for role, space in spaces.items():
                parts[role] = _decoded(parts[role], space, into, entry_counter())
            success = first_column(group.find("infos/success"), group.find("infos/is_success"))
            mission = group.find("observations/mission")
            stated = partial(_mission, mission) if isinstance(mission, NonColumn) else task
            add_group(into, name, group, parts, "total_steps", success=success, stated_task=stated)
    check_count(into, "total_episodes", into.result.metadata.get("total_episodes"), len(names))
    if not into.findings.faults:
        check_count(into, "total_steps", into.result.metadata.get("total_steps"), into.result.steps)


def _mission(entry: NonColumn) -> str | None:
    """MiniGrid and BabyAI repeat it in every observation."""
    texts = entry.value()
    is_one_text = isinstance(texts, list) and texts and texts.count(texts[0]) == len(texts)
    return as_task(texts[0]) if is_one_text else None


def subspace(space: Any, key: str) -> dict[str, Any]:
    inner = json_object(space).get("subspaces")
    if isinstance(inner, list):
        inner = {str(i): each for i, each in enumerate(inner)}
    return json_object(json_object(inner).get(key))


def _decoded(node: Any, space: dict[str, Any], into: Builder, count: Callable[[], None]) -> Any:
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
    return EncodedFrames(node, into.option("jpeg_order", "rgb")) if is_image else node


def _starts_as_jpeg(column: Any) -> bool:
    return bytes(column.read(0, 1)[0][:3]) == JPEG_START
