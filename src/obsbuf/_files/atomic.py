"""Replaces a file in one step: a kill, a full disk or a power cut leaves the old or the new."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from obsbuf._files.drafts import draft_for
from obsbuf._files.library import using_h5py
from obsbuf._signals import HeldSignals
from obsbuf._threads import give_up_if_hurried


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """An unbuffered file that takes the place of `path` if the block ends without an error."""
    target = Path(path).resolve()  # a link keeps pointing at the file
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "Expected the name of a regular file", os.fspath(path))
    with contextlib.ExitStack() as stack:
        with reported_as(path):
            if not (file := (nameless := _open_nameless(target.parent))):
                draft = stack.enter_context(draft_for(target))
                file = draft.open("xb+", buffering=0)
        with file:
            yield file
            os.fsync(file.fileno())
            if nameless:  # with a `dir_fd`, which an absolute path ignores, links are followed
                draft = stack.enter_context(draft_for(target))
                os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno())
        if target.exists():
            draft.chmod(stat.S_IMODE(target.stat().st_mode))
        draft.replace(target)
    sync_folder(target.parent)


@contextlib.contextmanager
def reported_as(path: str | os.PathLike[str]) -> Iterator[None]:
    """An `OSError` names the path that the user gave, in place of a draft's."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def sync_folder(path: Path) -> None:
    """Make a rename in it last through a power cut."""
    if os.name == "posix":
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _open_nameless(folder: Path) -> BinaryIO | None:
    """A file that a kill cannot leave behind, where the system has such."""
    if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").exists():
        with contextlib.suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "rb+", buffering=0)
    return None


@contextlib.contextmanager
def replacing_hdf5(path: str | os.PathLike[str]) -> Iterator[tuple[Any, Callable[[], None]]]:
    """As `replacing`, for an `h5py.File` whose metadata has checksums.

    HDF5 may crash after a write that fails, so it is never told of one, and no signal handler runs
    inside it. The second item raises such an error, and runs the handlers: call it between pieces
    of work.
    """

    def check() -> None:
        signals.handle()
        give_up_if_hurried()
        sink.check()

    # Held over the renaming too, in which an interrupt could leave the draft's lock behind.
    with using_h5py() as h5py, HeldSignals() as signals, replacing(path) as file:
        sink = _Sink(file, os.fspath(path))
        try:
            with h5py.File(sink, "w", libver=("v110", "v110")) as opened:
                yield opened, check
        finally:
            sink.check()  # also in place of whatever the lost writes led to
        signals.handle()


class _Sink:
    """A file that notes its first error, and then only pretends to write."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        self._error: OSError | None = None
        self.read, self.seek, self.tell, self.flush = file.read, file.seek, file.tell, file.flush
        self.readinto = file.readinto  # type: ignore[attr-defined]

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        with self._noting():
            while rest and not self._error:
                rest = rest[self._file.write(rest) :]
        return len(whole)

    def truncate(self, size: int) -> int:
        with self._noting():
            self._file.truncate(size)
        return size

    def check(self) -> None:
        if self._error is not None:
            raise self._error from None

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._error = self._error or OSError(error.errno, error.strerror, self._name)
