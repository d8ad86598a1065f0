"""The benchmarks. Each yields lines of the results table."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import time

import cpprb
import gymnasium
import numpy as np
import torch
from stable_baselines3.common.vec_env import SubprocVecEnv

import obsbuf
from benchmarks.checked import checked
from benchmarks.contenders import PEERS, SHARING_PEERS, with_cpprb, with_obsbuf
from benchmarks.demos import demos, demos_memory
from benchmarks.gpu import gpu
from benchmarks.robot_adapters import garage, isaac, maniskill_learn, rsl_rl
from benchmarks.rollout import gae
from benchmarks.sb3_adapter import sb3_memory, sb3_sample, sb3_training, sb3_vec_env
from benchmarks.tianshou_adapter import tianshou_adapter
from benchmarks.timing import (
    Figure,
    faster,
    hidden,
    race,
    race_overlap,
    resident_bytes,
    row,
    within,
)
from benchmarks.torchrl_adapter import torchrl_adapter
from benchmarks.workloads import ACTION, ATARI, RGBD, STATE, CameraEnv


def transpose():
    for channels in (3, 6):
        images = np.random.default_rng(0).integers(0, 256, (12, 128, 128, channels), np.uint8)
        block = obsbuf.ArrayDict.zeros(obsbuf.Field(f"C={channels} H=128 W=128", "uint8"), 12)
        planes, same = np.empty_like(block[:]), np.empty_like(images)
        figures = race(
            {
                "obsbuf": functools.partial(block.__setitem__, ..., images),
                "NumPy": functools.partial(np.copyto, planes, images.transpose(0, 3, 1, 2)),
                "memcpy": functools.partial(np.copyto, same, images),
            }
        )
        yield row(f"transpose 12×128×128×{channels}", figures, faster(figures, ["NumPy"], 5))


def _memcpy(workload):
    """Copies a batch's observations in one piece, from memory that is not in the cache."""
    size = 2 * workload.batch * workload.obs_bytes
    sources = itertools.cycle(np.ones((workload.capacity // workload.batch // 2, size), np.uint8))
    target = np.ones(size, np.uint8)
    return lambda: np.copyto(target, next(sources))


def _replay(workload, add_goal, sample_goal, memcpy_goal=None, peers=PEERS, adders=("SB3",)):
    buffers = {"obsbuf": with_obsbuf(workload)}
    buffers |= {name: make(workload) for name, make in peers.items()}
    figures = race({name: buffer.add for name, buffer in buffers.items()})
    yield row(f"`add`, `{workload.name}`", figures, faster(figures, adders, add_goal))

    samplers = {name: buffer.sample for name, buffer in buffers.items()}
    figures = race(samplers | {"memcpy": _memcpy(workload)})
    verdicts = [faster(figures, peers, sample_goal)]
    verdicts += [within(figures, "memcpy", memcpy_goal)] if memcpy_goal else []
    yield row(f"`sample`, `{workload.name}`", figures, *verdicts)


def state():
    return _replay(STATE, add_goal=2, sample_goal=5)


def rgbd():
    return _replay(RGBD, add_goal=1.5, sample_goal=2.5, memcpy_goal=1.2)


def atari():
    peers = PEERS | SHARING_PEERS
    return _replay(ATARI, add_goal=2, sample_goal=3, peers=peers, adders=peers)


def prioritized():
    """Both sides end with tensors, and are given the new priorities as one."""
    ours = with_obsbuf(STATE, sampler=obsbuf.Prioritized(alpha=0.6, beta=0.4))
    theirs = with_cpprb(STATE, cpprb.PrioritizedReplayBuffer)
    errors = torch.rand(STATE.batch) * 2
    jobs = {
        "obsbuf": lambda: ours.buffer.update_priorities(ours.sample().index, errors),
        "cpprb": lambda: theirs.buffer.update_priorities(
            theirs.sample()["indexes"].numpy(), errors.numpy()
        ),
    }
    figures = race(jobs)
    yield row("prioritized `sample` and update, `state`", figures, faster(figures, ["cpprb"], 5))


def capacity():
    for workload in (STATE, ATARI):
        larger = dataclasses.replace(workload, capacity=10 * workload.capacity)
        buffers = {"obsbuf": with_obsbuf(larger), "at the usual capacity": with_obsbuf(workload)}
        for call in ("add", "sample"):
            figures = race({name: getattr(buffer, call) for name, buffer in buffers.items()})
            ratio = figures["obsbuf"].median / figures["at the usual capacity"].median
            job = f"`{call}`, `{workload.name}`, {larger.capacity:,} steps"
            yield row(job, figures, f"**{ratio:.2f}** of the usual time")


def prefetch():
    buffer = with_obsbuf(RGBD)
    seconds = race({"sample": buffer.sample})["sample"].median
    data = bytes(1 << 16)
    rounds = round(seconds / race({"hash": lambda: hashlib.sha256(data)})["hash"].median)
    learners = {
        "waits, as on a GPU": lambda: time.sleep(seconds),
        "computes on one core": functools.partial(hashlib.sha256, data * rounds),
    }
    for name, step in learners.items():
        figures = race_overlap(buffer, lambda _, step=step: step())
        yield row(f"`prefetch`, `rgbd`, a learner that {name}", figures, hidden(figures, 0.8))


def vector():
    factories = [CameraEnv] * RGBD.envs
    makers = {
        "obsbuf": lambda: obsbuf.VectorEnv(factories, obs=RGBD.schema),
        "AsyncVectorEnv": lambda: gymnasium.vector.AsyncVectorEnv(factories),
        # Faster, but the next step overwrites what it returned.
        "AsyncVectorEnv(copy=False)": lambda: gymnasium.vector.AsyncVectorEnv(
            factories, copy=False
        ),
        "SubprocVecEnv": lambda: SubprocVecEnv(factories, "fork"),
    }
    actions = np.zeros((RGBD.envs, *ACTION.shape), np.float32)
    with contextlib.ExitStack() as stack:
        envs = {name: stack.enter_context(contextlib.closing(m())) for name, m in makers.items()}
        for env in envs.values():
            env.reset()
        figures = race({name: functools.partial(env.step, actions) for name, env in envs.items()})
    yield row(
        "vector env, 12 `rgbd` envs",
        figures,
        faster(figures, [name for name in figures if name.startswith("Async")], 5),
        show=lambda figure: f"{RGBD.envs / figure.median:,.0f} steps/s ±{figure.spread:.0%}",
    )


def _growth(make, workload):
    """The memory that a full buffer gives back when it is dropped, for each step."""
    buffer = make(workload)
    buffer.add = None  # lets go of the prepared arguments, which are not the buffer's
    before = resident_bytes()
    del buffer
    return Figure((before - resident_bytes()) / workload.capacity)


def memory():
    for workload, peers, unit, size in [
        (RGBD, PEERS, "one observation", RGBD.obs_bytes),
        (ATARI, PEERS | SHARING_PEERS, "one frame", ATARI.obs_bytes / 4),
    ]:
        makers = {"obsbuf": with_obsbuf} | peers
        figures = {name: _growth(make, workload) for name, make in makers.items()}
        figures[unit] = Figure(size)
        job, verdict = f"memory per step, `{workload.name}`", within(figures, unit, 1.05)
        yield row(job, figures, verdict, show=lambda figure: f"{figure.median:,.0f} B")


_OWN = transpose, vector, state, rgbd, atari, prioritized, capacity, prefetch, memory, gae
_SB3 = sb3_sample, sb3_memory, sb3_vec_env, sb3_training
_ADAPTERS = *_SB3, torchrl_adapter, tianshou_adapter, rsl_rl, isaac, garage, maniskill_learn
JOBS = {job.__name__: job for job in (*_OWN, demos, demos_memory, checked, gpu, *_ADAPTERS)}
