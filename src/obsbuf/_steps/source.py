"""A source of steps: the three things that it must do, and the reads that are built on them."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from obsbuf._contract.tree import Node
from obsbuf._device.tensors import is_tensor, to_host, wrapper_for
from obsbuf._device.transfer import upload
from obsbuf._memory.packing import Array, Shape
from obsbuf._steps.batch import Batch
from obsbuf._steps.plans import Fit, ReadPlan, planner
from obsbuf._steps.priorities import importance_weights
from obsbuf._steps.reads import Read
from obsbuf._steps.windows import Gather, resolve
from obsbuf._threads import Background

LaterBatch = Callable[[], Batch]
"""Called by the consumer, in its own thread, for a batch that may still be on its way."""


class Source(ABC):
    """Says where its episodes begin and end, draws steps, and gathers columns. Thread-safe.

    An index names a step for good. Its own arrays are NumPy's, or tensors on the device that holds
    the steps. A source may override the reads below to fuse them, but not to change their results.
    """

    stride = 1
    """What to add to an index for the next step of its episode."""
    sequences_cross_episodes = True
    lacks_last_obs = False
    """Whether each episode's last step has no stored successor."""
    inner_flags: tuple[str, ...] = ()
    """The flags that can be set in mid-episode, and end a return there."""
    n_step = 1
    gamma = 1.0

    def __init__(
        self, parts: Mapping[str, Node], device: str | None, on_request: tuple[str, ...] = ()
    ) -> None:
        self.device, self._plans = device, planner(parts, on_request)

    @abstractmethod
    def extent(self, indices: Any, limit: int | None = None) -> tuple[Any, Any]:
        """The stored steps of each one's episode before it, and after it.

        Those after need only be counted up to `limit`.
        """

    @abstractmethod
    def draw(self, size: int, fit: Fit) -> tuple[Any, Any]:
        """Indices of steps that fit, with replacement, and their masses.

        Raises:
            ValueError: No step fits.
        """

    @abstractmethod
    def gather(self, column: str, indices: Any) -> Any:
        """A new array of one stored column, with the axes of `indices` first."""

    @abstractmethod
    def require_stored(self, indices: Array) -> None:
        """Raise an `IndexError` for a caller's index that the three above must not be given."""

    def array(self, values: Array) -> Any:
        """As one of its own arrays."""
        return values

    def constant(self, values: Array) -> Any:
        """Likewise, for values that come in call after call, and that nobody will change."""
        return self.array(values)

    @property
    def powers(self) -> Any:
        """Those of `gamma` from 0 to `n_step`, as its own widest floats."""
        return _powers(self.gamma, self.n_step)

    def plan(self, read: Read) -> ReadPlan:
        plan = self._plans(read)
        return plan.for_n_step(self.n_step) if plan.mixed_paths else plan

    def sample(self, size: int, read: Read, beta: float) -> Batch:
        plan = self.plan(read)
        indices, masses = self.draw(size, plan.fit)
        return self.read(plan, indices, importance_weights(masses, beta), (size,))

    def sample_later(
        self, size: int, read: Read, beta: float, background: Background, spare_a_core: bool
    ) -> LaterBatch:
        """Draws now, so that the batch does not depend on timing. It may gather in `background`."""
        batch = self.sample(size, read, beta)
        return lambda: batch

    def get(self, indices: Array, read: Read) -> Batch:
        plan = self.plan(read)
        self.require_stored(indices)
        weights = self.array(np.ones(indices.size, np.float32))
        return self.read(plan, self.array(indices.ravel()), weights, indices.shape)

    def measure(self, indices: Array) -> tuple[Array, Array]:
        """`extent` for a caller's indices, on the host."""
        self.require_stored(indices)
        before, after = self.extent(self.array(indices.ravel()))
        return to_host(before).reshape(indices.shape), to_host(after).reshape(indices.shape)

    def read(self, plan: ReadPlan, indices: Any, weights: Any, shape: Shape) -> Batch:
        """The batch for steps that are known to be stored."""
        items, specs = resolve(self, plan, indices, weights), plan.specs(*shape).values()
        arrays = [self.gather(*item) if isinstance(item, Gather) else item for item in items]
        pairs = zip(arrays, specs, strict=True)
        return plan.batch([hand_out(a.reshape(spec.shape), self.device) for a, spec in pairs])


@functools.lru_cache(16)
def _powers(gamma: float, n_step: int) -> Array:
    return np.cumprod([1.0, *[gamma] * n_step])


def hand_out(values: Any, device: str | None) -> Any:
    """A new array or tensor, as batches on `device` have theirs."""
    if type(values) is not np.ndarray:
        if is_tensor(values):
            return to_host(values) if device is None else values.to(device)
        values = np.asarray(values)
    if wrap := wrapper_for(device):
        return wrap(values)
    return upload({"index": values}, str(device))[0]
