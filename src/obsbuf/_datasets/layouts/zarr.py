"""Diffusion Policy, DP3 and UMI: `data/KEY` holds every episode end to end, and
`meta/episode_ends` says where each stops."""

import itertools
from typing import Any

import numpy as np

from obsbuf._datasets.columns import Column, Derived
from obsbuf._datasets.containers.base import Group
from obsbuf._datasets.containers.zarr import MISSING
from obsbuf._datasets.errors import listed, shown
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.layouts.ends import common_rows, spans_between
from obsbuf._datasets.layouts.flat import add_spans
from obsbuf._memory.packing import Array, Spec

_ROLES = ("action", "reward", "terminated", "truncated", "next_obs")
_UMI_ACTION = ("eef_pos", "eef_rot_axis_angle", "gripper_width")


def detect(root: Group) -> str | None:
    data, meta = root.get("data"), root.get("meta")
    if not (isinstance(data, Group) and isinstance(meta, Group) and "episode_ends" in meta):
        return None
    return "zarr" if "action" in data or _umi_keys(data) or not data else None


def read(root: Group, into: Builder) -> None:
    store, obs, ends = root.container, dict(root["data"]), root.find("meta/episode_ends")
    if not isinstance(ends, Column):
        raise store.error("meta/episode_ends is not an array of numbers.")
    if ends.rows and any(
        name.startswith("meta/episode_ends ") for name in store.doubts.get(MISSING, ())
    ):
        raise store.error("a chunk of meta/episode_ends is missing. Copy the store again.")
    into.result.metadata = root.attributes() | root["meta"].attributes()
    if others := [f"meta/{key}" for key in root["meta"] if key != "episode_ends"]:
        into.note("left out, as it has no row for each step", *others)
    if others := [key for key in root if key not in ("data", "meta")]:
        into.note("left out, as it is outside data", *others)
    if not (obs or ends.rows):
        return
    parts = {role: obs.pop(role) for role in _ROLES if role in obs}
    if "action" not in parts and (keys := _umi_keys(root["data"])):
        parts["action"] = _joined(root, keys)
        into.note(f"no action is stored, so it is {listed(keys)} joined, as UMI's sampler does")
    columns = into.flatten({"obs": obs, **parts})
    rows = common_rows(into, columns)
    add_spans(into, columns, spans_between(into, "meta/episode_ends", ends, rows))
    if (store.path.parent / "videos").is_dir() and store.path.stem == "replay_buffer":
        outside = "the frames are outside the store, in videos/ beside it, and are not read"
        into.note(f"{outside}; Diffusion Policy's real_data_to_replay_buffer puts them in a store")


def _umi_keys(data: Group) -> list[str]:
    robots = ([f"robot{number}_{part}" for part in _UMI_ACTION] for number in itertools.count())
    whole = itertools.takewhile(lambda keys: all(key in data for key in keys), robots)
    return [key for keys in whole for key in keys]


def _joined(root: Group, keys: list[str]) -> Column:
    parts: list[Any] = [root["data"].find(key) for key in keys]
    for key, part in zip(keys, parts, strict=True):
        if not (isinstance(part, Column) and len(part.item.shape) == 1):
            raise root.container.error(f"data/{shown(key)} does not hold a vector for each step.")
        if part.rows != parts[0].rows:
            found = f"{shown(key)} has {part.rows:,} rows, and {keys[0]} has {parts[0].rows:,}"
            raise root.container.error(f"mismatched lengths: {found}.")
    size = sum(part.item.shape[0] for part in parts)
    dtype = np.result_type(*(part.item.dtype for part in parts))
    return Derived(_side_by_side, Spec((size,), dtype), *parts)


def _side_by_side(*parts: Array) -> Array:
    return np.concatenate(parts, axis=1)
