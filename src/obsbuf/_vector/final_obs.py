"""The true `next_obs` of a step under same-step autoreset."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.plan import Plan
from obsbuf._contract.tree import Branch, join
from obsbuf._device.names import device_of
from obsbuf._device.tensors import dtype_name, is_tensor, to_device
from obsbuf._errors import StructureError


def with_final_obs(obs: Any, info: Mapping[str, Any]) -> Any:
    """Return `obs` with `info["final_obs"]` in the rows whose episodes ended.

    `obs` is left unchanged, and is itself the result if no episode ended. Works with any Gymnasium
    vector env that resets on the same step.
    """
    if not isinstance(info, Mapping):
        raise TypeError(f"info: expected a vector env's dict, found a {type(info).__name__}.")
    finals = info.get("final_obs", ())
    ended = {row: final for row, final in enumerate(finals) if final is not None}
    return _replace_rows(obs, ended, len(finals), "final_obs") if ended else obs


def _replace_rows(obs: Any, finals: dict[int, Any], size: int, path: str) -> Any:
    def part(key: Any) -> Any:
        try:
            parts = {row: final[key] for row, final in finals.items()}
        except (LookupError, TypeError):
            fix = "A wrapper changed obs but not final_obs: wrap each env, not the vector env."
            raise StructureError(join(path, str(key)), "a value", "none", fix) from None
        return _replace_rows(obs[key], parts, size, join(path, str(key)))

    if isinstance(obs, Mapping):
        return {key: part(key) for key in obs}
    if isinstance(obs, tuple):
        return tuple(map(part, range(len(obs))))
    if len(obs) != size:
        raise ValueError(f"obs: expected the {size} rows that info describes, found {len(obs)}.")

    result = obs.clone() if is_tensor(obs) else np.array(obs)
    for row, final in finals.items():
        same_kind = is_tensor(final) == is_tensor(obs) and hasattr(final, "dtype")
        if not (same_kind and final.dtype == result.dtype and final.shape == result.shape[1:]):
            field = Field(tuple(result.shape[1:]), dtype_name(result))
            (final,) = Plan(Branch({path: field}, is_tuple=True)).conform((final,), ())
            final = to_device([final], device_of(obs))[0] if is_tensor(obs) else final
        result[row] = final
    return result
