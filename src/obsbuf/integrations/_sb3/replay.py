"""The replay buffer that SB3 and CleanRL both expect."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from obsbuf._arguments import flag, whole_number
from obsbuf._contract.field import Field
from obsbuf._contract.tree import Branch, Node, fields_of, join
from obsbuf._device.names import resolve_device
from obsbuf._device.outgoing import allocator
from obsbuf._errors import StructureError, brief, warn
from obsbuf._memory.packing import Array, Shape, Spec
from obsbuf._pickling import read_state, versioned
from obsbuf._replay.advice import KEEPS_BREAKING, KEEPS_JUMPING
from obsbuf._steps.declarations import SCALAR
from obsbuf._steps.errors import nothing_to_draw
from obsbuf.integrations._gathered import Gathered, ReadOnlyDict, read_only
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
)
from obsbuf.integrations._sb3.store import Store

_WARNINGS = {
    KEEPS_BREAKING: (
        "obsbuf: obs keeps differing from the previous next_obs although no episode ended, so each "
        "step counts as an episode and both observations are stored. Add each env's steps in order."
    ),
    KEEPS_JUMPING: (
        "obsbuf: the observations began as a frame stack but no longer shift like one. They are "
        "stored exactly, in more memory than was checked for."
    ),
}
_Read = Callable[[Array, Array], Array]  # from envs and their steps, a value for each
_LISTS = (list, tuple, np.ndarray)
_WIDE = ("float32", "float64")
_REBUILT = ("_obs", "_keys", "_action", "_action_shapes", "_no", "_outgoing")


class StoredArray:
    """One of SB3's arrays, which cannot exist where steps share their observations.

    It decorates a method that gives the view that stands in for it.
    """

    def __init__(self, view: Callable[[Any], Any]) -> None:
        self._view, self.__doc__ = view, view.__doc__

    def __get__(self, buffer: Any, owner: Any = None) -> Any:
        return self if buffer is None else self._view(buffer)

    def __set__(self, buffer: Any, value: Any) -> NoReturn:
        raise AttributeError(read_only(self._view.__name__))


class Transitions:
    """`pos`, `buffer_size` and `size()` count the rows of one env."""

    pos: Any = Fixed()
    buffer_size: Any = Fixed()
    n_envs: Any = Fixed()
    n_steps: Any = Fixed()
    compress: Any = Fixed()
    _warnings = _WARNINGS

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
        compress: bool = False,
    ) -> None:
        import torch

        self.n_envs = whole_number("n_envs", n_envs, least=1)
        self.buffer_size = max(whole_number("buffer_size", buffer_size, least=1) // self.n_envs, 1)
        vars(self).setdefault("n_steps", 1)  # SB3's buffer has set its own
        self.observation_space, self.action_space = observation_space, action_space
        self.device = torch.device(resolve_device(device))
        # Observations are stored once either way.
        self.optimize_memory_usage = flag("optimize_memory_usage", optimize_memory_usage)
        self.handle_timeout_termination = flag(
            "handle_timeout_termination", handle_timeout_termination
        )
        self.compress = flag("compress", compress)
        self._unsaid = dict(self._warnings)
        self._declare()
        self.reset()

    def _declare(self) -> None:
        self._obs, action = obs_tree(self.observation_space), field_of("action", self.action_space)
        self._keys = list(self._obs.children) if isinstance(self._obs, Branch) else None
        self._action = rounding(in_float32(action) if action.dtype.name in _WIDE else action)
        self._action_shapes = action_shapes(self._action, self.n_envs)
        self._no = np.zeros(self.n_envs, bool)
        specs = functools.partial(_batch_specs, self._obs, self._action)
        self._outgoing = functools.lru_cache(2)(functools.partial(allocator, specs))  # by device

    def reset(self) -> None:
        """Forget every step, and give the memory back."""
        self._store: Store | None = None
        self._cuts: dict[int, Array] = {}  # by step, the envs whose episode was ended from outside
        vars(self).update(pos=0, full=False)

    @property
    def full(self) -> Any:
        """Only an empty buffer can be declared full. As in SB3, it then holds steps of zeros."""
        return vars(self)["full"]

    @full.setter
    def full(self, value: bool) -> None:
        if vars(self).setdefault("full", value) == value:
            return
        if self.size():
            raise AttributeError("full cannot be changed once there are steps: call reset().")
        warn("obsbuf: full=True fills the empty buffer with zeros, which samples will give.")
        obs = self._nested(
            [np.zeros(*spec) for spec in obs_specs(self._obs, (self.n_envs,)).values()]
        )[0]
        action = np.zeros(*flat_spec(self._action, (self.n_envs,)))
        for _ in range(self.buffer_size):
            self._add(obs, obs, self._no, self._no, self._no, action)

    @StoredArray
    def observations(self) -> Any:
        return self._obs_view("observations", "obs")

    @StoredArray
    def next_observations(self) -> Any:
        return self._obs_view("next_observations", "next_obs")

    @StoredArray
    def actions(self) -> Any:
        return self._view("actions", self._reader("action"), *flat_spec(self._action, ()))

    @StoredArray
    def rewards(self) -> Any:
        return self._view("rewards", self._single_rewards)

    @StoredArray
    def dones(self) -> Any:
        return self._view("dones", self._dones)

    @StoredArray
    def timeouts(self) -> Any:
        return self._view("timeouts", self._timeouts)

    def _view(
        self, name: str, read: _Read, item: Shape = (), dtype: Any = np.float32, blank: Any = None
    ) -> Gathered:
        """An array of `(row, env, *item)`, with zeros or `blank` in the rows not yet filled."""

        def gather(slots: Array) -> Array:
            rows, envs = np.divmod(slots, self.n_envs)
            shape, is_filled = (len(slots), *item), rows < self.size()
            values = np.zeros(shape, dtype) if blank is None else np.full(shape, blank, dtype)
            if is_filled.any():
                found = read(envs[is_filled], self._filled().steps_at(rows[is_filled]))
                if len(found) == len(slots):  # a large read is not copied again
                    return found.reshape(shape).astype(dtype, copy=False)
                values[is_filled] = found.reshape(-1, *item)
            return values

        return Gathered(name, (self.buffer_size, self.n_envs), item, np.dtype(dtype), gather)

    def _obs_view(self, name: str, part: str) -> Any:
        views = {
            key: self._view(name, self._reader(join(part, key)), field.shape or (1,), field.dtype)
            for key, field in fields_of(self._obs).items()
        }
        return views[""] if self._keys is None else ReadOnlyDict(views)

    def _reader(self, column: str) -> _Read:
        def read(envs: Array, steps: Array) -> Array:
            store = self._filled()
            return store.column(column, store.storage.settings.indices(envs, steps))

        return read

    def _single_rewards(self, envs: Array, steps: Array) -> Array:
        return self._reader("reward")(envs, steps)

    def _dones(self, envs: Array, steps: Array) -> Array:
        return np.maximum(self._reader("extras")(envs, steps), self._timeouts(envs, steps))

    def _timeouts(self, envs: Array, steps: Array) -> Array:
        """The ends at which a sample's `dones` is 0."""
        ends = self._reader("truncated")(envs, steps)
        for step, is_cut in self._cuts.items():
            ends |= (steps == step) & is_cut[envs]
        ends &= self._reader("extras")(envs, steps) == 0
        return ends

    def _cut(self, envs: Array, is_terminal: bool) -> None:
        """End the episodes of `envs` at the newest step. Unless terminal, they read as timeouts."""
        store = self._filled()
        if is_terminal:
            store.mark_done(envs)
        store.cut_episodes(envs)
        oldest, newest = store.count - self.buffer_size, store.count - 1
        self._cuts = {step: cut for step, cut in self._cuts.items() if step >= oldest}
        self._cuts[newest] = envs | self._cuts.get(newest, False)

    def size(self) -> int:
        rows: int = self.buffer_size if self.full else self.pos
        return rows

    @property
    def nbytes(self) -> int:
        """None before the first step. After a few it is all, but for compressed frames to come."""
        return self._store.storage.nbytes if self._store else 0

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Copy in one step of every env.

        Raises:
            ContractError: A value does not fit its space. The buffer is unchanged.
            MemoryError: The buffer, once full, would not fit. Likewise unchanged.
        """
        terminated, truncated = flags("done", done, self.n_envs), self._no
        if self.handle_timeout_termination:
            if not isinstance(infos, _LISTS) or len(infos) != self.n_envs:
                fix = "If `done` is false at a timeout, pass handle_timeout_termination=False."
                found = "a dict" if isinstance(infos, Mapping) else brief(infos)
                raise StructureError("infos", f"a list of {self.n_envs} dicts", found, fix)
            if any(timeouts := [info.get("TimeLimit.truncated", False) for info in infos]):
                truncated = flags("TimeLimit.truncated", timeouts, self.n_envs)
                terminated = terminated & ~truncated
        self._add(obs, next_obs, terminated, truncated, reward, action)

    def extend(self, *columns: Any) -> None:
        """Call `add` for each row of its arguments."""
        for step in zip(*columns, strict=True):
            self.add(*step)

    def _add(
        self, obs: Any, next_obs: Any, terminated: Array, truncated: Array, reward: Any, action: Any
    ) -> None:
        if (store := self._store) is None:
            store = self._store = self._new_store()
        if self._action_shapes and getattr(action, "shape", None) in self._action_shapes:
            action = action.reshape(self._action_shapes[action.shape])
        try:  # as extras, `terminated` is stored in the float32 that a batch's `dones` needs
            store.add((obs, next_obs, terminated, truncated, reward, action, terminated))
        finally:
            state, rows = self.__dict__, self.buffer_size
            state["pos"], state["full"] = store.count % rows, store.count >= rows

    def _new_store(self) -> Store:
        sizes = self.buffer_size, self.n_envs
        return Store(*sizes, self._obs, self._action, self.n_steps, self.compress, self._unsaid)

    def _filled(self) -> Store:
        if not (self._store and self._store.count):
            raise nothing_to_draw()
        return self._store

    def _seeded(self) -> Any:
        """The storage, about to draw as NumPy's global generator says, which `seed=` sets."""
        storage = self._filled().storage
        storage.random = int(np.random.random() * 2**53)
        return storage

    def _sample(self, batch_size: int) -> tuple[Any, ...]:
        """Single steps, gathered straight into the five tensors of a sample."""
        size = whole_number("batch_size", batch_size, least=1)
        storage, transfer = self._seeded(), self._outgoing(self.device)(size)
        plan = self._filled().sampled
        *obs, rewards, actions, dones = transfer.fetch(storage.sample_into, plan, size)
        first, second = self._nested(obs)
        return first, actions, second, dones, rewards

    def _nested(self, leaves: list[Any]) -> Any:
        """obs and next_obs."""
        if (keys := self._keys) is None:
            return leaves
        return [dict(zip(keys, leaves[at:], strict=False)) for at in (0, len(keys))]

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _REBUILT}
        return versioned(state | {"_store": self._store and self._store.to_bytes()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The saved device is left alone: it may not exist here, and SB3 sets another."""
        vars(self).update({"compress": False, "_cuts": {}} | read_state("replay buffer", state))
        self._declare()
        if state["_store"]:
            self._store = self._new_store()
            self._store.restore(state["_store"])


def _batch_specs(obs: Node, action: Field, size: int) -> dict[str, Spec]:
    specs, column = obs_specs(obs, (size,)), flat_spec(SCALAR, (size,))
    specs |= {f"next_{path}": spec for path, spec in specs.items()}
    return specs | {"reward": column, "action": flat_spec(action, (size,)), "done": column}
