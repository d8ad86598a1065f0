"""n-step returns, sequences, extras, `extend` and `Mixture`, beyond the state machine."""

import numpy as np
import pytest
import torch

from obsbuf import (
    ContractError,
    DTypeError,
    Field,
    Mixture,
    Prioritized,
    ShapeError,
    StructureError,
)
from tests.test_replay import NO, SERIAL, counting, transitions


def returns(buffer):
    batch = buffer.sample(300)
    columns = batch.obs, batch.reward, batch.next_obs, batch.discount
    return {row[0]: row[1:] for row in zip(*(column.tolist() for column in columns), strict=True)}


def rows(start, stop):
    steps = np.arange(start, stop)
    flags = {"terminated": steps < 0, "truncated": steps < 0}
    return {"obs": steps, "action": steps, "reward": steps * 0 + 1, "next_obs": steps + 1} | flags


def holding(start, stop, **options):
    buffer = counting(stop - start, **options)
    buffer.extend(rows(start, stop))
    return buffer


def test_a_return_stops_at_a_reset_without_a_flag():
    buffer = counting(n_step=2, gamma=0.5)
    buffer.add([0], [0], [1], [1], NO, NO)
    buffer.add([50], [0], [100], [51], NO, NO)
    assert returns(buffer) == {0: (1, 1, 0.5), 50: (100, 51, 0.5)}


def test_a_return_stops_at_the_write_head():
    buffer = counting(4, n_step=3, gamma=0.5)
    for t in range(6):
        buffer.add([t], [0], [1], [t + 1], NO, NO)
    assert returns(buffer) == {
        2: (1.75, 5, 0.125),
        3: (1.75, 6, 0.125),
        4: (1.5, 6, 0.25),
        5: (1, 6, 0.5),
    }


def test_rewards_of_any_structure_are_summed_but_not_across_an_end():
    reward = {"task": Field((), "float64"), "costs": Field("2 2", "float32")}
    buffer = counting(reward=reward, n_step=3, gamma=0.5, device=None)
    for t, value in enumerate([1, 2, np.nan]):
        buffer.add(
            [t], [0], {"task": [value], "costs": np.full((1, 2, 2), -value)}, [t + 1], NO, [t == 1]
        )
    batch = buffer.sample(50)
    expected = np.array([2, 2, np.nan])[batch.obs]
    np.testing.assert_array_equal(batch.reward["task"], expected)
    np.testing.assert_array_equal(batch.reward["costs"].reshape(50, 4).T, [-expected] * 4)
    with pytest.raises(DTypeError, match=r"^reward: .*float32"):
        counting(reward=SERIAL, n_step=2)


def test_sequences_are_uniform_over_lanes_of_unequal_length():
    buffer = counting(300, num_envs=3)
    for env, steps in enumerate([30, 3, 10]):
        for t in range(100 * env, 100 * env + steps):
            buffer.add([t], [0], [0], [t + 1], NO, NO, envs=[env])
    starts, counts = np.unique(buffer.sample_sequences(34_000, 4).obs[:, 0], return_counts=True)
    assert starts.tolist() == [*range(27), *range(200, 207)]
    assert 12 < ((counts - 1000) ** 2 / 1000).sum() < 67  # chi-square, 33 degrees, 0.05% each side
    with pytest.raises(ValueError, match="no env holds 31 steps"):
        buffer.sample_sequences(1, 31)


def test_extras_must_be_given_exactly_if_declared():
    plain, with_extras = counting(), counting(extras={"log_prob": Field((), "float32")})
    step = [0], [0], [0], [1], NO, NO
    with pytest.raises(StructureError, match=r"^extras/log_prob: .* no such key"):
        with_extras.add(*step)
    with pytest.raises(StructureError, match=r"^extras/log_prob: .*Declare it"):
        plain.add(*step, extras={"log_prob": [0.5]})
    plain.add(*step)
    assert (plain.sample(1).extras, plain.sample(1).first) == (None, None)


def test_get_takes_indices_of_any_shape_and_names_what_it_cannot_find():
    buffer = holding(0, 4)
    batch = buffer.sample_sequences(3, 2)
    assert torch.equal(buffer.get(batch.index).obs, batch.obs)
    assert torch.equal(buffer.get(batch.index.T).obs, batch.obs.T)
    assert buffer.get(int(batch.index[0, 0])).obs == batch.obs[0, 0]
    assert buffer.get([]).obs.shape == (0,)
    for index in (-1, 10**6):
        with pytest.raises(IndexError, match="added to this buffer"):
            buffer.get([index])
    buffer.clear()
    with pytest.raises(IndexError, match="evicted or cleared"):
        buffer.get(batch.index)


def test_extend_cuts_no_running_episode_and_may_use_all_the_capacity():
    buffer = counting(100, num_envs=2, n_step=2, gamma=0.5)
    buffer.add([0, 10], [0, 0], [1, 1], [1, 11], NO * 2, NO * 2)
    buffer.extend(
        *(
            rows(100, 196)[name]
            for name in ("obs", "action", "reward", "next_obs", "terminated", "truncated")
        )
    )
    buffer.add([1, 11], [0, 0], [1, 1], [2, 12], NO * 2, NO * 2)
    assert len(buffer) == 100
    assert (returns(buffer)[0], returns(buffer)[100]) == ((1.5, 2, 0.25), (1.5, 102, 0.25))
    with pytest.warns(UserWarning, match="only the last 96 of these 500"):
        buffer.extend(rows(1000, 1500))


def test_extend_reads_buffers_batches_and_iterables():
    source = counting(8, num_envs=2, n_step=2)
    for t in range(2):
        source.add([t, t + 2], [0, 0], [1, 1], [t + 1, t + 3], NO * 2, NO * 2)
    buffer = counting(20)
    buffer.extend(source)
    assert buffer.sample_sequences(1, 4).first.tolist() == [[True, False, True, False]]
    assert set(buffer.sample(50).reward.tolist()) == {1}
    with pytest.raises(ContractError, match="n-step returns"):
        buffer.extend(source.sample(50))
    buffer.extend(holding(10, 11).sample(1))
    buffer.extend(rows(start, start + 1) for start in (20, 30))
    assert {obs for obs, _ in transitions(buffer)} == {0, 1, 2, 3, 10, 20, 30}
    buffer.add([0], [0], [0], [1], NO, NO)
    buffer.extend(buffer)
    assert len(buffer) == 16


def test_extend_names_the_keyword_for_what_is_missing_and_never_overrides():
    buffer, partial = counting(), rows(0, 3) | {"reward": None}
    for source, options, message in [
        (partial, {}, r"pass reward=0\.0"),
        (rows(0, 3), {"reward": 0.0}, "Leave out reward="),
        (rows(0, 3) | {"done": NO * 3}, {}, "done"),
        (rows(0, 3) | {"action": np.zeros(2, int)}, {}, "action"),
        (partial, {"reward": np.zeros(3)}, "reward"),
        (rows(0, 3) | {"truncated": None, "first": NO * 3}, {"truncated": True}, "every step"),
        (np.zeros(3), {}, "no next_obs"),
        (5, {}, "no next_obs"),
    ]:
        with pytest.raises(ContractError, match=message):
            buffer.extend(source, **options)
    assert len(buffer) == 0
    buffer.extend(partial, reward=0.5)
    assert set(buffer.sample(20).reward.tolist()) == {0.5}


def test_a_mixture_gives_each_source_its_share_on_average():
    mixture = Mixture(
        {holding(0, 5): 7, holding(100, 105, device=None): 2, counting(): 0, holding(200, 205): 1},
        seed=0,
    )
    assert torch.bincount(mixture.sample(10).obs // 100).tolist() == [7, 2, 1]
    counts = np.array([np.bincount(mixture.sample(4).obs // 100, minlength=3) for _ in range(2000)])
    assert (counts.min(0).tolist(), counts.max(0).tolist()) == ([2, 0, 0], [3, 1, 1])
    np.testing.assert_allclose(counts.mean(0), [2.8, 0.8, 0.4], atol=0.04)
    batch = mixture.sample_sequences(10, 3)
    assert batch.first.shape == (10, 3)
    assert torch.equal(batch.next_obs, batch.obs + 1)


def test_a_mixture_routes_priorities_and_its_indices_fit_no_buffer():
    one, other = (holding(at, at + 2, sampler=Prioritized(1, 1, eps=0)) for at in (0, 10))
    mixture = Mixture({one: 1, holding(20, 22): 1, other: 1})
    batch = mixture.sample(300)
    with pytest.raises(ValueError, match="priorities"):
        mixture.update_priorities(batch.index, torch.where(batch.obs == 11, -1.0, batch.obs + 5.0))
    assert set(one.sample(50).weight.tolist()) == {1}
    mixture.update_priorities(batch.index, torch.isin(batch.obs, torch.tensor([0, 11])))
    assert set(mixture.sample(300).obs.tolist()) == {0, 11, 20, 21}
    with pytest.raises(ValueError, match="index"):
        one.update_priorities(batch.index, batch.weight)
    with pytest.raises(ValueError, match="index"):
        mixture.update_priorities(one.sample(1).index, [1.0])


def test_a_mixture_refuses_sources_that_disagree():
    for obs, value, error in [
        (Field((), "int32"), [0], DTypeError),
        (Field("1", "int64"), [[0]], ShapeError),
        ({"a": SERIAL}, {"a": [0]}, StructureError),
    ]:
        (odd := counting(obs=obs)).add(value, [0], [0], value, NO, NO)
        with pytest.raises(error, match=r"^obs: .*same fields"):
            Mixture({holding(0, 2): 0.99, odd: 0.01}).sample(1)
    for shares in ({}, {odd: -1}, {odd: np.nan}, {odd: 0}, {"text": 1}):
        with pytest.raises((ValueError, TypeError), match="xpected"):
            Mixture(shares)
