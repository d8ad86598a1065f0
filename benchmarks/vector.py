"""The transpose, and the vector env beside its peers."""

import contextlib
import functools
import itertools
import tempfile
import time

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import obsbuf
from benchmarks.results import NEAR_MEMCPY, Row, aim, faster
from benchmarks.timing import CORES, SECONDS_PER_TURN, memcpy, race, sized, summary, take_turns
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
        label = f"transpose 12×128×128×{channels}"
        yield Row(label, figures, [faster(5), NEAR_MEMCPY])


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
            for _ in range(10):  # first steps have checks of their own, and would shorten a turn
                steps[name]()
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
    row = race_envs(label, makers, actions, goals, limits)
    row.absent["EnvPool"] = "runs only its own envs"
    yield row


def cartpole():
    count = 12
    makers = _python_envs(functools.partial(gymnasium.make, "CartPole-v1"), count)
    makers["EnvPool"] = lambda: _envpool("CartPole-v1", count)
    label, actions = f"vector env, {count} CartPole envs", np.zeros(count, np.int32)
    yield race_envs(label, makers, actions, _ASYNC_GOALS[1:])


def gymnasium_adapter():
    """Each env has a process, on both sides."""
    from obsbuf.integrations.gymnasium import AsyncVectorEnv as Adapter

    cases = {
        "12 CartPole envs": (functools.partial(gymnasium.make, "CartPole-v1"), np.zeros(12, int)),
        f"{RGBD.envs} `rgbd` cameras": (CameraEnv, np.zeros((RGBD.envs, *ACTION.shape), "float32")),
    }
    for name, (make, actions) in cases.items():
        factories = [make] * len(actions)
        makers = {
            "obsbuf": functools.partial(Adapter, factories),
            "AsyncVectorEnv": functools.partial(AsyncVectorEnv, factories),
            "AsyncVectorEnv, no copy": functools.partial(AsyncVectorEnv, factories, copy=False),
        }
        yield race_envs(f"Gymnasium's adapter, {name}", makers, actions, [faster(1)])


def no_workers():
    """PufferLib resets in place of the next step, and SB3 within the last, which is more work."""
    from stable_baselines3.common.vec_env import DummyVecEnv

    make = functools.partial(gymnasium.make, "CartPole-v1")
    factories, actions = [make] * 12, np.zeros(12, np.int32)
    peers = {
        "NextStep": {"PufferLib, serial": lambda: _pufferlib(make, 12, backend="Serial")},
        "SameStep": {"DummyVecEnv": lambda: DummyVecEnv(factories)},
    }
    for mode, others in peers.items():
        options = {"env_fns": factories, "autoreset_mode": AutoresetMode(mode)}
        makers = {
            "obsbuf": functools.partial(obsbuf.VectorEnv, num_workers=0, **options),
            "SyncVectorEnv": functools.partial(SyncVectorEnv, copy=False, **options),
        }
        label = f"no workers, 12 CartPole envs, `{mode}`"
        yield race_envs(label, makers | others, actions, [faster(1)])


class UnevenEnv(gymnasium.Env):
    """Waits as for a simulator elsewhere: 1 ms for most steps, and 10 ms for one in ten."""

    observation_space = gymnasium.spaces.Box(-1, 1, (32,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(32, np.float32), {}

    def step(self, action):
        time.sleep(0.01 if self.np_random.random() < 0.1 else 0.001)
        return np.zeros(32, np.float32), 0.0, False, False, {}


def _first_ready(count):
    envs, action = obsbuf.VectorEnv([UnevenEnv] * count, groups=count), np.zeros(1, np.int32)
    envs.reset()
    for group in range(count):
        envs.send(action, group)

    def turn():
        envs.recv(group := envs.ready())
        envs.send(action, group)
        return 1

    return envs, turn


def _lock_step(count):
    envs = obsbuf.VectorEnv([UnevenEnv] * count, num_workers=count)
    envs.reset()
    return envs, lambda: len(envs.step(np.zeros(count, np.int32))[0])


def _pufferlib_async(count):
    options = {"num_workers": count, "batch_size": 1, "overwork": True}
    envs = _pufferlib(UnevenEnv, count, backend="Multiprocessing", **options)
    envs.sync_traj = False  # or it takes the workers in a fixed order; `make` has no such option
    envs.async_reset()
    action = np.zeros(1, np.int32)

    def turn():
        envs.recv()
        envs.send(action)
        return 1

    return envs, turn


def _tianshou_async(count):
    from tianshou.env import ShmemVectorEnv

    envs, ready = ShmemVectorEnv([UnevenEnv] * count, wait_num=1), list(range(count))
    envs.reset()

    def turn():
        ready[:] = [info["env_id"] for info in envs.step(np.zeros(len(ready), int), ready)[4]]
        return len(ready)

    return envs, turn


def first_ready():
    """Each env has a process. Each contender is made for its turn, as idle ones may spin."""
    count, steps, absent = 8, sized(2000, 16), {}
    makers = {
        "obsbuf": _first_ready,
        "lock-step": _lock_step,
        "PufferLib, asynchronous": _pufferlib_async,
        "Tianshou, asynchronous": _tianshou_async,
    }
    for name, make in list(makers.items()):
        try:
            make(2)[0].close()
        except ModuleNotFoundError as error:
            absent[name.split(",")[0]] = f"{error.name} is not installed"
            del makers[name]

    def measure(name):
        envs, turn = makers[name](count)
        with contextlib.closing(envs):
            for least in (steps // 10, steps):  # the first only fills the pipeline
                start, counts = time.perf_counter(), itertools.accumulate(iter(turn, None))
                done = next(total for total in counts if total >= least)
            return (time.perf_counter() - start) / done

    figures = {name: summary(values) for name, values in take_turns(measure, makers, 5).items()}
    goals = [faster(1.5, "lock-step"), faster(1)]
    label = f"first ready, {count} envs whose steps take 1 or 10 ms"
    yield Row(label, figures, goals, "steps/s", references=["lock-step"], absent=absent)


def register_atari():
    import ale_py

    gymnasium.register_envs(ale_py)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def make_pong():
    register_atari()
    env = gymnasium.make("ALE/Pong-v5", frameskip=1, repeat_action_probability=0.0)
    return FrameStackObservation(AtariPreprocessing(env, noop_max=30, frame_skip=4), 4)


def pong():
    """On every side: four frames a step, the maximum of the last two, grey, 84×84, four stacked."""
    makers = _python_envs(make_pong, ATARI.envs, obs=ATARI.schema)
    same = {"frame_skip": 4, "stack_num": 4, "noop_max": 30, "repeat_action_probability": 0.0}
    makers["EnvPool"] = lambda: _envpool("Pong-v5", ATARI.envs, use_fire_reset=False, **same)
    label, actions = f"vector env, {ATARI.envs} Pong envs", np.zeros(ATARI.envs, np.int32)
    yield race_envs(label, makers, actions, headline="Stepping 8 Pongs")
