"""Keeps docs/errors.md true: each message there is provoked here, or is text in the source."""

import ast
import re
from typing import NamedTuple

import numpy as np
import pytest
from gymnasium import spaces

import obsbuf
from obsbuf import Field, Prioritized, ReplayBuffer, RolloutBuffer, Schema
from tests.support import ROOT

PAGE = (ROOT / "docs/errors.md").read_text("utf-8")
SOURCE = ROOT / "src/obsbuf"
TREES = {path: ast.parse(path.read_text("utf-8")) for path in sorted(SOURCE.rglob("*.py"))}
ANY = "…"


class Entry(NamedTuple):
    message: str
    kind: str  # the name of an error's class

    def describes(self, text):
        return re.search(
            ".*".join(re.escape(part.strip()) for part in self.message.split(ANY)), text, re.S
        )


def rows(section):
    return [line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| `")]


def entries(section):
    return [
        Entry(message, "".join(re.findall(r"^`(\w+)`$", row[1])))
        for row in rows(section)
        for message in re.findall("`(.+?)`", row[0])
    ]


SECTIONS = dict(re.findall(r"^## (.+?)\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S))
CLASSES = rows(SECTIONS.pop("Classes"))
WARNINGS = entries(SECTIONS.pop("Warnings") + SECTIONS.pop("Notes on a demonstration file"))
ERRORS = entries("".join(SECTIONS.values()))


def texts(node):
    """Each string under the node, but for docstrings, with ANY where an f-string has a value."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else ANY for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts(child)


def name_of(call):
    return ast.unparse(call.func).rpartition(".")[2]


TEXTS = {path: list(texts(tree)) for path, tree in TREES.items()}
TEXTS |= {path: re.findall('"(.+)"', path.read_text("utf-8")) for path in SOURCE.rglob("*.c")}
CALLS = {
    path: [n for n in ast.walk(tree) if isinstance(n, ast.Call)] for path, tree in TREES.items()
}
BASES = {  # of the private errors, which the page lists under the class that users catch
    node.name: [ast.unparse(base) for base in node.bases]
    for tree in TREES.values()
    for node in tree.body
    if isinstance(node, ast.ClassDef) and node.name not in obsbuf.__all__
}
RAISED = [
    (name_of(call), text)
    for calls in CALLS.values()
    for call in calls
    if name_of(call).endswith("Error")
    for text in texts(call)
]

IMAGE, COUNT = Field("C=3 H=5 W=6", "uint8"), Field((), "int64")
STEP = [0], [0], [0.0], [1], [False], [False]


def pixels(*shape):
    return np.zeros(shape, np.uint8)


def bad_priority():
    buffer = ReplayBuffer(4, obs=COUNT, action=COUNT, sampler=Prioritized(), device=None)
    buffer.add(*STEP)
    buffer.update_priorities(buffer.sample(1).index, [-1.0])


def no_final_value():
    rollout = RolloutBuffer(2, obs=COUNT, action=COUNT, device=None)
    rollout.add([0], [0], [0.0], [False], [True], value=[0.0], log_prob=[0.0])


@obsbuf.shape_checked
def unresolved(value: "Missing"):  # noqa: F821
    pass


@obsbuf.shape_checked
def halve(number: int) -> int:
    return number / 2


# The messages that are put together from parts, so that no one string in the source has them.
MISTAKES = [
    lambda: Field("N 3", "uint8"),
    lambda: Field("C=8 H=8 W=8", "uint8"),
    lambda: ReplayBuffer(4, obs=Field("C=8 H=8 W=8", "uint8", source="H W C"), action=COUNT),
    lambda: Schema.of(spaces.Sequence(spaces.Discrete(5))),
    lambda: IMAGE.conform(pixels(3, 5, 6), batch=1),
    lambda: IMAGE.conform(pixels(2, 3, 5, 6)),
    lambda: IMAGE.conform(pixels(5, 6, 4)),
    lambda: Field((3, 5, 6), "uint8").conform(pixels(5, 6, 3)),
    lambda: IMAGE.conform(pixels(7)),
    lambda: IMAGE.conform(np.full((3, 5, 6), 0.5)),
    lambda: IMAGE.conform(np.zeros((3, 5, 6))),
    lambda: IMAGE.conform(np.full((3, 5, 6), -0.5)),
    lambda: Field((), "bool").conform(0.5),
    lambda: COUNT.conform(np.nan),
    lambda: Field("1", "float16").conform(np.ones(1, np.float32)),
    lambda: Field("1", "uint8").conform([300]),
    lambda: Field("1", "float32").check(np.ones(1)),
    lambda: Schema({"a": COUNT}).conform({}),
    lambda: Schema({"a": COUNT}).conform({"a": 1, "b": 1}),
    lambda: halve("two"),
    lambda: halve(3),
    lambda: unresolved(1),
    lambda: ReplayBuffer(4, obs=COUNT, action=COUNT, device="cuda:99"),
    lambda: ReplayBuffer(10**7, obs=Field("1000000", "uint8"), action=COUNT),
    bad_priority,
    no_final_value,
    lambda: obsbuf.with_final_obs(pixels(2, 3), {"final_obs": pixels(2, 3)}),
]


@pytest.fixture(scope="module")
def provoked():
    errors = []
    for mistake in MISTAKES:
        with pytest.raises((ValueError, MemoryError)) as caught:
            mistake()
        errors.append(caught.value)
    return errors


def is_true(entry, provoked):
    if errors := [error for error in provoked if entry.describes(str(error))]:
        return any(kind.__name__ == entry.kind for error in errors for kind in type(error).__mro__)
    if kinds := {kind for kind, text in RAISED if entry.describes(text)}:
        return entry.kind in kinds | {base for kind in kinds for base in BASES.get(kind, ())}
    # The text is made in one place and raised in another, so its class cannot be read off.
    return any(entry.describes(text) for strings in TEXTS.values() for text in strings)


def test_every_listed_error_exists_and_has_its_class(provoked):
    assert ERRORS
    assert [entry for entry in ERRORS if not is_true(entry, provoked)] == []


def test_every_provoked_error_is_listed(provoked):
    assert [e for e in provoked if not any(entry.describes(str(e)) for entry in ERRORS)] == []


def test_every_exception_class_is_listed_with_its_base():
    public = [getattr(obsbuf, name) for name in obsbuf.__all__]
    kinds = [kind for kind in public if isinstance(kind, type) and issubclass(kind, Exception)]
    found = {f"`{kind.__name__}`": f"`{kind.__base__.__name__}`" for kind in kinds}
    assert {name: base for name, base, _ in CLASSES} == found


def openings(node, tree):
    """The texts with which a warning's argument may start. A variable is looked up."""
    first = node.values[0] if isinstance(node, ast.JoinedStr) else node
    first = first.value if isinstance(first, ast.FormattedValue) else first
    functions = [each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)]
    local = [n for f in functions if f.lineno <= node.lineno <= f.end_lineno for n in ast.walk(f)]
    values = assigned([*tree.body, *local], re.escape(ast.unparse(first)))
    return values or list(texts(node))


def assigned(nodes, pattern):
    """The texts that are assigned to names of that pattern."""
    chosen = [
        n
        for n in nodes
        if isinstance(n, ast.Assign) and re.fullmatch(pattern, ast.unparse(n.targets[0]))
    ]
    return [text for each in chosen for text in texts(each.value)]


def warnings_in_source():
    """Text with the prefix, in a table of warnings, or given to `warn`, `_warn` or `note`."""
    found = {text for strings in TEXTS.values() for text in strings if text.startswith("obsbuf: ")}
    for path, tree in TREES.items():
        found.update(assigned(tree.body, r"\w*WARNING\w*"))
        for call in CALLS[path]:
            if (name := name_of(call)) in ("warn", "_warn", "note") and call.args:
                prefix = "obsbuf: " if name == "_warn" else ""
                found.update(prefix + text for text in openings(call.args[0], tree))
    return found - {f"obsbuf: {ANY}", "obsbuf: "}


def test_every_warning_in_the_source_is_listed():
    found = warnings_in_source()
    assert found
    assert [text for text in found if not any(entry.describes(text) for entry in WARNINGS)] == []


def test_every_listed_warning_is_in_the_source():
    found = warnings_in_source().union(*TEXTS.values())
    assert WARNINGS
    assert [entry for entry in WARNINGS if not any(map(entry.describes, found))] == []
