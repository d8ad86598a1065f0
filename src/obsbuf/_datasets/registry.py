"""The readers that other packages add, with `Demos.register` or an entry point."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

Reader = Callable[[Any], Iterable[Mapping[str, Any]] | None]
READERS: dict[str, Reader] = {}


@functools.cache
def installed_readers() -> dict[str, Reader]:
    from importlib.metadata import entry_points

    return {point.name: point.load() for point in entry_points(group="obsbuf.demo_formats")}
