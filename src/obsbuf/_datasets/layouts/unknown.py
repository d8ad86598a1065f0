"""Explains a layout that no reader knows, with a mapping to start from."""

import itertools

from obsbuf._datasets.containers.base import Group
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.layouts.draft import draft
from obsbuf._datasets.layouts.listing import contents, leaves

_MAX_ENTRIES = 100_000


def unknown_layout(root: Group) -> DemoError:
    entries = dict(itertools.islice(leaves(root), _MAX_ENTRIES))
    if faults := [node for node in entries.values() if isinstance(node, DemoError)]:
        return faults[0]
    if not root:
        cause = "A recorder makes its file before the first episode."
        return DemoError(f"{shown(root.container.path)} is empty: it holds no episodes. {cause}")
    lines = draft(root, entries, is_whole=len(entries) < _MAX_ENTRIES)
    return DemoError(
        f"{shown(root.container.path)} has an unknown layout. {contents(root)}"
        'Name its datasets in a TOML file, and pass mapping="map.toml" (--mapping map.toml).'
        " A mapping to start from:\n" + "\n".join(f"  {line}" for line in lines)
    )
