"""LeRobot: gives each feature of an episode its role."""

import functools
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from obsbuf._datasets.columns import Column, Derived
from obsbuf._datasets.containers.base import Group, StoredColumn, natural
from obsbuf._datasets.containers.lerobot import LeRobotFolder
from obsbuf._datasets.containers.lerobot_info import Info
from obsbuf._datasets.encoded import EncodedFrames
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.layouts.groups import check_count, first_column, restore_conventions
from obsbuf._datasets.roles import timeouts
from obsbuf._memory.packing import Array, Spec

_ROLES = {"next.reward": "reward", "next.terminated": "terminated", "next.truncated": "truncated"}
_DONE = "next.done"
_DEPTH_KEYS = ("video.depth_min", "video.depth_max", "video.shift", "video.use_log")
_DEPTH_CODES = 1 << 12


def detect(root: Group) -> str:
    return "lerobot"


def read(root: Group, into: Builder) -> None:
    folder = cast(LeRobotFolder, root.container)
    into.result.metadata, info = root.attributes(), folder.info
    restore_conventions(into)
    decode, splits, count = _Decoding(folder, into), info.splits(), len(root)
    for name in sorted(root, key=natural):
        with into.attempt(name):
            group, index = root.find(name), int(name.removeprefix("episode_"))
            del root[name]  # whose memory the episode can then use
            into.add(
                name,
                _by_role({key: decode(key, node) for key, node in group.items()}),
                metadata=group.lazy_attributes(),
                success=first_column(group.get("next.success")),
                splits=tuple(split for split, span in splits.items() if index in span),
                stated_task=folder.tasks.pop(name, None) or None,
                source=folder.sources.pop(name, None),
            )
    outside = [episode.name for episode in into.result.episodes if not episode.splits]
    if outside and into.options.get("split") is not None:
        into.note("in none of the splits of info.json, which may be stale", *outside)
    check_count(into, "total_episodes", info.document.get("total_episodes"), count)
    if not into.findings.faults:
        check_count(into, "total_frames", info.document.get("total_frames"), into.result.steps)


def _by_role(features: dict[str, Any]) -> dict[str, Any]:
    done = features.pop(_DONE) if isinstance(features.get(_DONE), Column) else None
    parts = dict(zip(_paths(tuple(features)), features.values(), strict=True))
    terminated, truncated = (first_column(parts.get(f)) for f in ("terminated", "truncated"))
    if done and not terminated:
        parts["terminated"] = timeouts(done, truncated) if truncated else done
    elif done and terminated and not truncated:
        parts["truncated"] = timeouts(done, terminated)
    return parts


@functools.lru_cache(16)
def _paths(keys: tuple[str, ...]) -> list[str]:
    """Dots part the levels, except after the name of another feature, which cannot be a group."""
    paths, known = [], set(keys)
    for key in keys:
        first, *others = words = key.replace("/", ".").split(".")
        role = {"observation": "obs", "action": "action"}.get(first, "extras")
        if role == "extras" or (others and first in known):
            role, others = "extras", words
        skipped = len(words) - len(others)
        clashes = (i for i in range(1, len(others)) if ".".join(words[: skipped + i]) in known)
        depth = next(clashes, len(others)) - 1
        levels = [*others[:depth], ".".join(others[depth:])] if others else []
        paths.append(_ROLES.get(key) or "/".join([role, *filter(None, levels)]))
    if len(set(paths)) < len(paths):
        twice = next(path for path in paths if paths.count(path) > 1)
        raise DemoError(f"two of its features would both be {shown(twice)}. Rename one.")
    return paths


class _Decoding:
    """Makes frames of stored images, and metres of depth video."""

    def __init__(self, folder: LeRobotFolder, into: Builder) -> None:
        self._folder, self._into, self._items = folder, into, dict[str, Spec]()
        info = folder.info
        self._depths = {key: _to_metres(info, key) for key in info.videos if info.is_depth(key)}

    def __call__(self, key: str, node: Any) -> Any:
        if not isinstance(node, StoredColumn):
            return node
        if key in self._depths:
            return self._depth(key, node)
        feature = self._folder.info.features.get(key, {})
        if node.item.dtype != object or feature.get("dtype", "image") != "image":
            return node
        # Only the first episode's first frame is read now. The others must be like it.
        frames = EncodedFrames(node, self._into.option("jpeg_order", "rgb"), self._items.get(key))
        if node.rows and key not in self._items:
            self._items[key] = frames.item
            self._folder.note_if_misdeclared(key, frames.item, is_frame=True)
        return frames

    def _depth(self, key: str, codes: Column) -> Column | None:
        if to_metres := self._depths[key]:
            return Derived(to_metres, Spec(codes.item.shape, np.dtype(np.float32)), codes)
        if self._into.options.get("fields"):
            self._into.note("left out, as it is depth video of an unknown scale", key)
            return None
        raise DemoError(
            f"{shown(key)} is depth video, and info.json does not give its scale"
            f" ({', '.join(_DEPTH_KEYS)}). Add that, or name the other fields in fields= (--field)."
        )


def _to_metres(info: Info, key: str) -> Callable[[Array], Array] | None:
    """The codes are evenly spaced between two depths, or between the logarithms of those."""
    *bounds, is_log = map(info.video_info(key).get, _DEPTH_KEYS)
    are_numbers = all(type(each) in (int, float) and abs(each) < 1e30 for each in bounds)  # type: ignore[arg-type]
    if not (are_numbers and isinstance(is_log, bool)):
        return None
    near, far, shift = cast(list[float], bounds)
    if near >= far or (is_log and near + shift <= 0):
        return None
    spacing = np.geomspace if is_log else np.linspace
    metres = spacing(near + shift, far + shift, _DEPTH_CODES) - shift
    return functools.partial(np.take, metres.astype(np.float32), mode="clip")
