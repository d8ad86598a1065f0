"""What the tests of Zarr, npz and RLDS share."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from obsbuf import DemoError, Demos
from tests.demos.files import DATASET_MANIFEST, PARTS, assert_same_episodes, dataset
from tests.support import assert_same, in_fork

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"


def manifest(format):
    entries = [entry for entry in DATASET_MANIFEST if entry["format"] == format]
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry["dir"])


def open_as_listed(entry):
    """A public dataset, once it is seen to hold what the manifest says."""
    demos = Demos.open(dataset(entry["dir"]), device=None)
    episodes, lengths = list(demos), entry["lengths"]
    if isinstance(lengths, str):
        lengths = [int(lengths.removeprefix("all "))] * entry["episodes"]
    assert (demos.format, demos.steps) == (entry["format"], entry["steps"])
    assert [len(episode.action) for episode in episodes] == lengths
    assert episodes[0].action[0].tolist() == entry["first_action"]
    total = sum(episode.action.sum(dtype="f8") for episode in episodes)
    assert total == pytest.approx(entry["action_sum"], rel=1e-12)
    obs = [each.obs if isinstance(each.obs, dict) else {"obs": each.obs} for each in episodes]
    assert {k: [list(v.shape[1:]), v.dtype.name] for k, v in obs[0].items()} == entry["obs"]
    for key, expected in entry.get("obs_sums", {}).items():
        assert sum(each[key].sum(dtype="f8") for each in obs) == pytest.approx(expected, rel=1e-12)
    return demos


def read_all(episodes):
    return [getattr(episode, part) for episode in episodes for part in (*PARTS, "extras")]


def refusal(path, **options):
    """The message, whether opening or reading gives it."""
    with pytest.raises(DemoError) as caught:
        read_all(Demos.open(path, **options))
    return str(caught.value)


def rows(demos, seed):
    steps = np.random.default_rng(seed).integers(demos.steps, size=12)
    batch = demos.get(steps, read={"obs": [0, 1], "action": [0]})
    return batch.obs, batch.action


def assert_safe_to_share(path, *, spawn=False):
    demos, fresh = Demos.open(path, device=None), Demos.open(path, device=None)
    expected = [rows(fresh, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for seed, found in enumerate(pool.map(lambda seed: rows(demos, seed), range(8))):
            assert_same(found, expected[seed])
    assert in_fork(lambda: assert_same(rows(demos, 1), expected[1])) == 0
    assert_same_episodes(pickle.loads(pickle.dumps(demos)), demos)
    if spawn:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert_same(pool.apply(rows, (demos, 2)), expected[2])


SPAWN = pytest.mark.parametrize("spawn", [False, pytest.param(True, marks=pytest.mark.slow)])
