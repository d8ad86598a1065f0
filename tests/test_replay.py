import dataclasses
import pickle
import threading
import time

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from obsbuf import ContractError, DTypeError, Field, ReplayBuffer, Schema, ShapeError
from tests.support import DTYPES, assert_same, random_values

SERIAL = Field((), "int64")
NO = [False]


def counting(capacity=4, **options):
    return ReplayBuffer(capacity, **{"obs": SERIAL, "action": SERIAL, "seed": 0, **options})


def transitions(buffer):
    batch = buffer.sample(500)
    return set(zip(batch.obs.tolist(), batch.next_obs.tolist(), strict=True))


def as_dict(batch):
    return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}


few, flag = st.integers(0, 2), st.booleans()  # few values, so that chance repeats are common


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:obsbuf")
@settings(max_examples=200)
@given(st.data(), st.integers(1, 5), st.integers(1, 3), st.sampled_from(["SameStep", "NextStep"]))
def test_samples_are_the_newest_steps_exactly_as_added(data, per_env, envs, mode):
    obs = {"a": Field((), "uint8"), "b": Field((), "uint8")}
    buffer = counting(per_env * envs, obs=obs, num_envs=envs, autoreset_mode=mode, gamma=0.5)
    lanes, ended, indices = [[] for _ in range(envs)], [False] * envs, {}
    row = st.tuples(few, few, flag, flag)
    steps = data.draw(
        st.lists(st.lists(row, min_size=envs, max_size=envs), min_size=1, max_size=25)
    )
    for t, step in enumerate(steps):
        old, new, terminated, truncated = map(np.array, zip(*step, strict=True))
        serials = t * envs + np.arange(envs)
        old, new = ({"a": values % 2, "b": values // 2} for values in (old, new))
        if data.draw(flag):
            with pytest.raises(DTypeError):
                buffer.add(new, serials, [1e300] * envs, old, truncated, terminated)
        buffer.add(old, serials, -serials, new, terminated, truncated)
        for env, values in enumerate(step):
            dropped = ended[env] and mode == "NextStep"
            lanes[env] += [] if dropped else [(serials[env], values)]
            ended[env] = not dropped and (values[2] or values[3])

        model = dict(pair for lane in lanes for pair in lane[-per_env:])
        batch = buffer.sample(400)
        old, new = (part["a"] + 2 * part["b"] for part in (batch.obs, batch.next_obs))
        columns = batch.action, batch.index, old, new, batch.terminated, batch.truncated
        rows = set(zip(*(column.tolist() for column in columns), strict=True))
        assert len(buffer) == len(model) == len(rows)
        assert {row[0]: row[2:] for row in rows} == model  # nothing lost, nothing stale
        assert all(indices.setdefault(index, serial) == serial for serial, index, *_ in rows)
        assert torch.equal(batch.reward, -batch.action.float())
        assert torch.equal(batch.discount, 0.5 * ~batch.terminated)
        assert torch.equal(batch.weight, torch.ones(400))


@pytest.mark.core
@pytest.mark.parametrize("batch_size", [1, 300])  # the larger is threaded and streamed
def test_fields_of_every_size_and_dtype_come_back_bit_for_bit(batch_size):
    sizes = (0, 1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 4097, 20_001)
    fields = {f"bytes{size}": Field((size,), "uint8") for size in sizes}
    fields |= {dtype: Field("3", dtype) for dtype in DTYPES}
    rng = np.random.default_rng(0)
    steps = {k: random_values(rng, (9, 2, *f.shape), f.dtype.name) for k, f in fields.items()}
    buffer = counting(10, obs=fields, num_envs=2)
    for t in range(8):
        obs, next_obs = ({key: steps[key][at] for key in steps} for at in (t, t + 1))
        buffer.add(obs, [2 * t, 2 * t + 1], [0, 0], next_obs, NO * 2, NO * 2)
    batch = buffer.sample(batch_size)
    t, env = divmod(batch.action.numpy(), 2)
    for key, values in steps.items():
        assert batch.obs[key].numpy().tobytes() == values[t, env].tobytes()
        assert batch.next_obs[key].numpy().tobytes() == values[t + 1, env].tobytes()


def test_a_truncated_step_keeps_its_last_observation_and_its_discount():
    buffer = counting(gamma=0.5)
    buffer.add([4], [0], [0], [5], NO, [True])
    buffer.add([0], [0], [0], [1], NO, NO)
    assert transitions(buffer) == {(4, 5), (0, 1)}
    assert buffer.sample(50).discount.tolist() == [0.5] * 50


def test_sharing_is_never_assumed_between_steps_or_envs():
    one, two = counting(), counting(num_envs=2)
    one.add([0], [0], [0], [1], NO, NO)
    one.add([50], [0], [0], [51], NO, NO)
    two.add([0, 50], [0, 0], [0, 0], [1, 51], NO * 2, NO * 2)
    assert transitions(one) == transitions(two) == {(0, 1), (50, 51)}


def test_an_integer_reward_does_not_set_the_dtype():
    buffer = counting()
    buffer.add([0], [0], [0], [1], NO, NO)
    buffer.add([1], [0], [0.75], [2], NO, NO)
    assert set(buffer.sample(99).reward.tolist()) == {0, 0.75}


def test_memory_is_one_observation_a_step_and_stays_flat():
    buffer = counting(1000, obs=Field("10000", "uint8"))
    sizes = []
    for t in range(5000):
        obs, next_obs = (np.full((1, 10_000), t % 100 + i, np.uint8) for i in (0, 1))
        buffer.add(obs, [t], [1], next_obs, [t % 100 == 99], NO)
        sizes.append(buffer.nbytes)
    assert 10_000 * 1000 < sizes[1500] == sizes[-1] < 1.02 * 10_000 * 1000


CAMERA = Schema({"rgb": Field("C=3 H=8 W=9", "uint8"), "state": Field("3", "int8")})


def camera_step(t):
    def obs(value):
        return {"rgb": np.full((2, 8, 9, 3), value, "uint8"), "state": np.full((2, 3), value)}

    flags = np.zeros(2, bool)
    return {"obs": obs(t), "action": np.full((2, 3), t), "reward": np.full(2, t / 2)} | {
        "next_obs": obs(t + 1),
        "terminated": flags,
        "truncated": flags,
    }


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("obs/rgb", np.zeros((2, 1, 8, 9), "uint8")),
        ("obs/rgb", np.full((2, 3, 8, 9), 0.7)),
        ("obs/rgb", np.zeros((3, 8, 9), "uint8")),
        ("obs/state", np.zeros(3, "int8")),
        ("obs/state", np.array([[7, 7, 7], [7, 7, 300]])),
        ("next_obs/state", np.array([[0, 0, 0], [0, 0, 300]])),
        ("next_obs/extra", np.zeros(2)),
        ("action", np.zeros((3, 2))),
        ("action", np.array([[0, 0, 0], [0, 0, 1e300]])),
        ("reward", np.zeros(1)),
        ("reward", 0.0),
        ("truncated", np.array([0, 2])),
    ],
)
def test_a_refused_add_changes_nothing(path, value):
    action = Field("3", "float32")
    buffer, twin = (counting(6, obs=CAMERA, action=action, num_envs=2) for _ in range(2))
    for t in range(10):
        if t == 7:
            bad = camera_step(50)
            *outer, key = path.split("/")
            (bad[outer[0]] if outer else bad)[key] = value
            with pytest.raises(ContractError) as caught:
                buffer.add(**bad)
            assert caught.value.path == path
        for each in (buffer, twin):
            if t != 7:
                each.add(**camera_step(t - (t > 7)))
        assert (len(buffer), buffer.nbytes) == (len(twin), twin.nbytes)
        assert_same(as_dict(buffer.sample(64)), as_dict(twin.sample(64)))


def test_values_are_copied_whatever_their_form():
    buffer = counting(2, obs=CAMERA, action=spaces.Discrete(4), reward=Field("2", "float64"))
    rgb = torch.arange(216, dtype=torch.uint8).reshape(8, 9, 3)
    expected = rgb.permute(2, 0, 1).clone()
    obs = [{"rgb": rgb, "state": [1, 2, 3]}]
    reward = torch.ones(1, 2, requires_grad=True)
    buffer.add(obs, torch.tensor([[3]]), reward, obs, np.zeros((1, 1), int), NO)
    rgb.zero_()
    batch = buffer.sample(1)
    assert torch.equal(batch.obs["rgb"][0], expected)
    assert torch.equal(batch.next_obs["rgb"][0], expected)
    assert (batch.action.tolist(), batch.reward.tolist()) == ([3], [[1, 1]])
    assert (batch.terminated.shape, batch.terminated.dtype) == ((1,), torch.bool)


@pytest.mark.parametrize("device", ["cpu", None])
def test_whatever_is_held_of_a_batch_never_changes(device):
    buffer = counting(1, obs=Field("500", "int64"), device=device)
    keep = [lambda x: x, lambda x: x[1:, 5:], np.from_dlpack, np.asarray, lambda x: None]
    held = []
    for t in range(40):
        buffer.add(np.full((1, 500), t), [t], [0], np.full((1, 500), t + 1), NO, NO)
        held.append(keep[t % 5](buffer.sample(4).obs))
    buffer.close()
    assert all(kept is None or (kept == t).all() for t, kept in enumerate(held))


def test_memory_that_nobody_holds_is_used_again():
    buffer = counting(obs=Field("100000", "uint8"))
    buffer.add(np.zeros((1, 100_000), "uint8"), [0], [0], np.ones((1, 100_000), "uint8"), NO, NO)
    rewards, addresses, others = [], set(), []
    for _ in range(20):
        batch = buffer.sample(8)
        rewards.append(batch.reward)
        addresses.add(batch.obs.data_ptr())
        others.append(np.empty(800_000, "uint8"))  # takes whatever the allocator was given back
    assert len(addresses) == 2


def test_changing_one_field_of_a_batch_leaves_autograd_through_another_intact():
    buffer = counting(obs=Field((), "float32"))
    buffer.add([2.0], [0], [1.0], [3.0], NO, NO)
    batch, weight = buffer.sample(3), torch.ones(3, requires_grad=True)
    loss = (batch.obs * weight).sum()
    batch.reward *= 2
    loss.backward()
    assert weight.grad.tolist() == [2, 2, 2]


@pytest.mark.filterwarnings("ignore:obsbuf")
def test_sampling_is_uniform_over_lanes_of_unequal_length():
    buffer = counting(300, num_envs=3, autoreset_mode="NextStep")
    for t in range(40):
        serials = 3 * t + np.arange(3)
        buffer.add(serials, serials, [0] * 3, serials + 3, [False, True, t % 4 == 0], NO * 3)
    assert len(buffer) == 40 + 20 + 30
    counts = np.unique(buffer.sample(90 * 2000).action, return_counts=True)[1]
    assert len(counts) == 90
    assert 50 < ((counts - 2000) ** 2 / 2000).sum() < 140  # chi-square, 89 degrees, 0.05% each side


def test_a_seed_repeats_the_samples():
    def draws(seed):
        buffer = counting(50, seed=seed)
        for t in range(50):
            buffer.add([t], [t], [0], [t + 1], NO, NO)
        return [buffer.sample(20).action.tolist() for _ in range(2)]

    assert draws(1) == draws(1) != draws(2)
    assert draws(None) != draws(None)
    assert draws(1)[0] != draws(1)[1]


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:obsbuf")
def test_rows_are_whole_while_other_threads_lap_a_tiny_ring():
    shape = (1, 20_000)  # large enough that both sides release the GIL
    buffer = counting(2, obs=Field(shape[1:], "int32"), device=None)
    stop = threading.Event()

    def write(t):
        while not stop.is_set():
            buffer.add(np.full(shape, t, "int32"), [t], [0], np.full(shape, t + 1, "int32"), NO, NO)
            t += 1 if t % 3 else 5

    buffer.add(np.zeros(shape, "int32"), [0], [0], np.ones(shape, "int32"), NO, NO)
    writers = [threading.Thread(target=write, args=(start,)) for start in (1, 10**8)]
    for writer in writers:
        writer.start()
    try:
        seen, deadline = set(), time.monotonic() + 60
        while len(seen) < 1000:
            batch = buffer.sample(32)
            assert (batch.obs == batch.action[:, None]).all()
            assert (batch.next_obs == batch.action[:, None] + 1).all()
            assert time.monotonic() < deadline
            seen.update(batch.index.tolist())
    finally:
        stop.set()
        for writer in writers:
            writer.join()


def test_offsets_past_4_gib():
    # Lanes are 2**27 bytes apart, so a 32-bit offset would put lane 32 on top of lane 0.
    size, lanes = 2**20 - 64, np.arange(33)
    try:
        buffer = counting(126 * 33, obs=Field((size,), "uint8"), num_envs=33, device=None)
    except MemoryError:
        pytest.skip("needs 4.5 GB of address space that could be filled")
    obs = np.broadcast_to(lanes.astype(np.uint8)[:, None], (33, size))
    buffer.add(obs, lanes, lanes, obs + 1, NO * 33, NO * 33)
    batch = buffer.sample(200)
    assert {0, 32} <= set(batch.action)
    assert (batch.next_obs[:, ::999] == batch.action[:, None] + 1).all()


def test_envs_may_step_out_of_turn():
    buffer = counting(6, num_envs=3)
    buffer.add([20, 0], [0, 0], [0, 0], [21, 1], NO * 2, NO * 2, envs=np.array([2, 0]))
    for t in range(1, 4):
        buffer.add([t], [0], [0], [t + 1], NO, NO, envs=range(1))
    for envs in ([0, 0], [0, 3], [-1, 0], [0.5, 1], [True, False], {0, 1}):
        with pytest.raises((ValueError, TypeError), match="envs"):
            buffer.add([9, 9], [0, 0], [0, 0], [9, 9], NO * 2, NO * 2, envs=envs)
    assert transitions(buffer) == {(20, 21), (2, 3), (3, 4)}


def test_observations_that_keep_jumping_get_one_warning():
    buffer = counting(100)
    with pytest.warns(UserWarning, match="keeps differing") as caught:  # noqa: PT031
        for t in range(600):
            buffer.add([2 * t], [0], [0], [2 * t + 1], NO, NO)
    assert [warning.filename for warning in caught] == [__file__]


def test_one_unflagged_reset_of_many_envs_gets_no_warning(recwarn):
    buffer, zeros = counting(1000, num_envs=100), np.zeros(100, int)
    for t in (0, 1, 0, 1, 2):
        buffer.add(zeros + t, zeros, zeros, zeros + t + 1, zeros, zeros)
    assert not recwarn


def test_next_step_rows_in_the_default_mode_get_one_warning():
    buffer = counting(100)
    with pytest.warns(UserWarning, match='autoreset_mode="NextStep"') as caught:  # noqa: PT031
        for t in range(90):
            buffer.add([t % 3], [0], [t % 3 != 2], [(t + 1) % 3], [t % 3 == 1], NO)
    assert len(caught) == 1


@pytest.mark.parametrize("is_next_step", [False, True])
def test_real_steps_that_next_step_mode_drops_get_one_warning(is_next_step, recwarn):
    buffer, period = counting(100, autoreset_mode="NextStep"), 2 + is_next_step
    for t in range(90):
        at = t % period
        buffer.add([at], [0], [at != 2], [(at + 1) % 3], [at == 1], NO)
    assert ["like real steps" in str(each.message) for each in recwarn] == [True] * (3 - period)


def test_a_field_that_would_be_transposed_twice_is_refused():
    schema = Schema({"cube": Field("C=3 H=3 W=3", "uint8", source="H W C")})
    with pytest.raises(ShapeError, match=r"obs/cube.*schema\.stored"):
        counting(obs=schema)
    buffer = counting(obs=schema.stored, device=None)
    obs = {"cube": np.arange(27, dtype="uint8").reshape(1, 3, 3, 3)}
    buffer.add(obs, [0], [0], obs, NO, NO)
    assert_same(buffer.sample(1).obs, obs)


def test_sizes_and_states_that_make_no_sense_are_named():
    assert counting(10, num_envs=4).capacity == 12
    for options in [{"capacity": 0}, {"num_envs": 0}, {"gamma": 1.5}, {"autoreset_mode": "same"}]:
        with pytest.raises(ValueError, match=next(iter(options))):
            counting(**options)
    with pytest.raises(TypeError, match="capacity"):
        counting(1e6)
    with counting() as buffer:
        with pytest.raises(TypeError, match="one process"):
            pickle.dumps(buffer)
        with pytest.raises(ValueError, match="empty"):
            buffer.sample(1)
        with pytest.raises(ValueError, match="batch_size"):
            buffer.sample(0)
    with pytest.raises(ValueError, match="closed"):
        buffer.add([0], [0], [0], [1], NO, NO)
