"""Writes columns as gzip chunks, compressed on several threads, a few megabytes at a time."""

import contextlib
import functools
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from obsbuf._contract.tree import fields_of, join
from obsbuf._datasets.collection import Collection, inferred
from obsbuf._datasets.columns import Column, pieces
from obsbuf._datasets.containers.hdf5.files import LOCK, bound_cache
from obsbuf._datasets.containers.hdf5.tree import plain
from obsbuf._datasets.pool import offer
from obsbuf._datasets.roles import role_of
from obsbuf._files.atomic import replacing_hdf5
from obsbuf._files.deflate import deflate
from obsbuf._files.names import dataset_names
from obsbuf._memory.packing import Array, Spec
from obsbuf._threads import Task

_CHUNK_BYTES = 1 << 14  # a larger row has a chunk to itself
_TASK_BYTES = 1 << 20
_PENDING_BYTES = 1 << 24
_PENDING_TASKS = 256


class Output(NamedTuple):
    """Where and how to write."""

    path: Path
    level: int
    check_vacant: Callable[[], None]
    progress: Callable[[int, int], object]
    # For LeRobot
    fps: float | None = None
    task: str | None = None
    lossless: bool = False
    has_renamed_fields: bool = False


class Writer:
    def __init__(self, file: Any, check: Callable[[], None], output: Output, total: int) -> None:
        self.file, self._check, self._output = file, check, output
        self._done, self._total = 0, total
        self._pending: deque[tuple[Any, int, int, Task[list[bytes]]]] = deque()
        self._pending_bytes = 0

    def write(self, name: str, columns: list[Column]) -> None:
        """One dataset of like columns, end to end."""
        self.stream(name, columns[0].item, pieces(columns), sum(c.rows for c in columns))

    def stream(self, name: str, item: Spec, parts: Iterable[Array], rows: int | None) -> None:
        """Without `rows`, the dataset grows with what arrives."""
        if rows == 0 or not item.nbytes:
            self.file.create_dataset(name, (rows, *item.shape), item.dtype)
            return
        chunk_rows = max(1, min(_CHUNK_BYTES // item.nbytes, rows or _CHUNK_BYTES))
        dataset = self.file.create_dataset(
            name,
            (rows or 0, *item.shape),
            item.dtype,
            maxshape=(rows, *item.shape),
            chunks=(chunk_rows, *item.shape),
            compression=self._output.level or "gzip",
            compression_opts=None if self._output.level else 0,
        )
        at = 0
        for block in _regrouped(
            parts, chunk_rows * max(1, _TASK_BYTES // (chunk_rows * item.nbytes))
        ):
            if rows is None:
                dataset.resize(at + len(block), axis=0)
            offer(task := Task(functools.partial(_compress, block, chunk_rows, self._output.level)))
            self._pending.append((dataset, at, block.nbytes, task))
            self._pending_bytes += block.nbytes
            at += len(block)
            while self._pending_bytes > _PENDING_BYTES or len(self._pending) > _PENDING_TASKS:
                self._store_oldest()

    def finish(self) -> None:
        while self._pending:
            self._store_oldest()
        self._output.check_vacant()

    def _store_oldest(self) -> None:
        dataset, at, size, task = self._pending.popleft()
        chunk_rows, *others = dataset.chunks
        task.run()
        for i, chunk in enumerate(task.result()):
            with LOCK:
                dataset.id.write_direct_chunk((at + i * chunk_rows, *[0] * len(others)), chunk)
        self._check()
        self._pending_bytes -= size
        self._done += size
        self._output.progress(min(self._done, self._total), self._total)


@contextlib.contextmanager
def writing(path: Path, output: Output, collection: Collection) -> Iterator[Writer]:
    """The file appears whole when the block ends, or not at all."""
    columns = (column for episode in collection.episodes for column in episode.columns.values())
    total = sum(column.rows * column.item.nbytes for column in columns)
    with replacing_hdf5(path) as (file, check):
        bound_cache(file)
        yield (writer := Writer(file, check, output, total))
        writer.finish()


def _regrouped(parts: Iterable[Array], rows: int) -> Iterator[Array]:
    """The same rows in blocks of one size, but for the last."""
    held: list[Array] = []
    count = 0
    for piece in parts:
        while len(piece):
            held.append(piece[: rows - count])
            piece, count = piece[rows - count :], count + len(held[-1])
            if count == rows:
                yield np.concatenate(held) if len(held) > 1 else held[0]
                held, count = [], 0
    if held:
        yield np.concatenate(held)


def _compress(block: Array, chunk_rows: int, level: int) -> list[bytes]:
    if short := -len(block) % chunk_rows:
        block = np.concatenate([block, np.zeros((short, *block.shape[1:]), block.dtype)])
    chunks = np.ascontiguousarray(block).reshape(len(block) // chunk_rows, -1)
    return [deflate(chunk, level) for chunk in chunks]


def stored_names(collection: Collection) -> dict[str, str]:
    """For each path, a name that HDF5 does not misread."""
    names: dict[str, str] = {}
    for role in dict.fromkeys(map(role_of, columns := collection.column_per_path)):
        tree = None if role == "extras" else collection.tree(role.removeprefix("next_"))
        tree = tree or inferred(role, columns)
        paths = (join(role, path) for path in fields_of(tree))
        names.update(zip(paths, dataset_names(tree, role), strict=True))
    return names


def as_json(value: Any) -> str:
    return json.dumps(value, default=plain)
