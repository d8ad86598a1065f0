"""Times contenders in turns, and reports ratios within the run."""

import ctypes
import functools
import gc
import itertools
import mmap
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

ROUNDS = 15
SECONDS_PER_ROUND = 0.1


@dataclass
class Figure:
    median: float
    spread: float = 0.0  # half the interquartile range, as a share of the median


def race(jobs, rounds=ROUNDS):
    """Seconds for one call of each job. Every round times every job, so that noise hits all."""
    repeats = {name: _calibrate(job) for name, job in jobs.items()}
    times = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            times[name].append(_time(job, repeats[name]))
    return {name: _figure(values) for name, values in times.items()}


def _time(job, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        job()
    return (time.perf_counter() - start) / repeats


def _calibrate(job):
    repeats = 1 if _time(job, 1) > SECONDS_PER_ROUND else 5
    _time(job, repeats)
    return max(1, round(SECONDS_PER_ROUND / _time(job, repeats)))


def _figure(values):
    low, median, high = statistics.quantiles(values, n=4)
    return Figure(median, (high - low) / 2 / median)


def seconds(figure):
    if figure.median >= 1:
        return f"{figure.median:.3g} s ±{figure.spread:.0%}"
    unit, scale = ("ms", 1e3) if figure.median >= 1e-3 else ("µs", 1e6)
    return f"{figure.median * scale:.3g} {unit} ±{figure.spread:.0%}"


def row(job, figures, *verdicts, show=seconds):
    """One line of the Markdown table."""
    others = "; ".join(f"{name} {show(f)}" for name, f in figures.items() if name != "obsbuf")
    return f"| {job} | {show(figures['obsbuf'])} | {others} | {'; '.join(verdicts)} |"


def faster(figures, peers, goal):
    """How many times faster obsbuf is than the best of `peers`."""
    best = min(peers, key=lambda name: figures[name].median)
    ratio = figures[best].median / figures["obsbuf"].median
    return f"**{ratio:.1f}×** {best} (goal ≥ {goal}{'' if ratio >= goal else ', MISSED'})"


def share(name, value, goal):
    return f"**{value:.0%}** {name} (goal ≥ {goal:.0%}{'' if value >= goal else ', MISSED'})"


def race_overlap(buffer, step, steps=100):
    """Seconds for a learner's step: alone, after each sample, and fed by `prefetch`.

    Each run starts prefetching anew and pays for it, so no batch is gathered in another's time.
    """

    def run(batches):
        for batch in itertools.islice(batches(), steps):
            step(batch)

    sources = {
        "obsbuf": buffer.prefetch,
        "in turn": lambda: iter(buffer.sample, None),
        "step": functools.partial(itertools.repeat, buffer.sample()),
    }
    runs = race({name: functools.partial(run, source) for name, source in sources.items()})
    return {name: Figure(each.median / steps, each.spread) for name, each in runs.items()}


def hidden(figures, goal):
    """How much of the time that sampling adds to a learner's step `prefetch` takes away."""
    alone, serial, overlapped = (figures[name].median for name in ("step", "in turn", "obsbuf"))
    return share("hidden", (serial - overlapped) / (serial - alone), goal)


def within(figures, limit, goal):
    """What obsbuf costs, as a multiple of `limit`."""
    ratio = figures["obsbuf"].median / figures[limit].median
    return f"**{ratio:.2f}** of {limit} (goal ≤ {goal}{'' if ratio <= goal else ', MISSED'})"


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or an array that reused an earlier job's heap never leaves
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
