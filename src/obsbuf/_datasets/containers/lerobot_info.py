"""LeRobot's `meta/info.json`, its templates for paths, and its JSON Lines files."""

import math
import re
import string
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from obsbuf._contract.tree import MAX_FIELDS
from obsbuf._datasets.containers.folder import Folder
from obsbuf._datasets.errors import DemoError, listed, shown
from obsbuf._datasets.text_files import json_object, parsed, read_text
from obsbuf._errors import brief
from obsbuf._memory.packing import Spec

_V2_PATHS = {
    "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}
_V2_NAMES = ("episode_index", "episode_chunk", "chunk_index")
_V3_NAMES = ("chunk_index", "episode_chunk", "file_index", "episode_file")


class Info:
    def __init__(self, folder: Folder) -> None:
        path = folder.text_file("meta/info.json")
        self._folder, self.where = folder, shown(path)
        self.document = info = parsed(read_text(path), self.where)
        version, storage = info.get("codebase_version"), info.get("storage_format")
        if not (isinstance(version, str) and re.fullmatch(r"v?[23]\.[0-9]+", version)):
            raise self._refusal("codebase_version", "v2.0, v2.1 or v3.0", version)
        if storage not in (None, "parquet", "lerobot"):
            raise self._refusal("storage_format", "Parquet with MP4", storage)
        self.is_v2, self.fps = version.lstrip("v")[0] == "2", number(info, "fps", self.where)
        if not self.fps:
            raise self._refusal("fps", "more than 0", self.fps)
        features = info.get("features")
        is_table = isinstance(features, dict) and len(features) <= MAX_FIELDS
        if not (is_table and all(isinstance(each, dict) for each in features.values())):  # type: ignore[union-attr]
            raise self._refusal(
                "features", f"an object of at most {MAX_FIELDS:,} objects", features
            )
        self.features: dict[str, dict[str, Any]] = info["features"]
        self.videos = [key for key, each in self.features.items() if each.get("dtype") == "video"]
        self._chunk = whole(info, "chunks_size", self.where, 1000) or 1000
        self._check_template("data_path")
        if self.videos:
            self._check_template("video_path")

    def v2_file(self, episode: int, camera: str | None = None) -> str:
        """Some datasets state a wrong template, and have their files in the usual places."""
        key, chunk = "data_path" if camera is None else "video_path", episode // self._chunk
        values = dict(zip(_V2_NAMES, (episode, chunk, chunk), strict=True), video_key=camera)
        stated, usual = self.document[key].format(**values), _V2_PATHS[key].format(**values)
        is_wrong = stated != usual and not self._folder.has(stated) and self._folder.has(usual)
        return usual if is_wrong else str(stated)

    def v3_file(self, chunk: int, file: int, camera: str | None = None) -> str:
        values = dict(zip(_V3_NAMES, (chunk, chunk, file, file), strict=True), video_key=camera)
        template = self.document["data_path" if camera is None else "video_path"]
        return sys.intern(template.format(**values))

    def video_info(self, key: str) -> dict[str, Any]:
        feature = self.features[key]
        return json_object(feature.get("video_info")) | json_object(feature.get("info"))

    def is_depth(self, key: str) -> bool:
        info = self.video_info(key)
        is_deep = str(info.get("video.pix_fmt")).startswith("gray1")
        return bool(info.get("is_depth_map") or info.get("video.is_depth_map") or is_deep)

    def declares(self, key: str, item: Spec, is_frame: bool) -> bool:
        """Frames may be declared channels first, and shape [1] is stored as a scalar."""
        shape, dtype = self.features[key].get("shape"), self.features[key].get("dtype")
        if is_frame:
            height, width, *_ = item.shape
            return isinstance(shape, list) and [height, width] in (shape[:2], shape[1:])
        return dtype == item.dtype.name and shape in ([*item.shape], [*item.shape] or [1])

    def splits(self) -> dict[str, range]:
        stated = json_object(self.document.get("splits")).items()
        spans = {name: re.fullmatch(r"([0-9]{1,18}):([0-9]{1,18})", str(at)) for name, at in stated}
        return {name: range(int(span[1]), int(span[2])) for name, span in spans.items() if span}

    def _check_template(self, key: str) -> None:
        """`str.format` would follow attributes, and pad to any width."""
        template: Any = self.document.get(key)
        specs = dict.fromkeys(_V2_NAMES if self.is_v2 else _V3_NAMES, r"(0?[0-9]{1,2})?d?")
        specs |= {"video_key": "s?"} if key == "video_path" else {}
        try:
            is_plain = len(template) < 1024 and all(
                name is None or (not conversion and re.fullmatch(specs[name], spec or ""))
                for _, name, spec, conversion in string.Formatter().parse(template)
            )
        except (KeyError, TypeError, ValueError):
            is_plain = False
        if not is_plain:
            raise self._refusal(key, f"a path whose only variables are {listed(specs)}", template)
        names = (template, *self.videos * (key == "video_path"))
        for name in map(str, names):
            if "\0" in name or name.startswith("/") or ".." in name.split("/"):
                raise DemoError(f"{self.where} names {shown(name)}, which is outside its folder.")
        if key == "video_path" and len(self.videos) > 1 and "{video_key" not in str(template):
            raise self._refusal(key, "{video_key} in it, as there are several cameras", template)

    def _refusal(self, key: str, expected: str, found: object) -> DemoError:
        return DemoError(f"{self.where}: {key}: expected {expected}, found {brief(found)}.")


def json_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line's object, after words for where it is."""
    name = shown(path)
    for count, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield (where := f"{name}, line {count}"), parsed(line, where)


def number(record: dict[str, Any], key: str, where: str, default: float | None = None) -> float:
    value: Any = record.get(key, default)
    if type(value) not in (int, float) or not 0 <= value < 1 << 62:
        found = brief(value) if key in record else "none"
        raise DemoError(f"{where}: {shown(key)}: expected a number of 0 or more, found {found}.")
    return value  # type: ignore[no-any-return]


def whole(record: dict[str, Any], key: str, where: str, default: int | None = None) -> int:
    """Some writers store every number as a float."""
    if (value := number(record, key, where, default)) != math.floor(value):
        raise DemoError(f"{where}: {shown(key)}: expected a whole number, found {value}.")
    return int(value)
