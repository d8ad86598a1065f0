"""Zeroed memory, private or shared. A block is unmapped when its last view dies, never before."""

import contextlib
import mmap
import os
import secrets
import sys
import weakref
from multiprocessing import context, reduction, shared_memory
from pathlib import Path
from typing import Any

from obsbuf._memory.limits import promise

# Blocks mapped in this process, so that a handle which comes home costs nothing.
_mapped: weakref.WeakValueDictionary[str, "SharedBlock"] = weakref.WeakValueDictionary()
_private: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def private_block(size: int, *, sparse: bool = False) -> mmap.mmap:
    """Map memory. Most of a `sparse` block is expected never to be written."""
    try:
        mapping = mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"The system refused to map {size:,} bytes: {error}") from None
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            mapping.madvise(mmap.MADV_NOHUGEPAGE if sparse else mmap.MADV_HUGEPAGE)
    if not sparse:
        promise(mapping)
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
    kind = _Memfd if hasattr(os, "memfd_create") else _Named
    block = kind.create(f"obsbuf-{secrets.token_hex(8)}", max(size, 1))
    promise(block.mapping)
    return block


def _gone(reason: object) -> RuntimeError:
    return RuntimeError(
        f"Cannot open obsbuf's shared memory ({reason}). The process that sent it must still be "
        "running and hold it, on this machine, as the same user and in the same container. To keep "
        "the data or send it elsewhere, pickle `copy.deepcopy` of it."
    )


class _Memfd(SharedBlock):
    """Linux: a nameless file, which is not limited by /dev/shm and dies with its last holder."""

    def __init__(self, name: str, fd: int) -> None:
        self._fd = fd
        weakref.finalize(self, os.close, fd).atexit = False
        super().__init__(name, mmap.mmap(fd, 0))

    @classmethod
    def create(cls, name: str, size: int) -> SharedBlock:
        import fcntl

        fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(fd, size)
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        except BaseException:
            os.close(fd)
            raise
        return cls(name, fd)

    def __reduce__(self) -> tuple[Any, ...]:
        # A process that is being started inherits the descriptor, so its parent may let go at once.
        # At any other time DupFd would load only once, and only in a relative.
        if context.get_spawning_popen() is not None:
            return _inherit, (self.name, reduction.DupFd(self._fd))
        return _reopen, (self.name, os.getpid(), self._fd)


def _inherit(name: str, descriptor: Any) -> SharedBlock:
    fd = descriptor.detach()
    os.set_inheritable(fd, False)
    return _Memfd(name, fd)


def _reopen(name: str, pid: int, fd: int) -> SharedBlock:
    if block := _mapped.get(name):
        return block

    def is_ours(link: Path) -> bool:  # pids and descriptors get reused; the name is random
        return str(link.readlink()).startswith(f"/memfd:{name}")

    try:
        if is_ours(link := Path(f"/proc/{pid}/fd/{fd}")):
            fd = os.open(link, os.O_RDWR | os.O_CLOEXEC)
            if is_ours(Path(f"/proc/self/fd/{fd}")):
                return _Memfd(name, fd)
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
