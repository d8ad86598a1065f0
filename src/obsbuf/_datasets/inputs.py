"""Finds the files that a user names, and reads the small text files that go with them."""

import itertools
import json
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from obsbuf._datasets.errors import DemoError, listed, shown
from obsbuf._datasets.options import FileName
from obsbuf._errors import brief

MAX_TEXT_BYTES = 1 << 26
MINARI_DATA, MINARI_METADATA = "main_data.hdf5", "metadata.json"
LFS_START = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, not the data. Run `git lfs pull`, or download the file itself."
SIDECAR_ADVICE = "Repair it, or move it away to read the arrays without it."
_SUFFIXES = (".h5", ".hdf5", ".hdf")
_SEARCHED_FOLDERS = 100  # below each subfolder, which may hold a folder of pictures for each step


def input_paths(inputs: FileName | Sequence[FileName]) -> list[Path]:
    names = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if not names:
        raise DemoError("Expected at least one input.")
    return [Path(name).absolute() for name in names]


def input_files(path: Path) -> list[Path]:
    """A file, the one in a Minari dataset, or every HDF5 file in a folder."""
    if not os.path.isdir(path):  # noqa: PTH112  (never raises)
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
        files = [file for file in path.iterdir() if _has_hdf5_name(file.name)]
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
    """The subfolders of these inputs that hold HDF5 files, and that no other input leads into."""

    def holds_hdf5(folder: Path) -> bool:
        levels = itertools.islice(os.walk(folder), _SEARCHED_FOLDERS)
        return any(_has_hdf5_name(name) for _, _, names in levels for name in names)

    named = {folder for path in inputs for folder in (path, *path.parents)}
    return [
        folder
        for path in inputs
        if not ((path / "data" / MINARI_DATA).exists() or (path / MINARI_DATA).exists())
        for folder in sorted(path.glob("[!.]*/"))
        if folder not in named and holds_hdf5(folder)
    ]


def _has_hdf5_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and name[0] != "."


def natural(name: str) -> list[Any]:
    """Sorts `demo_2` before `demo_10`."""
    parts = re.split(r"([0-9]{1,30})", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def read_text(path: Path) -> str:
    """A small text file in any Unicode encoding."""
    if (size := regular_file(path).st_size) > MAX_TEXT_BYTES:
        raise DemoError(
            f"{shown(path)}: expected at most {MAX_TEXT_BYTES:,} bytes, found {size:,}."
        )
    try:
        data = path.read_bytes()
        if data.startswith(LFS_START):
            raise DemoError(f"{shown(path)} {LFS_ADVICE}")
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise DemoError(f"{shown(path)}: {error.strerror}.") from None
    except UnicodeError as error:
        raise DemoError(f"{shown(path)} is not Unicode text ({error}). Save it as UTF-8.") from None


def read_sidecar(path: Path) -> dict[str, Any] | None:
    """The JSON object in a file, or None if there is no such file."""
    if not path.exists():
        return None
    text = read_text(path)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DemoError(f"{shown(path)} is not valid JSON ({error}). {SIDECAR_ADVICE}") from None
    if not isinstance(document, dict):
        raise DemoError(f"{shown(path)} does not hold a JSON object. {SIDECAR_ADVICE}")
    return document


def regular_file(path: Path) -> os.stat_result:
    try:
        status = path.stat()
    except OSError as error:
        raise DemoError(f"{shown(path)}: {error.strerror}.") from None
    if not stat.S_ISREG(status.st_mode):
        raise DemoError(f"{shown(path)} is not a regular file.")
    return status


def json_object(text: Any) -> dict[str, Any]:
    """The object in an attribute such as `env_args`, which may be empty or absent."""
    try:
        value = json.loads(text) if isinstance(text, str) else text
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
