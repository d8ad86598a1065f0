import copy
import functools
import pickle

import gymnasium
import numpy as np
import pytest
import torch

import obsbuf
from obsbuf import Field

data = pytest.importorskip("tianshou.data")

from obsbuf.integrations.tianshou import VectorReplayBuffer  # noqa: E402

Batch = data.Batch
ENVS = 3


def steps(count, nested=False, seed=0):
    """Arguments of `add`, for any of the envs in any order, with a key that comes and goes."""
    rng = np.random.default_rng(seed)
    current = rng.random((ENVS, 2, 3), np.float32)

    def observe(values):
        return Batch(a=values, b=Batch(c=(values * 99).astype(np.uint8))) if nested else values

    for t in range(count):
        envs = rng.permutation(ENVS)[: rng.integers(1, ENVS + 1)]
        after = rng.random((len(envs), 2, 3), np.float32)
        terminated, truncated = rng.random((2, len(envs))) < 0.15
        batch = Batch(
            obs=observe(current[envs]),
            obs_next=observe(after),
            act=rng.integers(0, 4, len(envs)),
            rew=rng.random(len(envs), np.float32),
            terminated=terminated,
            truncated=truncated,
            info={"env": envs} | ({"late": {"t": envs + t}} if t % 4 == 3 else {}),
            policy={"hidden": torch.full((len(envs), 2), float(t))},
        )
        current[envs] = np.where((terminated | truncated)[:, None, None], after / 2, after)
        yield batch, envs


def assert_same(ours, theirs):
    if isinstance(theirs, Batch):
        assert set(ours.keys()) == set(theirs.keys())
        ours, theirs = ([each[key] for key in theirs.get_keys()] for each in (ours, theirs))
    if isinstance(theirs, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert isinstance(ours, torch.Tensor) == isinstance(theirs, torch.Tensor)
        np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), strict=True)


def filled(kind=VectorReplayBuffer, count=20, nested=False, **options):
    buffer = kind(14, ENVS, **options)
    for step in steps(count, nested):
        buffer.add(*step)
    return buffer


ATARI = {"stack_num": 4, "ignore_obs_next": True, "save_only_last_obs": True}
OPTIONS = [
    {},
    {"ignore_obs_next": True},
    {"stack_num": 3},
    {"stack_num": 2, "sample_avail": True, "save_only_last_obs": True},
    ATARI,
]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("compress", [False, True])
def test_everything_read_is_what_tianshous_own_buffer_gives(options, nested, compress, monkeypatch):
    monkeypatch.setattr("obsbuf._steps.frames._LEAST_COMPRESSED", 1)

    def run(kind):
        buffer = kind(14, ENVS, **options)
        for t, step in enumerate(steps(40, nested)):
            if t == 25:
                buffer.reset(keep_statistics=True)
            added = buffer.add(*step)
            slots = added[0]
            yield added, len(buffer), buffer.unfinished_index(), buffer.hasnull()
            yield buffer.next(slots), buffer.prev(slots), buffer.obs[slots], buffer.rew.copy()
            if len(buffer.sample_indices(0)):
                yield buffer.sample(5), buffer.sample(0), buffer[slots.tolist()]
                yield buffer.get(slots, "obs", stack_num=2), buffer[int(slots[0])].obs

    adapter = functools.partial(VectorReplayBuffer, compress=compress)
    for ours, theirs in zip(run(adapter), run(data.VectorReplayBuffer), strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("options", [{"obs": Field("T=4 84 84", "uint8", history="T")}, ATARI])
def test_compressed_frames_take_little_memory(options):
    buffer, no = VectorReplayBuffer(300, 1, compress=True, **options), np.zeros(1, bool)
    frames = np.zeros((1, 304, 84, 84), np.uint8)
    frames[0, np.arange(304), np.arange(304) % 84, 3] = 9
    for t in range(300):
        obs = {"obs": frames[:, t : t + 4], "obs_next": frames[:, t + 1 : t + 5]}
        buffer.add(Batch(**obs, act=[t], rew=[0.0], terminated=no, truncated=no))
    assert buffer._observations._buffer.nbytes < 300 * 84 * 84 / 10
    assert_same(buffer[[200]].obs, frames[:, 200:204])


def test_one_step_has_tianshous_types():
    ours, theirs = filled(), filled(data.VectorReplayBuffer)
    assert {key: type(part) for key, part in ours[1].items()} == {
        key: type(part) for key, part in theirs[1].items()
    }


@pytest.mark.parametrize("options", [{}, {"nested": True}, ATARI | {"compress": True}], ids=str)
def test_an_envs_own_buffer_reads_as_tianshous_and_refuses_steps(options):
    ours = filled(**options)
    theirs = filled(data.VectorReplayBuffer, **options)
    for mine, other in zip(ours.buffers, theirs.buffers, strict=True):
        assert_same(
            (mine.sample(3), mine[:], mine.obs[1:]), (other.sample(3), other[:], other.obs[1:])
        )
        assert_same(copy.deepcopy(mine)[:], other[:])
    with pytest.raises(TypeError, match="for reading"):
        ours.buffers[1].add(ours[0])
    ours.buffers[1].rew[0] = theirs.buffers[1].rew[0] = 7
    assert_same(ours[:], theirs[:])


@pytest.mark.parametrize("clone", [lambda buffer: buffer, copy.deepcopy], ids=["same", "copy"])
def test_resetting_an_envs_own_buffer_empties_its_slots(clone):
    ours, theirs = VectorReplayBuffer(10, 1), data.VectorReplayBuffer(10, 1)
    for buffer in (ours, theirs):
        for t in range(22):
            if t == 17:
                buffer.buffers[0].reset()
            buffer.add(one_step(obs=t, obs_next=t + 1))
    ours = clone(ours)
    assert ours.obs[:].tolist() == [17, 18, 19, 20, 21, 0, 0, 0, 0, 0]
    assert not ours.hasnull()
    assert_same(ours[:], theirs[:])


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("options", [{}, {"compress": True, "ignore_obs_next": True}], ids=str)
def test_tianshous_own_buffer_can_be_updated_from_this_one(options, nested):
    def run(kind):
        target = data.ReplayBuffer(40, **options)
        source = filled(kind, nested=nested, **options)
        return target.update(source), target.update(source.buffers[1]), target[:]

    assert_same(run(VectorReplayBuffer), run(data.VectorReplayBuffer))


def _agents(batch):
    names = np.array([f"player_{act}" for act in batch.act], object)
    batch.obs, batch.obs_next = (Batch(agent_id=names, obs=o) for o in (batch.obs, batch.obs_next))
    batch.rew = np.stack([batch.rew, -batch.rew], 1)


@pytest.mark.parametrize("options", [{}, {"ignore_obs_next": True}], ids=str)
@pytest.mark.parametrize("change", [_agents, lambda batch: batch.pop("obs_next")])
def test_steps_of_several_agents_or_without_obs_next_read_as_in_tianshou(change, options):
    def run(kind):
        buffer = kind(14, ENVS, **options)
        for t, (batch, envs) in enumerate(steps(12)):
            change(batch)
            buffer = copy.deepcopy(buffer) if t == 6 and kind is VectorReplayBuffer else buffer
            yield buffer.add(batch, envs), buffer.sample(4), buffer.hasnull()

    assert_same(list(run(VectorReplayBuffer)), list(run(data.VectorReplayBuffer)))


def test_a_key_of_an_observation_with_objects_may_not_come_or_go():
    buffer, obs = VectorReplayBuffer(4, 1), {"name": "a", "x": 1}
    buffer.add(one_step(obs, obs))
    for other in ({"name": "a"}, obs | {"y": 2}):
        with pytest.raises(obsbuf.StructureError, match="obs_next"):
            buffer.add(one_step(obs, other))
    assert len(buffer) == 1


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("options", [{}, {"ignore_obs_next": True}], ids=str)
@pytest.mark.parametrize("whole", [1, 17])
def test_observations_and_actions_widen_and_lose_nothing(whole, options, compress):
    ours = VectorReplayBuffer(14, ENVS, compress=compress, **options)
    theirs = data.VectorReplayBuffer(14, ENVS, **options)
    for t, (batch, envs) in enumerate(steps(20, nested=True)):
        floats = copy.deepcopy(batch)
        floats.act = np.float32(batch.act + (t >= whole) / 4)
        if t < whole:
            for key in ("obs", "obs_next"):
                batch[key].a = (batch[key].a * 9).astype(np.int64)
                floats[key].a = np.float32(batch[key].a)
        if t == whole:
            with pytest.raises(obsbuf.ContractError):
                ours.add(Batch(**floats.to_dict() | {"info": {"env": [[1, 2]] * len(envs)}}), envs)
            assert (ours.obs.a.dtype, ours.act.dtype) == (np.int64, np.int64)
            ours = pickle.loads(pickle.dumps(ours))
        assert_same(ours.add(batch if t < whole else floats, envs), theirs.add(floats, envs))
        if t >= whole:
            assert_same((ours[:], ours.buffers[2].obs.a), (theirs[:], theirs.buffers[2].obs.a))


def test_a_first_step_may_need_widening_and_a_declared_field_never_gets_it():
    buffer = VectorReplayBuffer(4, 1, action=Field((), "int64"))
    buffer.add(one_step(1, 0.1))
    with pytest.raises(obsbuf.DTypeError, match="act"):
        buffer.add(one_step(act=[0.5]))
    assert (buffer[:].obs.tolist(), buffer[:].obs_next.tolist()) == ([1], [0.1])


def test_set_batch_replaces_columns_also_with_another_buffers():
    def run(kind):
        buffer, other = filled(kind), filled(kind, count=30)
        buffer.set_batch(copy.copy(other._meta))
        return buffer[:], buffer.buffers[1][:]

    assert_same(run(VectorReplayBuffer), run(data.VectorReplayBuffer))


FAULTS = {
    "obs": (obsbuf.ShapeError, lambda b: b.update(obs=b.obs[:, :1])),
    "obs_next of another shape": (
        obsbuf.ShapeError,
        lambda b: b.update(obs_next=b.obs_next[..., :1]),
    ),
    "obs_next": (obsbuf.StructureError, lambda b: b.pop("obs_next")),
    "act": (obsbuf.DTypeError, lambda b: b.update(act=b.act * 1j)),
    "rew": (obsbuf.ShapeError, lambda b: b.update(rew=np.stack([b.rew, b.rew], 1))),
    "truncated": (obsbuf.StructureError, lambda b: b.pop("truncated")),
    "policy/hidden": (obsbuf.ShapeError, lambda b: b.policy.update(hidden=b.policy.hidden[:, :1])),
    "info/late": (obsbuf.StructureError, lambda b: b.info.update(late=b.act)),
}


@pytest.mark.parametrize("path", FAULTS)
def test_a_refused_step_changes_nothing(path):
    error, spoil = FAULTS[path]
    buffer, untouched = filled(), filled()
    batch, envs = next(steps(1, seed=1))
    batch.info.new = batch.rew
    spoil(batch)
    with pytest.raises(error) as caught:
        buffer.add(batch, envs)
    assert caught.value.path == path.split()[0]
    assert_same(buffer.sample(0), untouched.sample(0))
    assert_same(*(each.add(*next(steps(1))) for each in (buffer, untouched)))


def one_step(obs=0.0, obs_next=0.0, **parts):
    step = {"obs": [obs], "obs_next": [obs_next], "act": [0], "rew": [0]}
    return Batch(step | {"terminated": [False], "truncated": [False]} | parts)


def test_a_loop_over_the_buffer_gives_every_stored_step():
    ours, theirs = filled(count=3), filled(data.VectorReplayBuffer, count=3)
    assert_same(list(ours), [theirs[slot] for slot in theirs.sample_indices(0)])
    assert_same(list(filled()), list(filled(data.VectorReplayBuffer)))


def test_a_size_may_be_a_whole_float():
    assert VectorReplayBuffer(1e2, 2).maxsize == 100
    with pytest.raises(TypeError, match="total_size"):
        VectorReplayBuffer(2.5, 2)


def test_bfloat16_is_refused_with_a_fix_that_works():
    buffer, act = VectorReplayBuffer(4, 1), torch.ones(1, dtype=torch.bfloat16)
    with pytest.raises(obsbuf.DTypeError, match=r"act: .* Pass value\.float\(\)"):
        buffer.add(one_step(act=act))
    buffer.add(one_step(act=act.float()))
    assert buffer[:].act.tolist() == [1]


def test_the_first_value_does_not_round_later_ones():
    buffer = VectorReplayBuffer(4, 1)
    for value in (0, 0.75):
        buffer.add(one_step(rew=[value], info={"x": [value]}, policy={"h": torch.tensor([value])}))
    batch = buffer[:]
    assert batch.rew.tolist() == batch.info.x.tolist() == batch.policy.h.tolist() == [0, 0.75]


def test_declared_frames_are_transposed_and_stored_once():
    frames = np.random.default_rng(0).integers(0, 256, (300, 30, 20), np.uint8)
    field = Field("C=4 H=30 W=20", "uint8", history="C")
    buffer = VectorReplayBuffer(290, 1, obs=field)
    for t in range(290):
        buffer.add(one_step(*(frames[s : s + 4].transpose(1, 2, 0) for s in (t, t + 1))))
    assert_same(buffer[7].obs_next, frames[8:12])
    assert len(pickle.dumps(buffer)) < 2 * frames.nbytes


def test_a_schema_may_drop_the_other_keys():
    schema = obsbuf.Schema({"a": Field("2 3", "float64")}, unknown="ignore")
    for options in ({}, {"ignore_obs_next": True}):
        obs = filled(nested=True, obs=schema, **options)[:].obs_next
        assert (list(obs.keys()), obs.a.dtype) == (["a"], np.float64)


def test_columns_of_observations_read_like_arrays_and_cannot_be_written():
    ours, theirs = filled(count=3), filled(data.VectorReplayBuffer, count=3)
    for index in (slice(None), 0, -1, (0, 1), (slice(2, 9), 0), (..., 1), theirs.rew > 0):
        assert_same(ours.obs_next[index], theirs.obs_next[index])
    with pytest.raises(TypeError, match="`obs` is read-only"):
        ours.obs[0] = 0
    with pytest.raises(TypeError, match="`obs` is read-only"):
        ours.obs -= 1
    with pytest.raises(ValueError, match="read-only"):
        ours.obs[0][:] = 0
    for write in (lambda: np.asarray(ours.obs).fill(0), lambda: ours.obs.reshape(-1).fill(0)):
        with pytest.raises(ValueError, match="read-only"):
            write()
    assert_same(ours.obs == 0, theirs.obs == 0)
    assert_same((ours.obs.max(0), ours.obs.copy()), (theirs.obs.max(0), theirs.obs))
    with pytest.raises(TypeError, match="cannot be set"):
        ours.set_array_at_key(theirs.obs, "obs")
    with pytest.raises(IndexError, match="slot 4 holds no step"):
        ours[np.array([4])]


def test_columns_that_tianshou_adds_or_replaces_are_used():
    def run(kind):
        buffer = filled(kind)
        buffer.set_array_at_key(np.array([1.5, 2.5]), "extra", np.array([0, 6]), default_value=0)
        buffer._meta = Batch(**buffer._meta.__dict__, returns=np.arange(15.0))  # as CQL does
        buffer._meta["obs"] = buffer.obs * 2
        buffer.add(*next(steps(1)))
        return buffer.sample(0)

    assert_same(run(VectorReplayBuffer), run(data.VectorReplayBuffer))


@pytest.mark.parametrize(
    "parts", [{"obs_next": np.nan}, {"rew": [np.nan]}, {"info": {"a": [None]}}]
)
def test_a_null_is_reported_for_as_long_as_it_is_stored(parts):
    buffer, fine = VectorReplayBuffer(2, 1), {"info": {"a": ["text"]}}
    found = []
    for step in (fine, fine | parts, fine, fine):
        buffer.add(one_step(**step))
        found.append(buffer.hasnull())
    assert found == [False, True, True, False]


def _through_hdf5(buffer, path):
    buffer.save_hdf5(path)
    return VectorReplayBuffer.load_hdf5(path)


@pytest.mark.parametrize("count", [0, 20])
@pytest.mark.parametrize("options", [{"nested": True}, ATARI, ATARI | {"compress": True}], ids=str)
@pytest.mark.parametrize(
    "clone",
    [lambda b, _: pickle.loads(pickle.dumps(b)), lambda b, _: copy.deepcopy(b), _through_hdf5],
)
def test_a_saved_buffer_goes_on_as_the_original_does(clone, options, count, tmp_path):
    buffer = filled(count=count, **options)
    other = clone(buffer, tmp_path / "buffer.h5")
    for step in steps(6, "nested" in options, seed=2):
        assert_same(other.add(*step), buffer.add(*step))
        assert_same(other.unfinished_index(), buffer.unfinished_index())
        assert_same((other.sample(4), other[:]), (buffer.sample(4), buffer[:]))


def test_nothing_is_ignored():
    with pytest.raises(TypeError, match="alpha"):
        VectorReplayBuffer(4, 1, alpha=0.6)
    with pytest.raises(obsbuf.StructureError, match="history"):
        VectorReplayBuffer(4, 1, obs=Field("T=2 H=3 W=4", "uint8", history="T"), **ATARI)
    with pytest.warns(UserWarning, match="'entropy' is not stored"):
        VectorReplayBuffer(4, 1).add(one_step(entropy=[1.0]))
    with pytest.raises(ValueError, match="empty"):
        VectorReplayBuffer(4, 1).sample(2)
    with pytest.raises(ValueError, match="buffer_ids: expected distinct"):
        filled().add(next(steps(1))[0], [0, 0, 1])
    lanes = [filled(random_seed=seed).sample_indices(64) // 5 for seed in (1, 1, 2)]
    assert lanes[0].tolist() == lanes[1].tolist() != lanes[2].tolist()


@pytest.mark.slow
def test_dqn_reaches_the_same_weights_with_either_buffer():
    from tianshou.algorithm import DQN
    from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.env import DummyVectorEnv
    from tianshou.trainer import OffPolicyTrainerParams
    from tianshou.utils.net.common import Net

    def train(kind):
        torch.manual_seed(0)
        np.random.seed(0)
        envs = DummyVectorEnv([lambda: gymnasium.make("CartPole-v1")] * ENVS)
        envs.seed(0)
        space = gymnasium.spaces.Discrete(2, seed=0)
        net = Net(state_shape=4, action_shape=2, hidden_sizes=[8])
        policy = DiscreteQLearningPolicy(model=net, action_space=space, eps_training=0.3)
        optim = AdamOptimizerFactory(lr=0.01)
        dqn = DQN(policy=policy, optim=optim, n_step_return_horizon=3, target_update_freq=5)
        collector = data.Collector(dqn, envs, kind(300, ENVS), exploration_noise=True)
        params = OffPolicyTrainerParams(
            training_collector=collector,
            max_epochs=1,
            epoch_num_steps=600,
            collection_step_num_env_steps=30,
            update_step_num_gradient_steps_per_sample=0.1,
            batch_size=16,
            show_progress=False,
            verbose=False,
        )
        assert dqn.run_training(params).update_step == 20
        return torch.nn.utils.parameters_to_vector(net.parameters())

    assert torch.equal(train(VectorReplayBuffer), train(data.VectorReplayBuffer))


def test_adding_to_a_shallow_copy_leaves_the_buffer_as_it_was():
    buffer, theirs = filled(), filled(data.VectorReplayBuffer)
    other = copy.copy(buffer)
    for step in steps(5, seed=1):
        other.add(*step)
    assert_same(buffer[:], theirs[:])
    for step in steps(5, seed=1):
        theirs.add(*step)
    assert_same(other[:], theirs[:])


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_an_info_column_that_cannot_widen_takes_what_fits_and_blames_the_new_value(kind):
    buffer = VectorReplayBuffer(4, 1)

    def add(time):
        flags = {"terminated": [False], "truncated": [False]}
        info = {"time": kind([time])}
        buffer.add(Batch(obs=[0], obs_next=[0], act=[0], rew=[0], **flags, info=info))

    add(2**60 + 1)
    with pytest.raises(obsbuf.DTypeError, match=r"info/time: .*int64.*0\.5"):
        add(0.5)
    add(3.0)
    assert buffer[:].info.time.tolist() == [2**60 + 1, 3]

    buffer = VectorReplayBuffer(4, 1)
    add(0.5)
    with pytest.raises(obsbuf.DTypeError, match="info/time"):
        add(2**60 + 1)
