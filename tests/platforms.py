"""Other platforms, from Linux on x86-64. `nox -s platforms` runs this file; plain pytest does not.

docs/platforms.md says what each test shows and what it cannot.
"""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CONDA = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
QEMU = shutil.which("qemu-aarch64") or shutil.which("qemu-aarch64-static")
PYTHON = sysconfig.get_python_version()
STRICT = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]
EMULATED_TESTS = [
    *("test_kernels.py", "test_priorities.py", "test_replay.py", "test_replay_processes.py"),
    *("test_rollout.py", "test_stacks.py", "test_threads.py"),
]
CONDA_TESTS = [
    *("test_arraydict.py", "test_lifetime.py", "test_limits.py", "test_replay_processes.py"),
    *("test_threads.py", "test_vector.py", "test_vector_failures.py", "stress/test_signals.py"),
]

pytestmark = [
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not CONDA, reason="install micromamba, mamba or conda"),
]


def run(*command, **options):
    print("$", shlex.join(map(str, command)), flush=True)
    subprocess.run(command, check=True, **{"cwd": ROOT} | options)


def create_environment(prefix, platform, *packages):
    where = ["--prefix", prefix, "--platform", platform]
    channel = ["--override-channels", "--channel", "conda-forge"]
    run(CONDA, "create", "--yes", "--quiet", *where, *channel, f"python={PYTHON}", *packages)


def zig_cc(target):
    return [sys.executable, "-m", "ziglang", "cc", "-target", target]


def build_core(target, include, output, *libraries):
    core = runpy.run_path(ROOT / "setup.py")["core"](msvc=False)
    flags = [*core.extra_compile_args, *(f"-D{name}={text}" for name, text in core.define_macros)]
    flags += [*STRICT, "-isystem", include, "-shared", "-o", output]
    run(*zig_cc(target), *flags, *core.sources, *libraries, *(f"-l{x}" for x in core.libraries))


def write_launcher(path, *command):
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)


def with_programs_of(prefix):
    return os.environ | {"PATH": f"{prefix / 'bin'}:{os.environ['PATH']}"}


def run_tests(python, files, *options):
    command = [python, "-m", "pytest", "-q", *options, *(f"tests/{name}" for name in files)]
    run(*command, env=with_programs_of(python.parent.parent))


@pytest.mark.skipif(not QEMU, reason="install qemu-user")
def test_the_core_passes_its_tests_on_emulated_aarch64(tmp_path):
    target, prefix = "aarch64-linux-gnu.2.28", tmp_path / "env"
    packages = prefix / f"lib/python{PYTHON}/site-packages"
    create_environment(prefix, "linux-aarch64", "sysroot_linux-aarch64>=2.28")
    wheels = ["--python-platform=aarch64-manylinux_2_28", f"--python-version={PYTHON}"]
    wheels += ["--only-binary=:all:", "--target", packages]
    # Later builds of torch for ARM bring gigabytes of CUDA.
    wanted = ["-r", "pyproject.toml", "torch==2.9.1", "--group=test"]
    run(sys.executable, "-m", "uv", "pip", "install", "--quiet", *wheels, *wanted)
    shutil.copytree(ROOT / "src/obsbuf", packages / "obsbuf", ignore=shutil.ignore_patterns("*.so"))
    build_core(target, prefix / f"include/python{PYTHON}", packages / "obsbuf/_core/native.abi3.so")
    unused = "/(tests?|lib2to3|networkx|sympy)/"  # compiling the rest under emulation takes minutes
    run(sys.executable, "-m", "compileall", "-q", "-j0", "-x", unused, packages.parent)

    # `-0` makes the launcher `sys.executable`, so that child processes are emulated too.
    python, system = prefix / "bin/emulated-python", prefix / "aarch64-conda-linux-gnu/sysroot"
    write_launcher(python, QEMU, "-L", system, "-0", python, prefix / "bin/python")
    write_launcher(prefix / "bin/gcc", *zig_cc(target), "-O3")  # for the tests that compile C
    run(python, "-c", "import platform; assert platform.machine() == 'aarch64'")
    # One has a deadline that needs real speed. Plain asserts spare compiling Hypothesis anew.
    chosen = "(core or test_threads.py) and not slow and not other_threads_lap_a_tiny_ring"
    # qemu 7.2 fails an assertion of its own when the fork of a process with threads starts one.
    chosen += " and not a_forked_child_starts_helpers"
    run_tests(python, EMULATED_TESTS, "-k", chosen, "--assert=plain", "--timeout=900")


@pytest.mark.parametrize(
    ("platform", "target", "include", "library"),
    [
        ("osx-arm64", "aarch64-macos", f"include/python{PYTHON}", f"lib/libpython{PYTHON}.dylib"),
        ("osx-64", "x86_64-macos", f"include/python{PYTHON}", f"lib/libpython{PYTHON}.dylib"),
        ("win-64", "x86_64-windows-gnu", "include", "libs/python3.lib"),
    ],
    ids=["macos-arm64", "macos-x86_64", "windows-x86_64"],
)
def test_the_core_compiles_and_links(tmp_path, platform, target, include, library):
    """With Python's library at hand, the linker refuses any symbol that is left undefined."""
    create_environment(prefix := tmp_path / "env", platform)
    build_core(target, prefix / include, tmp_path / "native", prefix / library)


def test_the_readmes_first_command_and_the_process_tests_pass_under_conda(tmp_path):
    create_environment(prefix := tmp_path / "env", "linux-64", "pip>=25.1")
    command = (ROOT / "README.md").read_text().partition("```sh\n")[2].splitlines()[0]
    run("sh", "-c", command, env=with_programs_of(prefix))
    run(python := prefix / "bin/python", "-m", "pip", "install", "--quiet", "--group=test")
    run_tests(python, CONDA_TESTS, "-m", "not slow", "-n2")
