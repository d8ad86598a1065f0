"""Finds the files that a user names."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from obsbuf._datasets.containers import containers_among, is_container_folder, is_container_name
from obsbuf._datasets.containers.base import natural
from obsbuf._datasets.errors import DemoError, listed, shown
from obsbuf._datasets.options import FileName
from obsbuf._datasets.text_files import read_sidecar
from obsbuf._errors import brief

MINARI_DATA, MINARI_METADATA = "main_data.hdf5", "metadata.json"
_SEARCHED_FOLDERS = 100  # below each subfolder, which may hold a folder of pictures for each step


def input_paths(inputs: FileName | Sequence[FileName]) -> list[Path]:
    if getattr(inputs, "_is_demos", False):
        raise TypeError("Expected the names of files, found a Demos. Pass those, and its options.")
    names = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if not names:
        raise DemoError("Expected at least one input.")
    return [Path(name).absolute() for name in names]


def input_files(path: Path) -> list[Path]:
    """One container, the file of a Minari dataset, or a folder's containers of one kind."""
    if container := _one_container(path):
        return [container]
    if kind := (read_sidecar(path / "data" / MINARI_METADATA) or {}).get("data_format"):
        found = f"its data_format is {brief(kind)}, and it has no episode 0 in Arrow or Parquet"
        found = f"{MINARI_DATA} is missing" if kind == "hdf5" else found
        raise DemoError(f"{shown(path)}: expected a Minari dataset, but {found}.")
    if kinds := containers_among(entries := _entries(path)):
        return sorted(kinds[0], key=lambda file: natural(file.name))
    if any(".tfrecord" in entry.name for entry in entries):
        lack = "but no features.json, which alone has their shapes. Download that too"
        raise DemoError(f"{shown(path)} has TFRecord files, {lack}.")
    below = [folder.name for folder in passed_over([path])]
    fix = f" Name the files or subfolders that you mean. Some are in: {listed(below)}."
    raise DemoError(
        f"{shown(path)} is a folder with no .h5 or .hdf5 file directly in it, and no npz file,"
        f" Zarr store, LeRobot dataset or RLDS dataset.{fix * any(below)}"
    )


def passed_over(inputs: list[Path]) -> list[Path]:
    """What these folders hold that is or has a container, and that no input leads into."""

    def holds_data(folder: Path) -> bool:
        levels = itertools.islice(os.walk(folder), _SEARCHED_FOLDERS)
        return any(
            any(map(is_container_name, names)) or is_container_folder(Path(level))
            for level, _, names in levels
        )

    named, found = {folder for path in inputs for folder in (path, *path.parents)}, []
    for path in (path for path in inputs if not _one_container(path)):
        entries = [entry for entry in _entries(path) if entry.name[0] != "."]
        unread = set(entries).difference(named, *containers_among(entries)[:1])
        found += sorted(each for each in unread if is_container_name(each.name) or holds_data(each))
    return found


def _one_container(path: Path) -> Path | None:
    if not os.path.isdir(path) or is_container_folder(path):  # noqa: PTH112  (never raises)
        return path
    return next(filter(Path.exists, (path / "data" / MINARI_DATA, path / MINARI_DATA)), None)


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError as error:
        raise DemoError(f"{shown(folder)}: {error.strerror}.") from None
