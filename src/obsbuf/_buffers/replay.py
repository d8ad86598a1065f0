"""The replay buffer."""

import functools
import itertools
import threading
from typing import Any, Self

import numpy as np

from obsbuf._arguments import autoreset_name, whole_number
from obsbuf._buffers.batch import Batch
from obsbuf._buffers.storage import Storage
from obsbuf._contract.field import Field, is_ambiguous, replaced
from obsbuf._contract.schema import as_schema
from obsbuf._contract.tree import Node, fields_of, join, map_fields, nester
from obsbuf._device.names import resolve_device
from obsbuf._device.tensors import to_device
from obsbuf._errors import ShapeError
from obsbuf._memory.limits import require_memory
from obsbuf._memory.pool import Pool

_FLAG = Field((), "bool")
_REWARD = Field((), "float32")


class ReplayBuffer:
    """The newest transitions of `num_envs` envs, checked on the way in and sampled uniformly.

    An `obs` whose bytes equal that env's previous `next_obs` is stored once. Any thread may add or
    sample at any time.

    Args:
        capacity: Transitions over all envs, rounded up to a whole number for each.
        obs, action, reward: One env's value, as a schema, a field or a space.
        device: Where batches arrive.
        gamma: The `discount` of steps that did not terminate.
        autoreset_mode: The vector env's. With `"NextStep"`, the row after an end is dropped.
        seed: Makes sampling repeatable.

    Raises:
        MemoryError: The buffer, once full, would not fit in the memory available now.
    """

    def __init__(
        self,
        capacity: int,
        *,
        obs: Any,
        action: Any,
        reward: Any = _REWARD,
        num_envs: int = 1,
        device: Any = "cpu",
        gamma: float = 0.99,
        autoreset_mode: Any = "SameStep",
        seed: int | None = None,
    ) -> None:
        self._num_envs = whole_number("num_envs", num_envs, least=1)
        steps_per_env = -(-whole_number("capacity", capacity, least=1) // self._num_envs)
        self._capacity = steps_per_env * self._num_envs
        self._device = None if device is None else resolve_device(device)
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma: expected a number from 0 to 1, found {gamma!r}.")

        declared = {"obs": obs, "next_obs": obs, "terminated": _FLAG, "truncated": _FLAG}
        declared |= {"reward": reward, "action": action}
        parts = {name: _storable(name, part) for name, part in declared.items()}
        storage = Storage(
            parts,
            lanes=self._num_envs,
            capacity=steps_per_env,
            drops_reset_rows=autoreset_name(autoreset_mode) == "NextStep",
            gamma=gamma,
            seed=int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]),
        )
        self._storage: Storage | None = storage
        self._adding = threading.Lock()
        self._pool = functools.lru_cache(4, typed=True)(functools.partial(_batch_pool, storage))
        numbers = itertools.count()
        nest = {name: nester(part, numbers) for name, part in parts.items()}
        self._nest = [nest[name] for name in Batch.__slots__ if name in nest]

    def add(
        self, obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any
    ) -> None:
        """Copy in one step of every env. Each argument has a leading axis of `num_envs`.

        Raises:
            ContractError: A value does not fit its field. The buffer is unchanged.
            MemoryError: There is no room for an `obs` that cannot be shared. Likewise unchanged.
        """
        step = obs, next_obs, terminated, truncated, reward, action
        storage = self._storage or _closed()
        with self._adding:
            if result := storage.store.add(step):
                storage.finish_add(step, result)

    def sample(self, batch_size: int) -> Batch:
        """Draw transitions uniformly, with replacement."""
        storage = self._storage or _closed()
        arrays = self._pool(batch_size).take()
        if not storage.store.sample(arrays):
            raise ValueError("The buffer is empty: add a step before sampling.")
        leaves = to_device(arrays, self._device) if self._device else [a.view() for a in arrays]
        return Batch(*[nest(leaves) for nest in self._nest], *leaves[-3:])

    def __len__(self) -> int:
        return len(self._storage.store) if self._storage else 0

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def num_envs(self) -> int:
        return self._num_envs

    @property
    def nbytes(self) -> int:
        """The memory of every slot, filled or not, and of the observations stored separately."""
        return self._storage.nbytes if self._storage else 0

    def close(self) -> None:
        """Free the storage. Batches that were handed out stay valid."""
        if self._storage:
            self._storage = None
            del self._pool

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ReplayBuffer, {len(self):,} of {self._capacity:,} steps, {self._num_envs} envs>"


def _storable(name: str, declaration: Any) -> Node:
    tree = as_schema(declaration)._tree
    for path, field in fields_of(tree).items():
        if is_ambiguous(field):
            fix = "Conform values first, as VectorEnv does, and give the buffer `schema.stored`."
            found = f"{field!r}, which would transpose a conformed value again"
            raise ShapeError(join(name, path), "a shape that shows its layout", found, fix)
    # A scalar for each env may also arrive as a column.
    return map_fields(tree, lambda field: field if field.shape else replaced(field, source="1"))


def _batch_pool(storage: Storage, batch_size: int) -> Pool:
    specs = storage.batch_specs(whole_number("batch_size", batch_size, least=1))
    sizes = {"all fields": sum(spec.nbytes for spec in specs)}
    require_memory(f"A batch of {batch_size:,}", sizes, "Lower the batch size.")
    return Pool(specs)


def _closed() -> Storage:
    raise ValueError("The buffer is closed.")
