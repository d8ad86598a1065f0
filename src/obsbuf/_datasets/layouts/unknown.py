"""Explains a layout that no reader knows, and drafts a mapping for it."""

import glob
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from obsbuf._contract.tree import join
from obsbuf._datasets.columns import Column
from obsbuf._datasets.containers.base import Group
from obsbuf._datasets.errors import DemoError, shown

_SHOWN = 30
_GUESSES = {
    "action": r"act|ctrl|control|command|^u$",
    "reward": r"rew|^r$",
    "terminated": r"termina|done",
    "truncated": r"trunc|timeout",
}


def _leaves(group: Group, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, node in group.items():
        if isinstance(node, Group) and node:
            yield from _leaves(node, join(prefix, key))
        else:
            yield join(prefix, key), node


def contents(group: Group) -> str:
    lines = [f"{shown(group.name or group.container.path.name)} holds:"]
    for name, node in itertools.islice(_leaves(group), _SHOWN + 1):
        kind = "an empty group" if isinstance(node, Group) else getattr(node, "kind", node)
        if isinstance(node, Column):
            kind = f"{(node.rows, *node.item.shape)} {node.item.dtype}"
        lines.append(f"  {shown(name)}  {kind}" if len(lines) <= _SHOWN else "  ...")
    return "\n".join(lines) + "\n"


def unknown_layout(root: Group) -> DemoError:
    leaves = list(itertools.islice(_leaves(root), 4096))
    if faults := [node for _, node in leaves if isinstance(node, DemoError)]:
        return faults[0]
    if not root:
        cause = "A recorder makes its file before the first episode."
        return DemoError(f"{shown(root.container.path)} is empty: it holds no episodes. {cause}")
    lines, group = [], root
    matches = (re.match(r"(.*?)[0-9]+(?=/)", name) for name, _ in leaves)
    if numbered := next(filter(None, matches), None):
        lines.append(f"episodes = {_quoted(glob.escape(numbered[1]) + '[0-9]*')}")
        group = root.find(numbered[0])
    names = [n for n, node in itertools.islice(_leaves(group), _SHOWN) if isinstance(node, Column)]
    for role, pattern in _GUESSES.items():
        guess = next((n for n in names if re.search(pattern, n.rpartition("/")[2], re.I)), None)
        names = [name for name in names if name != guess]
        line = f"{role} = {_quoted(guess or '...')}"
        lines.append(line if guess or role == "action" else f"# {line}")
    lines += ["[obs]", *(f"{_quoted(n.replace('/', '_'))} = {_quoted(n)}" for n in names)]
    return DemoError(
        f"{shown(root.container.path)} has an unknown layout. {contents(root)}"
        'Name its datasets in a TOML file, and pass mapping="map.toml" (--mapping map.toml).'
        " A mapping to start from:\n" + "\n".join(f"  {line}" for line in lines)
    )


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=not name.isprintable())
