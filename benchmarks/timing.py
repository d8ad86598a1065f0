"""Times contenders in turns, and reports ratios within the run."""

import statistics
import time
from dataclasses import dataclass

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
    _time(job, 3)
    return max(3, round(SECONDS_PER_ROUND / _time(job, 5)))


def _figure(values):
    low, median, high = statistics.quantiles(values, n=4)
    return Figure(median, (high - low) / 2 / median)


def seconds(figure):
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


def within(figures, limit, goal):
    """What obsbuf costs, as a multiple of `limit`."""
    ratio = figures["obsbuf"].median / figures[limit].median
    return f"**{ratio:.2f}** of {limit} (goal ≤ {goal}{'' if ratio <= goal else ', MISSED'})"
