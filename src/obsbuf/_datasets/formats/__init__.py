"""One reader for each format. Each module has `detect(root)`, which gives the format's name or
None, and `read(root, into)`, which adds the episodes to a collection."""

from obsbuf._datasets.collection import Collection
from obsbuf._datasets.formats import (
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
from obsbuf._datasets.formats.unknown import unknown_layout
from obsbuf._datasets.hdf5.files import File
from obsbuf._datasets.hdf5.tree import Walk
from obsbuf._datasets.options import Options

_READERS = (native, replay, minari, maniskill_learn, maniskill, isaaclab, robomimic, d4rl, aloha)


def read_file(file: File, options: Options) -> Collection:
    walk = Walk(file, allow_external=options.get("allow_external", False))
    root, into = walk.root, Collection(file=file.path.name, options=options)
    if path := options.get("mapping"):
        into.format = "mapping"
        mapping.read(root, into, path)
    elif not registered.read(root, into):
        for reader in _READERS:
            if name := reader.detect(root):
                into.format = name
                reader.read(root, into)
                break
        else:
            raise unknown_layout(root)
    into.conventions.setdefault("the original format", into.format)
    if not (into.episodes or into.faults):
        into.note("no episodes; a recorder makes its file before the first", into.file)
    if walk.unwritten:
        into.note("partly never written, which reads as zeros", *walk.unwritten)
    return into
