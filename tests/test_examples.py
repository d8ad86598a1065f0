import re
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_the_example_starts_to_learn(name):
    command = [sys.executable, ROOT / f"examples/{name}.py", "--steps", "8192"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert result.returncode == 0, result.stderr
    returns = re.findall(r"mean return +([\d.]+)", result.stdout)
    assert max(map(float, returns)) > 35  # a random policy gets 22
