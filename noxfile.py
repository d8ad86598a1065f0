"""`nox` runs the linters, the tests, the tests under sanitizers, and the installation checks."""

import shutil
import subprocess
import sys
from pathlib import Path

import nox

PROJECT = nox.project.load_toml("pyproject.toml")
ROOT = Path(__file__).parent.resolve()
PINNED = ("-c", str(ROOT / "constraints.txt"))
MAIN_JOB = ("collect", "ALE/Pong-v5", "--envs", "8", "--steps", "800")
MOSTLY_OTHER_CODE = (
    "demos",
    "integrations",
    "test_docs.py",
    "test_examples.py",
    "test_simulated_gpus.py",
)

nox.options.default_venv_backend = "venv"


def install(session, *groups, cflags=None, versions=PINNED):
    extras = nox.project.dependency_groups(PROJECT, *groups)
    session.install(*versions, ".", *extras, env={"CFLAGS": cflags} if cflags else None)
    if "peers" in groups:  # the tests use none of the simulators and exporters that these pull in
        session.install("--no-deps", *nox.project.dependency_groups(PROJECT, "bare-peers"))


def pytest_on_each_kernel(session, *options, env):
    session.run("pytest", *options, *session.posargs, env=env)
    session.run("pytest", *options, "-m", "core", env={**env, "OBSBUF_KERNEL": "portable"})


@nox.session
def tests(session):
    """ruff, mypy, import-linter and pytest, with C warnings as errors."""
    strict = "-Wall -Wextra -Wno-unused-parameter -Werror" if sys.platform == "linux" else None
    install(session, "test", "peers", "lint", cflags=strict)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports", "--no-cache")
    pytest_on_each_kernel(session, env={})


def install_sanitized(session):
    """Returns the variables that a process needs to load that build."""
    if sys.platform != "linux" or not shutil.which("gcc"):
        session.skip("needs gcc on Linux")
    checks = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    install(session, "test", cflags=f"{checks} -fno-omit-frame-pointer -g1")
    # Python is not built with ASan, so its runtime must load first. Without libstdc++ beside it,
    # torch's first C++ exception aborts.
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "PYTHONMALLOC": "malloc",  # or small overruns stay inside Python's own arenas
    }


@nox.session
def sanitize(session):
    """The tests again, with the C core under AddressSanitizer and UndefinedBehaviorSanitizer."""
    env = install_sanitized(session)
    ignored = [f"--ignore=tests/{name}" for name in MOSTLY_OTHER_CODE]
    # Without capturing descriptors, a sanitizer's report gets through.
    pytest_on_each_kernel(session, "--capture=sys", *ignored, env=env)


@nox.session(default=False)
def stress(session):
    """The fault campaign in full, then its C fuzzers under the sanitizers. Takes `-- --seed N`."""
    install(session, "test")
    session.run("pytest", "tests/stress", "--full", *session.posargs)
    env = install_sanitized(session)
    for kernel in ("", "portable"):
        fuzzers = "tests/stress/test_native.py::test_no_call_leaves_its_arrays"
        session.run(
            "pytest", fuzzers, "--full", *session.posargs, env=env | {"OBSBUF_KERNEL": kernel}
        )


@nox.session
def package(session):
    """A wheel, an sdist and a git URL each install, and run the main job outside the checkout."""
    session.install(*PINNED, "build", *PROJECT["project"]["dependencies"], "ale-py")
    folder = Path(session.create_tmp()).resolve()
    shutil.rmtree(folder / "dist", ignore_errors=True)
    session.run("python", "-m", "build", "--outdir", str(folder / "dist"), silent=True)
    sources = [str(path) for path in (folder / "dist").iterdir()]
    if (ROOT / ".git").exists():
        sources.append(f"git+{ROOT.as_uri()}")
    session.chdir(folder)
    for source in sources:
        session.install("--force-reinstall", "--no-deps", "--no-cache-dir", source)
        session.run("obsbuf", *MAIN_JOB)


@nox.session(default=False, python=["3.12", "3.13"])
def newer(session):
    """The tests, on each later Python."""
    install(session, "test", "peers")
    session.run("pytest", *session.posargs)


@nox.session(default=False)
def oldest(session):
    """The tests, on the oldest version of each requirement."""
    floors = [line.replace(">=", "==") for line in PROJECT["project"]["dependencies"]]
    install(session, "test", versions=floors)
    session.run("pytest", *session.posargs)


@nox.session(default=False)
def gpu(session):
    """The device tests and the transfer benchmark, on real GPUs."""
    if not shutil.which("nvidia-smi"):
        session.skip("needs an NVIDIA GPU and its driver")
    # Not pinned: which builds of torch can run depends on the driver.
    install(session, "test", "peers", "bench", versions=())
    count = session.run(
        "python", "-c", "import torch; print(torch.cuda.device_count())", silent=True
    )
    if count.split()[-1] == "0":
        session.skip("torch sees no GPU")
    session.run("pytest", "tests/gpu", *session.posargs)
    session.run("python", "-m", "benchmarks", "gpu")


@nox.session(default=False)
def bench(session):
    """Speed, memory and corruption, beside the peers. Name jobs after `--` to run only those."""
    install(session, "test", "peers", "bench")
    # PufferLib pins old NumPy and Gymnasium. NO_OCEAN leaves out its games, whose build downloads
    # libraries, but its setup.py then reads a name that it never set.
    folder = Path(session.create_tmp()).resolve()
    (folder / "sitecustomize.py").write_text("import builtins\nbuiltins.c_extension_paths = []\n")
    switches = {"NO_OCEAN": "1", "NO_TRAIN": "1", "PYTHONPATH": str(folder)}
    pufferlib = nox.project.dependency_groups(PROJECT, "bench-pufferlib")
    optional = {"success_codes": [0, 1]}  # the table names a peer that did not install
    session.install("--no-deps", "--no-build-isolation", *pufferlib, env=switches, **optional)
    session.install("--only-binary=:all:", "envpool", **optional)
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session
def docs(session):
    """Builds the manual into site/, strictly, and checks it. The source is read, not installed."""
    session.install(*nox.project.dependency_groups(PROJECT, "docs"))
    session.run("mkdocs", "build", "--strict", env={"NO_MKDOCS_2_WARNING": "1"})
    session.run("pytest", "--noconftest", "tests/test_docs_site.py")
