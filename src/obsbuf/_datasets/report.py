"""What `obsbuf inspect` says about a file. It reads the values, to find what is odd in them."""

from collections import Counter
from statistics import median
from typing import Any

import numpy as np

from obsbuf._datasets.collection import Collection
from obsbuf._datasets.columns import Column, NotRepeatedError, pieces
from obsbuf._datasets.errors import shown
from obsbuf._datasets.roles import role_of
from obsbuf._memory.limits import in_units
from obsbuf._steps.columns import FLAGS

_SCANNED_BYTES = 1 << 28  # of each field
_SLOW_CHUNK_BYTES = 1 << 24


def report(collection: Collection, *, scan_all: bool) -> dict[str, Any]:
    episodes, typical = collection.episodes, collection.typical
    fields = {}
    for path, example in collection.column_per_path.items():
        item = example.item
        columns = [episode.columns[path] for episode in episodes if path in episode.columns]
        size = sum(column.rows for column in columns) * item.nbytes
        fields[path] = {"shape": item.shape, "dtype": item.dtype.name, "bytes": size}
        if role_of(path) not in ("extras", "next_obs") and size:
            _scan(collection, path, size if scan_all else _SCANNED_BYTES)
    _check_flags(collection)
    schemas = collection.schemas_as_json()
    verdicts = [episode.succeeded() for episode in episodes]
    skipped = collection.findings.skipped
    return {
        "format": collection.format,
        "episodes": len(episodes),
        "steps": collection.steps,
        "lengths": _lengths([episode.steps for episode in episodes]),
        "tasks": dict(Counter(filter(None, (each.task for each in episodes))).most_common()),
        "schema": schemas.get("obs"),
        "action_schema": schemas.get("action"),
        "fields": fields,
        "bytes": sum(field["bytes"] for field in fields.values()),
        "has_last_obs": typical.has_successors,
        "successful": verdicts.count(True) if {*verdicts} - {None} else None,
        "splits": Counter(split for episode in episodes for split in episode.splits),
        "conventions": collection.conventions,
        "skipped": skipped,
        "warnings": [*collection.findings.warnings, *(f"not counted: {line}" for line in skipped)],
    }


def _lengths(steps: list[int]) -> dict[str, float] | None:
    return {"min": min(steps), "median": median(steps), "max": max(steps)} if steps else None


def _scan(collection: Collection, path: str, most: int) -> None:
    columns = [episode.without_next_obs().columns[path] for episode in collection.episodes]
    if max(column.chunk_rows * column.cost for column in columns) > _SLOW_CHUNK_BYTES:
        collection.findings.note(
            "slow to sample until converted, as each chunk spans many rows", path
        )
    try:
        _scan_values(collection, path, columns, most)
    except NotRepeatedError as error:
        collection.findings.note("next_obs does not repeat obs", str(error))
        _scan_values(collection, path, [e.columns[path] for e in collection.episodes], most)


def _scan_values(collection: Collection, path: str, columns: list[Column], most: int) -> None:
    first, varies, rows, seen, nans, infinities = None, False, 0, 0, 0, 0
    for piece in pieces(columns):
        if seen >= most:
            text = f"only the first {in_units(most)} was checked, without --all"
            collection.findings.note(text, path)
            break
        first = piece[0].copy() if first is None else first
        varies = varies or bool((piece != first).any())
        if piece.dtype.kind == "f" and not np.isfinite(piece).all():
            nans += int(np.isnan(piece).sum())
            infinities += int(np.isinf(piece).sum())
        rows, seen = rows + len(piece), seen + piece.nbytes
    for kind, count in {"NaN": nans, "infinite": infinities}.items():
        if count:
            collection.findings.note(f"{count:,} {kind} values in {shown(path)}")
    if rows > 1 and not varies and path not in FLAGS:
        collection.findings.note("constant over all steps", path)


def _check_flags(collection: Collection) -> None:
    episodes, typical = collection.episodes, collection.typical
    stops = np.cumsum([episode.steps for episode in episodes])
    for flag in typical.of(*FLAGS):
        at = 0
        for piece in pieces([episode.columns[flag] for episode in episodes if episode.steps]):
            rows, at = at + np.flatnonzero(piece), at + len(piece)
            owners = np.searchsorted(stops, rows, "right")
            if (
                flag == "terminated"
                and typical.lacks_last_obs
                and (rows == stops[owners] - 1).any()
            ):
                collection.findings.note(
                    "terminated is set on last steps, which only next_obs=False samples"
                )
            for owner in np.unique(owners[rows < stops[owners] - 1]):
                collection.findings.note(
                    f"{flag} is set before the last step", episodes[owner].name
                )
