"""The SB3 adapters against SB3's own classes: single calls, memory, and whole training runs."""

import contextlib
import functools
import time

import gymnasium
import numpy as np

from benchmarks.timing import Figure, faster, race, resident_bytes, row, within
from benchmarks.workloads import ACTION, ATARI, RGBD, STATE

PONG_STEPS = 5_000
SLICES = 20


def _sampler(kind, workload):
    actions = gymnasium.spaces.Box(0, 1, ACTION.shape)
    options = {"n_envs": workload.envs, "handle_timeout_termination": False}
    buffer = kind(workload.capacity, workload.space(), actions, "cpu", **options)
    episode = workload.episode()
    while not buffer.full:
        for obs, action, reward, next_obs, terminated, _ in episode:
            buffer.add(obs, next_obs, action, reward, terminated, [])
    return functools.partial(buffer.sample, workload.batch)


def sb3_sample():
    from stable_baselines3.common import buffers

    from obsbuf.integrations import sb3

    for workload in (STATE, RGBD, ATARI):
        kinds = {"obsbuf": sb3.ReplayBuffer}
        kinds["SB3"] = buffers.DictReplayBuffer if workload is RGBD else buffers.ReplayBuffer
        if workload is ATARI:
            sharing = functools.partial(buffers.ReplayBuffer, optimize_memory_usage=True)
            kinds["SB3 `optimize_memory_usage`"] = sharing
        figures = race({name: _sampler(kind, workload) for name, kind in kinds.items()})
        verdict = faster(figures, list(kinds)[1:], 3)
        yield row(f"SB3 adapter, `sample`, `{workload.name}`", figures, verdict)


def _cartpoles(kind=None):
    from stable_baselines3.common.env_util import make_vec_env

    options = {"start_method": "fork"} if kind else {}
    return make_vec_env("CartPole-v1", 8, seed=0, vec_env_cls=kind, vec_env_kwargs=options)


def sb3_vec_env():
    from stable_baselines3.common.vec_env import SubprocVecEnv

    from obsbuf.integrations import sb3

    kinds = {"obsbuf": sb3.VecEnv, "SubprocVecEnv": SubprocVecEnv, "DummyVecEnv": None}
    with contextlib.ExitStack() as stack:
        envs = {n: stack.enter_context(contextlib.closing(_cartpoles(k))) for n, k in kinds.items()}
        for env in envs.values():
            env.reset()
        actions = np.zeros(8, int)
        figures = race({name: functools.partial(env.step, actions) for name, env in envs.items()})
    yield row(
        "SB3 adapter, `VecEnv`, 8 CartPole envs",
        figures,
        faster(figures, ["SubprocVecEnv"], 3),
        show=lambda figure: f"{8 / figure.median:,.0f} steps/s ±{figure.spread:.0%}",
    )


def _pong_dqn(kind, **options):
    import ale_py
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    gymnasium.register_envs(ale_py)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", seed=0), 4)
    options |= {"buffer_size": PONG_STEPS, "replay_buffer_class": kind}
    return DQN("CnnPolicy", env, seed=0, device="cpu", **options)


def sb3_memory():
    """What a process gives back when it drops the full buffer of a DQN that played Pong."""
    from obsbuf.integrations import sb3

    figures = {}
    for name, kind in {"obsbuf": sb3.ReplayBuffer, "SB3": None}.items():
        model = _pong_dqn(kind, learning_starts=PONG_STEPS).learn(PONG_STEPS)
        buffer, model = model.replay_buffer, None
        before = resident_bytes()
        del buffer
        figures[name] = Figure((before - resident_bytes()) / PONG_STEPS)
    job = "SB3 adapter, memory per step, DQN on Pong with `VecFrameStack(4)`"
    verdict = within(figures, "SB3", round(1 / 7, 3))
    yield row(job, figures, verdict, show=lambda figure: f"{figure.median:,.0f} B")


def _run(make, steps):
    """A whole run, from making its envs and model to closing them, which pauses between slices."""
    model = make()
    for _ in range(SLICES):
        yield
        model.learn(steps // SLICES, reset_num_timesteps=False)
    model.env.close()


def _training(job, steps, **makers):
    """The runs take turns slice by slice, so that noise hits both."""
    makers["SB3"]().learn(104).env.close()  # long enough to train, which torch sets up only once
    runs = {name: _run(make, steps) for name, make in makers.items()}
    figures = {name: Figure(0) for name in runs}
    for turn in range(SLICES + 1):
        for name in list(runs)[:: 1 if turn % 2 else -1]:
            start = time.perf_counter()
            next(runs[name], None)
            figures[name].median += time.perf_counter() - start
    job, verdict = f"SB3 adapter, {job}, {steps:,} steps", within(figures, "SB3", 1)
    return row(job, figures, verdict, show=lambda figure: f"{figure.median:.2f} s")


def sb3_training():
    from stable_baselines3 import DQN, PPO, SAC
    from stable_baselines3.common.vec_env import SubprocVecEnv

    from obsbuf.integrations import sb3

    def off_policy(job, steps, make):
        ours, theirs = (functools.partial(make, kind) for kind in (sb3.ReplayBuffer, None))
        return _training(job, steps, obsbuf=ours, SB3=theirs)

    def mlp(algorithm, env):
        return lambda kind: algorithm("MlpPolicy", env, replay_buffer_class=kind, **common)

    def ppo(buffer, envs):
        options = {"n_steps": 32, "batch_size": 256, "rollout_buffer_class": buffer}
        return lambda: PPO("MlpPolicy", _cartpoles(envs), **options, **common)

    common = {"seed": 0, "device": "cpu"}
    yield off_policy("DQN on CartPole", 4000, mlp(DQN, "CartPole-v1"))
    yield off_policy("SAC on Pendulum", 300, mlp(SAC, "Pendulum-v1"))
    yield off_policy("DQN on Pong", 320, _pong_dqn)
    job, buffer = "PPO on 8 CartPole envs", sb3.RolloutBuffer
    yield _training(job, 5120, obsbuf=ppo(buffer, None), SB3=ppo(None, None))
    job += " in workers"
    yield _training(job, 5120, obsbuf=ppo(buffer, sb3.VecEnv), SB3=ppo(None, SubprocVecEnv))
