"""SB3's rollout buffers. The steps stay in SB3's arrays, which callbacks read and change."""

import functools
import importlib
import math
import sys
from collections.abc import Generator
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictRolloutBufferSamples, RolloutBufferSamples

from obsbuf._arguments import whole_number
from obsbuf._contract.field import Field, with_remedies
from obsbuf._contract.schema import Schema
from obsbuf._contract.tree import Branch, Node, map_fields
from obsbuf._core import native
from obsbuf._device.outgoing import allocator
from obsbuf._errors import StructureError
from obsbuf._memory.limits import available_cores, require_memory
from obsbuf._memory.packing import Array, Spec
from obsbuf._pickling import State, read_state, versioned
from obsbuf._steps.declarations import SCALAR, arguments_plan, fraction
from obsbuf.integrations._rows import conformed
from obsbuf.integrations._sb3.layout import (
    Fixed,
    action_shapes,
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
_DERIVED |= {"_threads", "_fits", "_action_shapes"}
_MASKABLE = "sb3_contrib.common.maskable.buffers"


class RolloutBuffer(buffers.RolloutBuffer):  # type: ignore[misc,unused-ignore]
    """For `rollout_buffer_class=`, with any observation space that SB3 takes, and its arguments.

    Its arrays keep the axes `(step, env, ...)`, also after `get`. It serves sb3-contrib's
    `MaskablePPO` too: once `add` is given `action_masks`, it keeps them and samples have them.
    """

    buffer_size: Any = Fixed()
    n_envs: Any = Fixed()
    observations: Any
    mask_dims = 0  # until `add` is given masks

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
        action = field_of("action", action_space)
        if isinstance(action_space, spaces.Box) and action.dtype != np.float64:
            action = in_float32(action)  # the policy's own values, which its log_prob is for
        self._action_shapes = action_shapes(action, envs)
        parts = {"obs": obs, "action": action} | dict.fromkeys(_ADDED, SCALAR)
        self._plan = arguments_plan(**{name: Schema(part) for name, part in parts.items()})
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
        if maskable := sys.modules.get(_MASKABLE):  # MaskablePPO asks `isinstance`
            maskable.MaskableRolloutBuffer.register(RolloutBuffer)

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
        if self.mask_dims:
            self._allow_all(self.mask_dims)

    def _allow_all(self, mask_dims: int) -> None:
        self.mask_dims = mask_dims
        self.action_masks = np.ones((self.buffer_size, self.n_envs, mask_dims), np.float32)

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        episode_start: Any,
        value: Any,
        log_prob: Any,
        *,
        action_masks: Any = ...,
    ) -> None:
        """Copy in one step of every env. A `ContractError` leaves the steps so far unchanged.

        `action_masks=None` allows every action, as `MaskablePPO` passes it without masking.
        """
        if self.full:
            raise ValueError(f"The rollout is full, with {self.pos:,} steps. Call reset().")
        if not self._fits:  # not at construction, as a model may be loaded only to act
            sizes = {path: spec.nbytes for path, spec in (self._obs_specs | self._specs).items()}
            require_memory("The rollout", sizes, "Lower n_steps, or use fewer envs.")
            self._fits = True
        log_prob = log_prob.reshape(1) if getattr(log_prob, "ndim", 1) == 0 else log_prob
        starts = flags("episode_start", episode_start, self.n_envs)
        if self._action_shapes and getattr(action, "shape", None) in self._action_shapes:
            action = action.reshape(self._action_shapes[action.shape])
        masks = (
            None if action_masks is ... else _masks(action_masks, self.action_space, self.n_envs)
        )
        step = obs, action, reward, starts, value, log_prob
        columns = self._obs_columns() + self._columns("actions", *_ADDED.values())
        self._plan.write(step, list(map(np.ndarray.reshape, columns, self._shapes)), self.pos)
        if masks is not None:
            if not self.mask_dims:
                self._allow_all(masks.shape[1])
            self._mask_column()[self.pos] = masks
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
        order, actions = np.random.permutation(total), self._sampled_actions()
        for start in range(0, total, size):
            yield self._gather(order[start : start + size], actions)

    def _get_samples(self, batch_inds: Array, env: Any = None) -> Any:
        """SB3 numbers the steps env by env. They were normalized before they were added."""
        self._require_full()
        return self._gather(batch_inds, self._sampled_actions())

    def _gather(self, batch_inds: Array, actions: Array) -> Any:
        rows = self._rows[batch_inds]
        columns = [*self._obs_columns(), actions, *self._columns(*_SAMPLED)]
        kinds: Any = RolloutBufferSamples, DictRolloutBufferSamples
        if self.mask_dims:
            maskable = importlib.import_module(_MASKABLE)
            kinds = maskable.MaskableRolloutBufferSamples, maskable.MaskableDictRolloutBufferSamples
            columns.append(self._mask_column())
        transfer = self._allocators(self.device)(len(rows), self.mask_dims)
        tensors = transfer.fetch(native.take_rows, columns, rows, self._threads)
        kind = kinds[self._keys is not None]
        return kind(self._nested(tensors), *tensors[len(self._obs_specs) :])

    def _sampled_actions(self) -> Array:
        """SB3 samples them in float32, and sb3-contrib as they are stored."""
        (actions,) = self._columns("actions")
        return actions if self.mask_dims else actions.astype(np.float32, copy=False)

    def _mask_column(self) -> Array:
        spec = Spec((self.buffer_size, self.n_envs, self.mask_dims), SCALAR.dtype)
        return _column(vars(self), "action_masks", "action_masks", spec)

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
        array = owner[key] = conformed(path, array, *spec)
    return array


def _masks(masks: Any, space: Any, envs: int) -> Array:
    """A flat row for each env, with a place for each choice of each part of an action."""
    if isinstance(space, spaces.Box):
        raise StructureError("action_masks", "none for a Box", "masks", "Leave them out.")
    if isinstance(space, spaces.MultiBinary):
        choices = 2 * math.prod(space.shape)
    else:
        choices = int(space.n if isinstance(space, spaces.Discrete) else space.nvec.sum())
    if masks is None:
        return np.ones((envs, choices), np.float32)
    if isinstance(masks, np.ndarray) and masks.size == envs * choices and envs in (1, len(masks)):
        masks = masks.reshape(envs, choices)  # as the policy read them
    return conformed("action_masks", masks, (envs, choices), SCALAR.dtype)


def _batch_specs(obs: Node, action: Field, size: int, mask_dims: int) -> dict[str, Spec]:
    action = action if mask_dims else in_float32(action)
    specs = obs_specs(obs, (size,)) | {"actions": flat_spec(action, (size,))}
    specs |= dict.fromkeys(_SAMPLED, Spec((size,), SCALAR.dtype))
    return specs | ({"action_masks": Spec((size, mask_dims), SCALAR.dtype)} if mask_dims else {})
