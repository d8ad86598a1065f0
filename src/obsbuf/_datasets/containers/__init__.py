"""Containers: the kinds of file that hold arrays. Each gives the tree that `base.py` describes.

To add one, write a module with a `Container`, and name it in `_KINDS`.
"""

import pkgutil
from pathlib import Path
from typing import NamedTuple

from obsbuf._datasets.containers.base import Container, Handles


class _Kind(NamedTuple):
    container: str  # imported, with its library, only when such a file is opened
    suffixes: tuple[str, ...]
    is_folder: bool = False


_KINDS = (_Kind("hdf5:Hdf5File", (".h5", ".hdf5", ".hdf")),)  # the first takes any other name too


def open_container(path: Path, handles: Handles) -> Container:
    kind = next((kind for kind in _KINDS if path.name.lower().endswith(kind.suffixes)), _KINDS[0])
    make: type[Container] = pkgutil.resolve_name(f"{__name__}.{kind.container}")
    return make(path, handles)


def is_container_name(name: str) -> bool:
    return name[0] != "." and any(name.lower().endswith(kind.suffixes) for kind in _KINDS)


def is_container_folder(path: Path) -> bool:
    return any(kind.is_folder and path.name.lower().endswith(kind.suffixes) for kind in _KINDS)
