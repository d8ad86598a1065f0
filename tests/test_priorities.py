import numpy as np
import pytest

from obsbuf import Field, Prioritized, ReplayBuffer, ShapeError
from tests import mutants

SERIAL = Field((), "int64")


def filled(capacity, steps, sampler, envs=1):
    """Also returns the index of each step, whose action is its place in that list."""
    options = {"num_envs": envs, "sampler": sampler, "device": None, "seed": 0}
    buffer = ReplayBuffer(capacity, obs=SERIAL, action=SERIAL, **options)
    add(buffer, range(steps // envs))
    return buffer, np.unique(buffer.sample(30 * steps).index)


def add(buffer, steps):
    envs = np.arange(buffer.num_envs)
    for t in steps:
        serials = t * len(envs) + envs
        buffer.add(serials, serials, envs, serials + len(envs), envs < 0, envs < 0)


def chi_square(serials, masses):
    expected = len(serials) * masses / masses.sum()
    return ((np.bincount(serials, minlength=len(masses)) - expected) ** 2 / expected).sum()


@pytest.mark.core
@pytest.mark.parametrize(("alpha", "eps"), [(0, 0), (0.6, 1e-6), (1, 0.5)])
def test_draws_and_weights_follow_the_priorities(alpha, eps):
    buffer, indices = filled(300, 90, Prioritized(alpha, 0.4, eps=eps), envs=3)
    priorities = np.random.default_rng(0).uniform(0.1, 10, 90)
    buffer.update_priorities(indices, priorities)
    masses = (priorities + eps) ** alpha
    for beta in (0.4, 1, 0):
        buffer.sampler.beta = beta
        batch = buffer.sample(200_000)
        assert 50 < chi_square(batch.action, masses) < 140  # 89 degrees, 0.05% each side
        weights = masses[batch.action] ** -beta
        np.testing.assert_allclose(batch.weight, weights / weights.max(), rtol=1e-5)


def test_sequences_are_drawn_by_their_first_step_even_if_the_newest_outweigh_all():
    buffer, indices = filled(20, 20, Prioritized(1, 1, eps=0))
    priorities = np.array([*range(1, 17), *[1e30] * 4])
    buffer.update_priorities(indices, priorities)
    batch = buffer.sample_sequences(50_000, 5)
    assert 3 < chi_square(batch.action[:, 0], priorities[:16]) < 40  # 15 degrees
    np.testing.assert_allclose(batch.weight, np.tile(1 / priorities[batch.action[:, :1]], 5), 1e-6)
    assert buffer.sample(100).action.min() == 16


def test_new_steps_get_the_largest_priority_and_of_repeats_the_last_counts():
    buffer, indices = filled(4, 2, Prioritized(1, 1, eps=0))
    buffer.update_priorities(indices[[0, 1, 0]], np.array([[100], [4], [2]]))
    add(buffer, [2])
    batch = buffer.sample(200)
    assert dict(zip(batch.action, batch.weight, strict=True)) == {0: 1, 1: 0.5, 2: 0.5}


@pytest.mark.parametrize("bad", [np.nan, -0.5, np.inf, 1e39])
def test_one_bad_priority_is_refused_with_all_of_its_call(bad):
    buffer, indices = filled(4, 4, Prioritized())
    with pytest.raises(ValueError, match=r"priorities: .* as item 3"):
        buffer.update_priorities(indices, [5, 6, 7, bad])
    assert set(buffer.sample(100).weight) == {1}


def test_other_mistakes_are_named():
    buffer, indices = filled(4, 4, Prioritized())
    with pytest.raises(ShapeError, match="one priority for each index"):
        buffer.update_priorities(indices, 1.0)
    for index in (indices + 1000, -1 - indices, indices / 1, indices > 0):
        with pytest.raises(ValueError, match=r"^index: "):
            buffer.update_priorities(index, np.ones(4))
    with pytest.raises(ValueError, match="samples uniformly"):
        filled(4, 4, None)[0].update_priorities(indices, np.ones(4))
    with pytest.raises(TypeError, match="sampler"):
        filled(4, 4, Prioritized)
    for options in ({"alpha": -1}, {"alpha": np.nan}, {"beta": 1.5}, {"eps": -1e-9}):
        with pytest.raises(ValueError, match=next(iter(options))):
            Prioritized(**options)
    with pytest.raises(AttributeError):
        buffer.sampler.alpha = 1


def test_a_late_priority_is_dropped():
    buffer, indices = filled(4, 4, Prioritized())
    for lap in range(1, 8):
        add(buffer, range(4 * lap, 4 * lap + 4))
        buffer.sample(1)
        buffer.update_priorities(indices[:2], [1000, 1000])
        assert set(buffer.sample(100).weight) == {1}, "a late update counted"


def state_before(output):
    """Runs SplitMix64 backwards."""
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        output = (output ^ output >> shift ^ output >> 2 * shift) * pow(factor, -1, 2**64) % 2**64
    return (output - 0x9E3779B97F4A7C15) % 2**64


@pytest.mark.parametrize(("output", "serial"), [(2**64 - 1, 99), (0, 0)])
def test_draws_at_the_very_ends_of_the_range_stay_among_the_filled_rows(output, serial):
    buffer, indices = filled(500, 100, Prioritized(1, 1, eps=0))
    rng = np.random.default_rng(0)
    for _ in range(500):  # sums in another order round in another way
        buffer.update_priorities(indices, [*10 ** rng.uniform(-12, 0, 99), 1])
        buffer._storage.random = state_before(output)
        batch = buffer.sample(1)
        assert (batch.action[0], batch.weight[0]) == (serial, 1)


def test_zero_priorities_are_passed_over_unless_there_are_no_others():
    buffer, indices = filled(4, 4, Prioritized(1, 1, eps=0))
    buffer.update_priorities(indices, np.zeros(4))
    assert set(buffer.sample(100).action) == {0, 1, 2, 3}
    buffer.update_priorities(indices[2:3], [1e-20])
    assert set(buffer.sample(100).action) == {2}


@pytest.mark.parametrize("rounds", [1000])
def test_sums_do_not_drift(rounds):
    """After 10**8 updates over 60 orders of magnitude, draws equal those of a fresh tree."""
    (buffer, indices), (fresh, _) = (filled(1000, 1000, Prioritized(1, 1, eps=0)) for _ in range(2))
    rng = np.random.default_rng(0)
    chosen, priorities = rng.choice(indices, 101_000), 10 ** rng.uniform(-30, 30, 101_000)
    for start in range(rounds):
        for at in range(0, 100_000, 2000):  # few enough for the tree to follow them one by one
            buffer.update_priorities(chosen[at : at + 2000], priorities[start + at :][:2000])
            buffer.sample(1)
    final = rng.uniform(1e-20, 2e-20, 1000)
    for each in (buffer, fresh):
        each.update_priorities(indices, final)
        each._storage.random = 0
    assert (buffer.sample(100_000).index == fresh.sample(100_000).index).all(), "the sums drifted"


@pytest.mark.parametrize(
    ("mutation", "call", "message"),
    [
        ("slot as index", "test_a_late_priority_is_dropped()", "a late update counted"),
        ("keep old sums", "test_sums_do_not_drift(1)", "the sums drifted"),
    ],
)
def test_without_each_protection_those_tests_fail(mutation, call, message, mutant):
    assert message in mutants.run(mutant, f"tests.test_priorities.{call}", mutation, status=1)[1]
