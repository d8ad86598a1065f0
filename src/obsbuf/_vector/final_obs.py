"""The true `next_obs` of a step under same-step autoreset."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from obsbuf._contract.nests import map_tree
from obsbuf._contract.placement import conform_onto
from obsbuf._contract.plan import fixed_plan
from obsbuf._contract.tree import join
from obsbuf._device.names import device_of
from obsbuf._device.origins import with_rows
from obsbuf._device.tensors import dtype_name, indexable, is_tensor, viewed_like
from obsbuf._errors import StructureError
from obsbuf._memory.packing import Shape

_OBJECTS, _FLAGS = np.dtype(object), np.empty(0, bool)


def with_final_obs(obs: Any, info: Mapping[str, Any], *, ended: Any = None) -> Any:
    """Return `obs` with `info["final_obs"]` in the rows whose episodes ended.

    `obs` is left unchanged, and is itself the result if `info` has no final observations. Works
    with any vector env that resets on the same step. One that reports a whole batch of them with no
    `_final_obs` mask, as ALE's does, needs `ended=terminated | truncated`.
    """
    if type(info) is not dict and not isinstance(info, Mapping):  # the second test is slow
        raise TypeError(f"info: expected a vector env's dict, found a {type(info).__name__}.")
    key = "final_obs" if "final_obs" in info else "final_observation"  # its name before 1.0
    if (finals := info.get(key)) is None:
        return obs
    ended = info.get(f"_{key}") if ended is None else ended

    if isinstance(finals, list) or getattr(finals, "dtype", None) == _OBJECTS:
        mask = [final is not None for final in finals] if ended is None else ended
        rows = _conform(_FLAGS, (len(finals),), mask, "ended").nonzero()[0].tolist()
        if type(obs) is np.ndarray:  # with no tree to walk, this takes half as long
            return _put_rows(obs, rows, [finals[row] for row in rows], len(finals), key)
        return map_tree(
            lambda path, pair: _put_rows(pair[0], rows, pair[1], len(finals), path),
            (obs, [finals[row] for row in rows]),
            _children,
            key,
        )
    if ended is None:
        fix = "Pass ended=terminated | truncated."
        raise StructureError(f"_{key}", "a mask of the rows that ended", "none", fix)
    return map_tree(
        lambda path, pair: _select_rows(pair[0], ended, pair[1][0], path),
        (obs, [finals]),
        _children,
        key,
    )


def _children(path: str, pair: tuple[Any, list[Any]]) -> Any:
    """Each part of `obs`, paired with that part of the final ones, which may have more parts."""
    obs, finals = pair

    def part(key: Any) -> tuple[Any, list[Any]]:
        try:
            return obs[key], [final[key] for final in finals]
        except (LookupError, TypeError):
            fix = "A wrapper changed obs but not final_obs: wrap each env, not the vector env."
            raise StructureError(join(path, str(key)), "a value", "none", fix) from None

    if isinstance(obs, Mapping):
        return {key: part(key) for key in obs}
    return tuple(map(part, range(len(obs)))) if isinstance(obs, tuple) else None


def _put_rows(obs: Any, rows: list[int], finals: list[Any], size: int, path: str) -> Any:
    if len(obs) != size:
        raise ValueError(f"obs: expected the {size} rows that info describes, found {len(obs)}.")
    pairs = zip(rows, finals, strict=True)
    if is_tensor(obs):
        shape = tuple(obs.shape[1:])
        return with_rows(obs, {row: _conform(obs, shape, final, path) for row, final in pairs})
    result = np.array(obs)
    for row, final in pairs:
        result[row] = _conform(result, result.shape[1:], final, path)
    return result


def _select_rows(obs: Any, ended: Any, finals: Any, path: str) -> Any:
    finals = _conform(obs, tuple(obs.shape), finals, path)
    flag = obs.new_empty(0).bool() if is_tensor(obs) else _FLAGS
    mask = _conform(flag, (len(obs),), ended, "ended").reshape(-1, *[1] * (obs.ndim - 1))
    if is_tensor(obs):
        return viewed_like(indexable(finals).where(mask, indexable(obs)), obs)
    return np.where(mask, finals, obs)


def _conform(like: Any, shape: Shape, value: Any, path: str) -> Any:
    """`value` with that shape, and with the kind, dtype and device of `like`."""
    is_alike = type(value) is type(like) is np.ndarray or (
        is_tensor(value) == is_tensor(like) and device_of(value) == device_of(like)
    )
    if is_alike and getattr(value, "shape", None) == shape and value.dtype == like.dtype:
        return value
    plan = fixed_plan(path, shape, dtype_name(like))
    return conform_onto(plan, (value,), (), [device_of(like) if is_tensor(like) else None])[0]
