"""Steps on their way from a collector to a shard, with each frame once."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._memory.packing import Array, Spec, round_up
from obsbuf._replay.host import HostStorage
from obsbuf._replay.records import Records
from obsbuf._replay.saved import frame_shape, frames_of
from obsbuf._replay.storage import Settings, stack_of

_LINK = Spec((), np.dtype(np.uint32))
_LARGE_FIELD, _LINE = 4096, 64  # as in _core/store.c
_LARGE_STEP = 1 << 14  # bytes; copying a smaller one costs less than a further call


class Chunk(NamedTuple):
    """Rows are the steps of each lane in turn. A chunk needs no earlier one to be read."""

    spans: list[tuple[int, int, int]]  # a lane of the shard; the writer's numbers for its steps
    frames: list[Array]  # for each field of obs; each value is a run of them
    whole: Array  # (field, row, obs or next_obs): whether the value shares no earlier frame
    others: list[Array]  # the leaves after next_obs
    firsts: Array


class Outbox(HostStorage):
    """A small store, which checks steps and compares their frames as any buffer's does.

    Chunks are read straight from its records, since a gather would put every stack together again.
    """

    def __init__(self, settings: Settings, envs: int, steps: int) -> None:
        settings = dataclasses.replace(
            settings, envs=envs, capacity=steps, n_step=1, prioritized=False, device=None
        )
        super().__init__(settings, records := Records(settings, False, None, None))
        self._slots, fields = steps + records._spare_slots, settings.obs_fields
        specs = [frame_spec(field) for field in fields]
        specs += [_LINK._replace(shape=(min(stack_of(field)[1], 2),)) for field in fields]
        specs += [Spec((), np.dtype(bool)), *settings.plan.specs(())[2 * len(fields) :]]
        places, size, end = envs * self._slots, records._record_bytes, 0
        rings = np.frombuffer(records.mapping, np.uint8)[: records._last_ring][-places * size :]
        self._columns: list[tuple[Array, Spec]] = []
        for spec in specs:  # the order and alignment of `lay_out_record`
            start = round_up(end, _LINE if spec.nbytes >= _LARGE_FIELD else 1)
            end = start + spec.nbytes
            self._columns.append((rings.reshape(places, size)[:, start:end], spec))
        assert size in (round_up(end, 4), round_up(end, _LINE))

    def chunk(self, lanes: Array, names: Array, starts: Array, stops: Array) -> Chunk:
        """The steps from `starts` to before `stops` of `lanes`, which the shard calls `names`."""
        settings, n, counts = self.settings, len(self.settings.obs_fields), stops - starts
        lane = lanes.repeat(counts)
        step = np.arange(len(lane)) + (stops - counts.cumsum()).repeat(counts)
        place, following = (lane * self._slots + t % self._slots for t in (step, step + 1))

        whole = np.zeros((n, len(lane), 2), bool)
        for i in range(n):
            links = self._take(n + i, place)
            whole[i, :, : links.shape[1]] = links != 0
        whole[:, step == starts.repeat(counts), 0] = True
        odd = np.flatnonzero(whole.any((0, 2)))
        values = [np.empty(*spec) for spec in settings.batch_specs(odd.shape, first=True).values()]
        self.read(settings.indices(lane[odd], step[odd]), values)

        logs = []
        for i, field in enumerate(settings.obs_fields):
            depth = stack_of(field)[1]
            at = _starts(whole[i], depth)
            logs.append(log := self._take(i, following.repeat(np.diff(at[:, 1], prepend=-depth))))
            for side in (0, 1):
                wanted = whole[i, odd, side]
                rows = at[odd[wanted], side, None] + np.arange(depth)
                log[rows] = frames_of(field, values[side * n + i])[wanted]
        firsts, *others = (self._take(i, place) for i in range(2 * n, len(self._columns)))
        spans = np.stack([names, starts, stops], 1)[counts > 0].tolist()
        return Chunk(list(map(tuple, spans)), logs, whole, others, firsts)

    def _take(self, column: int, places: Array) -> Array:
        data, (shape, dtype) = self._columns[column]
        return np.ndarray((len(places), *shape), dtype, np.ascontiguousarray(data[places]))


def frame_spec(field: Field) -> Spec:
    return Spec(frame_shape(field), field.dtype)


def _starts(whole: Array, depth: int) -> Array:
    """The frame at which each obs and next_obs starts."""
    starts: Array = np.where(whole, depth, [0, 1]).cumsum().reshape(-1, 2) - depth
    return starts


class Reader:
    """Gives a chunk's rows as the arguments of `extend`. Large stacks stay views of its frames."""

    def __init__(self, chunk: Chunk, settings: Settings) -> None:
        self._chunk, self._plan, self._fields = chunk, settings.plan, settings.obs_fields
        self._stacks, self._starts = [], []
        for field, log, whole in zip(self._fields, chunk.frames, chunk.whole, strict=True):
            axis, depth = stack_of(field)
            windows = np.lib.stride_tricks.sliding_window_view(log, depth, 0)
            self._stacks.append(np.moveaxis(windows, -1, 1 + axis))
            self._starts.append(_starts(whole, depth))
        self._jumps = np.asarray(chunk.whole.any((0, 2)))
        self._jumps[1:] |= chunk.whole[:, :-1, 1].any(0)
        self._jumps &= sum(spec.nbytes for spec in self._plan.specs(())) >= _LARGE_STEP

    def pieces(self, start: int, stop: int) -> Iterator[tuple[Any, Array]]:
        cuts = start + 1 + np.flatnonzero(self._jumps[start + 1 : stop])
        for low, high in itertools.pairwise([start, *cuts.tolist(), stop]):
            leaves = []
            for side, i in itertools.product((0, 1), range(len(self._fields))):
                at = self._starts[i][low:high, side]
                rows = slice(at[0], at[-1] + 1) if at[-1] - at[0] < len(at) else at
                leaves.append(self._stacks[i][rows].reshape(len(at), *self._fields[i].shape))
            leaves += [leaf[low:high] for leaf in self._chunk.others]
            yield self._plan.nest(leaves), self._chunk.firsts[low:high]
