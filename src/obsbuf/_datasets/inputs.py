"""Finds the files that a user names."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from obsbuf._datasets.containers import is_container_folder, is_container_name
from obsbuf._datasets.containers.base import natural
from obsbuf._datasets.errors import DemoError, listed, shown
from obsbuf._datasets.options import FileName
from obsbuf._datasets.text_files import read_sidecar
from obsbuf._errors import brief

MINARI_DATA, MINARI_METADATA = "main_data.hdf5", "metadata.json"
_SEARCHED_FOLDERS = 100  # below each subfolder, which may hold a folder of pictures for each step


def input_paths(inputs: FileName | Sequence[FileName]) -> list[Path]:
    names = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if not names:
        raise DemoError("Expected at least one input.")
    return [Path(name).absolute() for name in names]


def input_files(path: Path) -> list[Path]:
    """A file, the one in a Minari dataset, or every container in a folder."""
    if not os.path.isdir(path) or is_container_folder(path):  # noqa: PTH112  (never raises)
        return [path]
    for data in (path / "data" / MINARI_DATA, path / MINARI_DATA):
        if data.exists():
            return [data]
    if kind := (read_sidecar(path / "data" / MINARI_METADATA) or {}).get("data_format"):
        found = (
            f"{MINARI_DATA} is missing" if kind == "hdf5" else f"its data_format is {brief(kind)}"
        )
        raise DemoError(f"{shown(path)}: expected a Minari dataset in HDF5, but {found}.")
    try:
        files = [file for file in path.iterdir() if is_container_name(file.name)]
    except OSError as error:
        raise DemoError(f"{shown(path)}: {error.strerror}.") from None
    if not files:
        below = [folder.name for folder in passed_over([path])]
        fix = f" Name the files or subfolders that you mean. Some are in: {listed(below)}."
        raise DemoError(
            f"{shown(path)} is a folder with no .h5 or .hdf5 file directly in it.{fix * any(below)}"
        )
    return sorted(files, key=lambda file: natural(file.name))


def passed_over(inputs: list[Path]) -> list[Path]:
    """The subfolders of these inputs that hold containers, and that no other input leads into."""

    def holds_data(folder: Path) -> bool:
        levels = itertools.islice(os.walk(folder), _SEARCHED_FOLDERS)
        return any(is_container_name(name) for _, _, names in levels for name in names)

    named = {folder for path in inputs for folder in (path, *path.parents)}
    return [
        folder
        for path in inputs
        if not ((path / "data" / MINARI_DATA).exists() or (path / MINARI_DATA).exists())
        for folder in sorted(path.glob("[!.]*/"))
        if folder not in named and holds_data(folder)
    ]
