"""What a vector env returns."""

import copy
import enum
import functools
import multiprocessing
import time
import types
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

from obsbuf import (
    Field,
    ReplayBuffer,
    Schema,
    ShapeError,
    StructureError,
    VectorEnv,
    with_final_obs,
)
from tests.envs import Counter, Robot, Scripted, cartpole, pong
from tests.support import DTYPES, START_METHODS, assert_same, linux_only, random_values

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
@pytest.mark.parametrize(("make", "groups"), [(cartpole, 1), (pong, 1), (Robot, 1), (Robot, 2)])
def test_it_matches_sync_vector_env_step_for_step(make, groups, mode):
    count = 3 if make is pong else 5
    theirs = SyncVectorEnv([make] * count, autoreset_mode=mode)
    with VectorEnv([make] * count, num_workers=2, groups=groups, autoreset_mode=mode) as ours:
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
        return Scripted(on_reset=lambda: ([np.random.random(), torch.rand(()).item()], {}))

    draws = []
    for _ in range(2):
        with VectorEnv([make] * 2, num_workers=2) as envs:
            draws += envs.reset()[0].ravel().tolist()
    assert len(set(draws)) == 8


@pytest.mark.parametrize("method", START_METHODS)
def test_classes_that_cannot_be_imported_keep_their_identity(method):
    class Mode(enum.Enum):
        HARD = 1

    class Crash(Exception):
        pass

    class Picky(Scripted):
        def reset(self, *, seed=None, options=None):
            return [options["mode"] is Mode.HARD, 0], {"mode": Mode.HARD}

        def step(self, action):
            raise Crash("now")

    with VectorEnv([Picky], context=method) as envs:
        obs, info = envs.reset(options={"mode": Mode.HARD})
        assert (obs[0, 0], info["mode"][0]) == (1, Mode.HARD)
        with pytest.raises(Crash):
            envs.step([0])


def test_an_observation_may_have_keys_named_like_the_rest_of_a_step():
    obs = {"reward": np.float32(5), "terminated": np.float32(6)}
    make = functools.partial(Scripted, lambda: (obs, 1, 0, 0, {}), lambda: (obs, {}))
    with VectorEnv([make], obs=Schema.of(obs)) as envs:
        envs.reset()
        assert envs.step([0])[:4] == ({"reward": [5], "terminated": [6]}, [1], [False], [False])


def test_a_partial_reset_keeps_the_other_rows_when_envs_share_an_array():
    screen = np.zeros(2)

    def make(number):
        return Scripted(on_reset=lambda: (np.add(0, number, out=screen), {}))

    factories = [functools.partial(make, number) for number in (1, 2)]
    with VectorEnv(factories, num_workers=1, autoreset_mode="Disabled") as envs:
        envs.reset()[0].fill(9)
        obs, _ = envs.reset(options={"reset_mask": [True, False]})
    assert obs[:, 0].tolist() == [1, 2]


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_with_final_obs_takes_whole_batches_only_with_a_mask(kind):
    obs, finals, ended = {"x": kind([[1], [2]])}, {"x": kind([[9], [0]])}, [True, False]
    for info, options in [
        ({"final_obs": finals, "_final_obs": np.array(ended)}, {}),
        ({"final_observation": finals, "_final_observation": kind(ended)}, {}),
        ({"final_obs": finals}, {"ended": ended}),
    ]:
        assert with_final_obs(obs, info, **options)["x"].tolist() == [[9], [2]]
    with pytest.raises(StructureError, match="ended="):
        with_final_obs(obs, {"final_obs": finals})


@linux_only
def test_workers_keep_no_copy_of_a_replay_buffer():
    def resident(envs):
        return int(Path(f"/proc/{envs.call('pid')[0]}/statm").read_text().split()[1]) * 4096

    buffer = ReplayBuffer(200, obs=Field("1000000", "uint8"), action=Field((), "int8"))
    frames, zeros = np.broadcast_to(np.ones(1_000_000, np.uint8), (200, 1_000_000)), [0] * 200
    with VectorEnv([Scripted], context="fork") as early:
        buffer.extend(frames, zeros, zeros, frames, zeros, zeros)
        with VectorEnv([Scripted], context="fork") as late:
            assert resident(late) - resident(early) < 50_000_000
    assert buffer.sample(1).obs.all()


def test_groups_step_in_turn_and_give_their_own_rows():
    theirs = SyncVectorEnv([Robot] * 5, autoreset_mode="SameStep")
    halves = [SyncVectorEnv([Robot] * count, autoreset_mode="SameStep") for count in (2, 3)]
    with VectorEnv([Robot] * 5, groups=2, num_workers=3) as ours:
        assert ours.groups == (range(2), range(2, 5))
        assert_same(ours.reset(seed=0)[0], channels_first(theirs.reset(seed=0)[0]))
        actions = [half.action_space.sample() for half in halves]
        for group, half in enumerate(halves):
            half.reset(seed=ours.groups[group][0])
            ours.send(actions[group], group)
        for group in (1, 0) * 20:
            expected = halves[group].step(actions[group])
            assert_same(ours.recv(group), tuple(map(channels_first, expected)))
            actions[group] = halves[group].action_space.sample()
            ours.send(actions[group], group)


def test_one_group_runs_while_the_other_is_in_use(tmp_path):
    def wait_for_release():
        while not (tmp_path / "go").exists():
            time.sleep(0.01)

    with VectorEnv([lambda: Scripted(wait_for_release), Scripted], groups=2, timeout=30) as envs:
        envs.reset()
        with pytest.raises(NoAsyncCallError):
            envs.recv(0)
        envs.send([0], 0)
        for _ in range(3):
            envs.send([0], 1)
            assert envs.recv(1)[0].shape == (1, 2)
        for call in (lambda: envs.send([0], 0), lambda: envs.step([0, 0]), envs.render):
            with pytest.raises(AlreadyPendingCallError):
                call()
        with pytest.raises(ValueError, match="group"):
            envs.send([0], 2)
        (tmp_path / "go").touch()
        assert envs.recv(0)[1].tolist() == [0]
        envs.send([0], 0)
        assert envs.reset()[0].shape == (2, 2)  # a full reset needs no recv first


def test_a_failure_in_one_group_of_a_whole_step_needs_a_reset_of_both():
    with VectorEnv([Scripted, lambda: Scripted(lambda: 1 / 0)], groups=2) as envs:
        envs.reset()
        with pytest.raises(ZeroDivisionError, match="env 1"):
            envs.step([0, 0])
        with pytest.raises(ResetNeeded):
            envs.send([0], 0)
