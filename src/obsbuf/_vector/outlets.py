"""Which slot of an exchange the workers fill next, and how it is handed to the caller."""

import os
import weakref
from typing import Any, Protocol

import numpy as np

from obsbuf._core import native
from obsbuf._device.cuda import Gpu, gpu_for
from obsbuf._device.outgoing import BatchTransfer
from obsbuf._device.tensors import to_device
from obsbuf._device.transfer import RING_SLOTS, Ring, copying
from obsbuf._memory.packing import Array, Packing
from obsbuf._vector.exchange import LENT_SLOTS, STAGING, Exchange


class Outlet(Protocol):
    def next_slot(self) -> int:
        """A slot that workers may overwrite now."""

    def take(self, slot: int) -> list[Any]:
        """Its leaves, which are the caller's from now on."""


def outlet_for(exchange: Exchange, device: str | None) -> Outlet:
    gpu = gpu_for(device)
    return _Pinned(exchange, gpu) if gpu else _Lending(exchange, device)


class _Pinned:
    """Workers write straight into pinned memory, which goes to the GPU in one copy."""

    def __init__(self, exchange: Exchange, gpu: Gpu) -> None:
        self._paths, self._packing = list(exchange.result_plan.fields), exchange.packing
        self._ring = Ring(gpu, exchange.root(0, RING_SLOTS))

    def next_slot(self) -> int:
        return self._ring.next_slot()

    def take(self, slot: int) -> list[Any]:
        return self._ring.send(slot, self._paths, self._packing)()


class _Lending:
    """On the CPU, lends the slots themselves. Otherwise, or if all are held, copies."""

    def __init__(self, exchange: Exchange, device: str | None) -> None:
        self._exchange, self._device = exchange, device
        paths, specs = list(exchange.result_plan.fields), exchange.packing.specs
        self._transfer = BatchTransfer(dict(zip(paths, specs[:-3], strict=False)), device)
        self._obs = Packing(specs[:-3])
        # Roots that only lent views refer to, so that their reference counts tell what is held.
        lent = range(LENT_SLOTS if device in (None, "cpu") else 0)
        self._shelf = [exchange.root(slot) for slot in lent]
        self._numbers = {id(root): slot for slot, root in enumerate(self._shelf)}
        self._root: Array | None = None  # of the slot being filled
        _lenders.add(self)

    def next_slot(self) -> int:
        (self._root,) = native.lease((self._shelf,))
        return STAGING if self._root is None else self._numbers[id(self._root)]

    def take(self, slot: int) -> list[Any]:
        leaves, device = self._exchange.slots[slot], self._device
        # Rewards and flags are copied, so that a list of them holds no slot.
        outcome = [leaves[-3].copy(), leaves[-2].copy(), leaves[-1].copy()]
        if device and device.startswith("mps"):  # which has no float64
            outcome[0] = outcome[0].astype(np.float32)
        root, self._root = self._root, None
        if root is None:
            obs = self._transfer.send(copying(leaves[:-3]))()
            return obs + (to_device(outcome, device) if device else outcome)
        lent = self._obs.views(root) + outcome
        return to_device(lent, device) if device else lent

    def retire_held_slots(self) -> None:
        kept = [root for root in self._shelf if root is self._root]
        while (root := native.lease((self._shelf,))[0]) is not None:
            kept.append(root)
        self._shelf = kept


_lenders: weakref.WeakSet[_Lending] = weakref.WeakSet()


def _before_fork() -> None:
    """A forked child keeps the observations held now, and this process cannot see it let go."""
    for lender in list(_lenders):
        lender.retire_held_slots()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
