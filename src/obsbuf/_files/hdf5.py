"""Opens an HDF5 file and moves its rows, and tells what stands in the way from damage to it."""

import errno
import os
import re
from typing import Any

_BUSY = (
    "is open for writing, or was never closed. Let its recorder finish; if that has crashed, run"
    " `h5clear -s` on a copy"
)
_OTHER_LOCKING = "flag values don't match"


def open_to_read(path: str | os.PathLike[str], **options: Any) -> Any:
    """An `h5py.File` whose bytes lie behind one descriptor, whatever `HDF5_DRIVER` says.

    It takes HDF5's lock where the file system has locks. Where this process has the file open
    already, HDF5 insists on the same `locking`, and has no call that tells which that was.
    """
    import h5py

    for locking in (None, False, True, "best-effort"):
        try:
            file = h5py.File(path, "r", driver="sec2", locking=locking, **options)
            break
        except OSError as error:
            if locking == "best-effort" or not (
                _lacks_locks(error) or _OTHER_LOCKING in str(error)
            ):
                raise
    return file


def transfer(dataset: Any, start: int, rows: Any, *, writes: bool) -> None:
    """Read or write a run of rows, which is not empty, in a fraction of the time of slicing."""
    from h5py import h5s

    (place := dataset.id.get_space()).select_hyperslab((start, *[0] * (rows.ndim - 1)), rows.shape)
    (dataset.id.write if writes else dataset.id.read)(h5s.create_simple(rows.shape), place, rows)


def obstacle(error: Exception) -> str | None:
    """What HDF5's error says about a file that may well be sound, to follow the file's name."""
    text, number = str(error), _errno(error)
    if _lacks_locks(error):
        return "is on a file system without locks. Set HDF5_USE_FILE_LOCKING=FALSE"
    if "already open for write" in text or (number and "unable to lock file" in text):
        return _BUSY
    if _OTHER_LOCKING in text:
        return "is in a file that this process has open with another `locking`. Close that first"
    if "driver should be used" in text:
        return "is one part of a family or split file. Join the parts with `h5repack`"
    return f"cannot be read: {os.strerror(number)}" if number else None


def _lacks_locks(error: Exception) -> bool:
    is_held = _errno(error) in (errno.EAGAIN, errno.EACCES)
    return "unable to lock file" in str(error) and not is_held


def _errno(error: Exception) -> int:
    """h5py has it as an attribute only of some classes."""
    stated = re.search(r"errno = (\d+), error message", str(error))
    return int(stated[1]) if stated else 0
