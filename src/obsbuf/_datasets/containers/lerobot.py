"""A LeRobot dataset, as a group `episode_N` for each episode, with an entry for each feature."""

import bisect
import itertools
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from obsbuf._datasets.columns import Column, pieces
from obsbuf._datasets.containers.base import Group, NonColumn, attempt, natural
from obsbuf._datasets.containers.folder import Folder
from obsbuf._datasets.containers.lerobot_info import Info, json_lines, number, whole
from obsbuf._datasets.errors import DemoError, needing, shown
from obsbuf._datasets.lazy_episode import SOURCE
from obsbuf._errors import brief

with needing("lerobot", "Reading a LeRobot dataset"):
    from obsbuf._datasets.containers.parquet import MAX_RECORDS, ParquetFile

_ENTRY = "its entry in meta/episodes"
_PLACES = re.compile(r"(stats|videos|data|meta)/|(data_(chunk|file)|dataset_(from|to))_index$")
_as_json = json.JSONEncoder(default=str, separators=(",", ":")).encode
_NOT_STORED = NonColumn("declared in info.json, but not stored")
_UNEVEN = "frame_index skips or repeats steps, but rows and frames are taken as consecutive"
_NO_COLUMN = 'left out, as the data has no such column and its dtype in info.json is not "video"'


class _Clip(NamedTuple):
    """Where an episode's frames are. Without `start`, they are the whole file."""

    file: str
    start: float | None = None


class _Entry(NamedTuple):
    """What the metadata says of an episode."""

    number: int
    length: int
    tasks: Any
    file: str
    first_index: int | None
    clips: tuple[_Clip | DemoError, ...]  # one for each video feature


class LeRobotFolder(Folder):
    kind = "lerobot"

    def read_tree(self, *, allow_external: bool) -> Group:
        self.allow_external = allow_external
        self.info = Info(self)
        self._attributes: dict[str, str] = {}  # as JSON, which takes less memory
        self.tasks: dict[str, str] = {}
        """Each episode's first."""
        self.sources: dict[str, str] = {}
        root, by_file = Group(self, ""), defaultdict(list)
        for name, entry in self._entries():
            if name in root:
                root[name] = DemoError("meta/episodes lists it twice.")
            elif isinstance(entry, DemoError):
                root[name] = entry
            else:
                root[name] = Group(self, name)
                by_file[entry.file].append((root[name], entry))
        texts = self._task_texts()
        for file, episodes in by_file.items():
            table = attempt(_Table, self, file, [entry for _, entry in episodes])
            for group, entry in episodes:
                fault: _Table | DemoError | None = table
                if isinstance(table, _Table):
                    fault = attempt(self._add_rows, group, entry, table, texts)
                if isinstance(fault, DemoError):
                    root[group.name] = fault
        for camera in self.info.videos:
            self._add_camera(root, camera, [*itertools.chain(*by_file.values())])
        self.record_stamp()
        return root

    def attributes(self, name: str, *only: str) -> dict[str, Any]:
        return json.loads(self._attributes[name]) if name else dict(self.info.document)

    def _entries(self) -> Iterator[tuple[str, _Entry | DemoError]]:
        for count, (where, record) in enumerate(self._episode_records()):
            if count == MAX_RECORDS:
                raise self.error(f"it has more than {MAX_RECORDS:,} episodes.")
            index = whole(record, "episode_index", where)
            name = f"episode_{index}"
            if isinstance(source := record.pop(SOURCE, None), str):
                self.sources[name] = sys.intern(source)
            own = {key: value for key, value in record.items() if not _PLACES.match(key)}
            self._attributes.setdefault(name, _as_json(own))
            yield name, attempt(self._entry, index, record)

    def _episode_records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        if self.info.is_v2:
            yield from json_lines(self.text_file("meta/episodes.jsonl"))
            return
        paths = self.path.glob("meta/episodes/*/[!.]*.parquet")
        names = sorted((path.relative_to(self.path).as_posix() for path in paths), key=natural)
        if not names and self.info.document.get("total_episodes") != 0:
            cause = "Copy it again, or if it is being recorded, call LeRobot's finalize()."
            raise self.error(f"meta/episodes has no Parquet files. {cause}")
        for name in names:
            table = ParquetFile(self.file(name))
            where = shown(table.file.path)
            for record in table.records(lambda key: not key.startswith(("stats/", "meta/"))):
                yield where, record

    def _entry(self, index: int, record: dict[str, Any]) -> _Entry:
        info, length = self.info, whole(record, "length", _ENTRY)
        tasks = record.get("tasks")
        if info.is_v2:
            clips: Any = tuple(_Clip(info.v2_file(index, key)) for key in info.videos)
            return _Entry(index, length, tasks, info.v2_file(index), None, clips)
        # Without these columns the first file is tried, whose rows say which episodes they are.
        chunk, file = (
            whole(record, key if key in record else key.replace("/", "_"), _ENTRY, default=0)
            for key in ("data/chunk_index", "data/file_index")
        )
        first = None
        if "dataset_from_index" in record:
            first = whole(record, "dataset_from_index", _ENTRY)
            rows = whole(record, "dataset_to_index", _ENTRY, first + length) - first
            if rows != length:
                raise DemoError(f"{_ENTRY} has the length {length:,}, but spans {rows:,} rows.")
        clips = tuple(attempt(self._clip, record, key, length) for key in info.videos)
        return _Entry(index, length, tasks, info.v3_file(chunk, file), first, clips)

    def _clip(self, record: dict[str, Any], key: str, length: int) -> _Clip:
        prefix = f"videos/{key}/"
        if f"{prefix}file_index" not in record and self.info.document.get("total_episodes") == 1:
            return _Clip(self.info.v3_file(0, 0, key))
        chunk, file = (whole(record, f"{prefix}{part}_index", _ENTRY) for part in ("chunk", "file"))
        start, stop = (number(record, f"{prefix}{end}_timestamp", _ENTRY) for end in ("from", "to"))
        if not length - 0.5 < (frames := (stop - start) * self.info.fps) < length + 1.5:
            span = f"{start:g} s to {stop:g} s of {shown(key)}, which is {frames:,.0f} frames"
            raise DemoError(f"{_ENTRY} has the length {length:,}, but {span}.")
        return _Clip(self.info.v3_file(chunk, file, key), start)

    def _task_texts(self) -> dict[int, str] | None:
        if self.has("meta/tasks.parquet") and not self.info.is_v2:
            table = ParquetFile(self.file("meta/tasks.parquet"))
            records: Any = zip(itertools.repeat(shown(table.file.path)), table.records(bool))
        elif self.has("meta/tasks.jsonl"):
            records = json_lines(self.text_file("meta/tasks.jsonl"))
        else:
            self.findings.note("the table of tasks is missing, so those in meta/episodes are used")
            return None
        texts: dict[int, str] = {}
        for where, record in records:
            text = record.get("task", record.get("__index_level_0__"))  # pandas' index
            if not isinstance(text, str):
                raise DemoError(f"{where}: expected text for task, found {brief(text)}.")
            if texts.setdefault(index := whole(record, "task_index", where), text) != text:
                raise DemoError(f"{where}: task_index {index} has two texts. Remove one.")
        return texts

    def _add_rows(
        self, group: Group, entry: _Entry, table: "_Table", texts: dict[int, str] | None
    ) -> None:
        start = table.start_of(entry)
        for key, leaf in table.leaves.items():
            group[key] = table.file.entry(leaf, group.name, key, start, entry.length)
        group.update(table.not_stored)
        if (strides := _strides(group.get("frame_index"))) - {1}:
            if -1 in strides:
                raise table.file.file.error("has rows out of order. Sort them by frame_index.")
            self.doubts.note(_UNEVEN, group.name)
        listed = entry.tasks
        if texts is None or not table.task_runs:
            tasks = [(0, listed[0] if isinstance(listed, list) and listed else listed)]
        else:
            indices = table.tasks_in(start, entry.length)
            if unknown := [index for _, index in indices if index not in texts]:
                raise DemoError(f"its rows have task_index {unknown[0]}, which meta/tasks lacks.")
            tasks = [(row, texts[index]) for row, index in indices]
            if listed and isinstance(listed, list) and any(text not in listed for _, text in tasks):
                doubt = "meta/episodes lists another task than the rows' task_index, which is used"
                self.doubts.note(doubt, group.name)
        if tasks and isinstance(tasks[0][1], str):
            self.tasks[group.name] = tasks[0][1]
        if len(tasks) > 1:
            changes = self.attributes(group.name) | {"task_changes": tasks}
            self._attributes[group.name] = _as_json(changes)
            fix = '`task` is the first, and metadata["task_changes"] has each with its first step'
            doubt = f"the task changes within an episode; {fix}"
            self.doubts.note(doubt, group.name)

    def _add_camera(self, root: Group, key: str, episodes: list[tuple[Group, _Entry]]) -> None:
        by_file, faults, camera = defaultdict(list), {}, self.info.videos.index(key)
        for group, entry in episodes:
            if isinstance(clip := entry.clips[camera], DemoError):
                faults[group.name] = clip
            else:
                by_file[clip.file].append((clip.start, entry.length, group))
        names = [self.info.v3_file(0, 0, key)] if faults and not by_file else by_file
        if episodes and not any(map(self.has, names)):
            self.doubts.note("left out, as the camera has no video files", key)
            return
        with needing("lerobot", "Reading a LeRobot dataset's video"):
            import av  # noqa: F401
        from obsbuf._datasets.containers.video import Video, VideoColumn

        is_depth = self.info.is_depth(key)
        for name, clips in by_file.items():
            video = attempt(lambda name: Video(self.file(name)), name)
            clips.sort(key=lambda clip: clip[0] or 0)
            if isinstance(video, Video) and clips[0][0] is not None:
                video = attempt(self._checked_whole, video, clips)
            for i, (start, length, group) in enumerate(clips):
                fault: Video | DemoError | None = video
                if isinstance(video, Video):
                    fault = attempt(self._check_clip, video, clips, i)
                    group[key] = column = VideoColumn(
                        group.name, key, video, start or 0, length, is_depth=is_depth
                    )
                    if i == 0:
                        self.note_if_misdeclared(key, column.item, is_frame=True)
                if isinstance(fault, DemoError):
                    faults[group.name] = fault
        root.update(
            {name: fault for name, fault in faults.items() if isinstance(root[name], Group)}
        )

    def _checked_whole(self, video: Any, clips: list[tuple[Any, int, Group]]) -> Any:
        """Nothing says where frames were lost or added, so any episode of it may be shifted."""
        file, fps, (start, length, _) = video.file, self.info.fps, clips[-1]
        if abs(video.rate / fps - 1) > 0.01:
            raise file.error(f"has {video.rate:g} frames a second, but info.json says {fps:g}.")
        if video.frames < (needed := sum(clip[1] for clip in clips)):
            raise file.error(f"has too few frames: {video.frames:,}, for {needed:,} rows.")
        if video.frames > start * video.rate + length + 1.5:
            text = "has more frames than meta/episodes says, and the last are left out"
            self.findings.note(text, file.name)
        return video

    def _check_clip(self, video: Any, clips: list[tuple[Any, int, Group]], i: int) -> None:
        (start, length, _), file = clips[i], video.file
        first = round(min((start or 0) * video.rate, 1e18))
        if video.frames < first + length:
            needed = f"the episode needs {length:,}" + f" from frame {first:,} on" * bool(first)
            raise file.error(f"has too few frames: {video.frames:,}, and {needed}.")
        if start is None and video.frames > length + 1:
            raise file.error(f"has too many frames: {video.frames:,}, for {length:,} rows.")
        if start is None and video.frames > length:
            self.findings.note("has one frame more than rows, and the last is left out", file.name)
        for early, late in itertools.pairwise(clips[max(i - 1, 0) : i + 2]):
            if ((late[0] or 0) - (early[0] or 0)) * video.rate < early[1] - 0.5:
                both = f"{early[2].name} and {late[2].name}"
                raise file.error(f"has frames that the metadata gives to both {both}.")

    def note_if_misdeclared(self, key: str, item: Any, *, is_frame: bool = False) -> None:
        if key in self.info.features and not self.info.declares(key, item, is_frame):
            self.findings.note("not as info.json declares it, and read as it is stored", key)


class _Table:
    """A data file, and where its episodes and tasks are."""

    def __init__(self, folder: LeRobotFolder, name: str, entries: list[_Entry]) -> None:
        self.file = file = ParquetFile(folder.file(name))
        info, self.leaves = folder.info, {}
        for path, leaf in file.leaves.items():
            is_image = (path[0], "bytes") in file.leaves  # a struct of bytes and a file's name
            if path[0] not in info.videos and (not is_image or path[1] == "bytes"):
                self.leaves[key := path[0] if is_image else ".".join(path)] = leaf
                if leaf.item.dtype != object:
                    folder.note_if_misdeclared(key, leaf.item)
        stored = {*info.videos, *(path[0] for path in file.leaves)}
        self.not_stored = {}
        for key in (key for key in info.features if key not in stored):
            if not key.startswith("observation"):
                self.not_stored[key] = _NOT_STORED
            else:
                folder.doubts.note(_NO_COLUMN, key)
        self.task_runs = file.runs("task_index") if "task_index" in self.leaves else None
        self._spans: dict[float, list[tuple[int, int]]] = defaultdict(list)
        if "episode_index" in self.leaves:
            starts, numbers = file.runs("episode_index")
            for index, span in zip(numbers, itertools.pairwise([*starts, file.rows]), strict=True):
                self._spans[index].append(span)
            if self._spans.keys() - {entry.number for entry in entries}:
                folder.findings.note(
                    "has rows of episodes that meta/episodes does not put there", name
                )
        elif (stated := sum(entry.length for entry in entries)) != file.rows:
            raise file.file.error(f"has {file.rows:,} rows, but meta/episodes says {stated:,}.")
        else:
            start = 0
            for entry in sorted(entries, key=lambda entry: entry.first_index or 0):
                self._spans[entry.number].append((start, start := start + entry.length))

    def start_of(self, entry: _Entry) -> int:
        spans = self._spans.get(entry.number, [(0, 0)])
        found = f"rows with episode_index {entry.number}"
        if len(spans) > 1:
            raise self.file.file.error(f"has {found} in {len(spans):,} separate places.")
        if (rows := spans[0][1] - spans[0][0]) != entry.length:
            stated = f"meta/episodes gives the length {entry.length:,}"
            raise self.file.file.error(f"has {rows:,} {found}, but {stated}.")
        return spans[0][0]

    def tasks_in(self, start: int, length: int) -> list[tuple[int, int]]:
        """Each task_index of these rows, with the first of them that has it."""
        starts, indices = self.task_runs or ([], [])
        runs = range(bisect.bisect(starts, start) - 1, bisect.bisect_left(starts, start + length))
        return [(max(starts[run] - start, 0), indices[run]) for run in runs] if length else []


def _strides(column: object) -> set[float]:
    """The differences between neighbouring rows, as -1, 0, 1, or 2 for any more."""
    if not isinstance(column, Column) or column.item.dtype == object:
        return set()
    gaps = (np.diff(piece.astype(float), axis=0).clip(-1, 2) for piece in pieces([column]))
    return {stride for each in gaps for stride in np.unique(np.floor(each)).tolist()}
