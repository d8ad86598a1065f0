"""Converts demonstrations to a declared schema and another format, in bounded memory."""

import contextlib
import errno
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Unpack

from obsbuf._arguments import flag, whole_number
from obsbuf._datasets.collection import Collection
from obsbuf._datasets.columns import pieces
from obsbuf._datasets.errors import DemoError, warn_of_ignored
from obsbuf._datasets.findings import UNSEEN_FLAGS, Fault
from obsbuf._datasets.inputs import input_files, input_paths
from obsbuf._datasets.mp4 import LEAST_FPS, MOST_FPS, is_fps
from obsbuf._datasets.options import FileName, Options, checked, spelled
from obsbuf._errors import brief, warn
from obsbuf._threads import delaying_exit


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote, and what it left out."""

    episodes: int
    steps: int
    skipped: list[str]
    warnings: list[str]


def convert(
    source: FileName | Sequence[FileName],
    target: FileName,
    *,
    to: Literal["obsbuf", "robomimic", "minari", "lerobot"] = "obsbuf",
    fps: float | None = None,
    task: str | None = None,
    lossless: bool = False,
    compression: int = 1,
    force: bool = False,
    progress: Callable[[int, int], object] | None = None,
    **options: Unpack[Options],
) -> Conversion:
    """Write the episodes of one or more inputs to `target`, whole or not at all.

    Args:
        to: The format to write. For `"minari"` and `"lerobot"`, `target` is the dataset's folder.
        fps: For LeRobot, the steps per second. Needed unless the input states them.
        task: For LeRobot, the instruction of the episodes that have none.
        lossless: For LeRobot, store frames as PNG images. Without it they are lossy video.
        compression: The gzip level, from 0 to 9. At 0 chunks are stored, with their checksums.
        force: Replace `target` if it exists.
        progress: Called with the bytes done and the bytes in all.
        options: Those of `Demos.open`.

    Raises:
        DemoError: An input cannot be read, or the format cannot hold it.
        ContractError: The data does not fit `obs=` or `action=`.
        FileExistsError: `target` exists, and `force` is not set.
    """
    with delaying_exit(), contextlib.ExitStack() as stack:
        from obsbuf._datasets.loading import load
        from obsbuf._datasets.writers import WRITERS, write_collection
        from obsbuf._datasets.writers.existing import check_name, check_target, may_be_an_input
        from obsbuf._datasets.writers.hdf5 import Output

        if to not in WRITERS:
            raise ValueError(f"to: expected one of {tuple(WRITERS)}, found {to!r}.")
        if whole_number("compression", compression, least=0) > 9:
            raise ValueError(
                f"compression: expected a gzip level from 0 to 9, found {compression}."
            )
        paths, path, options = input_paths(source), Path(target).absolute(), checked(options)
        force, settings = flag("force", force), _lerobot_settings(to, fps, task, lossless)
        settings["has_renamed_fields"] = bool(options.get("fields"))

        def check_vacant() -> None:
            if os.path.lexists(path) and not force:
                text = f"The output exists; pass {spelled('force')} to replace it"
                if may_be_an_input(path, paths, to):
                    text = "The output exists, and looks like an input. Name a new output, last"
                raise FileExistsError(errno.EEXIST, text, os.fspath(target))
            check_target(path, to, [])  # a folder may have come there since the start

        if not force:
            check_vacant()
        check_target(path, to, [file for each in paths for file in _files_of(each)])
        check_name(path, to)
        collection, handles = load(paths, options)
        stack.callback(handles.close)
        if not collection.episodes:
            reasons = (f" {text[0].upper()}{text[1:]}." for text in collection.findings.warnings)
            raise DemoError(f"There is no episode to write.{''.join(reasons)}")
        warn_of_ignored(warned := [*collection.findings.ignored])
        if to == "obsbuf" and UNSEEN_FLAGS in collection.findings.notes:
            warn(f"obsbuf: a flag is never seen: {UNSEEN_FLAGS}.")
        output = Output(path, compression, check_vacant, progress or (lambda *_: None), **settings)
        try:
            written = write_collection(collection, to, output)
        except DemoError:
            if not (options.get("skip_bad") and _drop_unreadable(collection)):
                raise
            written = write_collection(collection, to, output)
        warn_of_ignored(written.findings.ignored[len(warned) :])
    return Conversion(
        len(written.episodes), written.steps, written.findings.skipped, written.findings.warnings
    )


def _files_of(path: Path) -> list[Path]:
    try:
        return input_files(path)
    except DemoError:  # a registered reader may know the folder; if none does, loading says why
        return [path]


def _lerobot_settings(to: str, fps: Any, task: Any, lossless: Any) -> dict[str, Any]:
    if fps is not None and not is_fps(fps):
        limits = f"from {LEAST_FPS} to {MOST_FPS:,}"
        raise DemoError(f"fps: expected a number {limits}, found {brief(fps)}.")
    if task is not None and not (isinstance(task, str) and task.strip()):
        raise DemoError(f"task: expected a text, found {brief(task)}.")
    settings = {"fps": fps and float(fps), "task": task, "lossless": flag("lossless", lossless)}
    if to != "lerobot" and (name := next(filter(settings.get, settings), None)):
        raise DemoError(
            f"{name} has no effect on this output: it is for {spelled('to', 'lerobot')}."
        )
    return settings


def _drop_unreadable(collection: Collection) -> bool:
    """Reads everything, to find all the damage at once. Whether that left some, and not all."""
    sound = []
    for episode in collection.episodes:
        try:
            _ = episode.metadata(), episode.task
            for column in episode.columns.values():
                for _ in pieces([column]):
                    pass
            sound.append(episode)
        except DemoError as error:
            collection.findings.faults.append(Fault(episode.title, str(error)))
    is_mended = 0 < len(sound) < len(collection.episodes)
    collection.episodes = sound
    return is_mended
