"""Zeroed memory of one process, which a vector env's forked workers let go of."""

import contextlib
import mmap
import multiprocessing
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # named from Python 3.13

WORKER_NAME = "obsbuf-worker-"  # and its number

# Each block with the process that mapped it; each user with its block and what it would lose.
_blocks: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()
_users: weakref.WeakKeyDictionary[Any, tuple[mmap.mmap, tuple[str, ...]]]
_users = weakref.WeakKeyDictionary()
_is_serving = False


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
        raise MemoryError(
            f"The system refused to map {size:,} bytes ({error}). Store fewer steps."
        ) from None
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            mapping.madvise(mmap.MADV_NOHUGEPAGE)
            mapping.madvise(mmap.MADV_HUGEPAGE, 0, dense)
    _blocks[mapping] = os.getpid()
    return mapping


def lose_when_dropped(user: object, block: mmap.mmap, *attributes: str) -> None:
    """Once a worker has dropped `block`, any use of these attributes of `user` raises."""
    _users[user] = block, attributes


@contextlib.contextmanager
def as_a_worker() -> Iterator[None]:
    """Frees the private blocks that a fork gave to this process.

    It would keep the old copy of every page that the parent overwrites, and a replay buffer would
    come to take twice its size.
    """
    global _is_serving
    inherited = [block for block, pid in list(_blocks.items()) if pid != os.getpid()]
    if sys.platform == "linux":
        for block in inherited:
            block.madvise(mmap.MADV_DONTNEED)
    for user, (block, attributes) in list(_users.items()):
        if block in inherited:
            vars(user).update(dict.fromkeys(attributes, DROPPED))
    _is_serving = True
    try:
        yield
    finally:
        _is_serving = False


def is_rerunning_the_script() -> bool:
    """Whether this is a child that was not forked, and is importing its parent's script."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def is_at_work() -> bool:
    """For such a child: false if only that script, or a handler of it, can be calling."""
    is_worker = multiprocessing.current_process().name.startswith(WORKER_NAME)
    return _is_serving if is_worker else multiprocessing.parent_process() is not None


class _Dropped:
    def _refuse(self, *arguments: object) -> NoReturn:
        raise RuntimeError(
            "This buffer belongs to the parent, and a vector env's worker has none of its steps. "
            "Send the env what it needs with `call`, or give a ReplayBuffer shared=True."
        )

    __getattr__ = __setattr__ = __getitem__ = __len__ = _refuse


DROPPED: Any = _Dropped()
