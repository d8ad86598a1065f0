"""Results as data, and the file that keeps them.

Every figure is a cost, in seconds, bytes or operations, so less is better. Ratios and verdicts are
worked out from the figures when they are shown.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results.json"
GPU_RESULTS = RESULTS.with_name("gpu_results.json")  # absent until it has run on hardware

# Rounds within a run agree better than two runs do.
_LEAST_NOISE, _LEAST_NOISE_OF_TIMES = {"B": 0.02, "operations": 0}, 0.1


class CannotRun(Exception):
    """This machine lacks something that the job needs."""


class Figure(NamedTuple):
    median: float
    spread: float | None = None  # half the interquartile range, as a share of the median


class Goal(NamedTuple):
    kind: str
    bound: float
    against: str = ""  # how the names of the figures begin; empty for all peers
    is_aim: bool = False


def faster(times, than=""):
    return Goal("faster", times, than)


def within(times, of=""):
    return Goal("within", times, of)


def under(cost):
    return Goal("under", cost)


def hides(share):
    """Of the time that sampling adds to a learner's step."""
    return Goal("hides", share)


def aim(goal):
    return goal._replace(is_aim=True)


NEAR_MEMCPY = aim(within(1.2, "memcpy"))


@dataclass
class Row:
    label: str
    figures: dict[str, Figure]  # "obsbuf" and its peers
    goals: list[Goal] = field(default_factory=list)
    unit: str = "s"  # or "B" or "operations"; "steps/s" and "GB/s" show seconds as a rate
    references: list[str] = field(default_factory=list)  # figures that are no peers, like memcpy's
    absent: dict[str, str] = field(default_factory=dict)  # peers that could not run, and why
    headline: str = ""  # the row's name in the plot and in the first table

    def __post_init__(self):
        self.figures = {name: Figure(*figure) for name, figure in self.figures.items()}
        self.goals = [Goal(*goal) for goal in self.goals]
        if not all(figure.median for figure in self.figures.values()):  # fails only its own job
            raise ValueError(f"{self.label}: a cost of zero gives no ratio: {self.figures}")

    def best(self, prefix=""):
        """The cheapest of the figures so named, or of the peers. None if there is none."""
        if prefix:
            names = [name for name in self.figures if name.startswith(prefix)]
        else:
            others = ("obsbuf", "memcpy", *self.references)
            names = [name for name in self.figures if not name.startswith(others)]
        return min(names, key=lambda name: self.figures[name].median, default=None)

    def gain(self, over):
        return self.figures[over].median / self.figures["obsbuf"].median

    def outcome(self):
        """Against the best peer: "win", "loss", or "tie" if the ratio is within the noise."""
        spreads = sum(self.figures[name].spread or 0 for name in ("obsbuf", self.best()))
        noise = 1 + max(spreads, _LEAST_NOISE.get(self.unit, _LEAST_NOISE_OF_TIMES))
        gain = self.gain(self.best())
        return "win" if gain > noise else "loss" if gain < 1 / noise else "tie"

    def judge(self, goal):
        """The value that the goal bounds, and whether it is met."""
        ours = self.figures["obsbuf"].median
        match goal.kind:
            case "faster":
                value = self.gain(self.best(goal.against))
            case "within":
                value = 1 / self.gain(self.best(goal.against))
            case "under":
                value = ours
            case "hides":
                serial, alone = self.figures["in turn"].median, self.figures["step"].median
                value = (serial - ours) / (serial - alone)
        is_floor = goal.kind in ("faster", "hides")
        return value, value >= goal.bound if is_floor else value <= goal.bound


def times(ratio):
    """Three digits, and more where that would round a loss up to a tie."""
    digits = 0 if ratio >= 100 else 1 if ratio >= 10 else 2
    text = f"{ratio:.{digits}f}"
    return f"{ratio:.3f}×" if text == "1.00" and ratio != 1 else f"{text}×"


def to_json(row):
    """One short line: four digits to a number, and no empty attribute."""
    text = json.dumps({key: value for key, value in vars(row).items() if value})
    return json.dumps(json.loads(text, parse_float=lambda x: float(f"{float(x):.4g}")))


def load(path=RESULTS):
    """For each job: `machine`, `versions`, `rows`, and `problem` if it did not finish."""
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def save(results, path=RESULTS):
    """With a line for each row, so that a diff shows what moved."""

    def dump(value):
        return json.dumps(value, ensure_ascii=False)

    jobs = []
    for name, result in results.items():
        about = "".join(f"{dump(k)}: {dump(v)},\n " for k, v in result.items() if k != "rows")
        rows = ",".join(f"\n  {dump(row)}" for row in result["rows"])
        jobs.append(f'{dump(name)}: {{\n {about}"rows": [{rows}]}}')
    path.write_text("{\n" + ",\n".join(jobs) + "\n}\n", "utf-8")
