"""Whether helper threads make a busy machine slower, for the caller or for the other processes."""

import contextlib
import multiprocessing
import os
import time
from pathlib import Path

from benchmarks.contenders import with_obsbuf
from benchmarks.results import CannotRun, Row, aim, within
from benchmarks.timing import CORES, sized, summary, take_turns
from benchmarks.workloads import ATARI, RGBD

_TURN = sized(0.4, 0.05)
_APART = 16  # counters from one process's to the next, so that they share no cache line


def _count(counters, at):
    while True:
        sum(range(2000))
        counters[at] += 1


@contextlib.contextmanager
def _every_core_busy():
    """Gives a function that tells how much work the processes have done."""
    context = multiprocessing.get_context("fork")
    counters = context.RawArray("q", CORES * _APART)
    places = range(0, len(counters), _APART)
    processes = [context.Process(target=_count, args=(counters, at), daemon=True) for at in places]
    for process, core in zip(processes, os.sched_getaffinity(0), strict=False):
        process.start()
        os.sched_setaffinity(process.pid, [core])  # or the caller has a core to itself at times
    try:
        yield lambda: sum(counters)
    finally:
        for process in processes:
            process.kill()


def _without_helpers(workload):
    """A buffer that is made on one core keeps to one thread."""

    def threads():
        return {task.name for task in Path("/proc/self/task").iterdir()}

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    contender = with_obsbuf(workload)
    os.sched_setaffinity(0, cores)
    time.sleep(0.5)  # until an earlier buffer's helpers have ended
    before = threads()
    contender.sample()
    if threads() - before:
        raise RuntimeError("The buffer that should use one thread started more.")
    return contender


def _rows(workload, progress):
    buffers = {"one thread": _without_helpers(workload), "obsbuf": with_obsbuf(workload)}

    for buffer in [*buffers.values()] * 2:  # the first batches get fresh pages
        buffer.sample()

    def window(work):
        """Seconds for a call, and the others' progress in a second."""
        calls, done, start = 0, progress(), time.perf_counter()
        while (seconds := time.perf_counter() - start) < _TURN:
            work()
            calls += 1
        return seconds / calls, (progress() - done) / seconds

    works = {name: buffer.sample for name, buffer in buffers.items()}
    works["undisturbed"] = lambda: time.sleep(_TURN)
    windows = take_turns(lambda name: window(works[name]), works, 9)
    full_rate = summary([rate for _, rate in windows.pop("undisturbed")]).median
    costs = {
        "`sample`": lambda seconds, rate: seconds,
        "the others' work lost to a `sample`": lambda seconds, rate: (
            seconds * CORES * (1 - rate / full_rate)
        ),
    }
    for label, cost in costs.items():
        figures = {name: summary([cost(*w) for w in each]) for name, each in windows.items()}
        if min(figure.median for figure in figures.values()) <= 0:
            raise CannotRun("other work on the machine hides what a sample costs the others")
        goals = [aim(within(1, "one thread"))]
        yield Row(f"{label}, `{workload.name}`", figures, goals, references=["one thread"])


def busy():
    if CORES == 1:
        raise CannotRun("obsbuf starts no helper threads on one core")
    with _every_core_busy() as progress:
        for workload in (RGBD, ATARI):
            yield from _rows(workload, progress)
