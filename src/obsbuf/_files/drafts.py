"""Hidden names for work in progress, which the next attempt clears away after a kill."""

import contextlib
import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

_PREFIX = ".obsbuf-"


@contextlib.contextmanager
def draft_for(target: Path) -> Iterator[Path]:
    """An unused name beside `target`. A file or folder of that name is removed afterwards.

    Beside it lies a lock that the kernel drops when its holder dies, which is how earlier drafts of
    this target are known to be abandoned. Where locks do not work, they stay.
    """
    prefix = f"{_PREFIX}{zlib.crc32(os.fsencode(target.name)):08x}-"
    clear_abandoned(target.parent, prefix)
    lock = target.with_name(f"{prefix}{secrets.token_hex(8)}.lock")
    with lock.open("xb") as file:
        try:
            _take(file.fileno(), wait=True)  # another process may be taking it for abandoned
            yield lock.with_suffix(".part")
        finally:
            if sys.platform == "win32":  # which removes no open file
                file.close()
            _clear(lock)


def clear_abandoned(folder: Path, prefix: str = _PREFIX) -> None:
    for earlier in list(folder.glob(f"{prefix}*.lock")):
        with contextlib.suppress(OSError), earlier.open("rb+") as file:
            if _take(file.fileno(), wait=False):
                _clear(earlier)


def _take(fd: int, *, wait: bool) -> bool:
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
    return False


def _clear(lock: Path) -> None:
    remove(lock.with_suffix(".part"))
    lock.unlink(missing_ok=True)


def remove(path: Path) -> None:
    """Remove a file, a link or a whole folder, if there is one."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
