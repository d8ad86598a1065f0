"""The rollout buffer beside Stable-Baselines3's."""

import collections
import dataclasses

import numpy as np
import torch
from stable_baselines3.common import buffers

import obsbuf
from benchmarks.results import NEAR_MEMCPY, Row, faster
from benchmarks.timing import memcpy, race, sized
from benchmarks.workloads import ACTION, ACTION_SPACE, EPISODE_STEPS, RGBD, STATE

ENVS, BATCH = 12, 256


class _Rollouts:
    """Each side gets the same rollout, with values as tensors, and gives the same advantages."""

    def __init__(self, workload, steps):
        workload, rng = dataclasses.replace(workload, envs=ENVS), np.random.default_rng(0)
        kind = buffers.RolloutBuffer if workload.name == "state" else buffers.DictRolloutBuffer
        self.ours = obsbuf.RolloutBuffer(steps, obs=workload.schema, action=ACTION, num_envs=ENVS)
        self.theirs = kind(steps, workload.space(), ACTION_SPACE, "cpu", 0.95, 0.99, ENVS)
        self.channels_last, self.action = workload.episode(channels_last=True)[0][:2]
        self.channels_first = workload.episode()[0][0]
        rewards, values = rng.standard_normal((2, steps, ENVS), np.float32)
        ends = rng.random((steps + 1, ENVS)) < 1 / EPISODE_STEPS
        self.steps = list(zip(rewards, torch.from_numpy(values), ends[:-1], ends[1:], strict=True))
        self.label = f"`{workload.name}`, {steps:,}×{ENVS}"

    def fills(self):
        def ours(buffer=self.ours, obs=self.channels_last, action=self.action):
            buffer.clear()
            no = np.zeros(ENVS, bool)
            for reward, value, _, ended in self.steps:
                buffer.add(obs, action, reward, ended, no, value=value, log_prob=value)

        def theirs(buffer=self.theirs, obs=self.channels_first, action=self.action):
            buffer.pos = 0  # `reset` would allocate as well
            for reward, value, started, _ in self.steps:
                buffer.add(obs, action, reward, started, value, value)

        return {"obsbuf": ours, "SB3": theirs}

    def finishes(self):
        last_value, ended = torch.zeros(ENVS), self.steps[-1][-1]

        def ours():
            self.ours._columns.is_finished = False  # so that one rollout can be finished many times
            self.ours.finish(last_value)

        jobs = {
            "obsbuf": ours,
            "SB3": lambda: self.theirs.compute_returns_and_advantage(last_value, ended),
        }
        for finish in jobs.values():
            finish()
        advantages = next(self.ours.minibatches(len(self.ours))).advantage
        np.testing.assert_array_equal(np.sort(advantages), np.sort(self.theirs.advantages, None))
        return jobs

    def epochs(self):
        return {
            "obsbuf": lambda: collections.deque(self.ours.minibatches(BATCH), 0),
            "SB3": lambda: collections.deque(self.theirs.get(BATCH), 0),
        }


def gae():
    pair = _Rollouts(STATE, sized(2048, 64))
    yield Row(f"a step into a rollout, {pair.label}", race(pair.fills(), per=len(pair.steps)))
    yield Row(f"GAE, {pair.label}", race(pair.finishes()), [faster(20)])
    yield Row(f"an epoch of minibatches, {pair.label}", race(pair.epochs()))


def image_rollout():
    steps = sized(256, 64)
    pair = _Rollouts(RGBD, steps)
    figures = race(pair.fills(), 5, per=steps) | race(memcpy(ENVS * RGBD.obs_bytes, "target"))
    yield Row(f"a step into a rollout, {pair.label}", figures, [NEAR_MEMCPY])
    pair.finishes()
    figures = race(pair.epochs(), 7, per=steps * ENVS // BATCH)
    figures |= race(memcpy(BATCH * RGBD.obs_bytes, "source"))
    label = f"a minibatch of {BATCH}, {pair.label}"
    yield Row(label, figures, [NEAR_MEMCPY])
