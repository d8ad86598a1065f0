import json
import os
import shutil
import tracemalloc

import h5py
import numpy as np
import pytest

from obsbuf import DeviceError, Field, Prioritized, ReplayBuffer
from obsbuf._memory import limits
from obsbuf._replay import records
from obsbuf._replay.saved import SavedSteps
from tests.support import ROOT, assert_same, linux_only
from tests.test_replay import NO, SERIAL, as_dict, counting

KEPT = ROOT / "tests/data/replay-2.h5"
VERSIONS = [ROOT / "tests/data/replay-1.h5", KEPT]


def small_buffer():
    """What `KEPT` holds."""
    obs = {
        "stack": Field("T=3 2", "uint8", history="T"),
        "a/b": (Field((), "float16"), Field("0", "bool")),
    }
    options = {"n_step": 2, "gamma": 0.5, "sampler": Prioritized(1, 0.5, eps=0), "device": None}
    buffer = counting(9, obs=obs, extras=SERIAL, num_envs=2, autoreset_mode="NextStep", **options)

    def arguments(serials):
        old, new = (
            {
                "stack": np.add.outer(at, [[0, 0], [1, 1], [2, 2]]),
                "a/b": (at, np.zeros((2, 0), bool)),
            }
            for at in (serials, serials + 1)
        )
        return old, serials, serials / 4, new, serials == 25, serials == 6

    for t in range(7):
        buffer.add(*arguments(t + np.array([0, 20])), extras=[-t, t])
    buffer.extend(*arguments(np.array([40, 41])), extras=[0, 0])
    batch = buffer.sample(100)
    buffer.update_priorities(batch.index, batch.action % 4 + 1)
    return buffer


def contents(buffer):
    return [as_dict(buffer.sample(64)), as_dict(buffer.sample_sequences(16, 2)), len(buffer)]


def assert_equal_contents(found, expected):
    assert_same(tuple(found), tuple(expected))


@pytest.mark.parametrize("path", VERSIONS, ids=lambda path: path.name)
def test_the_kept_file_of_each_version_opens_and_goes_on(path):
    assert_equal_contents(contents(ReplayBuffer.load(path)), contents(small_buffer()))


def test_without_the_generators_state_the_samples_would_differ():
    loaded = ReplayBuffer.load(KEPT)
    loaded._storage.random = 0
    assert (loaded.sample(64).index != small_buffer().sample(64).index).any()


def test_plain_h5py_reads_every_step(tmp_path):
    small_buffer().save(tmp_path / "saved.h5")
    with h5py.File(tmp_path / "saved.h5") as file:
        actions, frames = file["action"][:], file["frames/stack"][:]
        assert actions.tolist() == [3, 4, 5, 6, 22, 23, 24, 25, 40, 41]
        assert (frames[file["obs/stack"][:] + 2, 0, 0] == actions + 2).all()
        assert (file["frames/a%2Fb/0"][:][file["next_obs/a%2Fb/0"][:]] == actions + 1).all()
        assert len(frames) == 10 + 3 * 3
        assert [lane["steps"] for lane in json.loads(file["header"][0])["lanes"]] == [4, 4, 2]


def test_an_empty_buffer_and_one_without_observations_load(tmp_path):
    counting().save(tmp_path / "saved.h5")
    assert len(ReplayBuffer.load(tmp_path / "saved.h5")) == 0
    (buffer := counting(obs={})).add({}, [7], [0], {}, NO, NO)
    buffer.save(tmp_path / "saved.h5")
    assert ReplayBuffer.load(tmp_path / "saved.h5").sample(1).action.tolist() == [7]


def test_a_long_column_of_empty_values_loads(tmp_path):
    buffer, nothing = counting(50_000, obs=Field("0 3", "uint8")), np.zeros((50_000, 0, 3), int)
    buffer.extend({"obs": nothing, "next_obs": nothing}, 0, 0, None, False, False)
    buffer.save(tmp_path / "saved.h5")
    assert len(ReplayBuffer.load(tmp_path / "saved.h5")) == 50_000


def edited(tmp_path, change):
    with h5py.File(shutil.copy(KEPT, tmp_path / "edited.h5"), "r+") as file:
        header = json.loads(file["header"][0])
        change(file, header)
        del file["header"]
        text = np.array([json.dumps(header).encode()])
        file.create_dataset("header", data=text, chunks=(1,), fletcher32=True)
    return tmp_path / "edited.h5"


def test_a_file_from_a_gpu_loads_on_the_cpu_but_not_silently(tmp_path):
    path = edited(tmp_path, lambda _, header: header.update(device="cuda:77", storage="cuda:77"))
    with pytest.raises(DeviceError, match="cuda:77"):
        ReplayBuffer.load(path)
    assert ReplayBuffer.load(path, device="cpu").sample(1).action.device.type == "cpu"
    assert_equal_contents(contents(ReplayBuffer.load(path, device=None)), contents(small_buffer()))


def link_elsewhere(file, _):
    del file["action"]
    file["action"] = h5py.ExternalLink(str(KEPT), "action")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file, _: file.attrs.update(version=3), "upgrade obsbuf"),
        (lambda file, _: file.attrs.pop("format"), "not a saved replay buffer"),
        (lambda file, _: file["action"].resize(3, 0), "lengths disagree"),
        (lambda file, _: file["action"].__setitem__(..., 0), "checksum of action"),
        (lambda file, _: file["obs/stack"].__setitem__(0, -5), "lacks frames"),
        (lambda _, header: header.update(n_step="__import__('os')"), "n_step"),
        (link_elsewhere, "lacks action"),
    ],
)
def test_a_file_that_is_not_as_described_is_refused(change, message, tmp_path):
    with pytest.raises(ValueError, match=f"Cannot load .*{message}"):
        ReplayBuffer.load(edited(tmp_path, change))


@pytest.mark.parametrize("name", ["1", "2", "compressed-2", "joined-2"])
def test_damage_is_reported_or_harmless(name, tmp_path):
    kept, path, refused = ROOT / f"tests/data/replay-{name}.h5", tmp_path / "damaged.h5", 0
    data, expected = kept.read_bytes(), contents(ReplayBuffer.load(kept))
    flips = [
        data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
        for at in range(0, len(data), len(data) // 400 | 1)
    ]
    holes = [data[:at] + bytes(64) + data[at + 64 :] for at in range(0, len(data) - 64, 397)]
    for damaged in [*flips, *holes, *(data[:at] for at in range(0, len(data), 997))]:
        path.write_bytes(damaged)
        try:
            loaded = ReplayBuffer.load(path)
        except ValueError:
            refused += 1
        else:
            assert_equal_contents(contents(loaded), expected)
    assert refused > 100
    with pytest.raises(FileNotFoundError):
        ReplayBuffer.load(tmp_path / "absent.h5")


def test_without_checksums_damage_is_read_as_data(tmp_path, monkeypatch):
    small_buffer().save(path := tmp_path / "saved.h5")
    with h5py.File(path) as file:
        at = file["action"].id.get_chunk_info(0).byte_offset
    (data := bytearray(path.read_bytes()))[at] ^= 64
    path.write_bytes(data)
    with pytest.raises(ValueError, match="checksum of action"):
        ReplayBuffer.load(path)
    monkeypatch.setattr(SavedSteps, "verify", lambda _: None)
    assert 3 ^ 64 in ReplayBuffer.load(path).sample(500).action


def test_saving_and_loading_hold_no_second_copy(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (2001, 100_000), np.uint8)
    buffer = counting(2000, obs=Field("100000", "uint8"), device=None)
    buffer.extend(frames[:-1], np.arange(2000), np.zeros(2000), frames[1:], NO * 2000, NO * 2000)
    tracemalloc.start()
    buffer.save(tmp_path / "saved.h5")
    batch = ReplayBuffer.load(tmp_path / "saved.h5").sample(8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (
        peak < 30e6 < frames.nbytes < (tmp_path / "saved.h5").stat().st_size < 1.01 * frames.nbytes
    )
    assert np.array_equal(batch.next_obs, frames[batch.action + 1])


@linux_only
def test_the_file_is_flushed_then_renamed_and_then_its_folder_flushed(tmp_path, monkeypatch):
    calls, fsync, path = [], os.fsync, tmp_path / "saved.h5"

    def note(fd):
        calls.append((os.fstat(fd).st_ino, os.fstat(fd).st_size, path.exists()))
        fsync(fd)

    monkeypatch.setattr(os, "fsync", note)
    small_buffer().save(path)
    assert calls == [
        (each.stat().st_ino, each.stat().st_size, each == tmp_path) for each in (path, tmp_path)
    ]


@linux_only
def test_a_buffer_in_a_file_needs_no_memory_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "available_memory", lambda: 0)
    monkeypatch.setattr(records, "available_memory", lambda: 0)
    image, path = Field("1000000", "uint8"), tmp_path / "steps"
    with pytest.raises(MemoryError, match=r"storage=Path"):
        counting(40, obs=image)
    with counting(40, obs=image, storage=path) as buffer:
        for t in range(50):
            obs = np.full((1, 1_000_000), t, np.uint8)
            buffer.add(obs, [t], [1], obs + 100, [True], NO)
        batch = buffer.sample(4)
        assert (batch.next_obs == batch.action[:, None] + 100).all()
        assert 80e6 < buffer.nbytes <= path.stat().st_blocks * 512 < 90e6
        with pytest.raises(FileExistsError, match="new file"):
            counting(storage=path)
    assert not list(tmp_path.iterdir())
    with pytest.raises(OSError, match="another disk"):
        counting(10**7, obs=image, storage=path)
    with pytest.raises(DeviceError, match="use Path"):
        counting(storage=str(path))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("saves", [1, 2])
@pytest.mark.parametrize("resets_by_hand", [False, True])
def test_a_cleared_buffer_still_knows_a_reset_row_once_loaded(tmp_path, saves, resets_by_hand):
    def obs(*serials):
        return {"stack": np.add.outer(serials, [0, 1, 2]), "state": np.array(serials)}

    fields = {"stack": Field("T=3", "int64", history="T"), "state": SERIAL}
    options = {"num_envs": 2, "autoreset_mode": "NextStep", "device": None, "seed": 0}
    loaded = buffer = ReplayBuffer(8, obs=fields, action=SERIAL, **options)
    buffer.add(obs(0, 10), [0, 0], [1.0, 1.0], obs(1, 11), [False, True], [False, False])
    buffer.clear()
    for _ in range(saves):
        loaded.save(tmp_path / "b.h5")
        loaded = ReplayBuffer.load(tmp_path / "b.h5")
    assert len(loaded) == 0
    for each in (buffer, loaded):
        before = obs(1, 50 if resets_by_hand else 11)
        each.add(before, [1, 1], [0.0, 0.0], obs(2, 51), [False, False], [False, False])
        assert len(each) == 1 + resets_by_hand
    assert_same(as_dict(loaded.sample(16)), as_dict(buffer.sample(16)))
