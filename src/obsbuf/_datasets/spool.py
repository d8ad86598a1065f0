"""The rows of running episodes: the newest in memory, and the rest in a nameless file."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np

from obsbuf._datasets.columns import Column, ReadAhead
from obsbuf._files.atomic import reported_as
from obsbuf._memory.limits import require_memory
from obsbuf._memory.packing import Array, Spec

_MEMORY_BYTES = 1 << 24
_MOST_ROWS = 4096


class Spool:
    """Each env has a ring of rows. A full ring goes to the file as one block, column by column.

    The caller counts the rows, so one that was written and not counted is simply written again.
    """

    def __init__(self, folder: Path, items: Mapping[str, Spec], envs: int) -> None:
        row_bytes = sum(item.nbytes for item in items.values())
        # At least two, so that writing a row leaves the one before it.
        self._size = size = min(max(2, _MEMORY_BYTES // (row_bytes * envs)), _MOST_ROWS)
        sizes = {path: envs * size * item.nbytes for path, item in items.items()}
        require_memory("The recorder", sizes, "Record fewer envs.")
        self._rings = {path: np.empty((envs, size, *i.shape), i.dtype) for path, i in items.items()}
        starts = np.cumsum([0, *(size * item.nbytes for item in items.values())]).tolist()
        self._starts, self._block_bytes = dict(zip(items, starts, strict=False)), starts[-1]
        self._blocks: list[list[int]] = [[] for _ in range(envs)]
        self._free: list[int] = []
        self._folder, self._count = folder, 0
        self._file: IO[bytes] | None = None

    def write(self, envs: Array, rows: Array, values: Mapping[str, Array]) -> None:
        """Set one row of each of these envs: that after its last."""
        starts_over = (rows > 0) & (rows % self._size == 0)
        for env, row in zip(envs[starts_over].tolist(), rows[starts_over].tolist(), strict=True):
            if len(self._blocks[env]) < row // self._size:
                self._spill(env)
        for path, ring in self._rings.items():
            ring[envs, rows % self._size] = values[path]

    def newest(self, path: str, envs: Array, rows: Array) -> Array:
        """The last row of each of these envs, given its number."""
        values: Array = self._rings[path][envs, rows % self._size]
        return values

    def columns(self, env: int, rows: int) -> dict[str, Column]:
        return {path: _Spooled(self, path, env, rows) for path in self._rings}

    def release(self, env: int) -> None:
        self._free += self._blocks[env]
        self._blocks[env] = []

    def close(self) -> None:
        self._rings = {}
        if self._file:
            self._file.close()

    def _spill(self, env: int) -> None:
        if not self._free:
            self._free, self._count = [self._count], self._count + 1
        with reported_as(self._folder):
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            self._file.seek(self._free[-1] * self._block_bytes)
            for ring in self._rings.values():
                rest = ring[env].reshape(-1).view(np.uint8).data
                while rest:
                    rest = rest[self._file.write(rest) :]
        self._blocks[env].append(self._free.pop())

    def _block(self, path: str, env: int, number: int) -> Array:
        ring: Array = self._rings[path][env]
        if number == len(self._blocks[env]):
            return ring
        assert self._file
        self._file.seek(self._blocks[env][number] * self._block_bytes + self._starts[path])
        return np.fromfile(self._file, ring.dtype, ring.size).reshape(ring.shape)


class _Spooled(Column):
    def __init__(self, spool: Spool, path: str, env: int, rows: int) -> None:
        ring = spool._rings[path]
        super().__init__(rows, Spec(ring.shape[2:], ring.dtype), spool._size)
        self._spool, self._path, self._env = spool, path, env

    def read(self, start: int, stop: int, ahead: ReadAhead | None = None) -> Array:
        if ahead and start < stop:
            return ahead.read(self, start, stop)
        size = self.chunk_rows
        blocks = [
            self._spool._block(self._path, self._env, first // size)[max(start - first, 0) :]
            for first in range(start - start % size, stop, size)
        ]
        empty = np.empty((0, *self.item.shape), self.item.dtype)
        return np.concatenate([empty, *blocks])[: stop - start]


class Prefixed(Column):
    """One row, and then those of a column."""

    def __init__(self, first: Array, rest: Column) -> None:
        super().__init__(1 + rest.rows, rest.item)
        self._first, self._rest = first, rest

    def read(self, start: int, stop: int, ahead: ReadAhead | None = None) -> Array:
        rows = self._rest.read(max(start - 1, 0), max(stop - 1, 0), ahead)
        return rows if start else np.concatenate([self._first[:stop], rows])
