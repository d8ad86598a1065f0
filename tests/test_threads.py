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

def runnable():
    with open("/proc/loadavg") as file:
        return int(file.read().split()[3].split("/")[0])

def some_helpers(buffer):
    if not (found := helpers_of_samples(buffer, 5)):
        counts = [time.sleep(0.01) or runnable() for _ in range(50)]
        was_idle = sorted(counts)[40] < os.cpu_count() and not helpers_of_samples(buffer, 1)
        print("none" if was_idle else "busy")
        raise SystemExit
    return found

first, second, *_ = os.sched_getaffinity(0)
records.available_cores = lambda: 8
"""


def output_of(folder, source):
    if (out := run_script(folder, SET_UP + source)[0]).startswith("busy"):
        pytest.skip("no core was idle")
    return out


def test_no_helper_starts_while_every_core_is_busy(tmp_path):
    source = """
import multiprocessing
def spin():
    while True:
        pass
buffer, context = filled(), multiprocessing.get_context("fork")
for _ in range(os.cpu_count()):
    context.Process(target=spin, daemon=True).start()
time.sleep(0.2)
print(helpers_of_samples(buffer, 0.3))
"""
    assert output_of(tmp_path, source) == "[]\n"


def test_helpers_keep_to_the_cores_that_the_caller_may_use_now(tmp_path):
    source = """
buffer = filled()
os.sched_setaffinity(0, [first])
assert helpers_of_samples(buffer, 0.3) == []
os.sched_setaffinity(0, [first, second])
print(some_helpers(buffer) in ([{first}], [{second}]))
"""
    assert output_of(tmp_path, source) == "True\n"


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
    assert output_of(tmp_path, source) == "[]\n"


def test_a_forked_child_starts_helpers_of_its_own_and_idle_ones_end(tmp_path):
    source = """
buffer, alone = filled(), threads()
some_helpers(buffer)
if not os.fork():
    some_helpers(buffer)
    os._exit(0)
print(os.wait()[1])
wait_until(lambda: threads() <= alone, "the helpers to end")
"""
    assert output_of(tmp_path, source) == "0\n"


def test_a_worker_leaves_a_siblings_core_and_keeps_its_affinity():
    allowed, cores = os.sched_getaffinity(0), memoryview(bytearray(8)).cast("i")
    for _ in range(20):
        cores[0] = native.current_core() + 1
        Seat(cores, 1).look_around()
        assert cores[1] - 1 in allowed - {cores[0] - 1}
        assert os.sched_getaffinity(0) == allowed
