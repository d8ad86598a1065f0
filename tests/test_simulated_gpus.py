import os
import subprocess
import sys

import pytest
from torch.utils import backend_registration

from tests.support import ROOT

OTHER_SCHEDULES = "(streams and first) or random"  # than all work late, and all at once
needs_simulator = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot take a backend written in Python",
)


@needs_simulator
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "schedules", [f"not ({OTHER_SCHEDULES})", pytest.param(OTHER_SCHEDULES, marks=pytest.mark.slow)]
)
def test_the_gpu_tests_pass_on_simulated_gpus(schedules):
    """In a process of their own, since installing the simulator cannot be undone."""
    command = [sys.executable, "-m", "pytest", "tests/gpu", "--simulate", "-q", "-k", schedules]
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout.splitlines()[-1]
