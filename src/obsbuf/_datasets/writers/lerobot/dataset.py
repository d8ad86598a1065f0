"""Writes the files of a dataset, an episode at a time, reading each row once."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from obsbuf._datasets.columns import ReadAhead, rows_per_piece
from obsbuf._datasets.lazy_episode import SOURCE, LazyEpisode
from obsbuf._datasets.writers.hdf5 import as_json
from obsbuf._datasets.writers.lerobot import files
from obsbuf._datasets.writers.lerobot.features import COUNTERS, Feature
from obsbuf._datasets.writers.lerobot.summaries import FeatureSummary
from obsbuf._datasets.writers.third_party import as_text
from obsbuf._memory.packing import Array


class DatasetWriter:
    def __init__(
        self, folder: Path, features: list[Feature], fps: float, level: int, like: LazyEpisode
    ) -> None:
        self._folder, self._features, self._fps, self._level = folder, features, fps, level
        self._paths = [*dict.fromkeys(each.path for each in features if each.key not in COUNTERS)]
        self._ahead = ReadAhead(like.columns[path] for path in self._paths)
        self._data = files.Tables(folder, files.DATA_PATH)
        self._index = files.Tables(folder, files.EPISODES_PATH)
        keys = (each.key for each in features if each.kind == "video")
        self._videos = {key: files.Videos(folder, key, fps) for key in keys}
        self._whole = self._summaries()
        self._tasks: dict[str, int] = {}
        self._episodes = self._steps = 0

    def add(
        self, episode: LazyEpisode, tasks: dict[int, str], on_piece: Callable[[int], None]
    ) -> None:
        """`tasks` has the step at which each begins. `on_piece` gets the steps done so far."""
        steps, summaries = episode.steps, self._summaries()
        texts = [*dict.fromkeys(tasks.values())]
        row: dict[str, Any] = {"episode_index": self._episodes, "tasks": texts, "length": steps}
        row[SOURCE] = as_text(episode.source or "")
        row |= _under("data", self._data.begin_episode(steps))
        row |= {"dataset_from_index": self._steps, "dataset_to_index": self._steps + steps}
        for key, videos in self._videos.items():
            row |= _under(f"videos/{key}", videos.begin_episode(steps))
        for piece in self._pieces(episode, tasks):
            self._write(piece, summaries)
            self._steps += len(piece["index"])
            on_piece(self._steps)
        for key, summary in summaries.items():
            row |= _under(f"stats/{key}", summary.figures())
        row |= _under("meta/episodes", self._index.begin_episode(1))
        self._index.add(files.as_row(row))
        self._episodes += 1

    def finish(self, facts: dict[str, Any]) -> dict[str, dict[str, Array]]:
        """`facts` go into `info.json`. Returns the statistics."""
        for series in (self._data, self._index, *self._videos.values()):
            series.finish()
        files.write_tasks(self._folder, self._tasks)
        info = {
            "codebase_version": "v3.0",
            "total_episodes": self._episodes,
            "total_frames": self._steps,
            "total_tasks": len(self._tasks),
            "chunks_size": files.FILES_PER_CHUNK,
            "data_files_size_in_mb": files.DATA_MB,
            "video_files_size_in_mb": files.VIDEO_MB,
            "fps": self._fps,
            "splits": {"train": f"0:{self._episodes}"},
            "data_path": files.DATA_PATH,
            "video_path": files.VIDEO_PATH if self._videos else None,
        }
        stats = {key: summary.figures() for key, summary in self._whole.items()}
        (self._folder / "meta" / "stats.json").write_text(as_json(stats))
        (self._folder / "meta" / "info.json").write_text(json.dumps(info | facts, indent=4))
        return stats

    def close(self) -> None:
        for series in (self._data, self._index, *self._videos.values()):
            series.close()

    def _summaries(self) -> dict[str, FeatureSummary]:
        return {each.key: FeatureSummary(each, len(self._features)) for each in self._features}

    def _pieces(self, episode: LazyEpisode, tasks: dict[int, str]) -> Iterator[dict[str, Array]]:
        numbers = np.array([self._tasks.setdefault(t, len(self._tasks)) for t in tasks.values()])
        columns = {path: episode.columns[path] for path in self._paths}
        steps, first, size = episode.steps, self._steps, rows_per_piece(columns.values())
        for start in range(0, steps, size):
            stop = min(start + size, steps)
            piece = {}
            for path, column in columns.items():
                end = stop if stop < steps else column.rows  # or its last chunk would be kept
                piece[path] = column.read(start, end, self._ahead)[: stop - start]
            frames = np.arange(start, stop, dtype=np.int64)
            yield piece | {
                "timestamp": (frames / self._fps).astype(np.float32),
                "frame_index": frames,
                "episode_index": np.full_like(frames, self._episodes),
                "index": first + frames,
                "task_index": numbers[np.searchsorted([*tasks], frames, "right") - 1],
            }

    def _write(self, piece: dict[str, Array], summaries: dict[str, FeatureSummary]) -> None:
        table = {}
        for feature in self._features:
            key, rows = feature.key, feature.rows_from(piece[feature.path])
            summaries[key].add(rows)
            self._whole[key].add(rows)
            if feature.kind == "video":
                self._videos[key].add(rows)
            elif feature.kind == "image":
                table[key] = files.as_images(rows, self._level)
            else:
                table[key] = files.as_numbers(rows)
        self._data.add(table)


def _under(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in values.items()}
