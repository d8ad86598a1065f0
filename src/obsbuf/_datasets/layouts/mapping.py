"""Any other layout, named in a TOML file. docs/demo-formats.md describes it."""

import fnmatch
import itertools
import re
import tomllib
from pathlib import Path
from typing import Any

from obsbuf._contract.tree import MAX_DEPTH, join
from obsbuf._datasets.columns import Column
from obsbuf._datasets.containers.base import Group, natural
from obsbuf._datasets.encoded import EncodedFrames, holds_bytes
from obsbuf._datasets.errors import DemoError, listed, shown
from obsbuf._datasets.layouts.builder import Builder, entry_counter
from obsbuf._datasets.layouts.flat import MAX_EPISODES, add_flagged
from obsbuf._datasets.layouts.unknown import contents
from obsbuf._datasets.options import FileName
from obsbuf._datasets.roles import ROLES, per_step
from obsbuf._datasets.text_files import read_text
from obsbuf._errors import brief
from obsbuf._steps.columns import FLAGS

_NESTS = ("obs", "next_obs", "action", "extras")
_KEYS = ("episodes", *ROLES, "success", "ends", "jpeg")
_NEVER_OBSERVED = ("episodes", "reward", *FLAGS)


def read(root: Group, into: Builder, path: FileName) -> None:
    table = _parse(Path(path))
    for nest in _NESTS:
        if keys := _strays(table, nest):
            into.note(f"read as part of {nest}; if it is not, move it above [{nest}]", *keys)
    into.result.metadata = root.attributes()
    if "episodes" not in table:
        _read_flat(root, table, into)
        return
    if not (names := _matches(root, table["episodes"])):
        raise DemoError(f"episodes: no group matches {brief(table['episodes'])}. {contents(root)}")
    for name in names:
        with into.attempt(name):
            parts, success = _parts(group := root.find(name), table, into)
            into.add(name, parts, metadata=group.lazy_attributes(), success=success)


def _read_flat(root: Group, table: dict[str, Any], into: Builder) -> None:
    parts, success = _parts(root, table, into)
    if not (table.keys() & {"ends", *FLAGS} or "max_steps" in into.options):
        into.add(into.file, parts, success=success)
        return
    extras = {**parts["extras"]}
    extras.setdefault("success", success)
    columns = into.flatten(parts | {"extras": extras})
    flags = [columns[flag] for flag in FLAGS if flag in columns]
    if "ends" in table:
        flags = [per_step("truncated", _column(root, table["ends"]))]
    add_flagged(into, columns, flags)
    if success and success.rows == into.result.steps:
        start = 0
        for episode in into.result.episodes:
            episode.success = success.part(start, start + episode.steps)
            start += episode.steps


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
    except (ValueError, RecursionError) as error:  # a very long integer is a bare ValueError
        place = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else ""
        found = f" That line is {brief(line)}." if line else ""  # which shows invisible signs
        raise refusal(f"not valid TOML ({error}).{found}") from None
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
    if keys := [key for key in _strays(table, "obs") if key in _NEVER_OBSERVED]:
        raise refusal(f"{keys[0]} is inside [obs]. Move it above that line, or rename it.")
    return table


def _strays(table: dict[str, Any], nest: str) -> list[str]:
    """Keys of a mapping that ended up in a table, as every line below `[obs]` does in TOML."""
    inside = table[nest] if isinstance(table.get(nest), dict) else ()
    return [key for key in _KEYS if key in inside and not table.get(key)]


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


def _parts(group: Group, table: dict[str, Any], into: Builder) -> tuple[dict[str, Any], Any]:
    frames, unread, count = {}, {}, entry_counter()
    for name in table["jpeg"]:
        if not holds_bytes(node := _entry(group, name)):
            raise DemoError(f"jpeg: {shown(name)} does not hold a string of bytes in each row.")
        frames[node], unread[node] = EncodedFrames(node, into.option("jpeg_order", "rgb")), name

    def resolve(value: Any) -> Any:
        count()
        node = _entry(group, value) if isinstance(value, str) else value
        if isinstance(value, str) and isinstance(node, Group) and not node:
            into.note("left out, as it is an empty group", value)
        if isinstance(node, dict) and (frames or not isinstance(node, Group)):
            return {key: resolve(child) for key, child in node.items()}
        if not holds_bytes(node):
            return node
        unread.pop(node, None)
        return frames.get(node, node)

    parts = {role: resolve(table[role]) for role in ROLES if role in table}
    if unread:
        into.note("left out, as only jpeg names it; name it in obs too", *unread.values())
    if not into.flatten({"action": parts["action"]}):
        name = brief(table["action"])
        raise DemoError(f"the mapping names {name}, which holds no numbers. {contents(group)}")
    if not isinstance(parts.setdefault("extras", {}), dict):
        parts["extras"] = {table["extras"].rpartition("/")[2]: parts["extras"]}
    return parts, _column(group, table["success"]) if "success" in table else None


def _entry(group: Group, name: str) -> Column | Group:
    if isinstance(node := group.find(name), Column | Group):
        return node
    found = "is not there" if node is None else f"is {node.kind}"
    # An accent has two spellings that look alike, so the list could seem to hold this very name.
    spelt = "" if name.isascii() else f" (spelt {shown(ascii(name))})"
    raise DemoError(f"the mapping names {shown(name)}{spelt}, which {found}. {contents(group)}")


def _column(group: Group, name: str) -> Column:
    if isinstance(node := _entry(group, name), Group):
        raise DemoError(f"the mapping names {shown(name)}, which is a group and not a dataset.")
    return node
