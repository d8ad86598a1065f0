"""Any other layout, named in a TOML file. docs/demo-formats.md describes it."""

import fnmatch
import glob
import itertools
import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from obsbuf._contract.tree import MAX_DEPTH, join
from obsbuf._demos.collection import FLAGS, ROLES, Collection, entry_counter, per_step
from obsbuf._demos.columns import Column
from obsbuf._demos.errors import DemoError, listed, shown
from obsbuf._demos.files import read_text
from obsbuf._demos.formats.common import MAX_EPISODES, add_end_to_end, lazy_attributes
from obsbuf._demos.jpeg import Jpeg, holds_bytes
from obsbuf._demos.options import FileName
from obsbuf._demos.outline import Group, natural
from obsbuf._errors import brief

_NESTS = ("obs", "next_obs", "action", "extras")
_KEYS = ("episodes", *ROLES, "success", "ends", "jpeg")
_SHOWN = 30
_GUESSES = {
    "action": r"act|ctrl|control|command|^u$",
    "reward": r"rew|^r$",
    "terminated": r"termina|done",
    "truncated": r"trunc|timeout",
}


def read(root: Group, into: Collection, path: FileName) -> None:
    table = _parse(Path(path))
    into.metadata = root.attributes()
    if "episodes" not in table:
        parts, success = _parts(root, table, into)
        ends = [_column(root, table["ends"])] if "ends" in table else []
        if ends or "max_steps" in into.options or any(flag in table for flag in FLAGS):
            columns = into.flatten(parts | {"extras": {**parts["extras"], "success": success}})
            ends = [per_step("truncated", end) for end in ends]
            add_end_to_end(into, columns, ends or [columns[f] for f in FLAGS if f in columns])
            for episode in into.episodes:
                episode.success = episode.columns.get("extras/success")
        else:
            into.add(into.file, parts, success=success)
        return
    if not (names := _matches(root, table["episodes"])):
        raise DemoError(f"episodes: no group matches {brief(table['episodes'])}. {_contents(root)}")
    for name in names:
        with into.attempt(name):
            parts, success = _parts(group := root.find(name), table, into)
            into.add(name, parts, metadata=lazy_attributes(group), success=success)


def _parse(path: Path) -> dict[str, Any]:
    def refusal(text: str) -> DemoError:
        return DemoError(f"{shown(path)}: {text}")

    def check(key: str, value: Any, levels: int) -> None:
        if isinstance(value, dict) and value and levels:
            for name, child in value.items():
                if not name or "/" in name:
                    raise refusal(f"{shown(key)}: a key cannot be {brief(name)}; nest with dots.")
                check(f"{key}.{name}", child, levels - 1)
        elif not isinstance(value, str) or not value.strip():
            raise refusal(f"{shown(key)}: expected a path in quotes, found {brief(value)}.")

    text = read_text(path)
    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise refusal(f"not valid TOML ({error}).") from None
    if unknown := [key for key in table if key not in _KEYS]:
        raise refusal(f"unknown key {listed(unknown)}. Choose from: {', '.join(_KEYS)}.")
    if "action" not in table:
        raise refusal('it names no actions. Add action = "...", above any [table].')
    if "episodes" in table and "ends" in table:
        raise refusal("give `episodes` for groups or `ends` for a flag, not both.")
    table["jpeg"] = jpeg if isinstance(jpeg := table.get("jpeg", []), list) else [jpeg]
    for key, value in table.items():
        for each in value if key == "jpeg" else [value]:
            check(key, each, MAX_DEPTH - 1 if key in _NESTS else 0)
    inside = table["obs"] if isinstance(table.get("obs"), dict) else ()
    if misplaced := [
        key for key in ("episodes", "reward", *FLAGS) if key in inside and key not in table
    ]:
        raise refusal(f"{misplaced[0]} is inside [obs]. Move it above that line, or rename it.")
    return table


def _matches(root: Group, pattern: str) -> list[str]:
    found = [""]
    for part in filter(None, pattern.split("/")):
        deeper = (
            join(name, key)
            for name in found
            for key, node in (root.find(name) or {}).items()
            if isinstance(node, Group | DemoError) and fnmatch.fnmatchcase(key, part)
        )
        if len(found := list(itertools.islice(deeper, MAX_EPISODES + 1))) > MAX_EPISODES:
            raise DemoError(f"episodes: more than {MAX_EPISODES:,} groups match.")
    return sorted(found, key=natural)


def _parts(group: Group, table: dict[str, Any], into: Collection) -> tuple[dict[str, Any], Any]:
    frames, count = {}, entry_counter()
    for name in table["jpeg"]:
        if not holds_bytes(node := _entry(group, name)):
            raise DemoError(f"jpeg: {shown(name)} does not hold a string of bytes in each row.")
        frames[node] = Jpeg(node, into.option("jpeg_order", "rgb"))

    def resolve(value: Any) -> Any:
        count()
        node = _entry(group, value) if isinstance(value, str) else value
        if isinstance(node, dict) and (frames or not isinstance(node, Group)):
            return {key: resolve(child) for key, child in node.items()}
        return frames.get(node, node) if holds_bytes(node) else node

    parts = {role: resolve(table[role]) for role in ROLES if role in table}
    if not isinstance(parts.setdefault("extras", {}), dict):
        parts["extras"] = {table["extras"].rpartition("/")[2]: parts["extras"]}
    return parts, _column(group, table["success"]) if "success" in table else None


def _entry(group: Group, name: str) -> Column | Group:
    if isinstance(node := group.find(name), Column | Group):
        return node
    found = "is not there" if node is None else f"is {node.kind}"
    raise DemoError(f"the mapping names {shown(name)}, which {found}. {_contents(group)}")


def _column(group: Group, name: str) -> Column:
    if isinstance(node := _entry(group, name), Group):
        raise DemoError(f"the mapping names {shown(name)}, which is a group and not a dataset.")
    return node


def _leaves(group: Group, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, node in group.items():
        if isinstance(node, Group) and node:
            yield from _leaves(node, join(prefix, key))
        else:
            yield join(prefix, key), node


def _contents(group: Group) -> str:
    lines = [f"{shown(group.name or group.place.path.name)} holds:"]
    for name, node in itertools.islice(_leaves(group), _SHOWN + 1):
        kind = "an empty group" if isinstance(node, Group) else getattr(node, "kind", node)
        if isinstance(node, Column):
            kind = f"{(node.rows, *node.item.shape)} {node.item.dtype}"
        lines.append(f"  {shown(name)}  {kind}" if len(lines) <= _SHOWN else "  ...")
    return "\n".join(lines) + "\n"


def unknown_layout(root: Group) -> DemoError:
    """Says what the file holds, and drafts a mapping for it."""
    leaves = list(itertools.islice(_leaves(root), 4096))
    if faults := [node for _, node in leaves if isinstance(node, DemoError)]:
        return faults[0]
    if not root:
        cause = "A recorder makes its file before the first episode."
        return DemoError(f"{shown(root.place.path)} is empty: it holds no episodes. {cause}")
    lines, group = [], root
    if numbered := next(
        (m for name, _ in leaves if (m := re.match(r"(.*?)[0-9]+(?=/)", name))), None
    ):
        lines.append(f"episodes = {_quoted(glob.escape(numbered[1]) + '[0-9]*')}")
        group = root.find(numbered[0])
    names = [n for n, node in itertools.islice(_leaves(group), _SHOWN) if isinstance(node, Column)]
    for role, pattern in _GUESSES.items():
        guess = next((n for n in names if re.search(pattern, n.rpartition("/")[2], re.I)), None)
        names = [name for name in names if name != guess]
        lines.append(
            f"{'' if guess or role == 'action' else '# '}{role} = {_quoted(guess or '...')}"
        )
    lines += ["[obs]", *(f"{_quoted(n.replace('/', '_'))} = {_quoted(n)}" for n in names)]
    return DemoError(
        f"{shown(root.place.path)} has an unknown layout. {_contents(root)}"
        'Name its datasets in a TOML file, and pass mapping="map.toml" (--mapping map.toml).'
        " A mapping to start from:\n" + "\n".join(f"  {line}" for line in lines)
    )


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=not name.isprintable())
