"""The transpose, and the vector env beside its peers."""

import contextlib
import functools
import tempfile
import time

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import obsbuf
from benchmarks.results import NEAR_MEMCPY, Row, aim, faster
from benchmarks.timing import CORES, SECONDS_PER_TURN, memcpy, race
from benchmarks.workloads import ACTION, ATARI, RGBD, CameraEnv

_PUFFERLIB_SPINS = 0.55  # seconds for which its idle workers keep their cores
_ASYNC_GOALS = [faster(5, "AsyncVectorEnv"), aim(faster(10, "AsyncVectorEnv"))]


def transpose():
    for channels in (3, 6):
        images = np.random.default_rng(0).integers(0, 256, (12, 128, 128, channels), np.uint8)
        block = obsbuf.ArrayDict.zeros(obsbuf.Field(f"C={channels} H=128 W=128", "uint8"), 12)
        planes = np.empty_like(block[:])
        jobs = {
            "obsbuf": functools.partial(block.__setitem__, ..., images),
            "NumPy": functools.partial(np.copyto, planes, images.transpose(0, 3, 1, 2)),
        }
        figures = race(jobs | memcpy(images.nbytes))
        np.testing.assert_array_equal(block[:], planes)
        label, headline = f"transpose 12×128×128×{channels}", "transpose" * (channels == 3)
        yield Row(label, figures, [faster(5), NEAR_MEMCPY], headline=headline)


def race_envs(label, makers, actions, goals=(), limits=None, **about):
    """Steps a second over all envs. A peer that is not installed is named in the row."""
    steps, absent = {}, {}
    with contextlib.ExitStack() as stack:
        for name, make in makers.items():
            try:
                envs = stack.enter_context(contextlib.closing(make()))
            except ModuleNotFoundError as error:
                absent[name.split(",")[0]] = f"{error.name} is not installed"
                continue
            envs.reset()
            steps[name] = functools.partial(envs.step, actions)
        rest = {name: _PUFFERLIB_SPINS for name in steps if name.startswith("PufferLib, ")}
        rest.pop("PufferLib, serial", None)
        time.sleep(max(rest.values(), default=0))
        # Turns are long enough to hold several of the scheduler's slices.
        jobs, turn = steps | (limits or {}), 2 * SECONDS_PER_TURN
        figures = race(jobs, 7, per=len(actions), turn=turn, rest=rest)
    return Row(label, figures, list(goals), "steps/s", absent=absent, **about)


def _python_envs(make, count, **options):
    """Everything that can run `count` copies of a Gymnasium env."""
    from stable_baselines3.common.vec_env import SubprocVecEnv

    factories = [make] * count
    makers = {
        "obsbuf": lambda: obsbuf.VectorEnv(factories, **options),
        "AsyncVectorEnv": lambda: AsyncVectorEnv(factories),
        # Faster, but the next step overwrites what it returned, as in PufferLib.
        "AsyncVectorEnv, no copy": lambda: AsyncVectorEnv(factories, copy=False),
        "SyncVectorEnv": lambda: SyncVectorEnv(factories),
        "SubprocVecEnv": lambda: SubprocVecEnv(factories, "fork"),
        "PufferLib, serial": lambda: _pufferlib(make, count, backend="Serial"),
    }
    # Its parent spins as well, so it may do best with a core left free.
    shares = [workers for workers in range(1, count + 1) if count % workers == 0]
    for cores in (max(1, CORES - 1), CORES):
        workers = max(share for share in shares if share <= cores)
        makers[f"PufferLib, {workers} worker{'s' * (workers > 1)}"] = functools.partial(
            _pufferlib, make, count, backend="Multiprocessing", num_workers=workers, overwork=True
        )
    return makers


def _pufferlib(make, count, **options):
    # Importing it leaves a link in the working folder.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        import pufferlib.emulation
        import pufferlib.vector

    def wrapped(buf=None, seed=0):
        return pufferlib.emulation.GymnasiumPufferEnv(env_creator=make, buf=buf)

    return pufferlib.vector.make(wrapped, num_envs=count, **options)


def _envpool(task, count, **options):
    import envpool

    return envpool.make_gymnasium(task, num_envs=count, num_threads=CORES, **options)


def cameras():
    makers = _python_envs(CameraEnv, RGBD.envs, obs=RGBD.schema)
    actions = np.zeros((RGBD.envs, *ACTION.shape), np.float32)
    goals, limits = [*_ASYNC_GOALS, NEAR_MEMCPY], memcpy(RGBD.envs * RGBD.obs_bytes)
    label = f"vector env, {RGBD.envs} `rgbd` cameras"
    row = race_envs(label, makers, actions, goals, limits, headline="vector env, cameras")
    row.absent["EnvPool"] = "runs only its own envs"
    yield row


def cartpole():
    count = 12
    makers = _python_envs(functools.partial(gymnasium.make, "CartPole-v1"), count)
    makers["EnvPool"] = lambda: _envpool("CartPole-v1", count)
    label, actions = f"vector env, {count} CartPole envs", np.zeros(count, np.int32)
    yield race_envs(label, makers, actions, _ASYNC_GOALS[1:], headline="vector env, CartPole")


def register_atari():
    import ale_py

    gymnasium.register_envs(ale_py)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def _pong():
    register_atari()
    env = gymnasium.make("ALE/Pong-v5", frameskip=1, repeat_action_probability=0.0)
    return FrameStackObservation(AtariPreprocessing(env, noop_max=30, frame_skip=4), 4)


def pong():
    """On every side: four frames a step, the maximum of the last two, grey, 84×84, four stacked."""
    makers = _python_envs(_pong, ATARI.envs, obs=ATARI.schema)
    same = {"frame_skip": 4, "stack_num": 4, "noop_max": 30, "repeat_action_probability": 0.0}
    makers["EnvPool"] = lambda: _envpool("Pong-v5", ATARI.envs, use_fire_reset=False, **same)
    label, actions = f"vector env, {ATARI.envs} Pong envs", np.zeros(ATARI.envs, np.int32)
    yield race_envs(label, makers, actions, headline="vector env, Pong")
