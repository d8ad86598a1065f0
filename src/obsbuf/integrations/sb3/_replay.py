"""SB3's replay buffers: n-step returns, VecNormalize, and taking over SB3's own steps."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device

from obsbuf._arguments import whole_number
from obsbuf._contract.nests import map_leaves
from obsbuf._device.names import resolve_device
from obsbuf._device.transfer import upload
from obsbuf._errors import brief, warn
from obsbuf._memory.packing import Array
from obsbuf._steps.declarations import fraction
from obsbuf._steps.reads import TRANSITIONS
from obsbuf.integrations._gathered import Gathered, read_only, slot_numbers
from obsbuf.integrations._sb3.layout import scalars
from obsbuf.integrations._sb3.replay import StoredArray, Transitions

_IMPORTABLE = ("ReplayBuffer", "DictReplayBuffer", "NStepReplayBuffer")


class ReplayBuffer(Transitions, buffers.ReplayBuffer):  # type: ignore[misc,unused-ignore]
    """For `replay_buffer_class=`, with any observation space that SB3 takes.

    The arguments are those of SB3's `ReplayBuffer` and `NStepReplayBuffer`. With a `gamma`, samples
    have `discounts`, and SB3 uses those in place of the model's. `compress=True` stores frames
    compressed, without loss.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        compress: bool = False,
        **unsupported: Any,
    ) -> None:
        if unsupported or isinstance(self, HerReplayBuffer):
            raise TypeError(
                f"obsbuf's replay buffer does not support {brief(list(unsupported) or 'HER')}. For "
                "hindsight replay, use obsbuf.integrations.sb3.HerReplayBuffer."
            )
        self.n_steps = whole_number("n_steps", n_steps, least=1)
        if gamma is None and self.n_steps > 1:
            message = "obsbuf: n-step returns will use gamma=0.99, whatever the model's gamma is."
            warn(f'{message} Pass "gamma" beside "n_steps".')
            gamma = 0.99
        self.gamma = gamma
        spaces, device = (observation_space, action_space), get_device(device)
        options = optimize_memory_usage, handle_timeout_termination
        Transitions.__init__(
            self, buffer_size, *spaces, device, n_envs, *options, compress=compress
        )
        # Not the constructor of SB3's ReplayBuffer, which allocates its arrays.
        buffers.BaseBuffer.__init__(self, self.buffer_size, *spaces, self.device, self.n_envs)

    @property
    def gamma(self) -> Any:
        """Assigning it holds from the next sample."""
        return vars(self)["gamma"]

    @gamma.setter
    def gamma(self, value: float | None) -> None:
        if value is None and vars(self).get("n_steps", 1) > 1:
            raise ValueError("gamma: expected a number for n-step returns, found None.")
        vars(self)["gamma"] = None if value is None else fraction("gamma", value)

    @StoredArray
    def dones(self) -> Any:
        return _Dones(**vars(super().dones), buffer=self)

    def _single_rewards(self, envs: Array, steps: Array) -> Array:
        if self.n_steps == 1:
            return super()._single_rewards(envs, steps)
        rewards: Array = self._rewards[steps % len(self._rewards), envs]
        return rewards

    @classmethod
    def from_sb3(cls, source: Any, *, compress: bool = False) -> Self:
        """A buffer with the settings and the steps of one of SB3's own, which is left as it is."""
        kind = type(source)
        if kind.__module__ != buffers.__name__ or kind.__name__ not in _IMPORTABLE:
            expected = f"SB3's {', '.join(_IMPORTABLE[:-1])} or {_IMPORTABLE[-1]}"
            raise TypeError(f"source: expected {expected}, found a {kind.__name__}.")
        rows, envs, overlaps = source.buffer_size, source.n_envs, source.optimize_memory_usage
        spaces = source.observation_space, source.action_space
        options = {name: vars(source)[name] for name in vars(source).keys() & {"n_steps", "gamma"}}
        options |= {"handle_timeout_termination": source.handle_timeout_termination}
        buffer = cls(rows * envs, *spaces, "cpu", envs, overlaps, **options, compress=compress)
        buffer.device = source.device
        # Where observations overlap, the newest next_obs has replaced the oldest obs.
        oldest = source.pos + overlaps - rows if source.full else 0
        following = source.observations if overlaps else source.next_observations
        for row in (step % rows for step in range(oldest, source.pos)):
            truncated = source.timeouts[row] != 0
            terminated = (source.dones[row] != 0) & ~truncated
            obs, next_obs = _row(source.observations, row), _row(following, (row + overlaps) % rows)
            buffer._add(
                obs, next_obs, terminated, truncated, source.rewards[row], source.actions[row]
            )
        return buffer

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw transitions, with replacement. `env` is a `VecNormalize` to apply to them."""
        if type(self)._get_samples is not ReplayBuffer._get_samples:  # a subclass has its say
            self._filled()
            return buffers.BaseBuffer.sample(self, batch_size, env)
        if env is None and self.gamma is None:
            return self._samples(*self._sample(batch_size))
        size = whole_number("batch_size", batch_size, least=1)
        return self._finished(self._seeded().sample(size, TRANSITIONS, 0.0), env)

    def _get_samples(self, batch_inds: Array, env: Any = None) -> Any:
        """Rows by their places in SB3's arrays, each from a random env."""
        store, rows = self._filled(), np.asarray(batch_inds)
        if rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= self.size():
            raise IndexError(f"batch_inds: expected rows below {self.size()}, found {brief(rows)}.")
        lanes = np.random.randint(0, self.n_envs, len(rows))
        indices = store.storage.settings.indices(lanes, store.steps_at(rows))
        return self._finished(store.storage.get(indices, TRANSITIONS), env)

    @property
    def nbytes(self) -> int:
        """The memory set aside so far: none before the first step, and all after the first few."""
        return super().nbytes + self._rewards.nbytes

    def reset(self) -> None:
        super().reset()
        self._rewards = np.zeros((0, self.n_envs), np.float32)

    def __getstate__(self) -> dict[str, Any]:
        """`copy.copy` gets steps of its own, so it must not share their rewards."""
        return super().__getstate__() | {"_rewards": self._rewards.copy()}

    def _add(
        self, obs: Any, next_obs: Any, terminated: Array, truncated: Array, reward: Any, action: Any
    ) -> None:
        if self.n_steps > 1:
            # VecNormalize clips each reward before the sum, so they are kept here, by step, with a
            # spare row. The store gets ones, whose sum is the number of steps in a return.
            if not self._rewards.size:
                self._rewards = np.zeros((self.buffer_size + 1, self.n_envs), np.float32)
            row = (self._store.count if self._store else 0) % len(self._rewards)
            self._rewards[row], reward = scalars("reward", reward, self.n_envs), ~self._no
        super()._add(obs, next_obs, terminated, truncated, reward, action)

    def _finished(self, batch: Any, env: Any) -> Any:
        """A sample from the store's batch of NumPy arrays."""
        store, index, terminated = self._filled(), batch.index, batch.terminated
        rewards, taken = batch.reward[:, None], np.ones((len(index), 1), np.float32)
        if self.n_steps > 1:
            lanes, steps = store.storage.settings.split(index[:, None])
            ahead, taken = np.arange(self.n_steps), rewards
            singles = self._single_rewards(lanes, steps + ahead)
            weights = np.float32(self.gamma) ** ahead.astype(np.float32)
            terms = np.where(ahead < taken, self._normalize_reward(singles, env) * weights, 0)
            rewards = terms.sum(1, keepdims=True)
        else:
            rewards = self._normalize_reward(rewards, env)
        if self._cuts:  # a step that was marked as done from outside says so only in its extras
            last = index + (taken[:, 0].astype(np.int64) - 1) * store.storage.stride
            terminated = store.column("extras", last)
        arrays = {"action": batch.action.reshape(len(index), -1)}
        arrays |= {"done": terminated[:, None].astype(np.float32), "reward": rewards}
        if self.gamma is not None:
            arrays["discount"] = np.float32(self.gamma) ** taken
        others = len(arrays)
        for name in ("obs", "next_obs"):
            value = map_leaves(lambda _, x: x[:, None] if x.ndim == 1 else x, getattr(batch, name))
            parts: Any = self._normalize_obs(value, env)
            arrays |= {f"{name}/{k}": parts[k] for k in self._keys} if self._keys else {name: parts}
        tensors = upload(arrays, resolve_device(self.device))
        first, second = self._nested(tensors[others:])
        return self._samples(first, tensors[0], second, *tensors[1:others])

    @property
    def _samples(self) -> Any:
        return ReplayBufferSamples if self._keys is None else DictReplayBufferSamples


class DictReplayBuffer(ReplayBuffer, buffers.DictReplayBuffer):  # type: ignore[misc,unused-ignore]
    """The same, for code that asks whether it has SB3's `DictReplayBuffer`."""


@dataclass(frozen=True, eq=False, repr=False)
class _Dones(Gathered):
    """Takes one write: marking steps of the newest row as done, which makes them terminal.

    Under `optimize_memory_usage` a second `learn()` marks the whole row, because its reset
    overwrites the row's next_obs. Here that stays, so the row ends its episode as a timeout does.
    """

    buffer: ReplayBuffer

    def __setitem__(self, index: Any, value: Any) -> None:
        buffer = self.buffer
        newest = (buffer.pos - 1) % buffer.buffer_size
        rows, envs = np.divmod(np.ravel(slot_numbers(self.slots)[index]), buffer.n_envs)
        if not (buffer.size() and np.all(rows == newest) and np.all(np.asarray(value) == 1)):
            raise TypeError(f"{read_only(self.name)} Only the newest row can be set to True.")
        is_learn = buffer.optimize_memory_usage and value is True and isinstance(index, int)
        running = np.isin(np.arange(buffer.n_envs), envs) & (self[newest] == 0)
        buffer._cut(running, is_terminal=not is_learn)


def _row(arrays: Any, row: int) -> Any:
    return {k: a[row] for k, a in arrays.items()} if isinstance(arrays, dict) else arrays[row]
