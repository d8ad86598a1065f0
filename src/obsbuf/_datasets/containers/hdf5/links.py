"""Checks whatever leads from an HDF5 file to other files, before HDF5 follows it."""

import os
from pathlib import Path
from typing import Any

import h5py

from obsbuf._datasets.containers.hdf5.files import decoded, open_hdf5
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._signals import HeldSignals

_MAX_FILES = 100_000


class LinkChecker:
    """Keeps reading inside `folder`, or anywhere if that is None."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder and folder.resolve()
        self._checked: set[Path] = set()
        self.is_alone = True  # until an external link is found

    def check_links(self, path: Path) -> None:
        """Afterwards every link in the file is safe to follow, soft ones too."""
        pending = [path]
        while pending:
            if (path := pending.pop()) in self._checked:
                continue
            self._checked.add(path)
            if len(self._checked) > _MAX_FILES:
                raise DemoError(f"{shown(path)}: links lead to more than {_MAX_FILES:,} files.")
            for name, target in _external_links(path):
                self.is_alone = False
                pending.append(self._find(path, name, "an external link to", target))

    def check_storage(self, dataset: Any, name: str) -> None:
        """For a dataset that is virtual or stored elsewhere, where what is absent reads as 0."""
        path = Path(dataset.file.filename)
        needed = dataset.nbytes
        for target, offset, size in dataset.external or ():
            found = self._find(path, name, "stored in", target)
            if found.stat().st_size < offset + min(size, needed):
                raise DemoError(f"{shown(found)}, which stores {shown(name)}, is truncated.")
            needed -= min(size, needed)
        layout = dataset.id.get_create_plist()
        for i in range(layout.get_virtual_count() if dataset.is_virtual else 0):
            target, inner = layout.get_virtual_filename(i), layout.get_virtual_dsetname(i)
            found = path if target == "." else self._find(path, name, "a view of", target)
            self.check_links(found)
            source = open_hdf5(found).get(inner)
            where = f"{shown(path)}: {shown(name)} is a view of {shown(inner)} in {shown(found)}"
            if "%" in target + inner or not isinstance(source, h5py.Dataset):
                raise DemoError(f"{where}, which is missing.")
            if source.is_virtual or source.external:
                raise DemoError(f"{where}, which is a view too, perhaps in a cycle. Copy the data.")

    def _find(self, path: Path, name: str, relation: str, target: str) -> Path:
        found = path.parent / target
        where = f"{shown(path)}: {shown(name)} is {relation} {shown(target)}"
        if self._folder and not Path(os.path.realpath(found)).is_relative_to(self._folder):
            fix = "If you trust the file, pass allow_external=True (--allow-external)."
            raise DemoError(f"{where}, an external file outside the input's folder. {fix}")
        if not os.path.isfile(found):  # noqa: PTH113  (never raises)
            raise DemoError(f"{where}, which is missing.")
        return found.parent.resolve() / found.name  # its own links start from that folder


def _external_links(path: Path) -> list[tuple[str, str]]:
    file = open_hdf5(path)
    links, names = file.id.links, []

    def note(name: bytes, info: Any) -> None:
        if info.type == h5py.h5l.TYPE_EXTERNAL:
            names.append(name)

    with HeldSignals():  # h5py turns an interrupt in a callback into a SystemError
        links.visit(note, info=True)  # which follows neither soft nor external links
    return [(decoded(name), decoded(links.get_val(name)[0])) for name in names]
