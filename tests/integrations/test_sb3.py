"""The SB3 adapters, against SB3's own classes and inside its algorithms."""

import copy
import functools
import pickle
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils._pytree import tree_map_only

from obsbuf import DeviceError, DTypeError, ShapeError, StructureError
from obsbuf._contract.nests import map_leaves
from obsbuf._memory import limits
from tests import envs as small_envs
from tests.support import ROOT

sb3 = pytest.importorskip("stable_baselines3")

from stable_baselines3.common import buffers, callbacks, vec_env  # noqa: E402
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.monitor import Monitor  # noqa: E402

from obsbuf.integrations import sb3 as ours  # noqa: E402

VECTOR, CHOICE = spaces.Box(-9, 9, (3,)), spaces.Discrete(4)
IMAGE = spaces.Box(0, 255, (6, 5, 3), np.uint8)
MIXED = spaces.Dict(image=IMAGE, mode=CHOICE, bits=spaces.MultiBinary(3), vector=VECTOR)
ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
SPACES = [
    (VECTOR, CHOICE),
    (CHOICE, spaces.Box(-1, 1, (2, 3), np.float64)),
    (spaces.Box(-9, 9, (2,), np.float64), spaces.MultiDiscrete([2, 5])),
    (spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(3)),
    (MIXED, VECTOR),
]


def small(algorithm, policy, envs, **options):
    return algorithm(policy, envs, policy_kwargs={"net_arch": [8]}, seed=1, device="cpu", **options)


class Noise(gymnasium.Env):
    """Random observations, in episodes that end both ways. It holds still for `still` steps."""

    def __init__(self, obs=VECTOR, action=CHOICE, still=0, end=0.1):
        self.observation_space, self.action_space = copy.deepcopy(obs), action
        self.still, self.end, self.obs = still, end, None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observe(), {"options": options} if self.np_random.random() < 0.7 else {}

    def step(self, action):
        self.still -= 1
        draw = self.np_random.random(3)
        reward = float(np.sum(action, dtype=np.float32)) + 20 * draw[2] ** 8
        info = {"draw": draw, "final_obs": "mine"} if draw[2] < 0.5 else {}
        return self.observe(), reward, draw[0] < self.end, draw[1] < self.end, info

    def observe(self):
        if self.obs is None or self.still <= 0:
            self.obs = self.observation_space.sample()
        return self.obs


def noise(*args, n=3, kind=vec_env.DummyVecEnv, **options):
    envs = kind([functools.partial(Noise, *args, **options)] * n)
    envs.seed(0)
    envs.action_space.seed(0)
    return envs


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert isinstance(found, dict)
        assert found.keys() == expected.keys()
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(expected, tuple | list):
        assert type(found) is type(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


def play(envs, steps):
    """The arguments of a replay buffer's `add`."""
    obs = copy.deepcopy(envs.reset())
    for _ in range(steps):
        action = np.stack([envs.action_space.sample() for _ in range(envs.num_envs)])
        new, reward, done, infos = envs.step(action)
        next_obs = copy.deepcopy(new)
        for i in np.flatnonzero(done):
            last = infos[i]["terminal_observation"]
            for key in last if isinstance(last, dict) else [None]:
                (next_obs[key] if key else next_obs)[i] = last[key] if key else last
        yield obs, next_obs, action, reward, done, infos
        obs = copy.deepcopy(new)


def filled(envs, steps, size, theirs=None, **options):
    is_dict = isinstance(envs.observation_space, spaces.Dict)
    theirs = theirs or (buffers.DictReplayBuffer if is_dict else buffers.ReplayBuffer)
    arguments = size, envs.observation_space, envs.action_space, "cpu", envs.num_envs
    pair = ours.ReplayBuffer(*arguments, **options), theirs(*arguments, **options)
    for step in play(envs, steps):
        for buffer in pair:
            buffer.add(*step)
    return pair


def every_row(buffer, env=None):
    np.random.seed(0)
    return buffer._get_samples(np.arange(buffer.size()).repeat(20), env)


def arrays(buffer, names=ARRAYS):
    return {name: map_leaves(lambda _, x: np.array(x), getattr(buffer, name)) for name in names}


def row_set(sample):
    columns = [part.values() if isinstance(part, dict) else [part] for part in sample]
    tensors = [tensor for column in columns for tensor in column if tensor is not None]
    kinds = tuple((tensor.dtype, tensor.shape[1:]) for tensor in tensors)
    rows = zip(*(tensor.numpy() for tensor in tensors), strict=True)
    return kinds, {b"".join(part.tobytes() for part in row) for row in rows}


def assert_same_steps(found, expected, env=None):
    samples = found.sample(3000, env), expected.sample(3000, env)
    assert type(samples[0]) is type(samples[1])
    assert row_set(samples[0]) == row_set(samples[1])


@pytest.fixture(autouse=True)
def _seeded_and_on_one_thread():
    np.random.seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(("obs", "action"), SPACES)
@pytest.mark.parametrize(("steps", "size"), [(5, 200), (23, 20), (100, 121)])
def test_replay_samples_are_those_of_sb3(obs, action, steps, size):
    mine, theirs = filled(noise(obs, action), steps, size)
    for name in ("pos", "full", "buffer_size", "obs_shape", "action_dim"):
        assert getattr(mine, name) == getattr(theirs, name)
    assert_same(every_row(mine), every_row(theirs))
    assert_same(arrays(mine), arrays(theirs))
    assert_same_steps(mine, theirs)


@pytest.mark.parametrize(("obs", "action"), SPACES)
def test_the_arrays_of_one_buffer_fill_another(obs, action):
    source, _ = filled(envs := noise(obs, action), 10, 30)
    target, empty = filled(envs, 0, 30)
    assert_same(arrays(target), arrays(empty))
    for row in range(10):
        columns = (getattr(source, name) for name in ARRAYS)
        *step, timeouts = (map_leaves(lambda _, x: x[row], each) for each in columns)  # noqa: B023
        target.add(*step, [{"TimeLimit.truncated": timeout} for timeout in timeouts])
    assert_same(arrays(target), arrays(source))


@pytest.mark.parametrize("action", [CHOICE, spaces.Box(0, 1, (1,)), spaces.Box(0, 1, (2, 3))])
def test_the_only_envs_action_needs_no_axis_and_unknown_keys_are_dropped(action):
    space, obs = spaces.Dict(a=VECTOR), {"a": np.ones((1, 3), np.float32), "hint": "go"}
    replay = ours.ReplayBuffer(99, space, action, "cpu")
    rollout = ours.RolloutBuffer(40, space, action, "cpu")
    actions = [action.sample() for _ in range(40)]
    for each in actions:
        replay = copy.deepcopy(replay) if replay.pos == 39 else replay
        replay.add(obs, obs, each, [0.0], [False], [{}])
        rollout.add(obs, each, [0.0], [False], torch.ones(1), torch.ones(1))
    for buffer in (replay, rollout):
        assert list(buffer.observations) == ["a"]
        assert_same(buffer.actions[:40], np.reshape(actions, (40, 1, -1)))


def test_only_an_empty_buffer_can_be_declared_full():
    mine, theirs = filled(noise(MIXED, VECTOR), 0, 9)
    with pytest.warns(UserWarning, match="zeros"):
        mine.full = theirs.full = True
    assert_same(every_row(mine), every_row(theirs))
    count(buffer := counting(), 0, 1)
    with pytest.raises(AttributeError, match="full"):
        buffer.full = True


def test_timeouts_count_as_ends_when_they_are_not_handled():
    assert_same_steps(*filled(noise(), 50, 120, handle_timeout_termination=False))


@pytest.mark.parametrize("n_steps", [1, 3, 9])
@pytest.mark.parametrize("normalizes", [False, True])
def test_n_step_returns_are_those_of_sb3(n_steps, normalizes):
    mine, theirs = filled(noise(), 95, 120, buffers.NStepReplayBuffer, n_steps=n_steps, gamma=0.9)
    env = None
    if normalizes:
        list(play(env := vec_env.VecNormalize(noise(), clip_reward=0.5, clip_obs=1), 20))
    assert_same(arrays(mine), arrays(theirs))
    assert_same(every_row(mine, env), every_row(theirs, env))
    assert_same_steps(mine, theirs, env)


def test_vec_normalize_applies_to_its_keys_only():
    list(play(env := vec_env.VecNormalize(noise(MIXED), norm_obs_keys=["vector"]), 20))
    assert_same_steps(*filled(noise(MIXED), 20, 90), env)


def counting(**options):
    return ours.ReplayBuffer(8, spaces.Box(0, 99, (1,)), CHOICE, "cpu", **options)


def count(buffer, obs, next_obs, reward=1.0, done=False):
    buffer.add(np.array([[obs]]), np.array([[next_obs]]), [0], [reward], [done], [{}])


def test_a_return_stops_at_a_reset_without_a_flag():
    buffer = counting(n_steps=2, gamma=0.5)
    count(buffer, 0, 1)
    count(buffer, 50, 51, reward=np.nan)
    row = buffer._get_samples(np.array([0]))
    assert [part.item() for part in row] == [0, 0, 1, 0, 1, 0.5]


def test_the_mark_of_a_second_learn_ends_a_return_and_keeps_the_bootstrap():
    buffer = counting(n_steps=2, gamma=0.5, optimize_memory_usage=True)
    count(buffer, 0, 1)
    buffer.dones[0] = True
    count(buffer, 1, 2)
    assert [part.item() for part in buffer._get_samples(np.array([0]))] == [0, 0, 1, 0, 1, 0.5]
    assert buffer.dones[:2, 0].tolist() == buffer.timeouts[:2, 0].tolist() == [1, 0]
    with pytest.raises(TypeError, match="`dones` is read-only"):
        buffer.dones[0] = True


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("envs", [(), (slice(None),), (1,), ([True, False, True],)])
def test_marking_the_newest_row_as_done_makes_it_terminal_as_in_sb3(envs, n_steps):
    options = {"n_steps": n_steps, "gamma": 0.5} if n_steps > 1 else {}
    theirs = buffers.NStepReplayBuffer if options else None
    mine, theirs = filled(source := noise(end=0.3), 0, 24, theirs, **options)
    for number, step in enumerate(play(source, 40)):
        for buffer in (mine, theirs):
            buffer.add(*step)
            if number % 3 == 0:
                buffer.dones[(buffer.pos - 1, *envs)] = True
        assert_same(every_row(mine), every_row(theirs))
    assert_same(arrays(mine := copy.deepcopy(mine)), arrays(theirs))
    assert_same_steps(mine, theirs)
    for index, value in [(mine.pos - 2, True), (mine.pos - 1, False), (slice(None), True)]:
        with pytest.raises(TypeError, match="newest row"):
            mine.dones[index] = value


def stacked(kind):
    grey = spaces.Box(0, 255, (20, 20, 1), np.uint8)
    space = {"rgb": spaces.Box(0, 255, (16, 16, 3), np.uint8), "vector": spaces.Box(0, 1, (99,))}
    space |= {"dict": spaces.Dict(image=grey, state=VECTOR)}
    envs = noise(space.get(kind, grey), n=2, end=0.005, still=60 * (kind == "still at first"))
    envs = vec_env.VecFrameStack(envs, 4)
    return envs if kind in ("vector", "channels last") else vec_env.VecTransposeImage(envs)


@pytest.mark.parametrize(
    "kind", ["grey", "rgb", "vector", "dict", "channels last", "still at first"]
)
def test_frame_stacks_are_found_and_stored_once(kind):
    mine, theirs = filled(stacked(kind), 250, 400)
    assert_same(every_row(mine), every_row(theirs))
    assert_same(arrays(mine), arrays(theirs))
    parts = theirs.observations.values() if kind == "dict" else [theirs.observations]
    assert mine.nbytes < 2 * sum(array.nbytes for array in parts) / 6.5


def test_memory_is_checked_for_shared_frames_and_only_once_steps_come(monkeypatch):
    monkeypatch.setattr(limits, "available_memory", lambda: 100e6)
    envs = stacked("grey")
    fits, too_large = (
        ours.ReplayBuffer(size, envs.observation_space, CHOICE, n_envs=2) for size in (10**5, 10**6)
    )
    assert too_large.nbytes == 0
    *steps, last = play(envs, 33)
    for buffer in (fits, too_large):
        buffer.extend(*zip(*steps, strict=True))
    fits.add(*last)
    with pytest.raises(MemoryError, match="1,000,000 steps"):
        too_large.add(*last)
    assert (fits.size(), too_large.size()) == (33, 32)


@pytest.mark.parametrize(
    ("place", "value", "error", "path"),
    [
        (0, np.zeros(3), ShapeError, "obs"),
        (1, np.zeros((2, 1)), ShapeError, "next_obs"),
        (2, np.zeros((3, 2)), ShapeError, "action"),
        (3, np.zeros(1), ShapeError, "reward"),
        (4, np.array([0.5, 1]), DTypeError, "done"),
        (5, [{}], StructureError, "infos"),
        (5, {"a": 1, "b": 2}, StructureError, "infos"),
    ],
)
def test_a_refused_step_changes_nothing(place, value, error, path):
    envs = noise(VECTOR, VECTOR, n=2)
    mine, theirs = filled(envs, 9, 8, buffers.NStepReplayBuffer, n_steps=2, gamma=0.5)
    step = list(next(play(envs, 1)))
    step[place] = value
    with pytest.raises(error) as caught:
        mine.add(*step)
    assert caught.value.path == path
    assert_same(every_row(mine), every_row(theirs))


def test_what_is_not_supported_is_refused():
    with pytest.raises(TypeError, match=r"n_sampled_goal.*HerReplayBuffer"):
        counting(n_sampled_goal=4)
    with pytest.raises(TypeError, match="'HER'"):
        type("Own", (sb3.HerReplayBuffer, ours.DictReplayBuffer), {})(8, MIXED, CHOICE, None)
    with pytest.raises(AttributeError, match="buffer_size"):
        ours.RolloutBuffer(8, VECTOR, CHOICE).buffer_size = 4
    with pytest.warns(UserWarning, match="gamma=0.99"):
        counting(n_steps=3)
    for kind in (ours.ReplayBuffer, ours.RolloutBuffer):
        with pytest.raises(StructureError, match="obs/deep"):
            kind(8, spaces.Dict(deep=MIXED), CHOICE)
    with pytest.raises(TypeError, match="_get_samples"):
        type("Own", (ours.RolloutBuffer,), {"_get_samples": print})(8, VECTOR, CHOICE)
    with pytest.raises(TypeError, match="found a ReplayBuffer"):
        ours.ReplayBuffer.from_sb3(counting())
    buffer = counting()
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    count(buffer, 0, 1)
    for name in ("pos", "n_steps", "rewards", "observations"):
        with pytest.raises(AttributeError, match=name):
            setattr(buffer, name, 0)
    with pytest.raises(IndexError):
        buffer._get_samples(np.array([1]))
    buffer.reset()
    assert (buffer.size(), buffer.nbytes) == (0, 0)


def test_a_subclass_that_changes_samples_is_heard():
    class Doubled(ours.ReplayBuffer):
        def _get_samples(self, batch_inds, env=None):
            sample = super()._get_samples(batch_inds, env)
            return sample._replace(rewards=2 * sample.rewards)

    count(buffer := Doubled(8, spaces.Box(0, 99, (1,)), CHOICE), 0, 1)
    assert buffer.sample(1).rewards.item() == 2


@pytest.mark.parametrize("steps", [0, 10, 32, 70])
def test_a_pickle_goes_on_as_the_buffer_does_on_any_device(steps):
    envs = stacked("dict")
    buffer = ours.DictReplayBuffer(
        100, envs.observation_space, CHOICE, n_envs=2, n_steps=3, gamma=1
    )
    rows = list(play(envs, steps + 30))
    buffer.extend(*zip(*rows[:steps], strict=True))
    buffer.device = torch.device("cuda:7")
    loaded = pickle.loads(pickle.dumps(buffer))
    for each in (buffer, loaded):
        each.extend(*zip(*rows[steps:], strict=True))
        with pytest.raises(DeviceError):
            each.sample(1)
        each.device = torch.device("cpu")
    assert_same(every_row(loaded), every_row(buffer))
    assert (type(loaded), loaded.pos) == (ours.DictReplayBuffer, buffer.pos)


def test_the_first_version_of_a_pickle_loads():
    buffer = pickle.loads((ROOT / "tests/data/sb3-replay-1.pkl").read_bytes())
    assert [part.item() for part in buffer._get_samples(np.array([2]))] == [2, 0, 4, 0, 3.5, 0.25]
    assert (buffer.next_observations[2].item(), buffer.dones[2].item()) == (3, 0)


@pytest.mark.parametrize("steps", [15, 65])
@pytest.mark.parametrize(
    ("obs", "kind", "options"),
    [
        (CHOICE, None, {}),
        (MIXED, None, {}),
        (VECTOR, buffers.NStepReplayBuffer, {"n_steps": 3, "gamma": 0.5}),
        (VECTOR, None, {"optimize_memory_usage": True, "handle_timeout_termination": False}),
    ],
)
def test_a_buffer_of_sb3_is_imported(obs, kind, options, steps):
    _, theirs = filled(noise(obs, SPACES[1][1]), steps, 120, kind, **options)
    assert_same_steps(ours.ReplayBuffer.from_sb3(theirs), theirs)


def weights(model):
    return dict(model.policy.state_dict())


class Both(ours.ReplayBuffer):
    """Gives each step to SB3's buffer too."""

    def add(self, *step):
        super().add(*step)
        if "twin" not in vars(self):
            kind = buffers.DictReplayBuffer if self._keys else buffers.ReplayBuffer
            self.twin = kind(400, self.observation_space, self.action_space, "cpu", self.n_envs)
        self.twin.add(*step)


@pytest.mark.parametrize(
    ("algorithm", "policy", "make", "options"),
    [
        (sb3.DQN, "MlpPolicy", lambda: stacked("grey"), {"optimize_memory_usage": True}),
        (sb3.SAC, "MlpPolicy", lambda: vec_env.VecNormalize(noise(VECTOR, VECTOR, n=2)), {}),
        (sb3.TD3, "MultiInputPolicy", lambda: noise(spaces.Dict(a=VECTOR), VECTOR, n=2), {}),
    ],
)
@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.slow
def test_off_policy_algorithms_train_save_load_and_go_on(
    algorithm, policy, make, options, tmp_path
):
    options = options | {"buffer_size": 400, "learning_starts": 60, "batch_size": 8}
    first, model = (
        small(algorithm, policy, make(), replay_buffer_class=Both, **options).learn(80)
        for _ in range(2)
    )
    assert_same(weights(model), weights(first))
    assert model._n_updates
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model = algorithm.load(tmp_path / "model", make())
    assert (type(model.replay_buffer), model.replay_buffer.nbytes) == (Both, 0)
    model.load_replay_buffer(tmp_path / "buffer")
    buffer, env = model.learn(80).replay_buffer, model.get_vec_normalize_env()
    assert buffer.size() == 80
    assert_same(every_row(buffer, env), every_row(buffer.twin, env))


@pytest.mark.slow
def test_sac_trains_on_n_step_returns():
    options = {"replay_buffer_class": ours.ReplayBuffer, "learning_starts": 30}
    models = [
        small(sb3.SAC, "MlpPolicy", "Pendulum-v1", replay_buffer_kwargs=kwargs, **options).learn(35)
        for kwargs in ({"n_steps": 1, "gamma": 0.99}, {"n_steps": 3, "gamma": 0.99})
    ]
    assert models[1].replay_buffer.sample(99).discounts.min() == pytest.approx(0.99**3)
    with pytest.raises(AssertionError):
        assert_same(*map(weights, models))


class Bonus(callbacks.BaseCallback):
    """Changes the arrays in both ways that intrinsic rewards do."""

    def _on_step(self):
        self.model.rollout_buffer.rewards[0] += 1
        return True

    def _on_rollout_end(self):
        buffer = self.model.rollout_buffer
        buffer.advantages += buffer.rewards
        buffer.returns = np.asfortranarray(buffer.returns + 1)


class Rounding(buffers.RolloutBuffer):
    """Keeps observations in their space's dtype, as SB3 itself does from 2.7.1."""

    def reset(self):
        super().reset()
        self.observations = self.observations.astype(self.observation_space.dtype)


def in_float32(tree):
    return tree_map_only(torch.Tensor, torch.Tensor.float, tree)


@pytest.mark.parametrize(
    ("obs", "action"),
    [
        *SPACES[:4],
        (spaces.Dict(a=VECTOR, b=CHOICE), VECTOR),
        (spaces.Box(-9, 9, (3,), np.float16), CHOICE),
    ],
)
@pytest.mark.parametrize("algorithm", [sb3.PPO, sb3.A2C])
@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
@pytest.mark.slow
def test_on_policy_algorithms_reach_the_same_weights(algorithm, obs, action, tmp_path):
    is_dict = isinstance(obs, spaces.Dict)
    policy = "MultiInputPolicy" if is_dict else "MlpPolicy"
    options = {"n_steps": 12, "gae_lambda": 0.9}
    options |= {"batch_size": 16, "n_epochs": 2} if algorithm is sb3.PPO else {}
    results, only_float32 = [], sb3.__version__ == "2.7.0"
    theirs = Rounding if only_float32 and obs.dtype == np.float16 else None
    for kind in (ours.DictRolloutBuffer if is_dict else ours.RolloutBuffer, theirs):
        envs = noise(obs, action)
        envs = vec_env.VecNormalize(envs) if isinstance(obs, spaces.Box) else envs
        small(algorithm, policy, envs, rollout_buffer_class=kind, **options).learn(72).save(
            tmp_path / "m"
        )
        model = algorithm.load(tmp_path / "m", envs).learn(36, Bonus())
        assert isinstance(model.rollout_buffer, ours.RolloutBuffer) == (kind is not theirs)
        results.append((weights(model), list(model.rollout_buffer.get(10))))
    assert_same(*(in_float32(results) if only_float32 else results))


def test_fractions_for_an_integer_space_get_advice_that_an_sb3_user_can_follow():
    counts = spaces.Box(0, 50, (3,), np.int64)
    envs = vec_env.VecNormalize(noise(counts))
    with pytest.raises(DTypeError, match=r"obs: .* space a dtype .* VecNormalize"):
        small(sb3.A2C, "MlpPolicy", envs, rollout_buffer_class=ours.RolloutBuffer).learn(15)
    half = np.full((1, 3), 0.5)
    with pytest.raises(DTypeError, match="space a dtype") as caught:
        ours.ReplayBuffer(8, counts, CHOICE).add(half, half, [0], [0.0], [False], [{}])
    assert "lossy" not in str(caught.value)


def test_a_rollout_refuses_what_does_not_fit_or_is_out_of_turn():
    buffer = copy.deepcopy(ours.RolloutBuffer(1, IMAGE, CHOICE, "cpu"))
    rest = [3], [2.0], [True], torch.zeros(1, 1), torch.tensor(0.0)
    with pytest.raises(DTypeError, match="obs"):
        buffer.add(np.full((1, *IMAGE.shape), 0.7), *rest)
    with pytest.raises(ValueError, match="0 of its 1"):
        next(buffer.get())
    buffer.add(np.ones((1, *IMAGE.shape), int), *rest)
    with pytest.raises(ValueError, match="full"):
        buffer.add(np.ones((1, *IMAGE.shape), int), *rest)
    buffer.compute_returns_and_advantage(torch.tensor([[np.nan]]), np.array([True]))
    assert next(buffer.get()).returns.item() == 2
    buffer.returns = np.zeros(3)
    with pytest.raises(ShapeError, match="returns"):
        next(buffer.get())
    kept = buffer.rewards
    buffer.reset()
    assert (kept.item(), buffer.rewards.item()) == (2, 0)


@pytest.mark.parametrize(("obs", "action"), [*SPACES, (spaces.Tuple([IMAGE, CHOICE]), CHOICE)])
@pytest.mark.usefixtures("no_leaks")
def test_the_vec_env_steps_as_sb3s_does(obs, action):
    histories = []
    for kind in (functools.partial(ours.VecEnv, num_workers=2), vec_env.DummyVecEnv):
        envs, history = noise(obs, copy.deepcopy(action), kind=kind), []
        envs.set_options([{"level": 1}, {}, {"level": 3}])
        for step in range(60):
            actions = np.stack([envs.action_space.sample() for _ in range(3)])
            result = envs.step(actions) if step % 30 else envs.reset()
            history.append((result, list(envs.reset_infos)))
        assert (envs.observation_space, envs.action_space) == (obs, action)
        histories.append(history)
        envs.close()
    assert_same(*histories)


@pytest.mark.parametrize(("obs", "action"), [SPACES[0], SPACES[3], (VECTOR, VECTOR)])
@pytest.mark.slow
def test_ppo_reaches_the_same_weights_on_either_vec_env(obs, action):
    results = []
    for kind in (ours.VecEnv, None):
        envs = make_vec_env(lambda: Noise(obs, action), 3, vec_env_cls=kind)
        model = small(sb3.PPO, "MlpPolicy", envs, n_steps=12, batch_size=36, n_epochs=1).learn(72)
        results.append((weights(model), [episode["r"] for episode in model.ep_info_buffer]))
        envs.close()
    assert_same(*results)


@pytest.mark.usefixtures("no_leaks")
def test_the_vec_env_reaches_chosen_envs():
    envs = ours.VecEnv([lambda: Monitor(small_envs.Robot())] * 3, num_workers=2)
    envs.reset()
    assert (envs.has_attr("gain"), envs.has_attr("absent")) == (True, False)
    with pytest.raises(AttributeError, match="absent"):
        envs.get_attr("absent")
    envs.env_method("set_wrapper_attr", "gain", 5, indices=np.int64(2))
    assert envs.env_method("scaled", 2, by=3, indices=[-1, 0, 2]) == [30, 6, 30]
    envs.set_attr("notes", [])
    envs.set_attr("notes", [7], indices=0)
    assert envs.get_attr("notes") == [[7], [], []]
    assert callable(envs.get_attr("scaled", 0)[0])
    assert envs.env_is_wrapped(Monitor, [1]) == [True]
    assert envs.env_is_wrapped(gymnasium.wrappers.TimeLimit) == [False] * 3
    assert envs.render().shape == (800, 800, 3)
    with pytest.raises(IndexError):
        envs.get_attr("gain", 3)
    envs.close()


@pytest.mark.usefixtures("no_leaks")
def test_the_vec_env_keeps_a_last_observation_that_the_env_overwrites():
    envs = ours.VecEnv([functools.partial(small_envs.Counter, length=1)])
    envs.reset()
    obs, _, _, (info,) = envs.step(np.array([0]))
    assert (info["terminal_observation"]["deep"]["count"][0], obs["deep"]["count"][0, 0]) == (1, 0)
    with pytest.raises(DTypeError, match="action"):
        envs.step(np.array([0.5]))
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="rgb_array"):
        envs.get_images()
    envs.close()


@pytest.mark.usefixtures("no_leaks")
def test_the_vec_env_refuses_envs_that_are_one_or_do_not_match():
    env = Noise()
    with pytest.raises(ValueError, match="same env"):
        ours.VecEnv([lambda: env] * 2, num_workers=1)
    with pytest.raises(ValueError, match="env 1"):
        ours.VecEnv([Noise, lambda: Noise(IMAGE)])


@pytest.mark.parametrize(("action", "n"), [(spaces.Box(0, 1, (1,)), 2), (VECTOR, 1), (CHOICE, 1)])
def test_the_vec_env_takes_bare_actions_and_drops_unknown_keys(action, n):
    class Hinting(Noise):
        def observe(self):
            return super().observe() | {"hint": "go"}

        def step(self, action):
            assert action in self.action_space
            return super().step(action)

    envs = ours.VecEnv([lambda: Hinting(MIXED, action, end=1)] * n, num_workers=0)
    first = envs.reset()
    obs, _, _, infos = envs.step(action.sample() if n == 1 else np.ones(n, np.float32))
    assert first.keys() == obs.keys() == infos[0]["terminal_observation"].keys() == MIXED.keys()


@pytest.mark.parametrize("space", [spaces.Text(4), spaces.Sequence(VECTOR)])
def test_a_space_that_sb3_cannot_take_gets_advice_that_its_user_can_follow(space):
    for make in (
        lambda: noise(spaces.Dict(a=space), kind=functools.partial(ours.VecEnv, num_workers=0)),
        lambda: ours.ReplayBuffer(8, spaces.Dict(a=space), CHOICE),
    ):
        with pytest.raises(StructureError, match=r"obs/a: .* Wrap the env") as caught:
            make()
        assert "Padded" not in str(caught.value)


def test_whole_floats_fill_spaces_of_integers():
    board = spaces.Box(0, 1, (2,), np.int64)
    space = spaces.Dict(board=board, mode=CHOICE, bits=spaces.MultiBinary(2))
    obs = {"board": np.float32([0, 1]), "mode": 3.0, "bits": np.array([1.0, 0.0])}
    env = Noise(space, still=9)
    env.obs = obs
    rows = {key: np.array([value]) for key, value in obs.items()}
    replay, rollout = ours.ReplayBuffer(1, space, CHOICE), ours.RolloutBuffer(1, space, CHOICE)
    replay.add(rows, rows, [2.0], [0.0], [0.0], [{}])
    rollout.add(rows, [2.0], [0.0], [1.0], torch.ones(1), torch.ones(1))
    first = ours.VecEnv([lambda: env], num_workers=0).reset()
    for found in (first, replay.observations, rollout.observations):
        for key, value in obs.items():
            assert_same(np.ravel(found[key]), np.ravel(value).astype(space[key].dtype))


def test_adding_to_a_shallow_copy_leaves_the_n_step_rewards_as_they_were():
    space = spaces.Box(0, 9, (1,))
    buffer = ours.ReplayBuffer(4, space, space, "cpu", n_steps=2, gamma=0.5)

    def add(target, steps):
        for t in steps:
            target.add([[t]], [[t + 1]], [[0]], [t], [False], [{}])

    add(buffer, range(4))
    add(other := copy.copy(buffer), range(4, 8))
    assert buffer.rewards[:, 0].tolist() == [0, 1, 2, 3]
    assert other.rewards[:, 0].tolist() == [4, 5, 6, 7]
