"""Lists what a file holds."""

import itertools
from collections.abc import Iterator
from typing import Any

from obsbuf._contract.tree import join
from obsbuf._datasets.columns import Column
from obsbuf._datasets.containers.base import Group
from obsbuf._datasets.errors import shown

_SHOWN = 30


def leaves(group: Group, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Links can make these any number, so take only so many."""
    for key, node in group.items():
        if isinstance(node, Group) and node:
            yield from leaves(node, join(prefix, key))
        else:
            yield join(prefix, key), node


def described(node: Any) -> str:
    if isinstance(node, Column):
        return f"{(node.rows, *node.item.shape)} {node.item.dtype}"
    return "an empty group" if isinstance(node, Group) else str(getattr(node, "kind", node))


def contents(group: Group) -> str:
    lines = [f"{shown(group.name or group.container.path.name)} holds:"]
    for name, node in itertools.islice(leaves(group), _SHOWN + 1):
        lines.append(f"  {shown(name)}  {described(node)}" if len(lines) <= _SHOWN else "  ...")
    return "\n".join(lines) + "\n"
