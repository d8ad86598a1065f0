"""Small envs. They are in a module of their own so that spawned workers can import them."""

import os
import subprocess
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes its number and step count, in arrays and an info dict that it reuses."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(
        number=spaces.Discrete(1000), deep=spaces.Dict(count=spaces.Box(0, 1e9, (2,)))
    )

    def __init__(self, number=0, length=3):
        self.number, self.length = number, length
        self.count = np.zeros(2, np.float32)
        self.info = {"count": self.count}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 0
        return self.observe(), self.info

    def step(self, action):
        self.count += 1
        return self.observe(), 1.0, bool(self.count[0] == self.length), False, self.info

    def observe(self):
        return {"number": self.number, "deep": {"count": self.count}}


class WithSimulator(Counter):
    """Needs a process of its own. A `stubborn` one ignores SIGTERM, even that of `close`."""

    def __init__(self, number=0, stubborn=False):
        super().__init__(number)
        self.stubborn = stubborn
        script = "trap '' TERM; " * stubborn + "echo; exec sleep 600"
        quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.simulator = subprocess.Popen(["sh", "-c", script], **quiet)
        self.simulator.stdout.readline()
        self.pids = os.getpid(), self.simulator.pid

    def step(self, action):
        assert self.simulator.poll() is None, "the simulator has ended"
        return super().step(action)

    def close(self):
        self.simulator.terminate()
        if not self.stubborn:
            self.simulator.wait()

    def run(self, function):
        return function()


class Robot(gymnasium.Env):
    """Random values of every kind of space, and infos of many types that come and go."""

    def __init__(self):
        self.metadata = {"render_modes": ["rgb_array"]}
        self.render_mode = "rgb_array"
        self.gain = 1.0
        self.action_space = spaces.Dict(
            arm=spaces.Box(-1, 1, (3,)),
            grip=spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2)]),
        )
        self.observation_space = spaces.Dict(
            camera=spaces.Box(0, 255, (9, 11, 3), np.uint8),
            depth=spaces.Box(0, 1, (5,), np.float16),
            agent=spaces.Dict(qpos=spaces.Box(-1, 1, (4,), np.float64), mode=spaces.Discrete(4)),
            pair=spaces.Tuple([spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(3)]),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample(), {"options": repr(options), "level": 3}

    def step(self, action):
        draw = self.np_random.random(4)
        reward = self.gain * float(
            action["arm"].sum() + action["grip"][0] + action["grip"][1].sum()
        )
        info = {"draw": draw, "nested": {"half": np.float16(draw[0]), "ok": bool(draw[1] < 0.5)}}
        if draw[2] < 0.3:
            info |= {"text": "hit", "things": [1, "a"], "nothing": None, "flag": np.True_}
        return self.observation_space.sample(), reward, draw[0] < 0.1, draw[1] < 0.1, info

    def render(self):
        return self.np_random.integers(0, 255, (400, 400, 3), np.uint8)

    def scaled(self, value, *, by):
        return self.gain * value * by


class Scripted(gymnasium.Env):
    """Returns whatever `on_step` or `on_reset` returns, after they do whatever they do."""

    action_space = spaces.Discrete(2)

    def __init__(self, on_step=None, on_reset=None, space=None, on_close=None):
        self.observation_space = space or spaces.Box(0, 9, (2,))
        self.on_step, self.on_reset, self.on_close = on_step, on_reset, on_close

    def reset(self, *, seed=None, options=None):
        return (self.on_reset and self.on_reset()) or (self.observation_space.sample(), {})

    def step(self, action):
        usual = self.observation_space.sample(), 0.0, False, False, {}
        return (self.on_step and self.on_step()) or usual

    def close(self):
        if self.on_close:
            self.on_close()

    def pid(self):
        return os.getpid()

    def nap(self, seconds):
        time.sleep(seconds)

    def echo(self, value):
        return value


def pong():
    import ale_py

    gymnasium.register_envs(ale_py)
    return gymnasium.make("ALE/Pong-v5", max_episode_steps=25)


def cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=20, render_mode="rgb_array")


class Fragile(gymnasium.Env):
    """Observes (number, episode, step), with a random episode. Its action can make it fail.

    A step gives the reward `step`. A file named like "reset-2" in `folder` makes the next reset of
    env 2 fail in the way that it holds; likewise "make-2".
    """

    WAYS = ("well", "raise", "exit", "kill", "hang")
    action_space = spaces.Discrete(len(WAYS))
    observation_space = spaces.Box(0, 2**62, (3,), np.int64)

    def __init__(self, number=0, length=4, folder=None):
        self.number, self.length, self.folder = number, length, folder
        self.fail_if_told("make")

    def reset(self, *, seed=None, options=None):
        self.fail_if_told("reset")
        super().reset(seed=seed)
        self.episode, self.steps = self.np_random.integers(2**62), 0
        return [self.number, self.episode, 0], {"options": repr(options)}

    def step(self, action):
        self.fail(self.WAYS[action])
        self.steps += 1
        obs, ended = [self.number, self.episode, self.steps], self.steps == self.length
        return obs, self.steps, ended, False, {"steps": self.steps}

    def fail_if_told(self, call):
        if self.folder and (order := self.folder / f"{call}-{self.number}").exists():
            way = order.read_text()
            order.unlink()
            self.fail(way)

    def fail(self, way):
        if way == "raise":
            raise OSError("the simulator has gone")
        if way == "exit":
            os._exit(3)
        if way == "kill":
            os.kill(os.getpid(), 9)
        if way == "hang":
            time.sleep(999)

    def pid(self):
        return os.getpid()
