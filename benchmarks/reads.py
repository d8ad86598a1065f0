"""Reads by offset: windows, hindsight, and how they scale with the length of episodes."""

import functools
import operator

import gymnasium
import numpy as np
import torch

import obsbuf
from benchmarks.contenders import with_obsbuf
from benchmarks.results import Row, faster, within
from benchmarks.timing import memcpy, race, sized
from benchmarks.workloads import ACTION, ACTION_SPACE, ATARI, EPISODE_STEPS, RGBD, STATE

WINDOW = {"read": {"obs": [-1, 0], "action": range(-1, 15)}, "pad": (1, 7)}  # Diffusion Policy's
GOAL_SHAPES = {"observation": (10,), "achieved_goal": (3,), "desired_goal": (3,)}  # FetchReach's
GOAL_SPACE = gymnasium.spaces.Dict(
    {key: gymnasium.spaces.Box(-1, 1, shape) for key, shape in GOAL_SHAPES.items()}
)
RELABELLED = int(0.8 * STATE.batch)


def _filled(obs, episode_steps, steps=STATE.capacity):
    """One env's episodes, of random values."""
    rng, schema = np.random.default_rng(0), obsbuf.Schema.of(obs) if obs is GOAL_SPACE else obs
    buffer = obsbuf.ReplayBuffer(steps, obs=schema, action=ACTION, device="cpu")
    rows = {k: rng.random((steps + 1, *f.shape), np.float32) for k, f in schema.fields.items()}
    now, after = ({key: row[at : at + steps] for key, row in rows.items()} for at in (0, 1))
    ends = np.arange(1, steps + 1) % episode_steps == 0
    action, no = rng.random((steps, *ACTION.shape), np.float32), np.zeros(steps, bool)
    buffer.extend(now.get("", now), action, np.zeros(steps), after.get("", after), no, ends)
    return buffer


class _PlainArrays:
    """The same windows by NumPy, with each one's start and edges worked out beforehand."""

    def __init__(self, steps):
        self.rng = rng = np.random.default_rng(0)
        self.obs = rng.random((steps, *STATE.schema.fields[""].shape), np.float32)
        self.action = rng.random((steps, *ACTION.shape), np.float32)
        starts = np.flatnonzero(np.arange(steps) % EPISODE_STEPS < EPISODE_STEPS - 7)
        first = starts - starts % EPISODE_STEPS
        self.windows = np.stack([starts, first, first + EPISODE_STEPS - 1], 1)
        self.offsets = {name: np.array(each) for name, each in WINDOW["read"].items()}

    def sample(self, take):
        drawn = self.windows.take(self.rng.integers(len(self.windows), size=STATE.batch), 0)
        step, first, last = drawn[:, :1], drawn[:, 1:2], drawn[:, 2:]
        batch = [torch.from_numpy(drawn[:, 0])]
        for name, offsets in self.offsets.items():
            wished = step + offsets
            rows = np.minimum(np.maximum(wished, first), last)
            batch += map(torch.from_numpy, (take(getattr(self, name), rows), rows == wished))
        return batch


def windows():
    ours = _filled(STATE.schema, EPISODE_STEPS)
    jobs = {"obsbuf": functools.partial(ours.sample, STATE.batch, **WINDOW)}
    arrays = _PlainArrays(STATE.capacity)
    jobs["NumPy indexing"] = functools.partial(arrays.sample, operator.getitem)
    jobs["NumPy `take`"] = functools.partial(arrays.sample, functools.partial(np.take, axis=0))
    label = "256 windows of 2 observations and 16 actions, `state`"
    yield Row(label, race(jobs), [faster(3, "NumPy indexing")])
    for workload, frames in ((RGBD, 2), (ATARI, 8)):
        buffer, read = with_obsbuf(workload).buffer, {"obs": range(frames), "action": range(16)}
        jobs = {"obsbuf": functools.partial(buffer.sample, workload.batch, read=read)}
        jobs |= memcpy(workload.batch * frames * workload.obs_bytes, "source")
        label = f"{workload.batch} windows of {frames} observations, `{workload.name}`"
        yield Row(label, race(jobs), [within(1.2, "memcpy")])
        del buffer, jobs


def _reward(achieved, desired, info=None):
    return -(np.square(achieved - desired).sum(1) > 0.05**2).astype(np.float32)


def _hindsight_batch(buffer, rng):
    """Four fifths of the rows get a goal that was reached later in their episode."""
    batch = buffer.sample(STATE.batch)
    index = batch.index.numpy()[:RELABELLED]
    later = buffer.shift(index, rng.integers(buffer.extent(index)[1].numpy() + 1))
    goals = buffer.get(later, read=["next_obs/achieved_goal"]).next_obs["achieved_goal"].numpy()
    batch.obs["desired_goal"].numpy()[:RELABELLED] = goals
    batch.next_obs["desired_goal"].numpy()[:RELABELLED] = goals
    achieved = batch.next_obs["achieved_goal"].numpy()[:RELABELLED]
    batch.reward.numpy()[:RELABELLED] = _reward(achieved, goals)
    return batch


class _GoalEnv(gymnasium.Env):
    observation_space, action_space = GOAL_SPACE, ACTION_SPACE
    compute_reward = staticmethod(_reward)


def _sb3_style(kind, steps, envs=50):
    from stable_baselines3.common.vec_env import DummyVecEnv

    env, rng = DummyVecEnv([_GoalEnv] * envs), np.random.default_rng(0)
    buffer = kind(steps, GOAL_SPACE, ACTION_SPACE, env, "cpu", envs)
    few = [{k: rng.random((envs, *s), np.float32) for k, s in GOAL_SHAPES.items()} for _ in "abc"]
    action, reward, infos = np.zeros((envs, *ACTION.shape), np.float32), np.zeros(envs), [{}] * envs
    for t in range(steps // envs):
        done = np.full(envs, t % EPISODE_STEPS == EPISODE_STEPS - 1)
        buffer.add(few[t % 3], few[(t + 1) % 3], action, reward, done, infos)
    return functools.partial(buffer.sample, STATE.batch)


def hindsight():
    from stable_baselines3 import HerReplayBuffer

    from obsbuf.integrations import sb3

    rng, plain = np.random.default_rng(0), "a plain sample"
    for steps in (sized(1_000_000, 10_000), sized(50_000, 5_000)):
        buffer = _filled(GOAL_SPACE, EPISODE_STEPS, steps)
        figures = race(
            {
                "obsbuf": functools.partial(_hindsight_batch, buffer, rng),
                plain: functools.partial(buffer.sample, STATE.batch),
                "SB3": _sb3_style(HerReplayBuffer, steps),
                "adapter": _sb3_style(sb3.HerReplayBuffer, steps),
            }
        )
        adapter = {"obsbuf": figures.pop("adapter"), "SB3": figures["SB3"]}
        goals = [within(4, plain), faster(5)]
        yield Row(f"a hindsight batch, {steps:,} steps", figures, goals, references=[plain])
        yield Row(f"`sb3.HerReplayBuffer.sample`, {steps:,} steps", adapter, [faster(5)])


def long_episodes():
    rng, usual = np.random.default_rng(0), f"episodes of {EPISODE_STEPS} steps"
    lengths = {"obsbuf": 10 * EPISODE_STEPS, usual: EPISODE_STEPS}
    buffers = {name: _filled(GOAL_SPACE, length) for name, length in lengths.items()}
    starts = {"read": {"action": range(16)}, "from_start": True}
    reads = {
        "windows": lambda buffer: buffer.sample(STATE.batch, **WINDOW),
        "windows from episodes' starts": lambda buffer: buffer.sample(STATE.batch, **starts),
        "a hindsight batch": lambda buffer: _hindsight_batch(buffer, rng),
    }
    for label, read in reads.items():
        figures = race({name: functools.partial(read, each) for name, each in buffers.items()})
        label = f"{label}, with episodes ten times as long"
        yield Row(label, figures, [within(1.3, usual)], references=[usual])
