"""Writes obsbuf's own file: each field's episodes end to end, and an index."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from obsbuf._contract import serial
from obsbuf._contract.tree import fields_of, join
from obsbuf._demos.collection import Collection, Columns, inferred, nested
from obsbuf._demos.columns import Held
from obsbuf._demos.formats.native import FORMAT, VERSION
from obsbuf._demos.writing import Output, as_json, writing
from obsbuf._files.names import dataset_names
from obsbuf._memory.packing import Array, Spec


def write(collection: Collection, output: Output) -> None:
    episodes = collection.episodes
    examples = {path: column for episode in episodes for path, column in episode.columns.items()}
    names = stored_names(collection, examples)
    trees = {role: collection.tree(role) for role in ("obs", "action")}
    header = {
        "schemas": {role: json.loads(serial.dumps(tree)) for role, tree in trees.items() if tree},
        "columns": names,
        "conventions": collection.conventions,
        "metadata": collection.metadata,
        "episodes": [
            {"name": e.name, "success": e.succeeded(), "splits": e.splits} for e in episodes
        ],
    }
    counts = np.full((len(episodes), len(names) + 1), -1, np.int64)

    def metadata() -> Iterator[Array]:
        for row, episode in zip(counts, episodes, strict=True):
            row[-1] = len(text := _as_bytes(episode.metadata()))
            yield text

    every = (column for episode in episodes for column in episode.columns.values())
    with writing(output.path, output, every) as writer:
        writer.file.attrs.update(format=np.bytes_(FORMAT), version=VERSION)
        for number, (path, name) in enumerate(names.items()):
            columns = [episode.columns.get(path) for episode in episodes]
            counts[:, number] = [column.rows if column else -1 for column in columns]
            writer.write(name, [column for column in columns if column])
        writer.stream("index/metadata", Spec((), np.dtype(np.uint8)), metadata(), None)
        writer.write("index/rows", [Held(counts)])
        writer.write("index/header", [Held(_as_bytes(header))])


def stored_names(collection: Collection, columns: Columns) -> dict[str, str]:
    """For each path, a name that HDF5 does not misread."""
    names: dict[str, str] = {}
    for role in dict.fromkeys(path.partition("/")[0] for path in columns):
        tree = None if role == "extras" else collection.tree(role.removeprefix("next_"))
        tree = tree or inferred(
            nested({p: c for p, c in columns.items() if p.partition("/")[0] == role})[role]
        )
        paths = (join(role, path) for path in fields_of(tree))
        names.update(zip(paths, dataset_names(tree, role), strict=True))
    return names


def _as_bytes(value: Any) -> Array:
    return np.frombuffer(as_json(value).encode(), np.uint8)
