"""Converting and sampling demonstrations."""

import contextlib
import functools
import itertools
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import h5py
import numpy as np

import obsbuf
from benchmarks.results import CannotRun, Figure, Row, faster, under
from benchmarks.timing import race, sized

CAMERAS = ("hand", "base")
FRAME = (128, 128, 3)
FIELDS = {"rgb": [f"{camera}/rgb" for camera in CAMERAS], "state": "state"}
SCHEMA = obsbuf.Schema(
    {"rgb": obsbuf.Field("C=6 H=128 W=128", "uint8"), "state": obsbuf.Field("38", "float32")}
)
LEVEL = 1
BATCH = 64


def _frames(rng, count):
    """A shaded scene that drifts, with a little noise: it compresses to about 40%."""
    y, x, channel = np.ogrid[:128, :128, :3]
    for step in range(count):
        noise = rng.integers(0, 2, FRAME) * (rng.random((128, 128, 1)) < 0.5)
        yield ((x + step) // 2 + y // 3 + 40 * channel + noise).astype(np.uint8)


def _record(path, episodes, steps, chunks=True):
    """As ManiSkill 3 writes it: gzip, in the chunks that h5py picks, which cut across frames."""
    rng = np.random.default_rng(0)
    frames = np.stack(list(_frames(rng, 256)))
    with h5py.File(path, "w") as file:
        for number in range(episodes):
            group = file.create_group(f"traj_{number}")
            group["actions"] = rng.random((steps, 7), np.float32)
            group["terminated"] = group["truncated"] = np.zeros(steps, bool)
            group["obs/state"] = rng.random((steps + 1, 38))
            for camera in CAMERAS:
                name, shape = f"obs/{camera}/rgb", (steps + 1, *FRAME)
                _fill(group.create_dataset(name, shape, "u1", chunks=chunks, compression=5), frames)


def _fill(dataset, frames):
    """Every band of chunks is the same, so that a large file takes little time to make."""
    band, *sides = dataset.chunks
    rows = np.arange(band) % len(frames)
    for corner in itertools.product(*map(range, (0, 0, 0), FRAME, sides)):
        window = (slice(at, at + n) for at, n in zip(corner, sides, strict=True))
        part = frames[(..., *window)][rows]
        chunk = np.pad(part, [(0, n - m) for n, m in zip(dataset.chunks, part.shape, strict=True)])
        data = zlib.compress(np.ascontiguousarray(chunk), 5)
        for start in range(0, len(dataset), band):
            dataset.id.write_direct_chunk((start, *corner), data)


def _plain_convert(source, target):
    options = {"compression": "gzip", "compression_opts": LEVEL}
    with h5py.File(source) as old, h5py.File(target, "w") as new:
        for name, group in old.items():
            rgb = np.concatenate([group[f"obs/{camera}/rgb"][()] for camera in CAMERAS], axis=-1)
            rgb = np.ascontiguousarray(rgb.transpose(0, 3, 1, 2))
            new.create_dataset(f"{name}/rgb", data=rgb, chunks=(1, *rgb.shape[1:]), **options)
            new.create_dataset(f"{name}/state", data=group["obs/state"][()].astype("f4"), **options)
            for key in ("actions", "terminated", "truncated"):
                new.create_dataset(f"{name}/{key}", data=group[key][()], **options)


def _plain_sample(groups, rng):
    """With every dataset kept open, and `obs` and `next_obs` in one read."""
    picks = [(groups[rng.integers(len(groups))], rng.random()) for _ in range(BATCH)]
    picks = [(group, int(share * len(group["actions"]))) for group, share in picks]
    rows = {key: 1 if key == "actions" else 2 for key in groups[0]}
    return {key: np.stack([group[key][t : t + n] for group, t in picks]) for key, n in rows.items()}


def demos():
    with tempfile.TemporaryDirectory() as folder:
        source, ours, plain = (Path(folder, name) for name in ("in.h5", "ours.h5", "plain.h5"))
        options = {"obs": SCHEMA, "fields": FIELDS, "compression": LEVEL, "force": True}
        _record(source, episodes=sized(10, 1), steps=100)
        convert = functools.partial(obsbuf.convert, source, ours, **options)
        figures = race({"obsbuf": convert, "h5py": lambda: _plain_convert(source, plain)}, 3)
        yield Row("`convert`, 100 MB of frames", figures, [faster(1.5)])

        episodes = sized(100, 1)  # more than h5py's chunk caches hold by default
        _record(source, episodes, steps=100)
        yield _sampling("as recorded, in chunks that cut across frames", source)
        _record(source, episodes, steps=100, chunks=(1, *FRAME))
        yield _sampling("with a frame in each chunk", source)


def _sampling(label, path):
    """Both sides read the same file. obsbuf then also reads what it has converted that to."""
    keys = ("actions", "obs/state", *(f"obs/{camera}/rgb" for camera in CAMERAS))
    paths = {"obsbuf": path}
    for level in (LEVEL, 0):
        paths[name := f"obsbuf, converted at level {level}"] = path.with_name(f"{level}.h5")
        obsbuf.convert(path, paths[name], obs=SCHEMA, fields=FIELDS, compression=level, force=True)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(h5py.File(path))
        groups = [{key: group[key] for key in keys} for group in file.values()]
        jobs = {"h5py": functools.partial(_plain_sample, groups, np.random.default_rng(0))}
        for name, each in paths.items():
            demos = stack.enter_context(obsbuf.Demos.open(each, device=None))
            jobs[name] = functools.partial(demos.sample, BATCH)
        return Row(f"`Demos.sample`, {BATCH} of 1 GB, {label}", race(jobs, 5))


_MEASURE = """
import re, sys, obsbuf
from benchmarks.demos import FIELDS, SCHEMA

def status(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

before = status("VmRSS")
if sys.argv[1] == "convert":
    obsbuf.convert(sys.argv[2], sys.argv[3], obs=SCHEMA, fields=FIELDS)
else:
    demos = obsbuf.Demos.open(sys.argv[3], device=None)
    for _ in range(int(sys.argv[4])):
        batch = demos.sample(256)
print(status("VmHWM") - before)
"""


def _memory(gigabytes):
    """The peak above the import, in a process of its own, when all of the input is one episode."""
    size, batches = sized(gigabytes * 1e9, 1e7), sized(50, 1)
    with tempfile.TemporaryDirectory() as folder:
        if shutil.disk_usage(folder).free < size:
            raise CannotRun(f"needs {gigabytes} GB of temporary disk")
        source, target = Path(folder, "in.h5"), Path(folder, "out.h5")
        _record(source, episodes=1, steps=round(size / len(CAMERAS) / np.prod(FRAME)))
        for job, call in {"convert": "`convert`", "sample": "50 × `Demos.sample(256)`"}.items():
            command = [sys.executable, "-c", _MEASURE, job, source, target, str(batches)]
            figures = {"obsbuf": Figure(int(subprocess.check_output(command)))}
            label = f"peak memory of {call}, one episode of {gigabytes} GB"
            yield Row(label, figures, [under(300e6)], "B")


def demos_1gb():
    return _memory(1)


def demos_10gb():
    return _memory(10)
