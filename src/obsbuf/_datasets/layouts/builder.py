"""What a layout adds the episodes of one file to."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from obsbuf._contract.tree import MAX_FIELDS, join
from obsbuf._datasets.collection import Collection
from obsbuf._datasets.columns import Column
from obsbuf._datasets.errors import DemoError
from obsbuf._datasets.findings import Fault
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._datasets.options import Options
from obsbuf._datasets.roles import SCALARS, Columns, per_step, role_of


class Builder:
    def __init__(self, file: str, options: Options) -> None:
        self.file, self.options, self.result = file, options, Collection(file=file)
        self.findings, self.note = self.result.findings, self.result.findings.note

    def option(self, name: str, default: Any = None) -> Any:
        """For options that only some files have a use for."""
        self.findings.used.add(name)
        return self.options.get(name, default)

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """A `DemoError` in the block marks one episode as bad."""
        try:
            yield
        except DemoError as error:
            self.findings.faults.append(Fault(LazyEpisode(self.file, name, {}).title, str(error)))

    def add(self, name: str, parts: Mapping[str, Any], **details: Any) -> LazyEpisode:
        """Add an episode, given a column or a nest of them for each role that it has."""
        episode = LazyEpisode(self.file, name, self.flatten(parts), **details)
        self.result.episodes.append(episode)
        return episode

    def flatten(self, parts: Mapping[str, Any]) -> Columns:
        columns: Columns = {}
        count = entry_counter()

        def visit(node: Any, path: str) -> None:
            count()
            if isinstance(node, DemoError):
                raise DemoError(*node.args)
            if type(node) is tuple:
                self.result.tuples.add(path)
                node = dict(enumerate(node))
            if isinstance(node, Mapping):
                for key, child in node.items():
                    visit(child, join(path, str(key)))
            elif isinstance(node, Column) and node.item.dtype != object:
                columns[_shared(path)] = per_step(path, node) if role_of(path) in SCALARS else node
            elif node is not None:
                kind = getattr(node, "kind", "bytes of varying length")
                self.note(f"left out, as it is {kind}", path)

        visit(parts, "")
        return columns


_shared = functools.lru_cache(MAX_FIELDS)(str)  # one copy of a path for all episodes


def entry_counter() -> Callable[[], None]:
    """To call for each entry of an episode. Links can give a small file any number of them."""
    counter = itertools.count(1)

    def count() -> None:
        if next(counter) > MAX_FIELDS:
            raise DemoError(f"it has more than {MAX_FIELDS:,} entries.")

    return count
