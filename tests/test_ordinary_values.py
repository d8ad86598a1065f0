"""What Gymnasium or SB3 runs with nothing lost is taken, and what they would corrupt is refused."""

import importlib.util
import types

import numpy as np
import pytest
import torch
from gymnasium import spaces
from jaxtyping import Float32, Int64

from obsbuf import (
    ArrayDict,
    CheckedEnv,
    ContractError,
    Demos,
    DTypeError,
    Field,
    ReplayBuffer,
    RolloutBuffer,
    Schema,
    StructureError,
    shape_checked,
)
from tests.demos.files import demo, robomimic
from tests.support import assert_same, run_script
from tests.test_advice import Still

COUNT, PAIR = Field((), "int64"), Field("2", "float32")


def batched(value):
    return {"x": [value]}


def in_replay(space, value):
    buffer = ReplayBuffer(1, obs=space, action=COUNT, device=None)
    buffer.add(batched(value), [0.0], [0], batched(value), np.ones(1), (0.0,))
    return buffer.sample(1).obs["x"][0]


def in_rollout(space, value):
    rollout = RolloutBuffer(1, obs=space, action=COUNT, device=None)
    rollout.add(batched(value), [0.0], [0], np.ones(1), (0.0,), value=[0], log_prob=[0])
    return rollout.get(read=["obs"]).obs["x"][0, 0]


def in_arraydict(space, value):
    block = ArrayDict.zeros(space, 1)
    block[0] = {"x": value}
    return block["x"][0]


def in_checked_env(space, value):
    env = CheckedEnv(Still(space, {"x": value}, (0.0, 1.0, 0)), conform=True)
    obs, _, terminated, truncated, _ = env.step(0)
    assert_same((terminated, truncated), (np.True_, np.False_))
    return obs["x"]


def box(shape, dtype):
    return spaces.Box(0, 1 if dtype == "bool" else 9, shape, np.dtype(dtype))


PLACES = [in_replay, in_rollout, in_arraydict, in_checked_env]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("space", "value"),
    [
        (box((2,), "int64"), np.float32([0, 9])),
        (box((2,), "bool"), [-0.0, 1.0]),
        (box((2, 2), "float32"), ((1, 2), [3, 4.5])),
        (box((1,), "float32"), 0.5),
        (box((1, 1), "int8"), np.float64(2)),
        (spaces.Discrete(3), 2.0),
        (spaces.MultiDiscrete([3, 3]), (1.0, 2)),
    ],
)
def test_a_value_with_one_meaning_is_taken(place, space, value):
    expected = np.array(value, space.dtype).reshape(space.shape)
    assert_same(place(spaces.Dict(x=space), value), expected)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("space", "value"),
    [
        (box((2,), "int64"), np.float32([0, 0.7])),
        (box((2,), "int64"), np.float32([0, np.nan])),
        (box((2,), "uint8"), np.float32([0, 1])),
        (box((2,), "bool"), [0.0, 2.0]),
        (box((2,), "float32"), 0.5),
        (box((2,), "float32"), (1, 2, 3)),
        (spaces.Discrete(3), 1.5),
    ],
)
def test_a_value_that_would_change_is_refused(place, space, value):
    with pytest.raises(ContractError, match=r"obs/x|^x"):
        place(spaces.Dict(x=space), value)


@pytest.mark.parametrize(
    ("field", "value"),
    [(COUNT, 1.0), (COUNT, np.float32(1)), (PAIR, (1.0, 2.0)), (Field("1", "float32"), 1.0)],
)
def test_check_takes_none_of_them(field, value):
    field.conform(value)
    with pytest.raises(ContractError):
        field.check(value)


def test_tuples_that_could_be_fields_or_envs_are_refused():
    schema = Schema((COUNT, COUNT))
    assert schema.conform(((1, 2, 3), (4, 5, 6)), 3)[1].tolist() == [4, 5, 6]
    assert schema.conform(([1, 2], [3, 4]), 2)[1].tolist() == [3, 4]
    with pytest.raises(StructureError, match="one reading"):
        schema.conform(((1, 2), (3, 4)), 2)


def test_a_tuple_of_dicts_is_a_batch():
    assert Schema({"a": COUNT}).conform(({"a": 1}, {"a": 2}), 2)["a"].tolist() == [1, 2]


def test_as_many_envs_as_arguments_are_no_square():
    rollout, row = RolloutBuffer(1, obs=COUNT, action=COUNT, num_envs=8), tuple(range(8))
    no = (False,) * 8
    rollout.add(row, row, row, no, no, value=row, log_prob=row, final_value=row)
    assert rollout.get(read=["obs"]).obs.tolist() == [list(row)]


@pytest.mark.parametrize("kind", ["tuples", "TensorDict"])
def test_extend_takes_what_add_does(kind):
    rows = ((0, 1), (2, 3), (4, 5))
    steps = {"obs": {"x": rows}, "next_obs": {"x": rows}}
    if kind == "TensorDict":
        steps = {name: {"x": torch.tensor(rows)} for name in steps}
        steps = pytest.importorskip("tensordict").TensorDict(steps, [3])
    buffer = ReplayBuffer(3, obs={"x": PAIR}, action=Field("1", "float32"), device=None)
    buffer.extend(steps, action=0.5, reward=0, terminated=0.0, truncated=1.0)
    batch = buffer.sample(64)
    assert set(map(tuple, batch.obs["x"].tolist())) == set(rows)
    assert_same(batch.action, np.full((64, 1), 0.5, np.float32))


def test_a_checked_function_conforms_its_result_alike():
    @shape_checked(conform=True)
    def give(*parts) -> tuple[Int64[np.ndarray, "2"], Float32[np.ndarray, "1"], int, bool]:
        return parts

    assert_same(give((1.0, 2.0), 0.5, 3.0, 1.0), (np.array([1, 2]), np.float32([0.5]), 3, True))
    with pytest.raises(DTypeError) as caught:
        give((1.0, 2.5), 0.5, 3.5, 0.7)
    assert len(caught.value.errors) == 3


@pytest.mark.parametrize("kind", ["TensorDict", "proxy"])
def test_any_mapping_is_a_dict(kind):
    def mapping(parts):
        if kind == "proxy":
            return types.MappingProxyType(parts)
        return pytest.importorskip("tensordict").TensorDict(parts, [1])

    parts = {"a": mapping({"x": torch.ones(1, 2)})}
    declared, obs, extra = {"a": {"x": PAIR}}, mapping(parts), {"b": torch.ones(1)}
    buffer = ReplayBuffer(1, obs=declared, action=COUNT, extras=declared)
    buffer.add(obs, [0], [0], obs, [False], [False], extras=obs)
    buffer.update(buffer.newest(), extras=mapping({"a": mapping({"x": torch.zeros(1, 2)})}))
    batch = buffer.sample(1)
    assert (batch.obs["a"]["x"].sum(), batch.extras["a"]["x"].sum()) == (2, 0)
    with pytest.raises(StructureError, match="the key 'b'"):
        Schema(declared).conform(mapping(parts | extra), 1)

    env = CheckedEnv(Still(spaces.Dict(a=spaces.Dict(x=box((1, 2), "float32"))), obs))
    assert env.reset()[0] is env.reset()[0] is obs
    env.unwrapped.obs = mapping(parts | extra)
    with pytest.raises(StructureError, match="the key 'b'"):
        env.reset()


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4"])
def test_dtypes_that_numpy_lacks_are_widened(dtype):
    array = np.array([1, 6], getattr(pytest.importorskip("ml_dtypes"), dtype))
    for place in PLACES:
        for target in ("float32", "int16"):
            assert_same(place(spaces.Dict(x=box((2,), target)), array), np.array([1, 6], target))
    assert_same(PAIR.conform(list(array)), np.float32([1, 6]))
    with pytest.raises(DTypeError, match=f"found {dtype}"):
        PAIR.check(array)
    assert Schema.of(array).conform(array).tolist() == [1, 6]


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_so_are_they_in_jax_arrays(tmp_path):
    source = """
        import jax  # here, since its threads would endanger the tests that fork
        import jax.numpy as jnp
        import numpy as np
        from obsbuf import Field

        for dtype in ("bfloat16", "float8_e4m3fn", "int4", "float16"):
            array = jnp.asarray(np.array([1, 6], dtype))
            print(Field("2", "float32").conform(array))
        print(Field("2", "float32").conform(jax.pmap(jnp.abs)(array)))  # in two shards
    """
    env = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    assert run_script(tmp_path, source, env=env)[0] == "[1. 6.]\n" * 5


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="needs a newer torch")
def test_two_numbers_in_one_item_are_refused():
    with pytest.raises(DTypeError, match="found float4_e2m1fn_x2"):
        PAIR.conform(torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2))


def test_a_file_of_whole_floats_is_read_as_integers(tmp_path):
    path = robomimic(tmp_path / "whole.h5", demo(1, 3))
    with Demos.open(path, obs={"pos": Field("2", "int32")}) as demos:
        assert_same(demos[0].obs["pos"][0], np.int32([1000, 2000]))
    path = robomimic(tmp_path / "halves.h5", demo(1, 3, obs={"pos": np.full((3, 2), 0.5)}))
    with pytest.raises(DTypeError, match="lossy=True"):
        Demos.open(path, obs={"pos": Field("2", "int32")})
