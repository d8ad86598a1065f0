"""Gathers steps from disk: finds where each lies, and reads each chunk of rows once."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.tree import fields_of, join
from obsbuf._datasets.casts import conformed
from obsbuf._datasets.collection import Collection
from obsbuf._datasets.columns import Column, joined, rows_per_piece
from obsbuf._datasets.errors import DemoError
from obsbuf._datasets.pool import run_in_parallel
from obsbuf._datasets.roles import FLAGS, role_of
from obsbuf._memory.packing import Array, Spec

_KEPT_BYTES = 96 << 20
_SMALL_ROW = 1 << 12
_REWARD_FIX = (
    "Batches of demonstrations have float32 rewards. Rescale them in the file, or read them as they"
    " are from episodes, or with `extend` into a buffer that declares their dtype."
)
_Wish = tuple[Array, Array, Array]  # episodes, rows in them, and the array that they go to
_Run = dict[int, list[tuple[Array, int]]]  # rows that lie close together, and where each goes


class Reading(NamedTuple):
    """What makes one sample: a step, or with `length` a run of steps within an episode."""

    length: int | None
    next_obs: bool
    pad: bool = False
    obs_length: int | None = None


class _Table:
    """One path over all episodes."""

    def __init__(self, columns: list[Column]) -> None:
        self.columns, self.item = columns, columns[0].item
        self._starts = np.cumsum([0, *(column.rows for column in columns)])
        self.nbytes = int(self._starts[-1]) * self.item.nbytes
        self.is_kept = False
        self._whole: Array | None = None

    def jobs(self, wanted: list[_Wish]) -> Iterator[Callable[[], None]]:
        """Calls that fill the targets. Each reads one run."""
        places, targets = [], []
        for episodes, rows, target in wanted:
            places.append((self._starts[episodes] + rows).ravel())
            targets.append(target.reshape(rows.size, *self.item.shape))
        if self.is_kept:
            if self._whole is None:
                self._whole = joined(self.columns)
            for target, rows in zip(targets, places, strict=True):
                target[...] = self._whole[rows]
            return
        rows = np.concatenate(places)
        order = np.argsort(rows)
        owners = np.searchsorted(self._starts, rows[order], "right") - 1
        local = (rows[order] - self._starts[owners]).tolist()
        slots = [(target, i) for target in targets for i in range(len(target))]
        run: _Run = {}
        episode, last, most = 0, 0, rows_per_piece(self.columns[:1])
        for owner, row, number in zip(owners.tolist(), local, order.tolist(), strict=True):
            is_near = owner == episode and row - last <= self.columns[owner].chunk_rows
            if run and not (is_near and len(run) < most):
                yield functools.partial(_read_run, self.columns[episode], run)
                run = {}
            episode, last = owner, row
            run.setdefault(row, []).append(slots[number])
        yield functools.partial(_read_run, self.columns[episode], run)


def _read_run(column: Column, run: _Run) -> None:
    for values, slots in zip(column.each([*run]), run.values(), strict=True):
        for target, i in slots:
            target[i] = values


class Sampler:
    """Numbers the samples of a collection, and reads them."""

    def __init__(self, collection: Collection) -> None:
        if not collection.steps:
            raise DemoError("There are no steps to sample.")
        episodes = [episode for episode in collection.episodes if episode.steps]
        typical = episodes[0]
        paths = [path for path in typical.columns if role_of(path) != "extras"]
        self._tables = {path: _Table([e.columns[path] for e in episodes]) for path in paths}
        self._trees = {role: collection.tree(role) for role in ("obs", "action")}
        self._steps = np.array([episode.steps for episode in episodes])
        self._firsts = np.cumsum(self._steps) - self._steps
        self._lacks_last = typical.lacks_last_obs
        self._reward_casts = {
            path: conformed(path, Field(column.item.shape, "float32"), _REWARD_FIX)
            for path, column in typical.of("reward").items()
            if column.item.dtype != np.float32
        }
        self._numbering = functools.lru_cache(8)(self._number)
        self.layout = functools.lru_cache(8)(self._layout)
        room = _KEPT_BYTES  # for small rows, which cost as much to seek as a frame
        for table in sorted(self._tables.values(), key=lambda table: table.nbytes):
            table.is_kept = table.item.nbytes <= _SMALL_ROW and table.nbytes <= room
            room -= table.nbytes * table.is_kept

    def count(self, reading: Reading) -> int:
        return int(self._numbering(reading)[1][-1])

    def _number(self, reading: Reading) -> tuple[Array, Array]:
        """The steps of each episode that can be used, and the number of its first sample."""
        usable = self._steps - (reading.next_obs and self._lacks_last)
        needed = 1 if reading.pad else reading.length or 1
        starts = np.cumsum([0, *np.maximum(usable - needed + 1, 0)])
        if not starts[-1] and not usable.any():
            fix = "Sampled by themselves, the demonstrations give their steps with next_obs=False."
            raise DemoError(f"No step has a stored successor. {fix}")
        if not starts[-1]:
            longest = f"the longest episode has {usable.max():,} that can be sampled"
            fix = "Lower it. Sampled by themselves, the demonstrations also take pad=True."
            raise DemoError(f"length: {needed:,} steps do not fit, as {longest}. {fix}")
        return usable, starts

    def _layout(self, reading: Reading, size: int) -> dict[str, Spec]:
        """The arrays of a batch, by path."""
        lead = (size, reading.length) if reading.length else (size,)
        frames = (size, reading.obs_length) if reading.obs_length else lead
        specs = {}
        for role in ("obs", "next_obs", "action") if reading.next_obs else ("obs", "action"):
            tree = self._trees[role.removeprefix("next_")]
            for path, field in fields_of(tree).items() if tree else ():
                batch = lead if role == "action" else frames
                specs[join(role, path)] = Spec((*batch, *field.shape), field.dtype)
        dtypes = {name: "bool" for name in FLAGS if name in self._tables}
        if "terminated" in dtypes:
            dtypes["discount"] = "float32"
        dtypes |= {"index": "int64", "weight": "float32"}
        if reading.length:
            dtypes["first"] = "bool"
        for path, table in self._tables.items():
            if role_of(path) == "reward":
                specs[path] = Spec((*lead, *table.item.shape), np.dtype("float32"))
        return specs | {name: Spec(lead, np.dtype(dtype)) for name, dtype in dtypes.items()}

    def fill(self, reading: Reading, numbers: Array, gamma: float, arrays: list[Array]) -> None:
        """Read the samples with these numbers into arrays of their `layout`."""
        targets = dict(zip(self.layout(reading, len(numbers)), arrays, strict=True))
        usable, starts = self._numbering(reading)
        episodes = np.searchsorted(starts, numbers, "right") - 1
        wished = numbers - starts[episodes]
        if reading.length:
            episodes, wished = episodes[:, None], wished[:, None] + np.arange(reading.length)
            targets["first"][...] = wished == 0
        rows = np.minimum(wished, usable[episodes] - 1)
        targets["weight"][...] = rows == wished
        targets["index"][...] = self._firsts[episodes] + rows
        frames = rows[:, : reading.obs_length] if reading.length else rows

        wanted: dict[str, list[_Wish]] = {path: [] for path in self._tables}
        stored = {
            path: np.empty(
                (rows.size, *self._tables[path].item.shape), self._tables[path].item.dtype
            )
            for path in self._reward_casts
        }
        for path, target in (targets | stored).items():
            if path in wanted:
                is_frame = role_of(path) in ("obs", "next_obs")
                wanted[path].append((episodes, frames if is_frame else rows, target))
            elif role_of(path) == "next_obs":
                wanted[path.removeprefix("next_")].append((episodes, frames + 1, target))
        jobs = [
            job for path, each in wanted.items() if each for job in self._tables[path].jobs(each)
        ]
        run_in_parallel(lambda job: job(), jobs)
        for path, rewards in stored.items():
            targets[path][...] = self._reward_casts[path](rewards).reshape(targets[path].shape)
        if "discount" in targets:
            targets["discount"][...] = np.where(targets["terminated"], 0, gamma)
