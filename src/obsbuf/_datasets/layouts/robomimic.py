"""robomimic's `data/demo_N` groups, as also written by MimicGen, LIBERO and raw robosuite."""

import json
from collections import defaultdict
from typing import Any

from obsbuf._datasets.collection import (
    AFTER_ACTION,
    BEFORE_ACTION,
    FRAMES,
    TIMING,
    UPRIGHT,
    UPSIDE_DOWN,
)
from obsbuf._datasets.containers.base import Group, NonColumn
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.layouts.groups import add_group, by_role, check_count, restore_conventions
from obsbuf._datasets.layouts.tasks import file_task
from obsbuf._datasets.text_files import json_object
from obsbuf._steps.columns import FLAGS

NAMES = {"obs": "obs", "next_obs": "next_obs", "action": "actions", "reward": "rewards"}
NAMES |= {"terminated": "dones", "truncated": "truncated"}


def detect(root: Group) -> str | None:
    if not isinstance(data := root.get("data"), Group):
        return None
    known = data.attributes().keys()
    is_unused = not data and (known & {"env_args", "total", "env"} or len(root) == 1)
    if not (data.numbered("demo") or is_unused):
        return None
    is_raw = "env_args" not in known and known & {"env_info", "repository_version"}
    return "robosuite" if is_raw else "robomimic"


def read(root: Group, into: Builder) -> None:
    data = root["data"]
    into.result.metadata = root.attributes() | data.attributes()
    restore_conventions(into)
    if not into.result.conventions:
        _declare_conventions(into)
    splits = _splits(root.find("mask"), data, into)
    task = file_task(into.result.metadata)
    for name in data.numbered("demo"):
        with into.attempt(name):
            group = data.find(name)
            parts = by_role(group, NAMES)
            if isinstance((extras := parts["extras"]).get("extras"), Group):  # as exports have it
                extras |= extras.pop("extras")
            details = {"splits": tuple(splits.get(name, ())), "stated_task": task}
            add_group(into, name, group, parts, "num_samples", **details)
    if not into.findings.faults:
        check_count(into, "total", into.result.metadata.get("total"), into.result.steps)
    if others := data.keys() - data.numbered("demo"):
        into.note("left out, as it is no episode", *sorted(others))
    if list(into.result.typical.of(*FLAGS)) == ["terminated"] and "dones" not in into.options:
        fix = 'for time limits pass dones="truncated" (--dones truncated)'
        into.note(f"dones is read as terminated, though the file does not say what it marks; {fix}")


def _declare_conventions(into: Builder) -> None:
    known = into.result.metadata
    is_opengl = known.get("macros_image_convention") == "opengl"
    into.result.declare(FRAMES, UPSIDE_DOWN if is_opengl else UPRIGHT)
    is_libero = "problem_info" in known and into.result.format == "robomimic"
    into.result.declare(TIMING, AFTER_ACTION if is_libero else BEFORE_ACTION)
    if is_libero:
        into.note("LIBERO sets rewards and dones on each last step, whatever happened")
    kwargs = json_object(known.get("env_args")).get("env_kwargs") or known.get("env_info")
    if controller := json_object(json_object(kwargs).get("controller_configs")):
        kind = [controller.get("type"), controller.get("control_delta", True)]
        into.result.declare("the controller", json.dumps(kind))


def _splits(masks: Any, data: Group, into: Builder) -> dict[str, list[str]]:
    splits = defaultdict(list)
    for split in masks if isinstance(masks, Group) else ():
        names = mask.value() if isinstance(mask := masks.find(split), NonColumn) else None
        for name in dict.fromkeys(map(str, names if isinstance(names, list) else ())):
            splits[name].append(split)
            if name not in data:
                into.note("named in a mask, but not in the file", name)
    return splits
