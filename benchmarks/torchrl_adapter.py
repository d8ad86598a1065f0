"""TorchRL's replay buffer with obsbuf's storage, and with its own."""

import functools
import logging

import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from benchmarks.contenders import Contender, race_call
from benchmarks.results import Row
from benchmarks.workloads import ATARI, RGBD, STATE
from obsbuf.integrations.torchrl import Storage


def torchrl():
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    # Both sides store whole observations twice, so fewer steps lie as far past the caches.
    for workload in (STATE, RGBD.holding(1_800), ATARI.holding(16_000)):
        kinds = {"obsbuf": Storage, "TorchRL": LazyTensorStorage}
        buffers = {name: _filled(kind, workload) for name, kind in kinds.items()}
        yield Row(f"TorchRL: `extend`, `{workload.name}`", race_call("add", buffers))
        yield Row(f"TorchRL: `sample`, `{workload.name}`", race_call("sample", buffers))


def _filled(kind, workload):
    steps = []
    for obs, action, reward, next_obs, terminated, truncated in workload.episode()[-6:]:
        flags = {"done": terminated | truncated, "terminated": terminated, "truncated": truncated}
        after = {key: column[:, None] for key, column in (flags | {"reward": reward}).items()}
        step = {"observation": obs, "action": action, "next": after | {"observation": next_obs}}
        steps.append(TensorDict(step, [workload.envs]))
    many = torch.cat(steps * max(1, workload.capacity // 1000 // workload.envs))
    buffer = TensorDictReplayBuffer(storage=kind(workload.capacity), batch_size=workload.batch)
    while len(buffer) < workload.capacity:
        buffer.extend(many)
    return Contender(buffer, [functools.partial(buffer.extend, s) for s in steps], buffer.sample)
