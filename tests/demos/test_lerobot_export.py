"""Writing LeRobot datasets: round trips, what cannot be held, and LeRobot's own loader."""

import json
import os
import subprocess
import tracemalloc

import numpy as np
import pytest

from obsbuf import DemoError, Demos, Field, ReplayBuffer, convert
from obsbuf._datasets import columns, encoded
from tests.demos.files import dataset, demo, frames, jpeg, maniskill, robomimic, run, write
from tests.demos.lerobot_files import decoded, lerobot
from tests.support import assert_same, linux_only, run_script

av = pytest.importorskip("av", reason="needs the lerobot extra")
pq = pytest.importorskip("pyarrow.parquet", reason="needs the lerobot extra")
files = pytest.importorskip("obsbuf._datasets.writers.lerobot.files")

LEROBOT = {"to": "lerobot", "fps": 30, "task": "lift"}
LENGTHS = (9, 1, 14, 6, 7)
TOP = "observation.images.top"


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "set"


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(files, "FILES_PER_CHUNK", 2)
    monkeypatch.setattr(files, "DATA_MB", 0.001)
    monkeypatch.setattr(files, "_VIDEO_SECONDS", 0.5)
    monkeypatch.setattr(columns, "PIECE_BYTES", 50_000)


def scenes(serials, sides=(32, 48)):
    """Smooth enough for video, and each far from the next."""
    y, x, channel = np.ogrid[: sides[0], : sides[1], :3]
    return np.stack([20 + s * 37 % 120 + y + x // 2 + 20 * channel for s in serials]).astype("u1")


def recording(path, **others):
    """Episodes with T + 1 observations. `others` makes further observations of serial numbers."""
    tree = {}
    for number, steps in enumerate(LENGTHS):
        serials, is_last = 20 * number + np.arange(steps + 1), np.arange(steps) == steps - 1
        obs = {"images": {"top": scenes(serials)}, "state": np.float32(serials[:, None] * [1, -2])}
        tree[f"traj_{number}"] = {
            "obs": obs | {key: make(serials) for key, make in others.items()},
            "actions": np.float32(serials[:-1, None] * [1, 2, 3]),
            "rewards": np.float32(serials[:-1] / 2),
            "terminated": is_last & (number % 2 == 0),
            "truncated": is_last & (number % 2 == 1),
            "success": is_last & (number % 2 == 0),
        }
    return write(path, tree)


def meta(out, name):
    return json.loads((out / "meta" / f"{name}.json").read_text())


def assert_close_frames(found, expected):
    assert found.shape == expected.shape
    assert np.abs(found.astype(float) - expected).mean((1, 2, 3)).max() < 4


@pytest.mark.parametrize("lossless", [False, True])
def test_a_round_trip_over_many_files_keeps_each_step(tmp_path, out, small_files, lossless):
    source = recording(tmp_path / "in.h5")
    result = convert(source, out, lossless=lossless, **LEROBOT)
    assert (result.episodes, result.steps) == (5, 37)
    assert any("video is lossy" in text for text in result.warnings) != lossless
    assert any("observation after each last step" in text for text in result.warnings)
    assert (out / "data/chunk-001/file-000.parquet").exists()
    assert len(list(out.rglob("*.mp4"))) == (0 if lossless else 3)
    back = Demos.open(out)
    assert (back.format, back.warnings, back.metadata["fps"]) == ("lerobot", [], 30)
    for found, given in zip(back, Demos.open(source), strict=True):
        for part in ("action", "reward", "terminated", "truncated"):
            assert_same(getattr(found, part), getattr(given, part))
        assert (found.task, found.success) == ("lift", given.success)
        assert_same(found.obs["state"], given.obs["state"][:-1])
        check = assert_same if lossless else assert_close_frames
        check(found.obs["images"]["top"], given.obs["images"]["top"][:-1])


def test_statistics_are_those_of_the_written_steps(tmp_path, out, small_files):
    episodes = list(Demos.open(source := recording(tmp_path / "in.h5")))
    convert(source, out, **LEROBOT)
    tables = map(pq.read_table, sorted(out.glob("meta/episodes/*/*")))
    rows = [row for table in tables for row in table.to_pylist()]
    whole = {f"stats/{k}/{n}": v for k, each in meta(out, "stats").items() for n, v in each.items()}
    for found, chosen in [
        *zip(rows, ([each] for each in episodes), strict=True),
        (whole, episodes),
    ]:
        pixels = np.concatenate([each.obs["images"]["top"][:-1] for each in chosen]) / 255
        for key, values in {
            "action": np.concatenate([each.action for each in chosen]).astype(float),
            "next.reward": np.concatenate([each.reward for each in chosen])[:, None].astype(float),
            TOP: pixels.reshape(-1, 3, 1, 1),
        }.items():
            expected = {name: getattr(values, name)(0) for name in ("min", "max", "mean", "std")}
            expected |= {f"q{n:02}": np.percentile(values, n, 0) for n in (1, 10, 50, 90, 99)}
            assert found[f"stats/{key}/count"] == [len(pixels)]
            for name, figure in expected.items():
                stated = np.array(found[f"stats/{key}/{name}"])
                assert stated.shape == figure.shape
                np.testing.assert_allclose(stated, figure)


def thrice(rows):
    return np.repeat(rows.reshape(*rows.shape[:3], 1), 3, -1)


@pytest.mark.parametrize(
    ("shape", "dtype", "expected", "warning"),
    [
        ((3, 9, 11), "u1", lambda a: {"images": {"x": a.transpose(0, 2, 3, 1)}}, "as PNG"),
        ((33, 40, 3), "u1", lambda a: {"images": {"x": a}}, "odd-sized"),
        ((2, 2, 3), "u1", lambda a: {"images": {"x": a}}, "tiny"),
        ((32, 32), "u1", lambda a: {"images": {"x": thrice(a)}}, "repeated"),
        ((1, 8, 9), "u1", lambda a: {"images": {"x": thrice(a[:, 0])}}, "repeated"),
        ((8, 9, 6), "u1", lambda a: {"images": {"x_0": a[..., :3], "x_1": a[..., 3:]}}, "split"),
        ((32, 32, 4), "u1", lambda a: {"x": a}, "as arrays"),
        ((32, 32, 1), "u2", lambda a: {"x": a}, "as arrays"),
        ((3, 32, 32), "f4", lambda a: {"x": a}, "as arrays"),
        ((2, 8, 8, 3), "u1", lambda a: {"x": a}, "no observation.state"),
        ((5,), "f2", lambda a: {"x": a}, "no observation.state"),
    ],
)
def test_what_suits_no_video_is_kept_exactly(tmp_path, out, shape, dtype, expected, warning):
    rows = frames(range(3), shape).astype(dtype)
    result = convert(robomimic(tmp_path / "a.h5", demo(0, 3, obs={"x": rows})), out, **LEROBOT)
    assert_same(Demos.open(out)[0].obs, expected(rows))
    assert warning in " ".join(result.warnings)


def test_nests_extras_and_empty_episodes(tmp_path, out):
    def episode(steps, **others):
        rows = np.arange(2.0 * steps).reshape(steps, 2)
        parts = {
            "obs": rows,
            "next_obs": -rows,
            "actions": {"arm": rows, "hand": {"open": rows + 1}},
        }
        return parts | {"states": np.ones((steps + 1, 2)), "index": rows * np.nan, **others}

    source = robomimic(tmp_path / "a.h5", episode(3, rare=np.ones(3)), episode(0), episode(2))
    result, given = convert(source, out, **LEROBOT), Demos.open(source)
    assert list(meta(out, "info")["features"])[:-5] == [
        "observation.state",
        *("action.arm", "action.hand.open", "states", "extras.index"),
    ]
    assert result.episodes == 2
    assert_same(Demos.open(out)[1].action, given[2].action)
    assert_same(Demos.open(out)[1].obs, {"state": given[2].obs})
    for text in ("empty: demo_1", "next_obs is left out", "need one named", "episode: extras/rare"):
        assert text in " ".join(result.warnings)
    assert "the row after each last step is left out: extras/states" in result.warnings
    assert "a NaN or an infinity spoils the statistics of: extras.index" in result.warnings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fps": None}, r"does not state.*--fps 30"),
        ({"task": None}, r"have none: traj_0.*--task"),
        *(({"fps": fps}, "fps: expected a number") for fps in (0, -1, np.nan, np.inf, True, "30")),
        *(({"task": task}, "task: expected a text") for task in (" ", 3)),
        ({"to": "obsbuf"}, "fps has no effect.*--to lerobot"),
        ({"to": "minari", "fps": None}, "task has no effect"),
        ({"to": "robomimic", "fps": None, "task": None, "lossless": True}, "lossless has no"),
        ({"fields": {"a/b": "state", "a.b": "state"}}, "both be observation.a.b"),
        ({"fields": {"a\n": "state"}}, "cannot hold the key"),
    ],
)
def test_what_cannot_be_written_is_refused_and_leaves_nothing(tmp_path, out, options, message):
    with pytest.raises(DemoError, match=message):
        convert(maniskill(tmp_path / "a.h5"), out, **LEROBOT | options)
    assert not list(out.parent.iterdir())


def test_the_inputs_rate_tasks_and_conventions_are_kept(tmp_path, out):
    source = robomimic(tmp_path / "a.h5", demo(0, 2, **{"@obsbuf_task": "stack"}), demo(1, 2))
    convert(source, tmp_path / "b", to="lerobot", fps=12.5, task="wipe ✓")
    with pytest.warns(UserWarning, match="has no effect") as caught:
        convert(tmp_path / "b", out, to="lerobot", task="other", lossless=True, compression=5)
    assert [str(each.message).split()[1] for each in caught] == ["task", "lossless", "compression"]
    assert [each.task for each in Demos.open(out)] == ["stack", "wipe ✓"]
    assert meta(out, "info") == meta(tmp_path / "b", "info")
    assert meta(out, "info")["fps"] == 12.5
    assert meta(out, "info")["obsbuf_conventions"] == Demos.open(source)._collection.conventions
    result = convert(out, tmp_path / "c", to="lerobot", fps=25)
    assert "fps=25, though the input's rate is: 12.5" in result.warnings[0]
    with pytest.raises(DemoError, match=r"12\.5.*25|25.*12\.5"):
        convert([out, tmp_path / "c"], tmp_path / "d", to="lerobot")


@pytest.mark.parametrize("fps", [1.0004, 29.9996, 29.97])
def test_the_stated_rate_is_exactly_that_of_the_video(tmp_path, out, fps):
    convert(recording(tmp_path / "a.h5"), out, **LEROBOT | {"fps": fps})
    with av.open(str(next(out.rglob("*.mp4")))) as file:
        assert meta(out, "info")["fps"] == float(file.streams.video[0].average_rate)
    assert meta(out, "info")["fps"] == pytest.approx(fps, abs=5e-4)


def test_each_part_of_a_reward_is_written_or_the_format_refuses(tmp_path, out):
    one = Field((), "float32")
    buffer = ReplayBuffer(4, obs=one, action=one, reward={"gain": one, "cost": one})
    buffer.add([0.0], [1.0], {"gain": [2.0], "cost": [3.0]}, [4.0], [True], [False])
    buffer.save(tmp_path / "a.h5")
    convert(tmp_path / "a.h5", out, **LEROBOT)
    (row,) = pq.read_table(next(out.glob("data/*/*"))).to_pylist()
    assert (row["next.reward.gain"], row["next.reward.cost"]) == (2, 3)
    for to in ("minari", "robomimic"):
        with pytest.raises(DemoError, match="needs one reward, found the parts reward/gain, "):
            convert(tmp_path / "a.h5", tmp_path / "b-v0", to=to)


def test_a_part_of_a_reward_takes_one_dtype_that_holds_every_inputs(tmp_path, out):
    one, paths = Field((), "float32"), [tmp_path / "a.h5", tmp_path / "b.h5"]
    for path, dtype, gain in zip(paths, ("int32", "float32"), (2, 2.5), strict=True):
        buffer = ReplayBuffer(4, obs=one, action=one, reward={"gain": Field((), dtype)})
        buffer.add([0.0], [1.0], {"gain": [gain]}, [4.0], [True], [False])
        buffer.save(path)
    convert(paths, tmp_path / "c.h5")
    for each in (paths, tmp_path / "c.h5"):
        assert {*Demos.open(each, device=None, seed=0).sample(64).reward["gain"]} == {2, 2.5}
    convert(paths, out, **LEROBOT)
    assert pq.read_table(next(out.glob("data/*/*")))["next.reward.gain"].to_pylist() == [2, 2.5]


def test_dropping_the_last_step_does_not_turn_a_success_into_a_failure(tmp_path, out):
    root = lerobot(tmp_path / "a", 3, (3, 3), columns={"next.success": lambda i: i == 2})
    convert(root, out, to="lerobot", drop_last=True)
    assert [episode.success for episode in Demos.open(out)] == [True, False]


def test_a_changed_byte_in_an_exported_number_is_noticed(tmp_path, out):
    actions = np.random.default_rng(0).random((3, 2))
    convert(robomimic(tmp_path / "a.h5", demo(0, 3, actions=actions)), out, **LEROBOT)
    path, number = next(out.glob("data/*/*")), actions[1, 0].tobytes()
    path.write_bytes(path.read_bytes().replace(number, number[::-1]))
    with pytest.raises(DemoError, match=r"damaged.*checksum"):
        list(Demos.open(out)[0].action)


def test_each_episode_keeps_its_source(tmp_path, out):
    inputs = [robomimic(tmp_path / name, demo(0, 2)) for name in ("a.h5", "é.h5")]
    convert(inputs, tmp_path / "b", **LEROBOT)
    convert(tmp_path / "b", out, to="lerobot")
    assert [each.source for each in Demos.open(out)] == list(map(str, inputs))
    assert "obsbuf_source" not in Demos.open(out)[0].metadata


@pytest.mark.filterwarnings("ignore:.*the task changes within an episode")
def test_a_task_that_changes_in_an_episode_is_kept(tmp_path, out):
    changes = [[0, "reach"], [2, "lift"], [3, "reach"]]
    attributes = {"@obsbuf_task": "reach", "@task_changes": json.dumps(changes)}
    source = robomimic(tmp_path / "a.h5", demo(0, 5, **attributes))
    convert(source, tmp_path / "b", to="lerobot", fps=5)
    convert(tmp_path / "b", out, to="lerobot")
    assert Demos.open(out)[0].metadata["task_changes"] == changes
    assert Demos.open(out)[0].extras["task_index"].tolist() == [0, 0, 1, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lerobot_v3/generated_lift_images", "lerobot_v2/unitree_g1"])
def test_a_real_dataset_keeps_its_features(name, out):
    fields = {"lerobot_v2/unitree_g1": {}, "lerobot_v3/generated_lift_images": {"lossless": True}}
    convert(dataset(name), out, to="lerobot", **fields[name])
    old, new = (meta(each, "info")["features"] for each in (dataset(name), out))
    assert new.keys() <= old.keys()
    for key in ("action", "observation.state"):
        assert new[key] == old[key]


def test_force_replaces_only_a_lerobot_dataset_and_keeps_what_else_is_in_it(tmp_path, out):
    source = recording(tmp_path / "in.h5")
    (out / "data").mkdir(parents=True)
    with pytest.raises(DemoError, match="not a LeRobot dataset"):
        convert(source, out, force=True, **LEROBOT)
    (out / "data").rmdir()
    convert(source, out, force=True, **LEROBOT)
    (out / ".git").mkdir()
    (out / ".git" / "HEAD").write_text("precious")
    (out / "link").symlink_to("absent")
    with pytest.raises(FileExistsError, match="--force"):
        convert(source, out, **LEROBOT)
    with pytest.raises(DemoError, match="holds an input"):
        convert(maniskill(out / "data" / "a.h5"), out, force=True, **LEROBOT)
    convert(source, out, force=True, lossless=True, limit=1, **LEROBOT)
    assert sorted(each.name for each in out.iterdir()) == [".git", "data", "link", "meta"]
    assert ((out / ".git" / "HEAD").read_text(), len(Demos.open(out))) == ("precious", 1)
    assert list(out.parent.iterdir()) == [out]


def test_a_folder_that_appears_meanwhile_is_not_replaced(tmp_path, out):
    def make(done, total):
        (out / "data").mkdir(parents=True, exist_ok=True)

    with pytest.raises(DemoError, match="not a LeRobot dataset"):
        convert(maniskill(tmp_path / "a.h5"), out, force=True, progress=make, **LEROBOT)
    assert list(out.parent.rglob("*")) == [out, out / "data"]


@pytest.mark.parametrize("to", ["obsbuf", "robomimic", "minari", "lerobot"])
def test_no_output_replaces_or_lies_in_a_folder_that_is_read(tmp_path, out, to):
    convert(maniskill(tmp_path / "a.h5"), out, **LEROBOT)
    (tmp_path / "link").symlink_to(out)
    before = sorted(out.rglob("*"))
    for target in (out, out / "new", tmp_path / "link" / "data" / "new", out / "meta" / ".."):
        with pytest.raises(DemoError, match=r"is an input|inside the input"):
            convert(out, target, to=to, force=True)
    assert sorted(out.rglob("*")) == before


@pytest.mark.parametrize("name", ["a.zarr", "a.zarr.zip", "a.NPZ", "a.parquet", "a.mp4", "a.pkl"])
def test_a_name_of_another_format_is_refused(tmp_path, out, name):
    source = maniskill(tmp_path / "a.h5")
    result = run("convert", source, out.with_name(name))
    assert result.exit_code == 2
    assert "would be HDF5" in result.stderr
    assert "End the name in .h5" in result.stderr
    with pytest.raises(DemoError, match="would be a LeRobot folder"):
        convert(source, out.with_name(name), **LEROBOT)
    assert not list(out.parent.iterdir())


def test_the_command_says_that_video_is_lossy(tmp_path, out):
    command = "convert", recording(tmp_path / "a.h5"), out, "--to", "lerobot", "--fps", 30
    assert "warning: video is lossy" in run(*command, "--task", "lift").stderr
    assert repr(meta(out, "info")["fps"]) == "30"
    result = run(*command, "--task", "lift", "--lossless", "--force")
    assert result.stdout == f"wrote 5 episodes of 37 steps in all to {out}\n"
    assert meta(out, "info")["features"][TOP]["dtype"] == "image"


def test_inspect_writes_an_mp4_with_each_frame(tmp_path):
    film, source = tmp_path / "a.mp4", recording(tmp_path / "a.h5")
    assert run("inspect", source, "--video", film, "--episode", 2).exit_code == 0
    assert_close_frames(decoded(film)[:, 14::2, :96:2], scenes(range(40, 55)))


def test_each_frame_is_decoded_once(tmp_path, out, monkeypatch):
    images = np.stack([np.resize(jpeg(frame), 3000) for frame in scenes(range(5))])
    tree = {"action": np.ones((5, 2)), "observations": {"qpos": np.ones((5, 2))}, "@compress": True}
    tree["observations"]["images"] = {"top": images}
    decode, seen = encoded.EncodedFrames._decode, []

    def counted(self, strings, rows):
        seen.extend(rows)
        return decode(self, strings, rows)

    monkeypatch.setattr(encoded.EncodedFrames, "_decode", counted)
    convert(write(tmp_path / "episode_0.hdf5", tree), out, jpeg_order="rgb", **LEROBOT)
    assert seen == [0, 1, 2, 3, 4]


def test_one_long_episode_is_never_held_whole(tmp_path, out):
    rgb = np.zeros((400, 256, 256, 3), "u1")
    source = robomimic(tmp_path / "a.h5", demo(0, 400, obs={"rgb": rgb}))
    tracemalloc.start()
    try:
        convert(source, out, **LEROBOT)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.4 * rgb.nbytes


@linux_only
@pytest.mark.slow
def test_a_full_disk_or_a_kill_leaves_the_old_dataset(tmp_path, out):
    noise = np.random.default_rng(0).integers(0, 256, (99, 96, 96, 3), "u1")
    source = recording(tmp_path / "in.h5", noise=lambda serials: noise[serials])
    convert(source, tmp_path / "whole", **LEROBOT)
    sizes = sorted(path.stat().st_size for path in (tmp_path / "whole").rglob("*.*"))
    assert sizes[-1] == next(tmp_path.glob("whole/videos/*noise/*/*")).stat().st_size
    convert(source, out, limit=1, **LEROBOT)
    script = f"""
        import functools, os, resource, signal, obsbuf
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        job = functools.partial(obsbuf.convert, "in.h5", "out/set", force=True, **{LEROBOT})
        for size in (0, 3000, 30_000, {sizes[-1] // 2}, {sizes[-1] - 1}):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, -1))
            try:
                job(lossless=size == 30_000)
            except OSError as error:
                print(error.errno, error.filename[-7:], os.listdir("out"), flush=True)
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        job(progress=lambda done, total: done > total / 2 and os.kill(os.getpid(), signal.SIGKILL))
    """
    assert run_script(tmp_path, script, status=-9) == ("27 out/set ['set']\n" * 5, "")
    assert [len(episode.action) for episode in Demos.open(out)] == [9]
    convert(source, out, force=True, **LEROBOT)
    assert list(out.parent.iterdir()) == [out]


_LOAD = """
import sys
import numpy as np
from lerobot.datasets.compute_stats import aggregate_stats
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.datasets.utils import dataset_to_policy_features

for root in sys.argv[1:]:
    for backend in ("torchcodec", "pyav"):
        dataset = LeRobotDataset(
            "local/set", root, delta_timestamps={"action": [0, 1 / 30]}, video_backend=backend
        )
        aggregate_stats([dataset.meta.stats] * 2)
        assert dataset_to_policy_features(dataset.features)["observation.images.top"].shape[0] == 3
        items = [dataset[i] for i in range(len(dataset))]
        arrays = {key: [np.asarray(item[key]) for item in items] for key in items[0]}
        np.savez(f"{root}-{backend}", **arrays)
"""


@pytest.fixture
def in_lerobot(tmp_path):
    """Runs a script in LeRobot's own environment, offline."""
    if not (python := os.environ.get("OBSBUF_LEROBOT_PYTHON")):
        pytest.skip("needs OBSBUF_LEROBOT_PYTHON, a Python that has lerobot: `nox -s lerobot`")
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    return lambda *script: subprocess.run([python, "-c", *script], env=env, check=True)


@pytest.mark.slow
def test_lerobot_loads_an_export(tmp_path, small_files, in_lerobot):
    others = {
        "pair": lambda serials: np.concatenate([scenes(serials + n, (34, 38)) for n in (0, 1)], -1),
        "odd": lambda serials: frames(serials, (3, 9, 11)),
        "depth": lambda serials: frames(serials, (32, 32, 1)).astype("u2") * 200,
        "poses": lambda serials: frames(serials, (2, 3)).astype("f2"),
    }
    source, roots = recording(tmp_path / "in.h5", **others), [tmp_path / "video", tmp_path / "png"]
    for root in roots:
        convert(source, root, lossless=root.name == "png", **LEROBOT)
    in_lerobot(_LOAD, *roots)
    serials = np.concatenate([20 * number + np.arange(n) for number, n in enumerate(LENGTHS)])
    is_last = np.append(np.diff(serials) > 1, True)
    results = list(tmp_path.glob("*.npz"))
    assert len(results) == 4
    for path in results:
        with np.load(path) as file:
            found = dict(file)
        for name, expected in {
            "top": scenes(serials),
            "pair_1": scenes(serials + 1, (34, 38)),
            "odd": others["odd"](serials).transpose(0, 2, 3, 1),
        }.items():
            pixels = np.round(found[f"observation.images.{name}"] * 255).astype("u1")
            check = assert_same if "png" in path.name or name == "odd" else assert_close_frames
            check(pixels.transpose(0, 2, 3, 1), expected)
        for key, expected in {
            "action": np.stack([serials, serials + ~is_last], 1)[..., None] * [1, 2, 3],
            "observation.state": serials[:, None] * [1, -2],
            "observation.depth": others["depth"](serials),
            "observation.poses": others["poses"](serials),
            "next.reward": serials / 2,
            "next.done": is_last,
            "next.success": is_last & (serials // 20 % 2 == 0),
            "episode_index": serials // 20,
            "task": ["lift"] * 37,
        }.items():
            assert found[key].tolist() == np.asarray(expected).tolist(), key


_EDIT = """
import sys
import numpy as np
from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset

root = sys.argv[1]
dataset = LeRobotDataset("local/set", root)
merge_datasets([dataset, dataset], "local/merged", f"{root}-merged")
for step in range(3):
    frame = {"observation.images.top": np.full((64, 64, 3), 80 * step, "u1"), "task": "rest"}
    dataset.add_frame(frame | {"action": np.float32([step, 0])})
dataset.save_episode()
dataset.finalize()
delete_episodes(LeRobotDataset("local/set", root), [0], f"{root}-fewer", "local/fewer")
"""


@pytest.mark.slow
def test_lerobot_adds_to_an_export_and_deletes_and_merges_episodes(tmp_path, out, in_lerobot):
    episodes = [
        {"obs": {"top": scenes(rows, (64, 64))}, "actions": np.float32(rows[:, None] * [1, 2])}
        for rows in (np.arange(4), np.arange(4, 9))
    ]
    convert(source := robomimic(tmp_path / "a.h5", *episodes), out, **LEROBOT)
    in_lerobot(_EDIT, out)
    grown, merged, fewer = (Demos.open(f"{out}{end}") for end in ("", "-merged", "-fewer"))
    assert [each.source for each in grown] == [str(source), str(source), str(out)]
    assert [each.source for each in merged] == [str(source)] * 4
    assert [each.task for each in fewer] == ["lift", "rest"]
    rest = np.full((3, 64, 64, 3), 80) * np.arange(3)[:, None, None, None]
    for episode in (*grown, *merged, *fewer):
        serials = episode.action[:, 0].astype(int)
        expected = rest if episode.task == "rest" else scenes(serials, (64, 64))
        assert_close_frames(episode.obs["images"]["top"], expected)


def test_float_frames_become_a_camera_when_declared(tmp_path, out):
    rows = scenes(range(3))
    source = robomimic(tmp_path / "a.h5", demo(0, 3, obs=rows.astype("f4")))
    convert(source, out, obs=Field("H=32 W=48 C=3", "uint8", lossy=True), lossless=True, **LEROBOT)
    assert_same(Demos.open(out)[0].obs, {"image": rows})
