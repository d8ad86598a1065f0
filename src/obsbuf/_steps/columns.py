"""The names of a step's columns, and the paths that choose among them.

A step has parts, such as `obs` and `reward`. Each part is a tree of fields, and each field is a
column, named by its path: `obs/agent/qpos`, or just `reward`.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from obsbuf._contract.field import Field
from obsbuf._contract.tree import Branch, Node, as_nest, fields_of, join, walk
from obsbuf._errors import brief, printable

_LISTED_PATHS = 30


class Step(NamedTuple):
    """The stored parts, in the order in which the C core takes them."""

    obs: Any
    next_obs: Any
    terminated: Any
    truncated: Any
    reward: Any
    action: Any
    extras: Any


PARTS = Step._fields
FLAGS = ("terminated", "truncated")
RETURN_PARTS = ("reward", "next_obs", "discount", *FLAGS)
"""Those that an n-step return takes from later steps."""


def part_of(column: str) -> str:
    return column.partition("/")[0]


def select(
    parts: Mapping[str, Node], paths: Iterable[str]
) -> tuple[dict[str, dict[str, Field]], dict[str, Any]]:
    """The columns under each path, and the nest that holds just those, with their paths as leaves.

    In that nest, a dict lacks its other keys, and a tuple has None for its other members.
    """
    root = Branch(dict(parts))
    nodes = {path: node for path, node in walk(root) if path}
    chosen: dict[str, dict[str, Field]] = {}
    owners: dict[str, str] = {}
    for path in paths:
        if path not in nodes:
            raise _unknown(path, nodes)
        chosen[path] = {join(path, key): field for key, field in fields_of(nodes[path]).items()}
        for below, _ in walk(nodes[path], path):
            if below in owners:
                both = f"{brief(owners[below])} and {brief(path)}"
                raise ValueError(f"read: {both} overlap. Name each field once, or read twice.")
            owners[below] = path

    def prune(node: Node, path: str) -> Any:
        if isinstance(node, Field):
            return path if path in owners else None
        children = {key: prune(child, join(path, key)) for key, child in node.children.items()}
        kept = {key: child for key, child in children.items() if child is not None}
        if not kept and path not in owners:
            return None
        return as_nest(node, children if node.is_tuple else kept)

    return chosen, prune(root, "") or {}


def _unknown(path: str, nodes: Mapping[str, Node]) -> ValueError:
    near = [each for each in nodes if part_of(each) == part_of(str(path))]
    choices = near or [each for each in nodes if "/" not in each]
    listed = ", ".join(map(printable, choices[:_LISTED_PATHS]))
    listed += ", ..." * (len(choices) > _LISTED_PATHS)
    always = " Index and weight always come." * (path in ("index", "weight"))
    return ValueError(f"read: there is no path {brief(path)}. Choose from: {listed}.{always}")
