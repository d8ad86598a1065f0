"""Batches that draw on several sources."""

import contextlib
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import numpy as np

from obsbuf._arguments import fixed_arguments, flag
from obsbuf._contract.nests import map_leaves
from obsbuf._device.names import device_of
from obsbuf._device.tensors import concatenate, dtype_name, is_tensor, to_host
from obsbuf._errors import DeviceError, DTypeError, ShapeError, brief, warn
from obsbuf._memory.packing import Array, Shape
from obsbuf._steps.batch import Batch
from obsbuf._steps.calls import ReadCalls, SampleCalls
from obsbuf._steps.errors import UnknownIndexError, UnreadableStepError, bad_index
from obsbuf._steps.priorities import read_priorities, refuse_bad_priorities
from obsbuf._steps.reads import Read
from obsbuf._steps.source import LaterBatch, hand_out
from obsbuf._threads import Background

_MOST_SOURCES, _FEW_SOURCES = 1024, 127
_SAME = "Declare the same fields in every source."


@fixed_arguments()
class Mixture(ReadCalls):
    """Joins batches from buffers and demonstrations, in fixed shares.

    Each source's count is its share of the batch, rounded up or down at random so that it is right
    on average. If any source delivers on an accelerator, all rows arrive there. What one source
    lacks, such as rewards, is None in the whole batch, and cannot be named in `read`.

    Args:
        shares: Each source with a number from 0 up. They need not sum to 1.
        seed: Makes the rounding and shuffling repeatable. The sources have their own seeds.
        shuffle: Put the rows in a random order. Otherwise they come source by source.
    """

    _shuffles = _has_warned = False  # which older pickles lack

    def __init__(
        self, shares: Mapping[Any, float], *, seed: int | None = None, shuffle: bool = False
    ) -> None:
        for source, share in shares.items():
            is_source = isinstance(source, SampleCalls) or hasattr(source, "sample_sequences")
            if isinstance(source, Mixture) or not is_source:
                raise TypeError(
                    f"Expected a replay buffer or demonstrations, found {brief(source)}."
                )
            if not (isinstance(share, numbers.Real) and 0 <= float(share) < math.inf):
                raise ValueError(
                    f"{brief(source)}: expected a share from 0 up, found {brief(share)}."
                )
        self._sources = [source for source, share in shares.items() if share]
        if not 0 < len(self._sources) <= _MOST_SOURCES:
            raise ValueError(f"Expected 1 to {_MOST_SOURCES:,} sources with a share above 0.")
        ends = np.cumsum([float(shares[source]) for source in self._sources])
        self._ends = ends / ends[-1]
        self._random, self._shuffles = np.random.default_rng(seed), flag("shuffle", shuffle)
        self._compare_gammas()

    def update_priorities(self, index: Any, priorities: Any) -> None:
        """Pass each priority on to its row's source, if that is prioritized."""
        index, priorities = (to_host(part).ravel() for part in read_priorities(index, priorities))
        shares = list(self._split(index.astype(np.int64)))
        if not any(samplers := [getattr(source, "sampler", None) for source in self._sources]):
            raise ValueError("Every source samples uniformly: pass sampler=Prioritized() to one.")
        alphas = np.array([0, *(sampler.alpha if sampler else 0 for sampler in samplers)])
        refuse_bad_priorities(priorities, alphas[index.astype(np.int64) >> self._index_bits])
        for number, _, own in shares:
            if samplers[number] and isinstance(source := self._sources[number], SampleCalls):
                with self._naming_own_indices(number):
                    source._require_known(own)
        for number, rows, own in shares:
            if samplers[number]:
                self._sources[number].update_priorities(own, priorities[rows])

    @property
    def _index_bits(self) -> int:
        """Those of a source's own index. Above them is its number, from 1."""
        return 56 if len(self._sources) <= _FEW_SOURCES else 52

    @property
    def _batch_device(self) -> str | None:
        return _common_device({getattr(each, "_batch_device", None) for each in self._sources})

    def _plan(self, read: Read) -> None:
        self._parts(read)

    def _parts(self, read: Read) -> dict[int, frozenset[str]]:
        """Those that each source gives, where that is known. Raises before any source has drawn."""
        plans = (s._plan(read) if isinstance(s, SampleCalls) else None for s in self._sources)
        return {number: plan.parts for number, plan in enumerate(plans) if plan}

    def _sample(self, size: int, read: Read) -> Batch:
        return self._mix(size, read, lambda source, count: _sample_now(source, count, read))()

    def _sample_later(
        self, size: int, read: Read, background: Background, spare_a_core: bool
    ) -> LaterBatch:
        def order(source: Any, count: int) -> LaterBatch:
            call = getattr(source, "sample_sequences" if read.length else "sample")
            if getattr(call, "__module__", "").startswith("obsbuf._"):  # and is not overridden
                later: LaterBatch = source._sample_later(count, read, background, spare_a_core)
                return later
            return _sample_now(source, count, read)

        return self._mix(size, read, order)

    def _mix(self, size: int, read: Read, order: Callable[[Any, int], LaterBatch]) -> LaterBatch:
        parts = self._parts(read)
        self._compare_gammas()  # one may have been assigned since
        ends = np.floor((self._ends * size).round(6) + self._random.random()).clip(max=size)
        counts = dict(enumerate(np.diff(ends, prepend=0).astype(int).tolist()))
        # Each of a few sources gives at least one row, so that one which is empty, or unlike the
        # others, shows in the first batch. With many, that would be most of the work.
        if len(counts) > _FEW_SOURCES:
            counts = {number: count for number, count in counts.items() if count}
        coming = {number: order(self._sources[number], n or 1) for number, n in counts.items()}
        rows = self._random.permutation(size) if self._shuffles else None

        def deliver() -> Batch:
            batch = self._joined({n: take() for n, take in coming.items()}, counts, parts)
            return batch if rows is None else batch[rows]

        return deliver

    def _get(self, indices: Array, read: Read) -> Batch:
        self._require_indexable()
        parts, flat = self._parts(read), indices.ravel()
        shares = list(self._split(flat)) or [(0, flat, flat)]
        batches = {}
        for number, _, own in shares:
            with self._naming_own_indices(number):
                batches[number] = self._sources[number].get(own, **read.as_keywords())
        joined = self._joined(batches, {number: len(own) for number, _, own in shares}, parts)
        batch = joined[np.concatenate([rows for _, rows, _ in shares]).argsort()]
        return batch._mapped(
            lambda _, leaf: leaf.reshape((*indices.shape, *leaf.shape[1:])),
            lambda task: _reshaped(task, indices.shape),
        )

    def _extent(self, indices: Array) -> tuple[Array, Array]:
        self._require_indexable()
        before, after = np.empty((2, indices.size), np.int64)
        for number, rows, own in self._split(indices.ravel()):
            with self._naming_own_indices(number):
                before[rows], after[rows] = map(to_host, self._sources[number].extent(own))
        return before.reshape(indices.shape), after.reshape(indices.shape)

    def _shift(self, indices: Array, offsets: Array) -> Array:
        self._require_indexable()
        indices, offsets = np.broadcast_arrays(indices, offsets)
        shifted, steps = indices.flatten(), offsets.ravel()
        for number, rows, own in self._split(indices.ravel()):
            with self._naming_own_indices(number):
                shifted[rows] += to_host(self._sources[number].shift(own, steps[rows])) - own
        return shifted.reshape(indices.shape)

    @contextlib.contextmanager
    def _naming_own_indices(self, number: int) -> Iterator[None]:
        """A source's error names its index, which the caller has never seen."""
        base = number + 1 << self._index_bits
        try:
            yield
        except UnknownIndexError as error:
            raise bad_index(base + cast(int, error.found)) from None
        except UnreadableStepError as error:
            raise UnreadableStepError(base + error.args[0], error.args[1]) from None

    def _require_indexable(self) -> None:
        for source in self._sources:
            if not hasattr(source, "extent"):
                raise ValueError(
                    f"{brief(source)} cannot be read by index, so neither can its mixture. Pass "
                    "`read` to `sample` instead."
                )

    def _split(self, indices: Array) -> Iterator[tuple[int, Array, Array]]:
        """For each source among them: its number, its rows, and its own indices."""
        origins, own = np.divmod(indices, 1 << self._index_bits)
        if len(unknown := indices[(origins < 1) | (origins > len(self._sources))]):
            raise bad_index(int(unknown[0]))
        for origin in np.unique(origins).tolist():
            yield origin - 1, (rows := np.flatnonzero(origins == origin)), own[rows]

    def _joined(
        self, batches: dict[int, Batch], counts: dict[int, int], parts: dict[int, frozenset[str]]
    ) -> Batch:
        for number, batch in batches.items():
            batch.index = batch.index + (number + 1 << self._index_bits)
        found = {device_of(batch.index) for batch in batches.values() if is_tensor(batch.index)}
        device = _common_device({*found, self._batch_device})

        def join(path: str, *leaves: Any) -> Any:
            _require_alike(path, leaves)
            pairs = zip(leaves, counts.values(), strict=True)
            rows = [leaf if len(leaf) == count else leaf[:count] for leaf, count in pairs]
            return concatenate([hand_out(each, device) for each in rows] if device else rows)

        names = set(Batch.__dataclass_fields__)
        names.intersection_update(*(each for n, each in parts.items() if n not in batches))
        # By name, as a source may be a caller's own, with a class of its own for batches.
        given = [
            {
                name: getattr(batch, name, None) if name in names else None
                for name in Batch.__dataclass_fields__
            }
            for batch in batches.values()
        ]
        tasks: list[Any] = [each.pop("task") for each in given]
        joined = Batch(**map_leaves(join, *given))
        if None not in tasks:
            joined.task = [
                t for each, n in zip(tasks, counts.values(), strict=True) for t in each[:n]
            ]
        return joined

    def _compare_gammas(self) -> None:
        gammas: set[Any] = {getattr(source, "_batch_gamma", None) for source in self._sources}
        if len(gammas := gammas - {None}) > 1 and not self._has_warned:
            self._has_warned = True
            warn(
                f"obsbuf: the sources of this mixture differ in gamma, {sorted(gammas)}, and each "
                "row's discount is that of its source. Give every source the same gamma."
            )


def _sample_now(source: Any, count: int, read: Read) -> LaterBatch:
    """Through its public calls, as it may be a caller's own class."""
    if read.length:
        batch: Batch = source.sample_sequences(count, length=read.length, **read.as_keywords())
    else:
        batch = source.sample(count, **read.as_keywords())
    return lambda: batch


def _reshaped(texts: list[Any], shape: Shape) -> Any:
    array = np.array(texts, object)
    return array.reshape((*shape, *array.shape[1:])).tolist()


def _common_device(devices: set[str | None]) -> str | None:
    if len(others := devices - {"cpu", None}) > 1:
        found = sorted(map(str, others))
        raise DeviceError("device", "one", found, "Give the sources the same device.")
    return next(iter(others or devices - {None}), None)


def _require_alike(path: str, leaves: tuple[Any, ...]) -> None:
    first = leaves[0]
    for leaf in leaves[1:]:
        if leaf.shape[1:] != first.shape[1:]:
            raise ShapeError(path, tuple(first.shape[1:]), tuple(leaf.shape[1:]), _SAME)
        if leaf.dtype is not first.dtype and dtype_name(leaf) != dtype_name(first):
            raise DTypeError(path, dtype_name(first), dtype_name(leaf), _SAME)
