"""LeRobot's numbered Parquet and MP4 files. Each holds whole episodes, up to a size."""

import contextlib
import io
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from obsbuf._datasets.mp4 import Mp4Writer
from obsbuf._datasets.pool import run_in_parallel
from obsbuf._memory.packing import Array

FILES_PER_CHUNK, DATA_MB, VIDEO_MB = 1000, 100, 200
_NUMBERED = "chunk-{chunk_index:03d}/file-{file_index:03d}"
DATA_PATH, VIDEO_PATH = f"data/{_NUMBERED}.parquet", f"videos/{{video_key}}/{_NUMBERED}.mp4"
EPISODES_PATH = f"meta/episodes/{_NUMBERED}.parquet"
_KEYFRAME_EVERY = 2  # as LeRobot's, so that any frame is quick to reach
_VIDEO_SECONDS = 1000  # later, LeRobot's float32 times are too coarse for its own tolerance
_GROUP_BYTES, _GROUP_BATCHES = 1 << 22, 64


class _Series:
    """Files that follow one another. `close` is for after a failure."""

    def __init__(self, folder: Path, template: str, megabytes: float, key: str = "") -> None:
        self._folder, self._template, self._key = folder, template, key
        self._limit, self._number, self._rows = megabytes * 2**20, 0, 0
        self._writer: Any = None

    def begin_episode(self, rows: int) -> dict[str, int]:
        """Turn to the next file if this one is unlikely to hold them. Returns where they go."""
        if self._rows and not self._has_room(rows):
            self.finish()
            self._number, self._rows = self._number + 1, 0
        return self._place()

    def finish(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        if self._writer:
            with contextlib.suppress(OSError):
                self._writer.close()

    def _size(self) -> int:
        raise NotImplementedError

    def _has_room(self, rows: int) -> bool:
        return self._size() * (1 + rows / self._rows) <= self._limit

    def _place(self) -> dict[str, int]:
        chunk, file = divmod(self._number, FILES_PER_CHUNK)
        return {"chunk_index": chunk, "file_index": file}

    def _new_path(self) -> Path:
        path = self._folder / self._template.format(video_key=self._key, **self._place())
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


class Tables(_Series):
    def __init__(self, folder: Path, template: str) -> None:
        super().__init__(folder, template, DATA_MB)
        self._file: Any = None
        self._held: list[Any] = []
        self._held_bytes = 0

    def add(self, columns: dict[str, Any]) -> None:
        self._held.append(batch := pa.record_batch(columns))
        self._rows += len(batch)
        self._held_bytes += batch.nbytes
        if self._held_bytes >= _GROUP_BYTES or len(self._held) >= _GROUP_BATCHES:
            self._write_group()

    def finish(self) -> None:
        self._write_group()
        self._writer.close()
        self._file.close()
        self._writer = self._file = None

    def close(self) -> None:
        super().close()
        if self._file is not None:
            self._file.close()

    def _size(self) -> int:
        return self._held_bytes + (int(self._file.tell()) if self._writer else 0)

    def _write_group(self) -> None:
        if self._held:
            table = pa.Table.from_batches(self._held)
            self._held, self._held_bytes = [], 0
            if not self._writer:
                self._file = _create(self._new_path())
                self._writer = pq.ParquetWriter(self._file, table.schema, write_page_checksum=True)
            self._writer.write_table(table)


class Videos(_Series):
    def __init__(self, folder: Path, key: str, fps: float) -> None:
        super().__init__(folder, VIDEO_PATH, VIDEO_MB, key)
        self._fps, self._first = fps, 0

    def begin_episode(self, rows: int) -> dict[str, Any]:
        place, self._first = super().begin_episode(rows), self._rows
        start, stop = self._rows / self._fps, (self._rows + rows) / self._fps
        return place | {"from_timestamp": start, "to_timestamp": stop}

    def add(self, frames: Array) -> None:
        if not self._writer:
            height, width = frames.shape[1:3]
            self._writer = Mp4Writer(self._new_path(), height, width, self._fps, _KEYFRAME_EVERY)
        for frame in frames:
            self._writer.add(frame, is_keyframe=self._rows == self._first)
            self._rows += 1

    def finish(self) -> None:
        self._writer.finish()
        self._writer = None

    def _size(self) -> int:
        return int(self._writer.nbytes)

    def _has_room(self, rows: int) -> bool:
        return super()._has_room(rows) and self._rows + rows <= _VIDEO_SECONDS * self._fps


def as_lists(rows: Array) -> Any:
    """Nested lists, with an element for each row."""
    values = pa.array(np.ascontiguousarray(rows).ravel())
    for size in reversed(rows.shape[1:]):
        values = pa.ListArray.from_arrays(np.arange(0, len(values) + 1, size, dtype="i4"), values)
    return values


def as_numbers(rows: Array) -> Any:
    """As LeRobot stores them: one number plainly, and a vector as a list of fixed size."""
    if rows.ndim > 2:
        return as_lists(rows)
    values = as_lists(rows.ravel())
    return (
        values if rows.shape[1] == 1 else pa.FixedSizeListArray.from_arrays(values, rows.shape[1])
    )


def as_images(frames: Array, level: int) -> Any:
    images = [b""] * len(frames)

    def encode(i: int) -> None:
        Image.fromarray(frames[i]).save(data := io.BytesIO(), "PNG", compress_level=level)
        images[i] = data.getvalue()

    run_in_parallel(encode, range(len(frames)))
    parts = pa.array(images, pa.binary()), pa.nulls(len(images), pa.string())
    return pa.StructArray.from_arrays(parts, ["bytes", "path"])


def as_row(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: as_lists(value[None]) if isinstance(value, np.ndarray) else pa.array([value])
        for key, value in values.items()
    }


def write_tasks(folder: Path, tasks: Iterable[str]) -> None:
    """LeRobot reads them with pandas, and expects the text to be the index."""
    texts, index = list(tasks), "__index_level_0__"
    columns = [
        {"name": name, "field_name": field, "pandas_type": kind, "numpy_type": dtype}
        for name, field, kind, dtype in [
            ("task_index", "task_index", "int64", "int64"),
            (None, index, "unicode", "object"),
        ]
    ]
    layout = {"index_columns": [index], "columns": [each | {"metadata": None} for each in columns]}
    table = pa.table({"task_index": range(len(texts)), index: texts})
    with _create(folder / "meta" / "tasks.parquet") as file:
        pq.write_table(table.replace_schema_metadata({"pandas": json.dumps(layout)}), file)


def _create(path: Path) -> Any:
    return pa.OSFile(os.fsencode(path), "wb")
