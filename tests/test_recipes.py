"""Runs the code of docs/recipes.md, and compares each batch with its agent's rules in plain NumPy.

The page's toy data is replaced by uneven episodes whose observations name their env and step, so
a row says where it came from. The buffers are small enough to have evicted most of them.
"""

import contextlib
import functools
import importlib.util
import io
import itertools
import re
from collections import Counter
from typing import NamedTuple

import h5py
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from obsbuf import Demos, Field, Mixture, Prioritized, ReplayBuffer
from tests.support import ROOT, run_script

ENVS, STEPS, KEPT = 4, 500, 70  # the last two count the steps of one env
LENGTHS = [1, 2, 3, 7, 8, 9, 16, 17, 30]
RECIPES = {
    section.partition("\n")[0]: re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    for section in (ROOT / "docs/recipes.md").read_text("utf-8").split("\n## ")[1:]
}


class Step(NamedTuple):
    obs: tuple
    action: tuple
    reward: float
    next_obs: tuple
    terminated: bool
    truncated: bool


def make_episodes(env, lengths):
    """Ends alternate between termination and a time limit."""
    serials, episodes = itertools.count(), []
    for number, length in enumerate(lengths):
        episodes.append([])
        for t, serial in zip(range(length), serials, strict=False):
            is_last, reward = t == length - 1, 1 + (5 * serial + env) % 13 / 8
            obs, next_obs = (env, serial, 0), (env, serial + 1, int(is_last))
            flags = is_last and number % 2 == 0, is_last and number % 2 == 1
            episodes[-1].append(Step(obs, (env, serial, 2), reward, next_obs, *flags))
    return episodes


PLAYED = [make_episodes(e, np.random.default_rng(e).choice(LENGTHS, 100)) for e in range(ENVS)]
LANES = [list(itertools.chain(*episodes))[:STEPS] for episodes in PLAYED]
STORED = [
    stored
    for episode in itertools.chain(*PLAYED)
    if (stored := [step for step in episode if STEPS - KEPT <= step.obs[1] < STEPS])
]
SHOWN = make_episodes(9, [1, 7, 8, 9, 16, 110, 3])  # the demonstrations


def columns(steps):
    return Step(*map(np.array, zip(*steps, strict=True)))


def onwards(episodes):
    """For each step's observation, the steps from that one to its episode's last."""
    return {step.obs: episode[t:] for episode in episodes for t, step in enumerate(episode)}


def keys(obs):
    return list(map(tuple, obs.tolist()))


def play():
    return map(columns, zip(*LANES, strict=True))


def assert_drawn_in_proportion(counts, shares):
    """Exactly those were drawn, and chi-squared is within five deviations of its mean."""
    assert counts.keys() == shares.keys()
    expected = np.array(list(shares.values())) / sum(shares.values()) * counts.total()
    chi_squared = (([counts[key] for key in shares] - expected) ** 2 / expected).sum()
    assert chi_squared < len(shares) + 5 * (2 * len(shares)) ** 0.5


def assert_drawn_evenly(counts, expected):
    assert_drawn_in_proportion(counts, dict.fromkeys(expected, 1))


class Recipe:
    """A section's first block has run, if it has two. Its variables are attributes."""

    def __init__(self, title, **names):
        torch.manual_seed(0)
        vector = Field("3", "float32")
        spaces = {"obs": vector, "action": vector, "num_envs": ENVS}
        buffer = ReplayBuffer(KEPT * ENVS, **spaces, seed=1)
        for step in play():
            buffer.add(*step)
        vars(self).update(np=np, torch=torch, Prioritized=Prioritized, rng=np.random.default_rng(0))
        vars(self).update(ReplayBuffer=functools.partial(ReplayBuffer, seed=0), Mixture=Mixture)
        vars(self).update(CAPACITY=KEPT * ENVS, ENVS=ENVS, vector=vector, spaces=spaces)
        vars(self).update({"buffer": buffer, "play": play} | names)
        *collecting, self.update = (compile(code, title, "exec") for code in RECIPES[title])
        for code in collecting:
            exec(code, vars(self))

    def run(self):
        with contextlib.redirect_stdout(io.StringIO()):
            exec(self.update, vars(self))


@pytest.fixture
def demos(tmp_path):
    with h5py.File(tmp_path / "trajectory.h5", "w") as file:
        for number, episode in enumerate(SHOWN):
            group, steps = file.create_group(f"traj_{number}"), columns(episode)
            group["obs"] = np.float32([*steps.obs, steps.next_obs[-1]])
            group["actions"], group["rewards"] = np.float32(steps.action), np.float32(steps.reward)
            group["terminated"], group["truncated"] = steps.terminated, steps.truncated
    with Demos.open(tmp_path / "trajectory.h5", seed=0) as opened:
        yield opened


def test_diffusion_policy_has_each_padded_window_once(demos):
    expected = []
    for steps in map(columns, SHOWN):
        obs, action = (np.pad(part, [(1, 7), (0, 0)], "edge") for part in (steps.obs, steps.action))
        for start in range(len(action) - 15):
            expected.append((keys(obs[start : start + 2]), keys(action[start : start + 16])))

    (recipe := Recipe("Diffusion Policy", demos=demos)).run()
    epoch = torch.utils.data.DataLoader(recipe.windows, batch_size=64, shuffle=True)
    rows = [row for batch in epoch for row in zip(batch["obs"], batch["action"], strict=True)]
    assert sorted((keys(obs), keys(action)) for obs, action in rows) == sorted(expected)


def test_act_has_the_actions_from_any_step_on(demos):
    recipe, counts, rest = Recipe("ACT", demos=demos), Counter(), onwards(SHOWN)
    earlier = {s.obs: episode[max(t - 1, 0) :] for episode in SHOWN for t, s in enumerate(episode)}
    for _ in range(250):
        recipe.run()
        counts.update(drawn := keys(recipe.obs))
        real = recipe.real_robot.action, ~recipe.real_robot.mask["action"], earlier
        for actions, is_pad, source in [(recipe.actions, recipe.is_pad, rest), real]:
            for row, key in enumerate(drawn):
                expected = [step.action for step in source[key][:100]]
                assert keys(actions[row, : len(expected)]) == expected
                assert_array_equal(is_pad[row], np.arange(100) >= len(expected))
    assert_drawn_evenly(counts, rest)


def test_td_mpc2_has_every_slice_of_three_steps_with_time_first():
    slices = {key: columns(rest[:3]) for key, rest in onwards(STORED).items() if len(rest) >= 3}
    recipe, counts = Recipe("TD-MPC2"), Counter()
    for _ in range(20):
        recipe.run()
        counts.update(drawn := keys(recipe.obs[0]))
        steps = Step(*(part.swapaxes(0, 1) for part in columns(slices[key] for key in drawn)))
        assert_array_equal(recipe.obs, [*steps.obs, steps.next_obs[-1]])
        assert_array_equal(recipe.action, steps.action)
        assert_array_equal(recipe.reward, steps.reward[..., None])
        assert_array_equal(recipe.terminated, steps.terminated[..., None])
    assert_drawn_evenly(counts, slices)


@pytest.mark.parametrize(
    ("updates", "n", "gamma"),
    [(0, 10, 0.97), (5_000, 5, 1 - (0.03 * 0.003) ** 0.5), (10_000, 3, 0.997), (30_000, 3, 0.997)],
)
def test_bbf_has_an_annealed_return_and_the_next_five_states(updates, n, gamma):
    recipe, rest = Recipe("BBF"), onwards(STORED)
    returns = {
        key: sum(gamma**k * step.reward for k, step in enumerate(steps[:n]))
        for key, steps in rest.items()
    }
    recipe.updates_since_reset = updates
    for _ in range(50):
        recipe.run()
        batch = recipe.batch
        for row, key in enumerate(keys(batch.obs[:, 0])):
            summed, ahead = rest[key][:n], rest[key][1:6]
            discount = 0 if summed[-1].terminated else gamma ** len(summed)
            assert_allclose(batch.reward[row], returns[key], rtol=1e-5)
            assert_allclose(batch.discount[row], discount, rtol=1e-5)
            assert tuple(batch.next_obs[row].tolist()) == summed[-1].next_obs
            assert_array_equal(recipe.is_valid[row], np.arange(5) < len(ahead))
            assert keys(recipe.future[row, : len(ahead)]) == [step.obs for step in ahead]
            actions = [step.action for step in rest[key][:5]]
            assert keys(batch.action[row, : len(actions)]) == actions


def test_bbf_draws_any_step_by_the_root_of_its_loss():
    recipe, counts = Recipe("BBF"), Counter()
    roots = {}  # of the steps that have had a loss
    for _ in range(600):
        recipe.run()
        drawn = keys(recipe.batch.obs[:, 0])
        if len(roots) == KEPT * ENVS:
            counts.update(drawn)
            weights = np.array([roots[key] for key in drawn]) ** -0.5
            assert_allclose(recipe.batch.weight, weights / weights.max(), rtol=1e-4)
        roots.update(zip(drawn, recipe.loss.sqrt().tolist(), strict=True))
    assert roots.keys() == onwards(STORED).keys()
    assert_drawn_in_proportion(counts, roots)


def test_r2d2_draws_only_its_overlapping_sequences_by_their_priorities():
    recipe, counts = Recipe("R2D2", CAPACITY=450 * ENVS), Counter()  # the first start is evicted
    starts = [(lane, t) for lane in LANES for t in (100, 200, 300)]
    runs = {lane[t].obs: columns(lane[t : t + 141]) for lane, t in starts}
    firsts = {episode[0].obs for episode in itertools.chain(*PLAYED)}
    masses = dict.fromkeys(runs, 1.0)
    for _ in range(20):
        recipe.run()
        counts.update(drawn := keys((batch := recipe.batch).obs[:, 0]))
        steps = columns(runs[key] for key in drawn)
        for name in ("obs", "action", "reward"):
            assert_array_equal(getattr(batch, name), getattr(steps, name))
        assert_array_equal(batch.discount == 0, steps.terminated)
        assert_array_equal(batch.first, [[key in firsts for key in keys(o)] for o in steps.obs])
        assert_array_equal(recipe.state, -steps.obs[:, 0])
        weights = np.array([masses[key] for key in drawn]) ** -0.6
        assert_allclose(recipe.weight, weights / weights.max(), rtol=1e-5)
        for key, errors in zip(drawn, steps.reward[:, 40:140], strict=True):
            masses[key] = (0.9 * errors.max() + 0.1 * errors.mean()) ** 0.9
    assert_drawn_in_proportion(counts, masses)


def test_dreamer_has_a_row_for_each_observation_and_reads_what_it_wrote_back():
    lanes = []  # of rows: obs, the action before it, reward, is_first, is_terminal
    for lane in LANES:
        rows, is_first = [], True
        for step in lane:
            if is_first:
                rows.append((step.obs, (0, 0, 0), 0, True, False))
            rows.append((step.next_obs, step.action, step.reward, False, step.terminated))
            is_first = step.terminated or step.truncated
        lanes.append(rows[-100:])
    runs = {rows[t][0]: rows[t + 1 : t + 65] for rows in lanes for t in range(100 - 64)}
    latents = {row[0]: -np.float32(row[0]) for rows in lanes for row in rows}

    recipe, counts = Recipe("DreamerV3", CAPACITY=100 * ENVS), Counter()
    for _ in range(100):
        recipe.run()
        counts.update(drawn := keys(recipe.batch.next_obs[:, 0]))
        assert_array_equal(recipe.carry, [latents[key] for key in drawn])
        found = recipe.obs, recipe.previous_action, recipe.reward
        found += recipe.is_first, recipe.is_terminal
        for number, key in enumerate(drawn):
            for part, expected in zip(found, zip(*runs[key], strict=True), strict=True):
                assert_array_equal(part[number], expected)
            written = (row[0] for row in runs[key])
            latents.update(zip(written, recipe.latents[number].numpy(), strict=True))
    assert_drawn_evenly(counts, runs)


def test_her_relabels_four_fifths_with_goals_from_the_step_itself_on():
    recipe, rest, counts = Recipe("HER"), onwards(STORED), Counter()
    for _ in range(400):
        recipe.run()
        batch = recipe.batch
        drawn, goals = keys(batch.obs["achieved_goal"]), batch.obs["desired_goal"].numpy()
        counts.update(zip(drawn[:204], keys(goals[:204]), strict=True))
        steps = columns(rest[key][0] for key in drawn)
        missed = (goals != steps.next_obs).any(1)
        assert_array_equal(batch.reward, [*-1.0 * missed[:204], *steps.reward[204:]])
        assert not goals[204:].any()
        assert_array_equal(batch.next_obs["desired_goal"], goals)
        assert_array_equal(batch.next_obs["achieved_goal"], steps.next_obs)
        assert_array_equal(batch.terminated, steps.terminated)
    pairs = {(key, s.next_obs): 1 / len(steps) for key, steps in rest.items() for s in steps}
    assert_drawn_in_proportion(counts, pairs)


def test_geometric_goals_are_the_step_a_later_one_or_any(demos):
    rest, shares = onwards(SHOWN), Counter()
    for key, steps in rest.items():
        shares[key, key] += 0.2
        shares.update({(key, other): 0.3 / len(rest) for other in rest})
        for distance in range(1, 2000):
            shares[key, steps[min(distance, len(steps) - 1)].obs] += 0.005 * 0.99 ** (distance - 1)

    def kind(key, goal):
        """The distance, and whether it is to the episode's last step."""
        return goal[1] - key[1], goal == rest[key][-1].obs

    recipe, counts, expected = Recipe("Geometric goals", demos=demos), Counter(), Counter()
    for _ in range(100):
        recipe.run()
        drawn, goals = keys(recipe.batch.obs), keys(recipe.goal)
        counts.update(map(kind, drawn, goals))
        assert_array_equal(recipe.later == recipe.batch.index, [len(rest[k]) == 1 for k in drawn])
        reached = (recipe.batch.obs == recipe.goal).all(1).numpy()
        assert_array_equal(recipe.reward, np.where(reached, 0, -1))
        assert_array_equal(recipe.bootstraps, ~reached)
    for pair, share in shares.items():
        expected[kind(*pair)] += share
    assert counts.keys() <= expected.keys()
    assert_drawn_in_proportion(Counter({key: counts[key] for key in expected}), expected)


def test_whole_episodes_are_those_that_ended_and_lost_no_step():
    whole = {e[0].obs: columns(e) for e in itertools.chain(*PLAYED) if e in STORED}
    assert 0 < len(whole) < len(STORED) - ENVS  # so some are running, and some partly evicted
    recipe, counts = Recipe("Whole episodes"), Counter()
    for _ in range(50):
        recipe.run()
        counts.update(drawn := keys(recipe.batch.obs[:, 0]))
        for row, steps in enumerate(whole[key] for key in drawn):
            assert_array_equal(recipe.batch.obs[row, recipe.valid[row]], steps.obs)
            assert_array_equal(recipe.batch.action[row, recipe.valid[row]], steps.action)
            assert recipe.lengths[row] == len(steps.obs)
            assert recipe.returns[row] == steps.reward.sum()
    assert_drawn_evenly(counts, whole)


def test_rlpd_alternates_offline_and_online_rows_in_every_minibatch(demos):
    offline, online = onwards(SHOWN), onwards(STORED)
    recipe, counts, rest = Recipe("RLPD", demos=demos), (Counter(), Counter()), offline | online
    for _ in range(2):
        recipe.run()
        assert [len(batch.obs) for batch in recipe.minibatches] == [256] * 20
        for batch in recipe.minibatches:
            steps = columns(rest[key][0] for key in keys(batch.obs))
            for name, expected in steps._asdict().items():
                assert_array_equal(getattr(batch, name), expected)
            assert_allclose(batch.discount, 0.99 * ~steps.terminated, rtol=1e-6)
            counts[0].update(keys(batch.obs[0::2]))
            counts[1].update(keys(batch.obs[1::2]))
    assert_drawn_evenly(counts[0], offline)
    assert_drawn_evenly(counts[1], online)


def check_the_jax_learner():
    recipe, rest = Recipe("A JAX learner"), onwards(STORED)
    masses = dict.fromkeys(rest, 1.0)
    for _ in range(3):
        recipe.params = params = np.float32([0.5, 0.01, -1])
        recipe.run()
        steps = columns(rest[key][0] for key in keys(recipe.batch.obs))
        weights = np.array([masses[key] for key in keys(steps.obs)]) ** -0.4
        weights /= weights.max()
        target = steps.reward + 0.99 * ~steps.terminated * (steps.next_obs @ params)
        errors = target - steps.obs @ params
        assert_allclose(recipe.errors, abs(errors), atol=1e-5)
        assert_allclose(recipe.params, params + 0.02 * (weights * errors) @ steps.obs / 256, 1e-3)
        masses.update(zip(keys(steps.obs), (abs(errors) + 1e-6) ** 0.6, strict=True))


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_the_jax_learner_takes_a_weighted_step_and_sets_priorities(tmp_path):
    """In another process, as JAX's threads would make later tests unsafe to fork."""
    source = """
        from tests.test_recipes import check_the_jax_learner

        check_the_jax_learner()
    """
    run_script(tmp_path, source, env={"JAX_PLATFORMS": "cpu"})
