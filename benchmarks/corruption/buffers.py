"""Each library's replay buffer behind the same calls, which pass values on as they are.

Arguments have a row for each env. A sample is a dict of NumPy arrays, in which the keys of a dict
observation stand beside `next_obs`, `reward` and the rest.
"""

import logging

import gymnasium
import numpy as np

import obsbuf

GAMMA = 0.5
NO_BUFFER = {"Gymnasium": "no buffer"}


def box(shape=(1,), dtype="float32"):
    limits = np.iinfo(dtype) if np.issubdtype(dtype, np.integer) else np.finfo(dtype)
    return gymnasium.spaces.Box(limits.min, limits.max, shape, np.dtype(dtype).type)


def _named(obs, prefix=""):
    is_dict = isinstance(obs, dict | gymnasium.spaces.Dict)
    return {prefix + key: value for key, value in (obs if is_dict else {"obs": obs}).items()}


class _Buffer:
    """`shares` turns on the library's way to store an observation once."""

    def __init__(self, obs=None, capacity=4, *, envs=1, action=None, **options):
        self.envs, self.action = envs, action or box()
        self.buffer = self.make(obs or box(), capacity, **options)

    def add(self, obs, next_obs=None, *, action=None, reward=None, truncated=False):
        next_obs = obs if next_obs is None else next_obs
        action = np.zeros((self.envs, *self.action.shape), "f4") if action is None else action
        reward = np.zeros(self.envs, "f4") if reward is None else reward
        self.put(obs, action, reward, next_obs, np.full(self.envs, truncated))

    def step(self, obs, next_obs, reward=0.0, **rest):
        """For one env that observes one number."""
        obs, next_obs = (np.full((1, 1), each, "f4") for each in (obs, next_obs))
        self.add(obs, next_obs, reward=np.full(1, reward, "f4"), **rest)

    def rows(self, *keys):
        """The distinct rows that sampling gives, by the first number of each key."""
        batch = self.sample(256)
        columns = [batch[key].reshape(256, -1)[:, 0].astype(float) for key in keys]
        return np.unique(np.stack(columns, 1), axis=0).tolist()


class _Obsbuf(_Buffer):
    def make(self, obs, capacity, n_step=1, prioritized=False, field=None, **_):
        return obsbuf.ReplayBuffer(
            capacity,
            obs=field or obs,
            action=self.action,
            num_envs=self.envs,
            n_step=n_step,
            gamma=GAMMA,
            sampler=obsbuf.Prioritized() if prioritized else None,
            device=None,
            seed=0,
        )

    def put(self, obs, action, reward, next_obs, truncated):
        self.buffer.add(obs, action, reward, next_obs, np.zeros_like(truncated), truncated)

    def sample(self, size):
        batch = self.buffer.sample(size)
        rest = {k: getattr(batch, k) for k in ("action", "reward", "discount", "index", "weight")}
        return _named(batch.obs) | _named(batch.next_obs, "next_") | rest

    def update(self, index, priority):
        self.buffer.update_priorities(index, priority)


class _SB3(_Buffer):
    def make(self, obs, capacity, n_step=1, shares=False, threads=False, **options):
        from stable_baselines3.common import buffers

        is_dict = isinstance(obs, gymnasium.spaces.Dict)
        kind = buffers.DictReplayBuffer if is_dict else buffers.ReplayBuffer
        if n_step > 1:
            kind, options = buffers.NStepReplayBuffer, {"n_steps": n_step, "gamma": GAMMA}
        options |= {"n_envs": self.envs, "optimize_memory_usage": shares}
        return kind(capacity, obs, self.action, "cpu", **options)

    def put(self, obs, action, reward, next_obs, truncated):
        infos = [{"TimeLimit.truncated": each} for each in truncated]
        self.buffer.add(obs, next_obs, action, reward, truncated, infos)

    def sample(self, size):
        batch = self.buffer.sample(size)
        rows = _named(batch.observations) | _named(batch.next_observations, "next_")
        discount = (GAMMA if batch.discounts is None else batch.discounts) * (1 - batch.dones)
        rows |= {"action": batch.actions, "reward": batch.rewards, "discount": discount}
        return {key: value.numpy() for key, value in rows.items()}


class _Cpprb(_Buffer):
    def make(self, obs, capacity, n_step=1, prioritized=False, shares=False, threads=False, **more):
        import cpprb

        spaces = _named(obs) | ({} if shares else _named(obs, "next_")) | {"action": self.action}
        fields = {key: {"shape": s.shape, "dtype": s.dtype} for key, s in spaces.items()}
        if shares:
            more["next_of"] = "obs"
        if n_step > 1:
            more["Nstep"] = {"size": n_step, "gamma": GAMMA, "rew": "reward", "next": "next_obs"}
        kind = cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer
        kind = cpprb.MPReplayBuffer if threads else kind
        return kind(capacity, fields | {"reward": {}, "done": {}}, **more)

    def put(self, obs, action, reward, next_obs, truncated):
        rest = {"action": action, "reward": reward, "done": np.zeros_like(truncated)}
        self.buffer.add(**_named(obs), **_named(next_obs, "next_"), **rest)
        if truncated.any():
            self.buffer.on_episode_end()

    def sample(self, size):
        rows = self.buffer.sample(size)
        return rows | {"index": rows.get("indexes"), "weight": rows.get("weights")}

    def update(self, index, priority):
        self.buffer.update_priorities(index, priority)


class _TorchRL(_Buffer):
    """Its storage takes shapes and types from the first value, unless it is `preallocated`."""

    def make(self, obs, capacity, n_step=1, prioritized=False, preallocated=False, **more):
        from torchrl import data
        from torchrl.envs import MultiStepTransform

        logging.getLogger("torchrl").setLevel(logging.WARNING)
        self.extends = self.envs > 1 or n_step > 1 or more.get("extends")
        storage = data.LazyTensorStorage(capacity)
        if preallocated:
            zeros = np.zeros((capacity, 1), "f4")
            rows = self._rows(zeros, zeros, zeros[:, 0], zeros, np.zeros(capacity, bool))
            storage = data.TensorStorage(rows)
        return data.ReplayBuffer(
            storage=storage,
            sampler=data.PrioritizedSampler(capacity, 0.6, 0.4) if prioritized else None,
            transform=MultiStepTransform(n_step, GAMMA) if n_step > 1 else None,
        )

    def _rows(self, obs, action, reward, next_obs, truncated):
        from tensordict import TensorDict

        ended = truncated[:, None]
        after = {"done": ended, "truncated": ended, "terminated": np.zeros_like(ended)}
        after |= _named(next_obs) | {"reward": np.asarray(reward)[..., None]}
        return TensorDict(_named(obs) | {"action": action, "next": after}, [len(truncated)]).clone()

    def put(self, *step):
        rows = self._rows(*step)
        self.buffer.extend(rows) if self.extends else self.buffer.add(rows[0])

    def sample(self, size):
        batch, info = self.buffer.sample(size, return_info=True)
        rows = dict(batch.exclude("next").items()) | _named(batch["next"].to_dict(), "next_")
        rows |= {"reward": rows["next_reward"], "index": info["index"]}
        rows |= {"weight": info["priority_weight"]} if "priority_weight" in info else {}
        rows |= {"discount": rows["gamma"]} if "gamma" in rows else {}
        return {key: np.asarray(value) for key, value in rows.items()}

    def update(self, index, priority):
        import torch

        self.buffer.update_priority(torch.as_tensor(index), torch.as_tensor(priority))


BUFFERS = {"SB3": _SB3, "cpprb": _Cpprb, "TorchRL": _TorchRL, "obsbuf": _Obsbuf}
