"""Each library's replay buffer, full, behind the same two calls: `add()` and `sample()`.

Arguments are prepared beforehand in the form that the library likes best, and a sample ends as
torch tensors. Only obsbuf is given images channels-last.
"""

import functools
import logging

import gymnasium
import numpy as np
import torch

import obsbuf
from benchmarks.timing import bytes_per_step, in_turn, race
from benchmarks.workloads import ACTION, ACTION_SPACE, EPISODE_STEPS

# As in Tianshou's Atari examples: it stores the last frame of obs, and stacks when it samples.
TIANSHOU_ONE_FRAME = {"stack_num": 4, "ignore_obs_next": True, "save_only_last_obs": True}


class Contender:
    def __init__(self, buffer, adds, sample):
        self.buffer, self.add, self.sample = buffer, in_turn(adds), sample

    def filled(self, workload):
        for _ in range(workload.capacity // workload.envs):
            self.add()
        return self


def installed(makers):
    """What each peer's function makes, and for those that are not installed, a row's `absent`."""
    made, absent = {}, {}
    for name, make in makers.items():
        try:
            made[name] = make()
        except ModuleNotFoundError as error:
            absent[name.split(",")[0]] = f"{error.name.partition('.')[0]} is not installed"
    return made, absent


def race_call(call, contenders, others=None):
    """Times `add` or `sample`."""
    return race({name: getattr(each, call) for name, each in contenders.items()} | (others or {}))


def memory_per_step(make, workload):
    """Of the buffer alone, without the arguments that were prepared for it."""
    return bytes_per_step(lambda: make(workload).buffer, workload.capacity)


def with_obsbuf(workload, device="cpu", **options):
    options |= {"num_envs": workload.envs, "device": device}
    buffer = obsbuf.ReplayBuffer(workload.capacity, obs=workload.schema, action=ACTION, **options)
    adds = [functools.partial(buffer.add, *step) for step in workload.episode(channels_last=True)]
    contender = Contender(buffer, adds, functools.partial(buffer.sample, workload.batch))
    contender.prefetch = functools.partial(buffer.prefetch, workload.batch)
    return contender.filled(workload)


def with_sb3(workload, device="cpu", kind=None, **options):
    from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

    space = workload.space()
    kind = kind or (DictReplayBuffer if isinstance(space, gymnasium.spaces.Dict) else ReplayBuffer)
    options |= {"n_envs": workload.envs, "handle_timeout_termination": False}
    buffer = kind(workload.capacity, space, ACTION_SPACE, device, **options)
    adds = [
        functools.partial(buffer.add, obs, next_obs, action, reward, terminated, [])
        for obs, action, reward, next_obs, terminated, _ in workload.episode()
    ]
    return Contender(buffer, adds, functools.partial(buffer.sample, workload.batch)).filled(
        workload
    )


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
    steps = steps[: workload.capacity // workload.envs]
    rows = {key: np.concatenate([step[key] for step in steps]) for key in steps[0]}
    for _ in range(0, workload.capacity, workload.envs * len(steps)):
        extend(rows)


def _cpprb_fields(rows):
    return {k: {"shape": v.shape[1:] or 1, "dtype": v.dtype} for k, v in rows.items()}


def _cpprb_sample(buffer, size):
    rows = buffer.sample(size)
    return {key: torch.from_numpy(value) for key, value in rows.items()}


def with_cpprb(workload, prioritized=False):
    import cpprb

    steps = _columns(workload)
    kind = cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer
    buffer = kind(workload.capacity, _cpprb_fields(steps[0]))
    _fill_in_bulk(workload, steps, lambda rows: buffer.add(**rows))
    adds = [functools.partial(buffer.add, **step) for step in steps]
    return Contender(buffer, adds, functools.partial(_cpprb_sample, buffer, workload.batch))


def with_cpprb_sharing(workload, stack_compress=None):
    """Its sharing works for one env only, so a call adds that many steps of one."""
    import cpprb

    steps = [{key: value[0] for key, value in step.items()} for step in _columns(workload)]
    rows = {key: np.stack([step[key] for step in steps]) for key in steps[0]}
    for key in ("obs", "next_obs") if stack_compress else ():  # it needs the frames last
        rows[key] = np.ascontiguousarray(np.moveaxis(rows[key], 1, -1))
    fields = _cpprb_fields({k: value for k, value in rows.items() if not k.startswith("next_")})
    shared = [key for key in fields if f"next_{key}" in rows]
    options = {"next_of": shared, "stack_compress": stack_compress}
    buffer = cpprb.ReplayBuffer(workload.capacity, fields, **options)
    starts = range(0, EPISODE_STEPS, workload.envs)
    pieces = [{key: value[at : at + workload.envs] for key, value in rows.items()} for at in starts]
    calls = [functools.partial(buffer.add, **piece) for piece in pieces]
    calls[-1] = lambda: (buffer.add(**pieces[-1]), buffer.on_episode_end())
    contender = Contender(buffer, calls, functools.partial(_cpprb_sample, buffer, workload.batch))
    while buffer.get_stored_size() < workload.capacity:
        contender.add()
    return contender


def with_tianshou(workload, kind=None, **options):
    from tianshou.data import Batch, VectorReplayBuffer

    buffer = (kind or VectorReplayBuffer)(workload.capacity, workload.envs, **options)
    names = ("obs", "act", "rew", "obs_next", "terminated", "truncated")
    steps = [Batch(dict(zip(names, step, strict=True)), info={}) for step in workload.episode()]

    def tensors(value):
        if isinstance(value, np.ndarray):
            return torch.from_numpy(value)
        return {key: tensors(part) for key, part in value.items()}

    def sample():
        batch, _ = buffer.sample(workload.batch)
        return [tensors(batch[name]) for name in names]

    adds = [functools.partial(buffer.add, step) for step in steps]
    return Contender(buffer, adds, sample).filled(workload)


def with_torchrl(workload):
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    def tensors(rows):
        return TensorDict({k: torch.from_numpy(v) for k, v in rows.items()}, [len(rows["rew"])])

    logging.getLogger("torchrl").setLevel(logging.WARNING)
    steps = _columns(workload)
    buffer = ReplayBuffer(storage=LazyTensorStorage(workload.capacity), batch_size=workload.batch)
    _fill_in_bulk(workload, steps, lambda rows: buffer.extend(tensors(rows)))
    adds = [functools.partial(buffer.extend, tensors(step)) for step in steps]
    return Contender(buffer, adds, buffer.sample)


PEERS = {"SB3": with_sb3, "cpprb": with_cpprb, "TorchRL": with_torchrl}
RGBD_PEERS = PEERS | {"cpprb `next_of`": with_cpprb_sharing}
ATARI_PEERS = RGBD_PEERS | {
    "SB3 `optimize_memory_usage`": functools.partial(with_sb3, optimize_memory_usage=True),
    "cpprb `stack_compress`": functools.partial(with_cpprb_sharing, stack_compress="obs"),
    "Tianshou": functools.partial(with_tianshou, **TIANSHOU_ONE_FRAME),
}
