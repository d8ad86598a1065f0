"""Steps in bulk: out of a storage, and from what users pass to `extend`."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.tree import Node, fields_of, keys_of, parts_by_name
from obsbuf._contract.values import read_array
from obsbuf._device.tensors import to_host
from obsbuf._errors import ContractError, ShapeError, StructureError, brief
from obsbuf._memory.packing import Array
from obsbuf._replay.settings import Settings
from obsbuf._replay.storage import ColumnReader, Storage
from obsbuf._steps.batch import Batch
from obsbuf._steps.columns import PARTS
from obsbuf._steps.declarations import FLAG

_MOST_FAILURES = 1000
_FILLS = {"reward": "0.0", "terminated": "False", "truncated": "False"}


def read_lane(
    storage: Storage, read: ColumnReader, lane: int, span: Array
) -> Iterator[dict[str, Array]]:
    """The steps of a span, oldest first, in pieces. `read` must give the column "first".

    Newer steps make up for those that another process evicts before they are read.
    """
    settings = storage.settings
    (start, count), capacity = span.tolist(), settings.capacity_of(lane)
    left, expected, failures = count - start, None, 0
    rows = min(left, settings.rows_per_piece)
    while left and start < count:
        end = min(start + min(left, rows), count)
        columns = read(settings.indices(lane, np.arange(start, end)))
        count = storage.lane(lane).count
        if (kept := max(start, count - capacity)) < end:
            columns = {name: column[kept - start :] for name, column in columns.items()}
            columns["first"][0] |= expected not in (None, kept)  # after a gap, as after a break
            yield columns
            left, expected, failures = left - (end - kept), end, 0
            count = storage.lane(lane).count
        elif (failures := failures + 1) > _MOST_FAILURES:
            raise RuntimeError("Steps are overwritten faster than they can be read.")
        head_start = min(rows * (failures // 4), capacity - 1)  # on a writer that keeps winning
        start = max(end, count - capacity + head_start)


def pieces_of(given: dict[str, Any], settings: Settings) -> Iterator[tuple[object, Array]]:
    """For `extend`: steps in the plan's order, and which of them are known to start an episode."""
    is_demos = getattr(given["obs"], "_is_demos", False)
    if is_demos:
        extras = settings.parts["extras"]
        is_wanted = given["extras"] is None and fields_of(extras)
        pieces: Iterable[Any] = given.pop("obs")._transitions(
            extras if is_wanted else None, settings.parts["obs"]
        )
    elif given["next_obs"] is not None:
        pieces = [given]
        given = {}
    elif hasattr(source := given.pop("obs"), "_transitions"):
        pieces = source._transitions()
    else:
        pieces = [source] if isinstance(source, Mapping | Batch) else source
    if isinstance(pieces, np.ndarray | str) or not isinstance(pieces, Iterable):
        raise _not_steps(pieces)
    for piece in pieces:
        yield _ordered(_as_mapping(piece, settings), given, settings, is_demos)


def _not_steps(found: object) -> StructureError:
    fix = (
        "Pass the arguments of `add` with a row for each step, or a buffer, batch or dict of them."
    )
    return StructureError("extend", "steps", f"a {type(found).__name__} and no next_obs", fix)


def _as_mapping(piece: Any, settings: Settings) -> Mapping[str, Any]:
    if isinstance(piece, Batch):
        if piece.mask is not None:
            fix = "It holds a part of each step, or windows of them. Sample without `read`."
            raise StructureError("extend", "whole transitions", "a batch with a mask", fix)
        discounts = np.zeros(0) if piece.discount is None else to_host(piece.discount)
        if not np.isin(discounts, np.array([0, settings.gamma], np.float32)).all():
            fix = "It holds n-step returns. If only gamma differs, pass its fields by name."
            raise ContractError("discount", f"0 or {settings.gamma}", "another in the batch", fix)
        return {name: getattr(piece, name) for name in PARTS}
    if not isinstance(piece, Mapping):
        raise _not_steps(piece)
    if unknown := [key for key in keys_of(piece) if key not in (*PARTS, "first")]:
        raise StructureError("extend", f"keys among {list(PARTS)}", brief(unknown), "Rename them.")
    return piece


def _ordered(
    piece: Mapping[str, Any], fills: dict[str, Any], settings: Settings, is_demos: bool
) -> tuple[object, Array]:
    values = {name: piece.get(name, None) for name in PARTS}
    for name, fill in fills.items():
        if fill is not None and values[name] is not None:
            fix = f"Leave out {name}=, which only fills in what is missing."
            raise StructureError(name, "it in the steps or as a keyword", "both", fix)
        if "first" in piece and name in ("terminated", "truncated") and np.any(fill):
            instead = f'Pass {name}="last" to Demos.open' if is_demos else "Put it in the steps"
            fix = f"It would go into every step. {instead} instead."
            raise ContractError(name, "False", brief(fill), fix)
    given = [name for name in PARTS if values[name] is not None or fills.get(name) is not None]
    if missing := [name for name in reversed(PARTS[:-1]) if name not in given]:
        keywords = [f"{name}={_FILLS[name]}" for name in missing if name in _FILLS and fills]
        fix = f"To fill in, pass {', '.join(keywords)}." if keywords else "Pass them."
        if is_demos and "obs" in missing:
            fix = 'Name the observations in Demos.open, as in fields={"state": "extras/states"}.'
        raise StructureError(", ".join(missing), "a value for each step", "none", fix)
    rows = _row_count(values, settings)
    for name in [name for name in given if values[name] is None]:
        values[name] = _repeated(fills[name], rows, name, settings.parts[name])
    values["extras"] = {} if values["extras"] is None else values["extras"]
    firsts = np.zeros(rows, bool) if piece.get("first", None) is None else piece["first"]
    return tuple(values.values()), FLAG.conform(firsts, rows)


def _repeated(fill: Any, rows: int, name: str, node: Node) -> Any:
    if not isinstance(node, Field):
        return [fill] * rows
    value = to_host(read_array(fill, name))
    is_its_number = not value.ndim and math.prod(node.shape) == 1
    return np.broadcast_to(value, (rows, *(node.shape if is_its_number else value.shape)))


def _row_count(values: dict[str, Any], settings: Settings) -> int:
    for name in ("terminated", "truncated", "reward", "action", "obs"):
        for size in _leading_sizes(settings.parts[name], values[name]):
            return size
    raise ShapeError("extend", "a row for each step", "no leading axis", "Stack the steps.")


def _leading_sizes(node: Node, value: Any) -> Iterator[int]:
    if not isinstance(node, Field) and (
        isinstance(value, Mapping) or (node.is_tuple and isinstance(value, tuple))
    ):
        parts = parts_by_name(value)
        for name, child in node.children.items():
            yield from _leading_sizes(child, parts.get(name))
    elif isinstance(value, list | tuple) or len(getattr(value, "shape", ())):
        yield len(value)
