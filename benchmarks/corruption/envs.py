"""Each library's vector env behind the same calls, over envs that follow a script.

`step` gives the observations to act on, those to store as `next_obs`, and the infos' `cost`.
"""

import functools

import gymnasium
import numpy as np
from gymnasium.wrappers import FrameStackObservation, PassiveEnvChecker

import obsbuf
from benchmarks.corruption.buffers import box

NO_ENVS = {"cpprb": "no envs"}


class Scripted(gymnasium.Env):
    """Observes `observe(steps)`, and is truncated after `length` steps."""

    action_space = gymnasium.spaces.Box(-9, 9, (3,))

    def __init__(self, space, observe, length, info):
        self.observation_space, self.observe, self.length, self.info = space, observe, length, info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(0), dict(self.info)

    def step(self, action):
        self.steps += 1
        return self.observe(self.steps), 1.0, False, self.steps == self.length, dict(self.info)


def count(steps):
    return np.full(1, steps, "f4")


def scripted(observe=count, space=None, length=100, **info):
    """A factory, with the checker that `gymnasium.make` adds."""
    return lambda: PassiveEnvChecker(Scripted(space or box(), observe, length, info))


class _Envs:
    """`workers` picks the library's class with processes, where it has one without."""

    def __init__(self, factories, workers=False, stack=0, **options):
        self.actions = np.zeros((len(factories), 3), "f4")
        self.envs = self.make(factories, workers, stack, **options)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is None:  # after a worker's error, closing may raise or wait in its turn
            self.envs.close()


class _Gymnasium(_Envs):
    def make(self, factories, workers, stack, **options):
        if stack:
            wrap = functools.partial(FrameStackObservation, stack_size=stack, padding_type="zero")
            factories = [lambda make=make: wrap(make()) for make in factories]
        return self.kind(workers)(factories, **options)

    def kind(self, workers):
        forked = functools.partial(gymnasium.vector.AsyncVectorEnv, context="fork")
        return forked if workers else gymnasium.vector.SyncVectorEnv

    def reset(self):
        return self.envs.reset(seed=0)[0]

    def step(self, actions=None):
        obs, _, _, _, info = self.envs.step(self.actions if actions is None else actions)
        return obs, self.stored(obs, info), info.get("cost")

    def stored(self, obs, info):
        if "final_obs" not in info:
            return obs
        return np.stack(
            [a if b is None else b for a, b in zip(obs, info["final_obs"], strict=True)]
        )


class _Obsbuf(_Gymnasium):
    def kind(self, workers):
        workers = min(2, len(self.actions))
        return functools.partial(obsbuf.VectorEnv, num_workers=workers, context="fork")

    def stored(self, obs, info):
        return obsbuf.with_final_obs(obs, info)


class _SB3(_Envs):
    def make(self, factories, workers, stack, policy=None, skip=False):
        from stable_baselines3 import PPO
        from stable_baselines3.common import vec_env

        forked = functools.partial(vec_env.SubprocVecEnv, start_method="fork")
        envs = (forked if workers else vec_env.DummyVecEnv)(factories)
        envs = vec_env.VecFrameStack(envs, stack) if stack else envs
        envs = vec_env.VecTransposeImage(envs, skip=True) if skip else envs
        return PPO(policy, envs, n_steps=64, device="cpu").get_env() if policy else envs

    def reset(self):
        return self.envs.reset()

    def step(self, actions=None):
        obs, _, done, infos = self.envs.step(self.actions if actions is None else actions)
        stored = obs
        if done.any():
            pairs = zip(obs, infos, strict=True)
            stored = np.stack([info.get("terminal_observation", row) for row, info in pairs])
        return obs, stored, [info.get("cost") for info in infos]


class _TorchRL(_Envs):
    def make(self, factories, workers, stack, reads_cost=False, **options):
        from torchrl import envs

        def wrapped(make):
            env = envs.GymWrapper(make())
            reader = envs.default_info_dict_reader(["cost"])
            return env.set_info_dict_reader(reader) if reads_cost else env

        forked = functools.partial(envs.ParallelEnv, mp_start_method="fork", **options)
        makers = [functools.partial(wrapped, make) for make in factories]
        batch = (forked if workers else envs.SerialEnv)(len(makers), makers)
        frames = {"in_keys": ["observation"], "padding": "constant"}
        return batch.append_transform(envs.CatFrames(stack, -1, **frames)) if stack else batch

    def _obs(self, rows):
        if "observation" in rows:
            return rows["observation"].numpy()
        return rows.select(*self.envs.observation_spec.keys(True, True)).numpy()

    def reset(self):
        self.rows = self.envs.reset()
        return self._obs(self.rows)

    def step(self, actions=None):
        rows = self.rows.clone(False).set("action", self.actions if actions is None else actions)
        rows, self.rows = self.envs.step_and_maybe_reset(rows)
        return self._obs(self.rows), self._obs(rows["next"]), rows.get(("next", "cost"), None)


ENVS = {"SB3": _SB3, "Gymnasium": _Gymnasium, "TorchRL": _TorchRL, "obsbuf": _Obsbuf}
