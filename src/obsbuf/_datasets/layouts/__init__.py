"""Layouts make episodes of a container's tree. Each module has `detect(root)`, which gives the
format's name or None, and `read(root, into)`, which adds the episodes to a `Builder`."""

import importlib

from obsbuf._datasets.collection import ORIGINAL, Collection
from obsbuf._datasets.containers.base import Container
from obsbuf._datasets.errors import listed, shown
from obsbuf._datasets.layouts import mapping, mapping_file, registered
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.layouts.draft import unknown_layout
from obsbuf._datasets.options import Options
from obsbuf._errors import warn

_LAYOUTS = {  # the modules to try for each kind of container, in order
    "hdf5": "native replay minari maniskill_learn maniskill isaaclab robomimic d4rl aloha"
    " d3rlpy tianshou",
    "zarr": "zarr",
    "npz": "npz",
    "lerobot": "lerobot",
    "minari_arrow": "minari",
    "tfrecord": "rlds",
}


def read_file(container: Container, options: Options) -> Collection:
    container.fill_missing = options.get("fill_missing", False)
    root = container.read_tree(allow_external=options.get("allow_external", False))
    into = Builder(container.path.name, options)
    if path := options.get("mapping"):
        into.result.format = "mapping"
        mapping.read(root, into, mapping_file.load(path))
    elif not registered.read(root, into):
        for module in _LAYOUTS[container.kind].split():
            layout = importlib.import_module(f"{__name__}.{module}")
            if name := layout.detect(root):
                into.result.format = name
                layout.read(root, into)
                break
        else:
            raise unknown_layout(root)
    if into.result.conventions.setdefault(ORIGINAL, into.result.format) == "obsbuf":
        del into.result.conventions[ORIGINAL]  # rollouts, which may be mixed with any
    if not (into.result.episodes or into.findings.faults):
        into.note("no episodes; a recorder makes its file before the first", into.file)
    into.findings.absorb(container.findings)
    into.findings.absorb(container.doubts)
    for text, names in container.doubts.notes.items():
        warn(f"obsbuf: {shown(container.path)}: {text}: {listed(names)}.")
    return into.result
