"""One replay buffer for all the learners of a machine."""

import dataclasses
from typing import Any

from obsbuf._device.names import resolve_device
from obsbuf._errors import brief
from obsbuf._replay.buffer import ReplayBuffer
from obsbuf._replay.shared import SharedStorage

__all__ = ["attach"]


def attach(buffer: ReplayBuffer | None, *, device: Any, group: Any = None) -> ReplayBuffer:
    """Give every rank a handle to the shared buffer that one of them passes.

    Every other rank of `group` passes None. A pickled handle would deliver on its sender's device.

    Args:
        device: Where this rank's batches arrive.
        group: A `torch.distributed` process group on one machine; all ranks by default.
    """
    from torch import distributed

    place = None if device is None else resolve_device(device)
    if not isinstance(buffer, ReplayBuffer | None):
        raise TypeError(f"buffer: expected a ReplayBuffer or None, found {brief(buffer)}.")
    handles: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(handles, buffer, group)
    distributed.barrier(group)  # a handle opens only while its sender holds the buffer
    if len(handles := [each for each in handles if each is not None]) != 1:
        raise ValueError(f"buffer: expected one from exactly one rank, found {len(handles)}.")
    ours: ReplayBuffer = handles[0]
    storage = ours._open()
    assert isinstance(storage, SharedStorage)
    ours._settings = storage.settings = dataclasses.replace(ours._settings, device=place)
    storage.device = place
    storage._start()
    return ours
