"""SB3's buffer for hindsight experience replay (Andrychowicz et al., 2017)."""

import copy
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import her
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.her import GoalSelectionStrategy

from obsbuf._arguments import flag, whole_number
from obsbuf._device.names import resolve_device
from obsbuf._device.transfer import upload
from obsbuf._errors import ShapeError, StructureError, brief, warn
from obsbuf._memory.packing import Array
from obsbuf._steps.declarations import fraction
from obsbuf.integrations._gathered import ReadOnlyDict
from obsbuf.integrations._sb3.episodes import CompleteEpisodes
from obsbuf.integrations._sb3.replay import StoredArray, Transitions

_GOALS = ("achieved_goal", "desired_goal")
_GOAL_COLUMN = ("next_obs/achieved_goal",)
_UNCALLED = (
    "_get_real_samples",
    "_get_virtual_samples",
    "_sample_goals",
    "_compute_episode_length",
)
_IMMUTABLE = {bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64}


class HerReplayBuffer(Transitions, her.HerReplayBuffer):  # type: ignore[misc,unused-ignore]
    """For `replay_buffer_class=`, in place of SB3's `HerReplayBuffer` and with its arguments.

    Args:
        env: The vector env whose first env's `compute_reward` scores new goals. SB3 passes it.
        n_sampled_goal: Rows with a new goal for each row that keeps its own.
        goal_selection_strategy: Which step of the same episode gives the goal that it achieved:
            `"future"` (this one or a later one), `"final"` or `"episode"` (any).
        copy_info_dict: Keep each step's info, and pass a copy to `compute_reward`.
        compress: Store frames compressed, without loss.
    """

    env: Any

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        env: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: Any = "future",
        copy_info_dict: bool = False,
        *,
        compress: bool = False,
    ) -> None:
        for name in _UNCALLED:
            if getattr(type(self), name, None) is not getattr(her.HerReplayBuffer, name, None):
                raise TypeError(
                    f"{type(self).__name__} overrides {name}, which obsbuf never calls. Override "
                    "sample(), or subclass SB3's own HerReplayBuffer."
                )
        if flag("optimize_memory_usage", optimize_memory_usage):
            raise ValueError(
                "optimize_memory_usage: expected False for hindsight replay, as in SB3, found True."
                " Leave it out: each observation is stored once anyway."
            )
        _require_goals(observation_space)
        self.env, self.n_sampled_goal = env, n_sampled_goal
        self.goal_selection_strategy = goal_selection_strategy
        self.copy_info_dict = flag("copy_info_dict", copy_info_dict)
        shared = observation_space, action_space, get_device(device), n_envs
        options = False, handle_timeout_termination
        Transitions.__init__(self, buffer_size, *shared, *options, compress=compress)
        # Not the constructor of SB3's HerReplayBuffer, which allocates its arrays.
        BaseBuffer.__init__(self, self.buffer_size, *shared[:2], self.device, self.n_envs)

    @property
    def n_sampled_goal(self) -> Any:
        """Assigning it sets `her_ratio`."""
        return vars(self)["n_sampled_goal"]

    @n_sampled_goal.setter
    def n_sampled_goal(self, value: float) -> None:
        if not (isinstance(value, numbers.Real) and value >= 0):
            raise ValueError(f"n_sampled_goal: expected at least 0, found {brief(value)}.")
        vars(self).update(n_sampled_goal=value, her_ratio=1 - 1 / (value + 1))

    @property
    def her_ratio(self) -> Any:
        """The share of each batch that gets new goals. It may be assigned."""
        return vars(self)["her_ratio"]

    @her_ratio.setter
    def her_ratio(self, value: float) -> None:
        vars(self)["her_ratio"] = fraction("her_ratio", value)

    @property
    def goal_selection_strategy(self) -> Any:
        """SB3's `GoalSelectionStrategy`. It may be assigned, also by name."""
        return GoalSelectionStrategy[self._strategy]

    @goal_selection_strategy.setter
    def goal_selection_strategy(self, value: Any) -> None:
        name = value.name if isinstance(value, GoalSelectionStrategy) else value
        if not isinstance(name, str) or name.upper() not in ("FUTURE", "FINAL", "EPISODE"):
            expected = '"future", "final" or "episode"'
            raise ValueError(f"goal_selection_strategy: expected {expected}, found {brief(value)}.")
        self._strategy = name.upper()

    @StoredArray
    def ep_start(self) -> Any:
        """For each step, the row of the oldest stored step of its episode."""

        def read(envs: Array, steps: Array) -> Any:
            storage = self._filled().storage
            before, _ = storage.extent(storage.settings.indices(envs, steps))
            return (steps - before) % self.buffer_size

        return self._view("ep_start", read, dtype=np.int64)

    @StoredArray
    def ep_length(self) -> Any:
        """For each step, the length of its episode if that is complete, and else 0."""

        def read(envs: Array, steps: Array) -> Any:
            store = self._filled()
            before, after = store.storage.extent(
                index := store.storage.settings.indices(envs, steps)
            )
            return (before + after + 1) * CompleteEpisodes(store).include(envs, index)

        return self._view("ep_length", read, dtype=np.int64)

    @StoredArray
    def infos(self) -> Any:
        def read(envs: Array, steps: Array) -> Array:
            infos = self._infos_at(self._filled().storage.settings.indices(envs, steps))
            return np.fromiter(map(ReadOnlyDict, infos), object)

        return self._view("infos", read, dtype=object, blank=ReadOnlyDict())

    def set_env(self, env: Any) -> None:
        """Give an unpickled buffer its env, as `load_replay_buffer` does."""
        if self.env is not None:
            raise ValueError(
                "Trying to set env of already initialized environment. To replace it, assign to "
                "`buffer.env`."
            )
        self.env = env

    def reset(self) -> None:
        """Forget every step, and give the memory back."""
        super().reset()
        self._infos: dict[int, list[dict[str, Any]]] = {}  # by SB3's row, then env
        self._blanks: list[dict[str, Any]] = []
        self._episodes: CompleteEpisodes | None = None

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Copy in one step of every env.

        Raises:
            ContractError: A value does not fit its space. The buffer is unchanged.
            MemoryError: The buffer, once full, would not fit. Likewise unchanged.
        """
        copies = _copied_infos(infos, self.n_envs) if self.copy_info_dict else None
        row, count = self.pos, self._count
        try:
            super().add(obs, next_obs, action, reward, done, infos)
        finally:  # a warning that is raised as an error follows a stored step
            if self._count != count:
                if copies:
                    self._infos[row] = copies
                else:
                    self._infos.pop(row, None)

    def _add(
        self, obs: Any, next_obs: Any, terminated: Array, truncated: Array, reward: Any, action: Any
    ) -> None:
        if np.count_nonzero(terminated) or np.count_nonzero(truncated):
            self._episodes = None
        super()._add(obs, next_obs, terminated, truncated, reward, action)

    def truncate_last_trajectory(self) -> None:
        """End each env's running episode at its newest step, so that it can be sampled.

        With `handle_timeout_termination` that step becomes a timeout, and otherwise terminal.
        """
        if not (self._count and (is_running := CompleteEpisodes(self._filled()).is_running).any()):
            return
        warn(
            "obsbuf: The last trajectory in the replay buffer will be truncated. If the envs go on "
            "with the same episodes, pass truncate_last_traj=False to load_replay_buffer."
        )
        self._episodes = None
        self._cut(is_running, is_terminal=not self.handle_timeout_termination)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw steps of complete episodes, with replacement, and give the last rows new goals.

        `env` is a `VecNormalize`, which is applied after the new rewards are computed.

        Raises:
            RuntimeError: No episode is complete, or the buffer has no env.
        """
        size = whole_number("batch_size", batch_size, least=1)
        if not (self._count and (episodes := self._complete_episodes()).steps):
            raise RuntimeError(
                "Unable to sample before the end of the first episode. Set learning_starts above "
                "the longest episode times n_envs, and buffer_size above twice that."
            )
        if self.env is None:
            raise RuntimeError("The buffer has no env to compute rewards with. Call set_env(env).")
        real = size - int(self.her_ratio * size)
        chances = np.random.random(2 * size - real)
        index = episodes.draw(chances[:size])
        store = self._filled()
        transfer = self._outgoing(None)(size)
        *columns, rewards, actions, dones = transfer.fetch(
            store.storage.get_into, store.sampled, index
        )
        obs, next_obs = self._nested(columns)
        if real < size:
            goals = self._goals(index[real:], chances[size:], obs["achieved_goal"][real:])
            for each in (obs, next_obs):
                if each["desired_goal"].dtype != goals.dtype:
                    wider = np.result_type(each["desired_goal"], goals)
                    each["desired_goal"] = each["desired_goal"].astype(wider)
                each["desired_goal"][real:] = goals
            rewards[real:] = self._rewards(next_obs["achieved_goal"][real:], goals, index[real:])
        if env is not None:
            obs, next_obs = self._normalize_obs(obs, env), self._normalize_obs(next_obs, env)
            rewards = self._normalize_reward(rewards, env)
        arrays = [*obs.values(), *next_obs.values(), rewards, actions, dones]
        *columns, rewards, actions, dones = self._tensors(arrays)
        obs, next_obs = self._nested(columns)
        return DictReplayBufferSamples(obs, actions, next_obs, dones, rewards)

    def _goals(self, index: Array, chances: Array, like: Array) -> Array:
        """An achieved goal for each step, picked by a number from [0, 1)."""
        store = self._filled()
        before, after = store.storage.extent(index)
        if self._strategy == "FINAL":
            offsets = after
        elif self._strategy == "FUTURE":
            offsets = (chances * (after + 1)).astype(np.int64)
        else:
            offsets = (chances * (before + after + 1)).astype(np.int64) - before
        goals = np.empty_like(like)
        store.read_into([goals], _GOAL_COLUMN, index + offsets * store.storage.stride)
        return goals

    def _rewards(self, achieved: Array, goals: Array, index: Array) -> Array:
        size = len(index)
        infos = self._infos_at(index) if self.copy_info_dict else self._empty_infos(size)
        results = self.env.env_method("compute_reward", achieved, goals, infos, indices=[0])
        if (rewards := np.asarray(results[0])).size != size:
            fix = "It gets a batch of goals: return one reward for each, as with axis=-1."
            raise ShapeError("compute_reward", (size,), rewards.shape, fix)
        return rewards.reshape(size, 1)

    def _empty_infos(self, size: int) -> list[dict[str, Any]]:
        """Making them costs a tenth of a sample, so they serve until an env writes to one."""
        if len(self._blanks) != size or any(self._blanks):
            self._blanks = [{} for _ in range(size)]
        return self._blanks.copy()

    def _infos_at(self, index: Array) -> Array:
        """Steps that were added without `copy_info_dict` have empty ones."""
        envs, steps = self._filled().storage.settings.split(index)
        rows = map(self._infos.get, (steps % self.buffer_size).tolist())
        places = zip(rows, envs.tolist(), strict=True)
        return np.fromiter((_copied(row[env]) if row else {} for row, env in places), object)

    def _tensors(self, arrays: list[Array]) -> list[Any]:
        if (device := resolve_device(self.device)) == "cpu":
            return list(map(torch.from_numpy, arrays))
        return upload(dict(zip(self._filled().sampled.outputs, arrays, strict=True)), device)

    @property
    def _count(self) -> int:
        return self._store.count if self._store else 0

    def _complete_episodes(self) -> CompleteEpisodes:
        """An episode that was cut without a flag may be missing, until the next one ends."""
        known = self._episodes
        if not (known and known.steps and self._count <= known.last_safe_count):
            known = self._episodes = CompleteEpisodes(self._filled())
        return known

    def __getstate__(self) -> dict[str, Any]:
        """Without the env, which may not pickle. `copy.copy` must not share the infos."""
        state = super().__getstate__() | {"_infos": dict(self._infos)}
        return state | {"env": None, "_blanks": [], "_episodes": None}


def _require_goals(space: Any) -> None:
    parts = space.spaces if isinstance(space, spaces.Dict) else {}
    if not all(key in parts for key in _GOALS):
        found = f"the keys {brief(list(parts))}" if parts else f"a {type(space).__name__}"
        expected = "a Dict space with achieved_goal and desired_goal"
        raise StructureError("obs", expected, found, "Add them, or use sb3.ReplayBuffer.")
    achieved, desired = (parts[key].shape for key in _GOALS)
    if (achieved or (1,)) != (desired or (1,)):
        fix = "Give it the shape of desired_goal, whose place it takes."
        raise ShapeError("obs/achieved_goal", desired, achieved, fix)


def _copied_infos(infos: Any, envs: int) -> list[dict[str, Any]]:
    is_list = isinstance(infos, list | tuple | np.ndarray) and len(infos) == envs
    if not (is_list and all(isinstance(info, Mapping) for info in infos)):
        fix = "Pass each env's info, or leave out copy_info_dict."
        raise StructureError("infos", f"a list of {envs} dicts", brief(infos), fix)
    return list(map(_copied, infos))


def _copied(info: Mapping[str, Any]) -> dict[str, Any]:
    """A deep copy, which is quick for the plain numbers that most infos hold."""
    is_flat = _IMMUTABLE.issuperset(map(type, info.values()))
    return dict(info) if is_flat else copy.deepcopy(dict(info))
