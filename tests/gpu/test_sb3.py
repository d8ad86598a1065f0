"""The SB3 adapters, delivering on a GPU."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

SPACES = spaces.Dict(count=spaces.Discrete(9)), spaces.Discrete(4)


def values_on(gpu, sample):
    tensors = [p["count"] if isinstance(p, dict) else p for p in sample if p is not None]
    assert {tensor.device for tensor in tensors} == {gpu.device}
    return [tensor.cpu().item() for tensor in tensors]


@pytest.fixture
def sb3():
    pytest.importorskip("stable_baselines3")
    from obsbuf.integrations import sb3

    return sb3


@pytest.mark.parametrize("gamma", [None, 0.5])
def test_replay_samples_follow_the_device(gamma, gpu, sb3):
    buffer = sb3.ReplayBuffer(4, *SPACES, "cpu", gamma=gamma)
    buffer.add({"count": [1]}, {"count": [2]}, [3], [4.0], [True], [{}])
    assert buffer.sample(1).dones.is_cpu
    buffer.device = gpu.device
    assert values_on(gpu, buffer.sample(1)) == [1, 3, 2, 1, 4, *([gamma] if gamma else [])]


def test_hindsight_samples_follow_the_device(gpu, sb3):
    from tests.integrations.test_sb3_her import assert_alike, columns_of, counters, filled

    mine, theirs = filled(counters(), 20)
    mine.device = gpu.device
    assert {column.device for column in columns_of(mine.sample(8))} == {gpu.device}
    assert_alike(mine, theirs)


def test_a_rollout_takes_and_gives_tensors_on_the_device(gpu, sb3):
    buffer = sb3.RolloutBuffer(1, *SPACES, gpu.device, gamma=0.5)
    value = torch.full((1, 1), 2.0).to(gpu.device)
    buffer.add({"count": [1]}, np.array([[3]]), [4.0], [True], value, value[0])
    buffer.compute_returns_and_advantage(value, [False])
    assert values_on(gpu, next(buffer.get())) == [1, 3, 2, 2, 3, 5]
