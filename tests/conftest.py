import signal

import pytest
from hypothesis import HealthCheck, settings

from tests import mutants
from tests.support import leak_counts, wait_until

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored


@pytest.fixture
def no_leaks():
    """Fails the test if it leaves shared blocks or workers behind."""
    before = leak_counts()
    yield
    wait_until(lambda: leak_counts() == before, f"the leak counts to return to {before}", 3)


def pytest_addoption(parser):
    parser.addoption("--simulate", action="store_true", help="run tests/gpu on simulated GPUs")
    parser.addoption("--full", action="store_true", help="run tests/stress at full size")
    parser.addoption("--seed", type=int, default=0, help="the seed of tests/stress")


@pytest.fixture(scope="session")
def mutant(tmp_path_factory):
    """The library for `mutants.run`."""
    return mutants.build(tmp_path_factory.mktemp("mutant"))
