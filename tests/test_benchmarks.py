"""The benchmarks' reports, and the verdicts of the corruption table. Nothing here is timed."""

import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import jobs, report, results
from benchmarks.corruption.judging import Damaged, Fault, Hung, outcome
from benchmarks.results import NEAR_MEMCPY, Row, aim, faster, hides, under
from tests.support import ROOT

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")


def job(*rows, machine="a machine", **more):
    rows = [json.loads(results.to_json(row)) for row in rows]
    return {"machine": machine, "versions": {"SB3": "1.0"}, "rows": rows, **more}


def seconds(**figures):
    return {name: (value, 0.05) for name, value in figures.items()}


WIN = Row("won", seconds(obsbuf=1e-6, slow=9e-6, quick=3e-6), [faster(5)], headline="first")
LOSS = Row("lost", seconds(obsbuf=2e-3, quick=1e-3), headline="second")


def plotted(path):
    texts = ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")
    return [text.text.strip() for text in texts]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (WIN, "| 3.00× quick | **goal ≥ 5×: 3.00×, missed** |"),
        (LOSS, "| 2 ms ±5% | quick: 1 ms ±5% | **0.50× quick: a loss** |  |"),
        (Row("a job", seconds(obsbuf=1.001, peer=1)), "**0.999× peer: a loss**"),
        (
            Row("a job", WIN.figures, [faster(5, "slow")]),
            "3.00× quick | goal ≥ 5× slow: 9.00×, met",
        ),
        (Row("a job", WIN.figures, [aim(under(2e-6))]), "| aim ≤ 2 µs, met |"),
        (Row("a job", WIN.figures, references=["quick"]), "| 9.00× slow |"),
        (
            Row("a job", seconds(obsbuf=3, memcpy=4, memcpy_on_2=2, peer=6), [NEAR_MEMCPY]),
            "2.00× peer | **aim ≤ 1.2× the cost of memcpy_on_2: 1.50×, missed**",
        ),
        (
            Row("a job", seconds(obsbuf=5, step=4, **{"in turn": 8}), [hides(0.8)]),
            "**goal ≥ 80% hidden: 75.0%, missed**",
        ),
        (
            Row("a job", seconds(obsbuf=1e-4), unit="steps/s", absent={"peer": "no wheel"}),
            "| 10,000 steps/s ±5% | peer: not run, no wheel |",
        ),
    ],
)
def test_a_row_is_held_against_its_best_peer_and_its_goals(row, expected):
    (line,) = report.lines("state", job(row))
    assert expected in line


def test_results_survive_their_file_and_fill_only_the_marked_part(tmp_path):
    pytest.importorskip("matplotlib")
    stored = {
        "state": job(WIN),
        "rgbd": job(LOSS, machine="another machine", problem="failed: it raised KeyError"),
        "gpu": job(problem="torch sees no GPU"),
    }
    results.save(stored, tmp_path / "results.json")
    assert results.load(tmp_path / "results.json") == stored
    for name in report.pages(stored):
        shutil.copy(report.DOCS / name, tmp_path)
    report.write(stored, tmp_path)

    page, old = (
        path.joinpath("benchmarks.md").read_text("utf-8") for path in (tmp_path, report.DOCS)
    )
    assert page.split(report.START)[0] == old.split(report.START)[0]
    assert page.split(report.END)[1] == old.split(report.END)[1]
    for text in (
        "ahead of the best peer in 1 of 2 rows. It meets 0 of 1 goals",
        "(`rgbd`) on another machine, with SB3 1.0.",
        "| `rgbd` | failed: it raised KeyError |",
        "| `gpu` | torch sees no GPU |",
        "| `atari` | not run yet |",
    ):
        assert text in page
    assert {"3.00× quick", "0.50× quick: a loss"} <= set(plotted(tmp_path / "benchmarks.svg"))


def test_the_docs_show_the_stored_results():
    """`python -m benchmarks --render` writes them again."""
    stored = results.load()
    assert stored
    assert stored.keys() <= jobs.JOBS.keys()
    for name, text in report.pages(stored).items():
        page = (report.DOCS / name).read_text("utf-8")
        assert page.split(report.START)[1].split(report.END)[0].strip() == text
    rows = [row for rows in report.sections(stored).values() for row in rows if row.headline]
    texts = plotted(report.DOCS / "benchmarks.svg")
    ratios = [text.split()[0] for text in texts if "× " in text]
    assert sorted(ratios) == sorted(results.times(row.gain(row.best())) for row in rows)


@needs_fork
def test_a_job_runs_in_its_own_process_and_reports_its_setup():
    result = jobs.run("transpose", quick=True)
    assert "problem" not in result
    assert result["versions"]["NumPy"] == np.__version__
    assert [Row(**row).best() for row in result["rows"]] == ["NumPy", "NumPy"]


@needs_fork
@pytest.mark.parametrize(
    ("error", "problem"),
    [
        (KeyError(), "failed: it raised KeyError"),
        (results.CannotRun("no GPU"), "no GPU"),
        (ModuleNotFoundError(name="peer"), "peer is not installed"),
        (ModuleNotFoundError(name="obsbuf._moved"), "failed: it raised ModuleNotFoundError"),
    ],
)
def test_a_job_that_stops_keeps_its_finished_rows_and_says_why(
    error, problem, tmp_path, monkeypatch
):
    def stops():
        yield WIN
        raise error

    monkeypatch.setattr("benchmarks.vector.transpose", stops)
    jobs.work("transpose", tmp_path / "rows", tmp_path / "about")
    assert json.loads((tmp_path / "rows").read_text())["label"] == WIN.label
    assert json.loads((tmp_path / "about").read_text())["problem"] == problem


def raises(error):
    raise error


def warns(value):
    print("UserWarning: as a worker would", file=sys.stderr)
    return value


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("right", "trial", "expected"),
    [
        ([1, 2], lambda _: np.array([1, 2]), ("right", "")),
        ([1, 2], lambda _: np.array([1, 3]), ("wrong", "`[1, 3]`")),
        (None, lambda _: 0, ("wrong", "`0`")),
        (1, lambda _: warns(2), ("warned", "`2`, `UserWarning`")),
        (None, lambda _: int("x"), ("refused", "`ValueError`")),
        (None, lambda _: raises(Damaged([2, 1])), ("damaged", "`[2, 1]`")),
        (1, lambda _: raises(Hung("an hour")), ("hung", "`an hour`")),
    ],
)
def test_a_verdict_follows_from_what_came_back(right, trial, expected):
    assert outcome(Fault("", "", right, trial, {}), "any")[:2] == expected


@needs_fork
def test_obsbuf_is_right_or_refuses_on_every_input_of_the_corruption_table():
    script = """
import json
from benchmarks.corruption import corruption
print(json.dumps({row.name: [row.right, *row.did["obsbuf"]] for row in corruption(["obsbuf"])}))
"""
    found = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT))
    assert list(found) == [row["name"] for row in results.load()["corruption"]["rows"]]
    for name, (right, verdict, _, notes) in found.items():
        expected = ["refused"] if right is None else ["right"]
        assert verdict in expected + ["refused"] * name.startswith("A priority of"), name
        assert not any(word in notes for word in ("wrong", "changed")), name
