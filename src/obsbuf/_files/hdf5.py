"""Opens an HDF5 file and moves its rows, and tells what stands in the way from damage to it."""

import errno
import os
import re
from typing import Any

from obsbuf._memory.packing import Shape, Spec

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


def growing_dataset(file: Any, name: str, row: Spec, chunks: Shape) -> Any:
    """The id of one with no rows. h5py's own would fill and copy each chunk before writing it."""
    from h5py import h5d, h5p, h5s, h5t

    layout, link, access = map(
        h5p.create, (h5p.DATASET_CREATE, h5p.LINK_CREATE, h5p.DATASET_ACCESS)
    )
    layout.set_chunk(chunks)
    layout.set_fill_time(h5d.FILL_TIME_NEVER)
    layout.set_obj_track_times(False)
    link.set_create_intermediate_group(True)
    link.set_char_encoding(h5t.CSET_UTF8)
    access.set_chunk_cache(1, 0, 1.0)
    space = h5s.create_simple((0, *row.shape), tuple(n or h5s.UNLIMITED for n in (0, *row.shape)))
    kind = h5t.py_create(row.dtype, logical=True)
    return h5d.create(file.id, name.encode(), kind, space, dcpl=layout, lcpl=link, dapl=access)


def transfer(dataset: Any, start: int, rows: Any, *, writes: bool) -> None:
    """Read or write one or more rows by a dataset's id, which is far quicker than slicing."""
    from h5py import h5s

    (place := dataset.get_space()).select_hyperslab((start, *[0] * (rows.ndim - 1)), rows.shape)
    (dataset.write if writes else dataset.read)(h5s.create_simple(rows.shape), place, rows)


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
