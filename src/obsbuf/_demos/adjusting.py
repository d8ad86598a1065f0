"""The options that say what the steps mean, and fill in what a file lacks."""

import numpy as np

from obsbuf._demos.collection import FLAG, FLAGS, Collection, Recording, role_of
from obsbuf._demos.columns import Column, Derived, Held, constant
from obsbuf._demos.errors import DemoError
from obsbuf._demos.options import Options, spelled
from obsbuf._memory.packing import Spec

FRAMES, TIMING = "the way up of frames", "the timing of observations"
UPSIDE_DOWN, AFTER_ACTION = "upside down", "after the action"
_PER_STEP = ("action", "reward", *FLAGS)


def adjust(collection: Collection, options: Options) -> None:
    if options.get("flip", collection.conventions.get(FRAMES) == UPSIDE_DOWN):
        _flip(collection, is_asked="flip" in options)
    elif collection.conventions.get(FRAMES) == UPSIDE_DOWN:
        collection.conventions[FRAMES] = "upside down, and kept so"
    if options.get("realign"):
        _realign(collection)
    elif collection.conventions.get(TIMING) == AFTER_ACTION:
        fix = f"{spelled('realign')} pairs each with the next action"
        collection.note(f"each observation was taken after the action in its row; {fix}")
    if options.get("dones") == "truncated":
        _as_timeouts(collection)
    has_successors = collection.model.has_successors
    for episode in collection.episodes:
        if options.get("drop_last") and not has_successors and episode.rows("obs"):
            _keep_steps(episode, 0, max(episode.steps - 1, 0))
        _fill(episode, options)


def _flip(collection: Collection, *, is_asked: bool) -> None:
    flipped = []
    for episode in collection.episodes:
        for path, column in episode.of("obs", "next_obs").items():
            if (axis := _height_axis(column.item)) is not None:
                episode.columns[path] = Derived(_FLIPS[axis], column.item, column)
                flipped += [path] if role_of(path) == "obs" else []
    if flipped:
        collection.note("flipped top to bottom, which flip=False (--no-flip) prevents", *flipped)
    elif is_asked:
        raise DemoError("flip: the observations hold no frames.")
    collection.conventions[FRAMES] = "upright"
    if "macros_image_convention" in collection.metadata:
        collection.metadata["macros_image_convention"] = "opencv"


_FLIPS = (lambda rows: rows[:, ::-1], lambda rows: rows[:, :, ::-1])
_LEAST_SIDE = 8


def _height_axis(item: Spec) -> int | None:
    return None if (channels := channel_axis(item)) is None else int(channels == 0)


def channel_axis(item: Spec) -> int | None:
    """For what looks like a frame: 0 or 2, which is past the end for a frame without channels."""
    shape = item.shape
    if len(shape) == 2:
        return 2 if min(shape) >= (_LEAST_SIDE if item.dtype == np.uint8 else 32) else None
    if len(shape) != 3:
        return None
    axis = 0 if shape[0] < shape[2] else 2
    least = 2 if item.dtype == np.uint8 and shape[axis] in (1, 3, 4) else _LEAST_SIDE
    return axis if min(shape[:axis] + shape[axis + 1 :]) >= least else None


def _realign(collection: Collection) -> None:
    if collection.model.has_successors or not collection.model.of("obs"):
        raise DemoError("realign: expected one observation for each action, and no next_obs.")
    for episode in collection.episodes:
        steps = episode.steps
        for path, column in episode.of("extras").items():
            episode.columns[path] = column.part(1, steps) if column.rows == steps > 0 else column
        _keep_steps(episode, min(1, steps), steps)
    collection.conventions[TIMING] = "before the action"
    collection.note(
        "realigned: the first action of each episode has no observation, and is left out"
    )


def _keep_steps(episode: Recording, start: int, stop: int) -> None:
    for path, column in episode.of(*_PER_STEP).items():
        episode.columns[path] = column.part(start, stop)


def _as_timeouts(collection: Collection) -> None:
    if "terminated" not in collection.model.columns:
        raise DemoError("dones: the file has no flag that ends episodes.")
    for episode in collection.episodes:
        flags = list(episode.of(*FLAGS).values())
        episode.columns["truncated"] = Derived(np.logical_or, FLAG, flags[0], flags[-1])
        episode.columns["terminated"] = constant(flags[0].rows, FLAG)


def _fill(episode: Recording, options: Options) -> None:
    columns, steps = episode.columns, episode.steps
    if "reward" in options and "reward" not in columns:
        columns["reward"] = constant(steps, Spec((), np.dtype(np.float32)), options["reward"])
    for name in FLAGS:
        if name in options and name not in columns:
            columns[name] = _at_end(steps) if options.get(name) else constant(steps, FLAG)


def _at_end(steps: int) -> Column:
    flags = np.zeros(steps, bool)
    flags[-1:] = True
    return Held(flags)


def require(collection: Collection, target: str, *roles: str) -> None:
    """Refuse to go on without these, and name the options that fill them in."""
    fixes = {
        "reward": spelled("reward", 0.0),
        "obs": 'fields={"state": "extras/states"} (--field state=extras/states), or the like',
        **{name: spelled(name, False) for name in FLAGS},
    }
    if not collection.steps:
        raise DemoError(f"{target} needs actions, and there are none. A mapping can name them.")
    if missing := [role for role in roles if not collection.model.of(role)]:
        raise DemoError(
            f"{target} needs {', '.join(missing)}, which the input lacks. Nothing is invented"
            f" unless you ask: pass {' and '.join(fixes[role] for role in missing)}."
            + ' A flag can also be "last", which sets it on each last step.'
            * (missing[-1] in FLAGS)
        )
