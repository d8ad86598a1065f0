"""The rollout buffer on the host. tests/gpu/test_rollout.py holds the same model to a device."""

import copy
import gc
import weakref

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from obsbuf import DTypeError, Field, RolloutBuffer, ShapeError, StructureError, VectorEnv
from obsbuf._core import native
from tests.support import DTYPES, assert_same, random_values, run_script

SERIAL = Field((), "int64")
MODES = ["SameStep", "NextStep", "Disabled"]
COLUMNS = ("obs", "action", "value", "log_prob", "advantage", "returns", "extras", "hidden")
ADDED = ("obs", "action", "value", "log_prob", "extras", "hidden", "first", "mask")


def small(steps=4, **options):
    return RolloutBuffer(steps, **{"obs": SERIAL, "action": SERIAL, "seed": 0} | options)


def step(t, envs=1, **changes):
    """The arguments of `add` for step `t`, whose action says which row it is."""
    serial, no = t * envs + np.arange(envs), np.zeros(envs, bool)
    numbers = dict.fromkeys(("obs", "action", "reward", "value", "log_prob"), serial)
    return numbers | {"terminated": no, "truncated": no} | changes


def filled(steps=4, envs=1, **options):
    rollout = small(steps, num_envs=envs, **options)
    for t in range(steps):
        rollout.add(**step(t, envs))
    rollout.finish(np.zeros(envs))
    return rollout


def host(leaf):
    return leaf.cpu().numpy() if torch.is_tensor(leaf) else leaf


def in_order(rollout, name):
    batch = next(rollout.minibatches(1 << 30))
    return host(getattr(batch, name))[host(batch.action).argsort()].tolist()


class Model:
    """One env, as a list of rows."""

    def __init__(self, mode, gamma, gae_lambda):
        self.resets_late = mode == "NextStep"
        self.gamma, self.decay = np.float32(gamma), np.float32(gamma * gae_lambda)
        self.rows, self.first, self.mask = [], True, True

    def add(self, row):
        is_kept = bool(row.get("keep", True))
        self.rows.append(row | {"first": self.first, "mask": self.mask and is_kept})
        ended = row["terminated"] or row["truncated"]
        if not is_kept:
            self.first = self.mask = True
        elif self.resets_late:
            self.first, self.mask = not self.mask, not (ended and self.mask)
        else:
            self.first = ended

    def finish(self, next_value):
        later = np.float32(0)
        for row in reversed(self.rows):
            if row["terminated"]:
                next_value = later = np.float32(0)
            elif row["truncated"]:
                next_value, later = row.get("final_value", next_value), np.float32(0)
            delta = row["reward"] + self.gamma * next_value - row["value"]
            later = row["advantage"] = delta + self.decay * later if row["mask"] else np.float32(0)
            row["returns"], next_value = later + row["value"], row["value"]


def check_against_the_model(data, move, **options):
    """Several rollouts, each read in every way. `move` turns an array into an argument."""
    draw, share = data.draw, st.sampled_from([0, 0.5, 0.95, 0.99, 1])
    steps, envs, mode = (
        draw(st.integers(1, 6)),
        draw(st.integers(1, 3)),
        draw(st.sampled_from(MODES)),
    )
    gamma, gae_lambda = draw(share), draw(share)
    options |= {"gamma": gamma, "gae_lambda": gae_lambda, "autoreset_mode": mode}
    options |= {"obs": Field((), "uint16"), "extras": SERIAL, "hidden": SERIAL}
    rollout = small(steps, num_envs=envs, **options)
    models = [Model(mode, gamma, gae_lambda) for _ in range(envs)]
    rng, t = np.random.default_rng(draw(st.integers(0, 999))), 0
    for _ in range(3):
        taken = draw(st.integers(0, steps))
        for t in range(t + 1, t + 1 + taken):  # noqa: B020
            floats = rng.standard_normal((4, envs), "float32")
            given = step(
                t, envs, terminated=rng.random(envs) < 0.2, truncated=rng.random(envs) < 0.3
            )
            given |= dict(zip(("reward", "value", "log_prob", "final_value"), floats, strict=True))
            given |= {"extras": -given["action"], "hidden": 2 * given["action"]}
            if not draw(st.integers(0, 2)):
                given["keep"] = rng.random(envs) < 0.6
            timed_out = (given["truncated"] & ~given["terminated"] & given.get("keep", True)).any()
            if (mode == "NextStep" or not timed_out) and draw(st.booleans()):
                del given["final_value"]
            if draw(st.booleans()):
                zeros = [0] * envs
                with pytest.raises(ShapeError):
                    rollout.add(**step(0, envs, extras=zeros, hidden=[0, *zeros], keep=zeros))
            rollout.add(**{name: move(array) for name, array in given.items()})
            for env, model in enumerate(models):
                model.add({name: array[env] for name, array in given.items()})
        assert len(rollout) == sum(row["mask"] for model in models for row in model.rows)
        if draw(st.booleans()):
            check_columns(rollout, models, draw(st.lists(st.sampled_from(ADDED), unique=True)))
        if taken and draw(st.integers(0, 4)):
            rollout.finish(move(last_value := rng.standard_normal(envs, "float32")))
            for model, value in zip(models, last_value, strict=True):
                model.finish(value)
            length = draw(st.sampled_from([n for n in range(1, taken + 1) if taken % n == 0]))
            check_steps(rollout, models, draw(st.integers(1, 7)))
            check_sequences(rollout, models, draw(st.integers(1, 4)), length)
            check_columns(rollout, models, None)
        rollout.clear()
        for model in models:
            model.rows.clear()


def check_vector_rewards(move, mode, shape, **options):
    """Each component of each env against a model of its own, to the bit."""
    rng, envs, steps = np.random.default_rng(0), 3, 7
    options |= {"gamma": 0.9, "gae_lambda": 0.8, "autoreset_mode": mode}
    rollout = small(steps, num_envs=envs, reward=Field(shape, "float32"), **options)
    models = {place: Model(mode, 0.9, 0.8) for place in np.ndindex(envs, *shape)}
    for t in range(steps):
        flags = {"terminated": 0.2, "truncated": 0.3, "keep": 0.85}
        flags = {name: rng.random(envs) < share for name, share in flags.items()}
        names = ("reward", "value", "final_value")[: 2 if mode == "NextStep" else 3]
        floats = {name: rng.standard_normal((envs, *shape), "float32") for name in names}
        rollout.add(**{k: move(v) for k, v in step(t, envs, **flags, **floats).items()})
        for place, model in models.items():
            row = {name: each[place[0]] for name, each in flags.items()}
            model.add(row | {name: each[place] for name, each in floats.items()})
    with pytest.raises(ShapeError, match=r"^last_value"):
        rollout.finish(move(np.zeros(envs, "float32")))
    rollout.finish(move(last := rng.standard_normal((envs, *shape), "float32")))
    whole, batch = rollout.get(), next(rollout.minibatches(99))
    for place, model in models.items():
        model.finish(last[place])
    for name in ("value", "advantage", "returns"):
        expected = np.array([[row[name] for row in model.rows] for model in models.values()])
        assert_same(host(getattr(whole, name)), expected.T.reshape(steps, envs, *shape))
        assert_same(host(getattr(batch, name)), expected.T.reshape(-1, *shape)[host(batch.action)])
    assert next(rollout.sequence_minibatches(2)).advantage.shape == (2, steps, *shape)
    assert batch.log_prob.shape == batch.action.shape


@pytest.mark.core
@pytest.mark.parametrize("shape", [(1,), (3,), (2, 2)])
@pytest.mark.parametrize("mode", MODES)
def test_each_component_of_a_reward_has_its_own_advantage(mode, shape):
    check_vector_rewards(np.asarray, mode, shape)


def test_a_reward_is_one_field_and_a_value_is_not_broadcast_over_it():
    with pytest.raises(StructureError, match="one field"):
        small(reward={"a": Field((), "float32")})
    with pytest.raises(ShapeError, match="at least one component"):
        small(reward=Field("0", "float32"))
    with pytest.raises(ShapeError, match=r"^reward: .*change reward="):
        small().add(**step(0, reward=np.ones((1, 2))))
    rollout = small(num_envs=2, reward=gymnasium.spaces.Box(0, 1, (2,), np.float64))
    with pytest.raises(ShapeError, match=r"^value: expected shape \(2, 2\), found \(2,\)"):
        rollout.add(**step(0, 2, reward=np.ones((2, 2))))


def items_of(batches, names, size):
    batches = list(batches)
    assert all(len(batch.action) == size for batch in batches[:-1])
    assert all(0 < len(batch.action) <= size for batch in batches)
    columns = ([host(getattr(batch, name)).tolist() for name in names] for batch in batches)
    return sorted(item for each in columns for item in zip(*each, strict=True))


def check_steps(rollout, models, size):
    rows = [row for model in models for row in model.rows if row["mask"]]
    expected = sorted(tuple(row[name].item() for name in COLUMNS) for row in rows)
    assert items_of(rollout.minibatches(size), COLUMNS, size) == expected


def check_columns(rollout, models, read):
    batch, steps = rollout.get(read=read), list(zip(*(m.rows for m in models), strict=True))
    for name in (*COLUMNS, "first", "mask"):
        if read is None or name in read:
            found = host(getattr(batch, name))
            assert found.shape == (len(steps), len(models))
            assert found.tolist() == [[row[name] for row in rows] for rows in steps]
        else:
            assert getattr(batch, name) is None


def check_sequences(rollout, models, size, length):
    names = (*COLUMNS[:-1], "first", "mask")
    runs = [m.rows[t : t + length] for m in models for t in range(0, len(m.rows), length)]
    expected = sorted(
        (*(np.array([row[name] for row in run]).tolist() for name in names), run[0]["hidden"])
        for run in runs
    )
    batches = rollout.sequence_minibatches(size, length=length)
    assert items_of(batches, (*names, "hidden"), size) == expected


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:obsbuf")
@settings(max_examples=200)
@given(st.data(), st.sampled_from([np.asarray, torch.from_numpy]), st.sampled_from([None, "cpu"]))
def test_an_epoch_holds_each_step_once_with_the_models_advantage_to_the_bit(data, move, device):
    check_against_the_model(data, move, device=device)


@pytest.mark.parametrize(("terminated", "expected"), [(False, 6), (True, 1)])
def test_a_timeout_bootstraps_from_the_final_value_and_nothing_flows_back(terminated, expected):
    rollout = small(2, gamma=0.5)
    end = {"terminated": [terminated], "truncated": [True], "final_value": [10]}
    rollout.add(**step(0, reward=[1], value=[2], **end))
    rollout.add(**step(1, reward=[np.inf], value=[np.nan]))
    rollout.finish([100])
    assert in_order(rollout, "returns")[0] == expected


def test_a_final_value_is_read_only_in_truncated_rows():
    rollout = small(1, num_envs=3, gamma=0.5)
    ends = {"terminated": [True, False, False], "truncated": [False, True, False]}
    rollout.add(**step(0, 3, reward=[1, 1, 1], final_value=[np.nan, 10, np.nan], **ends))
    rollout.finish([np.nan, np.nan, 4])
    assert in_order(rollout, "returns") == [1, 6, 3]


def check_nan_in_dropped_rows(mode, move, **options):
    """Env 0 runs into a dropped row, env 1 terminates before one, and env 2 has two in a row."""
    rollout = small(4, num_envs=3, gamma=0.5, gae_lambda=1, autoreset_mode=mode, **options)
    nan, yes = np.nan, [True] * 3
    spoilt = {"reward": [nan] * 3, "log_prob": [nan] * 3, "truncated": yes}
    for row in (
        step(0, 3, reward=[1, 1, 1], terminated=[False, True, False]),
        step(1, 3, value=[10, nan, 20], keep=[False] * 3, **spoilt),
        step(2, 3, reward=[2, 2, nan], value=[0, 0, nan], keep=[True, True, False]),
        step(3, 3, reward=[4, 4, 4]),
    ):
        rollout.add(**{name: move(np.array(value)) for name, value in row.items()})
    rollout.finish([0, 0, 0])
    assert len(rollout) == 8
    assert in_order(rollout, "returns") == [6, 1, 11, 4, 4, 4, 4, 4]
    batch = rollout.get(read=["advantage", "first", "mask"])
    assert not host(batch.advantage)[~host(batch.mask)].any()
    assert host(batch.first)[2:].tolist() == [yes, [False, False, True]]


@pytest.mark.parametrize("mode", MODES)
def test_advantages_stop_at_a_dropped_row_and_take_only_its_value(mode):
    check_nan_in_dropped_rows(mode, np.asarray)


@pytest.mark.parametrize("mode", MODES)
def test_the_row_after_a_dropped_one_starts_an_episode_in_the_next_rollout_too(mode):
    rollout = small(2, autoreset_mode=mode)
    rollout.add(**step(0, keep=[False]))
    rollout.add(**step(1, terminated=[True], keep=[False]))
    rollout.finish([0])
    assert len(rollout) == 0
    assert list(rollout.minibatches(1)) == []
    rollout.clear()
    rollout.add(**step(2))
    rollout.add(**step(3))
    batch = rollout.get(read=["first", "mask"])
    assert (batch.first.tolist(), batch.mask.tolist()) == ([[True], [False]], [[True], [True]])


def test_keeping_every_row_changes_no_order():
    rollout = small(num_envs=3)
    for t in range(4):
        rollout.add(**step(t, 3, keep=[True] * 3))
    rollout.finish([0, 0, 0])
    assert orders(rollout) == orders(filled(4, 3))


@pytest.mark.parametrize("mode", MODES[:2])
def test_dropped_rows_get_no_warning_about_the_autoreset_mode(mode, recwarn):
    """They are Gymnasium's reset rows in one mode, and real steps in the other."""
    rollout = small(600, autoreset_mode=mode)
    for t in range(600):
        is_reset = mode == "SameStep" and t % 30 == 1
        ends = {"terminated": [mode == "SameStep" and t % 30 == 0], "keep": [t % 30 != 1]}
        rollout.add(**step(t, reward=[not is_reset], **ends))
    rollout.finish([0])
    assert not recwarn


def nested_rollout():
    obs = {"arm": {"joints": Field("2", "int64"), "grip": SERIAL}, "goal": SERIAL}
    rollout = small(obs=obs, hidden=(SERIAL, SERIAL), device=None)
    for t in range(2):
        obs = {"arm": {"joints": [[t, -t]], "grip": [t]}, "goal": [7]}
        rollout.add(**step(t, obs=obs, hidden=([t], [10 + t])))
    return rollout


def test_get_copies_only_the_named_groups_and_fields():
    rollout = nested_rollout()
    batch = rollout.get(read=["hidden/1", "obs/arm/joints"])
    assert_same(batch.obs, {"arm": {"joints": np.array([[[0, 0]], [[1, -1]]])}})
    assert batch.hidden[0] is batch.action is batch.mask is None
    assert batch.hidden[1].tolist() == [[10], [11]]
    batch.hidden[1][:] = -1
    again = rollout.get(read=("obs/arm", "hidden"))
    assert (list(again.obs), list(again.obs["arm"])) == (["arm"], ["joints", "grip"])
    assert again.hidden[1].tolist() == [[10], [11]]


@pytest.mark.parametrize(
    ("read", "error", "message"),
    [
        (["values"], ValueError, "values.*log_prob"),
        (["extras"], ValueError, "extras.*log_prob"),
        (["obs/leg"], ValueError, "obs/leg.*goal"),
        (["obs", "obs/goal"], ValueError, "obs/goal"),
        (["value", "returns"], ValueError, r"no returns yet: call finish\(last_value\)"),
        (None, ValueError, "no advantage or returns yet"),
        ("value", TypeError, "read: expected a list of paths"),
        ({"value": [0, 1]}, TypeError, "read: expected a list of paths"),
        ([["value"]], TypeError, "read: expected a list of paths"),
    ],
)
def test_get_names_what_it_cannot_read(read, error, message):
    with pytest.raises(error, match=message):
        nested_rollout().get(read=read)


def test_lambda_1_gives_discounted_returns_and_lambda_0_one_step_targets():
    assert in_order(filled(3, gamma=0.5, gae_lambda=1), "returns") == [1, 2, 2]
    assert in_order(filled(3, gamma=0.5, gae_lambda=0), "returns") == [0.5, 2, 2]


@pytest.mark.core
def test_advantages_and_a_given_order_equal_stable_baselines3s_to_the_bit():
    buffers = pytest.importorskip("stable_baselines3.common.buffers")
    steps, envs, rng = 300, 5, np.random.default_rng(0)
    space = gymnasium.spaces.Box(-9, 9, (1,))
    options = {"gamma": 0.99, "gae_lambda": 0.95}
    theirs = buffers.RolloutBuffer(steps, space, space, "cpu", n_envs=envs, **options)
    ours = RolloutBuffer(steps, obs=space, action=space, num_envs=envs, **options)
    ended = np.ones(envs, bool)
    for _ in range(steps):
        obs, reward, value, final = torch.from_numpy(rng.standard_normal((4, envs), "float32"))
        terminated, truncated = rng.random((2, envs)) < 0.05
        obs = obs[:, None].numpy()
        ours.add(
            obs, obs, reward, terminated, truncated, value=value, log_prob=value, final_value=final
        )
        reward = reward + 0.99 * final * torch.from_numpy(truncated & ~terminated)
        theirs.add(obs, obs, reward.numpy(), ended, value, value)
        ended = terminated | truncated
    ours.finish(value)
    theirs.compute_returns_and_advantage(value, ended)

    np.random.seed(0)
    env, t = np.divmod(np.random.permutation(steps * envs), steps)
    np.random.seed(0)
    batches = ours._epoch(t * envs + env, 64, ours._columns.serial)
    for batch, expected in zip(batches, theirs.get(64), strict=True):
        assert torch.equal(batch.obs, expected.observations)
        assert torch.equal(batch.advantage, expected.advantages)
        assert torch.equal(batch.returns, expected.returns)


def play_cartpole(env_mode, buffer_mode):
    """Timeouts every 3 steps. The value of an observation is its first number."""
    factories = [lambda: gymnasium.make("CartPole-v1", max_episode_steps=3)] * 2
    envs = gymnasium.vector.SyncVectorEnv(factories, autoreset_mode=env_mode)
    rollout = small(32, obs=envs.single_observation_space, num_envs=2, autoreset_mode=buffer_mode)
    obs, _ = envs.reset(seed=0)
    for t in range(32 if env_mode == "NextStep" else 24):
        new_obs, reward, terminated, truncated, info = envs.step(np.ones(2, int))
        finals = [final[0] for final in info["final_obs"]] if "final_obs" in info else None
        given = {"reward": reward, "terminated": terminated, "truncated": truncated}
        rollout.add(**step(t, 2, obs=obs, value=obs[:, 0], final_value=finals, **given))
        obs = new_obs
    rollout.finish(obs[:, 0])
    return rollout


def test_gymnasiums_two_modes_give_the_same_steps_and_returns():
    same, late = play_cartpole("SameStep", "SameStep"), play_cartpole("NextStep", "NextStep")
    assert len(same) == len(late) == 48
    for name in ("obs", "advantage", "returns"):
        assert in_order(same, name) == in_order(late, name)


def test_next_step_rows_in_the_default_mode_get_one_warning():
    rollout = small(3, num_envs=2)

    def play(rollouts):
        for _ in range(rollouts):
            rollout.clear()
            for t, reward in enumerate([1, 0, 1]):
                rollout.add(**step(t, 2, reward=[reward] * 2, terminated=[t == 0] * 2))
            rollout.finish([0, 0])

    play(4)
    with pytest.warns(UserWarning, match='autoreset_mode="NextStep"') as caught:
        play(20)
    assert [warning.filename for warning in caught] == [__file__]


def test_real_steps_that_next_step_mode_leaves_out_get_one_warning():
    rollout = small(60, autoreset_mode="NextStep")
    for t in range(60):
        rollout.add(**step(t, reward=[1], terminated=[t % 4 == 3]))
    with pytest.warns(UserWarning, match="keep having a reward"):
        rollout.finish([0])


def test_sparse_rewards_get_no_warning(recwarn):
    rollout = small(200)
    for t in range(200):
        rollout.add(**step(t, reward=[t % 4 == 3], terminated=[t % 4 == 3]))
    rollout.finish([0])
    assert not recwarn


def test_a_vector_envs_output_goes_straight_in():
    with VectorEnv([lambda: gymnasium.make("CartPole-v1")] * 2, device="cpu") as envs:
        rollout = RolloutBuffer(1, obs=envs.schema, action=envs.single_action_space, num_envs=2)
        obs, action = envs.reset(seed=0)[0], torch.arange(2)
        value = torch.nn.Linear(4, 1)(obs)  # a column, with a graph behind it
        rollout.add(obs, action, *envs.step(action)[1:4], value=value, log_prob=value)
    rollout.finish(value)
    assert in_order(rollout, "obs") == obs.tolist()
    assert in_order(rollout, "value") == value[:, 0].tolist()
    assert not next(rollout.minibatches(2)).value.requires_grad


@pytest.mark.core
@pytest.mark.parametrize("as_lists", [False, True])
def test_nested_fields_of_every_dtype_come_back_conformed(as_lists):
    rng = np.random.default_rng(0)
    schema = {dtype: Field((i % 4,), dtype) for i, dtype in enumerate(DTYPES)}
    obs = {name: random_values(rng, (3, *f.shape), name) for name, f in schema.items()}
    image = random_values(rng, (3, 5, 4, 3), "uint8")
    state = (Field("C=3 H=5 W=4", "uint8"), SERIAL)
    rollout = small(
        1, obs=schema, extras={"a": {"b": SERIAL}}, hidden=state, num_envs=3, device=None
    )
    given = [{name: obs[name][env] for name in obs} for env in range(3)] if as_lists else obs
    rollout.add(**step(0, 3, obs=given, extras={"a": {"b": [0, 1, 2]}}, hidden=(image, [0, 1, 2])))
    rollout.finish([0, 0, 0])
    batch = next(rollout.minibatches(3))
    envs = batch.action
    assert_same(batch.obs, {name: obs[name][envs] for name in obs})
    assert_same(batch.extras, {"a": {"b": envs}})
    assert_same(batch.hidden, (image.transpose(0, 3, 1, 2)[envs], envs))
    assert batch.first is batch.mask is None


@pytest.mark.core
def test_a_batch_large_enough_for_threads_and_streaming_is_exact():
    images = random_values(np.random.default_rng(0), (8, 12, 100_003), "uint8")
    rollout = small(8, obs=Field("100003", "uint8"), num_envs=12, device=None)
    for t in range(8):
        rollout.add(**step(t, 12, obs=images[t]))
    rollout.finish(np.zeros(12))
    for batch in (*rollout.minibatches(90), *rollout.sequence_minibatches(12)):
        assert np.array_equal(batch.obs, images.reshape(96, -1)[batch.action])


def orders(rollout, epochs=2):
    return [next(rollout.minibatches(99)).action.tolist() for _ in range(epochs)]


def test_each_epoch_has_a_new_order_which_a_seed_repeats():
    first, second = orders(filled(8, 3))
    assert first != second
    assert orders(filled(8, 3)) == [first, second] != orders(filled(8, 3, seed=1))
    assert orders(filled(8, 3, seed=None)) != orders(filled(8, 3, seed=None))
    rollout = filled(2, 12)
    first, second = (next(rollout.sequence_minibatches(12)).action for _ in range(2))
    assert first.shape == (12, 2)
    assert not torch.equal(first, second)


def test_every_order_is_equally_likely():
    _, counts = np.unique(orders(filled(3, device=None), 3000), axis=0, return_counts=True)
    assert len(counts) == 6
    assert ((counts - 500) ** 2 / 500).sum() < 20.5  # chi-square, 5 degrees, p = 0.001


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"log_prob": [0, 1e300]}, DTypeError, "log_prob"),
        ({"log_prob": np.zeros((2, 7))}, ShapeError, "log_prob"),
        ({"reward": [1.0]}, ShapeError, "reward"),
        ({"value": 1.0}, ShapeError, "value"),
        ({"value": None}, StructureError, "value"),
        ({"terminated": [0, 2]}, DTypeError, "terminated"),
        ({"final_value": [1.0]}, ShapeError, "final_value"),
        ({"keep": [False]}, ShapeError, "keep"),
        ({"keep": [0, 2]}, DTypeError, "keep"),
        ({"keep": [False, False], "reward": [1.0]}, ShapeError, "reward"),
        ({"extras": None}, StructureError, "extras= to every add"),
        ({"extras": {}}, StructureError, "extras/cost"),
        ({"hidden": [0, 0]}, StructureError, "hidden: .*Declare it"),
    ],
)
def test_a_refused_call_changes_nothing(mode, changes, error, message):
    options = {"num_envs": 2, "extras": {"cost": SERIAL}, "autoreset_mode": mode}
    rollout, twin, extras = small(**options), small(**options), {"cost": [1, 2]}
    for t in range(4):
        with pytest.raises(error, match=message):
            rollout.add(**step(99, 2, terminated=[True, True], extras=extras) | changes)
        for each in (rollout, twin):
            each.add(**step(t, 2, extras=extras))
        with pytest.raises(ShapeError, match="last_value"):
            rollout.finish([0.0])
    for each in (rollout, twin):
        each.finish([1, 2])
    with pytest.raises(ValueError, match="divisor of the 4 steps"):
        rollout.sequence_minibatches(1, length=3)
    batch, expected = next(rollout.minibatches(8)), next(twin.minibatches(8))
    for name in COLUMNS[:6]:
        assert torch.equal(getattr(batch, name), getattr(expected, name))


def test_a_timeout_without_a_final_value_is_refused_with_a_fix():
    rollout = small(num_envs=2)
    with pytest.raises(StructureError, match="env 1 was truncated") as caught:
        rollout.add(**step(0, 2, truncated=[False, True]))
    assert "final_value=value" in caught.value.fix
    with pytest.raises(StructureError, match="env 1 was truncated"):
        rollout.add(**step(0, 2, truncated=[True, True], keep=[False, True]))
    assert len(rollout) == 0


def test_calls_out_of_turn_say_what_to_do():
    rollout = small(1)
    with pytest.raises(ValueError, match="empty: add a step"):
        rollout.finish([0])
    rollout.add(**step(0))
    with pytest.raises(ValueError, match=r"full.*clear\(\)"):
        rollout.add(**step(1))
    for read in (rollout.minibatches, rollout.sequence_minibatches):
        with pytest.raises(ValueError, match=r"call finish\(last_value\)"):
            read(1)
    rollout.finish([2])
    with pytest.raises(ValueError, match="finished already"):
        rollout.finish([4])
    with pytest.raises(ValueError, match=r"finished\. Call clear"):
        rollout.add(**step(1))
    assert in_order(rollout, "returns") == [np.float32(1.98)]
    with pytest.raises(ValueError, match="batch_size: expected at least 1"):
        rollout.minibatches(0)
    with pytest.raises(TypeError, match="length: expected an integer"):
        rollout.sequence_minibatches(1, length=1.0)
    with pytest.raises(TypeError, match="cannot be pickled"):
        copy.copy(rollout)


def test_an_epoch_never_runs_on_into_the_next_rollout():
    rollout = filled()
    begun, unbegun = rollout.minibatches(1), rollout.sequence_minibatches(1)
    next(begun)
    rollout.clear()
    rollout.add(**step(0))
    rollout.finish([0])
    for epoch in (begun, unbegun):
        with pytest.raises(ValueError, match="was cleared"):
            next(epoch)


@pytest.mark.parametrize("device", ["cpu", None])
def test_what_the_caller_holds_is_apart_from_the_buffer(device):
    rollout, held = small(device=device), []
    for start in range(0, 40, 4):
        for t in range(start, start + 4):
            rollout.add(**(given := step(t)))
            given["obs"][:] = -1
        rollout.finish([0])
        next(rollout.minibatches(4)).obs[:] = -1
        held += [(batch.obs[:1], batch.action.tolist()) for batch in rollout.minibatches(4)]
        rollout.clear()
    rollout.close()
    assert all(obs[0] == actions[0] >= 0 for obs, actions in held)


def test_close_frees_the_storage_although_an_epoch_is_open():
    with filled(100, 2) as rollout:
        assert (len(rollout), rollout.num_steps, rollout.num_envs) == (200, 100, 2)
        assert 200 * 44 <= rollout.nbytes < 201 * 44
        epoch, memory = rollout.minibatches(1), weakref.ref(rollout._columns.columns["obs"].base)
        next(epoch)
        gc.disable()
    try:
        assert memory() is None
    finally:
        gc.enable()
    assert len(rollout) == rollout.nbytes == 0
    rollout.close()
    for call in (epoch.__next__, rollout.clear, lambda: rollout.add(**step(0, 2))):
        with pytest.raises(ValueError, match="closed"):
            call()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"steps": 0}, ValueError, "num_steps"),
        ({"num_envs": 1.5}, TypeError, "num_envs"),
        ({"gamma": 1.01}, ValueError, "gamma"),
        ({"gae_lambda": np.nan}, ValueError, "gae_lambda"),
        ({"autoreset_mode": "next"}, ValueError, "autoreset_mode"),
        ({"storage": "cuda:999"}, ValueError, "storage"),
        ({"steps": 1 << 45}, MemoryError, "obs: 281"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        small(**options)


def test_numpy_batches_need_no_torch(tmp_path):
    source = """
        import sys
        from obsbuf import Field, RolloutBuffer

        rollout = RolloutBuffer(1, obs=Field((), "int8"), action=Field((), "int8"), device=None)
        rollout.add([1], [2], [3], [True], [False], value=[0], log_prob=[0])
        rollout.finish([0])
        print(next(rollout.minibatches(1)).returns, "torch" in sys.modules)
    """
    assert run_script(tmp_path, source)[0] == "[3.] False\n"


@pytest.mark.core
def test_the_core_refuses_arrays_that_do_not_fit():
    column, target = np.arange(6, dtype="int16").reshape(3, 2), np.zeros((2, 2), "int16")
    for rows in ([0, 3], [0, -1], [1], [0, 1, 2], [], [0.0, 1.0]):
        with pytest.raises(ValueError, match="row"):
            native.take_rows([target], [column], np.array(rows, None if rows else int), 1)
    assert not target.any()

    floats, flags = np.zeros((4, 2), "float32"), np.ones((4, 2), bool)
    arrays = [floats.copy(), floats.copy(), *[floats] * 3, *[flags] * 3, floats[0]]
    native.gae(arrays[:2], arrays[2:], 1, 1)
    for i, good in enumerate(arrays):
        for bad in (good.ravel()[:3].repeat(3)[:3], good.astype("int8"), good[:0], good[::-1]):
            spoilt = [*arrays[:i], bad, *arrays[i + 1 :]]
            with pytest.raises(ValueError, match=r"one rollout|contiguous"):
                native.gae(spoilt[:2], spoilt[2:], 1, 1)
