"""Training from a LeRobot dataset, against LeRobot's own loader in an environment of its own."""

import contextlib
import functools
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
from PIL import Image

import obsbuf
from benchmarks.results import ROOT, CannotRun, Figure, Row, faster, under, within
from benchmarks.timing import CORES, race, sized
from obsbuf._datasets import mp4

SMALL, LARGE = (96, 96), (480, 640)
READ = {"obs": [-1, 0], "action": range(16)}
STEPS = sized(220, 20)
_RECORDING = ROOT.parent / "shared" / "datasets" / "lerobot_v2" / "unitree_g1"
_PEER = Path(__file__).with_name("lerobot_peer.py")
_LEROBOTS_CODEC = {
    "CODEC": "av1",
    "_ENCODER": "libsvtav1",
    "_SETTINGS": {"crf": "30", "preset": "12"},
}


def _frames(sides):
    """A real robot's camera where that recording is present, and else a drifting, noisy scene."""
    if _RECORDING.exists():
        with obsbuf.Demos.open(_RECORDING) as demos:
            frames = demos[0].obs["images"]["cam_high"][:STEPS]
        return np.stack([Image.fromarray(frame).resize(sides[::-1]) for frame in frames]), "real"
    (y, x, channel), rng = np.ogrid[: sides[0], : sides[1], :3], np.random.default_rng(0)
    scenes = ((x + step) // 5 + y // 7 + 20 * channel for step in range(STEPS))
    return np.stack([(s + rng.integers(0, 3, s.shape)).astype("u1") for s in scenes]), "drawn"


def _record(folder, sides, episodes):
    """A dataset whose video is encoded as LeRobot does it: AV1, with a keyframe every 2 frames."""
    (frames, origin), rng = _frames(sides), np.random.default_rng(0)
    raw, root = Path(folder, "raw.h5"), Path(folder, "lerobot")
    with h5py.File(raw, "w") as file:
        file["frames"] = frames
        for number in range(episodes):
            file[f"data/demo_{number}/obs/images/top"] = file["frames"]
            file[f"data/demo_{number}/obs/state"] = rng.random((STEPS, 14), np.float32)
            file[f"data/demo_{number}/actions"] = rng.random((STEPS, 14), np.float32)
        file["data"].attrs["env_args"] = "{}"
    with (
        mock.patch.multiple(mp4, **_LEROBOTS_CODEC),
        mock.patch.dict(os.environ, SVT_LOG="1"),
        ThreadPoolExecutor(1) as apart,  # as root, SVT-AV1 leaves its caller at real-time priority
    ):
        apart.submit(obsbuf.convert, raw, root, to="lerobot", fps=30, task="lift").result()
    raw.unlink()
    return root, origin


@contextlib.contextmanager
def _peer(root, batch, batches):
    """Its best settings, and a function that has it load so many batches."""
    python = os.environ["OBSBUF_LEROBOT_PYTHON"], "-P", "-Wignore::UserWarning"
    command = [*python, _PEER, root, batch, batches, CORES]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(root.with_name("cache"))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(list(map(str, command)), env=env, **pipes) as process:

        def answer():
            if not (line := process.stdout.readline()):
                raise RuntimeError("LeRobot's loader failed")
            return line.strip()

        def load():
            print(file=process.stdin)
            answer()

        yield answer(), load


def _load(demos, batch, *, as_floats=False):
    frames = demos.sample(batch, read=READ, pad=True).obs["images"]["top"]
    if as_floats:  # as LeRobot gives them, though a learner does this on its GPU
        frames.movedim(-1, -3).float().div_(255)


def _size(path):
    return Figure(sum(each.stat().st_size for each in [path, *path.rglob("*.*")]))


def _speed(sides, episodes, batch):
    if not os.environ.get("OBSBUF_LEROBOT_PYTHON"):
        raise CannotRun("needs LeRobot's own environment, which `nox -s lerobot` builds")
    batches = sized(8 * CORES, 1)  # so many that its workers are seldom idle at the end
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        root, origin = _record(folder, sides, sized(episodes, 1))
        paths = {"from MP4": root}
        for label, level in {"after `convert`": 1, "after `convert`, level 0": 0}.items():
            paths[label] = Path(folder, f"{level}.h5")
            obsbuf.convert(root, paths[label], compression=level)
        settings, load = stack.enter_context(_peer(root, batch, batches))
        jobs, theirs = {"peer": load}, np.load(root.with_name("frames.npy"))
        for label, path in paths.items():
            demos = stack.enter_context(obsbuf.Demos.open(path))
            ours = demos.get(np.array([9]), read=READ).obs["images"]["top"][0].movedim(-1, -3)
            np.testing.assert_allclose(ours.numpy(), theirs * 255, atol=3.01)
            jobs[label] = functools.partial(_load, demos, batch)
            jobs[f"{label}, floats"] = functools.partial(jobs[label], as_floats=True)
        figures = race(jobs, 5, turn=sized(0.3, 0.002))
        peer = figures["peer"]._replace(median=figures["peer"].median / batches)
        what = f"{origin} frames of {sides[0]}×{sides[1]}"
        for label in paths:
            row = {"obsbuf": figures[label], "obsbuf, as float32": figures[f"{label}, floats"]}
            row[f"LeRobot ({settings})"] = peer
            goal = faster(2 if label == "from MP4" else 5)
            headline = f"Action chunks from LeRobot's video, {sides[0]}×{sides[1]}"
            headline *= label == "from MP4"
            yield Row(f"{batch} windows {label}, {what}", row, [goal], headline=headline)
        sizes = dict(zip(["MP4", "obsbuf", "level 0"], map(_size, paths.values()), strict=True))
        label = f"size on disk after `convert`, {sized(episodes, 1) * STEPS:,} {what}"
        yield Row(label, sizes, unit="B", references=["MP4", "level 0"])


_MEASURE = """
import re, sys, obsbuf

def status(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

before, (job, *paths) = status("VmRSS"), sys.argv[1:]
if job.isdigit():
    demos = obsbuf.Demos.open(paths, device=None)
    for _ in range(50):
        batch = demos.sample(int(job), read={"obs": [-1, 0], "action": range(16)}, pad=True)
else:
    obsbuf.convert(paths[:-1], paths[-1], to=job, force=True)
print(status("VmHWM") - before)
"""


def _memory(sides, episodes, batch):
    """Peaks above the import, each in a process of its own."""
    episodes, batch = sized(episodes, 1), sized(batch, 1)
    size = 10 * episodes * STEPS * 3 * np.prod(sides)
    with tempfile.TemporaryDirectory() as folder:
        if shutil.disk_usage(folder).free < size:
            raise CannotRun(f"needs {size / 1e9:.0f} GB of temporary disk")
        (root, _), copy = _record(folder, sides, episodes), Path(folder, "copy")
        converted, peaks = Path(folder, "out.h5"), {}
        for name, times in {"a tenth of the data": 1, "obsbuf": sized(10, 2)}.items():
            for label, arguments in {
                "`convert` to LeRobot": ["lerobot", *itertools.repeat(root, times), copy],
                "`convert` from LeRobot": ["obsbuf", copy, converted],
                f"sampling {batch} from MP4": [str(batch), copy],
                f"sampling {batch} after `convert`": [str(batch), converted],
            }.items():
                peak = subprocess.check_output([sys.executable, "-c", _MEASURE, *arguments])
                peaks.setdefault(label, {})[name] = Figure(int(peak))
    for label, figures in peaks.items():
        text = f"peak memory of {label}, {size / 1e9:.1f} GB of {sides[0]}×{sides[1]} frames"
        goals = [under(300e6), within(1.25, "a tenth")]
        yield Row(text, figures, goals, "B", references=["a tenth of the data"])


def lerobot_small():
    return _speed(SMALL, episodes=20, batch=64)


def lerobot_large():
    return _speed(LARGE, episodes=4, batch=16)


def lerobot_memory_small():
    return _memory(SMALL, episodes=20, batch=64)


def lerobot_memory_large():
    return _memory(LARGE, episodes=2, batch=16)
