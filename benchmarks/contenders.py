"""Each library's replay buffer, full, behind the same two calls: `add()` and `sample()`.

Arguments are prepared beforehand in the form that the library likes best, and a sample ends as
torch tensors. Only obsbuf is given images channels-last.
"""

import functools
import itertools
import logging

import cpprb
import gymnasium
import numpy as np
import torch
from stable_baselines3.common import buffers as sb3
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer

import obsbuf
from benchmarks.workloads import ACTION, EPISODE_STEPS

logging.getLogger("torchrl").setLevel(logging.WARNING)


class Contender:
    def __init__(self, calls, sample):
        calls = itertools.cycle(calls)
        self.add = lambda: next(calls)()
        self.sample = sample

    def filled(self, workload):
        for _ in range(workload.capacity // workload.envs):
            self.add()
        return self


def with_obsbuf(workload, device="cpu"):
    buffer = obsbuf.ReplayBuffer(
        workload.capacity, obs=workload.schema, action=ACTION, num_envs=workload.envs, device=device
    )
    calls = [functools.partial(buffer.add, *step) for step in workload.episode(channels_last=True)]
    contender = Contender(calls, lambda: buffer.sample(workload.batch))
    contender.prefetch = lambda: buffer.prefetch(workload.batch)
    return contender.filled(workload)


def with_sb3(workload, device="cpu"):
    space = workload.space()
    kind = sb3.DictReplayBuffer if isinstance(space, gymnasium.spaces.Dict) else sb3.ReplayBuffer
    actions = gymnasium.spaces.Box(0, 1, ACTION.shape)
    buffer = kind(
        workload.capacity, space, actions, device, workload.envs, handle_timeout_termination=False
    )
    calls = [
        functools.partial(buffer.add, obs, next_obs, action, reward, terminated, [])
        for obs, action, reward, next_obs, terminated, _ in workload.episode()
    ]
    return Contender(calls, lambda: buffer.sample(workload.batch)).filled(workload)


def _columns(workload):
    """The episode's steps as flat dicts of arrays."""

    def named(prefix, obs):
        parts = obs if isinstance(obs, dict) else {"obs": obs}
        return {prefix + key: value for key, value in parts.items()}

    return [
        {**named("", obs), **named("next_", next_obs), "act": act, "rew": rew, "done": done}
        for obs, act, rew, next_obs, done, _ in workload.episode()
    ]


def _fill_in_bulk(workload, steps, extend):
    """Single adds would take minutes for a million small steps."""
    rows = {key: np.concatenate([step[key] for step in steps]) for key in steps[0]}
    for _ in range(workload.capacity // (workload.envs * EPISODE_STEPS)):
        extend(rows)


def with_cpprb(workload):
    steps = _columns(workload)
    fields = {k: {"shape": v.shape[1:] or 1, "dtype": v.dtype} for k, v in steps[0].items()}
    buffer = cpprb.ReplayBuffer(workload.capacity, fields)
    _fill_in_bulk(workload, steps, lambda rows: buffer.add(**rows))
    return Contender(
        [functools.partial(buffer.add, **step) for step in steps],
        lambda: {k: torch.from_numpy(v) for k, v in buffer.sample(workload.batch).items()},
    )


def with_torchrl(workload):
    def tensors(rows):
        return TensorDict({k: torch.from_numpy(v) for k, v in rows.items()}, [len(rows["rew"])])

    steps = _columns(workload)
    buffer = ReplayBuffer(storage=LazyTensorStorage(workload.capacity), batch_size=workload.batch)
    _fill_in_bulk(workload, steps, lambda rows: buffer.extend(tensors(rows)))
    return Contender([functools.partial(buffer.extend, tensors(s)) for s in steps], buffer.sample)


PEERS = {"SB3": with_sb3, "cpprb": with_cpprb, "TorchRL": with_torchrl}
