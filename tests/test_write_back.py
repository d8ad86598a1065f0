"""`update`, `newest`, and `add` with `priority` or `keep`."""

import numpy as np
import pytest
import torch

from obsbuf import (
    ContractError,
    DTypeError,
    Field,
    Prioritized,
    ReplayBuffer,
    ShapeError,
    StructureError,
)
from obsbuf._replay import buffer as replay
from obsbuf._replay.device import DeviceStorage
from tests import races
from tests.support import assert_same, linux_only

COUNT = Field((), "int64")
EXTRAS = {"latent": {"a": Field("2", "uint16"), "b": COUNT}, "tag": Field((), "int8")}


@pytest.fixture(
    params=[
        pytest.param("host", marks=pytest.mark.core),
        pytest.param("file", marks=linux_only),
        "tensors",
    ]
)
def make(request, monkeypatch, tmp_path):
    if request.param == "tensors":
        monkeypatch.setattr(replay, "_storage", lambda settings, *_: DeviceStorage(settings, "cpu"))
    usual = {"obs": COUNT, "action": COUNT, "device": None, "seed": 0}
    usual |= {"storage": tmp_path} if request.param == "file" else {}
    return lambda capacity, **options: ReplayBuffer(capacity, **usual | options)


def add(buffer, t, ends=False, **options):
    n = buffer.num_envs
    steps = t + 100 * np.arange(n)
    if buffer._settings.has_extras:
        zeros = np.zeros(n, int)
        options["extras"] = {"latent": {"a": np.zeros((n, 2), int), "b": zeros}, "tag": zeros}
    buffer.add(steps, steps, np.ones(n), steps + 1, np.full(n, ends), np.zeros(n, bool), **options)
    return buffer.newest()


def test_updates_are_those_of_a_plain_model(make):
    rng, buffer = np.random.default_rng(0), make(10, extras=EXTRAS, num_envs=2)
    model, given = {}, []
    for t in range(40):
        given += (newest := add(buffer, t).tolist())
        model = {index: model[index] for index in given[-10:-2]}
        for env, index in enumerate(newest):
            model[index] = {"action": t + 100 * env, "reward": 1, "a": [0, 0], "tag": 0}
        shape = [(), (5,), (2, 4), (0,)][t % 4]
        index, mask = np.asarray(rng.choice(given[-14:], shape)), rng.random(shape) < 0.7
        values = {
            name: np.asarray(rng.integers(99, size=shape)) for name in ("action", "reward", "tag")
        }
        values["a"] = rng.integers(60_000, size=(*shape, 2))
        values = {name: values[name] for name in rng.choice(list(values), 2, replace=False)}
        extras = {"tag": values["tag"]} if "tag" in values else {}
        extras |= {"latent": {"a": values["a"]}} if "a" in values else {}
        others = {name: values.get(name) for name in ("action", "reward")}
        masked = np.where(mask, index, -1)
        buffer.update(
            torch.from_numpy(masked), **others, extras=extras or None, mask=np.asarray(mask)
        )
        for place in np.ndindex(shape):
            if mask[place] and int(index[place]) in model:
                model[int(index[place])] |= {
                    n: value[place].tolist() for n, value in values.items()
                }
        batch = buffer.get(list(model))
        found = batch.action, batch.reward, batch.extras["latent"]["a"], batch.extras["tag"]
        assert [[*row.values()] for row in model.values()] == [
            list(row) for row in zip(*(column.tolist() for column in found), strict=True)
        ]
        assert not batch.extras["latent"]["b"].any()


def test_returns_follow_new_rewards_and_saves_keep_them(make, tmp_path):
    buffer = make(9, n_step=3, gamma=0.5)
    index = np.concatenate([add(buffer, t) for t in range(3)])
    buffer.update(index[1:], reward=[[2.0], [8.0]])
    buffer.save(tmp_path / "saved.h5")
    for each in (buffer, ReplayBuffer.load(tmp_path / "saved.h5")):
        assert each.get(index).reward.tolist() == [4, 6, 8]


@pytest.mark.parametrize(
    ("bad", "kind", "message"),
    [
        ({"extras": {"tag": [1, 300]}}, DTypeError, "extras/tag"),
        ({"extras": {"tag": [1]}}, ShapeError, "extras/tag"),
        ({"extras": {"latent": {"c": [1, 1]}}}, StructureError, r"extras/latent/c: .*'a', 'b'"),
        ({"reward": 1.0}, ShapeError, "reward"),
        ({"mask": [True]}, ShapeError, "mask"),
        ({"mask": [1, 2]}, DTypeError, "mask"),
        ({"index": [0, -1]}, IndexError, "index"),
        ({"index": [0, 10**9]}, ContractError, "index"),
        ({"index": [0.0, 2.0]}, DTypeError, "index"),
        ({"action": None}, TypeError, "none of them"),
    ],
)
def test_a_bad_update_is_named_and_changes_nothing(make, bad, kind, message):
    buffer = make(9, extras=EXTRAS)
    index = np.concatenate([add(buffer, t) for t in range(2)])
    with pytest.raises(kind, match=message):
        buffer.update(**{"index": index, "action": [7, 7]} | bad)
    assert buffer.get(index).action.tolist() == [0, 1]


@linux_only
def test_a_shared_buffer_cannot_be_updated():
    buffer = ReplayBuffer(9, obs=COUNT, action=COUNT, shared=True)
    with pytest.raises(ValueError, match="shared=True"):
        buffer.update(add(buffer, 0), action=[1])


@pytest.mark.core
def test_no_batch_holds_half_an_update():
    races.update_beside_reads()


def test_prefetched_batches_are_as_they_were_drawn(make):
    buffer = make(9)
    index = add(buffer, 0)
    next(batches := buffer.prefetch(2))
    buffer.update(index, action=[5])
    assert [next(batches).action[0] for _ in range(3)] == [0, 0, 5]


def test_newest_is_minus_one_for_an_env_with_no_step(make):
    buffer = make(9, num_envs=3, device="cpu")
    assert buffer.newest().tolist() == [-1] * 3
    for t in range(5):
        buffer.add([t], [t], [0.0], [t + 1], [False], [False], envs=[1])
    assert buffer.newest()[::2].tolist() == [-1, -1]
    assert buffer.get(buffer.newest()[1]).action == 4
    buffer.clear()
    assert buffer.newest().tolist() == [-1] * 3


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_a_row_that_is_not_kept_cuts_the_episode_and_counts_as_a_reset_row(make, mode):
    buffer = make(20, n_step=9, gamma=1, autoreset_mode=mode)
    for t, (ends, keep) in enumerate([(0, 1), (0, 1), (1, 0), (0, 1), (1, 1), (0, 0), (0, 1)]):
        add(buffer, t, bool(ends), keep=[bool(keep)])
    batch = buffer.get(np.unique(buffer.sample(200).index))
    assert (len(buffer), batch.obs.tolist()) == (5, [0, 1, 3, 4, 6])
    assert (batch.reward.tolist(), batch.discount.tolist()) == ([2, 1, 2, 1, 1], [1, 1, 0, 0, 1])
    assert set(buffer.sample(99, from_start=True).obs) == {0, 3}


def test_given_priorities_raise_that_of_new_steps(make):
    buffer = make(20, num_envs=2, sampler=Prioritized(0.5, 1.0, eps=0))
    add(buffer, 0, priority=torch.tensor([16.0, np.nan]), keep=[True, False])
    add(buffer, 1, priority=[[4], [1]])
    add(buffer, 2)
    batch = buffer.sample(500)
    masses = dict(zip(batch.obs.tolist(), (1 / batch.weight).tolist(), strict=True))
    assert masses == {0: 4, 1: 2, 101: 1, 2: 4, 102: 4}


@pytest.mark.parametrize(
    ("bad", "kind", "message"),
    [
        ({"priority": [-1.0, 1.0]}, ContractError, "priority: expected numbers from 0 up"),
        ({"priority": [1.0, np.inf]}, ContractError, "as item 1"),
        ({"priority": 1.0}, ShapeError, "priority"),
        ({"keep": [True]}, ShapeError, "keep"),
        ({"keep": [0.5, 1.0]}, DTypeError, "keep"),
    ],
)
def test_bad_marks_are_named_and_change_nothing(make, bad, kind, message):
    buffer = make(20, num_envs=2, sampler=Prioritized())
    newest = add(buffer, 0)
    with pytest.raises(kind, match=message):
        add(buffer, 1, **{"keep": [True, True], "priority": [9, 9]} | bad)
    assert_same(buffer.newest(), newest)
    with pytest.raises(DTypeError, match="action"):
        buffer.add(
            [1, 101], [0.5, 0.5], [0, 0], [2, 102], [False] * 2, [False] * 2, keep=[False, True]
        )
    assert_same(buffer.extent(add(buffer, 1))[0], np.array([1, 1]))


def test_a_priority_needs_a_sampler(make):
    with pytest.raises(ValueError, match="samples uniformly"):
        add(make(4), 0, priority=[1.0])


@linux_only
def test_writers_take_both():
    sampler = Prioritized(1.0, 1.0, eps=0)
    buffer = ReplayBuffer(9, obs=COUNT, action=COUNT, num_envs=3, shared=True, sampler=sampler)
    with buffer.writer() as writer:
        step = [5, 6, 7], [5, 6, 7], [0] * 3, [0] * 3, [False] * 3, [False] * 3
        writer.add(*step, envs=[2, 0, 1], keep=[True, False, True], priority=[4, 9, 2])
    batch = buffer.sample(200)
    assert {*zip(batch.obs.tolist(), batch.weight.tolist(), strict=True)} == {(5, 0.5), (7, 1)}
    assert buffer.get(buffer.newest()[1:]).obs.tolist() == [7, 5]


def test_a_row_that_is_not_kept_is_checked_all_the_same(make):
    buffer = make(4, action=Field((), "uint8"), num_envs=2)
    with pytest.raises(DTypeError, match="action"):
        buffer.add([0, 0], [1, 999], [0, 0], [1, 1], [False] * 2, [False] * 2, keep=[True, False])
    assert not len(buffer)


def test_a_buffer_that_was_made_and_extended_in_inference_mode_works_outside_it(make):
    with torch.inference_mode():
        buffer, steps = make(8, sampler=Prioritized()), np.arange(5)
        buffer.extend(steps, steps, steps, steps + 1, steps < 0, steps < 0)
    index = add(buffer, 9)
    buffer.update(index, reward=[2.0])
    buffer.update_priorities(index, [3.0])
    buffer.extend(steps[:2], steps[:2], steps[:2], steps[:2], [True] * 2, [False] * 2)
    assert buffer.get(index).reward.tolist() == [2]
    assert 9 in buffer.sample(100).action
