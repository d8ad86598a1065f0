"""Finds whether each episode of an unknown file has arrays of its own, and which."""

import glob
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from obsbuf._datasets.columns import Column
from obsbuf._datasets.containers.base import Group, natural
from obsbuf._datasets.errors import listed
from obsbuf._datasets.layouts.draft_names import EPISODE, guess, words
from obsbuf._datasets.layouts.mapping import matches
from obsbuf._datasets.layouts.mapping_file import NUMBER

Entries = dict[str, Any]


@dataclass
class Division:
    """A file's entries, by the paths that a mapping would give them."""

    episodes: list[Entries]
    outside: Entries = field(default_factory=dict)
    pattern: str | None = None  # of the groups
    first: str = ""  # the name of the first of them
    is_divided: bool = False
    questions: list[str] = field(default_factory=list)


def divide(root: Group, entries: Entries) -> Division:
    """Episodes repeat the actions. Other numbered things, such as bodies or cameras, do not."""
    columns = [name for name, node in entries.items() if isinstance(node, Column)]
    guesses = {name: guess(name, is_scalar=False) for name in columns}
    actions = [name for name, each in guesses.items() if each.kind == "action"]
    actions = [name for name in actions if guesses[name].is_plain] or actions
    named = [name for name in columns if EPISODE & {*words(name.rpartition("/")[0])}]
    anchors = actions or named
    grouped, numbered = _by_group(root, entries, anchors), _by_number(entries, anchors)
    found = [each for each in (grouped, numbered) if each]
    return min(found, key=lambda each: len(each.outside), default=Division([entries]))


def _by_group(root: Group, entries: Entries, anchors: list[str]) -> Division | None:
    folders = defaultdict(list)  # for each depth and path below it, the groups that have it
    for name in anchors:
        parts = name.split("/")
        for depth in range(1, len(parts)):
            if guess(parts[depth - 1], is_scalar=False).kind in ("action", "obs"):
                break
            folders[depth, "/".join(parts[depth:])].append(parts[:depth])
    if not folders:
        return None

    def rank(key: tuple[int, str]) -> tuple[int, bool, int]:
        return len(folders[key]), _is_episode(folders[key][0][key[0] - 1]), -key[0]

    depth, anchor = max(folders, key=rank)
    paths = folders[depth, anchor]
    if len(paths) == 1 and not _is_episode(paths[0][-1]):
        return None
    pattern = "/".join(_wildcard({path[i] for path in paths}) for i in range(depth))
    episodes: dict[str, Entries] = {name: {} for name in matches(root, pattern)}
    division = Division(
        [*episodes.values()], pattern=pattern, first=next(iter(episodes)), is_divided=True
    )
    for name, node in entries.items():
        *above, inner = name.split("/", depth)
        if (group := "/".join(above)) in episodes:
            episodes[group][inner] = node
        elif name not in episodes:
            division.outside[name] = node
    _ask_if_episodes(division, ["/".join(path) for path in paths], anchor)
    return division


def _by_number(entries: Entries, anchors: list[str]) -> Division | None:
    found = defaultdict(list)
    for name in anchors:
        for template, number in _templates(name):
            found[template].append(number)
    anchor = max(found, key=lambda template: len(found[template]), default="")
    if len(numbers := found[anchor]) < 2:
        return None
    episodes: dict[str, Entries] = {number: {} for number in sorted(numbers, key=natural)}
    owners = defaultdict(set)
    for name in entries:
        for template, number in _templates(name):
            owners[template].add(number)
    division = Division([*episodes.values()], is_divided=True)
    for name, node in entries.items():
        fitting = [pair for pair in _templates(name) if pair[1] in episodes]
        if fitting:
            template, number = max(fitting, key=lambda p: _overlap(owners[p[0]], episodes))
            episodes[number][template] = node
        else:
            division.outside[name] = node
    _ask_if_episodes(division, [anchor.replace(NUMBER, number) for number in episodes], anchor)
    return division


def _overlap(numbers: set[str], episodes: dict[str, Entries]) -> int:
    return -abs(len(numbers) - len(episodes))


def _templates(name: str) -> list[tuple[str, str]]:
    numbers = re.finditer("[0-9]+", name)
    return [(name[: each.start()] + NUMBER + name[each.end() :], each[0]) for each in numbers]


def _wildcard(names: set[str]) -> str:
    stems = {re.sub("[0-9].*", "[0-9]*", glob.escape(name), flags=re.S) for name in names}
    if len(names) == 1 and not _is_episode(name := min(names)):
        return glob.escape(name)
    return stems.pop() if len(stems) == 1 else "*"


def _is_episode(name: str) -> bool:
    return bool(EPISODE & {*words(name)} and re.search("[0-9]", name))


def _ask_if_episodes(division: Division, names: list[str], anchor: str) -> None:
    """Robots, envs and an action's parts are numbered too, but all have the same rows."""
    rows = {each[anchor].rows for each in division.episodes if anchor in each}
    stems = {re.sub("[0-9]+", "", name.rpartition("/")[2]) for name in names}
    is_named = all(EPISODE & {*words(name)} for name in names) and len(stems) == 1
    is_bare = all(
        not words(stem) or guess(stem, is_scalar=False).kind == "action" for stem in stems
    )
    above = {word for name in names for word in words(name.rpartition("/")[2])}
    if is_named and (above & EPISODE or is_bare):
        return
    if not (is_bare and len(rows) > 1):
        others = "and not robots, envs, splits or parts of one action"
        division.questions.append(f"Are {listed(names, 3)} episodes, {others}?")
