"""Priorities on a device: a mass for each slot, and sums that let a draw pass over few of them."""

import itertools
import math
from typing import Any

import numpy as np

from obsbuf._memory.packing import Array, Spec
from obsbuf._steps.device_memory import DeviceMemory

LEVELS = 3
_LAST_TURN = (1 << 31) - 1
_EMPTY = _LAST_TURN << 32
_MOST_CHANGES = 1 << 14  # that wait for the next draw


class DeviceMasses:
    """Slots are in blocks, and blocks in groups, of the same size. A draw picks one of each.

    Each slot has a word: its mass as a float32, and above that the turn in which it was updated.
    An update keeps the larger word, so of repeated slots the last counts, in whatever order a GPU
    writes them. A slot with no step has no mass and the last turn, so no update can land there.
    """

    def __init__(self, memory: DeviceMemory, what: str, slots: int, wide: np.dtype[Any]) -> None:
        import torch

        self._memory, self._wide = memory, wide
        self._size = size = math.ceil(slots ** (1 / LEVELS)) + 1
        specs = {
            "priorities": Spec((size**LEVELS,), np.dtype(np.int64)),
            "their sums": Spec((size**2,), wide),
            "their changes": Spec((_MOST_CHANGES,), np.dtype(np.int64)),
            "their largest": Spec((1,), np.dtype(np.float32)),
            "their order": Spec((size, size), wide),
        }
        self._words, self._sums, self._changed, self.largest, self._upto = memory.allocate(
            what, specs
        )
        self.masses = self._words.view(torch.float32)[::2]
        self._blocks = self.masses.view(-1, size)
        self._changes = self._turn = 0
        self._runs: list[tuple[int, int]] = []  # further changed blocks, which the host knows
        # A product with this is a running sum. That of `cumsum` varies from run to run on a GPU.
        self._upto.copy_(memory.upload(np.triu(np.ones((size, size), wide))))
        self.clear()

    @property
    def nbytes(self) -> int:
        return int(self._words.nbytes + self._sums.nbytes)

    def clear(self) -> None:
        self._words.fill_(_EMPTY)
        self._sums.zero_()

    def advance(self, new: slice, evicted: slice) -> None:
        """New steps get the largest mass so far."""
        import torch

        self._words[new].copy_(self.largest.view(torch.int32))
        self._words[evicted].fill_(_EMPTY)
        for rows in (new, evicted):
            start, stop = rows.start // self._size, (rows.stop - 1) // self._size + 1
            if self._runs and self._runs[-1][0] <= start <= self._runs[-1][1]:
                start, stop = self._runs[-1][0], max(stop, self._runs.pop()[1])
            self._runs.append((start, stop))
        if len(self._runs) > 2:
            self._sum_changes()

    def enter(self, slots: Any, masses: Any, is_empty: Any) -> None:
        """Give distinct slots new steps, or none. Without `masses`, they get the largest so far."""
        import torch

        bits = (self.largest.expand(len(slots)) if masses is None else masses).view(torch.int32)
        self._words.index_copy_(0, slots, bits.long().masked_fill_(is_empty, _EMPTY))
        self._note(slots, raises=masses is not None)

    def evict(self, slots: Any) -> None:
        self._words.index_fill_(0, slots, _EMPTY)
        self._note(slots, raises=False)

    def update(self, slots: Any, masses: Any, is_skipped: Any) -> None:
        import torch

        if self._turn + len(slots) >= _LAST_TURN:
            self._words.bitwise_and_((1 << 32) - 1).masked_fill_(self.masses == 0, _EMPTY)
            self._turn = 0
        turns = self._memory.constant(np.arange(1, len(slots) + 1) << 32) + (self._turn << 32)
        self._turn += len(slots)
        words = turns.add_(masses.view(torch.int32)).masked_fill_(is_skipped, 0)
        self._words.scatter_reduce_(0, slots, words, "amax")
        self._note(slots, raises=True)

    def draw(self, numbers: Array) -> Any:
        """A slot for each column of `numbers`, which are random, and have a row for each level."""
        import torch

        self._sum_changes()
        bits = min(np.finfo(self._wide).nmant, 40)  # so that a fraction of a sum is less than it
        fractions = self._memory.upload((numbers >> 63 - bits).astype(self._wide) / 2**bits)
        groups = self._sums.view(-1, self._size)
        (ends,) = groups.sum(1)[None] @ self._upto
        chosen = torch.searchsorted(ends, fractions[0] * ends[-1], right=True)
        for level, fraction in zip((groups, self._blocks), fractions[1:, :, None], strict=True):
            ends = level.index_select(0, chosen).to(self._upto.dtype) @ self._upto
            within = torch.searchsorted(ends, fraction * ends[:, -1:], right=True)
            chosen = within[:, 0].add(chosen, alpha=self._size)
        return chosen

    def _note(self, slots: Any, *, raises: bool) -> None:
        import torch

        if raises and len(slots):
            first = self._memory.constant(np.zeros(len(slots), np.int64))
            self.largest.scatter_reduce_(0, first, self.masses.index_select(0, slots), "amax")
        for start in range(0, len(slots), _MOST_CHANGES):
            if self._changes + len(some := slots[start : start + _MOST_CHANGES]) > _MOST_CHANGES:
                self._sum_changes()
            room = self._changed[self._changes : self._changes + len(some)]
            torch.div(some, self._size, rounding_mode="floor", out=room)
            self._changes += len(some)

    def _sum_changes(self) -> None:
        """Each block is summed afresh, so nothing drifts."""
        import torch

        for run in itertools.starmap(slice, self._runs):
            torch.sum(self._blocks[run], 1, dtype=self._sums.dtype, out=self._sums[run])
        self._runs = []
        if len(blocks := self._changed[: self._changes]):
            sums = self._blocks.index_select(0, blocks).sum(1, dtype=self._sums.dtype)
            self._sums.index_copy_(0, blocks, sums)
            self._changes = 0
