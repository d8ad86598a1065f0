"""SB3's rollout buffers. The steps stay in SB3's arrays, which callbacks read and change."""

import functools
from collections.abc import Generator
from typing import Any

import numpy as np
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictRolloutBufferSamples, RolloutBufferSamples

from obsbuf._arguments import whole_number
from obsbuf._contract.field import Field, with_remedies
from obsbuf._contract.plan import Plan
from obsbuf._contract.remedies import FIXED
from obsbuf._contract.schema import Schema
from obsbuf._contract.tree import Branch, Node, map_fields, offering
from obsbuf._core import native
from obsbuf._device.outgoing import allocator
from obsbuf._memory.limits import available_cores, require_memory
from obsbuf._memory.packing import Array, Spec
from obsbuf._pickling import State, read_state, versioned
from obsbuf._steps.declarations import SCALAR, fraction, storable
from obsbuf.integrations._sb3.layout import (
    Fixed,
    field_of,
    flags,
    flat_spec,
    in_float32,
    obs_specs,
    obs_tree,
    rounding,
    scalars,
)

_ADDED = {"reward": "rewards", "episode_start": "episode_starts"}
_ADDED |= {"value": "values", "log_prob": "log_probs"}
_SAMPLED = ("values", "log_probs", "advantages", "returns")
_DERIVED = {"_plan", "_keys", "_obs_specs", "_specs", "_shapes", "_rows", "_allocators"}
_DERIVED |= {"_threads", "_fits"}


class RolloutBuffer(buffers.RolloutBuffer):  # type: ignore[misc,unused-ignore]
    """For `rollout_buffer_class=`, with any observation space that SB3 takes, and its arguments.

    Its arrays keep the axes `(step, env, ...)`, also after `get`.
    """

    buffer_size: Any = Fixed()
    n_envs: Any = Fixed()
    observations: Any

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        gae_lambda: float = 1,
        gamma: float = 0.99,
        n_envs: int = 1,
    ) -> None:
        if type(self)._get_samples is not RolloutBuffer._get_samples:
            raise TypeError(
                f"{type(self).__name__} overrides _get_samples, which expects SB3's flattened "
                "arrays. Override get(), or subclass SB3's own buffer."
            )
        steps = whole_number("buffer_size", buffer_size, least=1)
        envs = whole_number("n_envs", n_envs, least=1)
        self._declare(observation_space, action_space, steps, envs)
        buffers.BaseBuffer.__init__(self, steps, observation_space, action_space, device, envs)
        self.gamma, self.gae_lambda = fraction("gamma", gamma), fraction("gae_lambda", gae_lambda)
        self.reset()

    def _declare(self, observation_space: Any, action_space: Any, steps: int, envs: int) -> None:
        """Sets the attributes in `_DERIVED`."""
        obs = map_fields(obs_tree(observation_space), _normalizable)
        action = in_float32(field_of("action", action_space))
        parts = {"obs": obs, "action": action} | dict.fromkeys(_ADDED, SCALAR)
        parts = {name: storable(name, Schema(part)) for name, part in parts.items()}
        self._plan = Plan(Branch(parts, is_tuple=True))
        self._keys = list(obs.children) if isinstance(obs, Branch) else None
        self._obs_specs = obs_specs(obs, (steps, envs))
        self._specs = {"actions": flat_spec(action, (steps, envs))}
        self._specs |= dict.fromkeys(
            (*_ADDED.values(), *_SAMPLED), Spec((steps, envs), SCALAR.dtype)
        )
        self._shapes = [spec.shape for spec in self._plan.specs((steps, envs))]
        self._rows = np.arange(steps * envs, dtype=np.int64).reshape(steps, envs).T.ravel()
        specs = functools.partial(_batch_specs, obs, action)
        # By device, as SB3 may change a buffer's.
        self._allocators = functools.lru_cache(2)(functools.partial(allocator, specs))
        self._threads, self._fits = available_cores(), False

    def __getstate__(self) -> State:
        return versioned({name: part for name, part in vars(self).items() if name not in _DERIVED})

    def __setstate__(self, state: State) -> None:
        vars(self).update(read_state("SB3 rollout buffer", state))
        self._declare(self.observation_space, self.action_space, self.buffer_size, self.n_envs)

    def reset(self) -> None:
        """Begin a rollout in new arrays, so that whoever kept the last ones has them unchanged."""
        self.observations = self._nested([np.zeros(*spec) for spec in self._obs_specs.values()])
        vars(self).update({name: np.zeros(*spec) for name, spec in self._specs.items()})
        self.pos, self.full, self.generator_ready = 0, False, False

    def add(
        self, obs: Any, action: Any, reward: Any, episode_start: Any, value: Any, log_prob: Any
    ) -> None:
        """Copy in one step of every env. A `ContractError` leaves the steps so far unchanged."""
        if self.full:
            raise ValueError(f"The rollout is full, with {self.pos:,} steps. Call reset().")
        if not self._fits:  # not at construction, as a model may be loaded only to act
            sizes = {path: spec.nbytes for path, spec in (self._obs_specs | self._specs).items()}
            require_memory("The rollout", sizes, "Lower n_steps, or use fewer envs.")
            self._fits = True
        log_prob = log_prob.reshape(1) if getattr(log_prob, "ndim", 1) == 0 else log_prob
        starts = flags("episode_start", episode_start, self.n_envs)
        step = obs, action, reward, starts, value, log_prob
        columns = self._obs_columns() + self._columns("actions", *_ADDED.values())
        self._plan.write(step, list(map(np.ndarray.reshape, columns, self._shapes)), self.pos)
        self.pos += 1
        self.full = self.pos == self.buffer_size

    def compute_returns_and_advantage(self, last_values: Any, dones: Any) -> None:
        """Generalized advantage estimation, equal to SB3's to the bit."""
        self._require_full()
        rewards, values, starts = self._columns("rewards", "values", "episode_starts")
        last_values = scalars("last_values", last_values, self.n_envs)
        # SB3's flag starts an episode. A timeout's bootstrap is in its reward already.
        ended = np.concatenate([starts[1:] != 0, [flags("dones", dones, self.n_envs)]])
        never = np.zeros_like(ended)
        inputs = [rewards, values, values, ended, never, ~never, last_values]
        outputs = [np.empty_like(values), np.empty_like(values)]
        native.gae(outputs, inputs, self.gamma, self.gamma * self.gae_lambda)
        self.advantages, self.returns = outputs

    def get(self, batch_size: int | None = None) -> Generator[Any, None, None]:
        """One epoch, in the order that SB3 would draw from NumPy's global generator."""
        self._require_full()
        total = len(self._rows)
        size = total if batch_size is None else whole_number("batch_size", batch_size, least=1)
        order = np.random.permutation(total)
        for start in range(0, total, size):
            yield self._get_samples(order[start : start + size])

    def _get_samples(self, batch_inds: Array, env: Any = None) -> Any:
        """SB3 numbers the steps env by env. They were normalized before they were added."""
        self._require_full()
        rows = self._rows[batch_inds]
        columns = self._obs_columns() + self._columns("actions", *_SAMPLED)
        transfer = self._allocators(self.device)(len(rows))
        tensors = transfer.fetch(native.take_rows, columns, rows, self._threads)
        kind: Any = RolloutBufferSamples if self._keys is None else DictRolloutBufferSamples
        return kind(self._nested(tensors), *tensors[len(self._obs_specs) :])

    def _require_full(self) -> None:
        if not self.full:
            raise ValueError(f"The rollout has {self.pos:,} of its {self.buffer_size:,} steps.")

    def _nested(self, leaves: list[Any]) -> Any:
        return leaves[0] if self._keys is None else dict(zip(self._keys, leaves, strict=False))

    def _columns(self, *names: str) -> list[Array]:
        return [_column(vars(self), name, name, self._specs[name]) for name in names]

    def _obs_columns(self) -> list[Array]:
        owner = vars(self) if self._keys is None else self.observations
        places = zip(self._keys or ["observations"], self._obs_specs.items(), strict=True)
        return [_column(owner, key, path, spec) for key, (path, spec) in places]


class DictRolloutBuffer(RolloutBuffer, buffers.DictRolloutBuffer):  # type: ignore[misc,unused-ignore]
    """The same, for code that asks whether it has SB3's `DictRolloutBuffer`."""


def _normalizable(field: Field) -> Field:
    """VecNormalize gives float32, whatever the space says."""
    remedies = field._remedies
    if remedies.dtype and field.dtype.kind != "f":
        hint = "(under VecNormalize, an integer Box must become a float32 one)"
        field = with_remedies(field, remedies._replace(dtype=f"{remedies.dtype} {hint}"))
    return rounding(field)


def _column(owner: dict[str, Any], key: str, path: str, spec: Spec) -> Array:
    """An array as it is now. A callback may have put another in its place, which must fit."""
    array: Array = owner[key]
    if not (
        type(array) is np.ndarray and (array.shape, array.dtype) == spec and array.flags.carray
    ):
        plan = Plan(offering(Branch({path: Field(*spec)}, is_tuple=True), FIXED))
        array = owner[key] = plan.conform((array,), ())[0]
    return array


def _batch_specs(obs: Node, action: Field, size: int) -> dict[str, Spec]:
    specs = obs_specs(obs, (size,)) | {"actions": flat_spec(action, (size,))}
    return specs | dict.fromkeys(_SAMPLED, Spec((size,), SCALAR.dtype))
