"""Prioritized sampling's parameters, and the checks on new priorities."""

from typing import Any

import numpy as np

from obsbuf._errors import ContractError, ShapeError, brief
from obsbuf._memory.packing import Array, Shape
from obsbuf._pickling import State, read_state, versioned
from obsbuf._steps.declarations import fraction
from obsbuf._steps.indices import read_indices, read_numbers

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


def read_priorities(index: Any, priorities: Any) -> tuple[Any, Any]:
    index = read_indices(index)
    return index, one_priority_each(priorities, index.shape, "priorities")


def one_priority_each(value: Any, shape: Shape, path: str) -> Any:
    priorities = read_numbers(value, path, "biuf")
    if priorities.shape != shape and priorities.shape != (*shape, 1):
        fix = f"Pass one priority for each {'index' if path == 'priorities' else 'row'}."
        raise ShapeError(path, tuple(shape), tuple(priorities.shape), fix)
    return priorities


def uniform_error() -> ValueError:
    return ValueError("This buffer samples uniformly: pass sampler=Prioritized() to it.")


def bad_priority(found: object, path: str = "priorities") -> ContractError:
    fix = (
        "No priority of that call was applied. Pass the errors' absolute values; if those are not "
        "finite, the loss has diverged."
    )
    return ContractError(path, "numbers from 0 up that fit a float32", found, fix)


def refuse_bad_priorities(priorities: Array, alphas: Any, path: str = "priorities") -> None:
    wide = priorities.astype(np.float64).ravel()
    is_good = (wide >= 0) & (wide < _MOST_MASS ** (1 / np.maximum(alphas, 1)))
    if len(bad := np.flatnonzero(~is_good)):
        raise bad_priority(f"{wide[bad[0]]} as item {bad[0]}", path)


def masses_of(priorities: Array, alpha: float, eps: float, path: str) -> Array:
    refuse_bad_priorities(priorities, alpha, path)
    masses: Array = (priorities.astype(np.float64) + eps) ** alpha
    return masses.clip(LEAST_MASS, _MOST_MASS).astype(np.float32)


def importance_weights(masses: Any, beta: float) -> Any:
    """For an array or a tensor. Masses are in proportion to the steps' probabilities."""
    return ((masses.min() / masses) ** beta).clip(min=LEAST_MASS) if beta else masses**0
