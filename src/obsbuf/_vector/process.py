"""One worker's life: how it starts, how it takes signals, and how it ends.

Signals are the parent's business. A worker leads a process group of its own, so what is sent to the
job's group reaches neither it nor the simulators that its envs start, and those end with it.
"""

import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import multiprocessing.resource_tracker
import operator
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from obsbuf._core import native
from obsbuf._signals import Stopwatch, python_handlers

POLL_SECONDS = 0.05  # how soon the parent notices a dead worker
_GRACE_SECONDS = 1  # before SIGTERM and before SIGKILL, for what a worker's envs left running
_HAS_GROUPS = os.name == "posix"
# What a scheduler may send to every process of a job, whatever its group.
_JOB_SIGNALS = (
    "SIGHUP",
    "SIGINT",
    "SIGQUIT",
    "SIGTERM",
    "SIGUSR1",
    "SIGUSR2",
    "SIGALRM",
    "SIGXCPU",
)
_TIMERS = ("SIGALRM", "SIGVTALRM", "SIGPROF")  # none is inherited, so one that fires is an env's
_DROP_AND_RESET = (signal.SIG_IGN, signal.SIG_DFL)  # ignoring a signal drops one that is pending


class WorkerProcess:
    """Start it and `end` it while signals are held, so that it is never half there."""

    def __init__(self, context: Any, name: str, main: Callable[[Any], None], task: Any) -> None:
        method = context.get_start_method()
        with _blocking_signals(method) as mask:
            early = _NameThatLeavesTheGroup(name, mask) if _HAS_GROUPS else name
            arguments = os.getpid(), mask, main, task
            self._process = context.Process(None, _set_up_worker, early, arguments, daemon=True)
            was_enabled = gc.isenabled()
            gc.disable()  # so that no collection runs in a forked child before `_set_up_worker`
            try:
                self._process.start()
            finally:
                self._process.name = name
                if was_enabled:
                    gc.enable()
        self._pid: int = self._process.pid
        # The status of a forkserver's child comes from the server, which a job's signal may end.
        self._handle = _handle_of(self._pid) if method == "forkserver" else None
        self._ending = ""

    def ending(self, wait: float = 0) -> str:
        """How it ended; empty while it runs."""
        if not self._ending:
            if self._handle is None:
                self._process.join(wait)
                has_ended = self._process.exitcode is not None or not _exists(self._pid)
            elif has_ended := bool(multiprocessing.connection.wait([self._handle], wait)):
                self._process.join(0 if self._process.exitcode is not None else POLL_SECONDS)
            if has_ended:
                self._ending = _describe(self._process.exitcode)
        return self._ending

    def kill(self) -> None:
        if not self.ending():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def signal_group(self, number: int) -> bool:
        """Once it has ended. False if nothing is left of its group."""
        if _HAS_GROUPS:
            with contextlib.suppress(OSError):
                os.killpg(self._pid, number)
                return True
        return False

    def close(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            os.close(handle)
        with contextlib.suppress(ValueError):  # raised if it left no status
            self._process.close()


def end(processes: Sequence[WorkerProcess]) -> None:
    """Kill those that still run, and then whatever their envs left running."""
    # What an env has left after closing may be about to finish, as a video's encoder is.
    _await_groups([each for each in processes if each.ending() == _describe(0)], 0)
    for process in processes:
        process.kill()
    for process in processes:
        while not process.ending(POLL_SECONDS):
            pass
    for process in _await_groups(processes, signal.SIGTERM):
        process.signal_group(signal.SIGKILL)
    for process in processes:
        process.close()


def _await_groups(processes: Sequence[WorkerProcess], number: int) -> list[WorkerProcess]:
    """Signal their groups, and return those that something is left of after a while."""
    left, watch = [each for each in processes if each.signal_group(number)], Stopwatch(POLL_SECONDS)
    while left and watch.seconds() < _GRACE_SECONDS:
        time.sleep(0.005)
        left = [each for each in left if each.signal_group(0)]
    return left


@contextlib.contextmanager
def _blocking_signals(start_method: str) -> Iterator[set[Any]]:
    """A child inherits the mask, and so takes no signal while it is in the job's group."""
    if not _HAS_GROUPS:
        yield set()
        return
    if start_method == "spawn":  # starting this helper would lift the mask
        multiprocessing.resource_tracker.ensure_running()
    # A forkserver would keep the mask for good, and for every later child.
    numbers = [] if start_method == "forkserver" else [*python_handlers(), *_job_signals()]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield mask
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Call:
    """Made by whoever unpickles it."""

    def __init__(self, function: Callable[..., object], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _NameThatLeavesTheGroup(str):
    """Without a fork, a child imports the parent's script before it runs anything of ours.

    That takes seconds, installs the script's handlers, and may start a simulator. Only its name is
    unpickled sooner, so that carries the first steps of `_set_up_worker`, in standard calls alone.
    """

    _calls: list[_Call]

    def __new__(cls, name: str, mask: set[Any]) -> Self:
        self = super().__new__(cls, name)
        self._calls = [_Call(os.setpgid, 0, 0)]
        for number in _job_signals():
            if number != signal.SIGALRM and signal.getsignal(number) != signal.SIG_IGN:
                self._calls += [_Call(signal.signal, number, how) for how in _DROP_AND_RESET]
        self._calls.append(_Call(signal.pthread_sigmask, signal.SIG_SETMASK, mask))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([*self._calls, str(self)], -1)


def _set_up_worker(parent: int, mask: set[Any], main: Callable[[Any], None], task: Any) -> None:
    gc.freeze()  # freeing a CUDA object that was the parent's garbage would abort a forked child
    gc.enable()
    if _HAS_GROUPS:
        os.setpgid(0, 0)
        if any(map(os.isatty, range(3))):  # or using the terminal from this group would stop it
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)
            signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    signal.set_wakeup_fd(-1)
    for number in python_handlers():
        if number not in _numbered(_TIMERS):
            signal.signal(number, signal.SIG_DFL)
    for number in _job_signals():
        native.shield_from(number, parent)
    if _HAS_GROUPS:
        for number in signal.sigpending():  # sent while it was in the job's group
            signal.sigwait([number])
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    # The sentinel is second best: siblings forked later keep it open.
    sentinel = multiprocessing.parent_process().sentinel  # type: ignore[union-attr]
    native.exit_when_ready(sentinel if (handle := _handle_of(parent)) is None else handle)
    main(task)


def _job_signals() -> list[int]:
    return _numbered(_JOB_SIGNALS)


def _numbered(names: Sequence[str]) -> list[int]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


def _handle_of(pid: int) -> int | None:
    """A descriptor that turns readable when the process ends, where the system has such."""
    try:
        return native.process_handle(pid)
    except OSError:
        return None


def _exists(pid: int) -> bool:
    """Where SIGCHLD is ignored, a child vanishes without a status."""
    try:
        if sys.platform != "win32":
            os.kill(pid, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _describe(code: int | None) -> str:
    if code is None:
        return "ended"
    if code >= 0:
        return f"exited with status {code}"
    names = {number.value: number.name for number in signal.Signals}
    hint = " (is memory running out?)" if names.get(-code) == "SIGKILL" else ""
    return f"was killed by {names.get(-code, f'signal {-code}')}{hint}"
