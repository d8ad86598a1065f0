"""The rollout buffer beside Stable-Baselines3's."""

import collections

import numpy as np
import torch
from stable_baselines3.common import buffers

import obsbuf
from benchmarks.timing import faster, race, row
from benchmarks.workloads import ACTION, EPISODE_STEPS, STATE

STEPS, ENVS, BATCH = 2048, 12, 256


def gae():
    """Each side gets the same rollout, with values as tensors, and gives the same advantages."""
    rng, space = np.random.default_rng(0), STATE.space()
    actions = type(space)(-1, 1, ACTION.shape)
    ours = obsbuf.RolloutBuffer(STEPS, obs=space, action=actions, num_envs=ENVS)
    theirs = buffers.RolloutBuffer(STEPS, space, actions, "cpu", 0.95, 0.99, ENVS)
    obs, action = (rng.random((ENVS, *each.shape), np.float32) for each in (space, actions))
    rewards, values = rng.standard_normal((2, STEPS, ENVS), np.float32)
    ends, no = rng.random((STEPS + 1, ENVS)) < 1 / EPISODE_STEPS, np.zeros(ENVS, bool)
    steps = list(zip(rewards, torch.from_numpy(values), ends[:-1], ends[1:], strict=True))
    last_value = torch.zeros(ENVS)

    def fill_ours():
        ours.clear()
        for reward, value, _, ended in steps:
            ours.add(obs, action, reward, ended, no, value=value, log_prob=value)

    def fill_theirs():
        theirs.pos = 0  # `reset` would allocate as well
        for reward, value, started, _ in steps:
            theirs.add(obs, action, reward, started, value, value)

    def finish_ours():
        ours._columns.is_finished = False  # so that one rollout can be finished many times
        ours.finish(last_value)

    def read(epoch):
        return lambda: collections.deque(epoch(BATCH), 0)

    size = f"{STEPS:,}×{ENVS}"
    figures = race({"obsbuf": fill_ours, "SB3": fill_theirs})
    yield row(f"filling a rollout, {size}", figures, faster(figures, ["SB3"], 1))

    figures = race(
        {
            "obsbuf": finish_ours,
            "SB3": lambda: theirs.compute_returns_and_advantage(last_value, ends[-1]),
        }
    )
    np.testing.assert_array_equal(ours._columns.columns["advantage"], theirs.advantages)
    yield row(f"GAE, {size}", figures, faster(figures, ["SB3"], 20))

    figures = race({"obsbuf": read(ours.minibatches), "SB3": read(theirs.get)})
    yield row(f"an epoch of minibatches, {size}", figures, faster(figures, ["SB3"], 1))
