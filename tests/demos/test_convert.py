"""Conversion: schemas, selection, merging, exports, and all-or-nothing output."""

import json
import tracemalloc
import zlib

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from obsbuf import DemoError, Demos, DTypeError, Field, Schema, ShapeError, StructureError, convert
from obsbuf._datasets import columns, sampling
from obsbuf._datasets.writers import hdf5 as writer
from obsbuf._files import deflate
from tests.demos.files import (
    assert_same_episodes,
    demo,
    frames,
    maniskill,
    real,
    robomimic,
    run,
    trajectory,
    write,
)
from tests.support import DTYPES, assert_same, linux_only, random_values, run_script

SIX = Schema({"rgb": Field("C=6 H=8 W=10", "uint8"), "state": Field("2", "float32")})
CAMERAS = {"rgb": ["hand/rgb", "base/rgb"]}


@pytest.fixture
def source(tmp_path):
    return maniskill(tmp_path / "in.h5")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "out-v0"


def test_cameras_are_joined_transposed_and_cast(source, out):
    convert(source, out, obs=SIX, fields=CAMERAS, action=Field("1", "int16", lossy=True))
    demos, obs = Demos.open(out), trajectory(1, 3)["obs"]
    rgb = np.concatenate([obs["hand"]["rgb"], obs["base"]["rgb"]], -1).transpose(0, 3, 1, 2)
    assert demos.schema == SIX
    assert_same(demos[1].obs, {"rgb": rgb, "state": obs["state"].astype("f4")})
    assert_same(demos[1].action, np.array([[1000], [1001], [1002]], "i2"))
    with h5py.File(out) as file:
        assert file["obs/rgb"].compression == "gzip"
        assert_same(file["obs/rgb"][6:10], rgb)


def test_fields_rename_select_and_flatten_in_the_files_order(source, out):
    obs = trajectory(0, 5)["obs"]
    demos = Demos.open(source, fields={"wrist": "hand", "a/b": "state", "ok": "extras/success"})
    expected = {"wrist": {"rgb": obs["hand"]["rgb"][:5]}, "a": {"b": obs["state"][:5]}}
    assert_same(demos[0].obs, expected | {"ok": np.arange(5) == 4})
    flat = Demos.open(source, obs=Field("482", "float32"), fields={"": [""]})[0].obs
    parts = obs["state"], obs["hand"]["rgb"].reshape(6, -1), obs["base"]["rgb"].reshape(6, -1)
    assert_same(flat, np.concatenate(parts, 1, dtype="f4"))
    chosen = Schema({"state": Field("2", "float64")}, unknown="ignore")
    assert_same(Demos.open(source, obs=chosen)[0].obs, {"state": obs["state"]})


def test_channels_first_frames_are_joined_along_their_channels(tmp_path):
    rgb = frames(range(2), (3, 8, 8))
    path = robomimic(tmp_path / "a.h5", demo(0, 2, obs={"a": rgb, "b": rgb + 1}))
    for obs in (None, Field("C=6 H=8 W=8", "uint8")):
        found = Demos.open(path, obs=obs, fields={"": ["a", "b"]})[0].obs
        assert_same(found, np.concatenate([rgb, rgb + 1], 1))


def test_depth_frames_are_never_joined_side_by_side(tmp_path):
    depth = np.arange(2 * 32 * 40, dtype="f4").reshape(2, 32, 40)
    obs = {"a": depth, "b": -depth, "c": depth[:, None], "d": -depth[:, None]}
    path, both = robomimic(tmp_path / "a.h5", demo(0, 2, obs=obs)), np.stack([depth, -depth], 1)
    assert_same(Demos.open(path, fields={"": ["c", "d"]})[0].obs, both)
    field = Field("C=2 H=32 W=40", "float32")
    assert_same(Demos.open(path, fields={"": ["a", "b"]}, obs=field)[0].obs, both)
    with pytest.raises(ShapeError, match="Declare the joined shape"):
        Demos.open(path, fields={"": ["a", "b"]})


def test_a_skipped_input_leaves_no_schema_behind(tmp_path, out):
    convert(robomimic(tmp_path / "a.h5", demo(0, 2, obs={"x": np.ones(2)})), tmp_path / "b.h5")
    inputs = [tmp_path / "b.h5", robomimic(tmp_path / "c.h5", demo(1, 2), demo(2, 2))]
    assert len(convert(inputs, out, skip_bad=True).skipped) == 1
    assert_same(Demos.open(out)[0].obs, demo(1, 2)["obs"])


def test_a_cube_is_transposed_exactly_once(tmp_path, out):
    cubes = frames(range(2), (4, 4, 4))
    path = robomimic(tmp_path / "a.h5", demo(0, 2, obs=cubes))
    convert(path, out, obs=Field("C=4 H=4 W=4", "uint8", source="H W C"))
    convert(out, tmp_path / "again.h5", obs=Demos.open(out).schema)
    assert_same(Demos.open(tmp_path / "again.h5")[0].obs, cubes.transpose(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"obs": {"state": Field("2", "float32")}}, StructureError, 'unknown="ignore"'),
        ({"obs": SIX}, StructureError, "obs/rgb: .*fields="),
        ({"fields": {"a": "stat"}}, StructureError, "The file has: state, hand/rgb"),
        ({"fields": {"a": ["state", "hand"]}}, ShapeError, "parts that join"),
        ({"fields": {"a": "state", "a/b": "state"}}, DemoError, "both a field and a group"),
        ({"obs": Field("3", "float32"), "fields": {"": "state"}}, ShapeError, r"\(1?,? ?2,?\)"),
        ({"obs": Field("2", "float16"), "fields": {"": "state"}}, DTypeError, "lossy"),
        ({"action": Field("1", "uint8", lossy=True)}, DTypeError, "1000"),
        ({"split": "train"}, DemoError, "Its splits: none"),
    ],
)
def test_data_that_does_not_fit_is_refused_and_leaves_nothing(source, out, options, kind, message):
    with pytest.raises(kind, match=message):
        convert(source, out, **options)
    assert not list(out.parent.iterdir())


def test_successes_splits_and_the_first_few(source, out):
    assert [e.name for e in Demos.open(source, successful=True)] == ["traj_0", "traj_2"]
    assert [e.name for e in Demos.open(source, successful="truncated")] == ["traj_1"]
    assert convert(source, out, successful=True, limit=1).steps == 5
    reach = real("robomimic/reach_low_dim.hdf5")
    convert(reach, out, force=True)
    assert [e.name for e in Demos.open(out, split="valid")] == ["demo_10"]
    with pytest.raises(DemoError, match="does not record success"):
        Demos.open(reach, successful=True)
    with pytest.raises(DemoError, match="None of the 16 episodes is successful"):
        convert(real("isaaclab/stack_failed.hdf5"), out, successful=True, force=True)


@pytest.mark.parametrize("last", [0.37, -1, np.nan])
def test_a_reward_that_is_neither_0_nor_1_is_not_taken_for_success(tmp_path, last):
    rewards = [np.array([0.5, value]) for value in (0, 1, last)]
    path = robomimic(tmp_path / "a.h5", *(demo(0, 2, rewards=each) for each in rewards[:2]))
    assert [episode.name for episode in Demos.open(path, successful="reward")] == ["demo_1"]
    path = robomimic(tmp_path / "b.h5", *(demo(0, 2, rewards=each) for each in rewards))
    with pytest.raises(DemoError, match=f"demo_2 ends with {last}"):
        Demos.open(path, successful="reward")


def test_groups_in_different_orders_are_never_joined_into_one_field(tmp_path):
    parts = {"x": np.zeros((3, 1)), "y": np.ones((3, 1))}
    inputs = [
        write(tmp_path / keys, {"traj_0": trajectory(0, 2) | {"obs": {k: parts[k] for k in keys}}})
        for keys in ("xy", "yx")
    ]
    converted = [path.with_suffix(".h5") for path in inputs]
    for path, target in zip(inputs, converted, strict=True):
        convert(path, target, fields={"": ["obs"]})
    for paths, fields in [(inputs, {"": ["obs"]}), (converted, None)]:
        with pytest.raises(DemoError, match=r"order of the parts.*one by one"):
            Demos.open(paths, fields=fields)
    assert [e.obs[0].tolist() for e in Demos.open(inputs, fields={"": ["x", "y"]})] == [[0, 1]] * 2


def test_each_joined_part_is_cast_by_its_own_rule(tmp_path):
    def joined(count, dtype):
        obs = {"count": np.full(2, count, "i4"), "x": np.full((2, 1), 0.5, dtype)}
        path = robomimic(tmp_path / f"{count}.h5", demo(0, 2, obs=obs))
        return Demos.open(path, fields={"": ["count", "x"]}, obs=Field("2", dtype))[0].obs

    assert_same(joined(7, "float16"), np.array([[7, 0.5]] * 2, "f2"))
    with pytest.raises(DTypeError, match="16777217"):
        joined(2**24 + 1, "float32")


def test_an_extra_that_costs_the_last_observation_is_a_warning(tmp_path):
    path = write(tmp_path / "a.h5", {"traj_0": trajectory(0, 2)})
    demos = Demos.open(path, fields={"state": "state", "won": "extras/success"})
    assert len(demos[0].obs["state"]) == 2
    assert "last observation is left out" in demos.warnings[-1]


def test_an_extra_that_only_sometimes_has_a_last_row_gives_no_false_successor(tmp_path):
    states = [np.arange(3.0), 1000 + np.arange(2.0), 2000 + np.arange(3.0)]
    path = robomimic(tmp_path / "a.h5", *(demo(i, 2, states=each) for i, each in enumerate(states)))
    demos = Demos.open(path, fields={"": "extras/states"}, device=None, seed=0)
    batch = demos.sample(99)
    assert_same(batch.next_obs, batch.obs + 1)
    assert "last observation is left out" in demos.warnings[-1]


@pytest.mark.parametrize(("successful", "reads"), [(False, 1), (True, 3)])
def test_episodes_that_adjoin_are_read_at_once(tmp_path, successful, reads):
    verdicts = [1, 1, 0, 1, 0, 0, 1, 1]
    episodes = (demo(i, 2, **{"@success": verdict}) for i, verdict in enumerate(verdicts))
    convert(robomimic(tmp_path / "a.h5", *episodes), tmp_path / "b.h5")
    with Demos.open(tmp_path / "b.h5", successful=successful) as demos:
        actions = [episode.columns["action"] for episode in demos._collection.episodes]
        found = list(columns.pieces(actions))
    kept = [i for i, verdict in enumerate(verdicts) if verdict or not successful]
    assert np.concatenate(found, None).tolist() == [1000 * i + t for i in kept for t in (0, 1)]
    assert len(found) == reads


def test_most_episodes_decide_what_is_usual_and_not_most_lengths(tmp_path):
    odd = [demo(0, steps, obs={"pos": np.ones((steps, 5))}) for steps in (1, 2, 3)]
    path = robomimic(tmp_path / "a.h5", *odd, odd[0], *[demo(1, 2)] * 5)
    result = convert(path, tmp_path / "b.h5", skip_bad=True)
    assert [line.split(":")[1] for line in result.skipped] == [f"demo_{i}" for i in range(4)]


def test_a_converted_file_merges_with_an_original(tmp_path, out):
    path = real("robomimic/reach_low_dim.hdf5")
    convert(path, tmp_path / "a.h5", limit=2)
    convert([tmp_path / "a.h5", path], out)
    assert_same_episodes(Demos.open(out), [*Demos.open(path, limit=2), *Demos.open(path)])


def test_inputs_whose_conventions_or_shapes_differ_are_not_merged(tmp_path, source, out):
    episode = demo(0, 2, initial_state={"pose": np.ones((1, 7))})
    old = robomimic(tmp_path / "old.h5", episode)
    new = robomimic(tmp_path / "new.h5", episode, **{"@format_version": 1})
    convert(new, tmp_path / "converted.h5")
    convert(new, tmp_path / "exported.h5", to="robomimic", reward=0, terminated=False)
    for other in (new, tmp_path / "converted.h5", tmp_path / "exported.h5"):
        with pytest.raises(DemoError, match=r"quaternion order.*'XYZW', but 'WXYZ'"):
            convert([old, other], out)
    wide = robomimic(tmp_path / "wide.h5", episode | {"actions": np.ones((2, 2))})
    with pytest.raises(DemoError, match=r"action is float64 \(2,\), not float64 \(1,\)"):
        convert([old, wide], out)
    assert not out.exists()


def test_nothing_is_overwritten_without_force(source, out):
    out.write_text("precious")
    with pytest.raises(FileExistsError, match="--force"):
        convert(source, out)
    with pytest.raises(DemoError, match="not a Minari dataset"):
        convert(source, out, to="minari", force=True)
    with pytest.raises(DemoError, match="is an input"):
        convert(source, source, force=True)
    assert out.read_text() == "precious"
    out.unlink()
    with pytest.raises(FileExistsError):
        convert(source, out, progress=lambda done, total: out.write_text("meanwhile"))
    assert out.read_text() == "meanwhile"


@linux_only
@pytest.mark.parametrize("to", ["obsbuf", "robomimic", "minari"])
def test_a_full_disk_or_a_kill_leaves_the_old_output(source, out, to):
    convert(source, out, to=to, limit=1)
    script = f"""
        import functools, os, resource, signal, obsbuf
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        job = functools.partial(obsbuf.convert, "in.h5", "out/out-v0", to={to!r}, force=True)
        for size in range(0, 5400, 900):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, -1))
            try:
                job()
            except OSError as error:
                print(error.errno, os.listdir("out"), flush=True)
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        job(progress=lambda done, total: done > total / 2 and os.kill(os.getpid(), signal.SIGKILL))
    """
    assert run_script(source.parent, script, status=-9)[0] == "27 ['out-v0']\n" * 6
    assert [len(episode.action) for episode in Demos.open(out)] == [5]


@settings(max_examples=80)
@given(st.data())
def test_any_chunking_dtype_and_budget_give_the_same_rows(tmp_path_factory, data):
    sizes = st.integers(1, 9)
    shape = data.draw(st.lists(sizes, min_size=1, max_size=4).map(tuple))
    chunks = tuple(data.draw(st.integers(1, size)) for size in shape)
    values = random_values(np.random.default_rng(0), shape, data.draw(st.sampled_from(DTYPES)))
    folder = tmp_path_factory.mktemp("chunks")
    flags = np.array(data.draw(st.lists(st.booleans(), min_size=shape[0], max_size=shape[0])))
    with h5py.File(write(folder / "a.h5", {"actions": flags, "terminals": flags}), "a") as file:
        order = data.draw(st.sampled_from("<>"))
        filters = st.sampled_from([{}, {"compression": 1}, {"compression": 1, "shuffle": True}])
        storage = data.draw(st.just({}) | filters.map(lambda each: each | {"chunks": chunks}))
        stored = values.astype(values.dtype.newbyteorder(order))
        file.create_dataset("observations", data=stored, **storage)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deflate, "fast", data.draw(st.sampled_from([deflate.fast, zlib])))
        for module, name in [
            (columns, "PIECE_BYTES"),
            (columns, "_AHEAD_BYTES"),
            (writer, "_CHUNK_BYTES"),
            (writer, "_TASK_BYTES"),
        ]:
            patch.setattr(module, name, data.draw(sizes) * values[0].nbytes)
        convert(folder / "a.h5", folder / "b.h5", compression=data.draw(st.integers(0, 2)))
        assert_same(
            np.concatenate([episode.obs for episode in Demos.open(folder / "b.h5")]), values
        )
        patch.setattr(sampling, "_KEPT_BYTES", 0)
        for name in ("a.h5", "b.h5"):
            batch = Demos.open(folder / name, device=None, seed=0).sample(4, next_obs=False)
            assert_same(batch.obs, values[batch.index])
    with h5py.File(folder / "b.h5") as file:
        assert_same(file["obs"][()], values)


def test_one_long_episode_is_never_held_whole(tmp_path, out, monkeypatch):
    with h5py.File(robomimic(tmp_path / "a.h5", demo(0, 2000)), "a") as file:
        rgb = np.zeros((2000, 128, 128, 3), "u1")
        file.create_dataset(
            "data/demo_0/obs/rgb", data=rgb, chunks=(2000, 16, 16, 3), compression=1
        )
    monkeypatch.setattr(columns, "_AHEAD_BYTES", rgb.nbytes // 5)
    tracemalloc.start()
    try:
        convert(tmp_path / "a.h5", out)
        Demos.open(out, device=None).sample(16)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.6 * rgb.nbytes


def test_keys_that_hdf5_would_misread_survive(source, out):
    schema = Schema({".": Field("2", "float64"), "a%\x00": (Field("2", "float32"),)})
    convert(source, out, obs=schema, fields={".": "state", "a%\x00/0": "state"})
    assert Demos.open(out).schema == schema
    schema.check(Demos.open(out).sample(3).obs, batch=3)


def _minari(out, monkeypatch):
    minari = pytest.importorskip("minari", reason="needs Minari's own loader")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(out.parent))
    return minari.load_dataset(out.name)


@pytest.mark.parametrize(
    "name",
    ["minari/cartpole-pixels-v0", "maniskill3/pickcube_rgbd.h5", "robomimic/reach_low_dim.hdf5"],
)
@pytest.mark.filterwarnings("ignore:Ignored. truncated")
def test_minari_loads_an_export(name, out, monkeypatch):
    convert(real(name), out, to="minari", truncated=False, limit=1)
    convert(real(name), out, to="minari", truncated=False, force=True)
    dataset, demos = _minari(out, monkeypatch), Demos.open(real(name), truncated=False)
    assert (dataset.total_steps, dataset.spec.version) == (demos.steps, 0)
    for theirs, ours in zip(dataset.iterate_episodes(), demos, strict=True):
        found = theirs.observations, theirs.actions, theirs.rewards, theirs.terminations
        assert_same(found, (ours.obs, ours.action, ours.reward, ours.terminated))
        assert theirs.actions[0] in dataset.action_space
    assert Schema.of(dataset.observation_space) == demos.schema == Demos.open(out).schema
    assert [path.name for path in out.parent.iterdir()] == [out.name]


def test_minari_holds_six_channels_and_tuples(source, out, monkeypatch):
    schema = Schema((SIX.fields["rgb"], SIX.fields["state"]))
    options = {"obs": schema, "fields": {"0": CAMERAS["rgb"], "1": "state"}}
    convert(source, out, to="minari", **options)
    assert_same(_minari(out, monkeypatch)[1].observations, Demos.open(source, **options)[1].obs)


def test_an_export_names_the_options_that_fill_in_what_is_missing(tmp_path, out, monkeypatch):
    path = robomimic(tmp_path / "a.h5", demo(0, 3), demo(1, 1))
    with pytest.raises(DemoError, match=r"reward=0\.0 \(--reward 0\.0\) and terminated=False"):
        convert(path, out, to="minari")
    fills = {"reward": 0.5, "terminated": False, "truncated": "last"}
    with pytest.raises(DemoError, match="drop_last=True"):
        convert(path, out, to="minari", **fills)
    assert convert(path, out, to="minari", drop_last=True, **fills).episodes == 1
    (episode,) = _minari(out, monkeypatch)
    assert (episode.rewards.tolist(), episode.truncations.tolist()) == ([0.5] * 2, [False, True])
    assert len(episode.observations["pos"]) == 3


@pytest.mark.parametrize("cache", [None, "all"])
def test_robomimic_loads_an_export(source, out, cache):
    loader = pytest.importorskip("robomimic.utils.dataset", reason="needs robomimic's own loader")
    convert(source, out, to="robomimic")
    modalities = {"low_dim": ["state"], "rgb": ["hand_rgb"]}
    loader.ObsUtils.initialize_obs_utils_with_obs_specs({"obs": modalities})
    keys = ["state", "hand_rgb"], ["actions", "rewards", "dones"]
    dataset = loader.SequenceDataset(str(out), *keys, hdf5_cache_mode=cache, load_next_obs=True)
    assert len(dataset) == 12
    item = dataset[7]
    assert (item["actions"], item["rewards"], item["dones"]) == (1002, 501, 0)
    assert_same(item["next_obs"]["hand_rgb"], frames([1003]))
    assert dataset[4]["dones"] == 1
    assert Demos.open(out)[1].truncated.tolist() == [False, False, True]


def test_robomimic_gets_masks_and_complete_env_args(out):
    loader = pytest.importorskip("robomimic.utils.dataset", reason="needs robomimic's own loader")
    convert(real("robomimic/reach_low_dim.hdf5"), out, to="robomimic")
    dataset = loader.SequenceDataset(
        str(out), ["eef_pos"], ["actions"], filter_by_attribute="valid"
    )
    assert dataset.demos == ["demo_10"]
    fills = {"reward": 0, "terminated": False, "limit": 1, "force": True}
    convert(real("isaaclab/stack_teleop.hdf5"), out, to="robomimic", **fills)
    with h5py.File(out) as file:
        assert json.loads(file["data"].attrs["env_args"]).keys() == {
            "env_name",
            "type",
            "env_kwargs",
        }
    assert Demos.open(out).format == "robomimic"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"obs": SIX, "fields": CAMERAS}, "channels-last"),
        ({"fields": CAMERAS}, "with 3 channels"),
        ({"fields": {"a/b": "state", "a_b": "state"}}, "both be obs/a_b"),
    ],
)
def test_what_robomimic_cannot_hold_is_refused(source, out, options, message):
    with pytest.raises(DemoError, match=message):
        convert(source, out, to="robomimic", **options)
    assert not out.exists()


def test_the_command_takes_a_schema_and_fields(source, out, tmp_path):
    (tmp_path / "schema.json").write_text(SIX.to_json())
    options = "--schema", tmp_path / "schema.json", "--field", "rgb=hand/rgb, base/rgb"
    result = run("convert", source, source, out, *options, "--successful", "--limit", 3)
    assert result.stdout == f"wrote 3 episodes of 14 steps in all to {out}\n"
    assert "100%" in result.stderr
    assert Demos.open(out).schema == SIX
    again = run("convert", source, out)
    assert (again.exit_code, again.stdout, again.stderr.count("\n")) == (2, "", 1)
    assert "--force" in again.stderr
