"""What a replay buffer asks of the place where its steps live."""

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from obsbuf._contract.plan import Plan
from obsbuf._device.transfer import Delivery
from obsbuf._memory.packing import Spec

_DERIVED = {"discount": "float32", "index": "int64", "weight": "float32"}


@dataclass(frozen=True)
class Settings:
    plan: Plan  # of a step: obs, next_obs, terminated, truncated and reward, then the rest
    obs_leaves: int
    lanes: int
    capacity: int  # of one lane
    drops_reset_rows: bool
    gamma: float
    seed: int
    device: str | None  # of batches

    @property
    def batch_paths(self) -> list[str]:
        return [*self.plan.fields, *_DERIVED]

    def batch_specs(self, size: int) -> list[Spec]:
        derived = (Spec((size,), np.dtype(name)) for name in _DERIVED.values())
        return [*self.plan.specs((size,)), *derived]


class Storage(Protocol):
    """Thread-safe. A batch is one leaf for each of `Settings.batch_paths`."""

    @property
    def nbytes(self) -> int: ...
    def __len__(self) -> int: ...
    def add(self, step: object, lanes: list[int] | None) -> None: ...
    def sample(self, size: int) -> list[Any]: ...
    def sample_later(self, size: int, executor: Executor, spare_a_core: bool) -> Delivery: ...
    def close(self) -> None: ...


def empty() -> ValueError:
    return ValueError("The buffer is empty: add a step before sampling.")
