"""The reading calls that buffers, demonstrations and mixtures share, with one meaning."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from obsbuf._arguments import whole_number
from obsbuf._errors import ShapeError
from obsbuf._memory.packing import Array
from obsbuf._steps.batch import Batch
from obsbuf._steps.indices import host_indices, read_offsets
from obsbuf._steps.plans import ReadPlan
from obsbuf._steps.prefetch import Prefetcher
from obsbuf._steps.reads import PadArgument, Read, ReadArgument, parse_read
from obsbuf._steps.source import LaterBatch, Source, hand_out
from obsbuf._threads import Background


class SampleCalls:
    """The calls that draw. A subclass has a `Source`, or overrides the private methods."""

    def sample(
        self,
        batch_size: int,
        *,
        read: ReadArgument = None,
        pad: PadArgument = False,
        from_start: bool = False,
    ) -> Batch:
        """Draw steps, with replacement. Without `read`, they come as whole transitions.

        Args:
            read: The paths to gather, each with its offsets from the drawn step, as in
                `{"obs": [-1, 0], "action": range(16)}`. A list of paths means offset 0.
            pad: How far the offsets may overhang the episode: not at all, by any amount, or by
                `(before, after)` steps. They are then clamped, and `batch.mask` is False there.
            from_start: Draw only the first steps of whole episodes.

        Raises:
            ValueError: No step fits, or a path is unknown.
        """
        size = whole_number("batch_size", batch_size, least=1)
        return self._sample(size, parse_read(read, pad, from_start))

    def prefetch(
        self,
        batch_size: int,
        *,
        length: int | None = None,
        read: ReadArgument = None,
        pad: PadArgument = False,
        from_start: bool = False,
    ) -> Iterator[Batch]:
        """Yield batches without end, gathering and copying the next two behind the caller.

        A batch is drawn two turns before it is yielded, from the steps and priorities of that time.
        With a `length`, it holds sequences. The thread stops when the iterator is dropped.
        """
        size = whole_number("batch_size", batch_size, least=1)
        self._plan(wish := parse_read(read, pad, from_start, length))
        return Prefetcher(lambda *how: self._sample_later(size, wish, *how))

    @property
    def _beta(self) -> float:
        return 0.0

    def _source(self) -> Source:
        raise NotImplementedError

    def _plan(self, read: Read) -> ReadPlan | None:
        """Raises if the read is one that this cannot do."""
        return self._source().plan(read)

    def _require_known(self, indices: Array) -> None:
        """Raises for an index that `update_priorities` would refuse, if it can tell."""

    def _sample(self, size: int, read: Read) -> Batch:
        return self._source().sample(size, read, self._beta)

    def _sample_later(
        self, size: int, read: Read, background: Background, spare_a_core: bool
    ) -> LaterBatch:
        return self._source().sample_later(size, read, self._beta, background, spare_a_core)

    @property
    def _batch_device(self) -> str | None:
        return self._source().device


class ReadCalls(SampleCalls):
    """Those, and the calls that take indices."""

    def sample_sequences(self, batch_size: int, length: int, *, read: ReadArgument = None) -> Batch:
        """Draw runs of single steps. Every field has the axes (batch, length).

        In a buffer, a run stays in one env and goes on across episodes; `batch.first` marks where
        each starts. `read` is a list of the paths to gather.
        """
        size = whole_number("batch_size", batch_size, least=1)
        return self._sample(size, parse_read(read, length=whole_number("length", length, least=1)))

    def get(self, index: Any, *, read: ReadArgument = None) -> Batch:
        """The steps of `index`, of any shape, as `sample` would give them now, with weight 1.

        The offsets in `read` are clamped to each episode, and `batch.mask` says where.

        Raises:
            IndexError: A step is not stored, or no longer.
        """
        return self._get(host_indices(index), parse_read(read))

    def extent(self, index: Any) -> tuple[Any, Any]:
        """For each step, how many stored steps of its episode come before it, and how many after.

        Raises:
            IndexError: As in `get`.
        """
        (before, after), device = self._extent(host_indices(index)), self._batch_device
        return hand_out(before, device), hand_out(after, device)

    def shift(self, index: Any, offsets: Any) -> Any:
        """The indices of the steps at `offsets` from those, clamped to each one's episode.

        The two arguments broadcast as in NumPy.

        Raises:
            IndexError: As in `get`.
        """
        indices, steps = host_indices(index), read_offsets(offsets)
        if indices.shape != steps.shape:
            try:
                np.broadcast_shapes(indices.shape, steps.shape)
            except ValueError:
                fix = "For several offsets from each step, pass index[:, None]."
                expected = f"a shape that broadcasts with the index's, {indices.shape}"
                raise ShapeError("offsets", expected, steps.shape, fix) from None
        return hand_out(self._shift(indices, steps), self._batch_device)

    def _get(self, indices: Array, read: Read) -> Batch:
        return self._source().get(indices, read)

    def _extent(self, indices: Array) -> tuple[Array, Array]:
        return self._source().measure(indices)

    def _shift(self, indices: Array, offsets: Array) -> Any:
        before, after = (source := self._source()).measure(indices)
        return indices + np.minimum(np.maximum(offsets, -before), after) * source.stride
