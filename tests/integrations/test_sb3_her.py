"""The hindsight buffer, against SB3's own on the same episodes and inside its algorithms."""

import collections
import copy
import functools
import pickle
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from obsbuf import DTypeError, ShapeError, StructureError
from tests.released import pickles

sb3 = pytest.importorskip("stable_baselines3")

from stable_baselines3.common import vec_env  # noqa: E402
from stable_baselines3.common.envs import BitFlippingEnv  # noqa: E402
from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402
from stable_baselines3.common.monitor import Monitor  # noqa: E402

from obsbuf.integrations import sb3 as ours  # noqa: E402
from tests.integrations.test_sb3 import ARRAYS, arrays, assert_same, play, small  # noqa: E402

STRATEGIES = ["future", "final", "episode"]
NUMBER = spaces.Box(-1e6, 1e6, (1,))


class Counter(gymnasium.Env):
    """No observation comes twice, so a row shows its step and its goal's."""

    action_space = spaces.Discrete(3)

    def __init__(self, start=0, longest=5, achieved=NUMBER):
        self.observation_space = spaces.Dict(
            observation=NUMBER, achieved_goal=achieved, desired_goal=NUMBER
        )
        self.count, self.longest, self.rng = start, longest, np.random.default_rng(start)

    def observe(self):
        self.count += 1
        values = {"observation": self.count, "achieved_goal": self.count, "desired_goal": self.goal}
        parts = self.observation_space.items()
        return {key: np.full(part.shape, values[key], part.dtype) for key, part in parts}

    def reset(self, *, seed=None, options=None):
        self.goal, self.left = -1 - self.count, self.rng.integers(1, self.longest + 1)
        return self.observe(), {}

    def step(self, action):
        self.left -= 1
        ends = [not self.left and self.count % 2 == parity for parity in (0, 1)]
        return self.observe(), 0.5 * action, *ends, {"bonus": self.count, "seen": []}

    def compute_reward(self, achieved, desired, infos):
        bonus = [info.get("bonus", 0) / 8 + len(info.get("seen", ())) for info in infos]
        for info in infos:
            info.setdefault("seen", []).append(None)  # which must reach no later call
        return (2.0 * achieved - desired).sum(-1) + np.array(bonus)


def counters(n=2, **options):
    envs = vec_env.DummyVecEnv([functools.partial(Counter, 1000 * i, **options) for i in range(n)])
    envs.action_space.seed(0)
    return envs


def make(envs, size=24, kind=None, **options):
    shared = envs.observation_space, envs.action_space, envs, options.pop("device", "cpu")
    return (kind or ours.HerReplayBuffer)(size, *shared, envs.num_envs, **options)


def filled(envs, steps, size=24, **options):
    pair = [make(envs, size, kind, **options) for kind in (None, sb3.HerReplayBuffer)]
    for step in play(envs, steps):
        for buffer in pair:
            buffer.add(*step)
    return pair


def columns_of(batch):
    keys = sorted(batch.observations)
    obs = [part[key] for part in (batch.observations, batch.next_observations) for key in keys]
    return [*obs, batch.actions, batch.dones, batch.rewards]


def counted(batch, rows):
    """How often each row comes. Adding 0 makes the two zeros of floats one."""
    columns = [column[rows].cpu().flatten(1).float() for column in columns_of(batch)]
    return collections.Counter(row.tobytes() for row in (torch.cat(columns, 1) + 0).numpy())


def assert_alike(mine, theirs, size=6000, env=None):
    """Both give the same real rows and the same relabelled ones, about equally often."""
    np.random.seed(0)
    found, expected = mine.sample(size, env), theirs.sample(size, env)
    assert type(found) is type(expected)
    assert found.discounts is expected.discounts is None
    for a, b in zip(columns_of(found), columns_of(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
    real = size - int(theirs.her_ratio * size)
    for rows in (slice(real), slice(real, None)):
        a, b = counted(found, rows), counted(expected, rows)
        assert a.keys() == b.keys()
        chi_square = sum((a[row] - b[row]) ** 2 / (a[row] + b[row]) for row in a)
        assert chi_square <= len(a) + 6 * len(a) ** 0.5 + 6


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("n_envs", [1, 3])
def test_samples_are_sb3s_after_every_step_and_through_eviction(strategy, n_envs):
    envs = counters(n_envs)
    mine, theirs = filled(envs, 0, 11 * n_envs, goal_selection_strategy=strategy)
    for step in play(envs, 40):
        mine.add(*step)
        theirs.add(*step)
        assert (mine.pos, mine.full, mine.size()) == (theirs.pos, theirs.full, theirs.size())
        assert_same(np.array(mine.ep_length), theirs.ep_length)
        assert_same(mine.ep_start[theirs.ep_length > 0], theirs.ep_start[theirs.ep_length > 0])
        if theirs.ep_length.any():
            assert_alike(mine, theirs, 4000)
        else:
            with pytest.raises(RuntimeError, match="before the end of the first episode"):
                mine.sample(1)


@pytest.mark.parametrize(
    "options",
    [
        {"handle_timeout_termination": False},
        {"copy_info_dict": True},
        {"n_sampled_goal": 1, "goal_selection_strategy": sb3.her.GoalSelectionStrategy.EPISODE},
        {"n_sampled_goal": 2.5, "goal_selection_strategy": "Final"},
    ],
    ids=str,
)
@pytest.mark.parametrize("steps", [20, 100])
def test_options_mean_what_they_do_in_sb3(options, steps):
    assert_alike(*filled(counters(), steps, 80, **options), 30_000)


@pytest.mark.parametrize("handles", [True, False])
@pytest.mark.filterwarnings("ignore:.*The last trajectory")
def test_the_arrays_read_as_sb3s_after_episodes_are_truncated(handles):
    options = {"handle_timeout_termination": handles, "copy_info_dict": True}
    pair = filled(envs := counters(4, longest=9), 7, 48, **options)
    assert not pair[1].dones[6].all()
    for buffer in pair:
        buffer.truncate_last_trajectory()
    for step in play(envs, 3):
        for buffer in pair:
            buffer.add(*step)
    mine, theirs = copy.deepcopy(pair)
    names = *ARRAYS, "ep_start", "ep_length"
    assert_same(arrays(mine, names), arrays(theirs, names))
    assert_same(mine.infos.tolist(), theirs.infos.tolist())
    with pytest.raises(TypeError, match="read-only"):
        mine.infos[0, 0]["bonus"] = 1


@pytest.mark.parametrize("size", [1, 2, 5, 256])
@pytest.mark.parametrize("n_sampled_goal", [0, 1, 4])
def test_the_last_rows_are_relabelled_and_as_many_as_in_sb3(size, n_sampled_goal):
    pair = filled(counters(), 20, n_sampled_goal=n_sampled_goal)
    assert_same(*(each.sample(size).observations["desired_goal"] > 0 for each in pair))


def test_vec_normalize_applies_after_the_new_rewards_are_computed():
    envs = counters()
    normalizer = vec_env.VecNormalize(
        counters(), clip_reward=1e6, norm_obs_keys=["observation", "desired_goal"]
    )
    list(play(normalizer, 20))
    assert_alike(*filled(envs, 30), env=normalizer)


@pytest.mark.parametrize("options", [{}, {"continuous": True}, {"discrete_obs_space": True}])
def test_bit_flipping_gives_sb3s_shapes_and_values(options):
    envs = vec_env.DummyVecEnv([lambda: BitFlippingEnv(3, **options)])
    assert_alike(*filled(envs, 20, 9))


def test_stacked_images_and_goals_of_another_dtype_come_as_in_sb3():
    images = vec_env.DummyVecEnv([lambda: BitFlippingEnv(3, image_obs_space=True, max_steps=4)])
    stacks = vec_env.VecFrameStack(images, 2)
    assert_alike(*filled(stacks, 70, 40, goal_selection_strategy="final", n_sampled_goal=1), 1600)
    assert_alike(*filled(counters(achieved=spaces.Box(0, 1e6, (1,), np.float64)), 20))


def test_a_seed_repeats_a_sample_and_a_sample_is_the_callers():
    mine, _ = filled(counters(), 30)
    np.random.seed(1)
    first = mine.sample(64)
    kept = copy.deepcopy(first)
    for column in columns_of(mine.sample(64)):
        column.fill_(7)
    np.random.seed(1)
    assert_same(columns_of(mine.sample(64)), columns_of(kept))
    assert_same(columns_of(first), columns_of(kept))


def test_assigned_options_hold_from_the_next_sample():
    mine, _ = filled(counters(), 30)
    _, theirs = filled(counters(), 30, n_sampled_goal=1, goal_selection_strategy="final")
    mine.n_sampled_goal, mine.goal_selection_strategy = 1, "final"
    assert mine.goal_selection_strategy is theirs.goal_selection_strategy
    assert_alike(mine, theirs)
    mine.her_ratio = theirs.her_ratio = 0.25
    mine.copy_info_dict = True
    assert_alike(mine, theirs)


@pytest.mark.parametrize("handles_timeouts", [False, True])
@pytest.mark.parametrize("truncates", [False, True])
def test_a_pickle_goes_on_as_sb3s_does(truncates, handles_timeouts, recwarn):
    warnings.filterwarnings("always", ".*The last trajectory")
    envs = counters(3)
    steps = list(play(envs, 60))
    pair = filled(envs, 0, 120, handle_timeout_termination=handles_timeouts, copy_info_dict=True)
    for part in (steps[:11], steps[11:15], steps[15:]):
        for i, buffer in enumerate(pair):
            for step in part:
                buffer.add(*step)
            buffer = pickle.loads(pickle.dumps(buffer))
            assert buffer.env is None
            recwarn.clear()
            if truncates:
                buffer.truncate_last_trajectory()
                buffer = pickle.loads(pickle.dumps(buffer))
                buffer.truncate_last_trajectory()
            assert len(recwarn) == (truncates and not part[-1][4].all())
            buffer.set_env(envs)
            pair[i] = buffer
        assert_alike(*pair, 30_000)
    assert not pickles.private(pickles.loaded(pickle.dumps(pair[0]))[1])


def test_a_goal_never_comes_from_beyond_a_reset_that_had_no_flag():
    envs = counters(1, longest=1000)
    mine = make(envs)
    for _ in range(2):
        for step in play(envs, 3):
            mine.add(*step)
    batch = mine.sample(500)
    assert batch.observations["observation"].unique().tolist() == [1, 2, 3]
    assert batch.observations["desired_goal"].unique().tolist() == [-1, 2, 3, 4]


def test_an_episode_longer_than_the_buffer_is_never_sampled():
    envs = counters(1, longest=1000)
    mine = make(envs, 4)
    for *step, _, infos in (steps := list(play(envs, 6))):
        mine.add(*step, [infos is steps[-1][-1]], infos)
    with pytest.raises(RuntimeError, match="buffer_size"):
        mine.sample(1)


def test_an_empty_buffer_takes_no_memory_and_cannot_be_sampled():
    used, _ = filled(counters(), 20, copy_info_dict=True)
    used.sample(1)
    used.reset()
    for buffer in (used, pickle.loads(pickle.dumps(make(counters(), 10**12)))):
        buffer.truncate_last_trajectory()
        assert buffer.nbytes == buffer.size() == 0
        with pytest.raises(RuntimeError, match="learning_starts"):
            buffer.sample(1)


@pytest.mark.parametrize(
    ("place", "value", "error"),
    [(2, [0.5, 0.5], DTypeError), (3, [1.0], ShapeError), (5, [{}, None], StructureError)],
)
def test_a_refused_step_changes_nothing(place, value, error):
    mine, theirs = filled(envs := counters(), 30, copy_info_dict=True)
    step = list(next(play(envs, 1)))
    step[place] = value
    with pytest.raises(error):
        mine.add(*step)
    assert_alike(mine, theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"goal_selection_strategy": "last"},
        {"goal_selection_strategy": 0},
        {"n_sampled_goal": -1},
        {"n_sampled_goal": "4"},
        {"optimize_memory_usage": True},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}: expected"):
        make(counters(), **options)


def test_what_cannot_work_is_refused():
    for space in (NUMBER, spaces.Dict(achieved_goal=NUMBER)):
        with pytest.raises(StructureError, match="achieved_goal and desired_goal"):
            ours.HerReplayBuffer(8, space, NUMBER, None)
    with pytest.raises(ShapeError, match="obs/achieved_goal"):
        make(counters(achieved=spaces.Box(0, 1, (2,))))
    with pytest.raises(TypeError, match="Own overrides _sample_goals"):
        make(counters(), kind=type("Own", (ours.HerReplayBuffer,), {"_sample_goals": print}))
    mine, _ = filled(envs := counters(), 20)
    with pytest.raises(ValueError, match="already initialized"):
        mine.set_env(envs)
    with pytest.raises(RuntimeError, match=r"set_env\(env\)"):
        copy.deepcopy(mine).sample(8)
    envs.envs[0].compute_reward = lambda *_: -1.0
    with pytest.raises(ShapeError, match=r"compute_reward: expected shape \(8,\), found \(\)"):
        mine.sample(10)


@pytest.mark.parametrize("algorithm", ["DQN", "SAC"])
def test_an_algorithm_trains_saves_and_resumes(algorithm, tmp_path):
    algorithm, is_continuous = getattr(sb3, algorithm), algorithm == "SAC"
    envs = vec_env.DummyVecEnv([lambda: BitFlippingEnv(9, is_continuous)] * 2)
    options = {"replay_buffer_class": ours.HerReplayBuffer, "learning_starts": 30}
    model = small(algorithm, "MultiInputPolicy", envs, buffer_size=100, **options).learn(48)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = algorithm.load(tmp_path / "model", envs, device="cpu")
    with pytest.warns(UserWarning, match="last trajectory"):
        loaded.load_replay_buffer(tmp_path / "buffer")
    assert type(loaded.replay_buffer) is ours.HerReplayBuffer
    assert loaded.learn(16, reset_num_timesteps=False).replay_buffer.size() == 32


@pytest.mark.slow
@pytest.mark.parametrize(("n_sampled_goal", "learns"), [(4, True), (0, False)])
def test_dqn_learns_to_flip_bits_only_with_hindsight(n_sampled_goal, learns):
    env = Monitor(BitFlippingEnv(12))
    options = {"replay_buffer_kwargs": {"n_sampled_goal": n_sampled_goal}, "learning_rate": 2e-3}
    options |= {"replay_buffer_class": ours.HerReplayBuffer, "buffer_size": 10_000, "gamma": 0.9}
    options |= {"target_update_interval": 200, "batch_size": 128, "seed": 0, "device": "cpu"}
    model = sb3.DQN("MultiInputPolicy", env, **options).learn(8000)
    _, lengths = evaluate_policy(model, env, 50, return_episode_rewards=True)
    solved = np.mean(np.array(lengths) < 12)
    assert solved > 0.7 if learns else solved < 0.3


def test_adding_to_a_shallow_copy_leaves_the_infos_as_they_were():
    mine, theirs = filled(counters(), 12, copy_info_dict=True)
    other = copy.copy(mine)
    for step in play(counters(), 5):
        other.add(*step[:-1], [info | {"bonus": -1} for info in step[-1]])
    assert [i["bonus"] for i in mine.infos.flat] == [i["bonus"] for i in theirs.infos.flat]
