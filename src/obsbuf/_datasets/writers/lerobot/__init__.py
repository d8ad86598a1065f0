"""Writes a v3.0 dataset folder that `LeRobotDataset` opens."""

import contextlib

import numpy as np

from obsbuf._datasets.collection import Collection, with_inputs
from obsbuf._datasets.errors import DemoError, listed, needing
from obsbuf._datasets.layouts.groups import CONVENTIONS
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._datasets.mp4 import is_fps, video_rate
from obsbuf._datasets.options import spelled
from obsbuf._datasets.text_files import json_object, json_value
from obsbuf._datasets.writers.hdf5 import Output
from obsbuf._datasets.writers.lerobot.features import Feature, arrange, known_features
from obsbuf._datasets.writers.third_party import as_text, drop_empty, require
from obsbuf._files.atomic import reported_as
from obsbuf._files.folders import replacing_folder
from obsbuf._threads import give_up_if_hurried

_OWN_FOLDERS = ("meta", "data", "videos", "images")


def write(collection: Collection, output: Output) -> None:
    with needing("lerobot", "Writing a LeRobot dataset"):
        from obsbuf._datasets.writers.lerobot.dataset import DatasetWriter

    require(collection, "LeRobot")
    drop_empty(collection)
    fps, tasks = _fps(collection, output.fps), _tasks(collection, output.task)
    episodes, features = arrange(collection, lossless=output.lossless)
    if any(feature.kind == "video" for feature in features):
        fps = float(video_rate(fps))  # or the rows' times would drift away from the frames'
    fps = int(fps) if fps == int(fps) else fps
    _note_losses(collection, features, output)
    known = {} if output.has_renamed_fields else known_features(collection)
    robot = collection.metadata.get("robot_type")
    facts = {
        "robot_type": robot if isinstance(robot, str) else None,
        "features": {f.key: f.described(fps, json_object(known.get(f.key))) for f in features},
        CONVENTIONS: collection.conventions,
    }
    step_bytes, steps = sum(feature.item.nbytes for feature in features), collection.steps

    def on_piece(done: int) -> None:
        give_up_if_hurried()
        output.progress(done * step_bytes, steps * step_bytes)

    with replacing_folder(output.path, _OWN_FOLDERS) as folder, reported_as(output.path):
        writer = DatasetWriter(folder, features, fps, output.level, episodes[0])
        with contextlib.closing(writer):
            for episode, changes in zip(episodes, tasks, strict=True):
                writer.add(episode, changes, on_piece)
            stats = writer.finish(facts)
        output.check_vacant()
    if odd := [key for key, figures in stats.items() if not np.isfinite(figures["std"]).all()]:
        collection.findings.note("a NaN or an infinity spoils the statistics of", *odd)


def _fps(collection: Collection, given: float | None) -> float:
    values = (each.get("fps") for each in with_inputs(collection.metadata))
    rates = {float(value) if is_fps(value) else None for value in values}
    stated = sorted(f"{rate:g}" for rate in rates if rate)
    if given and rates - {None, given}:
        text = f"no step is added or dropped for fps={given:g}, though the input's rate is"
        collection.findings.note(text, *stated)
    if not (fps := given or (rates.pop() if len(rates) == 1 else None)):
        found = f"the inputs differ in ({listed(stated)})" if stated else "the input does not state"
        raise DemoError(
            f"LeRobot needs the steps per second, which {found}. Pass the rate of the recording,"
            f" such as {spelled('fps', 30)}."
        )
    return fps


def _tasks(collection: Collection, given: str | None) -> list[dict[int, str]]:
    """For each episode, the steps at which a task begins."""
    lacking = [episode.name for episode in collection.episodes if not episode.task]
    if lacking and not given:
        raise DemoError(
            f"LeRobot needs a task for each episode, and these have none: {listed(lacking, 3)}."
            ' Say what the robot does, as in task="lift the cube" (--task "lift the cube").'
        )
    if given and not lacking:
        _ignore(collection, "task has no effect, as each episode has its own, which is kept")
    return [_task_changes(episode, episode.task or given or "") for episode in collection.episodes]


def _task_changes(episode: LazyEpisode, first: str) -> dict[int, str]:
    changes, stated = {0: as_text(first)}, json_value(episode.metadata().get("task_changes"))
    for change in stated if isinstance(stated, list) else ():
        match change:
            case [int(step), str(text)] if max(changes) < step < episode.steps:
                changes[step] = as_text(text)
    return changes


def _note_losses(collection: Collection, features: list[Feature], output: Output) -> None:
    has_images = any(feature.kind == "image" for feature in features)
    if output.lossless and not has_images:
        _ignore(collection, "lossless has no effect, as no observation is a camera's")
    if output.level != 1 and not has_images:
        _ignore(collection, "compression has no effect, as in LeRobot it is for PNG images")
    if splits := {split for each in collection.episodes for split in each.splits} - {"train"}:
        text = "every episode is in LeRobot's one split, train, and these are forgotten"
        collection.findings.note(text, *sorted(splits))


def _ignore(collection: Collection, text: str) -> None:
    if text not in collection.findings.ignored:  # `skip_bad` may write twice
        collection.findings.ignored.append(text)
