"""The replay buffer."""

import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, Self

import numpy as np

from obsbuf._arguments import autoreset_name, whole_number
from obsbuf._buffers.batch import Batch
from obsbuf._buffers.declarations import FLAG, SCALAR, fraction, random_state, storable
from obsbuf._buffers.device_storage import DeviceStorage
from obsbuf._buffers.host_storage import HostStorage
from obsbuf._buffers.storage import Settings, Storage
from obsbuf._contract.plan import Plan
from obsbuf._contract.tree import Branch, fields_of, nester
from obsbuf._device.names import resolve_device
from obsbuf._device.tensors import is_tensor, to_host
from obsbuf._device.transfer import Delivery
from obsbuf._errors import brief

_AHEAD = 2  # so that one batch is gathered while the one before it crosses the bus


class ReplayBuffer:
    """The newest transitions of `num_envs` envs, checked on the way in and sampled uniformly.

    An `obs` whose bytes equal that env's previous `next_obs` is stored once. Any thread may add or
    sample at any time.

    Args:
        capacity: Transitions over all envs, rounded up to a whole number for each.
        obs, action, reward: One env's value, as a schema, a field or a space.
        device: Where batches arrive.
        storage: Where the steps live: `"cpu"` or a GPU, which keeps both observations.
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
        reward: Any = SCALAR,
        num_envs: int = 1,
        device: Any = "cpu",
        storage: Any = "cpu",
        gamma: float = 0.99,
        autoreset_mode: Any = "SameStep",
        seed: int | None = None,
    ) -> None:
        self._num_envs = whole_number("num_envs", num_envs, least=1)
        steps_per_env = -(-whole_number("capacity", capacity, least=1) // self._num_envs)
        self._capacity = steps_per_env * self._num_envs

        declared = {"obs": obs, "next_obs": obs, "terminated": FLAG, "truncated": FLAG}
        declared |= {"reward": reward, "action": action}
        parts = {name: storable(name, part) for name, part in declared.items()}
        settings = Settings(
            plan=Plan(Branch(parts, is_tuple=True)),
            obs_leaves=len(fields_of(parts["obs"])),
            lanes=self._num_envs,
            capacity=steps_per_env,
            drops_reset_rows=autoreset_name(autoreset_mode) == "NextStep",
            gamma=fraction("gamma", gamma),
            seed=random_state(seed),
            device=None if device is None else resolve_device(device),
        )
        home = resolve_device(storage, "storage")
        self._storage: Storage | None
        self._storage = HostStorage(settings) if home == "cpu" else DeviceStorage(settings, home)
        numbers = itertools.count()
        nest = {name: nester(part, numbers) for name, part in parts.items()}
        self._nest = [nest[name] for name in Batch.__slots__[:6]]

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        envs: Iterable[int] | None = None,
    ) -> None:
        """Copy in one step of every env, or of `envs`. Each argument has a row for each of them.

        Raises:
            ContractError: A value does not fit its field. The buffer is unchanged.
            MemoryError: There is no room for an `obs` that cannot be shared. Likewise unchanged.
        """
        lanes = None if envs is None else _lanes(envs, self._num_envs)
        self._open().add((obs, next_obs, terminated, truncated, reward, action), lanes)

    def sample(self, batch_size: int) -> Batch:
        """Draw transitions uniformly, with replacement."""
        return self._batch(self._open().sample(whole_number("batch_size", batch_size, least=1)))

    def prefetch(self, batch_size: int) -> Iterator[Batch]:
        """Yield batches without end, gathering and copying the next two behind the caller.

        A batch is drawn two turns before it is yielded, from the steps stored then. The thread
        stops when the iterator is dropped.
        """
        return self._prefetch(whole_number("batch_size", batch_size, least=1))

    def _prefetch(self, size: int) -> Iterator[Batch]:
        executor = ThreadPoolExecutor(1, "obsbuf-prefetch")
        coming: deque[Delivery] = deque()
        is_busy = False
        try:
            while True:
                while len(coming) <= _AHEAD:
                    coming.append(self._open().sample_later(size, executor, is_busy))
                batch = [self._batch(coming.popleft()())]  # in a list, so as not to hold it below
                wall, cpu = time.perf_counter(), time.thread_time()
                yield batch.pop()
                # A caller that computes needs a core: sharing it stalls both for whole slices.
                is_busy = time.thread_time() - cpu > (time.perf_counter() - wall) / 4
        finally:
            executor.shutdown(wait=False, cancel_futures=True)

    def _batch(self, leaves: list[Any]) -> Batch:
        return Batch(*[nest(leaves) for nest in self._nest], *leaves[-3:])

    def _open(self) -> Storage:
        if self._storage is None:
            raise ValueError("The buffer is closed.")
        return self._storage

    def __len__(self) -> int:
        return 0 if self._storage is None else len(self._storage)

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def num_envs(self) -> int:
        return self._num_envs

    @property
    def nbytes(self) -> int:
        """The memory of every slot, filled or not, and of the observations stored separately."""
        return 0 if self._storage is None else self._storage.nbytes

    def close(self) -> None:
        """Free the storage. Batches that were handed out stay valid."""
        storage, self._storage = self._storage, None
        if storage is not None:
            storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A ReplayBuffer lives in one process, and cannot be pickled or copied.")

    def __repr__(self) -> str:
        return f"<ReplayBuffer for {self._capacity:,} steps of {self._num_envs} envs>"


def _lanes(envs: Iterable[int], count: int) -> list[int]:
    envs = to_host(envs).tolist() if is_tensor(envs) or isinstance(envs, np.ndarray) else envs
    lanes = [whole_number("envs", env, least=0) for env in envs]
    if len(set(lanes)) < len(lanes) or max(lanes, default=0) >= count:
        raise ValueError(f"envs: expected distinct numbers below {count}, found {brief(lanes)}.")
    return lanes
