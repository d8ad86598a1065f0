"""`finite=True`."""

import cmath
from typing import Any

import numpy as np

from obsbuf._checked import guides
from obsbuf._checked.containers import map_leaves
from obsbuf._checked.guides import Step
from obsbuf._checked.walk import Probes, Rule, Walk, is_compiling
from obsbuf._device.tensors import is_tensor, to_host
from obsbuf._errors import DTypeError
from obsbuf._memory.packing import Array


class Finite(Rule):
    """No NaN or infinity anywhere in the value, whatever its annotation says."""

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        def look(leaf: Any, place: str) -> Any:
            if not _is_finite(leaf):
                values = to_host(leaf) if is_tensor(leaf) else np.asarray(leaf)
                found = first_of(values, ~np.isfinite(values))[1]
                fix = "Find where it arises, or drop finite=True if it is meant."
                walk.faults.append(DTypeError(place, "finite values", found, fix))
            return leaf

        return map_leaves(value, path, look)

    def guide(self, probes: Probes) -> Step:
        leaf = guides.call(_is_finite)
        inside = guides.if_instance(np.ndarray, leaf, otherwise=guides.call(_is_all_finite))
        return guides.if_instance(float, leaf, otherwise=inside)


def first_of(values: Array, wrong: Any) -> tuple[tuple[int, ...], str]:
    """The index of the first wrong value, and words for it."""
    index = tuple(map(int, np.unravel_index(np.argmax(wrong), values.shape)))
    count = np.count_nonzero(wrong)
    more = f" and {count - 1} more" if count > 1 else ""
    return index, f"{values[index]!s}{f' at {list(index)}' if index else ''}{more}"


def _is_finite(leaf: Any) -> bool:
    if isinstance(leaf, float | complex):
        return cmath.isfinite(leaf)
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "fc" or not np.count_nonzero(~np.isfinite(leaf))
    if is_tensor(leaf) and (leaf.is_floating_point() or leaf.is_complex()) and not leaf.is_meta:
        return is_compiling() or bool(
            (leaf.float() if leaf.element_size() == 1 else leaf).isfinite().all()
        )
    return True


def _is_all_finite(value: Any) -> bool:
    verdicts: list[bool] = []
    map_leaves(value, "", lambda leaf, _: verdicts.append(_is_finite(leaf)) or leaf)  # type: ignore[func-returns-value]
    return all(verdicts)
