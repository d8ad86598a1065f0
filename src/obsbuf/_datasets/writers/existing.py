"""Tells what lies where the output is to go. In `obsbuf convert day*.hdf5` that is a recording."""

from pathlib import Path

import h5py

from obsbuf._datasets.containers.hdf5.files import open_hdf5
from obsbuf._datasets.containers.hdf5.tree import plain
from obsbuf._datasets.inputs import MINARI_METADATA
from obsbuf._datasets.layouts.groups import CONVENTIONS
from obsbuf._datasets.layouts.native import FORMAT
from obsbuf._datasets.text_files import read_sidecar


def may_be_an_input(path: Path, inputs: list[Path], to: str) -> bool:
    """Whether to keep from advising that it be replaced."""
    if _is_conversion(path) and path.is_dir() == (to == "minari"):
        return any(map(_is_conversion, inputs))
    return path.is_dir() or path.suffix.lower() in (".json", ".toml") or _is_hdf5(path)


def _is_hdf5(path: Path) -> bool:
    try:
        return bool(h5py.is_hdf5(path))
    except (OSError, RuntimeError):  # it cannot be read, so it may be
        return True


def _is_conversion(path: Path) -> bool:
    try:
        if path.is_dir():
            return CONVENTIONS in (read_sidecar(path / "data" / MINARI_METADATA) or {})
        file = open_hdf5(path)
        is_export = isinstance(file.get("data", getlink=True), h5py.HardLink)
        is_export = is_export and CONVENTIONS in file["data"].attrs
        return is_export or plain(file.attrs.get("format")) == FORMAT
    except (OSError, KeyError, RuntimeError, ValueError, TypeError):
        return False
