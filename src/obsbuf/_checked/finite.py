"""`finite=True`."""

import cmath
from typing import Any

import numpy as np

from obsbuf._checked import tracing
from obsbuf._checked.containers import MAX_FAULTS
from obsbuf._checked.leaves import holds_objects, leaves_of
from obsbuf._checked.tracing import Step
from obsbuf._checked.verdicts import is_compiling
from obsbuf._checked.walk import Rule, Scope, Walk
from obsbuf._contract.faults import first_of
from obsbuf._device.tensors import is_tensor, to_host, widened
from obsbuf._errors import DTypeError


class Finite(Rule):
    """No NaN or infinity anywhere in the value, whatever its annotation says."""

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        wrong = [(place, leaf) for place, leaf in leaves_of(value, path) if not is_finite(leaf)]
        for place, leaf in wrong[:MAX_FAULTS]:
            values = to_host(_plain(leaf)) if is_tensor(leaf) else np.asarray(leaf)
            found = first_of(values, ~np.isfinite(values))[1]
            fix = "Find where it arises, or drop finite=True if it is meant."
            walk.faults.append(DTypeError(place, "finite values", found, fix))
        return value

    def trace_steps(self, scope: Scope) -> Step:
        return tracing.call(_is_all_finite)


def is_finite(leaf: Any) -> bool:
    if isinstance(leaf, float | complex):
        return cmath.isfinite(leaf)
    if isinstance(leaf, np.ndarray | np.generic):
        is_float = leaf.dtype.kind in "fc" or widened(leaf.dtype)
        return not is_float or not np.count_nonzero(~np.isfinite(leaf))
    if is_tensor(leaf) and (leaf.is_floating_point() or leaf.is_complex()) and not leaf.is_meta:
        return is_compiling() or bool(_plain(leaf).isfinite().all())
    return True


def _plain(tensor: Any) -> Any:
    """torch has no `isfinite` for sparse tensors, or for some float8 types."""
    return (tensor.float() if tensor.element_size() == 1 else tensor).to_dense()


def _is_all_finite(value: Any) -> bool:
    if isinstance(value, float | np.ndarray) and not holds_objects(value):  # the usual, quickly
        return is_finite(value)
    return all(is_finite(leaf) for _, leaf in leaves_of(value, ""))
