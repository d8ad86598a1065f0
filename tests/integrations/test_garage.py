"""garage does not install here, so its few classes have stand-ins and its buffer a plain model."""

import enum
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from obsbuf import ContractError, DTypeError, ShapeError, StructureError
from obsbuf.integrations.garage import PathBuffer
from tests.support import ROOT

StepType = enum.IntEnum("StepType", "FIRST MID TERMINAL TIMEOUT", start=0)


def sac_path(length, seed=0, *, joined=True):
    rng = np.random.default_rng(seed)
    obs = rng.integers(0, 3, (length + 1, 2)).astype(np.float64)
    return {
        "observation": obs[:-1],
        "action": rng.random((length, 3), np.float32),
        "reward": rng.random((length, 1)),
        "next_observation": obs[1:] + (not joined),
        "terminal": rng.random((length, 1)) < 0.5,
    }


def assert_same(found, expected):
    assert list(found) == list(expected)
    for key in expected:
        np.testing.assert_array_equal(found[key], expected[key], strict=True)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.integers(4, 9),
    st.lists(st.tuples(st.integers(1, 4), st.booleans(), st.booleans()), min_size=1, max_size=12),
    st.sampled_from([None, ("action",), ("observation", "next_observation"), ("observation",)]),
)
def test_a_seed_draws_the_rows_of_a_plain_ring_and_only_whole_paths(capacity, additions, keys):
    buffer, ring, paths, count = PathBuffer(capacity), {}, [], 0
    for seed, (length, joined, is_pickled) in enumerate(additions):
        path = sac_path(length, seed, joined=joined)
        buffer.add_path(path := {key: path[key] for key in keys or path})
        buffer = pickle.loads(pickle.dumps(buffer)) if is_pickled else buffer
        ring |= {(count + t) % capacity: (path, t) for t in range(length)}
        paths.append((count, path))
        count += length
        whole = [each for start, each in paths if start >= count - capacity]

        np.random.seed(seed)
        rows = [ring[slot] for slot in np.random.randint(len(ring), size=30)]
        chosen = whole[np.random.randint(len(whole))]
        np.random.seed(seed)
        expected = {key: np.stack([each[key][t] for each, t in rows]) for key in path}
        assert_same(buffer.sample_transitions(30), expected)
        assert_same(buffer.sample_path(), chosen)
        assert buffer.n_transitions_stored == len(ring)
        slots = [ring.get(slot) for slot in range(capacity)]
        for key, view in buffer._buffer.items():
            rows = [
                slot[0][key][slot[1]] if slot else np.zeros_like(path[key][0]) for slot in slots
            ]
            np.testing.assert_array_equal(view[:], np.stack(rows), strict=True)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"reward": None}, StructureError),
        ({"info": np.zeros((3, 1))}, StructureError),
        ({"action": np.zeros((3, 1))}, ShapeError),
        ({"reward": np.zeros((2, 1))}, ShapeError),
        ({"terminal": np.full((3, 1), 0.5), "action": np.zeros((3, 1))}, ContractError),
        ({"terminal": np.full((3, 1), 0.5), "reward": np.full((3, 1), 1j)}, DTypeError),
        ({"reward": np.full((3, 1), 2**53 + 1)}, DTypeError),
        (sac_path(5), ShapeError),
        (sac_path(0), ShapeError),
    ],
)
def test_a_refused_path_changes_nothing(changes, error):
    buffer = PathBuffer(4)
    buffer.add_path(sac_path(4))
    with pytest.raises(error):
        buffer.add_path(sac_path(3, 1) | changes)
    assert_same(buffer.sample_path(), sac_path(4))


@pytest.mark.parametrize("key", ["reward", "observation", "next_observation"])
def test_a_dtype_widens_and_every_step_and_path_stays(key):
    def whole(length, seed):
        return {key: (9 * part).astype(np.int64) for key, part in sac_path(length, seed).items()}

    paths = [whole(3, seed) for seed in range(4)]
    paths[3][key] = paths[3][key] + np.float32(0.5)
    ours, floats = PathBuffer(7), PathBuffer(7)
    wide = ("reward",) if key == "reward" else ("observation", "next_observation")
    for path in paths:
        ours.add_path(path)
        floats.add_path(path | {key: path[key].astype(np.float64) for key in wide})
    for seed in range(4):
        drawn = []
        for buffer in (ours, floats):
            np.random.seed(seed)
            drawn.append((buffer.sample_transitions(20), buffer.sample_path()))
        for found, expected in zip(*drawn, strict=True):
            assert_same(found, expected)


def test_a_pair_widens_to_a_dtype_that_holds_both():
    buffer, zero = PathBuffer(1), np.zeros((1, 1), np.int64)
    buffer.add_path({"observation": zero, "next_observation": zero})
    buffer.add_path({"observation": zero + 2**24 + 1, "next_observation": np.float32([[0.5]])})
    assert [part.item() for part in buffer.sample_path().values()] == [2**24 + 1, 0.5]


def test_garages_arrays_refuse_a_write_that_would_be_lost():
    buffer = PathBuffer(4)
    assert buffer._buffer == {}
    buffer.add_path(sac_path(2))
    with pytest.raises(TypeError, match="read-only"):
        buffer._buffer["reward"][0] = 1


def test_a_trainer_that_logs_every_attribute_does_not_reach_the_store():
    def kinds(value):
        parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        return {type(value).__name__}.union(*map(kinds, parts.values()))

    buffer = PathBuffer(4)
    buffer.add_path(sac_path(2))
    plain = {"int", "str", "list", "dict", "deque", "NoneType"}
    assert kinds(buffer) - plain == {"PathBuffer", "_Steps"}


def test_keys_are_set_by_the_first_path_that_is_taken_and_forgotten_by_clear():
    buffer = PathBuffer(4)
    with pytest.raises(ShapeError, match="Flatten"):
        buffer.add_path({"x": np.zeros((2, 3, 3))})
    buffer.add_path(sac_path(2))
    buffer.clear()
    with pytest.raises(ValueError, match="empty"):
        buffer.sample_transitions(1)
    buffer.add_path({"x": np.ones((1, 1), np.int8)})
    assert_same(buffer.sample_path(), {"x": np.ones((1, 1), np.int8)})


def test_samples_are_the_callers_own_arrays_or_tensors_for_a_policy():
    buffer, path = PathBuffer(4), sac_path(1)
    buffer.add_path(path)
    held = [buffer.sample_transitions(1) for _ in range(8)]
    held[0]["reward"] *= 10
    assert_same(held[1], path)
    tensors = buffer.sample_transitions(1, device=torch.nn.Linear(2, 3))
    torch.testing.assert_close(tensors, {k: torch.from_numpy(v).float() for k, v in path.items()})
    with pytest.raises(ValueError, match="a module on one device"):
        buffer.sample_transitions(1, device=torch.nn.ReLU())


def test_a_joined_observation_is_stored_once():
    buffer, frames = PathBuffer(1000), np.random.default_rng(0).random((101, 500))
    for _ in range(10):
        buffer.add_path({"observations": frames[:-1], "next_observations": frames[1:]})
    assert buffer._steps._buffer.nbytes < 1.1 * 1000 * frames[0].nbytes


def test_a_snapshot_of_version_1_loads():
    pytest.importorskip("numpy._core", reason="NumPy 1.26.0 reads no pickle of NumPy 2")
    buffer = pickle.loads((ROOT / "tests/data/garage-1.pkl").read_bytes())
    assert buffer.n_transitions_stored == 4
    assert_same(buffer.sample_path(), {"observation": np.array([[3], [4], [5]], np.int32)})


def episode(start, ending, width=2):
    obs = np.arange(start, start + 4.0)[:, None, None] * np.ones((1, width))
    kinds = np.array([StepType.FIRST, StepType.MID, ending], object)
    parts = {"actions": obs[:-1], "rewards": obs[:-1, 0, 0], "step_types": kinds}
    return SimpleNamespace(observations=obs[:-1], next_observations=obs[1:], **parts)


@pytest.fixture
def spec(monkeypatch):
    garage = SimpleNamespace(StepType=StepType, TimeStepBatch=SimpleNamespace)
    monkeypatch.setitem(sys.modules, "garage", garage)
    space = SimpleNamespace(flatten_n=lambda rows: rows.reshape(len(rows), -1))
    return SimpleNamespace(observation_space=space, action_space=space)


def test_a_subclass_sees_each_episode_and_the_spec(spec):
    class Relabelling(PathBuffer):
        def add_path(self, path):
            assert self._env_spec is spec
            super().add_path(path | {"rewards": -path["rewards"]})

    buffer, episodes = Relabelling(9), [episode(start, StepType.TERMINAL) for start in (1, 4)]
    buffer.add_episode_batch(SimpleNamespace(env_spec=spec, split=lambda: episodes))
    assert set(buffer.sample_timesteps(200).rewards) == set(range(-6, 0))


def test_a_dtype_widens_within_a_batch(spec):
    buffer, episodes = PathBuffer(9), [episode(start, StepType.TERMINAL) for start in (0, 0.5)]
    episodes[0].rewards = episodes[0].rewards.astype(int)
    buffer.add_episode_batch(SimpleNamespace(env_spec=spec, split=lambda: episodes))
    assert buffer._buffer["rewards"][:6, 0].tolist() == [0, 1, 2, 0.5, 1.5, 2.5]


def test_episodes_go_in_and_timesteps_come_out(spec, monkeypatch):
    episodes = [episode(0, StepType.TERMINAL), episode(10, StepType.TIMEOUT)]
    batch, buffer = SimpleNamespace(env_spec=spec, split=lambda: episodes), PathBuffer(20)
    buffer.add_episode_batch(batch)
    episodes.append(episode(20, StepType.TERMINAL, width=3))
    with pytest.raises(ShapeError):
        buffer.add_episode_batch(batch)
    assert buffer.n_transitions_stored == 6

    steps = buffer.sample_timesteps(200)
    assert (steps.env_spec, set(steps.rewards)) == (spec, {0, 1, 2, 10, 11, 12})
    np.testing.assert_array_equal(steps.next_observations, steps.observations + 1)
    kinds = [StepType.TERMINAL if reward == 2 else StepType.MID for reward in steps.rewards]
    assert all(a is b for a, b in zip(steps.step_types, kinds, strict=True))
    monkeypatch.setitem(sys.modules, "garage", None)
    with pytest.raises(ImportError, match="needs garage"):
        buffer.sample_timesteps(1)
