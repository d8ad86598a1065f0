"""The cores that helper threads and workers use."""

import os
import sys

import pytest

from obsbuf._core import native
from obsbuf._vector.seating import Seat
from tests.support import run_script

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs 2 cores, and /proc"
)

SET_UP = """
import os, time
import numpy as np
from obsbuf import Field, ReplayBuffer
from obsbuf._buffers import records
from tests.support import wait_until

def filled():
    buffer = ReplayBuffer(8, obs=Field("500000", "uint8"), action=Field((), "uint8"), device=None)
    for step in range(8):
        obs = np.full((1, 500000), step, np.uint8)
        buffer.add(obs, [step], [0], obs + 1, [False], [False])
    return buffer

def threads():
    return set(map(int, os.listdir("/proc/self/task")))

def helpers_of_samples(buffer, seconds):
    '''The cores of each thread that appears while whole batches are sampled.'''
    before, end, found = threads(), time.monotonic() + seconds, []
    while not found and time.monotonic() < end:
        batch = buffer.sample(8)
        try:
            found = [os.sched_getaffinity(thread) for thread in threads() - before]
        except ProcessLookupError:
            pass
        assert (batch.obs.T == batch.action).all() and (batch.next_obs == batch.obs + 1).all()
    return found

first, second, *_ = os.sched_getaffinity(0)
records.available_cores = lambda: 8
"""


def test_helpers_keep_to_the_cores_that_the_caller_may_use_now(tmp_path):
    source = """
buffer = filled()
os.sched_setaffinity(0, [first])
assert helpers_of_samples(buffer, 0.3) == []
os.sched_setaffinity(0, [first, second])
print(helpers_of_samples(buffer, 30) in ([{first}], [{second}]))
"""
    assert run_script(tmp_path, SET_UP + source)[0] == "True\n"


def test_a_quota_of_one_core_starts_no_helper(tmp_path):
    (tmp_path / "self").mkdir()
    (tmp_path / "self/cgroup").write_text("0::/\n")
    (tmp_path / "cpu.max").write_text("100000 100000\n")
    source = """
from pathlib import Path
from obsbuf._memory import limits
limits._PROC = limits._CGROUPS = Path.cwd()
records.available_cores = limits.available_cores
print(helpers_of_samples(filled(), 0.3))
"""
    assert run_script(tmp_path, SET_UP + source)[0] == "[]\n"


def test_a_forked_child_starts_helpers_of_its_own_and_idle_ones_end(tmp_path):
    source = """
buffer, alone = filled(), threads()
assert helpers_of_samples(buffer, 30)
if not os.fork():
    os._exit(0 if helpers_of_samples(buffer, 30) else 1)
print(os.wait()[1])
wait_until(lambda: threads() <= alone, "the helpers to end")
"""
    assert run_script(tmp_path, SET_UP + source)[0] == "0\n"


def test_a_worker_leaves_a_siblings_core_and_keeps_its_affinity():
    allowed, cores = os.sched_getaffinity(0), memoryview(bytearray(8)).cast("i")
    for _ in range(20):
        cores[0] = native.current_core() + 1
        Seat(cores, 1).look_around()
        assert cores[1] - 1 in allowed - {cores[0] - 1}
        assert os.sched_getaffinity(0) == allowed
