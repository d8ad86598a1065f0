"""Writes obsbuf's own file: each field's episodes end to end, and an index."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from obsbuf._datasets.collection import Collection
from obsbuf._datasets.columns import InMemory
from obsbuf._datasets.layouts.native import FORMAT, VERSION
from obsbuf._datasets.writers.hdf5 import Output, as_json, stored_names, writing
from obsbuf._memory.packing import Array, Spec


def write(collection: Collection, output: Output) -> None:
    episodes = collection.episodes
    names = stored_names(collection)
    header = {
        "schemas": collection.schemas_as_json(),
        "columns": names,
        "conventions": collection.conventions,
        "metadata": collection.metadata,
        "episodes": [
            {"name": e.name, "success": e.succeeded(), "splits": e.splits, "task": e.task}
            | {"source": e.source}
            for e in episodes
        ],
    }
    counts = np.full((len(episodes), len(names) + 1), -1, np.int64)

    def metadata() -> Iterator[Array]:
        for row, episode in zip(counts, episodes, strict=True):
            row[-1] = len(text := _as_bytes(episode.metadata()))
            yield text

    with writing(output.path, output, collection) as writer:
        writer.file.attrs.update(format=np.bytes_(FORMAT), version=VERSION)
        for number, (path, name) in enumerate(names.items()):
            columns = [episode.columns.get(path) for episode in episodes]
            counts[:, number] = [column.rows if column else -1 for column in columns]
            writer.write(name, [column for column in columns if column])
        writer.stream("index/metadata", Spec((), np.dtype(np.uint8)), metadata(), None)
        writer.write("index/rows", [InMemory(counts)])
        writer.write("index/header", [InMemory(_as_bytes(header))])


def _as_bytes(value: Any) -> Array:
    return np.frombuffer(as_json(value).encode(), np.uint8)
