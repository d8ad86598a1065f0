"""The SB3 adapters inside sb3-contrib's algorithms."""

import copy
import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces

from obsbuf import ShapeError, StructureError

contrib = pytest.importorskip("sb3_contrib")

from stable_baselines3.common import vec_env  # noqa: E402

from obsbuf.integrations import sb3 as ours  # noqa: E402
from tests.integrations.test_sb3 import (  # noqa: E402
    CHOICE,
    VECTOR,
    Noise,
    _seeded_and_on_one_thread,  # noqa: F401
    assert_same,
    in_float32,
    noise,
    small,
    weights,
)


class Masked(Noise):
    """Forbids one choice of each part of an action."""

    def action_masks(self):
        space = self.action_space
        sizes = (
            [2] * space.n if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", [4])
        )
        return np.concatenate([np.arange(n) != self.np_random.integers(n) for n in sizes])


@pytest.mark.parametrize(
    ("obs", "action", "use_masking"),
    [
        (VECTOR, CHOICE, True),
        (spaces.Dict(a=VECTOR, b=CHOICE), spaces.MultiDiscrete([3, 5]), True),
        pytest.param(CHOICE, spaces.MultiBinary(3), True, marks=pytest.mark.slow),
        pytest.param(VECTOR, CHOICE, False, marks=pytest.mark.slow),
    ],
)
def test_maskable_ppo_reaches_the_same_weights(obs, action, use_masking, tmp_path):
    policy = "MultiInputPolicy" if isinstance(obs, spaces.Dict) else "MlpPolicy"
    options, results = {"n_steps": 8, "batch_size": 8, "n_epochs": 2}, []
    for kind in (ours.RolloutBuffer, None):
        envs = vec_env.DummyVecEnv([functools.partial(Masked, obs, action)] * 2)
        model = small(contrib.MaskablePPO, policy, envs, rollout_buffer_class=kind, **options)
        model.learn(32, use_masking=use_masking).save(tmp_path / "model")
        model = contrib.MaskablePPO.load(tmp_path / "model", envs)
        buffer = copy.deepcopy(model.learn(16, use_masking=use_masking).rollout_buffer)
        assert isinstance(buffer, ours.RolloutBuffer) == bool(kind)
        assert buffer.action_masks.all() != use_masking
        results.append((weights(model), list(buffer.get(5))))
    assert_same(*(in_float32(results) if contrib.__version__ == "2.7.0" else results))


def test_masks_that_do_not_fit_are_refused_and_change_nothing():
    buffer = ours.RolloutBuffer(1, VECTOR, spaces.MultiBinary(2), "cpu", n_envs=2)
    step = np.ones((2, 3)), np.ones((2, 2)), [0, 0], [True, True], torch.ones(2), torch.ones(2)
    for shape in [(4,), (8,), (4, 2), (2, 3)]:
        with pytest.raises(ShapeError, match="action_masks"):
            buffer.add(*step, action_masks=np.ones(shape, bool))
    assert (buffer.pos, buffer.observations.any()) == (0, False)
    buffer.add(*step, action_masks=np.stack([np.eye(2, dtype=bool)] * 2))
    assert next(buffer.get()).action_masks.tolist() == [[1, 0, 0, 1]] * 2
    with pytest.raises(StructureError, match="Box"):
        ours.RolloutBuffer(1, VECTOR, VECTOR, n_envs=2).add(*step, action_masks=None)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["QRDQN", "TQC", "CrossQ", "TRPO"])
def test_its_other_algorithms_train(name):
    if name == "TRPO":
        options = {"rollout_buffer_class": ours.RolloutBuffer, "n_steps": 8, "batch_size": 8}
    else:
        options = {"replay_buffer_class": ours.ReplayBuffer, "learning_starts": 12}
    envs = noise(VECTOR, CHOICE if name == "QRDQN" else VECTOR)
    model = small(getattr(contrib, name), "MlpPolicy", envs, **options)
    before = copy.deepcopy(weights(model))
    after = weights(model.learn(24))
    assert all(after[key].isfinite().all() for key in before)
    assert not all(torch.equal(after[key], before[key]) for key in before)
