import re
import subprocess
import sys

import pytest

from tests.demos.files import dataset
from tests.support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_the_example_starts_to_learn(name):
    command = [sys.executable, ROOT / f"examples/{name}.py", "--steps", "8192"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert result.returncode == 0, result.stderr
    returns = re.findall(r"mean return +([\d.]+)", result.stdout)
    assert max(map(float, returns)) > 35  # a random policy gets 22


@pytest.mark.slow
def test_bit_flipping_is_learned_with_hindsight_and_not_without():
    def best_percentage(*options):
        command = [sys.executable, ROOT / "examples/hindsight.py", "--steps", "24000", *options]
        result = subprocess.run(command, capture_output=True, text=True, timeout=85)
        assert result.returncode == 0, result.stderr
        return max(map(int, re.findall(r"goals reached +(\d+)%", result.stdout)))

    assert best_percentage() > 80
    assert best_percentage("--no-hindsight") < 5


@pytest.mark.slow
def test_pusht_is_learned_from_zarr_and_from_lerobot_with_the_same_batches():
    def lines(*options):
        command = [sys.executable, ROOT / "examples/pusht.py", dataset("zarr/pusht_x356.zarr")]
        command += ["--steps", "120", *options]
        result = subprocess.run(command, capture_output=True, text=True, timeout=85)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    (zarr, *training), (lerobot, *again) = lines(), lines("--lerobot")
    assert "zarr episodes" in zarr
    assert "lerobot episodes" in lerobot
    assert training == again
    first, *_, last = map(float, re.findall(r"error +([\d.]+)", "".join(training)))
    assert last < 0.7 * first
