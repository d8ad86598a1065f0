"""The cores that helper threads and workers use."""

import os
import subprocess
import sys

import pytest

from obsbuf._core import native
from obsbuf._vector.core_spreader import CoreSpreader
from tests.support import run_script

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs 2 cores, and /proc"
)

SET_UP = """
import contextlib, mmap, os, resource
import numpy as np
from obsbuf import Field, ReplayBuffer
from obsbuf._replay import records
from obsbuf._core import native
from tests.support import wait_until

def filled():
    buffer = ReplayBuffer(8, obs=Field("500000", "uint8"), action=Field((), "uint8"), device=None)
    for step in range(8):
        obs = np.full((1, 500000), step, np.uint8)
        buffer.add(obs, [step], [0], obs + 1, [False], [False])
    return buffer

def threads():
    return set(map(int, os.listdir("/proc/self/task")))

def helpers_of_samples(buffer):
    '''The cores of each thread that appears while whole batches are sampled.'''
    before, found = threads(), []
    for _ in range(5):
        batch = buffer.sample(8)
        with contextlib.suppress(ProcessLookupError):
            found = found or [os.sched_getaffinity(thread) for thread in threads() - before]
        assert (batch.obs.T == batch.action).all() and (batch.next_obs == batch.obs + 1).all()
    return found

def share_of_helpers():
    '''The part of one batch that they copy, counted in faults on its fresh pages.'''
    def faults():
        whose = resource.RUSAGE_SELF, resource.RUSAGE_THREAD
        return np.array([resource.getrusage(who).ru_minflt for who in whose])

    column, rows = np.arange(1 << 18).reshape(16, -1), np.arange(64) % 16
    batch = np.frombuffer(mmap.mmap(-1, 4 * column.nbytes), int).reshape(64, -1)
    before = faults()
    native.take_rows([batch], [column], rows, 8)
    everyones, own = faults() - before
    assert (batch == column[rows]).all()
    return 1 - own / everyones

first, second, *_ = os.sched_getaffinity(0)
records.available_cores = lambda: 8
"""
# A host on which thousands of threads can run, but none on this process's cores, however busy the
# machine of the test is: no nap has to wait for one.
BUSY_HOST = """
#include <fcntl.h>
#include <string.h>

int nanosleep(const struct timespec *time, struct timespec *left) { return 0; }

int open(const char *path, int flags, ...) {
    return openat(AT_FDCWD, strcmp(path, "/proc/loadavg") ? path : "loadavg", flags, 0666);
}
"""


def output_of(folder, source, **options):
    return run_script(folder, SET_UP + source, **options)[0]


def test_helpers_leave_the_work_to_the_caller_while_its_cores_are_busy(tmp_path):
    source = """
import multiprocessing
def spin():
    while True:
        pass
os.sched_setaffinity(0, [first, second])
for core in (first, second):
    (process := multiprocessing.get_context("fork").Process(target=spin, daemon=True)).start()
    os.sched_setaffinity(process.pid, [core])
print(sum(share_of_helpers() > 0.05 for _ in range(40)))
"""
    assert int(output_of(tmp_path, source)) <= 7  # a core can seem idle by chance


def test_helpers_work_on_idle_cores_of_a_busy_host(tmp_path):
    (tmp_path / "loadavg").write_text("5000.00 5000.00 5000.00 5000/9000 12345\n")
    command = ["gcc", "-shared", "-fPIC", "-o", shim := tmp_path / "busy_host.so", "-xc", "-"]
    subprocess.run(command, input=BUSY_HOST, text=True, check=True)
    source = 'wait_until(lambda: share_of_helpers() > 0.1, "a helper to copy rows")'
    output_of(tmp_path, source, env={"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {shim}"})


def test_helpers_keep_to_the_cores_that_the_caller_may_use_now(tmp_path):
    source = """
buffer = filled()
os.sched_setaffinity(0, [first])
assert helpers_of_samples(buffer) == []
os.sched_setaffinity(0, [first, second])
print(helpers_of_samples(buffer) in ([{first}], [{second}]))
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
print(helpers_of_samples(filled()))
"""
    assert output_of(tmp_path, source) == "[]\n"


def test_a_forked_child_starts_helpers_of_its_own_and_idle_ones_end(tmp_path):
    source = """
buffer, alone = filled(), threads()
assert helpers_of_samples(buffer)
if not os.fork():
    os._exit(not helpers_of_samples(buffer))
print(os.wait()[1])
wait_until(lambda: threads() <= alone, "the helpers to end")
"""
    assert output_of(tmp_path, source) == "0\n"


def test_a_worker_leaves_a_siblings_core_and_keeps_its_affinity():
    allowed, cores = os.sched_getaffinity(0), memoryview(bytearray(8)).cast("i")
    for _ in range(20):
        cores[0] = native.current_core() + 1
        CoreSpreader(cores, 1).move_if_crowded()
        assert cores[1] - 1 in allowed - {cores[0] - 1}
        assert os.sched_getaffinity(0) == allowed
