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


def with_obsbuf(workload, device="cpu", **options):
    options |= {"num_envs": workload.envs, "device": device}
    buffer = obsbuf.ReplayBuffer(workload.capacity, obs=workload.schema, action=ACTION, **options)
    calls = [functools.partial(buffer.add, *step) for step in workload.episode(channels_last=True)]
    contender = Contender(calls, lambda: buffer.sample(workload.batch))
    contender.prefetch = lambda: buffer.prefetch(workload.batch)
    contender.buffer = buffer
    return contender.filled(workload)


def with_sb3(workload, device="cpu", **options):
    space = workload.space()
    kind = sb3.DictReplayBuffer if isinstance(space, gymnasium.spaces.Dict) else sb3.ReplayBuffer
    actions = gymnasium.spaces.Box(0, 1, ACTION.shape)
    options |= {"handle_timeout_termination": False}
    buffer = kind(workload.capacity, space, actions, device, workload.envs, **options)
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


def _cpprb_fields(rows):
    return {k: {"shape": v.shape[1:] or 1, "dtype": v.dtype} for k, v in rows.items()}


def _cpprb_sample(buffer, size):
    rows = buffer.sample(size)
    return {key: torch.from_numpy(value) for key, value in rows.items()}


def with_cpprb(workload, kind=cpprb.ReplayBuffer):
    steps = _columns(workload)
    buffer = kind(workload.capacity, _cpprb_fields(steps[0]))
    _fill_in_bulk(workload, steps, lambda rows: buffer.add(**rows))
    calls = [functools.partial(buffer.add, **step) for step in steps]
    contender = Contender(calls, functools.partial(_cpprb_sample, buffer, workload.batch))
    contender.buffer = buffer
    return contender


def with_cpprb_sharing(workload, stack_compress=None):
    """Its sharing works for one env only, so a call adds that many steps of one."""
    steps = [{key: value[0] for key, value in step.items()} for step in _columns(workload)]
    rows = {key: np.stack([step[key] for step in steps]) for key in steps[0]}
    for key in ("obs", "next_obs") if stack_compress else ():  # it needs the frames last
        rows[key] = np.ascontiguousarray(np.moveaxis(rows[key], 1, -1))
    fields = _cpprb_fields({key: value for key, value in rows.items() if key != "next_obs"})
    options = {"next_of": "obs", "stack_compress": stack_compress}
    buffer = cpprb.ReplayBuffer(workload.capacity, fields, **options)
    starts = range(0, EPISODE_STEPS, workload.envs)
    pieces = [{key: value[at : at + workload.envs] for key, value in rows.items()} for at in starts]
    calls = [functools.partial(buffer.add, **piece) for piece in pieces]
    calls[-1] = lambda: (buffer.add(**pieces[-1]), buffer.on_episode_end())
    contender = Contender(calls, functools.partial(_cpprb_sample, buffer, workload.batch))
    while buffer.get_stored_size() < workload.capacity:
        contender.add()
    return contender


def with_tianshou(workload):
    """As in its Atari examples: it stores the last frame of obs, and stacks when it samples."""
    from tianshou.data import Batch, VectorReplayBuffer

    options = {"stack_num": 4, "ignore_obs_next": True, "save_only_last_obs": True}
    buffer = VectorReplayBuffer(workload.capacity, workload.envs, **options)
    names = ("obs", "act", "rew", "obs_next", "terminated", "truncated")
    steps = [Batch(dict(zip(names, step, strict=True))) for step in workload.episode()]

    def sample():
        batch, _ = buffer.sample(workload.batch)
        return [torch.from_numpy(batch[name]) for name in names]

    return Contender([functools.partial(buffer.add, s) for s in steps], sample).filled(workload)


def with_torchrl(workload):
    def tensors(rows):
        return TensorDict({k: torch.from_numpy(v) for k, v in rows.items()}, [len(rows["rew"])])

    steps = _columns(workload)
    buffer = ReplayBuffer(storage=LazyTensorStorage(workload.capacity), batch_size=workload.batch)
    _fill_in_bulk(workload, steps, lambda rows: buffer.extend(tensors(rows)))
    return Contender([functools.partial(buffer.extend, tensors(s)) for s in steps], buffer.sample)


PEERS = {"SB3": with_sb3, "cpprb": with_cpprb, "TorchRL": with_torchrl}
SHARING_PEERS = {
    "SB3 `optimize_memory_usage`": functools.partial(with_sb3, optimize_memory_usage=True),
    "cpprb `next_of`": with_cpprb_sharing,
    "cpprb `stack_compress`": functools.partial(with_cpprb_sharing, stack_compress="obs"),
    "Tianshou": with_tianshou,
}
