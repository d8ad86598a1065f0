"""One reader for each format. Each module has `detect(root)`, which gives the format's name or
None, and `read(root, into)`, which adds the episodes to a collection."""

from obsbuf._demos.collection import Collection
from obsbuf._demos.formats import (
    aloha,
    d4rl,
    isaaclab,
    maniskill,
    maniskill_learn,
    mapping,
    minari,
    native,
    registered,
    replay,
    robomimic,
)
from obsbuf._demos.outline import Group
from obsbuf._demos.stored import Stored

_READERS = (native, replay, minari, maniskill_learn, maniskill, isaaclab, robomimic, d4rl, aloha)


def read_file(root: Group, into: Collection) -> None:
    if path := into.options.get("mapping"):
        into.format = "mapping"
        mapping.read(root, into, path)
    elif not registered.read(root, into):
        for reader in _READERS:
            if name := reader.detect(root):
                into.format = name
                reader.read(root, into)
                break
        else:
            raise mapping.unknown_layout(root)
    into.conventions.setdefault("the original format", into.format)
    if not (into.episodes or into.faults):
        into.note("no episodes; a recorder makes its file before the first", into.file)
    _note_unwritten(root, into, set())


def _note_unwritten(group: Group, into: Collection, seen: set[int]) -> None:
    seen.add(id(group))
    for node in group.values():
        if isinstance(node, Stored) and node.unwritten:
            into.note("partly never written, which reads as zeros", node.name)
        elif isinstance(node, Group) and id(node) not in seen:
            _note_unwritten(node, into, seen)
