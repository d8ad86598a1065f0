"""`load` with another capacity, number of envs, `n_step` or `compress`."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from obsbuf import Demos, DTypeError, Field, Prioritized, ReplayBuffer
from obsbuf._replay import buffer as replay
from obsbuf._replay import saved, saving
from obsbuf._replay.device import DeviceStorage
from tests.support import ROOT, assert_same
from tests.test_replay import SERIAL, as_dict, counting

pytestmark = pytest.mark.filterwarnings("ignore:obsbuf")

RUN, EXTENDED, NEW = 7000, 50, 60  # serial numbers of one env; the "envs" of other steps
OBS = {"stack": Field("T=3 40", "int64", history="T"), "state": SERIAL}


def step(serials):
    """An episode ends after every seventh step. All else follows from the serial number."""

    def obs(at):
        stack = np.add.outer(at, np.arange(3))[..., None] * (np.arange(40) % 9 == 0)
        return {"stack": stack, "state": at}

    serials = np.asarray(serials)
    return obs(serials), serials, serials * 0 + 1, obs(serials + 1), serials % 7 == 6, serials < 0


def filled(lengths, extended=0, capacity=40, **options):
    options = {"sampler": Prioritized(1, 1, eps=0), "device": None, "seed": 0} | options
    envs = len(lengths)
    buffer = ReplayBuffer(capacity * envs, obs=OBS, action=SERIAL, num_envs=envs, **options)
    for t in range(max(lengths)):
        active = [env for env, length in enumerate(lengths) if t < length]
        serials = np.array(active) * RUN + t
        buffer.add(*step(serials), envs=active, priority=1 + serials % 3)
    if extended:
        buffer.extend(*step(EXTENDED * RUN + np.arange(extended)))
    return buffer


def held(buffer):
    """The serial numbers, once every step has been checked."""
    storage = buffer._open()
    lanes = enumerate(storage.spans())
    index = np.concatenate([storage.settings.indices(n, np.arange(*span)) for n, span in lanes])
    batch, steps = buffer.get(index), buffer.get(index, read={"action": [0, 1, 2]})
    serials, covered = batch.action, batch.reward.astype(int)
    assert_same(batch.obs, step(serials)[0])
    assert_same(batch.next_obs, step(serials + covered - 1)[3])
    assert ((steps.action == serials[:, None] + np.arange(3)) | ~steps.mask["action"]).all()
    assert (covered <= 7 - serials % 7).all()
    masses = storage.reader({"mass": storage.settings.columns["mass"]})(index)["mass"]
    assert (masses == 1 + serials % 3)[serials < EXTENDED * RUN].all()
    assert len(set(serials)) == len(serials) == len(buffer)
    return set(serials.tolist())


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 60), min_size=1, max_size=4).filter(any),
    st.sampled_from([0, 0, 9]),
    st.integers(1, 200),
    st.integers(1, 5),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_the_newest_steps_that_fit_are_kept(tmp_path_factory, lengths, extended, room, envs, flags):
    was_compressed, compress, in_small_pieces = flags
    old = filled(lengths, extended, gamma=1, compress=was_compressed)
    with pytest.MonkeyPatch.context() as patch:
        for module in (saved, saving) * in_small_pieces:
            patch.setattr(module, "PIECE_BYTES", 1500)
        old.save(path := tmp_path_factory.mktemp("saved") / "saved.h5")
        new = ReplayBuffer.load(path, capacity=room, num_envs=envs, n_step=3, compress=compress)
    assert (new.num_envs, new.n_step, new.gamma, new.compress) == (envs, 3, 1, compress)
    before, after = held(old), held(new)
    assert after <= before
    if envs != len(lengths):
        assert len(after) == min(len(before), new.capacity)
    elif not extended:
        assert len(after) == sum(min(length, 40, new.capacity // envs) for length in lengths)
    for env in range(len(lengths) * (not extended)):
        own = sorted(serial for serial in before if serial // RUN == env)
        kept = sorted(after.intersection(own))
        assert kept == own[len(own) - len(kept) :]

    for t in range(new.capacity // envs):
        new.add(*step((NEW + np.arange(envs)) * RUN + t))
        assert t > 2 or held(new)
    assert min(held(new)) >= EXTENDED * RUN


@pytest.mark.parametrize(("old", "new"), [(1, 6), (6, 1), (4, 3)])
def test_with_other_envs_the_oldest_steps_still_go_first_and_episodes_stay_whole(
    old, new, tmp_path
):
    length = 840 // old
    filled([length] * old, capacity=length, gamma=1).save(tmp_path / "saved.h5")
    buffer = ReplayBuffer.load(tmp_path / "saved.h5", num_envs=new, n_step=7)
    batch = buffer.sample(5000)
    ends = np.minimum(7 - batch.action % 7, length - batch.action % RUN)
    assert len(set(batch.action[batch.reward != ends] // 7)) < new
    for t in range(420 // new):
        buffer.add(*step((NEW + np.arange(new)) * RUN + t))
    assert (
        min(serial % RUN for serial in held(buffer) if serial < NEW * RUN) >= length / 2 - 7 * new
    )


def test_no_episode_is_split_while_there_is_room(tmp_path):
    filled([28], gamma=1).save(tmp_path / "saved.h5")
    buffer = ReplayBuffer.load(tmp_path / "saved.h5", num_envs=16, capacity=1000)
    starts = buffer.sample(99, read={"action": range(7)}, from_start=True).action[:, 0]
    assert set(starts) == {0, 7, 14, 21}


def test_with_the_same_envs_indices_stay_and_running_episodes_go_on(tmp_path):
    (old := filled([10, 10], gamma=1)).save(tmp_path / "saved.h5")
    for capacity in (6, 1000):
        new = ReplayBuffer.load(tmp_path / "saved.h5", capacity=capacity, n_step=2, gamma=0.5)
        assert_same(index := new.newest(), old.newest())
        new.add(*step([10, RUN + 10]))
        assert new.get(index).reward.tolist() == [1.5, 1.5]


def test_a_file_of_version_1_takes_the_options_too():
    loaded = ReplayBuffer.load(ROOT / "tests/data/replay-1.h5", num_envs=1, capacity=99, n_step=1)
    batch = loaded.sample(300)
    assert set(batch.action) == {3, 4, 5, 6, 22, 23, 24, 25, 40, 41}
    assert (batch.next_obs["stack"][:, 2, 0] == batch.action + 3).all()


def test_tensors_save_and_load_what_the_host_does(tmp_path, monkeypatch):
    (old := filled([30, 50, 3], 9, gamma=1, compress=True)).save(tmp_path / "host.h5")
    with monkeypatch.context() as patch:
        patch.setattr(replay, "_storage", lambda settings, *_: DeviceStorage(settings, "cpu"))
        ReplayBuffer.load(tmp_path / "host.h5", num_envs=2, compress=False).save(tmp_path / "t.h5")
    assert held(ReplayBuffer.load(tmp_path / "t.h5")) == held(old)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"capacity": 0}, ValueError),
        ({"capacity": 10**30}, MemoryError),
        ({"num_envs": 1.5}, TypeError),
        ({"gamma": 2}, ValueError),
        ({"compress": "yes"}, TypeError),
        ({"n_step": 2}, DTypeError),
    ],
)
def test_a_bad_option_is_named_and_the_file_is_not_blamed(options, error, tmp_path):
    counting(reward=SERIAL).save(tmp_path / "saved.h5")
    name = "reward" if "n_step" in options else next(iter(options))
    with pytest.raises(error, match=f"^{name}: |lower the {name}"):
        ReplayBuffer.load(tmp_path / "saved.h5", **options)


def many_fields(compress=False):
    """What tests/data/replay-joined-2.h5 holds."""
    fields = {f"k{n}": Field((n % 3,), ("int16", "float64")[n % 2]) for n in range(40)}
    buffer = counting(9, obs=fields | OBS, sampler=Prioritized(), device=None, compress=compress)

    def obs(at, stacks):  # one field jumps where the others go on
        small = {key: np.full((1, *field.shape), at) for key, field in fields.items()}
        return small | stacks | {"k1": np.full((1, 1), at % 5 and at)}

    for t in range(12):
        old, action, reward, new, ended, no = step([t])
        buffer.add(obs(t, old), action, reward, obs(t + 1, new) | {"k1": [[t + 1]]}, ended, no)
    return buffer


@pytest.mark.parametrize("compress", [False, True])
def test_many_fields_share_a_few_datasets(compress, tmp_path):
    (old := many_fields(compress)).save(path := tmp_path / "saved.h5")
    with h5py.File(path) as file:
        assert set(file["joined"]) == {"steps", "frames-1", *["frames-3"] * (not compress)}
    expected = as_dict(old.sample(50))
    for each in (path, ROOT / "tests/data/replay-joined-2.h5"):
        for options in ({}, {"compress": not compress}):
            assert_same(as_dict(ReplayBuffer.load(each, **options).sample(50)), expected)
    assert ReplayBuffer.load(path).nbytes <= old.nbytes + 2000
    batch = Demos.open(path, device=None).sample(50)
    assert (batch.next_obs["k5"] == batch.action[:, None] + 1).all()
    assert_same(batch.obs["stack"], step(batch.action)[0]["stack"])
