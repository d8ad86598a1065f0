"""The fault campaign: short by default, and at full size with `--full`. See docs/reliability.md."""

import json
import sys
from collections import Counter

import pytest

from tests.support import run_script

_COUNTS = pytest.StashKey[Counter]()
_FULL_SECONDS = 1800


class Campaign:
    def __init__(self, config, folder):
        self.seed, self.is_full = config.getoption("seed"), config.getoption("full")
        self.counts, self._folder = config.stash.setdefault(_COUNTS, Counter()), folder

    def size(self, short, full):
        return full if self.is_full else short

    def run(self, function, *arguments, env=None):
        """Call a function of a test module in a new process, and return its result.

        That process has no torch, so it forks quickly, and its crash fails only one test.
        """
        source = f"""
            import json, sys
            from {function.__module__} import {function.__name__} as function
            print(json.dumps(function(*json.loads(sys.argv[1]))))
        """
        seconds = self.size(150, _FULL_SECONDS)
        out, _ = run_script(self._folder, source, json.dumps(arguments), env=env, seconds=seconds)
        return json.loads(out)


@pytest.fixture
def campaign(request, tmp_path):
    if sys.platform != "linux":
        pytest.skip("forks, and reads /proc")
    return Campaign(request.config, tmp_path)


def pytest_itemcollected(item):
    if item.config.getoption("full"):
        item.add_marker(pytest.mark.timeout(_FULL_SECONDS))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        options = f"--seed {item.config.getoption('seed')}" + " --full" * item.config.option.full
        report.sections.append(("to repeat it", f"pytest '{item.nodeid}' {options}"))
    return report


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("full"):
        terminalreporter.section(f"the campaign, with seed {config.getoption('seed')}")
        for name, count in config.stash.get(_COUNTS, {}).items():
            terminalreporter.line(f"{count:>14,}  {name}")
