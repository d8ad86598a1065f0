"""Times this checkout beside an earlier commit, in one process: `python -m benchmarks.release REV`.

The earlier package is built under another name, so that both take turns in every round. Jobs that
it does not cover can be compared by running `python -m benchmarks --print` in each checkout.
"""

import functools
import importlib
import io
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch

import obsbuf
from benchmarks import demos
from benchmarks.contenders import with_sb3, with_tianshou
from benchmarks.results import ROOT, times
from benchmarks.timing import in_turn, race
from benchmarks.workloads import ACTION, ATARI, RGBD, STATE

NAME = "obsbuf_earlier"


def build(revision, folder):
    archive = subprocess.check_output(["git", "archive", revision, "src", "setup.py"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    (folder / "src/obsbuf").rename(folder / "src" / NAME)
    for path in folder.rglob("*.py"):
        path.write_text(re.sub(r"\bobsbuf(?=[./])", NAME, path.read_text("utf-8")), "utf-8")
    command = [sys.executable, "setup.py", "-q", "build_ext", "--build-lib=src"]
    subprocess.run(command, cwd=folder, check=True)
    sys.path.append(str(folder / "src"))
    return importlib.import_module(NAME)


def _declared(package, workload):
    schemas = {"obs": workload.schema, "action": ACTION}
    return {name: package.Schema.from_json(each.to_json()) for name, each in schemas.items()}


def replay(package, folder, workload, prioritized=False, **options):
    options |= {
        "num_envs": workload.envs,
        "sampler": package.Prioritized() if prioritized else None,
    }
    buffer = package.ReplayBuffer(workload.capacity, **_declared(package, workload), **options)
    add = in_turn([functools.partial(buffer.add, *step) for step in workload.episode(True)])
    for _ in range(workload.capacity // workload.envs):
        add()
    size, errors = workload.batch, torch.rand(workload.batch)
    jobs = {"add": add, "sample": functools.partial(buffer.sample, size)}
    if prioritized:
        jobs["sample"] = lambda: buffer.update_priorities(buffer.sample(size).index, errors)
    elif not options.get("n_step"):
        jobs["sample_sequences"] = functools.partial(buffer.sample_sequences, size // 16, 16)
        jobs["prefetch"] = functools.partial(next, buffer.prefetch(size))
        mixture = package.Mixture({buffer: 1})
        jobs["Mixture.sample"] = functools.partial(mixture.sample, size)
    return jobs


def saving(package, folder):
    buffer = package.ReplayBuffer(8000, **_declared(package, ATARI), num_envs=ATARI.envs)
    for step in ATARI.episode() * 10:
        buffer.add(*step)
    buffer.save(path := folder / f"{package.__name__}.h5")
    return {"save": lambda: buffer.save(path), "load": lambda: package.ReplayBuffer.load(path)}


def rollout(package, folder, envs=12):
    buffer = package.RolloutBuffer(2048, **_declared(package, STATE), num_envs=envs)
    obs, action = np.zeros((envs, 17), np.float32), np.zeros((envs, 7), np.float32)
    numbers, no = np.zeros(envs, np.float32), np.zeros(envs, bool)

    def collect():
        buffer.clear()
        for _ in range(buffer.num_steps):
            buffer.add(obs, action, numbers, no, no, value=numbers, log_prob=numbers)
        buffer.finish(numbers)

    return {"fill and finish": collect, "an epoch": lambda: sum(1 for _ in buffer.minibatches(256))}


def demonstrations(package, folder):
    if not (converted := folder / "converted.h5").exists():
        demos._record(folder / "recorded.h5", episodes=10, steps=100)
        obsbuf.convert(folder / "recorded.h5", converted, obs=demos.SCHEMA, fields=demos.FIELDS)
    images = package.Demos.open(converted)
    states = package.Demos.open(converted, fields={"state": "state"})
    return {
        "sample, images": functools.partial(images.sample, demos.BATCH),
        "sample, states": functools.partial(states.sample, STATE.batch),
        "sample_sequences, states": functools.partial(states.sample_sequences, STATE.batch, 16),
    }


def adapters(package, folder):
    modules = {
        n: importlib.import_module(f"{package.__name__}.integrations.{n}")
        for n in ("sb3", "tianshou")
    }
    contenders = {
        "SB3": with_sb3(STATE.holding(200_000), kind=modules["sb3"].ReplayBuffer),
        "Tianshou": with_tianshou(STATE.holding(50_000), modules["tianshou"].VectorReplayBuffer),
    }
    return {
        f"{n} {call}": getattr(c, call) for n, c in contenders.items() for call in ("add", "sample")
    }


GROUPS = {
    **{each.name: functools.partial(replay, workload=each) for each in (STATE, RGBD, ATARI)},
    "state, n_step=3": functools.partial(replay, workload=STATE, n_step=3),
    "state, prioritized": functools.partial(replay, workload=STATE, prioritized=True),
    **{each.__name__: each for each in (saving, rollout, demonstrations, adapters)},
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        packages = {"now": obsbuf, "then": build(sys.argv[1], Path(name))}
        for group in sys.argv[2:] or GROUPS:
            jobs = {when: GROUPS[group](each, Path(name)) for when, each in packages.items()}
            for call in jobs["now"]:
                now, then = race({when: each[call] for when, each in jobs.items()}, 21).values()
                cost = f"{now.median * 1e6:,.1f} µs ±{now.spread:.0%}"
                print(
                    f"{group}: {call}: {cost}, {times(now.median / then.median)} the time",
                    flush=True,
                )
            del jobs
