"""Judges the output's name and what lies there, which in `convert day*.hdf5` is a recording."""

import os
import re
from pathlib import Path

import h5py

from obsbuf._datasets.containers.hdf5.files import open_hdf5
from obsbuf._datasets.containers.hdf5.tree import plain
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.inputs import MINARI_DATA, MINARI_METADATA
from obsbuf._datasets.layouts.groups import CONVENTIONS
from obsbuf._datasets.layouts.native import FORMAT
from obsbuf._datasets.text_files import read_sidecar

_FOLDERS = {"minari": "Minari", "lerobot": "LeRobot"}
_LEROBOT_INFO = Path("meta", "info.json")
_OTHER_FORMATS = re.compile(
    r"\.(zarr|np[yz]|parquet|arrow|feather|tfrecords?|rlds|lance|mcap|bag|pkl|pickle|pth?"
    r"|safetensors|mat|csv|jsonl?|toml|zip|tar|t?gz|mp4|mkv|mov|avi|webm|gif|png|jpe?g)$",
    re.IGNORECASE,
)


def check_name(path: Path, to: str) -> None:
    """Refuse a name that promises a format other than the one that would be written."""
    if to in _FOLDERS:
        kind, fix = f"a {_FOLDERS[to]} folder", "Name it without that ending."
    else:
        kind = "HDF5"
        fix = 'End the name in .h5, or pass to="lerobot" (--to lerobot) for Parquet and MP4.'
    if _OTHER_FORMATS.search(path.name) or (to == "lerobot" and path.suffix in (".h5", ".hdf5")):
        fix += " For a film of one episode, run `obsbuf inspect --video`." * (path.suffix == ".mp4")
        raise DemoError(f"{shown(path)} would be {kind}, and not {shown(path.suffix)}. {fix}")


def check_target(path: Path, to: str, inputs: list[Path]) -> None:
    """Refuse what even `force` may not replace. `inputs` are files, and folders read as a whole."""
    replaced = path / "data" if to == "minari" else path
    for each in filter(os.path.exists, inputs):
        if _is_within(each, replaced):
            verb = "is" if to == "minari" or _is_within(path, each) else "holds"
            raise DemoError(f"{shown(path)} {verb} an input. Write to another name.")
        if each.is_dir() and _is_within(path, each):
            raise DemoError(f"{shown(path)} is inside the input {shown(each)}. Write elsewhere.")
    if to not in _FOLDERS or not path.exists():
        return
    if to == "minari":
        is_ours = path.is_dir() and (not replaced.exists() or (replaced / MINARI_DATA).exists())
    else:
        is_ours = path.is_dir() and (not any(path.iterdir()) or _is_lerobot(path))
    if not is_ours:
        raise DemoError(f"{shown(path)} is not a {_FOLDERS[to]} dataset, so it is not replaced.")


def _is_within(path: Path, other: Path) -> bool:
    """Or is the same, whatever links, mounts or letter case lead to either."""
    real = Path(os.path.realpath(path))
    places = filter(os.path.exists, (real, *real.parents))
    return os.path.exists(other) and any(map(other.samefile, places))  # noqa: PTH110  (never raises)


def _is_lerobot(path: Path) -> bool:
    try:
        return {"codebase_version", "features"} <= (read_sidecar(path / _LEROBOT_INFO) or {}).keys()
    except DemoError:
        return False


def may_be_an_input(path: Path, inputs: list[Path], to: str) -> bool:
    """Whether to keep from advising that it be replaced."""
    written_as = "lerobot" if _is_lerobot(path) else "minari" if path.is_dir() else None
    if _is_conversion(path) and written_as == (to if to in _FOLDERS else None):
        return any(map(_is_conversion, inputs))
    return path.is_dir() or bool(_OTHER_FORMATS.search(path.name)) or _is_hdf5(path)


def _is_hdf5(path: Path) -> bool:
    try:
        return bool(h5py.is_hdf5(path))
    except (OSError, RuntimeError):  # it cannot be read, so it may be
        return True


def _is_conversion(path: Path) -> bool:
    try:
        if path.is_dir():
            sidecars = path / "data" / MINARI_METADATA, path / _LEROBOT_INFO
            return any(CONVENTIONS in (read_sidecar(each) or {}) for each in sidecars)
        file = open_hdf5(path)
        is_export = isinstance(file.get("data", getlink=True), h5py.HardLink)
        is_export = is_export and CONVENTIONS in file["data"].attrs
        return is_export or plain(file.attrs.get("format")) == FORMAT
    except (OSError, KeyError, RuntimeError, ValueError, TypeError):
        return False
