"""Reads by offset: their arguments, their refusals, and cases too rare for the model."""

import copy
import dataclasses
import pickle
import types

import h5py
import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

from obsbuf import (
    Batch,
    Demos,
    DTypeError,
    Field,
    Mixture,
    Prioritized,
    ReplayBuffer,
    ShapeError,
    StructureError,
)
from obsbuf._replay import buffer as replay
from obsbuf._replay.device import DeviceStorage
from tests.support import assert_same

COUNT = Field((), "int64")


@pytest.fixture(params=["host", "tensors"])
def storage(request, monkeypatch):
    if request.param == "tensors":
        monkeypatch.setattr(replay, "_storage", lambda settings, *_: DeviceStorage(settings, "cpu"))


def counted(lengths, capacity=None, start=0, **options):
    """Episodes of these lengths, whose obs and action count the steps."""
    options = {"device": None, "seed": 0} | options
    buffer = ReplayBuffer(capacity or sum(lengths), obs=COUNT, action=COUNT, **options)
    steps, ends = start + np.arange(sum(lengths)), np.zeros(sum(lengths), bool)
    ends[np.cumsum(lengths) - 1] = True
    buffer.extend(steps, steps, np.ones(len(steps)), steps + 1, ends, ends & False)
    return buffer


def test_only_what_is_named_is_gathered():
    obs = {"pair": (COUNT, Field("2", "uint8")), "rest": {"a": COUNT, "b": COUNT}}
    buffer = ReplayBuffer(4, obs=obs, action=COUNT, extras={"z": COUNT})
    value = {"pair": ([1], [[2, 3]]), "rest": {"a": [4], "b": [5]}}
    buffer.add(value, [6], [7.0], value, [False], [False], extras={"z": [8]})
    batch = buffer.sample(2, read=["obs/pair/1", "next_obs/rest/b", "first"])
    assert (batch.obs["pair"][0], batch.obs["pair"][1].tolist()) == (None, [[2, 3]] * 2)
    assert (list(batch.obs), list(batch.next_obs["rest"])) == (["pair"], ["b"])
    assert (batch.action, batch.reward, batch.discount, batch.extras, batch.task) == (None,) * 5
    assert list(batch.mask) == ["obs/pair/1", "next_obs/rest/b", "first"]
    assert buffer.sample(2).mask is None
    drawn = buffer.sample(2, read={})
    assert (drawn.obs, drawn.mask, drawn.weight.tolist()) == (None, {}, [1, 1])


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"read": ["observation"]}, ValueError, "no path 'observation'. Choose from: obs, "),
        ({"read": ["obs/rgb"]}, ValueError, "no path 'obs/rgb'"),
        ({"read": ["extras"]}, ValueError, "no path 'extras'"),
        ({"read": ["task"]}, ValueError, "no path 'task'"),
        ({"read": ["index"]}, ValueError, "always come"),
        ({"read": [""]}, ValueError, "no path ''"),
        ({"read": ["obs", "obs"]}, ValueError, "'obs' and 'obs' overlap"),
        ({"read": "obs"}, TypeError, "read: expected a list of paths"),
        ({"read": [3]}, TypeError, "read: expected a path"),
        ({"read": {"obs": 0.0}}, TypeError, r"read\['obs'\]: expected an integer"),
        ({"read": {"obs": True}}, TypeError, r"read\['obs'\]"),
        ({"read": {"obs": [0, 1.0]}}, TypeError, r"read\['obs'\]"),
        ({"read": {"obs": [[0]]}}, TypeError, r"read\['obs'\]"),
        ({"read": {"obs": np.zeros(2)}}, TypeError, r"read\['obs'\]"),
        ({"read": {"obs": slice(3)}}, TypeError, r"read\['obs'\]"),
        ({"read": {"obs": []}}, ValueError, "offsets, found none"),
        ({"read": {"obs": range(10**30)}}, ValueError, "1,048,576 offsets, found more"),
        ({"read": {"reward": [0], "next_obs": 0}}, ValueError, "'next_obs' at an .* 'reward' at a"),
        ({"read": {"obs": [-2, 2]}}, ValueError, "no step has 2 stored steps .* and 2 after"),
        ({"read": {"obs": 10**30}}, ValueError, "no step has"),
        ({"read": {"obs": -1}, "from_start": True}, ValueError, "from_start: no first step"),
        ({"read": ["obs"], "pad": (1, -1)}, ValueError, "pad: expected at least 0"),
        ({"read": ["obs"], "pad": (1, 2, 3)}, ValueError, "pad: expected True, False or"),
        ({"read": ["obs"], "pad": "edge"}, TypeError, "pad: expected True or False"),
        ({"pad": True}, ValueError, "pad: it is for offsets"),
        ({"from_start": "yes"}, TypeError, "from_start"),
    ],
)
def test_a_bad_read_is_named_and_changes_nothing(options, kind, message, storage):
    buffer, twin = counted([4, 3], n_step=2), counted([4, 3], n_step=2)
    buffer.sample(1, read={"obs": [0, 1]}), twin.sample(1, read={"obs": [0, 1]})  # is remembered
    with pytest.raises(kind, match=message):
        buffer.sample(4, **options)
    with pytest.raises(kind, match=message):
        next(buffer.prefetch(4, **options))
    assert_same(buffer.sample(50).index, twin.sample(50).index)


def test_offsets_may_be_of_any_kind_and_size(storage):
    buffer = counted([3])
    first = buffer.sample(1, from_start=True).index
    for offsets in (
        [0, 2],
        (0, np.int8(2)),
        range(0, 4, 2),
        np.array([0, 2]),
        torch.tensor([0, 2]),
    ):
        assert buffer.get(first, read={"obs": offsets}).obs.tolist() == [[0, 2]]
    assert buffer.get(first, read={"obs": np.int64(1)}).obs.tolist() == [1]
    assert buffer.get(first, read={"obs": [-(10**30), 10**30]}).obs.tolist() == [[0, 2]]
    assert buffer.get(buffer.shift(first, np.uint64(2**64 - 1))).obs.tolist() == [2]
    assert buffer.get(first[:0], read={"obs": [0, 1]}).obs.shape == (0, 2)
    assert [side.shape for side in buffer.extent([])] == [(0,), (0,)]


def test_bad_indices_and_offsets_are_named(storage):
    buffer = counted([4])
    oldest = buffer.sample(1, from_start=True).index
    buffer.extend([9], [9], [0.0], [10], [False], [False])
    for call in (buffer.get, buffer.extent, lambda index: buffer.shift(index, 1)):
        with pytest.raises(IndexError, match=f"step of {oldest[0]} has been evicted"):
            call(oldest)
        for unknown in (-1, 10**9):
            with pytest.raises(IndexError, match=f"index: .* found {unknown}"):
                call([unknown])
        with pytest.raises(DTypeError, match="index"):
            call([1.0])
    index = buffer.sample(3).index
    with pytest.raises(DTypeError, match="offsets: expected integers"):
        buffer.shift(index, 0.5)
    with pytest.raises(ShapeError, match=r"offsets: .* index\[:, None\]"):
        buffer.shift(index, [0, 1])


@pytest.mark.parametrize("sampler", [None, Prioritized(1.0)])
def test_a_draw_succeeds_however_rare_its_steps_are(sampler, storage):
    buffer = counted([1] * 30_000 + [4] + [2] * 500, sampler=sampler)
    if sampler:
        index = buffer.sample(99, read={"obs": [0, 2]}).index
        buffer.update_priorities(index, 1e-30 * (buffer.get(index).obs - 29_999) ** 2)
    drawn = buffer.sample(2000, read={"obs": [0, 2]}).obs[:, 0]
    assert set(drawn) == {30_000, 30_001}


def test_extents_hold_in_long_episodes_as_the_ring_turns(storage):
    buffer = ReplayBuffer(6000, obs=COUNT, action=COUNT, device=None, seed=0)
    starts = np.array([0, 63, 64, 65, 4300, 4301, 9000, 20_000, 10**9])
    for low in range(0, 22_000, 1100):
        steps = np.arange(low, low + 1100)
        ends = np.isin(steps + 1, starts)
        buffer.extend(steps, steps, 0 * steps, steps + 1, ends, ends & False)
        batch = buffer.sample(300)
        episodes = starts.searchsorted(batch.obs, "right")
        before, after = buffer.extent(batch.index)
        assert_same(before, batch.obs - starts[episodes - 1].clip(min=low + 1100 - 6000))
        assert_same(after, starts[episodes].clip(max=low + 1100) - 1 - batch.obs)
    buffer.clear()
    buffer.add([5], [5], [0.0], [6], [False], [False])
    assert buffer.extent(buffer.newest()) == ([0], [0])


def test_a_draw_is_refused_again_once_the_last_step_that_fits_is_evicted(storage):
    buffer = ReplayBuffer(6, obs=COUNT, action=COUNT, device=None)
    for t in range(8):
        buffer.add([t], [t], [0.0], [t + 1], [t >= 3], [False])
        if 2 <= t < 7:
            assert set(buffer.sample(99, read={"obs": [-2, 0]}).obs[:, 1]) <= {2, 3}
    with pytest.raises(ValueError, match="no step has"):
        buffer.sample(1, read={"obs": [-2, 0]})


def test_padding_draws_as_a_plain_sample_does():
    plain, padded = counted([4, 3]), counted([4, 3])
    assert_same(padded.sample(99, read={"obs": [-5, 5]}, pad=True).index, plain.sample(99).index)


def test_sequences_take_a_list_of_paths(storage):
    whole, part = counted([4, 3]), counted([4, 3])
    expected, found = whole.sample_sequences(9, 5), part.sample_sequences(9, 5, read=["action"])
    assert_same((found.action, found.index), (expected.action, expected.index))
    assert (found.obs, found.first, found.mask["action"].all()) == (None, None, True)
    assert next(part.prefetch(2, length=5, read=["first"])).first.shape == (2, 5)
    for options in ({"read": {"obs": [0]}}, {"read": ["obs"], "pad": True}, {"from_start": True}):
        with pytest.raises(ValueError, match="length: with it"):
            part.prefetch(2, length=5, **options)


def test_a_dataset_of_windows():
    batches = counted([4, 3], device="cpu").dataset(9, read={"obs": range(4)}, from_start=True)
    assert next(iter(DataLoader(batches, None))).obs.tolist() == [[0, 1, 2, 3]] * 9


def test_extend_refuses_a_batch_with_a_mask():
    buffer = counted([4], capacity=99)
    parts = ["obs", "action", "reward", "next_obs", "terminated", "truncated"]
    with pytest.raises(StructureError, match="mask"):
        buffer.extend(buffer.sample(2, read=parts))
    assert len(buffer) == 4


@pytest.fixture
def demos(tmp_path):
    """Two episodes with tasks, and without rewards or last observations."""
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        for number, task in enumerate(["open", "close"]):
            group = file.create_group(f"data/demo_{number}")
            group["obs/state"] = group["actions"] = 10.0 * number + np.arange(4)[:, None]
            group.attrs["ep_meta"] = f'{{"lang": "{task}"}}'
    with Demos.open(tmp_path / "demos.hdf5", seed=0, n_step=2) as opened:
        yield opened


def test_demonstrations_give_their_tasks(demos):
    batch = demos.sample(20, read=["task", "action"])
    assert batch.task == ["close" if action >= 10 else "open" for action in batch.action]
    assert batch[3:5].task == batch.task[3:5]
    assert demos.get([[0, 7]], read=["task"]).task == [["open", "close"]]
    assert demos.sample(2).task is None
    mixture = Mixture({demos: 1, pickle.loads(pickle.dumps(demos)): 1}, shuffle=True)
    for batch in (
        mixture.sample(20, read=["task", "action"]),
        next(mixture.prefetch(5, read=["task", "action"])),
    ):
        assert batch.task == ["close" if action >= 10 else "open" for action in batch.action]
        assert mixture.get(batch.index, read=["task"]).task == batch.task


def test_a_dataset_of_demonstrations_has_each_window_once(demos):
    windows = demos.dataset(read={"obs": [-1, 0], "action": range(3), "task": 0}, pad=(1, 1))
    batch = next(iter(DataLoader(windows, len(windows))))
    assert batch["obs"]["state"][:3, :, 0].tolist() == [[0, 0], [0, 1], [1, 2]]
    assert batch["mask"]["action"].sum(1).tolist() == [3, 3, 2] * 2
    assert batch["task"] == ["open"] * 3 + ["close"] * 3
    assert len(demos.dataset(read=["action"], from_start=True)) == 2


def test_what_demonstrations_refuse(demos):
    for options in ({"next_obs": False}, {"next_obs": True}):
        with pytest.raises(ValueError, match="next_obs: it cannot go with `read`"):
            demos.sample(2, read=["obs"], **options)
    with pytest.raises(ValueError, match="obs_length: it cannot go with `read`"):
        demos.sample_sequences(2, 3, read=["obs"], obs_length=1)
    with pytest.raises(ValueError, match="no path 'reward'"):
        demos.sample(2, read=["reward"])
    with pytest.raises(IndexError, match="step of 3 has no stored successor"):
        demos.get([2, 3])
    with pytest.raises(IndexError, match="found 8"):
        demos.extent(8)
    with pytest.raises(AttributeError, match="n_step"):
        demos.n_step = 3


def test_padded_sequences_of_demonstrations_have_masks(demos):
    batch = demos.sample_sequences(50, 3, read=["action", "next_obs"], pad=True)
    assert batch.mask["action"].equal(batch.weight == 1)
    assert batch.next_obs["state"].equal(batch.action + 1)
    assert not batch.mask["next_obs"].all()


def test_a_mixture_refuses_a_path_that_any_source_lacks(demos):
    make = lambda: ReplayBuffer(9, obs=demos.schema, action=demos.action_schema, seed=0)  # noqa: E731
    buffer, twin = make(), make()
    for each in (buffer, twin):
        each.extend(demos, reward=0.0, terminated=False, truncated=False)
    for path in ("reward", "task"):
        with pytest.raises(ValueError, match=f"no path '{path}'"):
            Mixture({buffer: 1, demos: 1}).sample(8, read=[path])
    assert buffer.sample(50).index.equal(twin.sample(50).index)


def test_a_shuffled_mixture_has_its_shares_in_any_order():
    sources = {counted([4]): 3, counted([4], start=100): 1}
    batch = Mixture(sources, seed=0, shuffle=True).sample(400)
    assert (batch.obs >= 100).sum() == 100
    assert 30 < (batch.obs[:200] >= 100).sum() < 70
    assert_same(batch.next_obs, batch.obs + 1)


def test_a_mixture_of_1024_sources():
    sources = [counted([2], start=10 * n, sampler=Prioritized(1, 1, eps=0)) for n in range(1023)]
    sources.append(ReplayBuffer(2, obs=COUNT, action=COUNT, extras=COUNT, device=None))
    sources[-1].extend([10_230], [10_230], [1.0], [10_231], [True], [False], extras=[1])
    mixture = Mixture(dict.fromkeys(sources, 1), seed=0)
    batch = mixture.sample(1024)
    assert (batch.obs // 10).tolist() == list(range(1024))
    assert_same(mixture.get(batch.index[::-1]).obs, batch.obs[::-1])
    assert mixture.get(batch.index[-1:]).extras is None  # as in any batch of the others
    mixture.update_priorities(batch.index[1022:1023], [0.0])
    assert batch.obs[1022] not in sources[1022].sample(99).obs
    assert mixture.sample(3).obs.shape == (3,)
    with pytest.raises(ValueError, match="1 to 1,024 sources"):
        Mixture(dict.fromkeys([*sources, counted([1])], 1))


def test_paths_may_be_any_kind_of_text():
    batch = counted([4], device="cpu").sample(2, read=np.array(["obs", "action"]))
    assert pytree.tree_map(torch.zeros_like, batch).mask.keys() == {"obs", "action"}


def test_tasks_at_several_offsets_have_that_axis(demos):
    assert demos.get([3, 4], read={"task": [0, 1]}).task == [["open"] * 2, ["close"] * 2]
    mixture = Mixture({demos: 1})
    batch = mixture.sample(3, read={"task": [0, 1]})
    assert mixture.get(batch.index[None], read={"task": [0, 1]}).task == [batch.task]


def test_every_demonstration_is_a_whole_episode_in_a_buffer(demos, storage):
    buffer = ReplayBuffer(9, obs=demos.schema, action=demos.action_schema)
    buffer.extend(demos, reward=0.0, terminated=False, truncated=False)
    assert buffer.sample(99, from_start=True).action.unique().tolist() == [0, 10]


@dataclasses.dataclass
class WithGoal(Batch):
    goal: object = None


def test_a_subclass_of_batch_keeps_its_own_fields():
    batch = WithGoal(**counted([4]).sample(2)._arrays(), goal=5)
    assert [each.goal for each in (copy.copy(batch), pickle.loads(pickle.dumps(batch)))] == [5, 5]


@pytest.mark.parametrize("kind", [Batch, types.SimpleNamespace, WithGoal])
def test_a_mixture_takes_what_a_callers_own_calls_give(kind):
    class Tagged(ReplayBuffer):
        def sample(self, batch_size):
            batch = super().sample(batch_size)
            return kind(**batch._arrays() | {"extras": batch.obs + 7})

        def sample_sequences(self, batch_size, length):
            return dataclasses.replace(super().sample_sequences(batch_size, length), reward=None)

    source = Tagged(4, obs=COUNT, action=COUNT, device=None)
    source.extend(counted([4]))
    mixture = Mixture({source: 1})
    for batch in (mixture.sample(3), next(mixture.prefetch(3))):
        assert_same(batch.extras, batch.obs + 7)
    assert next(mixture.prefetch(3, length=2)).reward is None


def test_a_mixture_names_the_callers_index_and_changes_nothing():
    first, second = (counted([4], sampler=Prioritized(1, 1)) for _ in range(2))
    mixture = Mixture({first: 1, second: 1})
    good, stale = mixture.sample(2).index
    with pytest.raises(IndexError, match=f"found {stale + 2000}"):
        mixture.update_priorities([good, stale + 2000], [1e6, 1])
    assert (first.sample(99).weight == 1).all()
    second.clear()
    for call in (mixture.get, mixture.extent, lambda index: mixture.shift(index, 1)):
        with pytest.raises(IndexError, match=f"step of {stale} has been evicted"):
            call([good, stale])
    with pytest.raises(IndexError, match=f"found {2**63 + 5}"):
        first.get(np.array([2**63 + 5], np.uint64))
