import gc
import importlib.util
import signal
import sys
from unittest import mock

import pytest

from tests import mutants
from tests.support import leak_counts, wait_until


def stand_in_for_hypothesis():
    """Skips the tests that need it, so that the others in their files still run."""
    reason = "hypothesis is not installed"
    module = mock.MagicMock(RuleBasedStateMachine=object)
    module.given = lambda *_, **__: pytest.mark.skip(reason=reason)
    module.settings = lambda *_, **__: lambda test: test
    module.run_state_machine_as_test = lambda *_, **__: pytest.skip(reason)
    sys.modules.update(dict.fromkeys(["hypothesis", "hypothesis.stateful"], module))


if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
    )
    settings.load_profile("seeded")
else:
    stand_in_for_hypothesis()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored


@pytest.fixture
def no_leaks():
    """Fails the test if it leaves shared blocks or workers behind."""
    before = leak_counts()
    gc.freeze()
    yield
    wait_until(lambda: leak_counts() == before, f"the leak counts to return to {before}", 3)


def pytest_configure(config):
    if not config.pluginmanager.hasplugin("timeout"):
        config.addinivalue_line("markers", "timeout: does nothing without pytest-timeout")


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
