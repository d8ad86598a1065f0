"""Parses and checks a mapping's TOML. docs/mappings.md describes its keys."""

import re
import tomllib
from pathlib import Path
from typing import Any

from obsbuf._contract.tree import MAX_DEPTH
from obsbuf._datasets.errors import DemoError, listed, shown
from obsbuf._datasets.options import FileName
from obsbuf._datasets.roles import ROLES, SCALARS
from obsbuf._datasets.text_files import read_text
from obsbuf._errors import brief
from obsbuf._steps.columns import FLAGS

Table = dict[str, Any]

NESTS = ("obs", "next_obs", "action", "extras")
CUTS = ("ends", "starts", "offsets", "lengths", "ids")
SKIPS = ("skip_first", "skip_last")
NUMBER = "{n}"  # in a path, each episode's number
QUESTION = "EDIT:"  # starts a line of a draft. It is not TOML, so no reader can pass over it.
_FRAMES = ("encoded", "jpeg")  # two names for one list
KEYS = ("episodes", "stacked", *CUTS, *ROLES, "success", "task", *SKIPS, *_FRAMES)
_NEVER_OBSERVED = ("episodes", "reward", *FLAGS)


def load(path: FileName) -> Table:
    text = read_text(Path(path))
    try:
        return parse(text)
    except DemoError as error:
        raise DemoError(f"{shown(Path(path))}: {error}") from None


def parse(text: str) -> Table:
    """The table, in which `encoded` and the skips are always lists."""
    table = _toml(text)
    if unknown := [key for key in table if key not in KEYS]:
        raise DemoError(f"unknown key {listed(unknown)}. Choose from: {', '.join(KEYS)}.")
    if "action" not in table:
        raise DemoError('it names no actions. Add action = "...", above any [table].')
    if len(cuts := [key for key in CUTS if key in table]) > 1:
        raise DemoError(f"give `{cuts[0]}` or `{cuts[1]}`, not both.")
    for key, value in table.items():
        _check_key(key, value, table)
    if table.get("stacked") and cuts and cuts[0] not in ("lengths", "ends"):
        raise DemoError(f"stacked episodes take `lengths` or `ends`, and not `{cuts[0]}`.")
    if keys := [key for key in strays(table, "obs") if key in _NEVER_OBSERVED]:
        raise DemoError(f"{keys[0]} is inside [obs]. Move it above that line, or rename it.")
    table["encoded"] = [name for key in _FRAMES for name in _as_list(table.get(key, []))]
    return table | {key: _as_list(table.get(key, [])) for key in SKIPS}


def strays(table: Table, nest: str) -> list[str]:
    """Keys of a mapping that ended up in a table, as every line below `[obs]` does in TOML."""
    inside = table[nest] if isinstance(table.get(nest), dict) else ()
    return [key for key in KEYS if key in inside and not table.get(key)]


def _toml(text: str) -> Table:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:  # a very long integer is a bare ValueError
        place = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else ""
        if place and line.lstrip().startswith(QUESTION):
            fix = "Settle it in the mapping, then delete that line"
            question = shown(line.strip().removeprefix(QUESTION).strip())
            raise DemoError(f"line {place[1]} is an open question. {fix}: {question}") from None
        found = f" That line is {brief(line)}." if line else ""  # which shows invisible signs
        raise DemoError(f"not valid TOML ({error}).{found}") from None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _check_key(key: str, value: Any, table: Table) -> None:
    if key == "stacked":
        if not isinstance(value, bool):
            raise DemoError(f"stacked: expected true or false, found {brief(value)}.")
    elif key in SKIPS:
        roles = [role for role in ("obs", "next_obs", "action", *SCALARS) if role in table]
        if odd := [role for role in _as_list(value) if role not in roles]:
            raise DemoError(f"{key}: expected a list of some of {roles}, found {brief(odd[0])}.")
    elif key == "task" and isinstance(value, dict):
        if [*value] != ["text"] or not isinstance(value["text"], str):
            raise DemoError(f'task: expected a path or {{ text = "..." }}, found {brief(value)}.')
    elif key in NESTS:
        _check_nest(key, value, MAX_DEPTH - 1)
    else:
        for name in _as_list(value) if key in _FRAMES else [value]:
            _check_path(key, name)


def _check_nest(key: str, value: Any, levels: int) -> None:
    if isinstance(value, dict) and value and levels:
        for name, child in value.items():
            if not name or "/" in name:
                raise DemoError(f"{shown(key)}: a key cannot be {brief(name)}; nest with dots.")
            _check_nest(f"{key}.{name}", child, levels - 1)
    else:
        for name in value if isinstance(value, list) and value and key != "extras" else [value]:
            _check_path(key, name)


def _check_path(key: str, value: Any) -> None:
    if not isinstance(value, str) or not value.strip():
        raise DemoError(f"{shown(key)}: expected a path in quotes, found {brief(value)}.")
