"""Drafts a mapping for an unknown layout.

Every entry gets a line. What names, shapes and a trial leave open becomes a question, and a mapping
is refused while it has one. An array reaches `obs` only if its name says that it is observed.
"""

import itertools
import json
import math
import re
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from obsbuf._contract.tree import MAX_FIELDS
from obsbuf._datasets.columns import Column
from obsbuf._datasets.containers.base import Group, NonColumn
from obsbuf._datasets.encoded import JPEG_START, PNG_START, holds_bytes
from obsbuf._datasets.errors import DemoError, listed, shown
from obsbuf._datasets.layouts import draft_trial
from obsbuf._datasets.layouts.draft_episodes import Entries, divide
from obsbuf._datasets.layouts.draft_names import Guess, guess, present, unnumbered, words
from obsbuf._datasets.layouts.flat import MAX_EPISODES
from obsbuf._datasets.layouts.listing import contents, described, leaves
from obsbuf._datasets.layouts.mapping_file import KEYS, QUESTION
from obsbuf._datasets.options import spelled
from obsbuf._errors import printable

_QUIET = ("aside", "bookkeeping")  # kinds of array that are extras beyond doubt
_MAX_ENTRIES = 100_000
_LONG = 2000  # steps, for one episode
_WIDE = 64  # numbers, for one action: a longer last axis may be time


def unknown_layout(root: Group) -> DemoError:
    """What a file holds that no reader knows, and a mapping to start from."""
    entries = dict(itertools.islice(leaves(root), _MAX_ENTRIES))
    if faults := [node for node in entries.values() if isinstance(node, DemoError)]:
        return faults[0]
    if not root:
        cause = "A recorder makes its file before the first episode."
        return DemoError(f"{shown(root.container.path)} is empty: it holds no episodes. {cause}")
    lines = _draft(root, entries, is_whole=len(entries) < _MAX_ENTRIES)
    return DemoError(
        f"{shown(root.container.path)} has an unknown layout. {contents(root)}"
        'Name its datasets in a TOML file, and pass mapping="map.toml" (--mapping map.toml).'
        " A mapping to start from:\n" + "\n".join(f"  {line}" for line in lines)
    )


def _draft(root: Group, entries: Entries, *, is_whole: bool) -> list[str]:
    """The lines of a mapping for these entries, which are all of the file's if `is_whole`."""
    plan = _Draft(root, entries)
    lines, questions = plan.lines(), plan.questions
    if not is_whole:
        questions.append(f"Only the first {len(entries):,} entries were looked at.")
    elif "action" in plan.keys:
        questions += draft_trial.doubts(root, "\n".join(lines))
    return [f"{QUESTION} {printable(text)}" for text in questions] + lines


class _Draft:
    def __init__(self, root: Group, entries: Entries) -> None:
        division = divide(root, entries)
        self.questions = division.questions
        self.keys: dict[str, Any] = {"episodes": division.pattern} if division.pattern else {}
        self._tables: dict[str, dict[str, str]] = defaultdict(dict)
        self._left_out: dict[str, str] = {}
        self._missed: list[str] = []  # those of them that may matter
        self._is_divided, self._count = division.is_divided, 1
        self._rest = self._shared(division.episodes)  # the entries that have no line yet
        self._is_stacked = False
        action = self._find_actions()
        self._is_stacked = bool(action) and self._find_stacks(action)
        self._shape = _axes(self._rest[action[0]])[: 1 + self._is_stacked] if action else ()
        self._rows = self._shape[-1] if action else 0
        self._name_actions(action)
        self._name_cuts()
        self._name_signals()
        self._name_task(root.find(division.first))
        self._name_arrays()
        for name, node in division.outside.items():
            self._leave_out(name, node, "outside the episodes")
        if self._missed:
            self.questions.append(f"Can {listed(self._missed)} be left out? Each has a line below.")
        if not (self._is_divided or self._is_cut()):
            self._ask_if_one_episode(root.container.path.stem)

    def lines(self) -> list[str]:
        lines = [f"{key} = {_toml(value)}" for key, value in self.keys.items()]
        if "action" not in self.keys and "action" not in self._tables:
            lines.append('action = "..."')
        if not (self._is_divided or self._is_cut()):
            lines.append("# Nothing marks an end, so the file is one episode.")
        if "terminated" in self.keys and "truncated" not in self.keys:
            lines.append(f"# If these ends are time limits, pass {spelled('dones', 'truncated')}.")
        lines += [f"# left out: {shown(name)}, {why}" for name, why in self._left_out.items()]
        for role in ("obs", "next_obs", "extras"):
            if table := self._tables[role]:
                lines += [f"[{role}]", *(f"{_toml(k)} = {_toml(v)}" for k, v in table.items())]
        return lines

    def _shared(self, episodes: list[Entries]) -> Entries:
        """The entries of a usual episode."""
        filled = [each for each in episodes if each] or [{}]
        counts = Counter(name for each in filled for name in each)
        usual = max(filled, key=lambda each: sum(2 * counts[name] - len(filled) for name in each))
        for each in filled:
            for name, node in each.items():
                if name not in usual and name not in self._left_out:
                    self._leave_out(name, node, "in only some episodes")
        if len(usual) > MAX_FIELDS:
            self.questions.append(f"Of {len(usual):,} entries, only {MAX_FIELDS:,} are listed.")
        return dict(list(usual.items())[:MAX_FIELDS])

    def _guess(self, name: str) -> Guess:
        node = self._rest[name]
        return guess(name, is_scalar=math.prod(_axes(node)[1 + self._is_stacked :]) == 1)

    def _named(self, *kinds: str) -> list[str]:
        """The arrays whose names plainly say that they are of these kinds."""
        columns = (name for name, node in self._rest.items() if isinstance(node, Column))
        return [n for n in columns if (each := self._guess(n)).kind in kinds and each.is_plain]

    def _take(self, key: str, name: str) -> None:
        self.keys[key] = name
        del self._rest[name]

    def _surplus(self, name: str) -> int | None:
        """How many more rows than the actions an array has in each episode: 0, 1, or neither."""
        axes = _axes(self._rest[name])[: len(self._shape)]
        more = 1 if self._is_stacked else self._count
        longer = (*self._shape[:-1], self._rows + more)
        return 0 if axes == self._shape else 1 if axes == longer else None

    def _is_cut(self) -> bool:
        cutters = {"stacked", "ends", "starts", "offsets", "lengths", "ids"}
        flags = set() if self._is_divided else {"terminated", "truncated"}
        return bool(self.keys.keys() & (cutters | flags))

    def _ask_if_one_episode(self, file: str) -> None:
        is_buffer = "reward" in self.keys or self._tables["next_obs"] or self._rows > _LONG
        if is_buffer and not {"episode", "ep", "demo", "trial"} & {*words(file)}:
            fix = f"If each has, say, 100 steps, pass {spelled('max_steps', 100)}."
            self.questions.append(f"Are all {self._rows:,} rows one episode? {fix}")

    def _find_actions(self) -> list[str]:
        columns = [name for name, node in self._rest.items() if isinstance(node, Column)]
        likely = [name for name in columns if self._guess(name).kind == "action"]
        plain = self._named("action")
        folders = {name.rpartition("/")[0] for name in plain}
        is_group = len(folders) == 1 and guess(min(folders), is_scalar=False) == Guess("action")
        is_group = is_group and plain == [n for n in self._rest if n.startswith(f"{min(folders)}/")]
        if len(plain) == 1 or is_group:
            return plain
        found = f"It may be {listed(plain or likely)}." if likely else "No name says so."
        self.questions.append(f"Which array is the action? {found} A list of arrays is joined.")
        return (plain or likely)[:1]

    def _name_actions(self, names: list[str]) -> None:
        if names:
            self.keys["action"] = names[0] if len(names) == 1 else names[0].rpartition("/")[0]
        for name in names:
            del self._rest[name]

    def _find_stacks(self, actions: list[str]) -> bool:
        axes = _axes(self._rest[actions[0]])
        lengths = [n for n in self._named("lengths") if _axes(self._rest[n])[0] == axes[0]]
        others = [_axes(self._rest[name]) for name in self._named("obs", "sensor", "reward")]
        is_wide = len(axes) > 1 and axes[1] > 1
        fits = is_wide and all(each[1:2] in ((axes[1],), (axes[1] + 1,)) for each in others)
        has_more = len(axes) > 2 or any(len(each) > 2 for each in others) or self._named("reward")
        if fits and (lengths or has_more):
            self.keys["stacked"], self._count = True, axes[0]
            if lengths:
                self._take("lengths", lengths[0])
            else:
                self.questions.append(
                    f"Are the axes {axes[:2]} episode and time, with no padding? `lengths` or"
                    " `ends` says where padding starts. If each row is a step, remove `stacked`."
                )
            return True
        if len(axes) > 2 or (len(axes) == 2 and axes[1] > max(axes[0], _WIDE)):
            self.questions.append(f"Is each row of {shown(actions[0])}, {axes}, one step's action?")
        return False

    def _name_cuts(self) -> None:
        """For episodes that lie end to end. Each candidate must fit the rows."""
        if self._is_stacked or not self._shape:
            return
        found: dict[str, tuple[str, int]] = {}
        for name in self._named("lengths", "offsets", "ids", "starts", "done"):
            if cut := _as_cut(name, self._guess(name).kind, self._rest[name], self._rows):
                found[name] = cut
        has_flags = [n for n in self._named("terminated", "truncated") if self._surplus(n) == 0]
        if not (found or has_flags or self._is_divided):
            found = self._likely_cut()
        is_done_terminal = not self._named("terminated")
        flags = [n for n in found if self._guess(n).kind == "done" and is_done_terminal]
        if self._is_divided:  # where they only matter if they cut further
            found = {name: cut for name, cut in found.items() if cut[1] > 1 and name not in flags}
        if len({count for _, count in found.values()}) > 1:
            self.questions.append(f"Which of {listed(found)} ends the episodes? They disagree.")
        if cutter := next((name for name in found if name not in flags), None):
            key, self._count = found[cutter]
            self._take(key, cutter)
        elif not self._is_divided:
            set_rows = [
                _values(self._rest[n]) for n in [*flags, *has_flags] if self._surplus(n) == 0
            ]
            self._count = int(np.any([rows[:-1] for rows in set_rows], axis=0).sum()) + 1

    def _likely_cut(self) -> dict[str, tuple[str, int]]:
        """By its values alone."""
        for name, node in self._rest.items():
            if isinstance(node, Column) and node.item.dtype.kind in "iu" and node.rows < self._rows:
                for key in ("lengths", "offsets"):
                    if cut := _as_cut(name, key, node, self._rows, is_bold=True):
                        meaning = "lengths" if key == "lengths" else "first rows (not the last)"
                        self.questions.append(f"Does {shown(name)} hold the episodes' {meaning}?")
                        return {name: cut}
        return {}

    def _name_signals(self) -> None:
        for key in ("reward", "terminated", "truncated", "success"):
            names = self._named(key)
            if key == "terminated" and not names:
                names = self._named("done")
            if key != "reward":  # a lone number may stand for a whole episode
                lone = (n for n, e in self._rest.items() if described(e) == "a lone number")
                names += [n for n in lone if self._guess(n) == Guess(key)]
            if names and math.prod(_axes(self._rest[names[0]])[len(self._shape) :]) == 1:
                self._take(key, names[0])
        if "terminal" in str(self.keys.get("terminated")) and "reward" not in self.keys:
            self.questions.append(
                f"Does {shown(self.keys['terminated'])} mean termination? Without rewards it often"
                " marks a row that is only an observation (`ends` and `skip_last`)."
            )

    def _name_task(self, group: Group) -> None:
        texts = [
            n for n, node in self._rest.items() if described(node) == "text" or holds_bytes(node)
        ]
        stated = group.attributes() | group.container.attributes("")
        texts += [f"@{key}" for key, value in stated.items() if isinstance(value, str)]
        names = [name for name in texts if guess(name, is_scalar=False).kind == "task"]
        if len(names) == 1:
            self.keys["task"] = names[0]
            self._rest.pop(names[0], None)

    def _name_arrays(self) -> None:
        """All that are left: observations, their successors, and extras."""
        for name, node in list(self._rest.items()):
            if not isinstance(node, Column) or (self._shape and self._surplus(name) is None):
                self._leave_out(name, node, "with no row for each step")
            elif _is_encoded(node, is_stacked=self._is_stacked):
                self.keys.setdefault("encoded", []).append(name)
                continue
            elif node.item.dtype == object:
                self._leave_out(name, node, "bytes that are neither JPEG nor PNG")
            else:
                continue
            del self._rest[name]
        observed = self._named("obs") or self._named("sensor")
        successors = {present(name): name for name in self._named("next_obs")}
        if not all(present(name) in successors for name in observed):
            successors = {}
        self._ask_about_observed(observed)
        for name in observed:
            key = self._add("obs", name)
            if later := successors.pop(present(name), None):
                self._tables["next_obs"][key] = later
                del self._rest[later]
        if open_ := [name for name in self._rest if not self._is_quiet(name)]:
            self.questions.append(
                f"Under [extras], a policy sees none of {listed(open_)}. Move any that is an"
                " observation, a part of the action, a reward or a flag."
            )
        for name in list(self._rest):
            self._add("extras", name)

    def _ask_about_observed(self, names: list[str]) -> None:
        twins = defaultdict(list)
        for name in names:
            twins[re.sub(r"(?i)(obs[a-z]*|states?|^[os])[0-9_']*(?=/|$)", r"\1", name)].append(name)
            shape, dtype = self._rest[name].item
            is_bytes = dtype == np.uint8 and len(shape) == 1 + self._is_stacked and shape[-1] > 128
            if is_bytes and name not in self.keys.get("encoded", ()):
                self.questions.append(
                    f"Is {shown(name)} a vector? It may be frames, encoded or flat."
                )
        if alike := next((each for each in twins.values() if len(each) > 1), None):
            self.questions.append(f"Is one of {listed(alike)} the next observation (`next_obs`)?")

    def _is_quiet(self, name: str) -> bool:
        kind, is_plain = self._guess(name)
        is_spare_flag = kind == "done" and self.keys.keys() >= {"terminated", "truncated"}
        return is_plain and (kind in _QUIET or is_spare_flag)

    def _add(self, role: str, name: str) -> str:
        key = unnumbered(name).strip("/_").replace("/", "_") or "value"
        while key in self._tables[role] or (key in KEYS and key != role):
            key += "_"
        self._tables[role][key] = name
        del self._rest[name]
        return key

    def _leave_out(self, name: str, node: Any, why: str) -> None:
        kind = described(node)
        self._left_out[name] = f"{kind}, {why}" if isinstance(node, Column) else kind
        is_data = (isinstance(node, Column) and node.rows > 1) or (
            isinstance(node, NonColumn) and kind not in ("a lone number", "empty")
        )
        found = guess(name, is_scalar=True).kind
        is_remark = kind == "text" and found in ("unknown", "bookkeeping")
        is_size = kind == "a lone number" and _SIZE.search(name)
        if is_size or (is_data and not is_remark and found != "aside"):
            self._missed.append(name)


_SIZE = re.compile(r"size|ptr|pointer|cursor|full|len|horizon|top|pos|idx|index|done", re.I)


def _axes(node: Any) -> tuple[int, ...]:
    return (node.rows, *node.item.shape) if isinstance(node, Column) else ()


def _values(column: Column) -> Any:
    """One number for each row. Zeros for anything else, or for more than can be held."""
    is_scalar = column.item.shape in ((), (1,)) and column.item.dtype != object
    if is_scalar and column.rows <= 100 * MAX_EPISODES:
        return column.whole().ravel()
    return np.broadcast_to(False, column.rows)


def _as_cut(
    name: str, kind: str, column: Column, rows: int, *, is_bold: bool = False
) -> tuple[str, int] | None:
    """The key that an array fits, and how many episodes it then gives."""
    values = _values(column)
    if not len(values) or not values.any():
        return None
    if len(values) == rows and kind == "ids":
        return "ids", int((values[1:] != values[:-1]).sum()) + 1
    if len(values) == rows and kind != "lengths" and np.isin(values, (0, 1)).all():
        if kind == "starts" or "start" in name.lower():
            return "starts", int(np.count_nonzero(values[1:])) + 1
        return "ends", int(np.count_nonzero(values[:-1])) + 1
    if kind == "lengths" and values.sum() == rows:
        return "lengths", int(np.count_nonzero(values))
    is_anchored = values[-1] == rows or (values[0] == 0 and "start" in name.lower())
    is_anchored |= is_bold and values[0] >= 0 and values[-1] < rows
    if kind == "offsets" and is_anchored and (values[1:] > values[:-1]).all():
        return "offsets", int(np.count_nonzero((values > 0) & (values < rows))) + 1
    return None


def _is_encoded(column: Column, *, is_stacked: bool) -> bool:
    """By any of a few rows, since a camera may miss its first frames."""
    shape, dtype = column.item
    if len(shape) != is_stacked + (dtype.kind != "O") or not column.rows or 0 in shape:
        return False
    for at in {0, column.rows // 2, column.rows - 1}:
        row = column.read(at, at + 1)[0]
        first = list((row[0] if is_stacked else row)[:4])
        if first[:3] == list(JPEG_START) or first == list(PNG_START):
            return True
    return False


def _toml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, bool):
        return json.dumps(value)
    signs = (sign if sign.isprintable() else f"\\U{ord(sign):08x}" for sign in _escaped(value))
    return f'"{"".join(signs)}"'


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"')
