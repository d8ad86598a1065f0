"""Batches from disk. Each row holds its own serial number, so a sample checks itself."""

import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from obsbuf import DemoError, Demos, Field, Mixture, ReplayBuffer, StructureError, convert
from obsbuf._datasets import columns, sampling
from tests.demos.files import demo, frames, maniskill, robomimic, run, trajectory, write
from tests.support import ROOT, assert_same

LENGTHS = (5, 1, 0, 9)
SERIALS = [1000 * number + step for number, steps in enumerate(LENGTHS) for step in range(steps)]


@pytest.fixture(params=["original", "converted", "kept in memory"])
def path(request, tmp_path, monkeypatch):
    if request.param != "kept in memory":
        monkeypatch.setattr(sampling, "_KEPT_BYTES", 0)
        monkeypatch.setattr(columns, "PIECE_BYTES", 1500)
    original = maniskill(tmp_path / "a.h5", LENGTHS, compression=1)
    convert(original, tmp_path / "converted")
    return tmp_path / "converted" if request.param == "converted" else original


def verify(fields):
    """Returns the serial numbers, once every field agrees with them."""
    serials = np.asarray(fields["action"])[..., 0].astype(int)
    for key, shift in {"obs": 0, "next_obs": 1}.items():
        rgb = np.asarray(fields[key]["hand"]["rgb"])
        assert_same(rgb, frames(serials.ravel() + shift).reshape(rgb.shape))
        assert_same(np.asarray(fields[key]["state"])[..., 0], serials + float(shift))
    assert_same(np.asarray(fields["reward"]), serials.astype("f4") / 2)
    assert_same(np.asarray(fields["terminated"]), serials == 4)
    assert_same(np.asarray(fields["truncated"]), np.isin(serials, (1000, 3008)))
    return serials


def fields_of(batch):
    return {name: getattr(batch, name) for name in batch.__slots__}


def test_every_step_is_drawn_evenly_and_whole(path):
    batch = Demos.open(path, seed=0, gamma=0.5).sample(1500)
    serials = verify(fields_of(batch))
    assert np.array(SERIALS)[batch.index].tolist() == serials.tolist()
    assert np.bincount(batch.index, minlength=len(SERIALS)).min() > 70
    assert batch.discount.tolist() == np.where(serials == 4, 0, 0.5).tolist()
    assert isinstance(batch.weight, torch.Tensor)
    assert (batch.weight == 1).all()


def test_sequences_stay_within_an_episode(path):
    demos = Demos.open(path, device=None, seed=0)
    batch = demos.sample_sequences(200, length=5)
    serials = verify(fields_of(batch))
    assert set(serials[:, 0]) == {0, *range(3000, 3005)}
    assert (np.diff(serials) == 1).all()
    assert_same(batch.first, serials % 1000 == 0)
    with pytest.raises(DemoError, match=r"longest episode has 9.*pad=True"):
        demos.sample_sequences(1, length=10)


def test_action_chunks_are_padded_and_read_one_observation(path):
    dataset = Demos.open(path).dataset(4, pad=True, obs_length=1, next_obs=False)
    assert len(dataset) == len(SERIALS)
    item = dataset[3]
    assert (item["action"].ravel().tolist(), item["weight"].tolist()) == (
        [3, 4, 4, 4],
        [1, 1, 0, 0],
    )
    assert_same(item["obs"]["hand"]["rgb"], frames([3]))
    assert "next_obs" not in item
    with pytest.raises(IndexError):
        dataset[len(SERIALS)]


def test_steps_without_a_successor_are_left_out_and_nothing_is_invented(tmp_path):
    demos = Demos.open(robomimic(tmp_path / "a.h5", demo(0, 3), demo(1, 1)), device=None, seed=0)
    batch = demos.sample(99)
    assert set(batch.action.ravel()) == {0, 1}
    assert (batch.reward, batch.terminated, batch.truncated, batch.discount) == (None,) * 4
    batch = demos.sample(99, next_obs=False)
    assert (set(batch.action.ravel()), batch.next_obs) == ({0, 1, 2, 1000}, None)
    with pytest.raises(DemoError, match="next_obs=False"):
        Demos.open(robomimic(tmp_path / "b.h5", demo(0, 1))).sample(1)
    batch = Demos.open(robomimic(tmp_path / "c.h5", {"actions": np.ones((1, 2))})).sample(1)
    assert (batch.obs, batch.next_obs, batch.action.tolist()) == (None, None, [[1, 1]])


def test_batches_stay_yours_under_threads_and_after_closing(path):
    with Demos.open(path) as demos, ThreadPoolExecutor(4) as threads:
        batches = list(threads.map(demos.sample, [8, 8, 9] * 8))
    for batch in batches:
        verify(fields_of(batch))
    with pytest.raises(DemoError, match="closed"):
        demos.sample(1)


def _send_indices(demos, queue):
    queue.put(demos.sample(40).index.tolist())


def test_a_seed_repeats_and_each_process_has_its_own_stream(tmp_path):
    path = maniskill(tmp_path / "a.h5")
    demos, queue = (
        Demos.open(path, seed=1, device=None),
        multiprocessing.get_context("spawn").Queue(),
    )
    for method in ("fork", "fork", "spawn"):
        worker = multiprocessing.get_context(method).Process(
            target=_send_indices, args=(demos, queue)
        )
        worker.start()
        worker.join()
    own = demos.sample(40).index.tolist()
    assert own == Demos.open(path, seed=1).sample(40).index.tolist()
    assert len({tuple(own), *(tuple(queue.get(timeout=5)) for _ in range(3))}) == 4


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loader_with_workers_gives_each_step_once(tmp_path, monkeypatch, method):
    monkeypatch.setattr(sampling, "_KEPT_BYTES", 0)
    demos = Demos.open(maniskill(tmp_path / "a.h5", LENGTHS, compression=1))
    demos.sample(8)  # so that files are open, and threads run, before the fork
    workers = {"num_workers": 2 if method == "fork" else 1, "multiprocessing_context": method}
    loader = DataLoader(demos.dataset(), batch_size=4, shuffle=True, timeout=100, **workers)
    assert sorted(serial for batch in loader for serial in verify(batch)) == SERIALS


def test_transitions_come_in_order_and_in_pieces(path):
    pieces = list(Demos.open(path)._transitions())
    assert np.concatenate([verify(piece) for piece in pieces]).tolist() == SERIALS
    firsts = np.concatenate([piece["first"] for piece in pieces])
    assert_same(firsts, np.array(SERIALS) % 1000 == 0)


def test_a_buffer_takes_every_step_and_mixes_with_the_file(path):
    demos = Demos.open(path, seed=0)
    buffer = ReplayBuffer(99, obs=demos.schema, action=demos.action_schema, seed=0)
    buffer.extend(demos)
    assert len(buffer) == demos.steps
    assert set(verify(fields_of(buffer.sample(500)))) == set(SERIALS)
    mixture = Mixture({buffer: 0.75, demos: 0.25})
    assert verify(fields_of(mixture.sample(16))).shape == (16,)
    assert verify(fields_of(mixture.sample_sequences(8, 3))).shape == (8, 3)


@pytest.mark.parametrize("is_converted", [False, True])
def test_large_frames_are_sampled_from_episodes_that_share_their_datasets(tmp_path, is_converted):
    shape = (64, 64, 5)  # a chunk each, once converted
    path = write(tmp_path / "a.h5", {"traj_0": trajectory(0, 4) | {"obs": frames(range(5), shape)}})
    with h5py.File(path, "a") as file:
        file["traj_1"] = file["traj_0"]
    if is_converted:
        convert(path, path := tmp_path / "b.h5")
    demos = Demos.open(path, device=None, seed=0)
    for _ in range(50):
        batch = demos.sample(3)
        assert_same(batch.obs, frames(batch.index % 4, shape))
        assert_same(batch.next_obs, frames(batch.index % 4 + 1, shape))


def test_a_flag_is_filled_in_on_last_steps_only_by_that_name(tmp_path):
    path = robomimic(tmp_path / "a.h5", demo(0, 3))
    with pytest.raises(ValueError, match="'last'"):
        Demos.open(path, terminated=True)
    with pytest.raises(DemoError, match="finite float32"):
        Demos.open(path, reward=1e39)
    run("convert", path, tmp_path / "b.h5", "--terminated", "last", "--truncated", "false")
    (episode,) = Demos.open(tmp_path / "b.h5")
    assert (episode.terminated.tolist(), episode.truncated.tolist()) == ([0, 0, 1], [0, 0, 0])


def test_extend_names_what_the_file_lacks(tmp_path):
    demos = Demos.open(robomimic(tmp_path / "a.h5", demo(0, 3), demo(1, 1), demo(2, 2)))
    buffer = ReplayBuffer(9, obs=demos.schema, action=demos.action_schema, seed=0)
    with pytest.raises(StructureError, match="reward="):
        buffer.extend(demos, terminated=False, truncated=False)
    buffer.extend(demos, reward=0.0, terminated=False, truncated=False)
    batch = buffer.sample(99)
    assert (len(buffer), set(batch.action.ravel().tolist())) == (3, {0, 1, 2000})
    assert batch.next_obs["pos"][:, :1].equal(batch.action + 1)


@pytest.mark.parametrize("history", [None, ("C", 3)])
def test_a_saved_buffer_opens_as_episodes(tmp_path, history):
    def obs(serials):
        stacks = [np.concatenate(frames(range(s, s + 3), (2, 2, 1)), -1) for s in serials]
        return {"a/b": np.stack(stacks), "serial": serials}

    schema = {"a/b": Field("2 2 C=3", "uint8", history=history), "serial": Field((), "int64")}
    number = Field((), "int64")
    buffer = ReplayBuffer(20, obs=schema, action=number, extras=number, num_envs=2)
    for step in range(13):  # env 0 ends an episode at step 5, and env 1 jumps at step 8
        serials = np.array([step + 50 * (step > 5), 100 + step + 50 * (step > 7)])
        flags = [step == 5, False], [False, False]
        buffer.add(obs(serials), serials, [1.0, 2.0], obs(serials + 1), *flags, extras=-serials)
    buffer.save(saved := tmp_path / "buffer.h5")
    facts = json.loads(run("inspect", saved, "--json").stdout)
    assert (facts["format"], facts["episodes"], facts["steps"]) == ("obsbuf", 4, len(buffer))
    convert(saved, tmp_path / "out.h5")
    for demos in (Demos.open(saved, device=None), Demos.open(tmp_path / "out.h5", device=None)):
        assert [(e.action[0], len(e.action)) for e in demos] == [
            (3, 3),
            (56, 7),
            (103, 5),
            (158, 5),
        ]
        assert_same(demos[0].obs, obs(np.arange(3, 7)))
        assert_same(demos[0].extras, {"value": -demos[0].action})
        batch = demos.sample(50)
        assert_same((batch.obs, batch.next_obs), (obs(batch.action), obs(batch.action + 1)))
    (tmp_path / "bad.h5").write_bytes(saved.read_bytes().replace(b"\0\0\x80?" * 4, bytes(16)))
    with pytest.raises(DemoError, match="damaged"):
        Demos.open(tmp_path / "bad.h5")


@pytest.mark.slow
def test_the_example_trains_from_demonstrations():
    options = "--workers", "2", "--updates", "1", "--episodes", "2"
    command = [sys.executable, ROOT / "examples/dapg.py", *options]
    output = subprocess.run(command, capture_output=True, text=True, timeout=150, check=True).stdout
    assert "update 1" in output
