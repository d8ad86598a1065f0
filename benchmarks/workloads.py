"""The data that every contender is given."""

import dataclasses
import functools
import math

import gymnasium
import numpy as np

from benchmarks.timing import sized
from obsbuf import Field, Schema

EPISODE_STEPS = 100
ACTION = Field("7", "float32")
ACTION_SPACE = gymnasium.spaces.Box(-1, 1, ACTION.shape)


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    schema: Schema
    envs: int
    batch: int
    capacity: int  # far past the CPU's caches

    @property
    def obs_bytes(self):
        return sum(math.prod(f.shape) * f.dtype.itemsize for f in self.schema.fields.values())

    def holding(self, capacity):
        return dataclasses.replace(self, capacity=sized(capacity, self.capacity))

    def space(self, channels_last=False):
        boxes = {
            path: _box(value.shape[1:], value.dtype)
            for path, value in _arrays(self, np.random.default_rng(0), channels_last).items()
        }
        return boxes.get("") or gymnasium.spaces.Dict(boxes)

    def episode(self, channels_last=False):
        """The arguments of `add` for one episode, which cycles through a few observations."""
        rng = np.random.default_rng(0)
        frames = self._observations(rng, channels_last)
        action = rng.random((self.envs, *ACTION.shape), np.float32)
        reward = rng.random(self.envs, np.float32)
        no, yes = np.zeros(self.envs, bool), np.ones(self.envs, bool)
        return [
            (frames[t], action, reward, frames[t + 1], yes if t == EPISODE_STEPS - 1 else no, no)
            for t in range(EPISODE_STEPS)
        ]

    def _observations(self, rng, channels_last):
        few = [_arrays(self, rng, channels_last) for _ in range(3)]
        return [few[t % 3].get("", few[t % 3]) for t in range(EPISODE_STEPS + 1)]


class Stacked(Workload):
    def _observations(self, rng, channels_last):
        """Stacks of the last four frames, padded at the start with the first."""
        frames = rng.integers(0, 256, (3, self.envs, 84, 84), np.uint8)
        stack = functools.cache(lambda *numbers: np.stack(frames[list(numbers)], 1))
        return [stack(*(max(t - k, 0) % 3 for k in (3, 2, 1, 0))) for t in range(EPISODE_STEPS + 1)]


def _arrays(workload, rng, channels_last):
    arrays = {
        path: (rng.random((workload.envs, *field.shape)) * 255).astype(field.dtype)
        for path, field in workload.schema.fields.items()
    }
    if channels_last and "rgb" in arrays:
        arrays["rgb"] = np.ascontiguousarray(arrays["rgb"].transpose(0, 2, 3, 1))
    return arrays


def _box(shape, dtype):
    return gymnasium.spaces.Box(0, 255, shape, dtype.type)


STATE = Workload(
    "state", Schema(Field("17", "float32")), envs=1, batch=256, capacity=sized(1_000_000, 1_000)
)
RGBD = Workload(
    "rgbd",
    Schema(
        {
            "rgb": Field("C=6 H=128 W=128", "uint8"),
            "depth": Field("C=2 H=128 W=128", "float16"),
            "state": Field("38", "float32"),
        }
    ),
    envs=12,
    batch=256,
    capacity=sized(6_000, 240),
)
ATARI = Stacked(
    "atari", Schema(Field("T=4 H=84 W=84", "uint8", history="T")), 8, 32, sized(40_000, 800)
)


class CameraEnv(gymnasium.Env):
    """Returns a ready `rgbd` observation, so that only its transport is timed."""

    action_space = ACTION_SPACE

    def __init__(self):
        self.observation_space = RGBD.space(channels_last=True)
        self.obs = self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.obs, {}

    def step(self, action):
        self.steps += 1
        return self.obs, 1.0, False, self.steps == sized(EPISODE_STEPS, 3), {}
