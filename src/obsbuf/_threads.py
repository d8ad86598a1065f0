"""Work on other threads that neither Ctrl-C nor the end of the program can leave stuck.

The standard library's events, futures and executors take locks in Python code, where a
`KeyboardInterrupt` can leave one held for good. Only locks written in C are used here.
"""

import atexit
import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from obsbuf._signals import HeldSignals

_T = TypeVar("_T")


_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe_lock() -> contextlib.AbstractContextManager[Any]:
    """Free in a forked child, which lacks the holding thread. A signal handler may re-enter."""
    _locks.add(lock := threading.RLock())
    return lock


class Latch:
    """Opens once, and any number of threads may wait for that."""

    def __init__(self) -> None:
        self.is_open = False
        self._bell = threading.Lock()
        self._bell.acquire()

    def open(self) -> None:
        self.is_open = True
        self._bell.release()

    def wait(self) -> None:
        while not self.is_open:
            if self._bell.acquire(
                timeout=0.1
            ):  # the timeout, for a waiter that is interrupted here
                self._bell.release()


class Task(Generic[_T]):
    """A call that is made once. `done` may be kept without keeping the result alive."""

    def __init__(self, function: Callable[[], _T]) -> None:
        self.done, self._calls, self._running = Latch(), [function], threading.Lock()
        self._error: BaseException | None = None

    def run(self) -> None:
        """Make the call. If another thread has begun it, wait for that instead."""
        with self._running:  # C's lock, which an interrupt cannot leave held
            if not self._calls:
                return
            try:
                self._value = self._calls.pop()()  # popped, as a finished task may stay queued
            except BaseException as error:
                self._error = error
            finally:
                self.done.open()

    def drop(self) -> None:
        """In place of `run`. Only a daemon thread at exit can still want the result."""
        self._error = SystemExit()
        self.done.open()

    def result(self) -> _T:
        self.done.wait()
        try:
            if self._error:
                raise self._error
            return self._value
        finally:
            self._error = None  # or its traceback and this task would keep each other alive


class Background:
    """A thread that runs tasks in order. When this is dropped, so are those that have not begun."""

    def __init__(self, name: str) -> None:
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        with HeldSignals():  # `is_alive` and `start` are not safe from interrupts either
            # Once the main thread has returned, Python may refuse threads, and callers do the work.
            self._has_thread = threading.main_thread().is_alive()
            if self._has_thread:
                arguments = self._tasks, weakref.ref(self, self._tasks.put)
                threading.Thread(None, _serve, name, arguments, daemon=True).start()

    def submit(self, function: Callable[..., _T], *arguments: Any) -> Task[_T]:
        task = Task(lambda: function(*arguments))
        if self._has_thread and not _exit.has_begun:
            self._tasks.put(task)
            _exit.last_tasks[self] = task.done
        else:
            task.run()
        return task


def _serve(tasks: "queue.SimpleQueue[Any]", owner: Callable[[], object]) -> None:
    while isinstance(task := tasks.get(), Task):
        with contextlib.suppress(SystemExit), delaying_exit():
            if owner() is not None:
                task.run()
        if not task.done.is_open:
            task.drop()
        del task  # so that a batch is free as soon as its user lets go


@contextlib.contextmanager
def delaying_exit() -> Iterator[None]:
    """The program does not end while a daemon thread is in this block.

    Python would stop the thread wherever it is, which crashes or hangs inside HDF5 or torch. A
    thread that comes too late to enter just ends.
    """
    if not threading.current_thread().daemon:
        yield
        return
    is_inside = threading.get_ident() in _exit.delays
    if not is_inside:
        _exit.delays[threading.get_ident()] = Latch()
    try:
        if _exit.has_begun and not is_inside:
            raise SystemExit
        yield
    finally:
        if not is_inside:
            _exit.delays.pop(threading.get_ident()).open()


def give_up_if_hurried() -> None:
    """For long work in `delaying_exit`: Ctrl-C during the wait for it ends its thread here."""
    if _exit.is_hurried:
        raise SystemExit


def after_exit_handlers(function: Callable[[], object]) -> None:
    """Call this at exit, when no `atexit` handler and no `delaying_exit` block is left."""
    _exit.last_calls.append(function)


class _Exit:
    def __init__(self) -> None:
        self.has_begun = self.is_hurried = False
        self.delays: dict[int, Latch] = {}
        self.last_tasks: weakref.WeakKeyDictionary[Background, Latch] = weakref.WeakKeyDictionary()
        self.last_calls: list[Callable[[], object]] = []

    def finish(self) -> None:
        self._wait([*self.last_tasks.copy().values()])  # a `__del__` may yet ask for those
        self.has_begun = True
        self._wait([*self.delays.values()])
        for function in self.last_calls:
            function()

    def _wait(self, latches: list[Latch]) -> None:
        for latch in latches:
            while not latch.is_open:
                try:
                    latch.wait()
                except (KeyboardInterrupt, SystemExit):
                    self.is_hurried = True


class _AfterHandlers:
    """`atexit` lets go of its handlers once all have run, whichever was registered first."""

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        if not threading.main_thread().is_alive():  # else a forked child is clearing them
            _exit.finish()


def _start_in_child() -> None:
    _exit.delays.clear()
    _exit.last_tasks.clear()
    for lock in _locks:
        if lock.acquire(blocking=False):  # free, or this thread's own to release
            lock.release()
        else:
            lock._at_fork_reinit()


_exit = _Exit()
atexit.register(_AfterHandlers())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_in_child)
