"""RLDS, as in Open X-Embodiment: each record is an episode, in which every feature has T rows."""

import functools
from typing import Any, cast

import numpy as np

from obsbuf._datasets.columns import Column, Derived, constant
from obsbuf._datasets.containers.base import Group, NonColumn
from obsbuf._datasets.containers.tfrecord import TfdsFolder, text
from obsbuf._datasets.containers.tfrecord.columns import FeatureColumn
from obsbuf._datasets.encoded import EncodedFrames
from obsbuf._datasets.errors import DemoError, listed, shown
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.options import spelled
from obsbuf._datasets.roles import FLAG, per_step, timeouts
from obsbuf._memory.packing import Array, Spec

_TASKS = ("language_instruction", "natural_language_instruction", "instruction")
_TEXT_ROWS = 64  # that are read at once
_Items = dict[int, Spec]  # each camera's, by its feature's id: as stated, or as its first frame is


def detect(root: Group) -> str | None:
    return "rlds"


def read(root: Group, into: Builder) -> None:
    folder, wanted = cast(TfdsFolder, root.container), into.options.get("split")
    into.result.metadata = root.attributes()
    if wanted is not None and wanted not in root:
        found = f"{shown(into.file)} has no split {shown(wanted)}"
        raise DemoError(f"split: {found}. Its splits: {listed(root, 20)}.")
    splits = [split for split in root if wanted in (None, split)]
    items: _Items = {}
    for split in splits:
        if split in folder.absent:
            names, count = folder.absent[split]
            lack = f"{len(names):,} of the {count:,} shards of split {shown(split)} are missing"
            if not any(root[each] for each in splits):
                raise folder.error(f"{lack}: {listed(names, 2)}. Download them.")
            into.note(f"{lack}, and their episodes with them", *names)
        for key, steps in root[split].items():
            with into.attempt(name := f"{split}/{key}"):
                _add(steps, into, name, split, items)
    if len(held := [split for split in splits if root[split]]) > 1:
        into.note(f"every split is read; to keep one, pass {spelled('split', held[0])}", *held)
    if folder.folder != folder.path and len([*folder.path.glob("*/features.json")]) > 1:
        into.note("only the newest version is read", folder.folder.name)
    if into.result.typical.of("terminated") and not into.options.get("drop_last"):
        fix = f"{spelled('drop_last')} drops its action and flags the step that led to it"
        into.note(f"each episode's last row is kept as a step, with its flags; {fix}")


def _add(steps: Group | DemoError, into: Builder, name: str, split: str, items: _Items) -> None:
    if isinstance(steps, DemoError):
        raise DemoError(*steps.args)
    places = (steps.find(f"{group}{key}") for group in ("", "observation/") for key in _TASKS)
    task = next((node for node in places if _is(node, "text")), None)
    rest = _decoded(steps, task, items, into)
    if "action" not in rest:
        raise DemoError(f"its steps have no action, but only: {listed(rest, 20)}.")
    parts = {"obs": rest.pop("observation", None), "action": rest.pop("action")}
    parts["reward"] = rest.pop("reward", None)
    rest.pop("is_first", None)
    flags = {key: rest.pop(key) for key in ("is_last", "is_terminal") if key in rest}
    if not all(isinstance(flag, Column) for flag in flags.values()):
        raise DemoError("is_last and is_terminal do not hold one value for each step.")
    if "is_terminal" in flags:
        parts["terminated"] = flags["is_terminal"]
    if last := flags.get("is_last"):
        parts["truncated"] = timeouts(last, flags.get("is_terminal") or constant(last.rows, FLAG))
    episode = into.add(
        name,
        {**parts, "extras": rest},
        metadata=steps.lazy_attributes(),
        splits=(split,),
        stated_task=task and functools.partial(_task, task),
    )
    if into.options.get("drop_last") and episode.lacks_last_obs:
        for path, flag in episode.of("terminated", "truncated").items():
            episode.columns[path] = _Following(per_step(path, flag))


class _Following(Column):
    """RLDS flags the row that holds the last observation. Here the row before it has the flag."""

    __slots__ = ("_flags",)

    def __init__(self, flags: Column) -> None:
        super().__init__(flags.rows, flags.item)
        self._flags = flags

    def read(self, start: int, stop: int, ahead: Any = None) -> Array:
        flags = self._flags.read(min(start + 1, self.rows), min(stop + 1, self.rows))
        return np.pad(flags, (0, stop - start - len(flags)))


def _is(node: Any, form: str) -> bool:
    return isinstance(node, FeatureColumn) and node.feature.form == form


def _decoded(node: Any, task: Any, items: _Items, into: Builder) -> Any:
    if isinstance(node, Group):
        children = {key: child for key, child in node.items() if child is not task}
        return {key: _decoded(child, task, items, into) for key, child in children.items()}
    if _is(node, "text"):
        return NonColumn("text")
    return _frames(node, items, into.option("jpeg_order", "rgb")) if _is(node, "image") else node


def _frames(stored: FeatureColumn, items: _Items, order: str) -> Column:
    """A frame of one channel keeps that axis. One of float32 is stored as four channels."""
    shape, dtype = stored.feature.item
    if (key := id(stored.feature)) not in items and len(shape) == 3 and min(shape) > 0:
        items[key] = _encoded_item(stored.feature.item)
    frames = EncodedFrames(stored, order, items.get(key))
    if stored.rows:
        items[key] = frames.item
    if dtype == np.float32:
        return Derived(_as_floats, Spec((*frames.item.shape[:2], 1), dtype), frames)
    if len(frames.item.shape) == 2:
        return Derived(_with_channel, Spec((*frames.item.shape, 1), frames.item.dtype), frames)
    return frames


def _encoded_item(item: Spec) -> Spec:
    if item.dtype == np.float32:
        return Spec((*item.shape[:2], 4), np.dtype(np.uint8))
    return Spec(item.shape[:2], item.dtype) if item.shape[2] == 1 else item


def _as_floats(frames: Array) -> Array:
    return frames.view("<f4")


def _with_channel(frames: Array) -> Array:
    return frames[..., None]


def _task(texts: Column) -> str | None:
    """The first that is not empty."""
    for start in range(0, texts.rows, _TEXT_ROWS):
        for data in texts.read(start, min(start + _TEXT_ROWS, texts.rows)):
            if len(data):
                return text(data)
    return None
