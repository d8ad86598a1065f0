"""Every stock env of the common suites gives what it gives in a plain loop."""

import functools
import importlib.util
import os

import gymnasium
import numpy as np
import pytest

from obsbuf import ReplayBuffer, VectorEnv, with_final_obs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(1800)]
# For each suite: how the entry points of its envs begin, and the packages that it needs.
SUITES = {
    "classic control": ("gymnasium.envs.classic_control",),
    "toy text": ("gymnasium.envs.toy_text",),
    "JAX": (("gymnasium.envs.phys2d", "gymnasium.envs.tabular"), "jax", "flax", "array_api_compat"),
    "Box2D": ("gymnasium.envs.box2d", "Box2D", "pygame"),
    "MuJoCo": ("gymnasium.envs.mujoco", "mujoco", "imageio"),
    "MiniGrid": ("minigrid", "minigrid"),
    "Gymnasium-Robotics": ("gymnasium_robotics", "gymnasium_robotics"),
    "dm_control": ("shimmy.registration._register_dm_control", "dm_control", "shimmy"),
}


def entry_point(spec):
    point = getattr(spec.entry_point, "func", spec.entry_point)
    return point if isinstance(point, str) else f"{point.__module__}.{point.__qualname__}"


def plain_run(make):
    """The actions and results of a few steps; None if the env cannot run here by itself."""
    try:
        with make() as env:
            env.action_space.seed(0)
            actions = [env.action_space.sample() for _ in range(3)]
            results = [flat(env.reset(seed=0)[0])]
            for action in actions:
                obs, *outcome, _ = env.step(action)
                results.append(flat((obs, *outcome)))
                if any(outcome[1:]):
                    break
            return actions, results
    except Exception:
        return None


def flat(value, row=...):
    """Copies of its leaves. Texts are as they were before padding."""
    if isinstance(value, dict) and value.keys() == {"values", "length"}:
        return [value["values"][row][: value["length"][row]].tobytes().decode()]
    if isinstance(value, dict | tuple):
        parts = [value[key] for key in sorted(value)] if isinstance(value, dict) else value
        return [leaf for part in parts for leaf in flat(part, row)]
    return [value if isinstance(value, str) else np.array(value)[row].copy()]


def compare(make, actions, expected, workers):
    with VectorEnv([make], num_workers=workers) as envs:
        buffer = ReplayBuffer(9, obs=envs.schema, action=envs.single_action_space, device=None)
        obs, _ = envs.reset(seed=0)
        found = [flat(obs, 0)]
        for action in actions[: len(expected) - 1]:
            new_obs, reward, *flags, info = envs.step([action])
            buffer.add(obs, [action], reward, next_obs := with_final_obs(new_obs, info), *flags)
            found.append(flat((next_obs, reward, *flags), 0))
            obs = new_obs
    for ours, theirs in zip(found, expected, strict=True):
        for leaf, given in zip(ours, theirs, strict=True):
            if np.ndim(leaf) == 3 and leaf.shape != given.shape:
                leaf = np.moveaxis(leaf, 0, -1)
            if np.asarray(leaf).dtype == np.float32:  # as its space says
                given = given.astype(np.float32)
            np.testing.assert_array_equal(leaf, given)


def is_same(first, second):
    return second and all(
        np.array_equal(a, b)
        for pair in zip(first[1], second[1], strict=False)
        for a, b in zip(*pair, strict=True)
    )


@pytest.mark.parametrize("suite", SUITES)
def test_stock_envs_lose_nothing(suite, request, tmp_path, monkeypatch):
    """Without --full, every fifth of the envs that share an entry point.

    With MUJOCO_GL=egl, dm_control's envs with cameras run too.
    """
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log there
    renders = os.environ.setdefault("MUJOCO_GL", "disable") != "disable"
    # Neither JAX nor an OpenGL context survives a fork.
    workers = 0 if suite == "JAX" or (renders and suite == "dm_control") else 1
    start, *packages = SUITES[suite]
    for package in packages:
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
        importlib.import_module(package)
    by_class = {}
    for spec in gymnasium.registry.values():
        if spec.entry_point and entry_point(spec).startswith(start):
            by_class.setdefault(entry_point(spec), []).append(spec.id)
    every = 1 if request.config.getoption("full") else 5
    same, unseeded, broken, faults = [], [], [], {}
    for name in [name for names in by_class.values() for name in names[::every]]:
        make = functools.partial(gymnasium.make, name)
        if not (plain := plain_run(make)):
            broken.append(name)
            continue
        try:
            compare(make, *plain, workers)
            same.append(name)
        except AssertionError as error:
            if is_same(plain, plain_run(make)):
                faults[name] = str(error)
            else:
                unseeded.append(name)
        except Exception as error:
            faults[name] = repr(error)
    print(f"{suite}: {len(same)} envs gave what they give alone.")
    print(f"{len(unseeded)} ran, but ignore their seeds:", *unseeded)
    print(f"{len(broken)} cannot run even alone:", *broken)
    assert not faults
    assert same
