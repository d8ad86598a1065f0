"""robomimic's `data/demo_N` groups, as also written by MimicGen, LIBERO and raw robosuite."""

import json
from collections import defaultdict
from typing import Any

from obsbuf._demos.adjusting import AFTER_ACTION, FRAMES, TIMING, UPSIDE_DOWN
from obsbuf._demos.collection import Collection
from obsbuf._demos.formats.common import by_role, check_count, json_object, lazy_attributes
from obsbuf._demos.outline import Group, Other, attributes

CONVENTIONS = "obsbuf_conventions"  # an attribute of exports
NAMES = {"obs": "obs", "next_obs": "next_obs", "action": "actions", "reward": "rewards"}
NAMES |= {"terminated": "dones", "truncated": "truncated"}


def detect(root: Group) -> str | None:
    if not isinstance(data := root.get("data"), Group):
        return None
    known = data.attributes().keys()
    if not data.numbered("demo") and (
        data or not (known & {"env_args", "total", "env"} or len(root) == 1)
    ):
        return None
    is_raw = "env_args" not in known and known & {"env_info", "repository_version"}
    return "robosuite" if is_raw else "robomimic"


def read(root: Group, into: Collection) -> None:
    data = root["data"]
    into.metadata = root.attributes() | data.attributes()
    _declare_conventions(into)
    splits = _splits(root.find("mask"), data, into)
    for name in data.numbered("demo"):
        with into.attempt(name):
            group = data.find(name)
            parts = by_role(group, **NAMES)
            if isinstance(carried := parts["extras"].get("extras"), Group):
                parts["extras"] |= carried
                del parts["extras"]["extras"]
            stated = attributes(group.place, group.name, ("num_samples", "success"))
            success = bool(stated["success"]) if stated.get("success") in (True, False) else None
            details = {"success": success, "splits": tuple(splits[name])}
            episode = into.add(name, parts, metadata=lazy_attributes(group), **details)
            check_count(into, "num_samples", stated.get("num_samples"), episode.steps, name)
    if not into.faults:
        check_count(into, "total", into.metadata.get("total"), into.steps)
    if others := data.keys() - data.numbered("demo"):
        into.note("left out, as it is no episode", *sorted(others))
    if (
        into.model.of("terminated")
        and not into.model.of("truncated")
        and "dones" not in into.options
    ):
        fix = 'for time limits pass dones="truncated" (--dones truncated)'
        into.note(f"dones is read as terminated, though the file does not say what it marks; {fix}")


def _declare_conventions(into: Collection) -> None:
    known = into.metadata
    if carried := json_object(known.pop(CONVENTIONS, None)):
        into.conventions = {key: str(value) for key, value in carried.items()}
        return
    is_opengl = known.get("macros_image_convention") == "opengl"
    into.declare(FRAMES, UPSIDE_DOWN if is_opengl else "upright")
    is_libero = "problem_info" in known and into.format == "robomimic"
    into.declare(TIMING, AFTER_ACTION if is_libero else "before the action")
    if is_libero:
        into.note("LIBERO sets rewards and dones on each last step, whatever happened")
    kwargs = json_object(known.get("env_args")).get("env_kwargs") or known.get("env_info")
    if controller := json_object(json_object(kwargs).get("controller_configs")):
        into.declare(
            "the controller",
            json.dumps([controller.get("type"), controller.get("control_delta", True)]),
        )


def _splits(masks: Any, data: Group, into: Collection) -> dict[str, list[str]]:
    splits = defaultdict(list)
    for split in masks if isinstance(masks, Group) else ():
        names = mask.value() if isinstance(mask := masks.find(split), Other) else None
        for name in dict.fromkeys(map(str, names if isinstance(names, list) else ())):
            splits[name].append(split)
            if name not in data:
                into.note("named in a mask, but not in the file", name)
    return splits
