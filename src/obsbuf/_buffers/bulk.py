"""Steps in bulk: out of a storage, and from what users pass to `extend`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from obsbuf._buffers.batch import Batch
from obsbuf._buffers.storage import PARTS, Settings, Storage
from obsbuf._contract.field import Field
from obsbuf._contract.tree import fields_of
from obsbuf._contract.values import read_array
from obsbuf._device.tensors import to_host
from obsbuf._errors import ContractError, ShapeError, StructureError, brief
from obsbuf._memory.packing import Array

_PIECE_BYTES = 1 << 22
_MOST_TRIES = 1000
_FILLS = {"reward": "0.0", "terminated": "False", "truncated": "False"}


def rows_per_piece(settings: Settings) -> int:
    return _PIECE_BYTES // sum(spec.nbytes for spec in settings.plan.specs(())) + 1


def read_lane(storage: Storage, settings: Settings, lane: int) -> Iterator[tuple[int, list[Array]]]:
    """The steps that a lane holds, oldest first, in pieces: the first one's number, and leaves.

    Steps that another process evicts before they are read are left out.
    """
    rows, stop, expected = rows_per_piece(settings), 0, None
    start, tries = 0, 0
    while True:
        oldest, count = storage.spans()[lane].tolist()
        if expected is None and (tries := tries + 1) <= _MOST_TRIES:
            stop = count
        if (start := max(start, oldest)) >= stop:
            return
        end = min(stop, start + rows)
        leaves = storage.read(settings.indices(lane, np.arange(start, end)))
        if (kept := max(start, int(storage.spans()[lane, 0]))) < end:
            leaves = [leaf[kept - start :] for leaf in leaves]
            leaves[-1][0] |= expected not in (None, kept)  # after a gap, as after a break
            yield kept, leaves
            expected = end
        start = end


def pieces_of(given: dict[str, Any], settings: Settings) -> Iterator[tuple[object, Array]]:
    """For `extend`: steps in the plan's order, and which of them are known to start an episode."""
    if given["next_obs"] is not None:
        pieces: Iterable[Any] = [given]
        given = {}
    elif hasattr(source := given.pop("obs"), "_transitions"):
        pieces = source._transitions()
    else:
        pieces = [source] if isinstance(source, Mapping | Batch) else source
    if isinstance(pieces, np.ndarray | str) or not isinstance(pieces, Iterable):
        raise _not_steps(pieces)
    for piece in pieces:
        yield _ordered(_as_mapping(piece, settings), given, settings)


def _not_steps(found: object) -> StructureError:
    fix = (
        "Pass the arguments of `add` with a row for each step, or a buffer, batch or dict of them."
    )
    return StructureError("extend", "steps", f"a {type(found).__name__} and no next_obs", fix)


def _as_mapping(piece: Any, settings: Settings) -> Mapping[str, Any]:
    if isinstance(piece, Batch):
        discounts = np.zeros(0) if piece.discount is None else to_host(piece.discount)
        if not np.isin(discounts, np.array([0, settings.gamma], np.float32)).all():
            fix = "It holds n-step returns. If only gamma differs, pass its fields by name."
            raise ContractError("discount", f"0 or {settings.gamma}", "another in the batch", fix)
        return {name: getattr(piece, name) for name in PARTS}
    if not isinstance(piece, Mapping):
        raise _not_steps(piece)
    if unknown := [key for key in piece if key not in (*PARTS, "first")]:
        raise StructureError("extend", f"keys among {list(PARTS)}", brief(unknown), "Rename them.")
    return piece


def _ordered(
    piece: Mapping[str, Any], fills: dict[str, Any], settings: Settings
) -> tuple[object, Array]:
    values = {name: piece.get(name) for name in PARTS}
    for name, fill in fills.items():
        if fill is not None and values[name] is not None:
            fix = f"Leave out {name}=, which only fills in what is missing."
            raise StructureError(name, "it in the steps or as a keyword", "both", fix)
    rows = _row_count(values, settings)
    for name in PARTS:
        if values[name] is None and (fill := fills.get(name)) is not None:
            node = settings.parts[name]
            values[name] = _repeated(fill, rows, name) if isinstance(node, Field) else [fill] * rows
        elif values[name] is None and name != "extras":
            fix = f"To fill it in, pass {name}={_FILLS[name]}." if name in _FILLS else "Record it."
            raise StructureError(name, "a value for each step", "none", fix)
    values["extras"] = {} if values["extras"] is None else values["extras"]
    firsts = np.zeros(rows, bool) if piece.get("first") is None else piece["first"]
    return tuple(values.values()), Field((), "bool").conform(firsts, rows)


def _repeated(fill: Any, rows: int, name: str) -> Array:
    value = to_host(read_array(fill, name))
    return np.broadcast_to(value, (rows, *value.shape))


def _row_count(values: dict[str, Any], settings: Settings) -> int:
    for name in ("terminated", "truncated", "reward", "action", "obs"):
        value = values[name]
        while isinstance(value, Mapping | tuple) and fields_of(settings.parts[name]) and value:
            value = next(iter(value.values() if isinstance(value, Mapping) else value))
        if isinstance(value, list) or len(getattr(value, "shape", ())):
            return len(value)
    raise ShapeError("extend", "a row for each step", "no leading axis", "Stack the steps.")
