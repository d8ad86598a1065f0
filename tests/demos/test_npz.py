"""npz files, laid out as each of five writers saves them."""

import io
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

from obsbuf import DemoError, Demos
from obsbuf._datasets.containers import open_container, zips
from obsbuf._datasets.containers.base import Handles
from tests.demos.array_files import (
    LFS_POINTER,
    SPAWN,
    assert_safe_to_share,
    manifest,
    open_as_listed,
    read_all,
    refusal,
)
from tests.demos.files import dataset, frames
from tests.support import assert_same

STEPS = np.arange(7.0)


def save(path, writer=np.savez_compressed, **arrays):
    writer(path, **{key: values for key, values in arrays.items() if values is not None})
    return path


def lists(demos, part):
    return [None if (rows := getattr(each, part)) is None else rows.tolist() for each in demos]


def imitation(path, **changes):
    arrays = {"obs": np.arange(9), "acts": STEPS, "rews": -STEPS, "indices": [3]}
    return save(path, **arrays | {"terminal": [True, False]} | changes)


def episode(path, first=1, rows=4, **changes):
    """DrQ-v2's. The action in each row is the number of the observation that it led to."""
    serials = first + np.arange(rows, dtype="f4")[:, None]
    action = serials * (serials > first)
    arrays = {"observation": serials, "action": action, "reward": action / 2}
    return save(path, **arrays | {"discount": np.ones((rows, 1), "f4")} | changes)


def column(path, key):
    return open_container(path, Handles()).read_tree(allow_external=False).find(key)


@manifest("npz")
def test_imitations_own_file(entry):
    demos = open_as_listed(entry)
    with np.load(dataset(entry["dir"]) / "final.npz") as file:
        assert_same(demos[55].obs, file["obs"][-201:])
        assert_same(demos[55].reward, file["rews"][-200:])
    assert demos.warnings[0] == "left out, as it is pickled: infos"
    assert "imitation sets it at time limits" in demos.warnings[1]
    timed = Demos.open(dataset(entry["dir"]), dones="truncated")[3]
    assert (timed.terminated.any(), np.flatnonzero(timed.truncated).tolist()) == (False, [199])


def test_imitation(tmp_path):
    demos = Demos.open(imitation(tmp_path / "a.npz"))
    assert lists(demos, "obs") == [[0, 1, 2, 3], [4, 5, 6, 7, 8]]
    assert lists(demos, "action") == [[0, 1, 2], [3, 4, 5, 6]]
    assert lists(demos, "terminated") == [[0, 0, 1], [0, 0, 0, 0]]
    assert lists(demos, "truncated") == [[0, 0, 0], [0, 0, 0, 1]]
    one = {"obs": np.arange(8), "indices": np.cumsum([]), "terminal": None, "rews": None}
    demos = Demos.open(imitation(tmp_path / "a.npz", **one))
    assert (demos.steps, lists(demos, "reward"), lists(demos, "terminated")) == (7, [None], [None])


def test_ogbench(tmp_path):
    arrays = {"observations": STEPS, "actions": -STEPS, "terminals": np.isin(STEPS, [2, 6])}
    demos = Demos.open(save(tmp_path / "a.npz", **arrays, qpos=2 * STEPS), device=None)
    assert lists(demos, "obs") == [[0, 1, 2], [3, 4, 5, 6]]
    assert lists(demos, "action") == [[0, -1], [-3, -4, -5]]
    assert lists(demos, "terminated") == lists(demos, "reward") == [None, None]
    assert demos[1].extras["qpos"].tolist() == [6, 8, 10, 12]
    batch = demos.sample(64)
    assert set(zip(batch.action, batch.next_obs, strict=True)) == {
        (-t, t + 1) for t in (0, 1, 3, 4, 5)
    }


def test_stable_baselines(tmp_path):
    arrays = {"obs": STEPS, "actions": -STEPS, "rewards": STEPS, "episode_returns": [3.0, 18.0]}
    demos = Demos.open(save(tmp_path / "a.npz", **arrays, episode_starts=np.isin(STEPS, [0, 3])))
    assert lists(demos, "obs") == lists(demos, "reward") == [[0, 1, 2], [3, 4, 5, 6]]
    assert (lists(demos, "terminated"), demos.warnings) == ([None, None], [])
    arrays["obs"] = np.array([f"recorded_images/{step}.jpg" for step in range(7)])
    warnings = Demos.open(save(tmp_path / "a.npz", **arrays, episode_starts=STEPS == 0)).warnings
    assert "the frames are outside the file" in warnings[0]
    assert "cuts 1 episodes, but episode_returns has 2" in warnings[-1]


def test_drq(tmp_path):
    episode(tmp_path / "20260101T000000_10_2.npz", 10, 3, discount=np.array([[1], [1], [0]], "f4"))
    episode(tmp_path / "20260101T000000_9_3.npz")
    demos = Demos.open(tmp_path)
    assert (demos.format, demos.warnings) == ("npz", [])
    assert lists(demos, "obs") == [[[1], [2], [3], [4]], [[10], [11], [12]]]
    assert lists(demos, "action") == [[[2], [3], [4]], [[11], [12]]]
    assert lists(demos, "reward") == [[1, 1.5, 2], [5.5, 6]]
    assert lists(demos, "terminated") == [[0, 0, 0], [0, 1]]
    assert lists(demos, "truncated") == [[0, 0, 1], [0, 0]]
    assert "the length in" in Demos.open(episode(tmp_path / "20260101T000000_0_4.npz")).warnings[0]
    assert "taken for dummies" in Demos.open(episode(tmp_path / "renamed.npz")).warnings[0]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_dreamer(tmp_path, is_terminal):
    rows = np.arange(4)
    flags = {"is_first": rows == 0, "is_terminal": (rows == 3) & is_terminal}
    others = {
        "observation": None,
        "image": frames(rows),
        "logprob": -rows,
        "discount": 1.0 * (rows < 3),
    }
    demos = Demos.open(episode(tmp_path / "20260101T000000-3fa2-4.npz", **flags, **others))
    assert_same(demos[0].obs, {"image": frames(rows)})
    assert (lists(demos, "action"), demos.warnings) == ([[[2], [3], [4]]], [])
    assert demos[0].extras["logprob"].tolist() == [-1, -2, -3]
    assert lists(demos, "terminated") == [[0, 0, is_terminal]]
    assert lists(demos, "truncated") == [[0, 0, not is_terminal]]
    several = episode(tmp_path / "chunk-4.npz", **flags | {"is_first": rows % 2 == 0}, **others)
    assert "is_first is set in row 2" in refusal(several)


def test_files_that_only_resemble_a_writers_get_a_draft(tmp_path):
    flat = {"observations": STEPS, "actions": STEPS}
    for path in (
        save(tmp_path / "d4rl.npz", **flat, terminals=STEPS == 6, rewards=STEPS),
        save(tmp_path / "unended.npz", **flat, terminals=STEPS == 3),
        episode(tmp_path / "unshifted-4.npz", action=np.ones(4)),
    ):
        assert "has an unknown layout" in refusal(path)


@pytest.mark.parametrize("count", [40, pytest.param(3000, marks=pytest.mark.slow)])
def test_a_folder_of_many_episodes_with_one_that_is_cut_short(tmp_path, count):
    for number in range(count):
        last = episode(tmp_path / f"20260101T000000_{number}_3.npz", 10 * number + 1)
    last.write_bytes(last.read_bytes()[:300])
    assert f"{last.name} is truncated" in refusal(tmp_path)
    with pytest.warns(UserWarning, match="Skipped"):
        demos = Demos.open(tmp_path, skip_bad=True, device=None)
    batch = demos.sample(256)
    assert_same(batch.action, batch.next_obs)
    assert batch.obs[:, 0].tolist() == (batch.index // 3 * 10 + batch.index % 3 + 1).tolist()


@pytest.mark.parametrize("writer", [np.savez, np.savez_compressed])
def test_rows_in_any_order(tmp_path, monkeypatch, writer):
    monkeypatch.setattr(zips, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(zips, "_MOST_MARKS", 8)
    rng = np.random.default_rng(0)
    values = rng.integers(0, 9, (500, 7, 5)).astype(">i2")
    path = save(tmp_path / "a.npz", writer, c=values, f=np.asfortranarray(values))
    for key in "cf":
        stored = column(path, key)
        for start, stop in np.sort(rng.integers(0, 501, (40, 2))).tolist():
            stored._member._handles.cache.clear()
            assert_same(stored.read(start, stop), values[start:stop].astype("i2"))
        assert_same(stored.take(np.array([1, 2, 499])), values[[1, 2, 499]].astype("i2"))
        assert_same(stored.whole(), values.astype("i2"))


def test_a_large_compressed_member_is_never_held_whole(tmp_path):
    with (
        zipfile.ZipFile(
            path := tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1
        ) as file,
        file.open("x.npy", "w") as member,
    ):
        header = {"descr": "|u1", "fortran_order": False, "shape": (64, 1 << 20)}
        np.lib.format.write_array_header_1_0(member, header)
        for row in range(64):
            member.write(bytes([row]) * (1 << 20))
    stored = column(path, "x")
    tracemalloc.start()
    try:
        assert [stored.read(row, row + 1)[0, -1] for row in (63, 5, 40)] == [63, 5, 40]
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def test_object_arrays_are_never_loaded(tmp_path):
    traps = np.array([Trap()] * 9)
    assert read_all(Demos.open(imitation(tmp_path / "a.npz", infos=traps)))
    assert "obs is pickled" in refusal(imitation(tmp_path / "a.npz", obs=traps))


def replaced(path, old, new):
    data = path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new))


def with_obs(path, data):
    with zipfile.ZipFile(imitation(path, obs=None), "a", zipfile.ZIP_DEFLATED) as file:
        file.writestr("obs.npy", data)


def header(*shape):
    facts = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(data := io.BytesIO(), facts)
    return data.getvalue()


def claim(path, size):
    """Give the last member another size in the list of members."""
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, size)
    path.write_bytes(data)


FAULTS = {
    "is a Git LFS pointer": lambda p: p.write_bytes(LFS_POINTER),
    "is not a zip archive (it is empty)": lambda p: p.write_bytes(b""),
    "is damaged in acts.npy": lambda p: replaced(
        imitation(p, writer=np.savez), STEPS.tobytes(), (STEPS + 1).tobytes()
    ),
    "obs is damaged: it has no valid array header": lambda p: with_obs(p, b"\x93NUMPY\1\0\2\0{("),
    "(9, 1000000000) needs 9,000,000,000 bytes": lambda p: with_obs(p, header(9, 10**9)),
    "has an item of": lambda p: with_obs(p, header(10**15, 0)),
    "or a zip bomb": lambda p: claim(imitation(p), 1 << 31),
    "is damaged in obs.npy": lambda p: (with_obs(p, header(9, 2) + bytes(9)), claim(p, 146)),
    "obs has 7 rows for 7 actions in 2 episodes": lambda p: imitation(p, obs=STEPS),
    "indices reaches row 9": lambda p: imitation(p, indices=[9]),
    "terminal has 1 rows for 2 episodes": lambda p: imitation(p, terminal=[True]),
    "reward has 3 rows for 4 actions": lambda p: episode(p, reward=np.zeros(3)),
}


@pytest.mark.parametrize("text", FAULTS)
def test_bad_files_are_refused_by_cause(tmp_path, text):
    FAULTS[text](path := tmp_path / "a.npz")
    assert text in refusal(path)


def test_a_file_that_is_saved_again_is_noticed(tmp_path):
    demos = Demos.open(imitation(tmp_path / "a.npz"))
    imitation(tmp_path / "a.npz", rews=None)
    with pytest.raises(DemoError, match="has changed since it was opened"):
        read_all([demos[0]])


@SPAWN
def test_threads_and_processes(tmp_path, monkeypatch, spawn):
    monkeypatch.setattr(zips, "BLOCK_BYTES", 5000)
    path = imitation(tmp_path / "a.npz", obs=frames(range(9), (64, 64, 3)))
    assert_safe_to_share(path, spawn=spawn)
