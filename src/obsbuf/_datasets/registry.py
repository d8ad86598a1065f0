"""The readers that other packages add, with `Demos.register` or an entry point."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

Reader = Callable[[Any], Iterable[Mapping[str, Any]] | None]
READERS: dict[str, Reader] = {}


@dataclass(frozen=True)
class PathReader:
    """Marks a reader that is given a `Path`, and not an open HDF5 file."""

    reader: Reader

    def __call__(self, path: Any) -> Iterable[Mapping[str, Any]] | None:
        return self.reader(path)


def readers(*, of_paths: bool) -> dict[str, Reader]:
    every = _installed() | READERS
    return {name: each for name, each in every.items() if isinstance(each, PathReader) == of_paths}


@functools.cache
def _installed() -> dict[str, Reader]:
    from importlib.metadata import entry_points

    found = {point.name: point.load() for point in entry_points(group="obsbuf.demo_formats")}
    return found | {p.name: PathReader(p.load()) for p in entry_points(group="obsbuf.demo_paths")}
