"""Replaces a folder in one step, where the file system can."""

import contextlib
import ctypes
import os
import shutil
import sys
from collections.abc import Container, Iterator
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
        else:
            _replace(new, target, aside)
        sync_folder(parent)
        sync_folder(parent.parent)
        remove(aside)


@contextlib.contextmanager
def replacing_folder(path: Path, own: Container[str]) -> Iterator[Path]:
    """As `replacing_subfolder`, for all of `path`. What is written in it needs no `fsync`.

    Entries of the old folder whose names are not among `own`, such as `.git`, are kept.
    """
    target = path.resolve()
    aside = target.with_name(f"{target.name}.obsbuf-old")
    with contextlib.ExitStack() as stack:
        with reported_as(path):
            (new := stack.enter_context(draft_for(target))).mkdir()
        yield new
        with reported_as(path):
            for each in list(new.rglob("*")):
                (sync_folder if each.is_dir() else _sync_file)(each)
            if old := next(filter(Path.exists, (target, aside)), None):
                _carry_over([each for each in old.iterdir() if each.name not in own], new)
                shutil.copymode(old, new)
            sync_folder(new)
            _replace(new, target, aside)
            sync_folder(target.parent)
        remove(aside)


def _sync_file(path: Path) -> None:
    with path.open("rb+", buffering=0) as file:
        os.fsync(file.fileno())


def _carry_over(entries: list[Path], folder: Path) -> None:
    """By hard links where the file system has them, so that the old folder stays whole."""
    for entry in entries:
        copy = folder / entry.name
        if entry.is_dir() and not entry.is_symlink():
            copy.mkdir()
            _carry_over(list(entry.iterdir()), copy)
            shutil.copystat(entry, copy)
            sync_folder(copy)
            continue
        try:
            os.link(entry, copy, follow_symlinks=False)
        except OSError:
            shutil.copy2(entry, copy, follow_symlinks=False)
            if not copy.is_symlink():
                sync_folder(copy)  # which opens it only to read, as it may be read-only


def _replace(new: Path, target: Path, aside: Path) -> None:
    if not os.path.lexists(target):
        new.rename(target)
    elif not _swap(new, target):
        remove(aside)
        target.rename(aside)
        try:
            new.rename(target)
        except BaseException:
            aside.rename(target)
            raise


def _swap(first: Path, second: Path) -> bool:
    """False, with nothing changed, if it cannot be done: off Linux, or on NFS, say."""
    if sys.platform != "linux" or not (rename := getattr(ctypes.CDLL(None), "renameat2", None)):
        return False
    return not rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
