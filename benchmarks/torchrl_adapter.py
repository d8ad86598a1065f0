"""TorchRL's replay buffer with obsbuf's storage, and with its own."""

import dataclasses
import functools
import itertools

import torch

from benchmarks.timing import faster, race, row
from benchmarks.workloads import ATARI, RGBD, STATE

# Both sides store whole observations twice, so fewer steps lie as far past the caches.
WORKLOADS = [
    dataclasses.replace(workload, capacity=capacity)
    for workload, capacity in [(STATE, 1_000_000), (RGBD, 1_800), (ATARI, 16_000)]
]


def torchrl_adapter():
    for workload in WORKLOADS:
        yield from _rows(workload)


def _rows(workload):
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

    from obsbuf.integrations.torchrl import Storage

    steps = []
    for obs, action, reward, next_obs, terminated, truncated in workload.episode()[-6:]:
        flags = {"done": terminated | truncated, "terminated": terminated, "truncated": truncated}
        after = {key: column[:, None] for key, column in (flags | {"reward": reward}).items()}
        step = {"observation": obs, "action": action, "next": after | {"observation": next_obs}}
        steps.append(TensorDict(step, [workload.envs]))
    many = torch.cat(steps * max(1, workload.capacity // 1000 // workload.envs))
    buffers = {
        name: TensorDictReplayBuffer(storage=kind(workload.capacity), batch_size=workload.batch)
        for name, kind in {"obsbuf": Storage, "TorchRL": LazyTensorStorage}.items()
    }
    for buffer in buffers.values():
        while len(buffer) < workload.capacity:
            buffer.extend(many)

    def extend(buffer, source):
        buffer.extend(next(source))

    jobs = {
        "extend": {
            n: functools.partial(extend, b, itertools.cycle(steps)) for n, b in buffers.items()
        },
        "sample": {name: buffer.sample for name, buffer in buffers.items()},
    }
    for job, contenders in jobs.items():
        figures = race(contenders)
        yield row(f"TorchRL {job}, `{workload.name}`", figures, faster(figures, ["TorchRL"], 1))
