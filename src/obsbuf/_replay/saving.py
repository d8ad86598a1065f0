"""Takes a replay buffer's state to a file and back. docs/formats.md describes the file."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from obsbuf._core import native
from obsbuf._files.deflate import crc32
from obsbuf._files.hdf5 import growing_dataset, transfer
from obsbuf._memory.packing import Array, Spec
from obsbuf._replay.bulk import read_lane
from obsbuf._replay.host import HostStorage
from obsbuf._replay.pieces import PIECE_BYTES, Piece, runs_to_export
from obsbuf._replay.records import Records
from obsbuf._replay.resuming import runs_to_load
from obsbuf._replay.saved import CHUNK_BYTES, FORMAT, VERSION, SavedSteps
from obsbuf._replay.storage import Storage


def write(file: Any, storage: Storage, header: dict[str, Any], check: Callable[[], None]) -> None:
    """Fill a new `h5py.File` from a paused storage. `check` raises if a write has failed."""
    settings, layout = storage.settings, storage.settings.layout
    header = header | {"random": storage.random, "top": storage.max_mass}
    expected = dict.fromkeys(layout.tables, len(storage))
    expected |= dict.fromkeys(layout.encoded, storage.nbytes // (len(layout.encoded) or 1))
    tables = {name: _Table(file, name, row, expected[name]) for name, row in layout.tables.items()}
    bases = dict.fromkeys(tables, 0)

    def append(piece: Piece, names: Any) -> None:
        for name in names:
            data = piece[name].data
            tables[name].append(data[: -native.SLACK_BYTES] if name in layout.encoded else data)
        check()

    starts, counts = storage.spans().T
    runs = runs_to_export(np.arange(len(starts)), starts, counts)
    for piece in _export(storage, runs, bases):
        append(piece, tables)
    header["lanes"] = lanes = []
    for lane, (start, before, steps) in enumerate(np.c_[starts, counts, runs["done"]].tolist()):
        count, ended, cut = storage.lane(lane)
        if count != before:  # another process has moved on: use numbers that no step has had
            start, cut = count, True
        lanes.append({"start": start, "steps": steps, "ended": ended, "cut": cut})

    for lane, saved in enumerate(lanes[:-1] if settings.drops_reset_rows else ()):
        if saved["ended"] and saved["start"] and not saved["steps"]:
            last = runs_to_export([lane], [saved["start"] - 1], [saved["start"]])
            for piece in _export(storage, last, bases):  # a reset row is known by this step
                append(piece, tables.keys() - layout.step_tables)
                saved["last_obs"] = [
                    layout.column(piece, f"next_{c}").item() for c in layout.frames
                ]

    header["crc32"] = {name: table.crc for name, table in tables.items()}
    text = np.array([json.dumps(header).encode()])
    file.create_dataset("header", data=text, chunks=(1,), fletcher32=True)
    file.attrs.update(format=np.bytes_(FORMAT), version=VERSION)


def _export(storage: Storage, runs: Array, bases: dict[str, int]) -> Iterator[Piece]:
    """Steps on a GPU pass through a small store on the host."""
    settings, layout = storage.settings, storage.settings.layout
    if isinstance(storage, HostStorage):
        rows = PIECE_BYTES // layout.step_bytes + 1
        yield from storage.export(runs, min(rows, int(runs["left"].sum())), bases)
        return
    small = dataclasses.replace(settings, envs=1, capacity=settings.rows_per_piece, device=None)
    host = HostStorage(small, Records(small, False, None, None))
    read = storage.reader(settings.columns)
    for run in runs:
        host.clear()
        own = runs_to_export([0], *[[host.lane(0).count]] * 2)
        span = np.array([run["step"], run["step"] + run["left"]])
        for columns in read_lane(storage, read, int(run["lane"]), span):
            host.restore(columns, 0)
            own["left"] = rows = len(columns["first"])
            yield from host.export(own, rows, bases)
        run["done"] = own["done"][0]


def restore(file: SavedSteps, storage: Storage) -> None:
    """Fill a new storage, with the newest steps that fit it."""
    settings, lanes = storage.settings, file.header["lanes"]
    runs, starts = runs_to_load(file, settings)
    keeps_envs = len(lanes) == settings.envs + 1
    for lane, saved in enumerate(lanes if keeps_envs else ()):
        if "last_obs" in saved:
            storage.set_lane(lane, saved["start"] - 1, False, True)
            storage.extend(
                settings.step_of(file.step_at(saved["last_obs"])), np.ones(1, bool), lane
            )
    storage.clear()
    for lane, start in enumerate(starts):
        storage.set_lane(lane, start, False, True)

    for stretch in np.split(runs, np.flatnonzero(runs["row"][1:] != runs["stop"][:-1]) + 1):
        for start, stop, piece in file.pieces(*_edges(stretch)):
            low, high = stretch["stop"].searchsorted([start + 1, stop])
            part = stretch[low : high + 1].copy()
            part["is_cut"] &= part["row"] >= start
            for edge in ("row", "stop"):
                part[edge] = part[edge].clip(start, stop) - start
            storage.import_(file.layout, piece, part)

    for lane, start in enumerate(starts):
        saved = lanes[-1] if lane == settings.envs else lanes[lane] if keeps_envs else None
        storage.set_lane(lane, start, *((saved["ended"], saved["cut"]) if saved else (False, True)))
    file.verify()
    storage.random, storage.max_mass = file.header["random"], file.header["top"]


def _edges(runs: Array) -> tuple[int, int]:
    return (int(runs["row"][0]), int(runs["stop"][-1])) if len(runs) else (0, 0)


class _Table:
    """A dataset that grows by rows."""

    def __init__(self, file: Any, name: str, row: Spec, expected: int) -> None:
        self.crc, self._row, self._rows = 0, row, 0
        item = tuple(size or 1 for size in row.shape)
        chunk = min(CHUNK_BYTES // Spec(item, row.dtype).nbytes, expected // 16) or 1
        self._dataset = growing_dataset(file, name, row, (chunk, *item))

    def append(self, data: Array) -> None:
        start, self._rows = self._rows, self._rows + len(data)
        self._dataset.set_extent((self._rows, *self._row.shape))
        if data.size:
            self.crc = crc32(data, self.crc)
            values = data.view(self._row.dtype).reshape(-1, *self._row.shape)
            transfer(self._dataset, start, values, writes=True)
