"""`shape_checked` on classes, `CheckedEnv`, and `obsbuf check`."""

import copy
import functools
import json
import pickle
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from jaxtyping import Float32, UInt8
from typer.testing import CliRunner

import obsbuf
from obsbuf import (
    CheckedEnv,
    DTypeError,
    Schema,
    ShapeError,
    StructureError,
    VectorEnv,
    shape_checked,
)
from obsbuf._cli import app
from tests.envs import Counter, Robot, Scripted
from tests.test_checked import f32, refusal, u8

SPACE = spaces.Dict(
    rgb=spaces.Box(0, 255, (3, 5, 6), np.uint8),
    agent=spaces.Dict(qpos=spaces.Box(-1, 1, (2,)), free=spaces.Box(-np.inf, np.inf, (1,))),
    pair=spaces.Tuple([spaces.Discrete(3, start=1), spaces.Text(3)]),
)


class Echo(gymnasium.Env):
    """Its `step` returns `result`."""

    observation_space = SPACE
    action_space = spaces.Box(-0.7, 0.7, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return options or (outcome()[0], {})

    def step(self, action):
        return self.result


@shape_checked
class Decorated(Echo):
    pass


def outcome(reward=0.0, terminated=False, info=None, qpos=(0, 1), free=0, **changes):
    agent = {"qpos": np.array(qpos, "float32"), "free": np.array([free], "float32")}
    obs = {"rgb": u8(3, 5, 6), "agent": agent, "pair": (1, "ab")} | changes
    return obs, reward, terminated, np.False_, {} if info is None else info


def step(env, result, action=(0.0, 0.0)):
    env.unwrapped.result = result
    return env.step(np.array(action) if isinstance(action, tuple) else action)


@pytest.fixture(params=["decorator", "wrapper"])
def env(request):
    env = Decorated() if request.param == "decorator" else CheckedEnv(Echo())
    env.reset(seed=0)
    for _ in range(3):
        assert step(env, result := outcome()) is result
    return env


@pytest.mark.parametrize(
    ("result", "kind", "path", "words"),
    [
        (outcome(rgb=u8(5, 6, 3)), ShapeError, "obs/rgb", "transpose(2, 0, 1)"),
        (outcome(rgb=f32(3, 5, 6)), DTypeError, "obs/rgb", "expected uint8, found float32"),
        (outcome(qpos=(0, 1.5)), DTypeError, "obs/agent/qpos", "-1.0..1.0, found 1.5 at [1]"),
        (outcome(qpos=(np.nan, 0)), DTypeError, "obs/agent/qpos", "found nan"),
        (outcome(qpos=(0,)), ShapeError, "obs/agent/qpos", "observation_space"),
        (outcome(agent={}), StructureError, "obs/agent/free", "no such key"),
        (outcome(more=1), StructureError, "obs/more", "add it to observation_space"),
        (outcome(pair=(0, "a")), DTypeError, "obs/pair/0", "1..3, found 0"),
        (outcome(pair=(1.0, "a")), DTypeError, "obs/pair/0", "found float64"),
        (outcome(pair=(2**70, "a")), DTypeError, "obs/pair/0", "64 bits"),
        (outcome(pair=(1, "long")), StructureError, "obs/pair/1", "Text"),
        (outcome(reward=f32(1)), ShapeError, "reward", "squeeze"),
        (outcome(reward=None), StructureError, "reward", "None"),
        (outcome(terminated=0), DTypeError, "terminated", "expected bool"),
        (outcome(info=[]), StructureError, "info", "expected dict, found list"),
        (outcome()[:4], StructureError, "result", "old Gym"),
        (None, StructureError, "result", "(obs, reward, terminated, truncated, info), found None"),
    ],
)
def test_a_result_that_breaks_the_spaces_is_refused(env, result, kind, path, words):
    error = refusal(step, env, result)
    assert type(error) is kind
    assert path in [each.path for each in error.errors]
    assert words in str(error)
    assert ".step returned a bad value: " in str(error)


def test_actions_are_checked_before_the_env_sees_them(env):
    for action in [(0.7, -9.0), [0, 0.5], f32(2), torch.zeros(2)]:
        step(env, outcome(), action)
    for action, kind in [((0.0,), ShapeError), ((0.0, 1j), DTypeError), (None, StructureError)]:
        error = refusal(step, env, None, action)
        assert (type(error), error.path) == (kind, "action")
    assert refusal(env.step, action=f32(3)).path == "action"


@pytest.mark.parametrize(
    ("space", "good", "bad"),
    [
        (spaces.Discrete(2), [1, True, np.array(1)], [2, 1.0, [1]]),
        (spaces.MultiDiscrete([2, 3]), [(1, 2), [1, 2]], [(2, 1), f32(2)]),
        (spaces.MultiBinary(2), [f32(2) + 1, f32(2) > 0, (0, 1)], [f32(2) + 0.5, (0, 2)]),
        (spaces.Box(0, 3, (1,), int), [[3]], [[4], [1.0]]),
        (spaces.Box(0, 1, ()), [2**63, 1.5], [2**70]),
    ],
)
def test_actions_as_policies_give_them(env, space, good, bad):
    env.unwrapped.action_space = space
    for action in good * 2:
        env.step(action)
    for action in bad:
        assert refusal(env.step, action).path == "action"


def test_an_env_may_step_in_its_constructor_to_learn_its_spaces():
    @shape_checked
    class Learning(gymnasium.Env):
        def __init__(self):
            self.observation_space = spaces.Box(0, 1, self.reset()[0].shape)

        def reset(self, *, seed=None, options=None):
            return f32(options or 2), {}

    assert refusal(Learning().reset, options=3).path == "obs"


def test_annotations_replace_only_the_parts_that_they_give_shapes():
    Pair = Float32[np.ndarray, "2"]

    class Objectives(Echo):
        def step(self, action: Pair) -> tuple[dict, Pair, bool, bool, dict]:
            return self.result

    parts = {"obs": dict, "reward": Pair, "terminated": bool, "truncated": bool, "info": dict}
    Step = NamedTuple("Step", parts.items())

    class Named(Echo):
        def step(self, action) -> Step:
            return Step(*self.result)

    class Whole(Echo):
        def step(self, action: Pair) -> tuple[Pair, float, bool, bool, dict]:
            return self.result

    for env in (shape_checked(Objectives)(), shape_checked(Named)()):
        for _ in range(3):
            step(env, outcome(reward=f32(2)), f32(2))
        error = refusal(step, env, outcome(reward=f32(2), qpos=(0, 2)), f32(2))
        assert error.path == "obs/agent/qpos"
    for finite in (False, True):
        env = shape_checked(type("Heir", (Whole,), {}), finite=finite)()
        for _ in range(3):
            step(env, (f32(2), *outcome()[1:]), f32(2))
        assert refusal(step, env, (f32(3), *outcome()[1:]), f32(2)).path == "result/0"
    assert refusal(step, env, (f32(2), *outcome(reward=np.nan)[1:]), f32(2)).path == "reward"


def test_plain_annotations_take_what_a_space_samples():
    @shape_checked
    class Plain(Echo):
        observation_space = action_space = spaces.Discrete(2)

        def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
            return action, 0, action > 0, False, {}

    assert Plain().step(Plain.action_space.sample() * 0)[0] == 0
    assert refusal(Plain().step, np.int64(2)).found == "2"


def test_reset_is_checked(env):
    assert "old Gym" in refusal(env.reset, options=outcome()[0]).fix
    assert refusal(env.reset, options=(outcome(rgb=u8(1))[0], {})).path == "obs/rgb"


def test_a_space_that_is_replaced_or_widened_is_read_again(env):
    env.unwrapped.observation_space = space = copy.deepcopy(SPACE)
    space["rgb"] = spaces.Discrete(2)
    assert refusal(step, env, outcome()).path == "obs/rgb"
    space["more"] = spaces.Discrete(2)
    step(env, outcome(rgb=1, more=0))


def test_a_checked_env_copies_and_pickles(env):
    for twin in (copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
        step(twin, outcome())
        assert refusal(step, twin, outcome(rgb=u8(1))).path == "obs/rgb"


def test_finite_and_conform():
    step(CheckedEnv(Echo()), outcome(reward=np.inf, free=np.nan))
    env = CheckedEnv(Echo(), finite=True, conform=True)
    step(env, outcome(info={"distance": np.inf}))
    error = refusal(step, env, outcome(reward=np.inf, free=np.nan))
    assert [each.path for each in error.errors] == ["obs/agent/free", "reward"]
    for image in (u8(5, 6, 3).astype(int), torch.from_numpy(u8(5, 6, 3))):
        rgb = step(env, outcome(rgb=image))[0]["rgb"]
        assert type(rgb) is type(image)
        assert np.asarray(rgb).tobytes() == u8(5, 6, 3).transpose(2, 0, 1).tobytes()
    assert "scale" in refusal(step, env, outcome(rgb=f32(3, 5, 6))).fix


def test_an_annotation_with_shapes_replaces_the_space_and_one_without_does_not():
    @shape_checked(conform=True)
    class Shaped(Echo):
        def step(
            self, action: np.ndarray
        ) -> tuple[UInt8[np.ndarray, "H=5 W=6 C=3"], float, bool, bool, dict]:
            return self.result

    env, rest = Shaped(), outcome()[1:]
    assert step(env, (u8(3, 5, 6), *rest))[0].shape == (5, 6, 3)
    assert refusal(step, env, None, f32(3)).path == "action"
    assert "old Gym" in refusal(step, env, (u8(5, 6, 3), 0.0, False, {})).fix
    assert refusal(env.reset, options=(u8(5, 6, 3), {})).path == "obs"


def test_classes_that_are_not_gymnasium_envs():
    @shape_checked
    class Annotated:
        def step(self, action: Float32[np.ndarray, "2"]) -> tuple[int, int, int, dict]:
            return 1, 2, 3, {}

    @shape_checked
    class OldGym:
        observation_space = action_space = spaces.Discrete(2)

        def step(self, action):
            return 0, 0.0, False, {}

    assert len(Annotated().step(f32(2))) == 4
    assert refusal(Annotated().step, f32(3)).path == "action"
    assert "old Gym" in refusal(OldGym().step, 0).fix
    del OldGym.action_space
    assert refusal(OldGym().step, 0).path == "action_space"


def test_the_spaces_describe_the_outermost_step():
    class Flat(Decorated):
        observation_space = spaces.Box(-1, 1, (2,))

        def step(self, action):
            obs, *rest = super().step(action)
            return obs["agent"]["qpos"], *rest

    class Heir(Decorated):
        pass

    assert step(Flat(), outcome())[0].shape == (2,)
    assert refusal(step, shape_checked(Flat)(), outcome(qpos=(0, 2))).path == "obs"
    assert refusal(step, Heir(), outcome(qpos=(0, 2))).path == "obs/agent/qpos"


@shape_checked
class Halved(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation / 2


@shape_checked
class Sync(SyncVectorEnv):
    pass


@pytest.mark.parametrize(
    "make",
    [
        *(
            lambda name=name: CheckedEnv(gymnasium.make(name), finite=True)
            for name in ("CartPole-v1", "Pendulum-v1", "Blackjack-v1", "FrozenLake-v1")
        ),
        lambda: CheckedEnv(Robot()),
        lambda: Halved(gymnasium.make("CartPole-v1")),
        lambda: CheckedEnv(gymnasium.make_vec("CartPole-v1", 3)),
        lambda: CheckedEnv(VectorEnv([Robot] * 2, num_workers=1, device="cpu")),
        lambda: Sync([Robot] * 3),
    ],
)
def test_sound_envs_run_undisturbed(make):
    env = make()
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(60):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if isinstance(env, gymnasium.Env) and (terminated or truncated):
            env.reset()
    assert refusal(env.step, "left").path == "action"
    env.close()


def test_vector_envs_are_checked_with_their_batch_axis():
    class Batched(gymnasium.vector.VectorEnv):
        num_envs, step = 2, Echo.step
        observation_space = spaces.Box(0, 255, (2, 3, 5, 6), np.uint8)
        action_space = spaces.MultiDiscrete([3, 3])

    flags = np.zeros(2, bool)
    good = u8(2, 3, 5, 6), f32(2), flags, flags, {}
    env = CheckedEnv(Batched())
    assert isinstance(env, gymnasium.vector.VectorEnv)
    step(env, good, (0, 2))
    assert refusal(step, env, good, (0, 3)).found == "3 at [1]"
    error = refusal(step, env, (good[0][0], 0.0, flags[:1], f32(2), {}), (0, 0))
    assert [each.path for each in error.errors] == ["obs", "reward", "terminated", "truncated"]
    last = good[0].transpose(0, 2, 3, 1), *good[1:]
    assert np.array_equal(step(CheckedEnv(Batched(), conform=True), last, (0, 0))[0], good[0])


def test_an_env_that_is_a_batch_of_tensors():
    inner = Echo()
    inner.num_envs, inner.observation_space = 4, spaces.Box(-np.inf, np.inf, (4, 3))
    flags = torch.zeros(4, dtype=bool)
    step(env := CheckedEnv(inner), (torch.zeros(4, 3), torch.zeros(4), flags, flags, {}))
    assert (
        refusal(step, env, (torch.zeros(4, 3), torch.zeros(3), flags, flags, {})).path == "reward"
    )


def test_the_wrapper_is_in_the_spec_and_can_be_turned_off(monkeypatch):
    env = CheckedEnv(gymnasium.make("CartPole-v1"), finite=True)
    assert isinstance(gymnasium.make(env.spec), CheckedEnv)
    with pytest.raises(TypeError, match="expected a Gymnasium env"):
        CheckedEnv("CartPole-v1")
    monkeypatch.setenv("OBSBUF_CHECK", "0")
    for inner in (Echo(), SyncVectorEnv([Echo])):
        assert CheckedEnv(inner) is inner


def test_a_fault_in_a_spawned_worker_reaches_the_parent_as_it_was_raised():
    @shape_checked
    class Local(Counter):
        def step(self, action) -> tuple[dict[str, UInt8[np.ndarray, "2"]], float, bool, bool, dict]:
            return super().step(action)

    with VectorEnv([Local], context="spawn") as envs:
        envs.reset()
        error = refusal(envs.step, [0])
    assert (type(error), error.path) == (StructureError, "result/0/number")
    assert "env 0: Local.step returned a bad value" in str(error)


def run_check(monkeypatch, make, *options, **settings):
    spec = gymnasium.envs.registration.EnvSpec("Tried-v0", make, **settings)
    monkeypatch.setitem(gymnasium.registry, "Tried-v0", spec)
    return CliRunner().invoke(app, ["check", "Tried-v0", *options])


def problems(result):
    assert result.exit_code == 1, result.output
    return {(p["kind"], p["path"]): p for p in json.loads(result.stdout)["problems"]}


def test_check_passes_a_sound_env_and_prints_a_schema_to_paste(monkeypatch):
    result = run_check(monkeypatch, Robot, "--steps", "30")
    lines = dict(line.split(maxsplit=1) for line in result.stdout.splitlines())
    assert (result.exit_code, lines["problems"]) == (0, "none")
    schema = eval(lines["schema"], vars(obsbuf))
    assert schema.conform(Robot().reset()[0])["camera"].shape == (3, 9, 11)
    report = json.loads(run_check(monkeypatch, Robot, "--json").stdout)
    assert Schema.from_json(json.dumps(report["schema"])) == schema
    report = json.loads(run_check(monkeypatch, Scripted, "--json", max_episode_steps=8).stdout)
    assert (report["steps"], report["episodes"]) == (200, 25)


def test_check_finds_reused_arrays(monkeypatch):
    assert problems(run_check(monkeypatch, Counter, "--json")).keys() == {
        ("reused", "obs/deep/count")
    }
    ring = [f32(2), f32(2), f32(2)]

    def rotate():
        ring.insert(0, ring.pop())
        ring[0][:] = (ring[1] + 1) % 7
        return ring[0], 0.0, False, False, {}

    assert "reused between steps" in run_check(monkeypatch, lambda: Scripted(rotate)).stdout


def test_check_finds_a_reused_dict(monkeypatch):
    obs, space = {"a": f32(1), "b": 0}, spaces.Dict(a=spaces.Box(0, 1, (1,)), b=spaces.Discrete(2))

    def refill():
        obs.update(a=f32(1), b=1 - obs["b"])
        return obs, 0.0, False, False, {}

    make = functools.partial(Scripted, refill, lambda: (dict(obs), {}), space=space)
    assert problems(run_check(monkeypatch, make, "--json")).keys() == {("reused", "obs/b")}


def test_check_survives_any_flag_and_any_constructor(monkeypatch):
    make = functools.partial(Scripted, lambda: (f32(2), 0.0, [[1], [1, 2]], None, {}))
    found = problems(run_check(monkeypatch, make, "--json"))
    assert [path for _, path in found] == ["terminated", "truncated"]
    result = run_check(monkeypatch, lambda: {}["scene"])
    assert result.exit_code == 2
    assert "KeyError: 'scene'" in result.output


def test_check_goes_on_after_a_fault_and_counts_it(monkeypatch):
    monkeypatch.setenv("OBSBUF_CHECK", "0")
    results = iter([None, (np.zeros(2), np.nan, False, False, {})] * 5)
    make = functools.partial(Scripted, lambda: print("noise") or next(results))
    found = problems(run_check(monkeypatch, make, "--json", "--steps", "10"))
    assert {key: (p["step"], p["count"]) for key, p in found.items()} == {
        ("DTypeError", "obs"): (2, 5),
        ("DTypeError", "reward"): (2, 5),
    }


def test_check_reports_old_gym_and_exceptions(monkeypatch):
    old = functools.partial(Scripted, lambda: (f32(2), 0.0, False, {}), lambda: [0.0, 0.0])
    found = problems(run_check(monkeypatch, old, "--json", max_episode_steps=5))
    assert [path for (_, path), p in found.items() if "old Gym" in p["message"]] == [
        "reset",
        "step",
    ]
    broken = functools.partial(Scripted, lambda: {}["\x1b[2J"], space=spaces.Text(3))
    result = run_check(monkeypatch, broken)
    assert result.exit_code == 1
    assert "step: raised KeyError" in result.stdout
    assert "Schema(Padded.text(3))" in result.stdout
    ragged = functools.partial(broken, space=spaces.Sequence(spaces.Discrete(2)))
    assert "a Sequence space" in run_check(monkeypatch, ragged).stdout


@pytest.mark.parametrize("arguments", [["CartPol-v1"], [".a:x"], ["CartPole-v1", "--steps", "0"]])
def test_check_exits_2_on_a_mistake(arguments):
    result = CliRunner().invoke(app, ["check", *arguments])
    assert result.exit_code == 2
    assert "problems" not in result.stdout
