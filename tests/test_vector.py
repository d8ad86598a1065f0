"""What a vector env returns."""

import copy
import functools
import multiprocessing
import types

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

from obsbuf import Field, ReplayBuffer, Schema, ShapeError, VectorEnv, with_final_obs
from tests.envs import Counter, Robot, Scripted, cartpole, pong
from tests.support import DTYPES, START_METHODS, assert_same, random_values

pytestmark = pytest.mark.usefixtures("no_leaks")


def channels_first(value):
    if isinstance(value, dict):
        return {key: channels_first(part) for key, part in value.items()}
    if getattr(value, "dtype", None) == np.dtype(object):
        for row, part in enumerate(value):
            value[row] = channels_first(part)
    is_image = getattr(value, "dtype", None) == np.dtype("uint8") and value.ndim >= 3
    return np.moveaxis(value, -1, -3) if is_image else value


def compare(ours, theirs, steps):
    """Returns how many episodes ended."""
    assert_same(ours.reset(seed=7), tuple(map(channels_first, theirs.reset(seed=7))))
    theirs.action_space.seed(0)
    ends = 0
    for _ in range(steps):
        actions = theirs.action_space.sample()
        result = ours.step(actions)
        assert_same(result, tuple(map(channels_first, theirs.step(actions))))
        ends += (mask := result[2] | result[3]).sum()
        if mask.any() and ours.metadata["autoreset_mode"] is AutoresetMode.DISABLED:
            found = ours.reset(options={"reset_mask": mask, "hard": True})
            expected = theirs.reset(options={"reset_mask": mask, "hard": True})
            assert_same(found, tuple(map(channels_first, expected)))
    return ends


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("make", [cartpole, pong, Robot])
def test_it_matches_sync_vector_env_step_for_step(make, mode):
    count = 3 if make is pong else 5
    theirs = SyncVectorEnv([make] * count, autoreset_mode=mode)
    with VectorEnv([make] * count, num_workers=2, autoreset_mode=mode) as ours:
        assert isinstance(ours, gymnasium.vector.VectorEnv)
        assert (ours.metadata, ours.action_space) == (theirs.metadata, theirs.action_space)
        assert compare(ours, theirs, 60) >= 2 * count
        obs, _ = ours.reset(seed=[3, None, *range(count - 2)])
        assert_same(obs, channels_first(theirs.reset(seed=[3, None, *range(count - 2)])[0]))
        assert obs in ours.observation_space
        ours.schema.check(obs, batch=count)
        assert ours.np_random_seed == theirs.np_random_seed


@pytest.mark.parametrize("method", START_METHODS)
def test_every_start_method_takes_closures(method):
    factories = [lambda: Robot()] * 3
    with VectorEnv(factories, num_workers=2, context=method) as ours:
        assert compare(ours, SyncVectorEnv(factories, autoreset_mode="SameStep"), 20)


@pytest.mark.parametrize(
    ("wrap", "mode"),
    [
        (wrappers.RecordEpisodeStatistics, "SameStep"),
        (wrappers.RecordEpisodeStatistics, "NextStep"),
        (wrappers.NormalizeObservation, "NextStep"),
        (wrappers.NormalizeReward, "NextStep"),
        (wrappers.FlattenObservation, "NextStep"),
        (lambda envs: wrappers.RescaleAction(envs, np.float32(-1), np.float32(1)), "SameStep"),
        (lambda envs: wrappers.ClipReward(envs, -1, 0), "SameStep"),
    ],
)
def test_gymnasiums_vector_wrappers_give_the_same(wrap, mode, monkeypatch):
    monkeypatch.setattr(wrappers.common, "time", types.SimpleNamespace(perf_counter=lambda: 0.0))
    factories = [lambda: gymnasium.make("Pendulum-v1", max_episode_steps=7)] * 3
    with VectorEnv(factories, autoreset_mode=mode) as ours:
        theirs = SyncVectorEnv(factories, autoreset_mode=mode)
        assert compare(wrap(ours), wrap(theirs), 30) >= 9


def test_call_attributes_and_render_match():
    theirs = SyncVectorEnv([Robot] * 3)
    with VectorEnv([Robot] * 3, num_workers=2) as ours:
        results = []
        for envs in (ours, theirs):
            envs.reset(seed=1)
            envs.set_attr("gain", [1, 2, 3])
            envs.set_attr("label", "same")
            with pytest.raises(AttributeError, match="nothing"):
                envs.get_attr("nothing")
            calls = envs.call("scaled", 2, by=5), envs.get_attr("label"), envs.render()
            results.append((*calls, envs.render_mode, envs.np_random[2].random()))
        assert_same(*results)
        with pytest.raises(ValueError, match="3 of them"):
            ours.set_attr("gain", [1, 2])


def test_messages_of_any_size_cross():
    with VectorEnv([Scripted] * 2, num_workers=2) as envs:
        for size in (0, *range(261_800, 261_900, 3), 3_000_000):  # around the size of one piece
            data = np.random.default_rng(size).bytes(size)
            assert envs.call("echo", data) == (data, data)


@pytest.mark.parametrize(("count", "workers"), [(16, 2), (5, 2), (3, 8), (1, None)])
def test_row_i_is_env_i(count, workers):
    with VectorEnv([functools.partial(Counter, i) for i in range(count)], num_workers=workers) as e:
        assert e.reset()[0]["number"].tolist() == list(range(count))
        assert e.step([0] * count)[0]["number"].tolist() == list(range(count))


def test_an_env_that_reuses_its_arrays_loses_nothing():
    with VectorEnv([lambda: Counter(length=2)]) as envs:
        envs.reset()
        envs.step([0])
        obs, _, _, _, info = envs.step([0])
    assert obs["deep"]["count"].tolist() == info["count"].tolist() == [[0, 0]]
    assert info["final_obs"][0]["deep"]["count"].tolist() == [2, 2]
    assert info["final_info"]["count"].tolist() == [[2, 2]]


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[1:, 1], np.from_dlpack])
def test_nothing_that_was_returned_ever_changes(keep, device):
    held = []
    with VectorEnv([lambda: Counter(length=7)] * 2, device=device) as envs:
        for t in range(30):
            result = envs.step([0, 0]) if t % 11 else envs.reset()
            kept = (keep(result[0]["deep"]["count"]), *result[1:])
            held.append((kept, copy.deepcopy(kept)))
    for kept, snapshot in held:
        assert_same(kept, snapshot)


def report_later(obs, pipe):
    pipe.recv()
    pipe.send(obs["deep"]["count"].tolist())


@pytest.mark.skipif("fork" not in START_METHODS, reason="needs fork")
def test_an_observation_that_a_forked_child_holds_never_changes():
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    with VectorEnv([lambda: Counter(length=99)]) as envs:
        child = context.Process(target=report_later, args=(envs.reset()[0], theirs))
        child.start()
        for _ in range(10):
            envs.step([0])
        ours.send("now")
        assert ours.recv() == [[0, 0]]
        child.join()


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_two_episodes_of_three_steps_give_six_transitions(mode, device):
    with VectorEnv([Counter], autoreset_mode=mode, device=device) as envs:
        assert envs.metadata["autoreset_mode"] is AutoresetMode(mode)
        buffer = ReplayBuffer(99, obs=envs.schema, action=Counter.action_space, autoreset_mode=mode)
        obs, _ = envs.reset()
        for _ in range(6 if mode == "SameStep" else 8):
            new_obs, reward, terminated, truncated, info = envs.step([0])
            buffer.add(obs, [0], reward, with_final_obs(new_obs, info), terminated, truncated)
            obs = new_obs
    batch = buffer.sample(200)
    assert len(buffer) == 6
    assert torch.equal(batch.next_obs["deep"]["count"], batch.obs["deep"]["count"] + 1)
    assert torch.is_tensor(reward) == torch.is_tensor(obs["number"]) == (device == "cpu")


def test_with_final_obs_serves_gymnasiums_envs_and_leaves_obs_alone():
    envs = SyncVectorEnv([Robot] * 6, autoreset_mode="SameStep")
    envs.reset(seed=0)
    while "final_obs" not in (info := (result := envs.step(envs.action_space.sample()))[4]):
        assert with_final_obs(result[0], info) is result[0]
    obs, before = result[0], copy.deepcopy(result[0])
    patched = with_final_obs(obs, info)
    assert_same(obs, before)
    for row, final in enumerate(info["final_obs"]):
        expected = obs["pair"][0][row] if final is None else final["pair"][0]
        assert_same(patched["pair"][0][row], expected)
    info["final_obs"][info["_final_obs"].argmax()]["depth"] = np.zeros(1, np.float16)
    with pytest.raises(ShapeError, match="final_obs/depth"):
        with_final_obs(obs, info)


def saying(info):
    return lambda: Scripted(on_step=lambda: (np.zeros(2), 0, 0, 0, info))


def objects(*values):
    array = np.empty(len(values), object)
    array[:] = values
    return array


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (0, 0.75, np.array([0, 0.75])),
        (True, 3, np.array([1, 3])),
        (np.float32(1), 0.1, np.array([1, 0.1])),
        (np.zeros(2, int), np.full(2, 0.5), np.array([[0, 0], [0.5, 0.5]])),
        (2**53 + 1, 0.5, objects(2**53 + 1, 0.5)),
        (1, 2**70, objects(1, 2**70)),
        (1, "text", objects(1, "text")),
        (1, {"a": 1}, objects(1, {"a": 1})),
        (np.ones(2), np.ones(1), objects(np.ones(2), np.ones(1))),
    ],
)
def test_no_info_value_is_changed_to_fit_another_envs(first, second, expected):
    with VectorEnv([saying({"cost": first}), saying({"cost": second})], num_workers=1) as envs:
        envs.reset()
        assert_same(envs.step([0, 0])[4], {"cost": expected, "_cost": np.ones(2, bool)})


@pytest.mark.skipif("fork" not in START_METHODS, reason="needs fork")
def test_a_step_with_numeric_info_pickles_nothing(monkeypatch):
    def forbid():
        for name in ("pickle.dumps", "pickle.loads", "cloudpickle.dumps", "cloudpickle.loads"):
            monkeypatch.setattr(name, None)

    info = {"a": 1, "b": {"c": np.float32(2), "d": np.ones((2, 2)), "e": True}}
    result = np.zeros(2), 1.0, True, False, info
    with VectorEnv([lambda: Scripted(lambda: forbid() or result)], context="fork") as envs:
        envs.reset()
        forbid()
        found = envs.step([0])[4]
        monkeypatch.undo()
    assert found["final_info"]["b"]["d"].shape == (1, 2, 2)


def test_every_dtype_crosses_bit_for_bit():
    rng = np.random.default_rng(0)
    obs = {"odd": np.ones(3, "uint8")} | {d: random_values(rng, (5,), d) for d in DTYPES}
    with VectorEnv([lambda: Scripted(on_reset=lambda: (obs, {}))] * 2, obs=Schema.of(obs)) as envs:
        found, _ = envs.reset()
    assert all(found[key].tobytes() == obs[key].tobytes() * 2 for key in obs)


def test_the_spaces_describe_what_a_schema_makes_of_the_observation():
    high = np.arange(1, 25, dtype=np.uint8).reshape(2, 3, 4)
    space = spaces.Dict(
        rgba=spaces.Box(high - 1, high, dtype=np.uint8),
        cube=spaces.Box(0, 255, (3, 3, 3), np.uint8),
        depth=spaces.Box(-5, 1e9, (2,)),
        mission=spaces.Text(5),
    )
    obs = {**space.sample(), "depth": np.ones(2)}
    fields = {
        "rgba": Field("C=3 H=2 W=3", "uint8", source="H W C=4"),
        "cube": Field("C=3 H=3 W=3", "uint8", source="H W C"),
        "depth": Field("2", "float16", lossy=True),
    }
    schema = Schema(fields, unknown="ignore")
    with VectorEnv([lambda: Scripted(None, lambda: (obs, {}), space)], obs=schema) as envs:
        found, _ = envs.reset()
    assert_same(found, schema.conform([obs], batch=1))
    assert envs.schema == schema.stored
    assert found in envs.observation_space
    assert_same(envs.single_observation_space["rgba"].high, high[..., :3].transpose(2, 0, 1))
    assert envs.single_observation_space["depth"] == spaces.Box(-5, np.inf, (2,), np.float16)


def test_an_env_keeps_the_action_that_it_was_given():
    class Keeper(Scripted):
        action_space = spaces.Box(0, 9, (2,))

        def step(self, action):
            self.seen = [*getattr(self, "seen", []), action]
            return super().step(action)

    with VectorEnv([Keeper]) as envs:
        envs.reset()
        envs.step(torch.ones(1, 2, requires_grad=True))
        envs.step([[2, 2]])
        assert np.array(envs.get_attr("seen")).tolist() == [[[1, 1], [2, 2]]]


def test_workers_draw_different_global_random_numbers():
    def make():
        return Scripted(on_reset=lambda: (np.random.random(2), {}))

    with VectorEnv([make] * 2, num_workers=2) as envs:
        first, second = envs.reset()[0]
    assert first.tolist() != second.tolist()
