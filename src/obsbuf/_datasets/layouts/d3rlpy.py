"""d3rlpy 2's `dump`: `KEY_N` for each key in `columns`, and `KEY_N_I` for the items of a tuple."""

import itertools
import re
from typing import Any

from obsbuf._datasets.columns import LastFlag
from obsbuf._datasets.containers.base import Group, NonColumn, natural
from obsbuf._datasets.errors import DemoError
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.layouts.groups import by_role, check_count

_NAMES = {"obs": "observations", "action": "actions", "reward": "rewards"}


def detect(root: Group) -> str | None:
    is_dump = "num_episodes" in root and {*_NAMES.values(), "terminated"} <= {*_keys(root)}
    return "d3rlpy" if is_dump else None


def read(root: Group, into: Builder) -> None:
    keys = _keys(root)
    found = (re.fullmatch(r"(?:observations|actions)_([0-9]+)(_0)?", key) for key in root)
    numbers = sorted({match[1] for match in found if match}, key=natural)
    into.result.metadata = root.attributes() | {"version": _value(root, "version")}
    for number in numbers:
        with into.attempt(name := f"episode_{number}"):
            entries = {k: _entry(root, f"{k}_{number}") for k in keys if k != "terminated"}
            if (terminated := _value(root, f"terminated_{number}")) not in (0, 1):
                raise DemoError(f"terminated_{number} is missing, or is neither true nor false.")
            episode = into.add(name, by_role(entries, _NAMES))
            episode.columns["terminated"] = LastFlag(episode.steps, bool(terminated))
            episode.columns["truncated"] = LastFlag(episode.steps, not terminated)
    check_count(into, "num_episodes", _value(root, "num_episodes"), len(numbers))


def _keys(root: Group) -> list[str]:
    keys = _value(root, "columns")
    return [key for key in keys if isinstance(key, str)] if isinstance(keys, list) else []


def _value(root: Group, name: str) -> Any:
    return node.value() if isinstance(node := root.get(name), NonColumn) else None


def _entry(root: Group, name: str) -> Any:
    if name in root:
        return root.find(name)
    names = itertools.takewhile(root.__contains__, (f"{name}_{i}" for i in itertools.count()))
    return tuple(map(root.find, names)) or None
