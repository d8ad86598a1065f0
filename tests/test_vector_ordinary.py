"""Spaces, actions and rewards as ordinary envs have them."""

import enum
import functools
import warnings

import numpy as np
import pytest
from gymnasium import spaces

from obsbuf import (
    CheckedEnv,
    ContractError,
    Field,
    Padded,
    ReplayBuffer,
    Schema,
    ShapeError,
    StructureError,
    VectorEnv,
    with_final_obs,
)
from tests.envs import Scripted
from tests.support import assert_same

pytestmark = pytest.mark.usefixtures("no_leaks")


class Side(enum.Enum):
    LEFT = 1


class Actor(Scripted):
    def __init__(self, action_space):
        super().__init__()
        self.action_space = action_space

    def step(self, action):
        self.action = action
        return super().step(action)


def giving(space, obs, reward=0.0, ends=False):
    return lambda: Scripted(lambda: (obs, reward, ends, False, {}), lambda: (obs, {}), space)


def test_spaces_may_differ_in_their_bounds():
    def space(reach, count, start):
        image = spaces.Box(0, reach, (5, 6, 3), np.uint8)
        pair = spaces.Discrete(count, start=start), spaces.MultiDiscrete([count, 2])
        return spaces.Dict(image=image, pair=spaces.Tuple(pair))

    factories = [functools.partial(Scripted, space=s) for s in (space(1, 2, 0), space(9, 3, -2))]
    with VectorEnv(factories) as envs:
        assert envs.reset()[0] in envs.observation_space
        single, batched = envs.single_observation_space, envs.observation_space
    assert single["image"] == spaces.Box(0, 9, (3, 5, 6), np.uint8)
    assert single["pair"][0] == spaces.Discrete(4, start=-2)
    assert single["pair"][1] == spaces.MultiDiscrete([3, 2])
    assert batched["image"].high[:, 0, 0, 0].tolist() == [1, 9]


@pytest.mark.parametrize("other", [spaces.Box(0, 9, (3,)), spaces.Box(0, 9, (2,), np.float64)])
def test_spaces_may_differ_in_nothing_else(other):
    with pytest.raises(ValueError, match=r"env 1: .*obs="):
        VectorEnv([Scripted, lambda: Scripted(space=other)], num_workers=0)
    with pytest.raises(ValueError, match=r"env 1: .*Wrap"):
        VectorEnv([lambda: Actor(spaces.Box(0, 9, (2,))), lambda: Actor(other)], num_workers=0)


@pytest.mark.parametrize(
    ("own", "inside", "outside", "message"),
    [
        ([spaces.Discrete(3), spaces.Discrete(2)], [2, 1], [2, 2], r"env 1: action: 2 .* 0\.\.1"),
        ([spaces.Discrete(2, start=1)] * 2, [1, 2], [0, 1], r"env 0: action: 0 .* 1\.\.2"),
        ([spaces.Discrete(10**9)] * 2, [10**8, 0], [0, -1], "env 1: action: -1"),
        ([spaces.MultiDiscrete([2, 4])] * 2, [[1, 3]] * 2, [[1, 3], [3, 1]], "env 1: action: 3"),
        (
            [spaces.Dict(a=spaces.MultiBinary(1))] * 2,
            {"a": [[1]] * 2},
            {"a": [[2]] * 2},
            "action/a",
        ),
        ([spaces.Text(2)] * 2, ["a", "bc"], ["a", "long"], "env 1: action: 'long'"),
    ],
)
@pytest.mark.parametrize("groups", [1, 2])
def test_an_action_outside_its_choices_gets_one_warning(own, inside, outside, message, groups):
    factories = [functools.partial(Actor, space) for space in own]
    with VectorEnv(factories, num_workers=0, groups=groups) as envs, warnings.catch_warnings():
        warnings.simplefilter("error")
        envs.reset()
        for actions in (inside, *(envs.action_space.sample() for _ in range(20))):
            envs.step(actions)
        with pytest.warns(UserWarning, match=message) as said:
            envs.step(outside)
        envs.step(outside)
    assert [each.filename for each in said] == [__file__]


PAIR = spaces.Tuple([spaces.Discrete(3), spaces.Discrete(3)])


@pytest.mark.parametrize(
    ("space", "action"),
    [
        (spaces.MultiBinary(3), np.float32([1, 0, 1])),
        (spaces.MultiBinary(2), [True, False]),
        (spaces.Discrete(2), True),
        (spaces.Discrete(3), np.array(2, np.uint8)),
        (spaces.MultiDiscrete([3, 3]), (1, 2)),
        (spaces.Box(-1, 1, (2,)), (0.1, 7)),
        (spaces.Box(-1, 1, (1,), np.float16), np.float32([0.1])),
        (spaces.Box(0, 9, (2,), np.uint8), np.array([1, 2])),
        (PAIR, (1, 2)),
        (PAIR, [1, 2]),
        (spaces.Dict({0: spaces.Discrete(2), Side.LEFT: PAIR}), {0: 1, Side.LEFT: (0, 2)}),
        (spaces.Text(9), "left"),
        (spaces.Sequence(spaces.Discrete(3)), (1, 2, 0)),
        (spaces.OneOf([spaces.Discrete(2), spaces.Text(3)]), (1, "ab")),
    ],
)
@pytest.mark.parametrize(("workers", "groups"), [(0, 1), (2, 2)])
def test_an_action_that_a_checked_env_takes_is_taken(space, action, workers, groups):
    checked = CheckedEnv(Actor(space))
    checked.reset()
    checked.step(action)
    with VectorEnv([lambda: Actor(space)] * 3, num_workers=workers, groups=groups) as envs:
        envs.reset()
        envs.step([action] * 3)
        for found in envs.get_attr("action"):
            if isinstance(space, spaces.Box):
                assert_same(found, np.array(action, space.dtype))
            else:
                np.testing.assert_equal(found, action)
        envs.step(envs.action_space.sample())
        with pytest.raises(ContractError, match="action"):
            envs.step([action] * 4)


def test_actions_with_a_text_come_in_gymnasiums_batches_too():
    space = spaces.Dict(say=spaces.Text(5), move=spaces.Discrete(3))
    with VectorEnv([lambda: Actor(space)] * 2, num_workers=0) as envs:
        envs.reset()
        each = [{"say": "a", "move": 1}, {"say": "b", "move": 2}]
        for actions in ({"say": ("a", "b"), "move": np.array([1, 2])}, each):
            envs.step(actions)
            assert list(envs.get_attr("action")) == each
        with pytest.raises(StructureError, match="each of 2 envs"):
            envs.step({"say": ("a", "b")})


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
@pytest.mark.parametrize(("workers", "device"), [(0, None), (2, "cpu")])
def test_a_reward_may_be_a_vector(mode, workers, device):
    factories = [giving(None, [0, 0], np.array([1, n]), ends=bool(n)) for n in range(2)]
    field = Field("2", "float32")
    options = {"num_workers": workers, "groups": 2, "device": device, "autoreset_mode": mode}
    with VectorEnv(factories, reward=field, **options) as envs:
        envs.reset()
        assert_same(np.asarray(envs.step([0, 0])[1]), np.float32([[1, 0], [1, 1]]))
        assert envs.step([0, 0])[1].tolist() == [[1, 0], [mode == "SameStep"] * 2]
        with pytest.raises(AttributeError, match="reward"):
            envs.reward = field


def test_a_reward_of_the_wrong_shape_names_the_argument():
    for reward, field, message in (([1, 2], None, "reward="), (1.0, Field("2", "float32"), "2,")):
        with VectorEnv([giving(None, [0, 0], reward)], reward=field, num_workers=0) as envs:
            envs.reset()
            with pytest.raises(ShapeError, match=f"^env 0: reward: .*{message}"):
                envs.step([0])
    with pytest.raises(StructureError, match="reward"):
        VectorEnv([Scripted], reward={"a": Field((), "float32")})


@pytest.mark.parametrize("workers", [0, 2])
def test_texts_and_rows_of_any_length_reach_a_buffer(workers):
    point = spaces.Box(0, 9, (3,))
    space = spaces.Dict(task=spaces.Text(4), points=spaces.Sequence(point, stack=True))
    factories = [
        giving(space, {"task": task, "points": np.ones((count, 3))}, ends=True)
        for task, count in (("gö", 0), ("stop", 2))
    ]
    declared = {"task": Padded.text(4), "points": Padded("N=2 3", "float32")}
    with VectorEnv(factories, obs=Schema(declared), num_workers=workers) as envs:
        buffer = ReplayBuffer(4, obs=envs.schema, action=Scripted.action_space, num_envs=2)
        obs, _ = envs.reset()
        new_obs, reward, *flags, info = envs.step([0, 0])
        buffer.add(obs, [0, 0], reward, next_obs := with_final_obs(new_obs, info), *flags)
        assert next_obs in envs.observation_space
    assert list(map(bytes, next_obs["task"]["values"])) == ["gö\0".encode(), b"stop"]
    assert next_obs["points"]["length"].tolist() == [0, 2]
    assert next_obs["points"]["values"].sum((1, 2)).tolist() == [0, 6]
    assert len(buffer) == 2


def test_text_spaces_are_padded_to_the_longest_and_nothing_is_cut():
    factories = [giving(spaces.Text(2), "ab"), giving(spaces.Text(3), "abc")]
    with VectorEnv(factories, num_workers=0) as envs:
        assert envs.reset()[0]["length"].tolist() == [2, 3]
    with (
        VectorEnv([giving(spaces.Text(2), "abc")]) as envs,
        pytest.raises(ShapeError, match="obs="),
    ):
        envs.reset()


def test_keys_need_not_be_text_and_values_need_not_be_arrays():
    parts = {0: spaces.Box(0, 9, (1,)), Side.LEFT: spaces.Box(0, 9, (2,), np.int64)}
    with VectorEnv([giving(spaces.Dict(parts), {0: 3, Side.LEFT: (1.0, 2.0)})] * 2) as envs:
        obs, _ = envs.reset()
        assert envs.single_observation_space == spaces.Dict(parts)
    assert_same(obs, {0: np.float32([[3], [3]]), Side.LEFT: np.array([[1, 2], [1, 2]])})


@pytest.mark.slow
def test_tensordicts_and_jax_arrays_go_in_and_out():
    jnp, tensordict = pytest.importorskip("jax.numpy"), pytest.importorskip("tensordict")
    space = spaces.Dict(x=spaces.Box(0, 9, (2,)))
    values = [{"x": jnp.ones(2, jnp.bfloat16)}, tensordict.TensorDict({"x": np.ones(2)}, [])]
    factories = [giving(space, obs, jnp.float32(2), jnp.array(False)) for obs in values]
    with VectorEnv(factories, num_workers=0) as envs:
        envs.reset()
        obs, reward, *_ = envs.step(jnp.zeros(2, int))
    assert (obs["x"].tolist(), reward.tolist()) == ([[1, 1]] * 2, [2, 2])
    with VectorEnv([lambda: Actor(space)] * 2, num_workers=0) as envs:
        envs.reset()
        envs.step(tensordict.TensorDict({"x": np.eye(2)}, [2]))
        assert envs.get_attr("action")[1]["x"].tolist() == [0, 1]
