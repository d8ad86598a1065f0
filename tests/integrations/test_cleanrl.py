"""The CleanRL adapter, in loops of the kind that its scripts run."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch

from obsbuf import StructureError
from obsbuf.integrations.cleanrl import ReplayBuffer


def collect(make, steps, mode="SameStep", **options):
    """Returns the buffer, and its steps in the order of a sample's fields."""
    envs = gymnasium.vector.SyncVectorEnv([make] * 2, autoreset_mode=mode)
    space, added = envs.single_observation_space, []
    if space.dtype == np.float64:
        space.dtype = np.float32  # the class, as in the SAC script
    options |= {"n_envs": 2, "handle_timeout_termination": False}
    buffer = ReplayBuffer(
        2 * steps, space, envs.single_action_space, torch.device("cpu"), **options
    )
    obs, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(steps):
        actions = envs.action_space.sample()
        new_obs, rewards, terminations, truncations, infos = envs.step(actions)
        next_obs = new_obs.copy()
        for row in np.flatnonzero(truncations) if mode == "SameStep" else ():
            next_obs[row] = infos["final_obs"][row]
        buffer.add(obs, next_obs, actions, rewards, terminations, infos)
        added.append(
            (obs, actions.reshape(2, -1), next_obs, terminations[:, None], rewards[:, None])
        )
        obs = new_obs
    return buffer, [np.concatenate(column) for column in zip(*added, strict=True)]


def rows_of(columns):
    return {b"".join(part.tobytes() for part in row) for row in zip(*columns, strict=True)}


def unrewarded_stacks():
    """As in Atari games, an episode's first step has no reward."""
    env = gymnasium.make("CartPole-v1", max_episode_steps=20)
    env = gymnasium.wrappers.TransformReward(env, lambda _: 0.0)
    return gymnasium.wrappers.FrameStackObservation(env, 4)


def doubles():
    env = gymnasium.make("Pendulum-v1", max_episode_steps=20)
    space = gymnasium.spaces.Box(-9, 9, (3,), np.float64)
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs / np.float64(3), space)


@pytest.mark.parametrize(("make", "action"), [(unrewarded_stacks, "int64"), (doubles, "float32")])
def test_samples_are_the_steps_as_added(make, action):
    buffer, added = collect(make, 150, optimize_memory_usage=True)
    np.random.seed(0)
    sample = buffer.sample(5000)
    assert sample._fields == ("observations", "actions", "next_observations", "dones", "rewards")
    dtypes = ["float32", action, "float32", "float32", "float32"]
    found = [tensor.numpy() for tensor in sample]
    assert [(a.dtype, a.shape[1:]) for a in found] == [
        (np.dtype(dtype), column.shape[1:]) for dtype, column in zip(dtypes, added, strict=True)
    ]
    assert rows_of(found) == rows_of(map(np.ndarray.astype, added, dtypes))
    pairs = zip(sample._fields, found, strict=True)
    arrays = (getattr(buffer, name).reshape(a[:300].shape) for name, a in pairs)
    assert rows_of(arrays) == rows_of(found)
    assert (buffer.size(), buffer.pos, buffer.full) == (150, 0, True)
    np.random.seed(0)
    assert torch.equal(buffer.sample(5000).observations, sample.observations)


def test_an_env_that_resets_on_the_next_step_gets_a_warning():
    with pytest.warns(UserWarning, match="SAME_STEP"):
        collect(lambda: gymnasium.make("CartPole-v1"), 200, mode="NextStep")


def test_a_dict_of_infos_cannot_mark_timeouts():
    space = gymnasium.spaces.Discrete(2)
    with pytest.raises(StructureError, match="handle_timeout_termination=False"):
        ReplayBuffer(4, space, space).add([0], [1], [0], [0.0], [False], {})


def test_it_needs_no_sb3_and_the_sb3_adapter_names_its_extra():
    code = (
        "import sys; sys.modules['stable_baselines3'] = None\n"
        "import obsbuf.integrations.cleanrl; print('torch' in sys.modules)\n"
        "import obsbuf.integrations.sb3"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "False\n"
    assert (
        'ImportError: This adapter needs Stable-Baselines3: pip install "obsbuf[sb3]"'
        in result.stderr
    )
