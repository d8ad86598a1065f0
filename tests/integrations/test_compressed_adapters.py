"""`compress=True` in the buffers that have SB3's arguments."""

import importlib
import pickle

import gymnasium
import numpy as np
import pytest
import torch

SPACES = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8), gymnasium.spaces.Discrete(999)


@pytest.mark.parametrize("module", ["cleanrl", "sb3"])
def test_samples_are_the_same_from_a_fraction_of_the_memory(module):
    if module == "sb3":
        pytest.importorskip("stable_baselines3")
    kind = importlib.import_module(f"obsbuf.integrations.{module}").ReplayBuffer
    plain, buffer = (kind(600, *SPACES, "cpu", compress=each) for each in (False, True))
    frames = np.zeros((1, 704, 84, 84), np.uint8)
    frames[0, np.arange(704), np.arange(704) % 84, 3] = 9
    for t in range(700):
        for each in (plain, buffer):
            each.add(frames[:, t : t + 4], frames[:, t + 1 : t + 5], [t], [1.0], [False], [{}])
    for each in (buffer, pickle.loads(pickle.dumps(buffer))):
        assert each.compress
        assert each.nbytes < plain.nbytes / 20
        samples = []
        for source in (plain, each):
            np.random.seed(0)
            samples.append(source.sample(40)[:5])
        assert all(map(torch.equal, *samples))
    with pytest.raises(AttributeError, match="compress"):
        buffer.compress = False
