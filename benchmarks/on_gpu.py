"""Builds the core in place, and runs the GPU benchmarks and tests, in under 8 minutes.

It installs nothing, and needs a C compiler, the package's requirements and pytest.
"""

import argparse
import os
import runpy
import shlex
import signal
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

from benchmarks import jobs, report, results
from benchmarks.results import GPU_RESULTS, ROOT

# Each stage ends by its own limit and by the total's, so the tests get what the others leave.
SECONDS = {"total": 465, "build": 60, "setup": 90, "job": 80, "test file": 100}


def build(seconds):
    """Compiles what setup.py describes, without setuptools, which may be too old to read it."""
    stand_in = SimpleNamespace(Extension=lambda name, **parts: SimpleNamespace(**parts), setup=None)
    with mock.patch.dict(sys.modules, setuptools=stand_in):
        core = runpy.run_path(str(ROOT / "setup.py"))["core"](msvc=False)
    compiler, deadline = shlex.split(os.environ.get("CC", "cc")), time.monotonic() + seconds
    flags = [f"-D{name}={value}" for name, value in core.define_macros]
    flags += [f"-I{sysconfig.get_path('include')}", "-fPIC", "-DNDEBUG", *core.extra_compile_args]
    flags += shlex.split(os.environ.get("CFLAGS", ""))

    def run(*arguments):
        try:
            status = jobs.call([*compiler, *flags, *arguments], {}, deadline - time.monotonic())
        except FileNotFoundError:
            sys.exit(f"The core was not built: {compiler[0]} is missing. Set CC to a C compiler.")
        if status != 0:
            sys.exit(f"The core was not built: {jobs.describe_ending(status, seconds)}.")

    target = ROOT / "src/obsbuf/_core/native.abi3.so"
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = {source: f"{folder}/{Path(source).stem}.o" for source in core.sources}
        list(pool.map(lambda source: run("-c", source, "-o", objects[source]), objects))
        libraries = [f"-l{name}" for name in core.libraries]
        target.unlink(missing_ok=True)  # a running process may have the old one mapped
        run("-shared", *objects.values(), *libraries, "-o", target)


def run_tests(path, options, variables, seconds):
    """A row for each test. A fault on a GPU spoils its process, so each file has its own."""
    if seconds < 1:
        return [{"test": path, "outcome": "failed", "reason": "no time was left to run it"}]
    with tempfile.TemporaryDirectory() as folder:
        xml = Path(folder, "outcomes.xml")
        command = [sys.executable, "-m", "pytest", path, *options, f"--junitxml={xml}", "-q"]
        command += ["--tb=short", "-rN", "-pno:cacheprovider", "-Wignore:Unknown config option"]
        command += [f"-ofaulthandler_timeout={0.6 * SECONDS['test file']}"]  # shows where it hangs
        status = jobs.call(command, variables | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, seconds)
        cases = (
            ElementTree.parse(xml).iter("testcase") if xml.exists() and status is not None else []
        )
        rows = [_outcome(path.partition("::")[0], case) for case in cases]
    # pytest's status is 5 where a whole file was skipped.
    if not rows or (status not in (0, 5) and all(row["outcome"] != "failed" for row in rows)):
        reason = jobs.describe_ending(status, seconds)
        rows.append({"test": path, "outcome": "failed", "reason": reason})
    return rows


def _outcome(file, case):
    row = {"test": f"{file}::{case.get('name')}", "outcome": "passed"}
    for tag, outcome in {"failure": "failed", "error": "failed", "skipped": "skipped"}.items():
        if (found := case.find(tag)) is not None:
            reason = found.get("message", "").partition("\n")[0][:200]
            return row | {"outcome": outcome, "reason": reason}
    return row


def measure(paths, simulate):
    """The result of each job, and of the tests. Exits if there is no core or no GPU."""
    deadline = time.monotonic() + SECONDS["total"]
    search = [str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")]
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, search)),
        jobs.SIMULATE_VARIABLE: "1" if simulate else "",
    }

    def start(stage, name):
        left = deadline - time.monotonic()
        print(f"\n{name}, at {SECONDS['total'] - left:.0f} s", flush=True)
        return min(SECONDS[stage], left)

    build(start("build", "build"))
    setup = jobs.run("gpu_setup", simulate, start("setup", "setup"), variables)
    if "problem" in setup:
        sys.exit(f"Nothing was run: {setup['problem']}.")
    print("Simulated GPUs" if simulate else setup["machine"])
    found = {
        name: jobs.run(name, simulate, start("job", name), variables) for name in jobs.GPU_JOBS
    }
    options, tests = ["--simulate"] if simulate else [], []
    for path in paths:
        tests += run_tests(path, options, variables, start("test file", path))
    return found | {"tests": setup | {"rows": tests}}


def failures(found):
    tests = found["tests"]["rows"]
    lines = [
        f"{name}: {result['problem']}" for name, result in found.items() if "problem" in result
    ]
    lines += [f"{row['test']}: {row['reason']}" for row in tests if row["outcome"] == "failed"]
    if all(row["outcome"] == "skipped" for row in tests):
        lines.append("every test was skipped")
    return lines


def without_times(result):
    """A simulator's times say nothing of a GPU, so only the names of its rows are kept."""
    tried = {row["label"]: sorted(row["figures"]) for row in result["rows"]}
    return result | {"tried": tried, "rows": []}


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.on_gpu", description=__doc__)
    parser.add_argument("tests", nargs="*", help="test files or tests; by default all of tests/gpu")
    parser.add_argument(
        "--simulate", action="store_true", help="on simulated GPUs, at tiny sizes; keeps no times"
    )
    parser.add_argument("--output", type=Path, help="write the results here, and not the docs")
    options = parser.parse_args(arguments)
    usual = ROOT / "build" / "simulated_gpu_results.json" if options.simulate else GPU_RESULTS
    output = (options.output or usual).resolve()
    if output == GPU_RESULTS and (options.simulate or options.tests):
        parser.error("the docs show only a whole run on hardware; give --output another file")
    output.parent.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)  # setup.py names its sources from there

    everything = sorted(path.as_posix() for path in Path("tests/gpu").glob("test_*.py"))
    found = measure(options.tests or everything, options.simulate)
    if options.simulate:
        report.gpu_page(found)  # tries the report too
        found |= {name: without_times(found[name]) for name in jobs.GPU_JOBS}
    results.save(found, output)
    if output == GPU_RESULTS:
        report.write_pages(report.gpu_page(found))
    print(*(line for name in jobs.GPU_JOBS for line in report.lines(name, found[name])), sep="\n")
    print(f"Tests: {report.count_outcomes(found['tests']['rows'])}. Wrote {output}.", flush=True)
    if failed := failures(found):
        sys.exit("\n  ".join(["Failed:", *failed]))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the running stage ends too
    main()
