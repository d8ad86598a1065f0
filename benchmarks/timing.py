"""Measures contenders in turns, and the memcpy that limits them."""

import ctypes
import functools
import gc
import itertools
import mmap
import operator
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.jobs import QUICK_VARIABLE
from benchmarks.results import Figure, Row, hides
from obsbuf._memory.limits import available_cores


def sized(full, quick):
    return quick if os.environ.get(QUICK_VARIABLE) else full


CORES = available_cores()
ROUNDS = 11
SECONDS_PER_TURN = sized(0.06, 0.002)
_PAST_THE_CACHES = sized(1 << 29, 1 << 20)


def in_turn(calls):
    """A function that makes the next of these calls, with no Python frame of its own."""
    return functools.partial(next, map(operator.call, itertools.cycle(calls)))


def race(jobs, rounds=ROUNDS, *, per=1, clock=time.perf_counter, turn=SECONDS_PER_TURN, rest=None):
    """Seconds for one call of each job, divided by `per`.

    Every round times every job, so that noise hits all. `rest` has the seconds for which a job
    keeps cores busy after its last call.
    """

    def timed(job, repeats, clock=clock):
        start = clock()
        for _ in range(repeats):
            job()
        return (clock() - start) / repeats

    repeats = {}
    for name, job in jobs.items():
        seconds = timed(job, 1, time.perf_counter)
        for _ in range(2 if seconds < 10 * turn else 0):  # the first calls are the slowest
            seconds = timed(job, max(1, round(turn / 4 / seconds)), time.perf_counter)
        repeats[name] = max(1, round(turn / seconds))
        time.sleep((rest or {}).get(name, 0))

    def measure(name):
        if repeats[name] > 1:  # takes back the caches and wakes its workers
            timed(jobs[name], max(1, repeats[name] // 8))
        seconds = timed(jobs[name], repeats[name]) / per
        time.sleep((rest or {}).get(name, 0))
        return seconds

    return {name: summary(values) for name, values in take_turns(measure, jobs, rounds).items()}


def take_turns(measure, names, rounds):
    """Each name's measurements. The order changes, so that none always follows the same rival."""
    values, rng = {name: [] for name in names}, np.random.default_rng(0)
    for _ in range(sized(rounds, 2)):
        for name in rng.permutation(list(names)).tolist():
            values[name].append(measure(name))
    return values


def summary(values):
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return Figure(median, (high - low) / 2 / abs(median))


def memcpy(size, cold=None):
    """Jobs that copy `size` bytes, on one core and on all. The `cold` side is not in the cache."""
    size = int(size)
    count = max(2, _PAST_THE_CACHES // size) if cold else 1
    warm, many = np.ones(size, np.uint8), np.ones((count, size), np.uint8)
    pairs = [(each, warm) if cold == "target" else (warm, each) for each in many]
    jobs = {"memcpy": in_turn([functools.partial(np.copyto, *pair) for pair in pairs])}
    if CORES > 1 and size >= 1 << 20:
        pool = ThreadPoolExecutor(CORES - 1)

        def spread(mine, *others):
            copies = [pool.submit(np.copyto, *part) for part in others]
            np.copyto(*mine)
            for copy in copies:
                copy.result()

        parts = [zip(*(np.array_split(a, CORES) for a in pair), strict=True) for pair in pairs]
        calls = [functools.partial(spread, *part) for part in parts]
        jobs[f"memcpy on {CORES} cores"] = in_turn(calls)
    return jobs


def overlap(label, buffer, step, goal, steps=100):
    """A learner's step: fed by `prefetch`, after each sample, and alone.

    Each run starts prefetching anew and pays for it, so no batch is gathered in another's time.
    """
    steps = sized(steps, 3)

    def run(batches):
        for batch in itertools.islice(batches(), steps):
            step(batch)

    sources = {
        "obsbuf": buffer.prefetch,
        "in turn": lambda: iter(buffer.sample, None),
        "step": functools.partial(itertools.repeat, buffer.sample()),
    }
    runs = {name: functools.partial(run, source) for name, source in sources.items()}
    return Row(label, race(runs, 5, per=steps), [hides(goal)], references=["in turn", "step"])


def bytes_per_step(make, steps):
    """The resident memory that comes back when what `make` returns is dropped."""
    buffer = make()
    before = _resident_bytes()
    del buffer
    return Figure((before - _resident_bytes()) / steps)


def _resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or freed arrays stay in the heap
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
