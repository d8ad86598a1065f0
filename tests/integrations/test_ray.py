"""Starts whatever needs Ray or torchrun where it can reach nothing but loopback."""

import importlib.util
import re
import subprocess
import sys

import pytest

from examples import loopback
from tests.support import ROOT, run_script
from tests.test_simulated_gpus import needs_simulator

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs obsbuf[ray]")
pytestmark = pytest.mark.timeout(900)


def run_inside(*arguments):
    if reason := loopback.obstacle():
        pytest.skip(reason)
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = loopback.run([sys.executable, *arguments], cwd=ROOT, timeout=880, **output)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.mark.slow
@needs_ray
def test_on_a_cluster_of_several_nodes():
    output = run_inside("-m", "pytest", "tests/integrations/ray_cluster.py", "--tb=short")
    assert re.search(r"= \d+ passed(, \d+ warnings?)? in", output), output


@pytest.mark.slow
@needs_ray
def test_the_example_starts_to_learn():
    returns = re.findall(r"mean return +([\d.]+)", run_inside("examples/apex.py", "--updates=800"))
    assert max(map(float, returns)) > 35  # a random policy gets 22


@pytest.mark.slow
@needs_simulator
def test_two_ranks_under_torchrun():
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29500"
    output = run_inside("-m", "torch.distributed.run", *options, "-m", "tests.integrations.ranks")
    assert sorted(re.findall(r"rank (\d) passed", output)) == ["0", "1"]


def test_without_ray_the_import_names_the_extra(tmp_path):
    source = """
        import sys

        class Hide:
            def find_spec(self, name, *_):
                if name == "ray":
                    raise ModuleNotFoundError(name=name)

        sys.meta_path.insert(0, Hide())
        import obsbuf.integrations.ray
    """
    last = run_script(tmp_path, source, status=1)[1].splitlines()[-1]
    assert last == 'ImportError: ShardedReplayBuffer needs Ray: pip install "obsbuf[ray]"'
