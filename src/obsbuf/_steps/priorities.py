"""Prioritized sampling's parameters, and the checks on new priorities."""

import math
from typing import Any

import numpy as np

from obsbuf._contract.values import quick_array, read_array
from obsbuf._device.tensors import dtype_name
from obsbuf._errors import ContractError, DTypeError, ShapeError, brief
from obsbuf._memory.packing import Array
from obsbuf._pickling import State, read_state, versioned
from obsbuf._steps.declarations import fraction

LEAST_MASS, _MOST_MASS = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


class Prioritized:
    """Draws a step in proportion to `(priority + eps) ** alpha` (Schaul et al., 2016).

    A new step gets the largest priority so far, which starts as 1. Weights are the probabilities to
    the power `-beta`, divided by the largest in the batch. `beta` may be changed at any time.
    """

    __slots__ = ("_alpha", "_beta", "_eps")

    def __init__(self, alpha: float = 0.6, beta: float = 0.4, *, eps: float = 1e-6) -> None:
        if not 0 <= alpha <= 16:
            raise ValueError(f"alpha: expected a number from 0 to 16, found {brief(alpha)}.")
        self._alpha, self.beta, self._eps = float(alpha), beta, fraction("eps", eps)

    @property
    def alpha(self) -> float:
        return self._alpha

    @property
    def eps(self) -> float:
        return self._eps

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = fraction("beta", value)

    def __getstate__(self) -> State:
        state = {"alpha": self._alpha, "beta": self._beta, "eps": self._eps}
        return versioned(state | {"attributes": getattr(self, "__dict__", None)})  # a subclass's

    def __setstate__(self, state: Any) -> None:
        state = read_state("Prioritized", state)
        self._alpha, self._beta, self._eps = state["alpha"], state["beta"], state["eps"]
        if state["attributes"]:
            vars(self).update(state["attributes"])

    def __repr__(self) -> str:
        return f"Prioritized(alpha={self._alpha}, beta={self._beta}, eps={self._eps})"


def _read(value: Any, path: str, kinds: str) -> Any:
    """An array, or a tensor on another device, whose dtype is of one of NumPy's `kinds`."""
    array = value if type(value) is np.ndarray else quick_array(value)
    if array is None or array.dtype.kind not in kinds:
        array = read_array(value, path)
        if "f" not in kinds and "int" not in dtype_name(array) and math.prod(array.shape):
            raise DTypeError(path, "integers", dtype_name(array), "Pass values of `batch.index`.")
    return array


def read_indices(index: Any) -> Any:
    return _read(index, "index", "iu")


def read_priorities(index: Any, priorities: Any) -> tuple[Any, Any]:
    index, priorities = _read(index, "index", "iu"), _read(priorities, "priorities", "biuf")
    if priorities.shape != index.shape and priorities.shape != (*index.shape, 1):
        fix = "Pass one priority for each index."
        raise ShapeError("priorities", tuple(index.shape), tuple(priorities.shape), fix)
    return index, priorities


def bad_index(found: object) -> ContractError:
    fix = "Pass values of `batch.index` to the buffer or mixture that gave the batch."
    return ContractError("index", "that of a step added to this buffer", found, fix)


def bad_priority(found: object) -> ContractError:
    fix = (
        "No priority of that call was applied. Pass the errors' absolute values; if those are not "
        "finite, the loss has diverged."
    )
    return ContractError("priorities", "numbers from 0 up that fit a float32", found, fix)


def refuse_bad_priorities(priorities: Array, alphas: Any) -> None:
    wide = priorities.astype(np.float64).ravel()
    if len(
        bad := np.flatnonzero(~((wide >= 0) & (wide < _MOST_MASS ** (1 / np.maximum(alphas, 1)))))
    ):
        raise bad_priority(f"{wide[bad[0]]} as item {bad[0]}")
