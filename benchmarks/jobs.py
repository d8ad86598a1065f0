"""The list of jobs, and how one runs in a process of its own."""

import contextlib
import importlib
import importlib.metadata
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from benchmarks.results import ROOT, CannotRun, to_json

# A job is a function that yields rows, as "module.function".
SECTIONS = {
    "The whole path": ["whole_path.whole_path"],
    "Envs": [
        "vector.transpose",
        "vector.cameras",
        "vector.cartpole",
        "vector.no_workers",
        "vector.first_ready",
        "vector.pong",
    ],
    "Buffers": [
        "replay.state",
        "replay.rgbd",
        "replay.default_malloc",
        "replay.atari",
        "replay.finite",
        "replay.prioritized",
        "replay.capacity",
        "replay.prefetch",
        "replay.memory",
        "rollout.gae",
        "rollout.image_rollout",
    ],
    "Storage on a simulated GPU": ["gpu_storage.device_operations"],
    "Reads by offset": ["reads.windows", "reads.hindsight", "reads.long_episodes"],
    "Compression and checkpoints": [
        "compression.compressed_memory",
        "compression.compressed_cameras",
        "compression.compressed_speed",
        "compression.codecs",
        "checkpoints.checkpoints",
    ],
    "A busy machine": ["busy.busy"],
    "Demonstrations": [
        "demos.demos",
        "demos.demos_1gb",
        "demos.demos_10gb",
        "zarr_stores.zarr_stores",
        "zarr_stores.zarr_memory",
    ],
    "LeRobot": [
        "lerobot.lerobot_small",
        "lerobot.lerobot_large",
        "lerobot.lerobot_memory_small",
        "lerobot.lerobot_memory_large",
    ],
    "Checked calls": ["checked.checked"],
    "Adapters": [
        "vector.gymnasium_adapter",
        "sb3_adapter.sb3_sample",
        "sb3_adapter.sb3_memory",
        "sb3_adapter.sb3_vec_env",
        "sb3_adapter.sb3_training",
        "torchrl_adapter.torchrl",
        "tianshou_adapter.tianshou",
        "robot_adapters.rsl_rl",
        "robot_adapters.isaac",
        "robot_adapters.garage",
        "robot_adapters.maniskill_learn",
    ],
    "Ray": ["ray_shards.ray_shards"],
}
JOBS = {job.split(".")[1]: job.split(".")[0] for jobs in SECTIONS.values() for job in jobs}
JOBS["corruption"] = "corruption"
GPU_JOBS = ("gpu_transfer", "gpu_storage", "gpu_loop")  # in gpu.py; on_gpu.py runs them

FAILED = "failed: "  # begins the problem of a job that broke, unlike one that cannot run here
QUICK_VARIABLE = "BENCHMARKS_QUICK"
SIMULATE_VARIABLE = "BENCHMARKS_SIMULATE"
# glibc moves these as a process frees memory, so whether a peer's batch gets fresh pages, at
# several times the cost, would depend on what ran before it.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}
_DEFAULT_MALLOC = {"default_malloc", "demos_1gb", "demos_10gb", "zarr_memory"}
_DEFAULT_MALLOC |= {"lerobot_memory_small", "lerobot_memory_large"}
_LIBRARIES = {
    "numpy": ("NumPy", "numpy"),
    "torch": ("torch", "torch"),
    "gymnasium": ("Gymnasium", "gymnasium"),
    "stable_baselines3": ("SB3", "stable-baselines3"),
    "sb3_extra_buffers": ("sb3-extra-buffers", "sb3-extra-buffers"),
    "cpprb": ("cpprb", "cpprb"),
    "torchrl": ("TorchRL", "torchrl"),
    "tianshou": ("Tianshou", "tianshou"),
    "rsl_rl": ("rsl_rl", "rsl-rl-lib"),
    "envpool": ("EnvPool", "envpool"),
    "pufferlib": ("PufferLib", "pufferlib"),
    "ale_py": ("ALE", "ale-py"),
    "h5py": ("h5py", "h5py"),
    "zarr": ("zarr", "zarr"),
    "jaxtyping": ("jaxtyping", "jaxtyping"),
    "beartype": ("beartype", "beartype"),
    "ray": ("Ray", "ray"),
}


def run(name, quick=False, seconds=900, variables=None):
    """The job's result. One that fails keeps the rows that it had finished."""
    from examples import loopback

    with tempfile.TemporaryDirectory() as folder:
        rows, about = Path(folder, "rows"), Path(folder, "about")
        rows.touch()
        command = [sys.executable, "-m", "benchmarks.jobs", name, rows, about]
        if name == "ray_shards":
            if reason := loopback.obstacle():
                return {"problem": reason, "rows": []}
            command = [sys.executable, loopback.__file__, *command]
        env = {"TMPDIR": folder, QUICK_VARIABLE: "1" if quick else ""} | (variables or {})
        env |= {} if name in _DEFAULT_MALLOC else _KEEP_FREED_MEMORY
        ending = FAILED + describe_ending(call(command, env, seconds), seconds)
        result = json.loads(about.read_text()) if about.exists() else {"problem": ending}
        return result | {"rows": [json.loads(line) for line in rows.read_text().splitlines()]}


def describe_ending(status, seconds):
    if status is None:
        return f"it took more than {seconds:.0f} s"
    return f"its process ended with status {status}"


def call(command, variables, seconds):
    """The exit status, or None if the time ran out. No process that it started outlives it."""
    env = os.environ | variables
    process = subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True)
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # a worker left spinning would skew the next job
        process.wait()


def work(name, rows, about):
    """Inside the job's process: writes each row as it comes, and at the end the rest."""
    result = {}
    try:
        job = getattr(importlib.import_module(f"benchmarks.{JOBS.get(name, 'gpu')}"), name)
        with Path(rows).open("w") as file:
            for row in job():
                print(to_json(row), file=file, flush=True)
    except CannotRun as error:
        result["problem"] = str(error)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and "." not in (error.name or "."):
            result["problem"] = f"{error.name} is not installed"
        else:
            traceback.print_exc()
            result["problem"] = f"{FAILED}it raised {type(error).__name__}"
    import obsbuf  # which need not be installed

    versions = {"obsbuf": obsbuf.__version__} | {
        title: importlib.metadata.version(package)
        for module, (title, package) in _LIBRARIES.items()
        if sys.modules.get(module)
    }
    Path(about).write_text(json.dumps(result | {"machine": _machine(), "versions": versions}))


def _card():
    """The GPU that this process has used, to begin the description of the machine."""
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return ""
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        driver = subprocess.check_output(query, text=True, timeout=10).split()[0]
    except (OSError, IndexError, subprocess.SubprocessError):
        driver = "unknown"
    name, count = torch.cuda.get_device_name(0), torch.cuda.device_count()
    return f"{count} × {name} (driver {driver}, CUDA {torch.version.cuda}), "


def _machine():
    from obsbuf._core import native
    from obsbuf._memory.limits import available_cores

    def found(pattern, path):
        match = Path(path).exists() and re.search(pattern, Path(path).read_text())
        return match[1] if match else "unknown"

    cpu = found(r"model name\s*: (.*)", "/proc/cpuinfo")
    family = found(r"cpu family\s*: (.*)", "/proc/cpuinfo")
    pages = found(r"\[(\w+)\]", "/sys/kernel/mm/transparent_hugepage/enabled")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{_card()}{available_cores()} cores of {cpu} (family {family}), {memory:.0f} GiB, "
        f"{platform.system()} with huge pages on `{pages}`, Python {platform.python_version()}, "
        f"the `{native.KERNEL}` kernel"
    )


if __name__ == "__main__":
    work(*sys.argv[1:])
