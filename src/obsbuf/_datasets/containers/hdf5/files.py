"""Opens HDF5 files, and says why one does not open."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from obsbuf._datasets.containers.base import Container
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.text_files import LFS_ADVICE, LFS_START, regular_file
from obsbuf._errors import printable
from obsbuf._files.hdf5 import obstacle, open_to_read

# HDF5 is not thread-safe, and some of h5py's low-level calls do not take its lock themselves.
LOCK = h5py._objects.phil
_HDF5_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError)
_CHUNK_CACHE = 1 << 19  # for each open dataset
_METADATA_CACHE = 1 << 20  # for each open file; it takes many times that in memory
_LOOKALIKES = {
    b"\x1f\x8b": "a gzip archive: unpack it",
    b"PK\x03\x04": "a zip archive: if it is npz or Zarr, end its name with .npz or .zarr.zip",
    b"\x93NUMPY": "one NumPy array: save the arrays together, with np.savez",
    b"PAR1": "a Parquet file: name the folder of its LeRobot or Minari dataset",
    b"\x80": "perhaps a pickle, which is never loaded",
    b"<": "perhaps a web page: download it again",
    b"{": "perhaps JSON: name the HDF5 file beside it, or its dataset's folder",
}


@contextlib.contextmanager
def reading(file: Container, name: str) -> Iterator[None]:
    """Turns whatever HDF5 raises into a `DemoError`."""
    try:
        yield
    except DemoError:
        raise
    except _HDF5_ERRORS as error:
        raise file.error(f"{shown(name or '/')} {_damage(error)}") from None


def encoded(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def decoded(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def open_hdf5(path: Path) -> Any:
    regular_file(path)
    try:
        file = open_to_read(path, rdcc_nbytes=_CHUNK_CACHE)
    except _HDF5_ERRORS as error:
        raise DemoError(f"{shown(path)} {_why_not(path, error)}") from None
    bound_cache(file)
    return file


def bound_cache(file: Any) -> None:
    cache = file.id.get_mdc_config()
    cache.set_initial_size = True
    cache.initial_size = cache.min_size = cache.max_size = _METADATA_CACHE
    file.id.set_mdc_config(cache)


def _why_not(path: Path, error: Exception) -> str:
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as refusal:
        return f"cannot be read: {refusal.strerror}."
    if head.startswith(LFS_START):
        return LFS_ADVICE
    if sizes := re.search(r"truncated file: eof = (\d+).*stored_eof = (\d+)", str(error)):
        return f"is truncated: it has {int(sizes[1]):,} of {int(sizes[2]):,} bytes. Copy it again."
    if "signature not found" not in str(error):
        return _damage(error)
    if ".tfrecord" in path.name:
        return "is one shard of a TensorFlow dataset. Name its folder, which has features.json."
    kind = next((f" (it is {k})" for magic, k in _LOOKALIKES.items() if head.startswith(magic)), "")
    return f"is not an HDF5 file{kind if head else ' (it is empty)'}."


def _damage(error: Exception) -> str:
    if reason := obstacle(error):
        return f"{reason}."
    cause = "Copy it again, or check that its recorder finished."
    if "bad object header version" in str(error):
        cause = "The likely cause is a recorder that was never closed."
    return f"is damaged or truncated ({printable(str(error))}). {cause}"
