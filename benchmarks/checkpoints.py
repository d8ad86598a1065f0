"""`save` and `load`, beside NumPy's on as many bytes."""

import functools
import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.compression import filled, played
from benchmarks.results import Figure, Row, within
from benchmarks.timing import race, sized
from benchmarks.workloads import ATARI, STATE
from obsbuf import Field, ReplayBuffer

_MANY_ENVS = sized(4096, 8)


def _states(envs):
    states = np.random.default_rng(0).random((101, 17), np.float32)
    rows = [(states[t], states[t + 1], False) for t in range(100)]
    return filled(STATE.schema, rows, sized(1 << 20, 800), envs)


def _frames(envs, steps, compress):
    rows = played("MsPacman")
    return filled(ATARI.schema, rows, sized(steps, 160), envs, compress=compress)


def _fields(count=1000):
    steps, values = sized(20_000, 20), np.random.default_rng(0).random((20_001, 1), np.float32)
    schema = {f"field{number}": Field("1", "float32") for number in range(count)}
    buffer, zeros = ReplayBuffer(steps, obs=schema, action=Field((), "int64")), np.zeros(steps, int)
    obs, next_obs = (dict.fromkeys(schema, values[t : t + steps]) for t in (0, 1))
    buffer.extend(obs, zeros, zeros, next_obs, zeros, zeros)
    return buffer


def _numpy_save(path, array):
    with path.open("wb") as file:
        np.save(file, array)
        file.flush()
        os.fsync(file.fileno())


def checkpoints():
    buffers = {
        "`state`, 1 env": lambda: _states(1),
        f"`state`, {_MANY_ENVS:,} envs": lambda: _states(_MANY_ENVS),
        "Atari, 1 env": lambda: _frames(1, 1 << 16, False),
        f"Atari, {_MANY_ENVS:,} envs": lambda: _frames(_MANY_ENVS, 1 << 16, False),
        "compressed Atari, 1 env": lambda: _frames(1, 1 << 19, True),
        f"compressed Atari, {_MANY_ENVS:,} envs": lambda: _frames(_MANY_ENVS, 1 << 20, True),
        "1,000 fields": _fields,
    }
    for label, make in buffers.items():
        with make() as buffer, tempfile.TemporaryDirectory() as folder:
            ours, theirs = Path(folder, "buffer.h5"), Path(folder, "array.npy")
            buffer.save(ours)
            array = np.fromfile(ours, np.uint8)
            saves = {"obsbuf": functools.partial(buffer.save, ours)}
            saves["`np.save`"] = functools.partial(_numpy_save, theirs, array)
            yield Row(f"`save`, {label}", race(saves, 7), [within(2, "`np")], references=["`np"])
            loads = {"obsbuf": functools.partial(ReplayBuffer.load, ours)}
            loads["`np.load`"] = functools.partial(np.load, theirs)
            yield Row(f"`load`, {label}", race(loads, 7), [within(3, "`np")], references=["`np"])
            if label.startswith("compressed"):
                sizes = {"obsbuf": Figure(array.size), "`nbytes`": Figure(buffer.nbytes)}
                yield Row(f"the file, {label}", sizes, [within(2, "`nbytes`")], "B", ["`nbytes`"])
