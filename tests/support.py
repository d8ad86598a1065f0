"""Helpers that several test files share."""

import contextlib
import gc
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
import traceback
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
START_METHODS = multiprocessing.get_all_start_methods()
DTYPES = [
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "float32", "float64"),
]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def assert_same(found, expected):
    """Equal structure, types, dtypes and values. NaN equals NaN."""
    if isinstance(expected, Mapping):
        assert set(found) == set(expected)
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, tuple) or getattr(expected, "dtype", None) == np.dtype(object):
        assert type(found) is type(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


def random_values(rng, shape, dtype):
    """Any bit pattern of the dtype."""
    if dtype == "bool":
        return np.asarray(rng.integers(0, 2, shape), bool)
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(rng.bytes(size), dtype).reshape(shape).copy()


def wait_until(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.01)


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def leak_counts():
    """Descriptors and mappings of shared blocks, and child processes."""
    gc.collect()
    if sys.platform != "linux":
        return len(multiprocessing.active_children())
    links = [os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()]
    return (
        sum("obsbuf-" in link for link in links),
        len(re.findall("(?:memfd:|/dev/shm/)obsbuf-", Path("/proc/self/maps").read_text())),
        len(multiprocessing.active_children()),
    )


def in_fork(function, *arguments, seconds=60):
    """Call a function in a child, and return its exit status: the result, or 1 if it raised."""
    if not (pid := os.fork()):
        status = 1
        try:
            signal.alarm(seconds)
            status = function(*arguments) or 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def start_script(folder, source, *arguments, env=None, prefix=(), **options):
    """Run Python source as a user's script would be run."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [*prefix, sys.executable, script, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **(env or {})},
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def run_script(folder, source, *arguments, status=0, seconds=150, **options):
    """Returns the script's stdout and stderr, once it has exited with `status`."""
    with start_script(folder, source, *arguments, start_new_session=True, **options) as process:
        try:
            out, err = process.communicate(timeout=seconds)
        except BaseException:
            if os.name == "posix":  # or its children would run on
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            raise
    assert process.returncode == status, err
    return out, err
