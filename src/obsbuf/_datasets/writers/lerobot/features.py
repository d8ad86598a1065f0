"""Decides which LeRobot feature each column becomes, and notes what is changed or left out."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from obsbuf._contract.tree import fields_of, join
from obsbuf._datasets.collection import Collection
from obsbuf._datasets.columns import Column, Derived, InMemory
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.frames import channel_axis
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._datasets.mp4 import CODEC, PIXEL_FORMAT
from obsbuf._datasets.options import spelled
from obsbuf._datasets.roles import FLAG, role_of
from obsbuf._datasets.text_files import json_object
from obsbuf._memory.packing import Array, Spec
from obsbuf._steps.columns import FLAGS

COUNTERS = {
    "timestamp": "float32",
    **dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), "int64"),
}
_DONE, _SUCCESS = "next.done", "next.success"
_TAKEN = (*COUNTERS, "task", _DONE, "next.reward", *(f"next.{name}" for name in FLAGS))
_LEAST_VIDEO_SIDE = 32  # a smaller frame is most often a grid of symbols, which loss would ruin
_MOST_AXES, _MOST_JOINED_CAMERAS = 5, 8
_RENAME = "Rename it with fields= (--field NAME=SOURCE), or convert to the obsbuf format."


@dataclass(frozen=True)
class Feature:
    key: str
    path: str
    """Of the column that it comes from."""
    item: Spec
    kind: Literal["array", "image", "video"] = "array"
    axis: int = 2
    """Of a camera's channels in that column, and the first of them that is this feature's."""
    channel: int = 0

    def rows_from(self, rows: Array) -> Array:
        if self.kind == "array":
            return rows.reshape(len(rows), *self.item.shape)
        rows = rows[..., None] if rows.ndim == 3 else np.moveaxis(rows, self.axis + 1, -1)
        rows = rows[..., self.channel : self.channel + 3]
        return np.broadcast_to(rows, (len(rows), *self.item.shape))

    def described(self, fps: float, known: dict[str, Any]) -> dict[str, Any]:
        """Its entry in `info.json`. The `known` one, if it fits, has the names of the joints."""
        shape = list(self.item.shape)
        if self.kind == "array":
            names = known.get("names") if known.get("shape") == shape else None
            return {"dtype": self.item.dtype.name, "shape": shape, "names": names}
        entry = {"dtype": self.kind, "shape": shape, "names": ["height", "width", "channels"]}
        facts = {"height": shape[0], "width": shape[1], "codec": CODEC, "pix_fmt": PIXEL_FORMAT}
        facts |= {"is_depth_map": False, "fps": fps, "channels": 3}
        info = {f"video.{name}": fact for name, fact in facts.items()} | {"has_audio": False}
        return entry | {"info": info} if self.kind == "video" else entry


def arrange(collection: Collection, *, lossless: bool) -> tuple[list[LazyEpisode], list[Feature]]:
    """The episodes with the columns that LeRobot adds, and the features. Its counters come last."""
    verdicts = [episode.succeeded() for episode in collection.episodes]
    features = [*_observations(collection, lossless), *_actions_and_results(collection)]
    features += _extras(collection, has_verdicts=None not in verdicts)
    has_success = None not in verdicts and all(each.key != _SUCCESS for each in features)
    if has_success:
        features.append(_array(_SUCCESS, _SUCCESS, FLAG))
    elif None in verdicts and any(verdict is not None for verdict in verdicts):
        collection.findings.note("success is left out, as only some episodes record it")
    features += [_array(key, key, Spec((), np.dtype(dtype))) for key, dtype in COUNTERS.items()]
    _check(features)
    pairs = zip(collection.episodes, verdicts, strict=True)
    return [_with_results(each, bool(verdict)) for each, verdict in pairs], features


def known_features(collection: Collection) -> dict[str, Any]:
    return json_object(collection.metadata.get("features"))


def _array(key: str, path: str, item: Spec) -> Feature:
    return Feature(key, path, Spec(item.shape or (1,), item.dtype))


def _dotted(path: str) -> str:
    return path.partition("/")[2].replace("/", ".")


def _observations(collection: Collection, lossless: bool) -> Iterator[Feature]:
    note, typical = collection.findings.note, collection.typical
    tree = collection.tree("obs")
    for inner, field in fields_of(tree).items() if tree else ():
        item = typical.columns[path := join("obs", inner)].item
        axis, name = channel_axis(item), _dotted(path)
        if len(item.shape) == 3 and {"H", "W"} <= {*field._names}:
            axis = 2 if field._names[0] == "H" else 0
        channels = 0 if axis is None else (*item.shape, 1)[axis]
        is_rgb = channels in range(3, 3 * _MOST_JOINED_CAMERAS + 1, 3)
        if axis is not None and item.dtype == np.uint8 and (is_rgb or channels == 1):
            yield from _cameras(collection, path, item, axis, lossless)
            continue
        if axis is not None:
            note(
                "kept exactly, as arrays, since LeRobot's cameras are uint8 with 3 channels."
                " To make a camera of one, declare it so with obs= (--schema)",
                path,
            )
        yield _array(f"observation.{name or 'state'}", path, item)
    if typical.of("obs") and not {"obs", "obs/state"} & typical.columns.keys():
        note(
            "there is no observation.state, which most of LeRobot's policies read."
            ' fields={"state": [...]} (--field state=A,B) joins one'
        )
    if typical.of("next_obs"):
        note("next_obs is left out, as LeRobot has one observation for each action")
    elif typical.has_successors:
        note("the observation after each last step is left out, as LeRobot has no row for it")


def _cameras(
    collection: Collection, path: str, item: Spec, axis: int, lossless: bool
) -> Iterator[Feature]:
    note, name = collection.findings.note, _dotted(path) or "image"
    sides = item.shape[1:] if axis == 0 else item.shape[:2]
    channels, key = (*item.shape, 1)[axis], f"observation.{name}"
    if name.split(".")[0] not in ("image", "images") and key not in known_features(collection):
        key = f"observation.images.{name}"
    suits_video = channels > 1 and all(n >= _LEAST_VIDEO_SIDE and n % 2 == 0 for n in sides)
    if suits_video and not lossless:
        note(f"video is lossy; {spelled('lossless')} keeps these exactly, as PNG images", path)
    elif not lossless:
        note("kept exactly, as PNG images, since video suits no grey, tiny or odd-sized one", path)
    if channels == 1:
        note("LeRobot's cameras are RGB, so the one channel is repeated three times", path)
    if channels > 3:
        note("split into RGB cameras, whose names end in _0, _1 and so on", path)
    for number, first in enumerate(range(0, channels, 3)):
        yield Feature(
            f"{key}_{number}" if channels > 3 else key,
            path,
            Spec((*sides, 3), item.dtype),
            "video" if suits_video and not lossless else "image",
            axis,
            first,
        )


def _actions_and_results(collection: Collection) -> Iterator[Feature]:
    columns = collection.typical.columns
    for path, column in collection.typical.of("action").items():
        yield _array(path.replace("/", "."), path, column.item)
    if "action" not in columns:
        collection.findings.note(
            "the parts of an action are features named action.*, but LeRobot's policies need one"
            " named action"
        )
    for path, column in collection.typical.of("reward").items():
        yield _array(f"next.{path.replace('/', '.')}", path, column.item)
    if flags := [name for name in FLAGS if name in columns]:
        yield _array(_DONE, _DONE, FLAG)
    if "truncated" in flags:
        yield from (_array(f"next.{name}", name, FLAG) for name in flags)


def _extras(collection: Collection, *, has_verdicts: bool) -> Iterator[Feature]:
    known, episodes = known_features(collection), collection.episodes
    for path, column in collection.column_per_path.items():
        key = _dotted(path)
        if role_of(path) != "extras" or (key in COUNTERS and key in known):  # counted anew
            continue
        if not (_is_storable(column.item) and all(each.covers(path) for each in episodes)):
            collection.findings.note(
                "left out, as LeRobot needs like numbers for each step of each episode", path
            )
            continue
        if any(each.columns[path].rows > each.steps for each in episodes):
            if key == _SUCCESS and has_verdicts:  # which that last row holds
                collection.findings.note("only the verdict is kept, on each last row", path)
                continue
            collection.findings.note("the row after each last step is left out", path)
        is_misread = key in _TAKEN or key.startswith(("observation", "action"))
        yield _array(f"extras.{key}" if is_misread and key not in known else key, path, column.item)


def _is_storable(item: Spec) -> bool:
    return item.dtype.kind in "biuf" and item.nbytes > 0 and len(item.shape) <= _MOST_AXES


def _check(features: list[Feature]) -> None:
    paths: dict[str, str] = {}
    for feature in features:
        key, path = feature.key, shown(feature.path)
        if key in paths:
            raise DemoError(f"{paths[key]} and {path} would both be {shown(key)}. {_RENAME}")
        if not key.isprintable() or "\\" in key or len(key.encode()) > 255:  # it may name a folder
            raise DemoError(f"LeRobot cannot hold the key {path}. {_RENAME}")
        if not _is_storable(feature.item):
            raise DemoError(
                f"{path}: LeRobot holds real numbers with 1 to {_MOST_AXES} axes, none of them"
                f" empty, found {feature.item.dtype} {feature.item.shape}. Leave it out with"
                " fields= (--field), or convert to the obsbuf format."
            )
        paths[key] = path


def _with_results(episode: LazyEpisode, has_succeeded: bool) -> LazyEpisode:
    success = np.zeros(episode.steps, bool)
    success[-1] = has_succeeded
    added: dict[str, Column] = {_SUCCESS: InMemory(success)}
    if flags := [*episode.of(*FLAGS).values()]:
        added[_DONE] = Derived(np.logical_or, FLAG, *flags) if len(flags) > 1 else flags[0]
    return replace(episode, columns=episode.columns | added)
