"""Which slot of an exchange the workers fill next, and how it is handed to the caller."""

import contextlib
import contextvars
import os
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from obsbuf._core import native
from obsbuf._device.cuda import Gpu, gpu_for
from obsbuf._device.origins import Upload, counting_versions
from obsbuf._device.outgoing import BatchTransfer
from obsbuf._device.tensors import to_device
from obsbuf._device.transfer import Ring, copying, upload
from obsbuf._memory.packing import Array, Packing
from obsbuf._vector.exchange import LENT_SLOTS, STAGING, Columns, Exchange, columns_of

# One is being filled, and a buffer may yet be given the two before it, as `obs` and `next_obs`.
_PINNED_SLOTS = 3


class ResultSlots(Protocol):
    def next_slot(self) -> int:
        """A slot that workers may overwrite now."""

    def take(self, slot: int) -> Columns:
        """Its columns, which are the caller's from now on."""

    def take_final(self, row: int) -> list[Any]:
        """A copy of that env's final observation, in the step that was taken last."""


def result_slots_for(exchange: Exchange, device: str | None) -> ResultSlots:
    gpu = gpu_for(device)
    return _PinnedSlots(exchange, gpu) if gpu else _HostSlots(exchange, device)


class _PinnedSlots:
    """Workers write straight into pinned memory, which goes to the GPU in one copy.

    Until a slot is filled again, it is the origin of the observations that came from it.
    """

    def __init__(self, exchange: Exchange, gpu: Gpu) -> None:
        self._exchange, self._device = exchange, gpu.name
        self._paths, self._packing = list(exchange.result_plan.fields), exchange.packing
        self._final_paths = _final_paths(exchange)
        self._final_packing = Packing(columns_of(exchange.result_plan.specs(())).obs)
        self._ring = Ring(gpu, exchange.root(0, _PINNED_SLOTS), _PINNED_SLOTS)
        self._uploads: list[list[Upload]] = [[] for _ in range(_PINNED_SLOTS)]
        self._taken = 0

    def next_slot(self) -> int:
        slot = self._ring.next_slot()
        for each in self._uploads[slot]:
            each.is_intact = False
        self._uploads[slot] = []
        return slot

    def take(self, slot: int) -> Columns:
        self._taken = slot
        origin = self._new_upload(self._ring.slots[slot])
        with counting_versions():
            tensors = self._ring.send(slot, self._paths, self._packing, origin.note_sent)()
        columns = columns_of(tensors)
        origin.note_tensors(columns.obs, self._packing)
        return columns

    def take_final(self, row: int) -> list[Any]:
        packing = self._final_packing
        origin = self._new_upload(np.empty(packing.nbytes, np.uint8))
        copying(leaf[row] for leaf in self._exchange.final)(leaves := packing.views(origin.host))
        by_path = dict(zip(self._final_paths, leaves, strict=True))
        with counting_versions():
            tensors = upload(by_path, self._device, origin.note_sent)
        origin.note_tensors(tensors, packing)
        return tensors

    def _new_upload(self, host: Array) -> Upload:
        self._uploads[self._taken].append(origin := Upload(host))
        return origin


def _final_paths(exchange: Exchange) -> list[str]:
    return [f"final_{path}" for path in columns_of(list(exchange.result_plan.fields)).obs]


class _HostSlots:
    """On the CPU, lends the slots themselves. Otherwise, or if all are held, copies."""

    def __init__(self, exchange: Exchange, device: str | None) -> None:
        self._exchange, self._device = exchange, device
        paths = columns_of(list(exchange.result_plan.fields)).obs
        specs = columns_of(exchange.packing.specs).obs
        self._transfer = BatchTransfer(dict(zip(paths, specs, strict=True)), device)
        self._obs, self._final_paths = Packing(specs), _final_paths(exchange)
        # Roots that only lent views refer to, so that their reference counts tell what is held.
        lent = range(LENT_SLOTS if device in (None, "cpu") else 0)
        self._roots = [exchange.root(slot) for slot in lent]
        self._numbers = {id(root): slot for slot, root in enumerate(self._roots)}
        self._root: Array | None = None  # of the slot being filled
        _all_host_slots.add(self)

    def next_slot(self) -> int:
        (self._root,) = native.take_unused((self._roots,))
        return STAGING if self._root is None else self._numbers[id(self._root)]

    def take(self, slot: int) -> Columns:
        (obs, reward, terminated, truncated), device = self._exchange.slots[slot], self._device
        root, self._root = self._root, None
        obs = self._transfer.send(copying(obs))() if root is None else self._obs.views(root)
        # Rewards and flags are copied, so that a list of them holds no slot.
        if not device:
            columns = obs, reward.copy(), terminated.copy(), truncated.copy()
            return tuple.__new__(Columns, columns)  # a Python call less than `Columns(...)`
        is_too_wide = device[:3] == "mps" and reward.dtype == np.float64
        reward = reward.astype(np.float32) if is_too_wide else reward.copy()
        outcome = to_device([reward, terminated.copy(), truncated.copy()], device)
        return Columns(obs if root is None else to_device(obs, device), *outcome)

    def take_final(self, row: int) -> list[Any]:
        leaves = [leaf[row].copy() for leaf in self._exchange.final]
        if not self._device:
            return leaves
        by_path = dict(zip(self._final_paths, map(np.asarray, leaves), strict=True))
        return upload(by_path, self._device)

    def retire_held_slots(self) -> None:
        kept = [root for root in self._roots if root is self._root]
        while (root := native.take_unused((self._roots,))[0]) is not None:
            kept.append(root)
        self._roots = kept


_all_host_slots: weakref.WeakSet[_HostSlots] = weakref.WeakSet()
_sparing = contextvars.ContextVar("sparing", default=False)


@contextlib.contextmanager
def sparing_slots() -> Iterator[None]:
    """For a fork whose child reads no observation. Each restart would otherwise cost slots."""
    token = _sparing.set(True)
    try:
        yield
    finally:
        _sparing.reset(token)


def _before_fork() -> None:
    """A forked child keeps the observations held now, and this process cannot see it let go."""
    for slots in [] if _sparing.get() else list(_all_host_slots):
        slots.retire_held_slots()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
