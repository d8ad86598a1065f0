"""Plain `nox` is the quick check of a change. `nox -s full` adds the slow tests and installs."""

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

PROJECT = nox.project.load_toml("pyproject.toml")
ROOT = Path(__file__).parent.resolve()
PINNED = ("-c", str(ROOT / "constraints.txt"))
MAIN_JOB = ("collect", "ALE/Pong-v5", "--envs", "8", "--steps", "800", "--compress")
MOSTLY_OTHER_CODE = (
    "demos",
    "integrations",
    "test_docs.py",
    "test_examples.py",
    "test_simulated_gpus.py",
)
KERNEL_TESTS = ("tests/test_kernels.py", "tests/test_stacks.py", "tests/stress/test_native.py")
OLDER_PEERS = {  # versions, the name of their adapter, and its tests on GPUs
    "rsl-rl-lib": (("5.0.1", "5.4.1", "5.5.1"), "rsl_rl", "test_robots.py"),
    "stable-baselines3 sb3-contrib": (("2.7.0", "2.8.0"), "sb3", "test_sb3.py"),
}
TESTED_EXTRAS = ("atari", "lerobot", "minari", "rlds", "video", "zarr")  # in the group `test`
LEROBOT = "lerobot==0.4.4"
CAN_SANITIZE = sys.platform == "linux" and shutil.which("gcc")
WARNINGS = "-Wall -Wextra -Wno-unused-parameter -Werror" if sys.platform == "linux" else None
SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"

nox.options.default_venv_backend = "venv"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # installs compile nothing, so each child would


def install(session, *groups, cflags=None, versions=PINNED, sanitized=False):
    extras = nox.project.dependency_groups(PROJECT, *groups)
    # uv is several times faster. torch is left to pip, whose settings may name a smaller build.
    session.install("--no-compile", "--no-deps", *versions, "torch", "uv")
    uv = "uv", "pip", "install", "--quiet"
    session.run_install(*uv, *versions, "-r", "pyproject.toml", *extras, "setuptools>=77")
    if "peers" in groups:  # the tests use none of the simulators and exporters that these pull in
        session.run_install(*uv, "--no-deps", *nox.project.dependency_groups(PROJECT, "bare-peers"))
    options = "--force-reinstall", "--no-deps", "--no-build-isolation"
    with ThreadPoolExecutor() as background:  # each build takes one core
        builds = [background.submit(build_sanitized, session)] if sanitized and CAN_SANITIZE else []
        session.install(*options, ".", env={"CFLAGS": cflags} if cflags else None)
        for build in builds:
            build.result()


def pytest(session, *options, env=None):
    """In two processes, each of which keeps torch to one thread."""
    env = {"OMP_NUM_THREADS": "1", **(env or {})}
    session.run("pytest", "-n", "2", "--dist", "worksteal", *options, env=env)


@contextlib.contextmanager
def linting(session):
    """mypy takes a minute, so it runs beside the tests in the block, many of which wait."""
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", "--no-cache")
    with ThreadPoolExecutor() as background:
        types = background.submit(session.run, "mypy", silent=True)
        yield
        session.log(types.result().strip())


def build_sanitized(session):
    """The core with ASan and UBSan, for `use_sanitized`."""
    folder = session.create_tmp()
    flags = {"CFLAGS": f"{SANITIZERS} -fno-omit-frame-pointer -g1"}
    places = f"--build-lib={folder}", f"--build-temp={folder}/objects"
    session.run("python", "setup.py", "build_ext", *places, env=flags, silent=True)


def use_sanitized(session):
    """Puts that build in place. Returns the variables that a process needs to load it."""
    if not CAN_SANITIZE:
        session.warn("The sanitizers need gcc on Linux, so these tests run without them.")
        return {}
    (installed,) = Path(session.virtualenv.location).glob("lib/*/site-packages/obsbuf/_core/*.so")
    shutil.copy(Path(session.create_tmp(), "obsbuf/_core", installed.name), installed)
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


def pytest_sanitized(session, *options, env):
    ignored = [f"--ignore=tests/{name}" for name in MOSTLY_OTHER_CODE]
    # Without capturing descriptors, a sanitizer's report gets through.
    pytest(session, "--capture=sys", *ignored, *options, env=env)


@nox.session
def tests(session):
    """The linters and all but the slow tests. Those of the C core run under sanitizers."""
    install(session, "test", "peers", "lint", "docs", cflags=WARNINGS, sanitized=True)
    with linting(session):
        pytest(session, "-m", "not slow and not core", *session.posargs)
    env = use_sanitized(session)
    pytest_sanitized(session, "-m", "core and not slow", env=env)
    portable = env | {"OBSBUF_KERNEL": "portable"}
    pytest_sanitized(session, "-m", "core and not slow", *KERNEL_TESTS, env=portable)


@nox.session(default=False)
def full(session):
    """The linters and every test, and then the sessions that need other installs."""
    for name in ("package", "docs", "platforms", "adapters"):
        session.notify(name, posargs=[])
    install(session, "test", "peers", "lint", "docs", cflags=WARNINGS, sanitized=True)
    with linting(session):
        pytest(session, *session.posargs)
    env = use_sanitized(session)
    for kernel in ("", "portable"):
        pytest_sanitized(session, "-m", "core", env=env | {"OBSBUF_KERNEL": kernel})


@nox.session(default=False)
def sanitize(session):
    """Under sanitizers, all tests but those that mostly run other libraries."""
    install(session, "test", sanitized=True)
    env = use_sanitized(session)
    pytest_sanitized(session, *session.posargs, env=env)
    pytest_sanitized(session, "-m", "core", env=env | {"OBSBUF_KERNEL": "portable"})


@nox.session(default=False)
def stress(session):
    """The fault campaign in full, then its C fuzzers under the sanitizers. Takes `-- --seed N`."""
    install(session, "test", sanitized=True)
    session.run("pytest", "tests/stress", "--full", *session.posargs)
    env = use_sanitized(session)
    for kernel in ("", "portable"):
        fuzzers = "tests/stress/test_native.py::test_no_call_leaves_its_arrays"
        session.run(
            "pytest", fuzzers, "--full", *session.posargs, env=env | {"OBSBUF_KERNEL": kernel}
        )


@nox.session(default=False)
def package(session):
    """A wheel, an sdist and a git URL each install, and run the main job outside the checkout."""
    session.install("--no-compile", *PINNED, "build", *PROJECT["project"]["dependencies"], "ale-py")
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


@nox.session(default=False)
def platforms(session):
    """Builds for macOS and Windows, and tests on emulated aarch64 and under conda."""
    if sysconfig.get_platform() != "linux-x86_64":
        session.skip("needs Linux on x86-64")
    session.install(*nox.project.dependency_groups(PROJECT, "platforms"))
    options = ["--noconftest", "-rA", f"--basetemp={Path(session.create_tmp()).resolve() / 'work'}"]
    pytest(session, "tests/platforms.py", *options, *session.posargs)


@nox.session(default=False, python=["3.12", "3.13"])
def newer(session):
    """The tests, on each later Python."""
    install(session, "test", "peers")
    pytest(session, *session.posargs)


@nox.session(default=False)
def oldest(session):
    """The tests, on the oldest version of each requirement, and of each extra but the peers."""
    project = PROJECT["project"]
    extras = {line for name in TESTED_EXTRAS for line in project["optional-dependencies"][name]}
    floors = [line.replace(">=", "==") for line in (*project["dependencies"], *sorted(extras))]
    install(session, "test", versions=floors)
    pytest(session, *session.posargs)


@nox.session(default=False)
def adapters(session):
    """The rsl_rl and SB3 adapters, on the versions that Isaac Lab pins and the oldest SB3."""
    install(session, "test", "peers")
    uv = "uv", "pip", "install", "--quiet"
    session.run_install(*uv, *PINNED, "matplotlib", "pandas")  # SB3 imports them before 2.9
    for packages, (versions, name, on_gpus) in OLDER_PEERS.items():
        files = sorted(map(str, Path("tests/integrations").glob(f"test_{name}*.py")))
        for version in versions:
            session.run(*uv, "--no-deps", *(f"{each}=={version}" for each in packages.split()))
            pytest(session, *files, *session.posargs)
            session.run("pytest", f"tests/gpu/{on_gpus}", "--simulate")


@nox.session(default=False)
def stock_envs(session):
    """Every stock env of Gymnasium, MiniGrid, Gymnasium-Robotics and dm_control, in `VectorEnv`."""
    install(session, "test", "stock-envs")
    pytest(session, "tests/test_vector_stock_envs.py", "--full", "-rP", *session.posargs)


@nox.session(default=False)
def gpu(session):
    """`python -m benchmarks.on_gpu`, with the peers and all that the tests can use."""
    if "--simulate" not in session.posargs and not shutil.which("nvidia-smi"):
        session.error("needs an NVIDIA GPU and its driver")
    # Not pinned: which builds of torch can run depends on the driver.
    install(session, "test", "peers", versions=())
    session.run("python", "-m", "benchmarks.on_gpu", *session.posargs)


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


@nox.session(default=False)
def lerobot(session):
    """The export, in LeRobot's own loader and tools. `-- --bench` also races that loader."""
    if not shutil.which("ffmpeg"):
        session.error("needs FFmpeg 4 to 8 with its shared libraries, which torchcodec loads")
    install(session, "test")
    # Apart, as it pins an older torch and PyAV. With torch's CUDA libraries, it takes 8 GB.
    folder, uv = Path(session.create_tmp()).resolve() / "lerobot", ("uv", "--quiet")
    session.run_install(*uv, "venv", "--clear", str(folder))
    session.run_install(*uv, "pip", "install", "--python", str(folder), LEROBOT)
    env = {"OBSBUF_LEROBOT_PYTHON": str(folder / "bin" / "python")}
    pytest(session, "tests/demos/test_lerobot_export.py", env=env)
    if session.posargs[:1] == ["--bench"]:
        jobs = [f"lerobot{kind}_{size}" for kind in ("", "_memory") for size in ("small", "large")]
        session.run("python", "-m", "benchmarks", *session.posargs[1:], *jobs, env=env)


@nox.session(default=False)
def docs(session):
    """Builds the manual into site/, strictly, and checks it. The source is read, not installed."""
    session.install(*nox.project.dependency_groups(PROJECT, "docs"))
    session.run("mkdocs", "build", "--strict", env={"NO_MKDOCS_2_WARNING": "1"})
    session.run("pytest", "--noconftest", "tests/test_docs_site.py")
