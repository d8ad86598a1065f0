"""Replaces a folder in one step, where the file system can."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from obsbuf._files.atomic import reported_as, sync_folder
from obsbuf._files.drafts import draft_for, remove

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def replacing_subfolder(path: Path, name: str) -> Iterator[Path]:
    """An empty folder that takes the place of `path / name` if the block ends without an error.

    `path` appears with it if it is absent. Where two folders cannot swap, the old one waits as
    `NAME.obsbuf-old` until the new one is in place.
    """
    parent = path.resolve()
    target, aside = parent / name, parent / f"{name}.obsbuf-old"
    with contextlib.ExitStack() as stack:
        with reported_as(path):
            draft = stack.enter_context(draft_for(parent))
            (new := draft / name).mkdir(parents=True)
        yield new
        sync_folder(draft)
        if not parent.exists():
            draft.rename(parent)
        elif not os.path.lexists(target):
            new.rename(target)
        elif not _swap(new, target):
            remove(aside)
            target.rename(aside)
            try:
                new.rename(target)
            except BaseException:
                aside.rename(target)
                raise
        sync_folder(parent)
        sync_folder(parent.parent)
        remove(aside)


def _swap(first: Path, second: Path) -> bool:
    """False, with nothing changed, if it cannot be done: off Linux, or on NFS, say."""
    if sys.platform != "linux" or not (rename := getattr(ctypes.CDLL(None), "renameat2", None)):
        return False
    return not rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
