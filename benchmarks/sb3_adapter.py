"""The SB3 adapters against SB3's own classes: single calls, memory, and whole training runs."""

import functools
import time

import numpy as np
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

from benchmarks.contenders import race_call, with_sb3
from benchmarks.results import Figure, Row, faster
from benchmarks.timing import bytes_per_step, sized
from benchmarks.vector import race_envs, register_atari
from benchmarks.workloads import ATARI, RGBD, STATE
from obsbuf.integrations import sb3

PONG_STEPS = sized(5_000, 200)
SLICES = sized(20, 1)


def sb3_sample():
    for workload in (STATE, RGBD, ATARI):
        buffers = {"obsbuf": with_sb3(workload, kind=sb3.ReplayBuffer), "SB3": with_sb3(workload)}
        if workload is ATARI:
            buffers["SB3 `optimize_memory_usage`"] = with_sb3(workload, optimize_memory_usage=True)
        label = f"SB3: `sample`, `{workload.name}`"
        yield Row(label, race_call("sample", buffers), [faster(3)])
        buffers.clear()


def _cartpoles(kind=None):
    options = {"start_method": "fork"} if kind else {}
    return make_vec_env("CartPole-v1", 8, seed=0, vec_env_cls=kind, vec_env_kwargs=options)


def sb3_vec_env():
    kinds = {"obsbuf": sb3.VecEnv, "SubprocVecEnv": SubprocVecEnv, "DummyVecEnv": None}
    makers = {name: functools.partial(_cartpoles, kind) for name, kind in kinds.items()}
    yield race_envs(
        "SB3: `VecEnv`, 8 CartPole envs", makers, np.zeros(8, int), [faster(3, "Subproc")]
    )


def _pong_dqn(kind, **options):
    register_atari()
    env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", seed=0), 4)
    options |= {"buffer_size": PONG_STEPS, "replay_buffer_class": kind}
    return DQN("CnnPolicy", env, seed=0, device="cpu", **options)


def sb3_memory():
    """What a process gives back when it drops the full buffer of a DQN that played Pong."""

    def played(kind):
        return _pong_dqn(kind, learning_starts=PONG_STEPS).learn(PONG_STEPS).replay_buffer

    figures = {
        name: bytes_per_step(functools.partial(played, kind), PONG_STEPS)
        for name, kind in {"obsbuf": sb3.ReplayBuffer, "SB3": None}.items()
    }
    label = "SB3: memory per step, DQN on Pong with `VecFrameStack(4)`"
    yield Row(label, figures, [faster(7)], "B")


def _run(make, steps):
    """A whole run, from making its envs and model to closing them, which pauses between slices."""
    model = make()
    for _ in range(SLICES):
        yield
        model.learn(steps // SLICES, reset_num_timesteps=False)
    model.env.close()


def _training(job, steps, headline="", **makers):
    """The runs take turns slice by slice, so that noise hits both."""
    makers["SB3"]().learn(104).env.close()  # long enough to train, which torch sets up only once
    runs = {name: _run(make, sized(steps, 104)) for name, make in makers.items()}
    seconds = dict.fromkeys(runs, 0.0)
    for turn in range(SLICES + 1):
        for name in list(runs)[:: 1 if turn % 2 else -1]:
            start = time.perf_counter()
            next(runs[name], None)
            seconds[name] += time.perf_counter() - start
    figures = {name: Figure(total) for name, total in seconds.items()}
    return Row(f"SB3: {job}, {steps:,} steps", figures, [faster(1)], headline=headline)


def sb3_training():
    def off_policy(job, steps, make, headline=""):
        ours, theirs = (functools.partial(make, kind) for kind in (sb3.ReplayBuffer, None))
        return _training(job, steps, headline, obsbuf=ours, SB3=theirs)

    def mlp(algorithm, env):
        return lambda kind: algorithm("MlpPolicy", env, replay_buffer_class=kind, **common)

    def ppo(buffer, envs):
        options = {"n_steps": 32, "batch_size": 256, "rollout_buffer_class": buffer}
        return lambda: PPO("MlpPolicy", _cartpoles(envs), **options, **common)

    common = {"seed": 0, "device": "cpu"}
    yield off_policy("DQN on CartPole", 4000, mlp(DQN, "CartPole-v1"))
    yield off_policy("SAC on Pendulum", 300, mlp(SAC, "Pendulum-v1"))
    yield off_policy("DQN on Pong", 320, _pong_dqn, "SB3: a whole DQN run")
    job, buffer = "PPO on 8 CartPole envs", sb3.RolloutBuffer
    yield _training(job, 5120, obsbuf=ppo(buffer, None), SB3=ppo(None, None))
    job += " in workers"
    yield _training(job, 5120, obsbuf=ppo(buffer, sb3.VecEnv), SB3=ppo(None, SubprocVecEnv))
