"""Batches that draw on several sources."""

import math
import numbers
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from obsbuf._arguments import fixed_arguments, whole_number
from obsbuf._contract.tree import join
from obsbuf._device.names import device_of
from obsbuf._device.tensors import concatenate, dtype_name, is_tensor, to_host
from obsbuf._device.transfer import upload
from obsbuf._errors import DeviceError, DTypeError, ShapeError, StructureError, brief
from obsbuf._steps.batch import Batch
from obsbuf._steps.priorities import bad_index, read_priorities, refuse_bad_priorities

_SOURCE_SHIFT, _MOST_SOURCES = 56, 127  # an index has its source's number, from 1, in its top byte
_SAME = "Declare the same fields in every source."


@fixed_arguments()
class Mixture:
    """Joins batches from buffers and demonstrations, in fixed shares.

    Rows come source by source. Each source's count is its share of the batch, rounded up or down at
    random so that it is right on average. If any source delivers on an accelerator, all rows arrive
    there. What one source lacks, such as rewards, is None in the whole batch.

    Args:
        shares: Each source with a number from 0 up. They need not sum to 1.
        seed: Makes the rounding repeatable. The sources have their own seeds.
    """

    def __init__(self, shares: Mapping[Any, float], *, seed: int | None = None) -> None:
        for source, share in shares.items():
            if isinstance(source, Mixture) or not hasattr(source, "sample_sequences"):
                raise TypeError(
                    f"Expected a replay buffer or demonstrations, found {brief(source)}."
                )
            if not (isinstance(share, numbers.Real) and 0 <= float(share) < math.inf):
                raise ValueError(
                    f"{brief(source)}: expected a share from 0 up, found {brief(share)}."
                )
        self._sources = [source for source, share in shares.items() if share]
        if not 0 < len(self._sources) <= _MOST_SOURCES:
            raise ValueError(f"Expected 1 to {_MOST_SOURCES} sources with a share above 0.")
        ends = np.cumsum([float(shares[source]) for source in self._sources])
        self._ends = ends / ends[-1]
        self._random = np.random.default_rng(seed)
        self._has_warned = False
        self._compare_gammas(stacklevel=3)

    def sample(self, batch_size: int) -> Batch:
        return self._mix(batch_size, lambda source, size: source.sample(size))

    def sample_sequences(self, batch_size: int, length: int) -> Batch:
        return self._mix(batch_size, lambda source, n: source.sample_sequences(n, length=length))

    def update_priorities(self, index: Any, priorities: Any) -> None:
        """Pass each priority on to its row's source, if that is prioritized."""
        index, priorities = (to_host(part).ravel() for part in read_priorities(index, priorities))
        origins, index = np.divmod(index.astype(np.int64), 1 << _SOURCE_SHIFT)
        if ((origins < 1) | (origins > len(self._sources))).any():
            raise bad_index("another")
        if not any(samplers := [getattr(source, "sampler", None) for source in self._sources]):
            raise ValueError("Every source samples uniformly: pass sampler=Prioritized() to one.")
        alphas = np.array([0, *(sampler.alpha if sampler else 0 for sampler in samplers)])
        refuse_bad_priorities(priorities, alphas[origins])
        for number, (source, sampler) in enumerate(zip(self._sources, samplers, strict=True), 1):
            if sampler:
                source.update_priorities(index[origins == number], priorities[origins == number])

    def _compare_gammas(self, stacklevel: int) -> None:
        gammas: set[Any] = {getattr(source, "_batch_gamma", None) for source in self._sources} - {
            None
        }
        if len(gammas) > 1 and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"obsbuf: the sources of this mixture differ in gamma, {sorted(gammas)}, and each "
                "row's discount is that of its source. Give every source the same gamma.",
                stacklevel=stacklevel,
            )

    def _mix(self, batch_size: int, sample: Callable[[Any, int], Batch]) -> Batch:
        size = whole_number("batch_size", batch_size, least=1)
        self._compare_gammas(stacklevel=4)  # one may have been assigned since
        ends = np.floor((self._ends * size).round(6) + self._random.random()).clip(max=size)
        counts = np.diff(ends, prepend=0).astype(int).tolist()
        # At least one row each, so that a batch's form does not depend on the rounding.
        batches = [sample(source, n or 1) for source, n in zip(self._sources, counts, strict=True)]
        for number, batch in enumerate(batches, 1):
            batch.index = batch.index + (number << _SOURCE_SHIFT)
        devices = {device_of(batch.index) for batch in batches if is_tensor(batch.index)}
        if len(others := devices - {"cpu"}) > 1:
            raise DeviceError("device", "one", sorted(others), "Give the sources the same device.")
        device = next(iter(others or devices), None)
        parts = {name: [getattr(batch, name) for batch in batches] for name in Batch.__slots__}
        return Batch(**{name: _joined(name, parts[name], counts, device) for name in parts})


def _joined(path: str, parts: list[Any], counts: list[int], device: str | None) -> Any:
    if any(part is None for part in parts):
        return None
    first = parts[0]
    for part in parts[1:]:
        if _form(part) != _form(first):
            raise StructureError(path, _form(first), _form(part), _SAME)
        if not isinstance(part, Mapping | tuple) and part.shape[1:] != first.shape[1:]:
            raise ShapeError(path, tuple(first.shape[1:]), tuple(part.shape[1:]), _SAME)
        if not isinstance(part, Mapping | tuple) and dtype_name(part) != dtype_name(first):
            raise DTypeError(path, dtype_name(first), dtype_name(part), _SAME)
    if isinstance(first, Mapping | tuple):
        keys = list(first) if isinstance(first, Mapping) else range(len(first))
        joined = {
            k: _joined(join(path, str(k)), [p[k] for p in parts], counts, device) for k in keys
        }
        return joined if isinstance(first, Mapping) else tuple(joined.values())
    rows = [part[:count] for part, count in zip(parts, counts, strict=True)]
    for i, part in enumerate(rows):
        if device and not (is_tensor(part) and device_of(part) == device):
            (rows[i],) = upload({path: to_host(part)}, device)
    return concatenate(rows)


def _form(part: Any) -> str:
    if isinstance(part, Mapping):
        return f"the keys {sorted(part)}"
    return f"a tuple of {len(part)}" if isinstance(part, tuple) else "an array"
