"""Containers: the kinds of file that hold arrays. Each gives the tree that `base.py` describes.

To add one, write a module with a `Container`, and name it in `_KINDS`.
"""

import os
import pkgutil
import re
from pathlib import Path
from typing import NamedTuple

from obsbuf._datasets.containers.base import Container, Handles


class _Kind(NamedTuple):
    container: str  # imported, with its library, only when such a file is opened
    suffixes: tuple[str, ...] = ()
    marks: tuple[str, ...] = ()  # a folder in which one of these patterns matches is one container


_KINDS = (
    _Kind("hdf5:Hdf5File", (".h5", ".hdf5", ".hdf")),  # which takes any other name too
    _Kind("zarr:ZarrStore", (".zarr", ".zarr.zip"), (".zgroup", "zarr.json")),
    _Kind("npz:NpzFile", (".npz",)),
    _Kind("lerobot:LeRobotFolder", marks=("meta/info.json",)),
    _Kind("minari_arrow:MinariFolder", marks=("data/0/part-0.*", "0/part-0.*")),
    _Kind("tfrecord:TfdsFolder", marks=("features.json", "[0-9]*.*.*/features.json")),
)


def open_container(path: Path, handles: Handles) -> Container:
    name = re.sub(r"(?i)\.zip$", ".zarr.zip", path.name)  # no other kind is read from a zip
    kind = _marked(path) or _named(name) or _KINDS[0]
    make: type[Container] = pkgutil.resolve_name(f"{__name__}.{kind.container}")
    return make(path, handles)


def is_container_name(name: str) -> bool:
    return name[0] != "." and _named(name) is not None


def is_container_folder(path: Path) -> bool:
    """A Zarr store counts by its name too, so that one that lost its hidden files is told so."""
    return path.suffix.lower() == ".zarr" or _marked(path) is not None


def containers_among(paths: list[Path]) -> list[list[Path]]:
    """Those of each kind that occurs, first those that are known by their names."""
    kinds = {path: _named(path.name) or _marked(path) for path in paths if path.name[0] != "."}
    groups = filter(None, ([path for path in kinds if kinds[path] is kind] for kind in _KINDS))
    return sorted(groups, key=lambda group: not any(_named(path.name) for path in group))


def _named(name: str) -> _Kind | None:
    return next((kind for kind in _KINDS if name.lower().endswith(kind.suffixes)), None)


def _marked(path: Path) -> _Kind | None:
    kinds = _KINDS if os.path.isdir(path) else ()  # noqa: PTH112  (never raises)
    return next((kind for kind in kinds for mark in kind.marks if any(path.glob(mark))), None)
