"""The rollout buffer."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from obsbuf._arguments import autoreset_name, fixed_arguments, whole_number
from obsbuf._contract.field import Field, replaced, with_remedies
from obsbuf._contract.remedies import FIXED, Remedies
from obsbuf._contract.schema import as_schema
from obsbuf._device.names import resolve_device
from obsbuf._errors import ShapeError, StructureError, brief
from obsbuf._memory.packing import Array
from obsbuf._rollout.columns import RolloutColumns, RolloutSettings
from obsbuf._rollout.device import DeviceRolloutColumns
from obsbuf._rollout.host import HostRolloutColumns
from obsbuf._steps.batch import Rows
from obsbuf._steps.declarations import FLAG, SCALAR, fraction, random_state, storable

if TYPE_CHECKING:
    from torch import Tensor

_REWARD = with_remedies(SCALAR, Remedies("reward="))


@dataclass(slots=True, eq=False)
class RolloutBatch(Rows):
    """Steps as tensors, with the batch axis first, then any time axis. They are yours to keep.

    From `RolloutBuffer.get` the axes are `(step, env, ...)`, and what was not read is None. A batch
    is a pytree for torch and JAX.
    """

    obs: Any
    action: Any
    value: "Tensor"
    log_prob: "Tensor"
    advantage: "Tensor"
    """Not normalized. Like `value` and `returns`, it has the axes of the reward."""
    returns: "Tensor"
    """The critic's target: `advantage + value`."""
    extras: Any = None
    hidden: Any = None
    """The recurrent state before each step, or only before the first of each sequence."""
    first: "Tensor | None" = None
    """In sequences and from `get`: whether the step starts an episode."""
    mask: "Tensor | None" = None
    """Likewise: False for dropped rows, and for those in which a next-step env only reset."""


@fixed_arguments()
class RolloutBuffer:
    """Up to `num_steps` steps of every env, for on-policy learning: add, finish, read, clear.

    Args:
        num_steps: Steps of each env.
        obs, action, extras: One env's value, as a schema, a field or a space.
        hidden: Likewise, the state that a recurrent policy takes in with `obs`.
        reward: One field. If it has a shape, so do values, advantages and returns.
        num_envs: The leading axis of every argument of `add`.
        device: Where batches arrive, as tensors. With `None` they are NumPy arrays.
        storage: Where the steps live: `"cpu"` or a GPU.
        gamma, gae_lambda: Those of generalized advantage estimation (Schulman et al., 2016).
        autoreset_mode: The vector env's. With `"NextStep"`, the row after an end is left out.
        seed: Makes the order of minibatches repeatable.

    Raises:
        MemoryError: The buffer would not fit in the memory available now.
    """

    def __init__(
        self,
        num_steps: int,
        *,
        obs: Any,
        action: Any,
        reward: Any = _REWARD,
        extras: Any = None,
        hidden: Any = None,
        num_envs: int = 1,
        device: Any = "cpu",
        storage: Any = "cpu",
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        autoreset_mode: Any = "SameStep",
        seed: int | None = None,
    ) -> None:
        optional = {"extras": extras, "hidden": hidden}
        self._optional = [name for name, part in optional.items() if part is not None]
        declared = {"obs": obs, "action": action, "reward": (reward := _reward_field(reward))}
        declared |= {"terminated": FLAG, "truncated": FLAG}
        value = with_remedies(Field(reward.shape, "float32"), FIXED)
        declared |= {"value": value, "log_prob": SCALAR, "final_value": value}
        declared |= {name: optional[name] for name in self._optional}
        self._settings = settings = RolloutSettings(
            parts={name: storable(name, part) for name, part in declared.items()},
            steps=whole_number("num_steps", num_steps, least=1),
            lanes=whole_number("num_envs", num_envs, least=1),
            has_reset_rows=autoreset_name(autoreset_mode) == "NextStep",
            device=None if device is None else resolve_device(device),
        )
        self._gamma, self._gae_lambda = fraction("gamma", gamma), fraction("gae_lambda", gae_lambda)
        self._random = np.random.default_rng(random_state(seed))
        home = resolve_device(storage, "storage")
        self._columns: RolloutColumns | None
        self._columns = (
            HostRolloutColumns(settings) if home == "cpu" else DeviceRolloutColumns(settings, home)
        )

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        *,
        value: Any,
        log_prob: Any,
        final_value: Any = None,
        extras: Any = None,
        hidden: Any = None,
        keep: Any = None,
    ) -> None:
        """Copy in one step of every env. Each argument has a row for each of them.

        `value` is that of `obs`, and the flags say whether this step ended the episode.
        `final_value` is the value of the observation that the step led to, before any reset. It is
        read only in truncated rows, and a next-step env needs none.

        A row whose `keep` is false is dropped: its flags are ignored, it is in no minibatch, and
        the env's next row starts an episode. Advantages stop at the step before it, which
        bootstraps from the dropped row's `value` unless it ended an episode.

        Raises:
            ContractError: A value does not fit its field, or a truncated step has no
                `final_value`. The buffer is unchanged. Storage on a GPU reports faulty values on a
                later call, and their rollout is spoilt.
        """
        columns = self._open()
        final = columns.zeros if final_value is None else final_value
        step: tuple[Any, ...] = (obs, action, reward, terminated, truncated, value, log_prob, final)
        if self._optional or extras is not None or hidden is not None:
            step += _declared_parts({"extras": extras, "hidden": hidden}, self._optional)
        with columns.in_order():
            if columns.is_finished:
                raise ValueError("The rollout is finished. Call clear() to begin the next one.")
            if columns.steps == self._settings.steps:
                raise ValueError(
                    f"The rollout is full, with {columns.steps:,} steps of each env. Call "
                    "finish(), read its minibatches, then call clear()."
                )
            columns.add(step, final_value is not None, keep)
            columns.report()

    def finish(self, last_value: Any) -> None:
        """Compute advantages and returns for the steps so far, which may be fewer than `num_steps`.

        `last_value` is the value of the observations that the next `add` would get.
        """
        columns = self._open()
        with columns.in_order():
            if columns.is_finished:
                raise ValueError("The rollout is finished already. Call clear() to begin another.")
            if not columns.steps:
                raise ValueError("The rollout is empty: add a step before calling finish().")
            columns.finish(last_value, self._gamma, self._gamma * self._gae_lambda)
            columns.report()

    def minibatches(self, batch_size: int) -> Iterator[RolloutBatch]:
        """One epoch: every step once, in a new random order. The last batch may be short."""
        size = whole_number("batch_size", batch_size, least=1)
        columns = self._finished()
        with columns.in_order():
            return self._epoch(self._random.permutation(columns.kept_rows()), size, columns.serial)

    def sequence_minibatches(
        self, batch_size: int, *, length: int | None = None
    ) -> Iterator[RolloutBatch]:
        """One epoch in batches of shape `(batch_size, length, ...)`. The last may be short.

        Each env's steps are cut into sequences of `length`, by default all of them. A sequence runs
        on across episodes, with `first` marking each start.
        """
        size = whole_number("batch_size", batch_size, least=1)
        columns, lanes = self._finished(), self._settings.lanes
        with columns.in_order():
            steps = columns.steps
            length = steps if length is None else whole_number("length", length, least=1)
            if steps % length:
                expected = f"a divisor of the {steps:,} steps of each env"
                raise ValueError(f"length: expected {expected}, found {length:,}.")
            rows = np.arange(steps * lanes, dtype=np.int64).reshape(-1, length, lanes)
            sequences = rows.swapaxes(1, 2).reshape(-1, length)
            return self._epoch(self._random.permutation(sequences), size, columns.serial)

    def _epoch(self, rows: Array, size: int, serial: int) -> Iterator[RolloutBatch]:
        """Batches in a given order: rows `step * num_envs + env`, singly or in sequences."""
        rows = np.ascontiguousarray(rows, np.int64)
        for start in range(0, len(rows), size):
            yield self._batch(rows[start : start + size], serial)

    def _batch(self, rows: Array, serial: int) -> RolloutBatch:
        columns = self._open()
        with columns.in_order():
            if columns.serial != serial:
                raise ValueError("The rollout was cleared while its minibatches were being read.")
            return RolloutBatch(**columns.gather(rows))

    def get(self, *, read: Iterable[str] | None = None) -> RolloutBatch:
        """A copy of the steps so far, in order, as `(step, env, ...)`.

        `read` lists the paths to copy, by default all: parts of `RolloutBatch`, or groups and
        fields inside them, such as `"obs/state"`. The rest is None. Reset rows and dropped ones
        stay in place, and `mask` tells them.

        Raises:
            ValueError: A path is unknown or overlaps another, or it is `advantage` or `returns`
                and the rollout is not finished.
        """
        paths = None if read is None else _paths(read)
        columns = self._open()
        with columns.in_order():
            parts = columns.get(paths)
        unread: dict[str, Any] = dict.fromkeys(RolloutBatch.__slots__)
        return RolloutBatch(**unread | parts)

    def clear(self) -> None:
        """Drop the steps. The envs' episodes run on into the next rollout."""
        columns = self._open()
        with columns.in_order():
            columns.clear()

    def _open(self) -> RolloutColumns:
        if self._columns is None:
            raise ValueError("The buffer is closed.")
        return self._columns

    def _finished(self) -> RolloutColumns:
        if not (columns := self._open()).is_finished:
            raise ValueError("The rollout has no advantages yet: call finish(last_value) first.")
        return columns

    def __len__(self) -> int:
        """The steps over all envs, without reset rows and dropped ones."""
        if (columns := self._columns) is None:
            return 0
        if columns.keeps_every_row:
            return columns.steps * self._settings.lanes
        with columns.in_order():
            return len(columns.kept_rows())

    @property
    def num_steps(self) -> int:
        return self._settings.steps

    @property
    def num_envs(self) -> int:
        return self._settings.lanes

    @property
    def gamma(self) -> float:
        """May be assigned, and then holds from the next `finish`."""
        return self._gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._gamma = fraction("gamma", value)

    @property
    def gae_lambda(self) -> float:
        """May be assigned, as `gamma` may."""
        return self._gae_lambda

    @gae_lambda.setter
    def gae_lambda(self, value: float) -> None:
        self._gae_lambda = fraction("gae_lambda", value)

    @property
    def nbytes(self) -> int:
        """The memory of every step, filled or not."""
        return 0 if self._columns is None else self._columns.nbytes

    def close(self) -> None:
        """Free the storage. Batches that were handed out stay valid."""
        columns, self._columns = self._columns, None
        if columns is not None:
            with columns.in_order():
                columns.report(wait=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A RolloutBuffer lives in one process, and cannot be pickled or copied.")

    def __repr__(self) -> str:
        return f"<RolloutBuffer for {self.num_steps:,} steps of each of {self.num_envs} envs>"


def _reward_field(declaration: Any) -> Field:
    """Advantages are computed in float32, so that is what a reward is conformed to."""
    field = as_schema(declaration)._tree
    if not isinstance(field, Field):
        fix = 'Stack its components into one field, such as Field("2", "float32").'
        raise StructureError("reward", "one field", brief(declaration), fix)
    if not all(field.shape):
        raise ShapeError("reward", "at least one component", field.shape, "Check the sizes.")
    return with_remedies(replaced(field, dtype="float32"), field._remedies._replace(dtype=""))


def _paths(read: Any) -> tuple[str, ...]:
    if isinstance(read, Iterable) and not isinstance(read, str | Mapping):
        paths = tuple(read)
        if all(isinstance(path, str) for path in paths):
            return paths
    expected = 'a list of paths, such as ["value", "returns"]'
    raise TypeError(f"read: expected {expected}, found {brief(read)}.")


def _declared_parts(given: dict[str, Any], declared: list[str]) -> tuple[Any, ...]:
    for name, part in given.items():
        if part is None and name in declared:
            fix = f"Pass {name}= to every add."
            raise StructureError(name, "a value, as declared", "None", fix)
        if part is not None and name not in declared:
            fix = f"Declare it: RolloutBuffer(..., {name}=)."
            raise StructureError(name, "None", "a value", fix)
    return tuple(given[name] for name in declared)
