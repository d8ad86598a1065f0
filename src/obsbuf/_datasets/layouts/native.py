"""obsbuf's own file, which `writers/native.py` writes. docs/formats.md has the layout."""

import json
from functools import partial
from typing import Any

import numpy as np

from obsbuf._contract.schema import Schema
from obsbuf._contract.tree import fields_of, join
from obsbuf._datasets.columns import Column
from obsbuf._datasets.containers.base import Group
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.layouts.tasks import as_task, episode_task, file_task
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._errors import brief

FORMAT, VERSION = "obsbuf-demos", 1
_MAX_INDEX_BYTES = 1 << 30


def detect(root: Group) -> str | None:
    return "obsbuf" if root.attributes().get("format") == FORMAT else None


def read(root: Group, into: Builder) -> None:
    if (version := root.attributes().get("version")) != VERSION:
        found = f"expected version {VERSION} of obsbuf's format, found {brief(version)}"
        raise root.container.error(f"{found}. If a newer obsbuf wrote it, upgrade.")
    try:
        _read(root, into)
    except DemoError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = f"its index does not fit its data ({error})"
        raise DemoError(f"{shown(root.container.path)} is damaged: {cause}.") from None


def _read(root: Group, into: Builder) -> None:
    header = _json(root.find("index/header"))
    into.result.metadata, into.result.conventions = (
        dict(header["metadata"]),
        dict(header["conventions"]),
    )
    columns = {path: root.find(name) for path, name in header["columns"].items()}
    for role, schema in header["schemas"].items():
        into.result.declared[role] = tree = Schema.from_json(json.dumps(schema))._tree
        for path, field in fields_of(tree).items():
            if columns[join(role, path)].item != (field.shape, field.dtype):
                raise ValueError(f"{shown(join(role, path))} is not {field!r}")

    fallback = file_task(into.result.metadata)
    wholes = [*columns.values(), root.find("index/metadata")]
    counts = _whole(root.find("index/rows"))
    stops = np.cumsum(np.maximum(counts, 0), axis=0)
    if stops[-1:].sum(0).tolist() != [whole.rows for whole in wholes]:
        raise ValueError("the counts of rows differ")
    for entry, lengths, ends in zip(header["episodes"], counts, stops, strict=True):
        *parts, notes = (
            None if length < 0 else whole.part(end - length, end)
            for whole, length, end in zip(wholes, lengths.tolist(), ends.tolist(), strict=True)
        )
        present = {path: part for path, part in zip(columns, parts, strict=True) if part}
        task = as_task(entry["task"]) if "task" in entry else partial(_older_task, notes, fallback)
        details = partial(_json, notes), entry["success"], tuple(entry["splits"]), task
        episode = LazyEpisode(into.file, str(entry["name"]), present, *details)
        episode.source = as_task(entry.get("source"))
        into.result.episodes.append(episode)


def _older_task(metadata: Any, fallback: str | None) -> str | None:
    """For a file whose header has no tasks."""
    return episode_task(_json(metadata)) or fallback


def _whole(column: Column) -> Any:
    if column.rows * column.cost > _MAX_INDEX_BYTES:
        raise ValueError("it is too large")
    return column.whole()


def _json(column: Any) -> dict[str, Any]:
    return dict(json.loads(_whole(column).tobytes()))
