"""Zeroed memory of one process, which a vector env's forked workers let go of."""

import contextlib
import mmap
import sys
import weakref
from typing import Any, NoReturn

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # named from Python 3.13

_blocks: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_users: weakref.WeakKeyDictionary[Any, tuple[str, ...]] = weakref.WeakKeyDictionary()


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
    _blocks.add(mapping)
    return mapping


def lose_when_dropped(user: object, *attributes: str) -> None:
    """After `drop_inherited_blocks`, any use of these attributes of `user` raises."""
    _users[user] = attributes


def drop_inherited_blocks() -> None:
    """Free this forked child's view of the parent's private blocks.

    Otherwise it would keep the old copy of every page that the parent overwrites, and a replay
    buffer would come to take twice its size.
    """
    if sys.platform == "linux":
        for mapping in list(_blocks):
            mapping.madvise(mmap.MADV_DONTNEED)
        for user, attributes in list(_users.items()):
            vars(user).update(dict.fromkeys(attributes, DROPPED))


class _Dropped:
    def _refuse(self, *arguments: object) -> NoReturn:
        raise RuntimeError(
            "This buffer belongs to the parent, and a vector env's worker has none of its steps. "
            "Send the env what it needs with `call`, or give a ReplayBuffer shared=True."
        )

    __getattr__ = __setattr__ = __getitem__ = __len__ = _refuse


DROPPED: Any = _Dropped()
