"""Zeroed memory that is shared, or on disk. A block is unmapped only when its last view dies."""

import contextlib
import functools
import mmap
import os
import secrets
import stat
import sys
import tempfile
import weakref
from collections.abc import Callable
from multiprocessing import context, reduction, shared_memory
from pathlib import Path
from typing import Any

from obsbuf._core import native
from obsbuf._memory.limits import count_as_used

_ADD_SEALS, _SEAL_SHRINK, _SEAL_GROW = 1033, 2, 4  # which conda's `fcntl` does not name
_HAS_MEMORY_FILES = sys.platform == "linux"

# Blocks mapped in this process, so that a handle which comes home costs nothing.
_mapped: weakref.WeakValueDictionary[str, "SharedBlock"] = weakref.WeakValueDictionary()


class SharedBlock:
    """Memory that pickles as a handle, which opens while the sender still holds the block."""

    def __init__(self, name: str, mapping: mmap.mmap) -> None:
        self.name = name
        self.mapping = mapping
        _mapped[name] = self


class UnsizedBlock:
    """A block whose size is not known yet, for processes that start before it is.

    They inherit its descriptor. A later handle would open through /proc, which a process that has
    dropped root closes even to its own children.
    """

    def __init__(self, name: str = "", descriptor: Any = None) -> None:
        self._name, self._fd = name or new_name(), -1
        if _HAS_MEMORY_FILES:
            self._fd = _detached(descriptor) if descriptor else native.memory_file(self._name)
            weakref.finalize(self, os.close, self._fd).atexit = False

    def create(self, size: int) -> SharedBlock:
        """On Linux in a nameless file, which /dev/shm does not limit. Its last holder frees it."""
        if self._fd < 0:
            return _Named.create(self._name, size)
        import fcntl

        os.ftruncate(self._fd, size)
        fcntl.fcntl(self._fd, _ADD_SEALS, _SEAL_SHRINK | _SEAL_GROW)
        return self.open()

    def open(self) -> SharedBlock:
        """Once some process has called `create`."""
        return _attach(self._name) if self._fd < 0 else FileBlock(self._name, os.dup(self._fd))

    def __reduce__(self) -> tuple[Any, ...]:
        return UnsizedBlock, (self._name, None if self._fd < 0 else reduction.DupFd(self._fd))


def shared_block(size: int, unsized: UnsizedBlock | None = None) -> SharedBlock:
    block = (unsized or UnsizedBlock()).create(max(size, 1))
    count_as_used(block.mapping, size)
    return block


def new_name() -> str:
    return f"obsbuf-{secrets.token_hex(8)}"


def _gone(reason: object) -> RuntimeError:
    return RuntimeError(
        f"Cannot open obsbuf's shared memory ({reason}). The process that sent it must still be "
        "running and hold it, on this machine, as the same user and in the same container. If it "
        "has changed user, pass the handle as an argument of a new Process. To keep the data or "
        "send it elsewhere, pickle `copy.deepcopy` of an array, or `save` a buffer."
    )


class FileBlock(SharedBlock):
    """Linux: a block that is opened through its descriptor."""

    def __init__(self, name: str, fd: int) -> None:
        self.fd = fd
        self.remove_file: Callable[[], object] = lambda: None
        weakref.finalize(self, os.close, fd).atexit = False
        super().__init__(name, mmap.mmap(fd, 0))

    @classmethod
    def on_disk(cls, path: Path, size: int, reserved: int) -> "FileBlock":
        """In a sparse file at `path`, or a nameless one if that is a folder. It ends with its name.

        The file is removed when this process lets go of the block.
        """
        name, named = new_name(), None if path.is_dir() else path.resolve()
        if named and named.exists() and (not named.is_file() or named.stat().st_size):
            fix = "Remove it, or name a folder. To go on from a saved file, use ReplayBuffer.load."
            raise FileExistsError(f"storage: expected a new file, found {str(path)!r}. {fix}")
        with named.open("ab+") if named else tempfile.TemporaryFile(dir=path) as file:
            remove = functools.partial(_remove, named, os.fstat(file.fileno()), os.getpid())
            try:
                fd = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDWR | os.O_CLOEXEC)
                block = cls(name, _sized(fd, size, reserved, name.encode()))
            except BaseException:
                remove()
                raise
        block.remove_file = weakref.finalize(block, remove)
        return block

    def __reduce__(self) -> tuple[Any, ...]:
        # A process that is being started inherits the descriptor, so its parent may let go at once.
        # At any other time DupFd would load only once, and only in a relative.
        if context.get_spawning_popen() is not None:
            return _inherit, (self.name, reduction.DupFd(self.fd))
        return _reopen, (self.name, os.getpid(), self.fd)


def _sized(fd: int, size: int, reserved: int, ending: bytes) -> int:
    try:
        os.posix_fallocate(fd, 0, reserved)  # a full disk fails here, not as SIGBUS later
        os.pwrite(fd, ending, size)
    except BaseException:
        os.close(fd)
        raise
    return fd


def _remove(path: Path | None, made: os.stat_result, creator: int) -> None:
    with contextlib.suppress(OSError):
        if path and os.getpid() == creator and os.path.samestat(path.stat(), made):
            path.unlink()


def _inherit(name: str, descriptor: Any) -> SharedBlock:
    return FileBlock(name, _detached(descriptor))


def _detached(descriptor: Any) -> int:
    os.set_inheritable(fd := int(descriptor.detach()), False)
    return fd


def _reopen(name: str, pid: int, fd: int) -> SharedBlock:
    if block := _mapped.get(name):
        return block

    def is_ours(fd: int) -> bool:  # pids and descriptors get reused; the name is random
        ending = os.pread(fd, len(name), max(0, os.fstat(fd).st_size - len(name)))
        link = str(Path(f"/proc/self/fd/{fd}").readlink())
        return link.startswith(f"/memfd:{name}") or ending == name.encode()

    try:
        if stat.S_ISREG((link := Path(f"/proc/{pid}/fd/{fd}")).stat().st_mode):
            if is_ours(fd := os.open(link, os.O_RDWR | os.O_CLOEXEC)):
                return FileBlock(name, fd)
            os.close(fd)
    except OSError as error:
        raise _gone(error) from None
    raise _gone(f"process {pid} has released it")


class _Segment(shared_memory.SharedMemory):
    def close(self) -> None:
        """Leave the mapping to its last view; the base class would raise while one lives."""
        if (fd := self.__dict__.pop("_fd", -1)) >= 0:
            os.close(fd)


class _Named(SharedBlock):
    """macOS and Windows: the standard library's shared memory, unlinked by its creator."""

    def __init__(self, segment: _Segment) -> None:
        self._segment = segment
        super().__init__(segment.name, segment._mmap)  # type: ignore[attr-defined]

    @classmethod
    def create(cls, name: str, size: int) -> SharedBlock:
        block = cls(segment := _Segment(name, create=True, size=size))
        weakref.finalize(block, _unlink, segment, os.getpid())
        if hasattr(os, "posix_fallocate"):  # a full /dev/shm fails here, not as SIGBUS later
            os.posix_fallocate(segment._fd, 0, size)  # type: ignore[attr-defined]
        return block

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (self.name,)


def _unlink(segment: _Segment, creator: int) -> None:
    if os.getpid() == creator:
        segment.unlink()


def _attach(name: str) -> SharedBlock:
    if block := _mapped.get(name):
        return block
    # A tracked segment is deleted when a process that merely attached to it exits.
    try:
        if sys.version_info >= (3, 13):
            return _Named(_Segment(name, track=False))
        from unittest import mock

        with mock.patch("multiprocessing.resource_tracker.register"):
            return _Named(_Segment(name))
    except OSError as error:
        raise _gone(error) from None
