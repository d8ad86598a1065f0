"""Layouts make episodes of a container's tree. Each module has `detect(root)`, which gives the
format's name or None, and `read(root, into)`, which adds the episodes to a `Builder`."""

from obsbuf._datasets.collection import Collection
from obsbuf._datasets.containers.base import Container
from obsbuf._datasets.layouts import (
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
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.layouts.unknown import unknown_layout
from obsbuf._datasets.options import Options

_LAYOUTS = (native, replay, minari, maniskill_learn, maniskill, isaaclab, robomimic, d4rl, aloha)


def read_file(container: Container, options: Options) -> Collection:
    root = container.read_tree(allow_external=options.get("allow_external", False))
    into = Builder(container.path.name, options)
    if path := options.get("mapping"):
        into.result.format = "mapping"
        mapping.read(root, into, path)
    elif not registered.read(root, into):
        for layout in _LAYOUTS:
            if name := layout.detect(root):
                into.result.format = name
                layout.read(root, into)
                break
        else:
            raise unknown_layout(root)
    into.result.conventions.setdefault("the original format", into.result.format)
    if not (into.result.episodes or into.findings.faults):
        into.note("no episodes; a recorder makes its file before the first", into.file)
    if container.unwritten:
        into.note("partly never written, which reads as zeros", *container.unwritten)
    return into.result
