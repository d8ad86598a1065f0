"""Applies the options that correct what the steps mean, and fill in what a file lacks."""

from dataclasses import replace
from functools import partial

import numpy as np

from obsbuf._datasets.collection import (
    AFTER_ACTION,
    BEFORE_ACTION,
    FRAMES,
    ORIGINAL,
    TIMING,
    UPRIGHT,
    UPSIDE_DOWN,
    Collection,
)
from obsbuf._datasets.columns import Column, Derived, InMemory, constant
from obsbuf._datasets.errors import DemoError
from obsbuf._datasets.findings import UNSEEN_FLAGS
from obsbuf._datasets.frames import channel_axis
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._datasets.options import Options, spelled
from obsbuf._datasets.roles import FLAG, SCALARS, role_of
from obsbuf._memory.packing import Array, Spec
from obsbuf._steps.columns import FLAGS

_FLIP_CHANNELS_LAST, _FLIP_CHANNELS_FIRST = (partial(np.flip, axis=axis) for axis in (1, 2))


def correct(collection: Collection, options: Options) -> None:
    if options.get("flip", collection.conventions.get(FRAMES) == UPSIDE_DOWN):
        _flip(collection, is_asked="flip" in options)
    elif collection.conventions.get(FRAMES) == UPSIDE_DOWN:
        collection.conventions[FRAMES] = "upside down, and kept so"
    if options.get("realign"):
        _realign(collection)
    elif collection.conventions.get(TIMING) == AFTER_ACTION:
        fix = f"{spelled('realign')} pairs each with the next action"
        collection.findings.note(f"each observation was taken after the action in its row; {fix}")
    if options.get("dones") == "truncated":
        _as_timeouts(collection)
    if "terminated" in collection.typical.columns:
        collection.findings.used.add("dones")


def fill_in(collection: Collection, options: Options) -> None:
    """After `fields`, which decides whether each last step has a successor."""
    typical = collection.typical
    drops_last = options.get("drop_last") and typical.lacks_last_obs
    lacking = [name for name in SCALARS if name in options and not typical.of(name)]
    if isinstance(options.get("reward"), str) and "reward" not in lacking:
        collection.findings.note("the file's own rewards are replaced", collection.file)
        lacking.append("reward")
    collection.findings.used.update(lacking)
    for episode in collection.episodes:
        steps = episode.steps
        if options.get("reward") == "success":
            _find_successes(episode, collection.conventions.get(ORIGINAL))
        if drops_last:
            _keep_steps(episode, 0, max(steps - 1, 0))
        for name in lacking:
            for path in episode.of(name):
                del episode.columns[path]
            episode.columns[name] = _filler(name, episode, options.get(name), steps)
    flags = [name for name in lacking if options.get(name) in ("last", "success")]
    if flags and typical.lacks_last_obs and not drops_last:
        collection.findings.note(UNSEEN_FLAGS, *flags)


def _flip(collection: Collection, *, is_asked: bool) -> None:
    flipped = []
    for episode in collection.episodes:
        for path, column in episode.of("obs", "next_obs").items():
            if (channels := channel_axis(column.item)) is not None:
                flip = _FLIP_CHANNELS_FIRST if channels == 0 else _FLIP_CHANNELS_LAST
                episode.columns[path] = Derived(flip, column.item, column)
                flipped += [path] if role_of(path) == "obs" else []
    if flipped:
        collection.findings.note(
            "flipped top to bottom, which flip=False (--no-flip) prevents", *flipped
        )
    elif is_asked:
        raise DemoError("flip: the observations hold no frames.")
    collection.conventions[FRAMES] = UPRIGHT
    if "macros_image_convention" in collection.metadata:
        collection.metadata["macros_image_convention"] = "opencv"


def _realign(collection: Collection) -> None:
    if collection.typical.has_successors or not collection.typical.of("obs"):
        raise DemoError("realign: expected one observation for each action, and no next_obs.")
    for episode in collection.episodes:
        steps = episode.steps
        for path, column in episode.of("extras").items():
            episode.columns[path] = column.part(1, steps) if column.rows == steps > 0 else column
        _keep_steps(episode, min(1, steps), steps)
    collection.conventions[TIMING] = BEFORE_ACTION
    collection.findings.note(
        "realigned: the first action of each episode has no observation, and is left out"
    )


def _keep_steps(episode: LazyEpisode, start: int, stop: int) -> None:
    for path, column in episode.of("action", *SCALARS).items():
        episode.columns[path] = column.part(start, stop)


def _as_timeouts(collection: Collection) -> None:
    if "terminated" not in collection.typical.columns:
        raise DemoError("dones: the file has no flag that ends episodes.")
    for episode in collection.episodes:
        flags = list(episode.of(*FLAGS).values())
        episode.columns["truncated"] = Derived(np.logical_or, FLAG, flags[0], flags[-1])
        episode.columns["terminated"] = constant(flags[0].rows, FLAG)


def _find_successes(episode: LazyEpisode, original: str | None) -> None:
    """A converted file has a verdict for each episode, and those of its steps among the extras."""
    if not isinstance(verdict := episode.success, bool):
        return
    for path in ("success", "infos/success", "infos/is_success", "next/success"):
        column = episode.columns.get(f"extras/{path}")
        if column and column.rows == episode.steps + (original == "minari"):
            if replace(episode, success=column).succeeded() == verdict:
                episode.success = column
            return


def _filler(name: str, episode: LazyEpisode, value: object, steps: int) -> Column:
    if name == "reward" and not isinstance(value, str):
        return constant(episode.steps, Spec((), np.dtype(np.float32)), value)
    rows = np.zeros(episode.steps, np.float32 if name == "reward" else bool)
    if value == "success" and episode.steps:
        _mark_successes(episode, rows, steps)
    else:
        rows[-1:] = value == "last"
    return InMemory(rows)


def _mark_successes(episode: LazyEpisode, rows: Array, steps: int) -> None:
    """Each step that the file calls a success, and the last as the whole episode is judged.

    `steps` is their number before `drop_last`.
    """
    if (verdict := episode.succeeded()) is None:
        raise DemoError(
            f"reward: {episode.title} does not record success. If every episode succeeds, pass"
            f" {spelled('reward', 'last')}, which rewards each last step."
        )
    if isinstance(column := episode.success, Column):
        # Its rows end with the episode's, and it may have one more, from before the first action.
        flags = column.whole().reshape(column.rows, -1) == 1
        flags = flags.all(1)[max(column.rows - steps, 0) :][: len(rows)]
        rows[: len(flags)] = flags
    rows[-1] = verdict
