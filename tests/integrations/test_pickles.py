"""The adapters' pickles in tests/data keep loading, and the buffers go on from where they were."""

import pickle

import numpy as np
import pytest
import torch

from obsbuf import _pickling
from tests.released import DATA, FOLDERS, pickles

ONES = np.ones((1, 2), np.float32)


def read(name, framework="obsbuf"):
    pytest.importorskip(framework)
    pytest.importorskip("numpy._core", reason="NumPy 1.26.0 reads no pickle of NumPy 2")
    return pickle.loads((DATA / f"{name}.pkl").read_bytes())


@pytest.fixture(params=[".", *FOLDERS, "new"])
def loaded(request, monkeypatch):
    def load(name, framework="obsbuf"):
        if request.param != "new":
            return read(f"{request.param}/{name}", framework)
        buffer = read(name, framework)
        with monkeypatch.context() as patch:
            patch.setattr(_pickling, "VERSION", _pickling.VERSION + 1)
            newer = pickle.dumps(buffer)
        with pytest.raises(ValueError, match="Upgrade obsbuf"):
            pickle.loads(newer)
        buffer, named = pickles.loaded(pickle.dumps(buffer))
        assert not pickles.private(named)
        return buffer

    return load


def test_sb3_rollout(loaded):
    buffer = loaded("sb3-rollout", "stable_baselines3")
    buffer.add(2 * ONES, ONES, [1.0], [False], torch.ones(1), torch.ones(1))
    buffer.compute_returns_and_advantage(torch.ones(1), [False])
    assert sorted(next(buffer.get()).observations.tolist()) == [[1, 1], [2, 2]]


def test_sb3_her():
    buffer = read("sb3-her-1", "stable_baselines3")
    from tests.integrations.test_sb3_her import assert_alike, counters, filled

    options = {"n_sampled_goal": 2, "goal_selection_strategy": "episode", "copy_info_dict": True}
    _, theirs = filled(envs := counters(), 20, **options)
    buffer.set_env(envs)
    assert_alike(buffer, theirs)


@pytest.mark.parametrize("loaded", [".", "new"], indirect=True)
def test_cleanrl(loaded):
    buffer = loaded("cleanrl-1")
    buffer.add(2 * ONES, 3 * ONES, ONES, [1.0], [False], [{}])
    assert buffer.sample(64).next_observations.unique().tolist() == [2, 3]


def test_maniskill_learn(loaded):
    memory = loaded("maniskill-learn")
    memory.push_batch({"obs": 2 * ONES})
    assert np.unique(memory.sample(64)["obs"]).tolist() == [1, 2]


def test_rsl_rl(loaded):
    storage = loaded("rsl-rl", "rsl_rl")
    from tests.integrations.test_rsl_rl import transition

    for _ in range(3):
        storage.add_transition(transition())
    assert next(storage.mini_batch_generator(1, 1)).actions.all()


def test_tianshou(loaded):
    buffer = loaded("tianshou", "tianshou")
    from tests.integrations.test_tianshou import assert_same, filled, steps

    fresh = filled(count=5)
    assert_same(*(each.add(*next(steps(1))) for each in (buffer, fresh)))
    assert_same(buffer[:], fresh[:])


def test_torchrl(loaded):
    storage = loaded("torchrl", "torchrl")
    storage.set(1, storage.get(0) * 2)
    assert storage.get(torch.arange(2))["obs"].tolist() == [[1, 1], [2, 2]]
