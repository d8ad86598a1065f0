"""The same reads on every source. tests/gpu has them on a GPU, and ray_cluster.py on shards."""

import functools
import itertools

import h5py
import numpy as np
import pytest

from obsbuf import Demos, Mixture, Prioritized, ReplayBuffer
from obsbuf._replay import buffer as replay
from obsbuf._replay.device import DeviceStorage
from obsbuf._replay.host import HostStorage
from obsbuf._steps.source import Source
from tests import races
from tests.reads_model import DECLARED, GAMMA, Checker, Episode, check_buffer, fill, new_episode
from tests.support import linux_only

pytestmark = pytest.mark.filterwarnings("ignore:obsbuf")
SEEDS = pytest.mark.parametrize("seed", range(6))


@pytest.mark.core
@SEEDS
def test_in_memory(seed):
    check_buffer(functools.partial(ReplayBuffer, device=None), seed)


@SEEDS
def test_in_memory_without_the_fused_calls(seed, monkeypatch):
    for name in ("sample", "sample_later", "get", "measure"):
        monkeypatch.setattr(HostStorage, name, getattr(Source, name))
    check_buffer(ReplayBuffer, seed, rounds=4)


@linux_only
@SEEDS
def test_shared_or_in_a_file(seed, tmp_path):
    place = {"shared": True} if seed < 3 else {"storage": tmp_path}
    check_buffer(functools.partial(ReplayBuffer, **place), seed, rounds=4)


@SEEDS
def test_in_tensors(seed, monkeypatch):
    monkeypatch.setattr(replay, "_storage", lambda settings, *_: DeviceStorage(settings, "cpu"))
    check_buffer(ReplayBuffer, seed)


@SEEDS
def test_after_save_and_load(seed, tmp_path):
    rng, sampler = np.random.default_rng(seed), Prioritized(1.0, 1.0, eps=0)
    buffer = ReplayBuffer(24, **DECLARED, num_envs=2, n_step=2, sampler=sampler)
    episodes = fill(buffer, rng, 2, 12, 40, prioritized=True)
    buffer.save(tmp_path / "saved.h5")
    Checker(ReplayBuffer.load(tmp_path / "saved.h5"), [(episodes, 1)], 2, rng).run(3)


def record(path, rng, lacks_last_obs, first_serial=0):
    """As ManiSkill does, whose flags may be set in mid-episode."""
    serials, episodes = itertools.count(first_serial), []
    with h5py.File(path, "w") as file:
        for number, length in enumerate(rng.permutation([1, 2, 4, 9, 12]).tolist()):
            steps = new_episode(rng, serials, length)
            for step in steps:
                step["terminated"], step["truncated"] = rng.random(2) < 0.15
                step["priority"] = 1.0
            group = file.create_group(f"traj_{number}")
            names = {"action": "actions", "reward": "rewards", "extras/tag": "tag"}
            for column, name in (names | {n: n for n in ("terminated", "truncated")}).items():
                group[name] = np.stack([step[column] for step in steps])
            for column in ("obs/stack", "obs/state"):
                last = [] if lacks_last_obs else [steps[-1][f"next_{column}"]]
                group[column] = np.stack([step[column] for step in steps] + last)
            episodes.append(Episode(steps, True, lacks_last_obs))
    return episodes


@SEEDS
def test_demonstrations(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("obsbuf._datasets.sampling._KEPT_BYTES", 10**6 * (seed < 4))
    rng, n_step = np.random.default_rng(seed), [1, 3, 50][seed % 3]
    episodes = record(tmp_path / "demos.h5", rng, lacks_last_obs=seed % 2 == 1)
    with Demos.open(tmp_path / "demos.h5", n_step=n_step, gamma=GAMMA, seed=seed) as demos:
        Checker(demos, [(episodes, 1)], n_step, rng).run(12)


@SEEDS
def test_a_mixture(seed, tmp_path):
    rng, n_step = np.random.default_rng(seed), [1, 3][seed % 2]
    recorded = record(tmp_path / "demos.h5", rng, seed % 3 == 0, first_serial=10**6)
    demos = Demos.open(tmp_path / "demos.h5", n_step=n_step, gamma=GAMMA, seed=seed, device=None)
    sampler = Prioritized(1.0, 1.0, eps=0)
    buffer = ReplayBuffer(28, **DECLARED, num_envs=2, n_step=n_step, sampler=sampler, seed=seed)
    added = fill(buffer, rng, 2, 14, 40, prioritized=True)
    mixture = Mixture({buffer: 2, demos: 1}, seed=seed, shuffle=seed < 3)
    Checker(mixture, [(added, 2 / 3), (recorded, 1 / 3)], n_step, rng).run(8)


@linux_only
@pytest.mark.core
@pytest.mark.parametrize("prioritized", [False, True])
def test_beside_writers_that_lap_the_ring(prioritized):
    races.read_windows(prioritized)
