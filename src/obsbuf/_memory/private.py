"""Zeroed memory of one process, which a vector env's forked workers let go of."""

import contextlib
import mmap
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # named from Python 3.13

# Each block with the process that mapped it, and each user with the attributes that it would lose.
_blocks: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()
_users: weakref.WeakKeyDictionary[Any, tuple[mmap.mmap | None, tuple[str, ...]]]
_users = weakref.WeakKeyDictionary()


def private_block(size: int, dense: int) -> mmap.mmap:
    """Map memory. Past its first `dense` bytes, most of it is expected never to be written.

    Whatever reads it must be named to `lose_when_dropped`, or a worker would read zeros.
    """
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
    _blocks[mapping] = os.getpid()
    return mapping


def lose_when_dropped(user: object, block: mmap.mmap | None, *attributes: str) -> None:
    """Once a worker has dropped `block`, or is ending, any use of these attributes raises."""
    _users[user] = block, attributes


@contextlib.contextmanager
def as_a_worker() -> Iterator[None]:
    """Frees the private blocks that a fork gave to this process, and at the end gives up the rest.

    It would keep the old copy of every page that the parent overwrites, and a replay buffer would
    come to take twice its size. Without a fork, it has run the top of the parent's script, whose
    `atexit` handler would save an empty buffer over the parent's file.
    """
    users = list(_users.items())
    inherited = [block for block, pid in list(_blocks.items()) if pid != os.getpid()]
    if sys.platform == "linux":
        for block in inherited:
            block.madvise(mmap.MADV_DONTNEED)
    for user, (its_block, attributes) in users:
        if its_block in inherited:
            vars(user).update(dict.fromkeys(attributes, DROPPED))
    try:
        yield
    finally:
        for user, (_, attributes) in users:
            vars(user).update(dict.fromkeys(attributes, DROPPED))


class _Dropped:
    def _refuse(self, *arguments: object) -> NoReturn:
        raise RuntimeError(
            "This buffer belongs to the parent, and a vector env's worker has none of its steps. "
            "Send the env what it needs with `call`, or give a ReplayBuffer shared=True."
        )

    __getattr__ = __setattr__ = __getitem__ = __len__ = _refuse


DROPPED: Any = _Dropped()
