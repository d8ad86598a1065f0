"""Sampling action chunks from a Zarr store as Diffusion Policy writes it, and after `convert`."""

import contextlib
import functools
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import obsbuf
from benchmarks.results import CannotRun, Figure, Row, faster, under
from benchmarks.timing import CORES, race, sized

BATCH, FRAMES, ACTIONS, STEPS = 64, 2, 16, 125
READ = {"obs": range(FRAMES), "action": range(ACTIONS)}
# The rows in a chunk. Diffusion Policy aims at 2 MB, and gives a camera's frames one each.
CHUNK_ROWS = {(96, 96): 73, (480, 640): 1}


def _libraries():
    try:
        import numcodecs
        import zarr
    except ImportError:
        raise CannotRun("needs zarr") from None
    return zarr, numcodecs


def _frames(rng, count, height, width):
    """A shaded scene that drifts, with a little noise."""
    y, x, channel = np.ogrid[:height, :width, :3]
    for step in range(count):
        noise = rng.integers(0, 2, (height, width, 3)) * (rng.random((height, width, 1)) < 0.5)
        yield ((x + step) // 2 + y // 3 + 40 * channel + noise).astype(np.uint8)


def _record(path, episodes, size):
    """With its `disk` compressor. Chunks repeat, so that a large store is quick to make."""
    zarr, numcodecs = _libraries()
    codec, rng = numcodecs.Blosc("zstd", 5, numcodecs.Blosc.BITSHUFFLE), np.random.default_rng(0)
    steps, rows = episodes * STEPS, CHUNK_ROWS[size]
    root = zarr.open_group(path, mode="w", zarr_format=2)
    root.create_array("meta/episode_ends", data=STEPS * np.arange(1, episodes + 1))
    for key, width in (("action", 2), ("state", 5)):
        values = rng.random((steps, width), np.float32)
        root.create_array(f"data/{key}", data=values, chunks=(161, width), compressors=codec)
    shape = {"shape": (steps, *size, 3), "chunks": (rows, *size, 3)}
    root.create_array("data/img", dtype="u1", compressors=codec, **shape)
    frames = np.stack(list(_frames(rng, 8 * rows, *size)))
    chunks = [codec.encode(chunk) for chunk in np.split(frames, 8)]
    for number in range(-(-steps // rows)):
        (path / f"data/img/{number}.0.0.0").write_bytes(chunks[number % 8])
    return root["data"]


def _slicer(data, pool):
    """zarr at its best: only the frames are left on disk, and every core slices."""
    img, state, action, rng = (
        data["img"],
        data["state"][:],
        data["action"][:],
        np.random.default_rng(0),
    )

    def sample():
        starts = STEPS * rng.integers(len(action) // STEPS, size=BATCH)
        starts += rng.integers(STEPS - ACTIONS + 1, size=BATCH)
        frames = np.stack([*pool.map(lambda t: img[t : t + FRAMES], starts.tolist())])
        rows = starts[:, None] + np.arange(ACTIONS)
        return frames, state[rows[:, :FRAMES]], action[rows]

    return sample


def _megabytes(path):
    return sum(each.stat().st_size for each in [path, *path.rglob("*")]) / 1e6


def _sampling(size, episodes):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        data = _record(store := folder / "in.zarr", episodes, size)
        paths = {"from Zarr": store}
        for level in (1, 0):
            obsbuf.convert(store, target := folder / f"{level}.h5", compression=level)
            paths[f"after `convert` at level {level}"] = target
        jobs = {"zarr": _slicer(data, stack.enter_context(ThreadPoolExecutor(CORES)))}
        for label, path in paths.items():
            demos = stack.enter_context(obsbuf.Demos.open(path, device=None))
            jobs[label] = functools.partial(demos.sample, BATCH, read=READ)
        figures = race(jobs, 5)
        for label, path in paths.items():
            title = f"{BATCH} action chunks at {size[0]}×{size[1]}, {label}"
            pair = {"obsbuf": figures[label], "zarr": figures["zarr"]}
            yield Row(
                f"{title} ({_megabytes(path):,.0f} MB)", pair, [faster(1 if path is store else 10)]
            )


def zarr_stores():
    yield from _sampling((96, 96), sized(200, 1))  # as many steps as PushT has
    yield from _sampling((480, 640), sized(6, 1))


_MEASURE = """
import re, sys, obsbuf
from benchmarks.zarr_stores import BATCH, READ

def status(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

before = status("VmRSS")
if sys.argv[1] == "convert":
    obsbuf.convert(sys.argv[2], sys.argv[3], force=True)
else:
    demos = obsbuf.Demos.open(sys.argv[2], device=None)
    for _ in range(int(sys.argv[4])):
        demos.sample(BATCH, read=READ)
print(status("VmHWM") - before)
"""


def zarr_memory():
    """The peak above the import, in a process of its own, at two sizes of store."""
    for size, least in (((96, 96), 60), ((480, 640), 2)):
        for episodes in (sized(least, 1), sized(10 * least, 1)):
            with tempfile.TemporaryDirectory() as folder:
                data = _record(store := Path(folder, "in.zarr"), episodes, size)
                amount = f"{data['img'].nbytes / 1e9:.1f} GB of Zarr at {size[0]}×{size[1]}"
                for job, call in {"convert": "`convert`", "sample": "sampling"}.items():
                    arguments = job, store, Path(folder, "out.h5"), str(sized(20, 1))
                    peak = subprocess.check_output([sys.executable, "-c", _MEASURE, *arguments])
                    figures = {"obsbuf": Figure(int(peak))}
                    yield Row(f"peak memory of {call}, {amount}", figures, [under(300e6)], "B")
