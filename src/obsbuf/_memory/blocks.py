"""Zeroed memory: private, shared or on disk. A block is unmapped only when its last view dies."""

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

from obsbuf._memory.limits import promise

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # named from Python 3.13

# Blocks mapped in this process, so that a handle which comes home costs nothing.
_mapped: weakref.WeakValueDictionary[str, "SharedBlock"] = weakref.WeakValueDictionary()
_private: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def private_block(size: int, dense: int) -> mmap.mmap:
    """Map memory. Past its first `dense` bytes, most of it is expected never to be written."""
    try:
        if sys.platform == "linux":
            mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
        else:
            mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"The system refused to map {size:,} bytes: {error}") from None
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            mapping.madvise(mmap.MADV_NOHUGEPAGE)
            mapping.madvise(mmap.MADV_HUGEPAGE, 0, dense)
    _private.add(mapping)
    return mapping


def drop_inherited_blocks() -> None:
    """Zero this forked child's view of the parent's private blocks.

    Otherwise it would keep the old copy of every page that the parent overwrites, and a replay
    buffer would come to take twice its size.
    """
    if sys.platform == "linux":
        for mapping in list(_private):
            mapping.madvise(mmap.MADV_DONTNEED)


class SharedBlock:
    """Memory that pickles as a handle, which opens while the sender still holds the block."""

    def __init__(self, name: str, mapping: mmap.mmap) -> None:
        self.name = name
        self.mapping = mapping
        _mapped[name] = self


def shared_block(size: int) -> SharedBlock:
    kind = FileBlock if hasattr(os, "memfd_create") else _Named
    block = kind.create(new_name(), max(size, 1))
    promise(block.mapping, size)
    return block


def new_name() -> str:
    return f"obsbuf-{secrets.token_hex(8)}"


def _gone(reason: object) -> RuntimeError:
    return RuntimeError(
        f"Cannot open obsbuf's shared memory ({reason}). The process that sent it must still be "
        "running and hold it, on this machine, as the same user and in the same container. To keep "
        "the data or send it elsewhere, pickle `copy.deepcopy` of it."
    )


class FileBlock(SharedBlock):
    """Linux: a block that is opened through its descriptor."""

    def __init__(self, name: str, fd: int) -> None:
        self.fd = fd
        self.remove_file: Callable[[], object] = lambda: None
        weakref.finalize(self, os.close, fd).atexit = False
        super().__init__(name, mmap.mmap(fd, 0))

    @classmethod
    def create(cls, name: str, size: int) -> "FileBlock":
        """In a nameless file, which is not limited by /dev/shm and dies with its last holder."""
        import fcntl

        fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(fd, size)
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        except BaseException:
            os.close(fd)
            raise
        return cls(name, fd)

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
    fd = descriptor.detach()
    os.set_inheritable(fd, False)
    return FileBlock(name, fd)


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
