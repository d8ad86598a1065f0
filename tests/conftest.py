import gc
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
    gc.freeze()
    yield
    wait_until(lambda: leak_counts() == before, f"the leak counts to return to {before}", 3)


def pytest_addoption(parser):
    parser.addoption("--simulate", action="store_true", help="run tests/gpu on simulated GPUs")
    parser.addoption("--full", action="store_true", help="run tests/stress at full size")
    parser.addoption("--seed", type=int, default=0, help="the seed of tests/stress")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "mutant" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    # The longest test goes first, so that the other process has work until it ends.
    items.sort(key=lambda item: item.path.name != "test_simulated_gpus.py")


def pytest_collection_finish():
    gc.freeze()  # or each collection in `no_leaks` walks through every imported framework


@pytest.fixture(scope="session")
def mutant(tmp_path_factory):
    """The library for `mutants.run`."""
    return mutants.build(tmp_path_factory.mktemp("mutant"))
