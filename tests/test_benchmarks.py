"""The benchmarks' reports, the GPU command and the corruption table. Nothing here is timed."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from benchmarks import jobs, on_gpu, report, results
from benchmarks.corruption.judging import Damaged, Fault, Hung, outcome
from benchmarks.results import GPU_RESULTS, NEAR_MEMCPY, Row, aim, faster, hides, under
from tests.support import ROOT
from tests.test_simulated_gpus import needs_simulator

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
        (WIN, "| 3.00× quick | **goal ≥ 5×: 3.00×, missed**"),
        (LOSS, "| 2 ms ±5% | quick: 1 ms ±5% | **0.50× quick: a loss** |"),
        (Row("a job", seconds(obsbuf=1.001, peer=1)), "| 0.999× peer: a tie |"),
        (Row("a job", seconds(obsbuf=1, peer=1.09)), "| 1.09× peer: a tie |"),
        (Row("a job", seconds(obsbuf=1, peer=1.11)), "| 1.11× peer |"),
        (Row("a job", {"obsbuf": (1, 0.2), "peer": (1.3, 0.2)}), "| 1.30× peer: a tie |"),
        (Row("a job", {"obsbuf": (100,), "peer": (95,)}, unit="B"), "0.95× peer: a loss"),
        (
            Row("a job", WIN.figures, [faster(5, "slow")]),
            "3.00× quick | goal ≥ 5× slow: 9.00×, met",
        ),
        (Row("a job", WIN.figures, [aim(under(2e-6))]), "| aim ≤ 2 µs, met"),
        (
            Row("a job", {"obsbuf": (12.5, None)}, [under(12)], "operations"),
            "| 12.5 operations |  |  | **goal ≤ 12 operations, missed**",
        ),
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
        "pong": job(problem="ale_py is not installed"),
    }
    results.save(stored, tmp_path / "results.json")
    assert results.load(tmp_path / "results.json") == stored
    for name in report.pages(stored) | report.gpu_page({}):
        shutil.copy(report.DOCS / name, tmp_path)
    report.write(stored, tmp_path)

    page, old = (
        path.joinpath("benchmarks.md").read_text("utf-8") for path in (tmp_path, report.DOCS)
    )
    assert page.split(report.START)[0] == old.split(report.START)[0]
    assert page.split(report.END)[1] == old.split(report.END)[1]
    for text in (
        "| first | 1 µs | 3 µs | 3.00× quick |",
        "Of all 2 comparisons below, obsbuf wins 1, ties 0 and loses 1.",
        "(`rgbd`) on another machine, with SB3 1.0.",
        "| `rgbd` | failed: it raised KeyError |",
        "| `pong` | ale_py is not installed |",
        "| `atari` | not run yet |",
    ):
        assert text in page
    assert "goal" not in page.split(report.START)[1].split(report.END)[0]
    assert {"3.00× quick", "0.50× quick: a loss"} <= set(plotted(tmp_path / "benchmarks.svg"))


def test_the_docs_show_the_stored_results():
    """`python -m benchmarks --render` writes them again."""
    stored = results.load()
    assert stored
    assert stored.keys() <= jobs.JOBS.keys()
    for name, text in (report.pages(stored) | report.gpu_page(results.load(GPU_RESULTS))).items():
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


@needs_fork
def test_a_job_is_stopped_when_its_time_is_up():
    assert jobs.run("transpose", seconds=0.01)["problem"] == "failed: it took more than 0 s"


FEW_GPU_TESTS = """
import importlib, pathlib
import pytest
from hypothesis import given, strategies
from obsbuf._core import native

@pytest.mark.timeout(100)
def test_every_file_imports_with_the_core_just_built(gpu):
    assert pathlib.Path(native.__file__).is_relative_to(pathlib.Path.cwd())
    for path in pathlib.Path("tests/gpu").glob("test_*.py"):
        importlib.import_module(f"tests.gpu.{path.stem}")

@given(strategies.integers())
def test_with_hypothesis(number): ...
"""


@needs_fork
@needs_simulator
@pytest.mark.timeout(600)
@pytest.mark.parametrize("hides_sb3", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_gpu_command_runs_on_the_simulator_from_a_bare_checkout(hides_sb3, tmp_path):
    for name in ("benchmarks", "docs", "examples", "src", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    absent = ["hypothesis", "pytest_timeout", "setuptools", "xdist"]
    absent += ["stable_baselines3", "matplotlib"] if hides_sb3 else []
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({absent}))\n"
    )
    (tmp_path / "tests/gpu/test_few.py").write_text(FEW_GPU_TESTS)
    command = [sys.executable, "-m", "benchmarks.on_gpu", "--simulate", "tests/gpu/test_few.py"]
    env = os.environ | {"PYTHONPATH": str(tmp_path), "CFLAGS": "-O0"}
    subprocess.run(command, cwd=tmp_path, env=env, check=True)

    found = results.load(tmp_path / "build/simulated_gpu_results.json")
    outcomes = [(row["outcome"], row.get("reason")) for row in found.pop("tests")["rows"]]
    assert outcomes == [("passed", None), ("skipped", "hypothesis is not installed")]
    assert [len(result["tried"]) for result in found.values()] == [3, 6, 1]
    assert not any(result["rows"] for result in found.values())
    (loops,) = found["gpu_loop"]["tried"].values()
    has_sb3 = not hides_sb3 and importlib.util.find_spec("stable_baselines3")
    assert len(loops) == (3 if has_sb3 else 1)
    for page in report.DOCS.glob("*.md"):
        assert (tmp_path / "docs" / page.name).read_bytes() == page.read_bytes()


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Has the GPU command build nothing, and write its results and its page to this folder."""
    (tmp_path / "tests/gpu").mkdir(parents=True)
    shutil.copy(report.DOCS / "platforms.md", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(on_gpu, "build", lambda seconds: None)
    monkeypatch.setattr(on_gpu, "ROOT", tmp_path)
    monkeypatch.setattr(on_gpu, "GPU_RESULTS", tmp_path / "results.json")
    monkeypatch.setattr(report, "write_pages", partial(report.write_pages, docs=tmp_path))
    return tmp_path


@needs_fork
def test_the_gpu_command_fails_without_a_gpu_and_writes_nothing(checkout, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match="torch sees no GPU"):
        on_gpu.main([])
    assert not (checkout / "results.json").exists()


@pytest.mark.parametrize("arguments", [["--simulate", "--output", "results.json"], ["test_a.py"]])
def test_only_a_whole_run_on_hardware_replaces_the_gpu_results(arguments, checkout, capsys):
    with pytest.raises(SystemExit):
        on_gpu.main(arguments)
    assert "only a whole run on hardware" in capsys.readouterr().err


@needs_fork
def test_the_gpu_command_goes_on_past_failures_and_reports_each(checkout, monkeypatch):
    sources = {
        "a": "import os\ndef test_crashes(): os._exit(7)",
        "b": "def test_fails(): raise KeyError('oh')\ndef test_passes(): ...",
        "c": "import pytest\ndef test_skips(): pytest.skip('needs two GPUs')",
        "d": "import time\ndef test_hangs(): time.sleep(600)",
        "e": "def test_comes_too_late(): ...",
    }
    for name, source in sources.items():
        (checkout / f"tests/gpu/test_{name}.py").write_text(source)
    run_tests, clock = on_gpu.run_tests, SimpleNamespace(monotonic=lambda: 0)

    def as_time_runs_out(path, *arguments):
        left = {"test_c.py": 1, "test_d.py": 0}.get(Path(path).name, 100)
        clock.monotonic = lambda: on_gpu.SECONDS["total"] - left
        return run_tests(path, *arguments)

    def run(name, *_):
        if name == "gpu_storage":
            return {"problem": "failed: it took more than 80 s", "rows": []}
        return job(WIN, machine="a card")

    monkeypatch.setattr(on_gpu, "time", clock)
    monkeypatch.setattr(on_gpu, "run_tests", as_time_runs_out)
    monkeypatch.setattr(jobs, "run", run)
    monkeypatch.setattr(jobs, "ROOT", checkout)
    with pytest.raises(SystemExit, match=r"(?s)gpu_storage: failed.*test_fails"):
        on_gpu.main([])

    page = (checkout / "platforms.md").read_text("utf-8")
    assert report.gpu_page(results.load(checkout / "results.json"))["platforms.md"] in page
    for text in (
        "Measured on a card, with SB3 1.0.",
        "| won | 1 µs ±5% |",
        "| `gpu_storage` | failed: it took more than 80 s |",
        "1 passed, 4 failed and 1 skipped",
        "| failed | its process ended with status 7 | `test_a.py` |",
        "| failed | KeyError: 'oh' | `test_b.py::test_fails` |",
        "| skipped | needs two GPUs | `test_c.py::test_skips` |",
        "| failed | it took more than 1 s | `test_d.py` |",
        "| failed | no time was left to run it | `test_e.py` |",
    ):
        assert text in page
    assert "No test or benchmark has been run" not in page


def test_the_plain_ring_sums_returns_to_the_end_of_an_episode_or_of_n_steps():
    from benchmarks.gpu_storage import GAMMA, Ring

    def step(t):  # of two envs, the first of which ends at step 4
        obs, ends = torch.tensor([t, 100.0 + t]), torch.tensor([t == 4, False])
        return obs, obs, torch.ones(2), obs + 1, ends, torch.zeros(2, dtype=torch.bool)

    ring = Ring(12, step(0), n_step=3)
    for t in range(8):
        ring.add(*step(t))
    obs, _, reward, next_obs, terminated, _, discount = ring.sample(500)
    steps = next_obs - obs
    found = set(zip(obs.tolist(), steps.tolist(), terminated.tolist(), strict=True))
    ending = {(2, 3, True), (3, 2, True), (4, 1, True)}
    assert found == ending | {(first, 3, False) for first in (5, 102, 103, 104, 105)}
    torch.testing.assert_close(discount, GAMMA**steps)
    torch.testing.assert_close(reward, (1 - discount) / (1 - GAMMA), rtol=1e-4, atol=0)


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
