"""ManiSkill 2 and 3: `traj_N` groups, with a JSON file of the same stem beside them."""

from typing import Any

from obsbuf._datasets.containers.base import Group
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.layouts.groups import by_role, check_count, episode_keys, first_column
from obsbuf._datasets.text_files import SIDECAR_ADVICE, json_object, read_sidecar

_NAMES = {"obs": "obs", "action": "actions", "reward": "rewards"}
_NAMES |= {"terminated": "terminated", "truncated": "truncated"}


def detect(root: Group) -> str | None:
    keys = episode_keys(root, "traj")
    if "terminated" in keys:
        return "maniskill3"
    return "maniskill2" if "actions" in keys and "success" in keys else None


def read(root: Group, into: Builder) -> None:
    path = root.container.path.with_suffix(".json")
    if (sidecar := read_sidecar(path)) is None:
        into.note("no sidecar, so the env and the control mode are unknown", path.name)
    into.result.metadata = {
        key: value for key, value in (sidecar or {}).items() if key != "episodes"
    }
    entries = {} if sidecar is None else _by_name(sidecar.get("episodes", []), shown(path))
    kwargs = json_object(json_object(into.result.metadata.get("env_info")).get("env_kwargs"))
    for name in root.numbered("traj"):
        if (entry := entries.pop(name, {})) == {} and sidecar is not None:
            into.note("not in the sidecar", name)
        with into.attempt(name):
            if mode := entry.get("control_mode") or kwargs.get("control_mode"):
                into.result.declare("the control mode", str(mode))
            group = root.find(name)
            success = first_column(group.get("success")) or _stated_success(entry)
            episode = into.add(name, by_role(group, _NAMES), metadata=entry.copy, success=success)
            check_count(into, "elapsed_steps", entry.get("elapsed_steps"), episode.steps, name)
    if entries:
        into.note("in the sidecar, but not in the file", *entries)


def _by_name(episodes: Any, path: str) -> dict[str, dict[str, Any]]:
    if not isinstance(episodes, list):
        raise DemoError(f'{path}: expected a list of "episodes". {SIDECAR_ADVICE}')
    entries = {}
    for entry in episodes:
        number = entry.get("episode_id") if isinstance(entry, dict) else None
        if isinstance(number, float) and number.is_integer():
            number = int(number)
        name = f"traj_{number}"
        if number is None or name in entries:
            raise DemoError(f'{path}: each episode needs its own "episode_id". {SIDECAR_ADVICE}')
        entries[name] = entry
    return entries


def _stated_success(entry: dict[str, Any]) -> bool | None:
    stated = entry.get("success", json_object(entry.get("info")).get("success"))
    return bool(stated) if stated in (True, False) else None
