"""The loop that users run, without its learner: step the envs, add the step, and sample a batch."""

import contextlib
import functools

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import obsbuf
from benchmarks.contenders import installed
from benchmarks.results import Row, faster
from benchmarks.timing import SECONDS_PER_TURN, race, sized
from benchmarks.vector import make_pong
from benchmarks.workloads import ACTION_SPACE, ATARI, EPISODE_STEPS

BATCH = 128


class Camera(gymnasium.Env):
    """Cheap: it shows a few ready frames in turn."""

    observation_space = gymnasium.spaces.Box(0, 255, (128, 128, 3), np.uint8)
    action_space = ACTION_SPACE

    def __init__(self):
        self.frames = [self.observation_space.sample() for _ in range(3)]

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.frames[0], {}

    def step(self, action):
        self.steps += 1
        return self.frames[self.steps % 3], 1.0, False, self.steps == EPISODE_STEPS, {}


def _obsbuf_steps(envs, actions):
    obs, _ = envs.reset(seed=0)
    for action in actions:
        new, reward, terminated, truncated, info = envs.step(action)
        yield obs, action, reward, obsbuf.with_final_obs(new, info), terminated, truncated
        obs = new


def _gymnasium_steps(envs, actions):
    obs, _ = envs.reset(seed=0)
    for action in actions:
        new, reward, terminated, _, info = envs.step(action)
        next_obs = new
        if "final_obs" in info:
            next_obs, ended = new.copy(), info["_final_obs"]
            next_obs[ended] = np.stack(info["final_obs"][ended])
        yield obs, action, reward, next_obs, terminated
        obs = new


def _sb3_steps(envs, actions):
    envs.seed(0)
    obs = envs.reset()
    for action in actions:
        new, reward, done, infos = envs.step(action)
        next_obs = new
        if done.any():
            next_obs, done = new.copy(), done.copy()
            for row in np.flatnonzero(done):
                next_obs[row] = infos[row]["terminal_observation"]
                done[row] = not infos[row]["TimeLimit.truncated"]
        yield obs, action, reward, next_obs, done
        obs = new


def _sb3_buffer(env, capacity, count):
    from stable_baselines3.common.buffers import ReplayBuffer

    buffer = ReplayBuffer(capacity, *_spaces(env), "cpu", count, handle_timeout_termination=False)

    def add(obs, action, reward, next_obs, terminated):
        buffer.add(obs, next_obs, action, reward, terminated, [])

    return add, functools.partial(buffer.sample, BATCH)


def _cpprb_buffer(env, capacity, count):
    import cpprb

    obs, act = ({"shape": s.shape or 1, "dtype": s.dtype} for s in _spaces(env))
    fields = {"obs": obs, "act": act, "rew": {}, "next_obs": obs, "done": {}}
    buffer = cpprb.ReplayBuffer(capacity, fields)

    def add(obs, action, reward, next_obs, terminated):
        buffer.add(obs=obs, act=action, rew=reward, next_obs=next_obs, done=terminated)

    return add, lambda: {k: torch.from_numpy(v) for k, v in buffer.sample(BATCH).items()}


def _spaces(env):
    return env.observation_space, env.action_space


def _peer_envs(factories):
    """How to make each vector env, and how to get steps of it."""
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    mode = {"autoreset_mode": AutoresetMode.SAME_STEP}
    return {
        "SyncVectorEnv": (lambda: SyncVectorEnv(factories, **mode), _gymnasium_steps),
        "AsyncVectorEnv": (lambda: AsyncVectorEnv(factories, **mode), _gymnasium_steps),
        "DummyVecEnv": (lambda: DummyVecEnv(factories), _sb3_steps),
        "SubprocVecEnv": (lambda: SubprocVecEnv(factories, "fork"), _sb3_steps),
    }


def _random_actions(space, count):
    space.seed(0)
    few = [np.array([space.sample() for _ in range(count)]) for _ in range(97)]
    while True:
        yield from few


def _turn(steps, add, sample):
    add(*next(steps))
    return sample()


def _whole_path(label, make, count, capacity, goal, **options):
    """Every pairing of a peer's vector env and buffer. `options` are those of obsbuf's env."""
    factories, env = [make] * count, make()
    capacity, actions = sized(capacity, 10 * count), _random_actions(env.action_space, count)
    makers = {"SB3": _sb3_buffer, "cpprb": _cpprb_buffer}
    with contextlib.ExitStack() as stack:
        stack.callback(env.close)
        steps = {}
        for name, (make_envs, stepping) in _peer_envs(factories).items():
            steps[name] = stepping(stack.enter_context(contextlib.closing(make_envs())), actions)
        envs = stack.enter_context(contextlib.closing(obsbuf.VectorEnv(factories, **options)))
        ours = obsbuf.ReplayBuffer(
            capacity, obs=envs.schema, action=env.action_space, num_envs=count
        )
        buffers, absent = installed(
            {name: functools.partial(each, env, capacity, count) for name, each in makers.items()}
        )

        our_steps, sample = _obsbuf_steps(envs, actions), functools.partial(ours.sample, BATCH)
        jobs = {"obsbuf": functools.partial(_turn, our_steps, ours.add, sample)}
        for _ in range(capacity // count):
            ours.add(*next(our_steps))
        first = next(steps["SyncVectorEnv"])
        for buffer, (add, sample) in buffers.items():
            for _ in range(capacity // count):  # what they hold makes no difference to them
                add(*first)
            for name, each in steps.items():
                jobs[f"{name} + {buffer}"] = functools.partial(_turn, each, add, sample)
        figures = race(jobs, 7, per=count, turn=2 * SECONDS_PER_TURN)
    title = f"step, `add` and `sample({BATCH})`, {count} {label}"
    headline = f"The whole loop, {count} {label}"
    return Row(title, figures, [faster(goal)], "steps/s", absent=absent, headline=headline)


def whole_path():
    image = obsbuf.Field("C=3 H=128 W=128", "uint8")
    yield _whole_path("cameras", Camera, 12, 12_000, 5, obs=image, num_workers=0)
    cartpole = functools.partial(gymnasium.make, "CartPole-v1")
    yield _whole_path("CartPoles", cartpole, 12, 240_000, 2, num_workers=0)
    yield _whole_path("Pongs", make_pong, 8, 20_000, 1, obs=ATARI.schema)
