"""What comes before training: select, stats, resize, sparse rewards, sources and frame stacks."""

import copy
import dataclasses
import json
import pickle
import subprocess
import sys

import gymnasium
import h5py
import numpy as np
import pytest
from PIL import Image

import obsbuf
from obsbuf import DemoError, Demos, Field, ReplayBuffer, ShapeError, convert
from obsbuf._datasets import columns, registry
from tests.demos.files import (
    assert_same_episodes,
    demo,
    frames,
    maniskill,
    robomimic,
    run,
    trajectory,
    write,
)
from tests.demos.test_statistics import assert_figures, figures
from tests.support import assert_same


@pytest.fixture
def path(tmp_path):
    return maniskill(tmp_path / "demos.h5", (5, 3, 4, 6), compression="gzip")


def damage(path, name):
    with h5py.File(path, "r") as file:
        chunk = file[name].id.get_chunk_info(0)
    with path.open("rb+") as file:
        file.seek(chunk.byte_offset)
        file.write(b"\xff" * chunk.size)


def test_a_selection_is_demonstrations_of_its_own(path):
    with Demos.open(path, seed=0, device=None, n_step=2) as demos:
        expected, part = [demos[3], demos[1]], demos.select([-1, 0, 1]).select(np.array([0, 2]))
        assert len(demos.select([])) == 0
    for each in (part, pickle.loads(pickle.dumps(part))):
        assert (len(each), each.steps, each.schema) == (2, 9, demos.schema)
        assert_same_episodes(each, expected)
        batch = each.sample(300)
        assert set(batch.action.ravel()) == {*range(3000, 3006), *range(1000, 1003)}
        assert (batch.next_obs["state"] - batch.obs["state"]).max() == 2
    with pytest.raises(DemoError, match="closed"):
        demos.sample(1)
    part.close()
    assert part._handles.is_closed


def test_selections_repeat_under_a_seed_and_refuse_what_is_no_number(path):
    first, second = (Demos.open(path, seed=1).select(range(1, 4)) for _ in range(2))
    assert_same(first.sample(20).index, second.sample(20).index)
    for episodes, error in (([3], IndexError), ([0.0], TypeError), (np.ones(3, bool), TypeError)):
        with pytest.raises(error):
            first.select(episodes)


def test_stats_are_over_steps_and_read_only_the_named_fields(path):
    damage(path, "traj_1/obs/hand/rgb")
    demos, truth = Demos.open(path).select([1, 3]), [trajectory(1, 3), trajectory(3, 6)]
    found = demos.stats(["action", "obs/state", "obs/base", "next_obs/state"])
    assert list(found) == ["action", "obs/state", "obs/base/rgb", "next_obs/state"]
    assert_figures(found["action"], figures(np.concatenate([t["actions"] for t in truth])))
    for name, rows in (("obs", slice(-1)), ("next_obs", slice(1, None))):
        states = np.concatenate([t["obs"]["state"][rows] for t in truth])
        assert_figures(found[f"{name}/state"], figures(states))
    pictures = np.concatenate([t["obs"]["base"]["rgb"][:-1] for t in truth])
    assert_figures(found["obs/base/rgb"], figures(pictures, (0, 1, 2)))
    with pytest.raises(DemoError, match=r"no path 'state'.*obs/state"):
        demos.stats("state")


def test_reading_an_episodes_actions_reads_no_frames(path):
    damage(path, "traj_1/obs/hand/rgb")
    with Demos.open(path) as demos:
        episodes = list(demos)
        assert episodes[1].action.ravel().tolist() == [1000, 1001, 1002]
        with pytest.raises(DemoError, match="damaged"):
            _ = episodes[1].obs
        copies = copy.copy(demos[0]), pickle.loads(pickle.dumps(demos[0]))
        copies += (dataclasses.replace(demos[0]),)
        episodes[2].obs = "mine"
        assert (episodes[2].next_obs, episodes[2].obs) == (None, "mine")
    path.unlink()
    for each in (episodes[0], *copies):
        assert_same(each.obs, trajectory(0, 5)["obs"])


@pytest.mark.parametrize("to", ["obsbuf", "robomimic", "minari"])
def test_each_episode_keeps_its_source_through_merges(tmp_path, to):
    days = [maniskill(tmp_path / day / "demo.h5", (2,)) for day in ("mon", "tue")]
    convert(days, tmp_path / "both-v0", to=to)
    convert(tmp_path / "both-v0", tmp_path / "again.h5")
    assert [episode.source for episode in Demos.open(tmp_path / "again.h5")] == [*map(str, days)]


def test_colour_is_averaged_and_depths_and_labels_are_not(tmp_path):
    rgb, labels = frames(range(3), (40, 60, 3)), frames(range(3), (40, 60, 1)) // 100 * 100
    obs = {"rgb": rgb, "first": rgb.transpose(0, 3, 1, 2), "floats": rgb.astype("f4")}
    obs |= {"labels": labels, "depth": labels[..., 0].astype("f4"), "pos": np.ones((3, 2))}
    file = robomimic(tmp_path / "in.h5", demo(0, 3, obs=obs, next_obs=obs))
    episode = Demos.open(file, resize=(20, 12))[0]
    small = np.stack([Image.fromarray(each).resize((12, 20), Image.BILINEAR) for each in rgb])
    for found in (episode.obs, episode.next_obs):
        assert_same(found["rgb"], small)
        assert_same(found["first"], small.transpose(0, 3, 1, 2))
        np.testing.assert_allclose(found["floats"], small, atol=1)
        assert_same(found["labels"], labels[:, 1::2, 2::5])
        assert_same(found["depth"], labels[:, 1::2, 2::5, 0].astype("f4"))
        assert_same(found["pos"], obs["pos"])


def test_resize_names_a_field_of_the_file_or_of_the_result(path, tmp_path):
    fields, obs = {"rgb": ["hand/rgb", "base/rgb"]}, {"rgb": Field("C=6 H=4 W=5", "uint8")}
    results = [
        Demos.open(path, resize=names, fields=fields, obs=obs)
        for names in ({"rgb": (4, 5)}, {"hand": [4, 5], "obs/base/rgb": (4, 5)})
    ]
    assert_same_episodes(*results)
    assert results[0].sample(2).obs["rgb"].shape == (2, 6, 4, 5)
    assert run("convert", path, tmp_path / "out.h5", "--resize", "hand=4x5").exit_code == 0
    shapes = Demos.open(tmp_path / "out.h5").schema.fields
    assert (shapes["hand/rgb"].shape, shapes["base/rgb"].shape) == ((4, 5, 3), (8, 10, 3))
    for sizes, text in (({"state": (4, 4)}, "hand/rgb, base/rgb"), ((9999, 9999), "over")):
        with pytest.raises(DemoError, match=text):
            Demos.open(path, resize=sizes)
    with pytest.raises(TypeError, match="height, width"):
        Demos.open(path, resize=96)
    assert "expected 96x128" in run("inspect", path, "--resize", "96").output


def test_success_becomes_a_sparse_reward(tmp_path):
    held = trajectory(0, 4) | {"success": np.array([0, 1, 0, 1], bool)}
    file = write(tmp_path / "steps.h5", {"traj_0": held, "traj_1": trajectory(1, 2)})
    demos = Demos.open(file, reward="success")
    assert [episode.reward.tolist() for episode in demos] == [[0, 1, 0, 1], [0, 0]]
    assert "own rewards are replaced" in demos.warnings[-1]
    convert(file, tmp_path / "steps_converted.h5")
    converted = Demos.open(tmp_path / "steps_converted.h5", reward="success")
    assert [episode.reward.tolist() for episode in converted] == [[0, 1, 0, 1], [0, 0]]
    judged = (demo(0, 3, **{"@success": verdict}) for verdict in (True, False))
    file = robomimic(tmp_path / "episodes.h5", *judged)
    assert run("convert", file, tmp_path / "o.h5", "--reward=success", "--drop-last").exit_code == 0
    assert [e.reward.tolist() for e in Demos.open(tmp_path / "o.h5")] == [[0, 1], [0, 0]]
    with pytest.warns(UserWarning, match="never seen"):
        Demos.open(file, reward="success").sample(1)
    file = robomimic(tmp_path / "unjudged.h5", demo(0, 3))
    with pytest.raises(DemoError, match=r"does not record success.*reward='last'"):
        Demos.open(file, reward="success")
    assert Demos.open(file, reward="last")[0].reward.tolist() == [0, 0, 1]


def test_minaris_successes_skip_the_row_of_the_reset_when_converted_too(tmp_path):
    flags = dict.fromkeys(("terminations", "truncations"), np.zeros(3, bool))
    steps = {"observations": np.ones(4), "actions": np.ones(3), "rewards": np.ones(3), **flags}
    steps["infos"] = {"success": np.array([0, 1, 0, 1], bool)}
    convert(file := write(tmp_path / "main_data.hdf5", {"episode_0": steps}), tmp_path / "a.h5")
    for each in (file, tmp_path / "a.h5"):
        assert Demos.open(each, reward="success")[0].reward.tolist() == [1, 0, 1]


class Replayed(gymnasium.Env):
    def __init__(self, pictures):
        self.pictures = iter(pictures)
        self.observation_space = gymnasium.spaces.Box(0, 255, pictures.shape[1:], np.uint8)

    def reset(self, **_):
        return next(self.pictures), {}

    def step(self, action):
        return next(self.pictures), 0, False, False, {}


@pytest.mark.parametrize(
    ("shape", "history", "arrange"),
    [
        ("T=3 H=8 W=10 C=3", "T", lambda x: x),
        ("T=3 C=3 H=8 W=10", "T", lambda x: x.transpose(0, 3, 1, 2)),
        ("C=9 H=8 W=10", ("C", 3), lambda x: x.transpose(0, 3, 1, 2).reshape(9, 8, 10)),
    ],
)
def test_extend_stacks_frames_as_gymnasium_does(path, monkeypatch, shape, history, arrange):
    monkeypatch.setattr(columns, "PIECE_BYTES", 3500)  # so that stacks span pieces
    demos = Demos.open(path, fields={"": "hand/rgb"})
    field = Field(shape, "uint8", history=history)
    buffer = ReplayBuffer(99, obs=field, action=demos.action_schema, device=None)
    buffer.extend(demos)
    stacks = {}
    for number, episode in enumerate(demos):
        env = gymnasium.wrappers.FrameStackObservation(Replayed(episode.obs), 3)
        seen = [env.reset()[0], *(env.step(0)[0] for _ in episode.action)]
        stacks |= {1000 * number + t: arrange(stack) for t, stack in enumerate(seen)}
    batch = buffer.sample(400)
    serials = batch.action.ravel()
    assert len(set(serials)) == demos.steps
    assert_same(batch.obs, np.stack([stacks[serial] for serial in serials]))
    assert_same(batch.next_obs, np.stack([stacks[serial + 1] for serial in serials]))
    undeclared = ReplayBuffer(99, obs=Field(shape, "uint8"), action=demos.action_schema)
    with pytest.raises(ShapeError):
        undeclared.extend(demos)


def read_folder(path):
    if files := sorted(path.glob("*.npy")):
        arrays = [np.load(file, mmap_mode="r") for file in files]
        return [{"obs": rows, "action": rows[:-1, :1], "task": "push"} for rows in arrays]


def test_a_registered_reader_may_take_a_path(tmp_path, monkeypatch, path):
    monkeypatch.setitem(registry.READERS, "folder", None)  # so that it is removed afterwards
    Demos.register("folder", read_folder, path=True)
    (folder := tmp_path / "runs").mkdir()
    np.save(folder / "0.npy", rows := np.arange(8.0).reshape(4, 2))
    maniskill(folder / "raw" / "demo.h5")  # which is no subfolder that was passed over
    demos = pickle.loads(pickle.dumps(Demos.open(folder)))
    assert (demos.format, demos[0].task, demos[0].source) == ("folder", "push", str(folder))
    assert_same(demos[0].obs, rows)
    assert Demos.open(path).format == "maniskill3"
    assert convert(folder, tmp_path / "out.h5").warnings == []
    assert_same(Demos.open(tmp_path / "out.h5")[0].obs, rows)
    with pytest.raises(DemoError, match="is inside the input"):
        convert(folder, folder / "out.h5")


def test_inspect_takes_several_paths_and_shows_tasks_and_lengths(tmp_path):
    def day(name, *lengths):
        tasks = {"@ep_meta": json.dumps({"lang": f"lift \x1b{name}"})}
        return robomimic(tmp_path / f"{name}.h5", *(demo(0, n, **tasks) for n in lengths))

    paths = day("cube", 3, 9), day("can", 4)
    lines = run("inspect", *paths).output.splitlines()
    assert "lengths     3 to 9 steps, median 4" in lines
    assert [line for line in lines if line.startswith("task")] == [
        r"task        'lift \x1bcube': 2",
        r"task        'lift \x1bcan': 1",
    ]
    assert json.loads(run("inspect", *paths, "--json").output)["tasks"]["lift \x1bcan"] == 1


def test_the_commands_answer_to_what_people_type(tmp_path):
    assert run("--version").output == f"obsbuf {obsbuf.__version__}\n"
    for command in ([], ["inspect"], ["convert"], ["collect"], ["check"], ["doctor"]):
        assert run(*command, "-h").output == run(*command, "--help").output != ""
    wide = demo(0, 2, obs={f"field_{i}": np.arange(2.0) for i in range(300)})
    for file in (robomimic(tmp_path / "wide.h5", wide), maniskill(tmp_path / "short.h5")):
        command = [sys.executable, "-m", "obsbuf", "inspect", file]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
            child.stdout.close()
            assert (child.stderr.read(), child.wait()) == (b"", 0)
