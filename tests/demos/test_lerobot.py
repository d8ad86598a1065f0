"""Reading LeRobot datasets."""

import json
import os
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from obsbuf import DemoError, Demos, convert
from tests.demos.files import DATASET_MANIFEST, assert_same_episodes, dataset, real, run
from tests.demos.lerobot_files import (
    DATA,
    EPISODES,
    TASKS,
    TOP,
    VIDEO,
    av,
    decoded,
    edit_info,
    edit_table,
    frames,
    lerobot,
    pa,
    png,
    pq,
    serials_of,
    write_table,
    write_video,
)
from tests.support import assert_same, in_fork, linux_only, run_script

REAL = [entry for entry in DATASET_MANIFEST if entry["format"] == "lerobot"]
WINDOWS = {"read": {"obs": [-1, 0], "action": range(16)}, "pad": True}
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
lacks_a_camera = pytest.mark.filterwarnings("ignore:.*has no video files")
versions = pytest.mark.parametrize("version", [2, 3])


def check_batch(demos, size=24):
    batch = demos.sample(size, **WINDOWS)
    state = np.asarray(batch.obs["state"])[..., 0]
    np.testing.assert_array_equal(serials_of(batch.obs["images"]["top"]), state)
    np.testing.assert_array_equal(np.asarray(batch.action)[:, 0, 0] * 2, state[:, 1])


def check_episodes(demos):
    for episode in demos:
        assert_same(serials_of(episode.obs["images"]["top"]), episode.extras["index"].astype("u1"))
        assert_same(episode.action[:, 0], episode.extras["index"] / 2)
        assert episode.task == TASKS[episode.metadata["episode_index"] % 2]


@lacks_a_camera
@pytest.mark.parametrize("entry", REAL, ids=lambda entry: entry["dir"])
def test_public_datasets_have_the_values_in_the_manifest(entry):
    demos = Demos.open(dataset(entry["dir"]), device=None)
    assert (demos.format, len(demos), demos.steps) == ("lerobot", entry["episodes"], entry["steps"])
    assert demos.metadata["fps"] == entry["fps"]
    everything = demos.get(np.arange(demos.steps), read=["action", "task", "first"])
    actions = everything.action
    actions = np.stack([*actions.values()], 1) if isinstance(actions, dict) else actions
    assert actions.sum(dtype="f8") == pytest.approx(entry["action_sum"])
    assert np.ravel(actions[0]).tolist() == entry["first_action"]
    starts = np.flatnonzero(everything.first)
    assert np.diff([*starts, demos.steps]).tolist() == entry["lengths"]
    assert [everything.task[start] for start in starts] == entry["tasks"]
    found = {path: [[*f.shape], f.dtype.name] for path, f in demos.schema.fields.items()}
    paths = {key.partition(".")[2].replace(".", "/"): item for key, item in entry["obs"].items()}
    absent = [path for path, item in paths.items() if "absent" in item[1]]
    assert found == {path: item for path, item in paths.items() if path not in absent}
    warning = "".join(text for text in demos.warnings if "no video files" in text)
    assert [path for path in paths if path.replace("/", ".") in warning] == absent


def test_each_camera_rolls_over_to_a_new_file_by_itself():
    root = dataset("lerobot_v3/generated_lift_video")
    episodes = list(Demos.open(root))
    for camera in ("front", "wrist"):
        files = sorted(root.glob(f"videos/observation.images.{camera}/*/*.mp4"))
        found = np.concatenate([episode.obs["images"][camera] for episode in episodes])
        assert_same(found, np.concatenate([decoded(file) for file in files]))
    assert episodes[0].terminated.tolist() == [False] * 29 + [True] * 5
    assert episodes[0].truncated is None


@lacks_a_camera
def test_frames_go_by_rows_where_timestamps_start_late_and_keyframes_are_rare():
    root = dataset("lerobot_v2/gr00t_picknplace")
    demos, rows = Demos.open(root, device=None), np.array([415, 0, 260, 249, 1, 250, 30])
    expected = decoded(root / "videos/chunk-000/observation.images.ego_view/episode_000000.mp4")
    batch = demos.get(rows, read=["obs", "reward", "terminated", "extras/timestamp"])
    assert_same(batch.obs["images"]["ego_view"], expected[rows])
    assert batch.extras["timestamp"][1] == pytest.approx(0.05)


def test_images_are_those_that_were_recorded():
    demos = Demos.open(dataset("lerobot_v3/generated_lift_images"))
    for ours, theirs in zip(demos, Demos.open(real("robomimic/lift_image.hdf5")), strict=True):
        images = ours.obs["images"]["front"]
        assert_same(images, theirs.obs["agentview_image"][: len(images)])


def test_a_slice_of_a_dataset_keeps_its_numbers_and_split():
    demos = Demos.open(dataset("lerobot_v2/unitree_g1"), split="train", fields={"": "state"})
    assert (demos[0].name, demos[0].extras["index"][0]) == ("episode_29", 10640)
    assert (demos[0].reward, demos[0].terminated, demos.warnings) == (None, None, [])


def test_what_is_stored_counts_over_what_is_declared():
    demos = Demos.open(dataset("lerobot_v3/studio"))
    assert demos[1].obs["images"]["cam"].mean((0, 1, 2)) == pytest.approx([0, 0, 254], abs=1)
    (warning,) = demos.warnings
    assert "observation.state" in warning
    assert "cam" not in warning  # which is declared channels first


@versions
@pytest.mark.parametrize("camera", ["video", "image"])
def test_rows_frames_and_tasks_belong_together(tmp_path, version, camera):
    demos = Demos.open(lerobot(tmp_path / "in", version, camera=camera), device=None, seed=0)
    assert (len(demos), demos.steps, demos.warnings) == (3, 15, [])
    check_episodes(demos)
    check_batch(demos)
    convert(tmp_path / "in", tmp_path / "out.h5")
    assert_same_episodes(Demos.open(tmp_path / "out.h5"), demos)


_OPEN_GOP = "keyint=12:min-keyint=12:open-gop=1:bframes=3:b-adapt=0:scenecut=0"


@pytest.mark.parametrize(
    "video",
    [
        {"options": {"g": "1"}},
        {"options": {"x264-params": "keyint=25:bframes=3:b-adapt=0:scenecut=0"}},
        {"options": {"x264-params": _OPEN_GOP}},
        {"codec": "libx265", "options": {"x265-params": f"{_OPEN_GOP}:log-level=0"}},
        {"codec": "mpeg4", "options": {"g": "9", "bf": "2"}},
        {"movflags": "frag_keyframe+empty_moov"},
        {"times": range(7, 99)},
    ],
    ids=str,
)
def test_any_order_of_reads_gives_the_right_frames_however_they_are_encoded(tmp_path, video):
    demos = Demos.open(lerobot(tmp_path, lengths=(23, 30, 17), video=video), device=None, seed=0)
    for row in [*np.random.default_rng(0).permutation(70), *range(69, -1, -1)]:
        assert serials_of(demos.get([row], read=["obs"]).obs["images"]["top"]) == [row]
    check_batch(demos)
    check_episodes(demos)


@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize(
    ("space", "red", "blue"), [("smpte170m", 0.299, 0.114), ("bt709", 0.2126, 0.0722)]
)
def test_colours_follow_the_videos_own_matrix_and_range(tmp_path, space, red, blue, is_full):
    colour = np.array([200, 30, 60])
    luma = colour @ [red, 1 - red - blue, blue]
    yuv = np.array([luma, (colour[2] - luma) / (2 - 2 * blue), (colour[0] - luma) / (2 - 2 * red)])
    yuv = yuv + np.array([0, 128, 128]) if is_full else yuv * [219, 224, 224] / 255 + [16, 128, 128]
    planes = yuv.round().astype("u1").repeat([4096, 1024, 1024]).reshape(96, 64)
    tags = {"colorspace": space, "color_range": "pc" if is_full else "tv"}
    with av.open(str(lerobot(tmp_path, 2, (1,)) / VIDEO[2].format(0)), "w") as file:
        stream = file.add_stream("libvpx-vp9", 10, tags)
        coder = stream.codec_context
        coder.height, coder.width, coder.pix_fmt = 64, 64, "yuv420p"
        file.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")) + stream.encode())
    assert abs(Demos.open(tmp_path)[0].obs["images"]["top"] - colour).max() <= 4


def test_a_tag_that_is_not_utf_8_does_no_harm(tmp_path):
    path = lerobot(tmp_path, 2) / VIDEO[2].format(0)
    data = path.read_bytes()
    assert b"Lavf" in data
    path.write_bytes(data.replace(b"Lavf", b"L\xe0vf"))
    check_episodes(Demos.open(tmp_path))


def test_a_video_of_one_episode_is_counted_at_its_own_rate(tmp_path):
    check_episodes(Demos.open(lerobot(tmp_path, 2, video={"rate": 25})))


def test_a_dropped_frame_is_not_replaced_by_a_neighbour(tmp_path):
    times = [time for time in range(99) if time != 30]
    demos = Demos.open(lerobot(tmp_path, 2, (60,), video={"times": times}))
    with pytest.raises(DemoError, match=r"has no frame at .* steady"):
        dict(demos[0].obs)


@pytest.mark.parametrize("options", [{}, {"row_group_size": 45}, {"write_statistics": False}])
def test_row_groups_need_not_be_episodes(tmp_path, options):
    root = lerobot(tmp_path, lengths=(70, 3, 90), camera="image", **options)
    demos = Demos.open(root, device=None, seed=0)
    for _ in range(3):
        check_batch(demos, 4)
    check_episodes(demos)


@pytest.mark.parametrize(
    ("stored", "terminated", "truncated"),
    [
        (["done"], [0, 1, 1, 0], None),
        (["done", "truncated"], [0, 1, 0, 0], [0, 0, 1, 0]),
        (["done", "terminated", "truncated"], [0, 1, 1, 0], [0, 0, 1, 0]),
    ],
)
def test_flags(tmp_path, stored, terminated, truncated):
    flags = {"done": [0, 1, 1, 0], "terminated": [0, 1, 1, 0], "truncated": [0, 0, 1, 0]}
    columns = {f"next.{name}": list(map(bool, flags[name])).__getitem__ for name in stored}
    (episode,) = Demos.open(lerobot(tmp_path, 3, (4,), None, columns))
    assert episode.terminated.tolist() == terminated
    assert (episode.truncated if truncated is None else episode.truncated.tolist()) == truncated


def test_features_become_fields_and_extras(tmp_path):
    columns = {
        "observation.state.grip": float,
        "observation.touch.left": lambda i: [[i, 1, 2], [3, 4, 5]],
        "action.speed": float,
        "next.reward": lambda i: [i / 4],
        "next.success": lambda i: i == 9,
        "note": str,
    }
    root = lerobot(tmp_path, camera=None, columns=columns)
    edit_info(root, {"gone": {"dtype": "int64"}}, obsbuf_conventions={"control": "joints"})
    demos = Demos.open(root)
    assert [*demos.schema.fields] == ["state", "state.grip", "touch/left"]
    assert demos[1].obs["touch"]["left"][0].tolist() == [[6, 1, 2], [3, 4, 5]]
    assert (
        demos[1].extras["action.speed"].tolist() == (demos[1].reward * 4).tolist() == [6, 7, 8, 9]
    )
    assert [episode.success for episode in demos] == [False, True, False]
    assert demos.warnings == [
        "left out, as it is text: extras/note",
        "left out, as it is declared in info.json, but not stored: extras/gone",
    ]
    assert json.loads(run("inspect", root, "--json").stdout)["conventions"]["control"] == "joints"


def test_options_apply(tmp_path):
    root = lerobot(tmp_path / "in", columns={"next.done": lambda i: i in (5, 9, 14)})
    edit_info(root, splits={"train": "0:1", "val": "1:57639"})
    options = {"split": "val", "limit": 1, "dones": "truncated", "reward": 2, "flip": True}
    (episode,) = Demos.open(root, fields={"": "images/top"}, **options)
    assert serials_of(episode.obs).tolist() == [6, 7, 8, 9]
    assert (episode.truncated.tolist(), episode.reward.tolist()) == ([0, 0, 0, 1], [2] * 4)
    (mapping := tmp_path / "map.toml").write_text('episodes = "episode_*"\naction = "index"\n')
    assert Demos.open(root, mapping=mapping)[1].action.tolist() == [6, 7, 8, 9]
    assert len(Demos.open([root, root])) == 6
    small = Demos.open(root, resize={"images/top": (8, 8)}, device=None).select([2])
    assert small.sample(2, **WINDOWS).obs["images"]["top"].shape == (2, 2, 8, 8, 3)
    assert small.stats(["action"])["action"]["max"] == [7]


def test_a_task_that_changes_within_an_episode_is_reported(tmp_path):
    lerobot(tmp_path, camera=None, columns={"task_index": lambda i: int(i > 7)})
    edit_table(tmp_path / EPISODES[3], lambda rows: [row.update(tasks=TASKS) for row in rows])
    with pytest.warns(UserWarning, match="the task changes within an episode.*: episode_1.$"):
        demos = Demos.open(tmp_path)
    assert [episode.task for episode in demos] == [TASKS[0], TASKS[0], TASKS[1]]
    assert demos[1].metadata["task_changes"] == [[0, TASKS[0]], [2, TASKS[1]]]


@versions
def test_a_camera_without_any_files_is_left_out(tmp_path, version):
    shutil.rmtree(lerobot(tmp_path, version) / "videos")
    with pytest.warns(UserWarning, match=f"has no video files: {TOP}"):
        assert [*Demos.open(tmp_path).schema.fields] == ["state"]


@pytest.mark.parametrize("dtype", ["Video", "image", None])
def test_a_camera_that_is_not_declared_as_video_is_left_out_aloud(tmp_path, dtype):
    edit_info(lerobot(tmp_path, 2), {TOP: {"dtype": dtype}})
    with pytest.warns(UserWarning, match=f'dtype in info.json is not "video": {TOP}.$'):
        assert [*Demos.open(tmp_path).schema.fields] == ["state"]


@versions
def test_an_episode_that_lists_another_task_than_its_rows_is_reported(tmp_path, version):
    path = lerobot(tmp_path, version, camera=None) / EPISODES[version]
    edit_table(path, lambda rows: rows[2].update(tasks=[TASKS[1]]))
    with pytest.warns(UserWarning, match="lists another task .*: episode_2.$"):
        assert Demos.open(tmp_path)[2].task == TASKS[0]


def test_no_episode_of_a_shared_video_that_lacks_frames_is_used(tmp_path):
    write_video(lerobot(tmp_path) / VIDEO[3].format(0), frames(range(1, 15)))
    with pytest.raises(DemoError, match=r"3 episodes .* too few frames: 14, for 15 rows"):
        Demos.open(tmp_path, skip_bad=True)


def test_frames_after_the_last_episode_are_reported(tmp_path):
    write_video(lerobot(tmp_path) / VIDEO[3].format(0), frames(range(18)))
    check_episodes(demos := Demos.open(tmp_path))
    assert "more frames than meta/episodes says" in demos.warnings[0]


def test_rows_out_of_order_are_not_paired_with_frames(tmp_path):
    edit_table(lerobot(tmp_path, 2, columns={"frame_index": int}) / DATA[2].format(1), list.reverse)
    with pytest.raises(DemoError, match=r"episode_1: .*out of order"):
        Demos.open(tmp_path)


@pytest.mark.parametrize("last", [4, 6])
def test_steps_that_are_skipped_or_repeated_are_reported(tmp_path, last):
    lerobot(tmp_path, camera=None, columns={"frame_index": lambda i: last if i == 5 else i})
    with pytest.warns(UserWarning, match=r"skips or repeats steps.*: episode_0\.$"):
        assert len(Demos.open(tmp_path)) == 3


def test_episodes_that_a_stale_split_leaves_out_are_reported(tmp_path):
    edit_info(lerobot(tmp_path, camera=None), splits={"train": "0:2"})
    assert Demos.open(tmp_path).warnings == []
    (warning,) = Demos.open(tmp_path, split="train").warnings
    assert warning.endswith("may be stale: episode_2")


def test_datasets_of_other_joints_or_rates_are_merged_aloud(tmp_path):
    def made(name, names, fps):
        feature = {"dtype": "float64", "shape": [2], "names": names}
        edit_info(lerobot(tmp_path / name, camera=None), {"observation.state": feature}, fps=fps)
        return tmp_path / name

    first = made("a", ["pan", "lift"], 10)
    assert Demos.open([first, made("b", None, 10.0)]).warnings == []
    (warning,) = Demos.open([first, made("c", ["lift", "pan"], 30)]).warnings
    assert warning.endswith("is kept: fps, names of observation.state")


def test_an_entry_keeps_all_but_where_its_data_is(tmp_path):
    own = {"dataset_name": "kitchen", "data_quality": 3}
    edit_table(lerobot(tmp_path, camera=None) / EPISODES[3], lambda rows: rows[0].update(own))
    listed = {"episode_index": 0, "tasks": TASKS[:1], "length": 6}
    assert Demos.open(tmp_path)[0].metadata == listed | own


def test_each_successful_step_is_rewarded_after_a_conversion_too(tmp_path):
    root = lerobot(tmp_path / "a", 3, (4,), None, {"next.success": lambda i: i >= 2})
    convert(root, tmp_path / "a.h5")
    for path in (root, tmp_path / "a.h5"):
        assert Demos.open(path, reward="success")[0].reward.tolist() == [0, 0, 1, 1]


def test_a_template_and_a_key_cannot_together_lead_outside(tmp_path):
    root = lerobot(tmp_path / "in")
    (root / VIDEO[3].format(0)).rename(tmp_path / "a.mp4")
    edit_info(root, video_path=".{video_key}/a.mp4", total_episodes=1)
    info = root / "meta/info.json"
    info.write_text(info.read_text().replace(TOP, "."))
    with pytest.raises(DemoError, match="outside"):
        Demos.open(root)


def test_one_spare_frame_is_left_out(tmp_path):
    write_video(lerobot(tmp_path, 2) / VIDEO[2].format(1), frames(range(6, 11)))
    check_episodes(demos := Demos.open(tmp_path))
    assert "one frame more than rows" in demos.warnings[0]


@pytest.mark.parametrize("use_log", [True, False])
def test_depth_video_gives_metres_or_is_refused(tmp_path, use_log):
    root, near, far, shift = lerobot(tmp_path, 2, (3,)), 0.01, 10.0, 3.5
    metres = np.linspace(near, far, 3 * 64 * 64).reshape(3, 64, 64)
    scale = (lambda depth: np.log(depth + shift)) if use_log else (lambda depth: depth)
    codes = np.rint(4095 * (scale(metres) - scale(near)) / (scale(far) - scale(near))).astype("u2")
    lossless = {"x265-params": "lossless=1:log-level=0"}
    write_video(root / VIDEO[2].format(0), codes, "libx265", lossless, pixels="gray12le")
    with pytest.raises(DemoError, match=r"gray12le pixels.* not declared as depth"):
        dict(Demos.open(root)[0].obs)

    feature = {"dtype": "video", "shape": [64, 64, 1], "info": {"is_depth_map": True}}
    edit_info(root, {TOP: feature})
    with pytest.raises(DemoError, match=r"is depth video.* fields="):
        Demos.open(root)
    assert Demos.open(root, fields={"": "state"})[0].obs.shape == (3, 2)

    feature["info"] |= {"video.depth_min": near, "video.depth_max": far, "video.shift": shift}
    feature["info"] |= {"video.use_log": use_log}
    edit_info(root, {TOP: feature})
    found = Demos.open(root)[0].obs["images"]["top"]
    assert (found.dtype, found.shape) == ("f4", (3, 64, 64, 1))
    np.testing.assert_allclose(found[..., 0], metres, atol=0.003)

    write_video(root / VIDEO[2].format(0), frames(range(3)))
    with pytest.raises(DemoError, match="yuv420p pixels; expected gray12le"):
        dict(Demos.open(root)[0].obs)


def _cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def _cut_after_its_header(path):
    write_video(path, frames(range(6, 10)), movflags="faststart")
    _cut(path, -4)


def _playlist(path):
    path.write_text("ffconcat version 1.0\nfile episode_000000.mp4\n")


def _link_out(path):
    path.symlink_to(path.rename(path.parents[4] / "elsewhere.mp4"))


@pytest.mark.parametrize(
    ("files", "damage", "message"),
    [
        (VIDEO, Path.unlink, "episode_000001.mp4 is missing"),
        (VIDEO, lambda path: path.write_text(LFS), "Git LFS pointer"),
        (VIDEO, lambda path: _cut(path, 0), "truncated"),
        (VIDEO, lambda path: _cut(path, 900), "truncated"),
        (VIDEO, _cut_after_its_header, "truncated"),
        (VIDEO, _playlist, "not an MP4"),
        (VIDEO, _link_out, "allow_external"),
        (VIDEO, lambda path: (path.unlink(), path.mkdir()), "not a regular file"),
        (VIDEO, lambda path: write_video(path, frames(range(3))), "too few frames: 3, .* needs 4"),
        (VIDEO, lambda path: write_video(path, frames(range(6))), "too many frames: 6, for 4"),
        (VIDEO, lambda path: write_video(path, frames(range(4))[:, :32]), r"\(32, 64, 3\)"),
        (DATA, Path.unlink, "episode_000001.parquet is missing"),
        (DATA, lambda path: path.write_text(LFS), "Git LFS pointer"),
        (DATA, lambda path: _cut(path, 300), "truncated"),
        (DATA, lambda path: edit_table(path, list.pop), "has 3 rows .* the length 4"),
        (
            DATA,
            lambda p: shutil.copy(p.with_stem("episode_000000"), p),
            "0 rows with episode_index",
        ),
        (DATA, lambda p: edit_table(p, lambda r: r[2].update(task_index=7)), "task_index 7"),
    ],
)
def test_a_bad_file_costs_only_its_episode(tmp_path, files, damage, message):
    root = lerobot(tmp_path / "a/in", 2)
    damage(root / files[2].format(1))
    with pytest.raises(DemoError, match=f"episode_1: .*{message}.*skip_bad"):
        Demos.open(root)
    with pytest.warns(UserWarning, match="Skipped"):
        demos = Demos.open(root, skip_bad=True)
    assert [episode.name for episode in demos] == ["episode_0", "episode_2"]
    check_episodes(demos)


def _clip(**changes):
    return {f"videos/{TOP}/{key}": value for key, value in changes.items()}


@pytest.mark.parametrize(
    ("changes", "message", "left"),
    [
        ({"length": 4}, "the length 4, but spans 5 rows", 2),
        ({"length": None}, "length: expected a number", 2),
        ({"data/file_index": 1}, "file-001.parquet is missing", 2),
        ({"episode_index": 1}, "lists it twice", 1),
        (_clip(file_index=1), "file-001.mp4 is missing", 2),
        (_clip(file_index=None), "file_index: expected a number", 2),
        (_clip(to_timestamp=1.3), "which is 3 frames", 2),
        (_clip(from_timestamp=float("nan")), "from_timestamp: expected a number", 2),
        (_clip(from_timestamp=1.1, to_timestamp=1.6), "too few frames: 15", 2),
        (_clip(from_timestamp=0.8, to_timestamp=1.3), "both episode_1 and episode_2", 1),
    ],
    ids=str,
)
def test_an_entry_that_disagrees_with_the_data_is_a_fault(tmp_path, changes, message, left):
    edit_table(lerobot(tmp_path) / EPISODES[3], lambda rows: rows[2].update(changes))
    with pytest.raises(DemoError, match=message):
        Demos.open(tmp_path)
    with pytest.warns(UserWarning, match="Skipped"):
        demos = Demos.open(tmp_path, skip_bad=True)
    assert len(demos) == left
    check_episodes(demos)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data_path": "../in/data/chunk-000/file-000.parquet"}, "outside its folder"),
        ({"data_path": "/{chunk_index}"}, "outside its folder"),
        ({"features": {"../../x": {"dtype": "video"}}}, "outside its folder"),
        ({"data_path": "{chunk_index.__class__}"}, "only variables"),
        ({"data_path": "{chunk_index:999999999999d}"}, "only variables"),
        ({"data_path": "{chunk_index:{file_index}}"}, "only variables"),
        ({"data_path": "{chunk_index:c}"}, "only variables"),
        ({"data_path": "{}{"}, "only variables"),
        ({"video_path": "{video_key[0]}"}, "only variables"),
        ({"video_path": "{video_key!r}"}, "only variables"),
        ({"video_path": None}, "video_path"),
        ({"codebase_version": "v1.6"}, "expected v2.0, v2.1 or v3.0, found 'v1.6'"),
        ({"storage_format": "lance"}, "lance"),
        ({"fps": 0}, "fps"),
        ({"fps": "10"}, "fps"),
        ({"fps": 20}, "which is 12 frames"),
    ],
    ids=str,
)
def test_bad_info_is_refused(tmp_path, changes, message):
    edit_info(root := lerobot(tmp_path / "in"), **changes)
    with pytest.raises(DemoError, match=message):
        Demos.open(root)


def test_stale_metadata_is_a_warning(tmp_path):
    edit_table(lerobot(tmp_path) / EPISODES[3], lambda rows: rows.pop(0))
    (tmp_path / "meta/tasks.parquet").unlink()
    demos = Demos.open(tmp_path)
    check_episodes(demos)
    for word in ("table of tasks", "rows of episodes", "total_episodes", "total_frames"):
        assert sum(word in warning for warning in demos.warnings) == 1


@pytest.mark.parametrize(
    ("action", "message"),
    [(None, "missing value"), ([None], "missing value"), ([1.0, 2.0], "varying length")],
)
def test_a_missing_value_is_never_read_as_a_number(tmp_path, action, message):
    root = lerobot(tmp_path, camera=None, columns={"action": lambda i: action if i == 3 else [1.0]})
    with pytest.raises(DemoError, match=f"column action, .*{message}"):
        list(Demos.open(root)[0].action)


def test_damage_inside_a_video_is_found_when_it_is_decoded(tmp_path):
    data = (path := lerobot(tmp_path) / VIDEO[3].format(0)).read_bytes()
    stop = data.index(b"moov") - 40
    path.write_bytes(data[: stop - 200] + bytes(200) + data[stop:])
    with pytest.raises(DemoError, match="damaged"):
        check_episodes(Demos.open(tmp_path))


@pytest.mark.slow
def test_size_limits(tmp_path):
    path = lerobot(tmp_path, 2, (1,), None) / DATA[2].format(0)
    huge = pa.FixedSizeListArray.from_arrays(np.zeros((1 << 23) + 1), (1 << 23) + 1)
    write_table(path, pa.table({"action": huge}))
    with pytest.raises(DemoError, match="the most is 67,108,864"):
        Demos.open(tmp_path)
    path = lerobot(tmp_path, 3, (1,), None) / EPISODES[3]
    write_table(path, pa.table({"episode_index": np.zeros(1_000_001, "i1")}))
    with pytest.raises(DemoError, match="the most is 1,000,000"):
        Demos.open(tmp_path)


def test_text_files_as_windows_saves_them(tmp_path):
    expected = list(Demos.open(lerobot(tmp_path, 2, camera=None)))
    for path in tmp_path.glob("meta/*"):
        path.write_text(f"\n{path.read_text()}\n\n", "utf-16", newline="\r\n")
    assert_same_episodes(Demos.open(tmp_path), expected)
    (tmp_path / EPISODES[2]).write_text('{"episode_index": 0, "length": 6}\n{"episode_in')
    with pytest.raises(DemoError, match=r"episodes\.jsonl, line 2 is not valid JSON .*: column 2"):
        Demos.open(tmp_path)


def test_links_into_hugging_faces_cache_are_followed(tmp_path):
    root = lerobot(tmp_path / "snapshots/abc")
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate([path for path in root.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(tmp_path / f"blobs/{number}"))
    check_episodes(Demos.open(root))


@pytest.mark.parametrize("files", [DATA, VIDEO])
def test_a_changed_file_is_noticed(tmp_path, files):
    demos = Demos.open(lerobot(tmp_path))
    check_episodes(pickle.loads(pickled := pickle.dumps(demos)))
    check_episodes(demos)
    os.utime(tmp_path / files[3].format(0), (1, 1))
    with pytest.raises(DemoError, match="has changed since it was opened"):
        check_episodes(demos)
    with pytest.raises(DemoError, match="have changed"):
        pickle.loads(pickled)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("camera", ["video", "image"])
def test_threads_and_forks_read_at_once(tmp_path, camera):
    demos = Demos.open(lerobot(tmp_path, 3, (40, 50), camera), device=None)
    check_batch(demos)
    with ThreadPoolExecutor(3) as threads:
        reads = [threads.submit(check_batch, demos, 4) for _ in range(24)]
        assert not hasattr(os, "fork") or in_fork(check_batch, demos) == 0
        assert [read.result() for read in reads] == [None] * 24


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(tmp_path, start):
    from torch.utils.data import DataLoader

    demos = Demos.open(lerobot(tmp_path))
    check_batch(demos)
    loader = DataLoader(demos.dataset(**WINDOWS), 4, num_workers=2, multiprocessing_context=start)
    images = np.concatenate([batch["obs"]["images"]["top"][:, 1] for batch in loader])
    assert serials_of(images).tolist() == list(range(15))


@linux_only
@pytest.mark.slow
def test_open_files_are_bounded_and_closed(tmp_path):
    def count():
        return sum(str(tmp_path) in os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir())

    with Demos.open(lerobot(tmp_path / "many", 2, [2] * 70), device=None) as demos:
        check_episodes(demos)
        assert 0 < count() <= 64
    assert count() == 0
    with Demos.open(lerobot(tmp_path / "one", 3, [40, 40], "image")) as demos:
        assert count() > 0
    assert count() == 0


def test_opening_and_reading_actions_decode_no_frames(tmp_path):
    data = (path := lerobot(tmp_path) / VIDEO[3].format(0)).read_bytes()
    start, stop = data.index(b"mdat") + 4, data.index(b"moov") - 4
    path.write_bytes(data[:start] + bytes(stop - start) + data[stop:])
    demos = Demos.open(tmp_path, device=None)
    assert demos.get([14], read=["action"]).action.tolist() == [[7]]
    with pytest.raises(DemoError, match="damaged"):
        demos.get([14], read=["obs"])


@pytest.mark.parametrize("library", ["av", "pyarrow"])
def test_a_missing_library_names_the_extra(tmp_path, monkeypatch, library):
    lerobot(tmp_path)
    monkeypatch.setitem(sys.modules, library, None)
    for name in ("lerobot", "parquet") if library == "pyarrow" else ():
        monkeypatch.delitem(sys.modules, f"obsbuf._datasets.containers.{name}", raising=False)
        monkeypatch.delattr(f"obsbuf._datasets.containers.{name}", raising=False)
    with pytest.raises(DemoError, match=rf"needs {library}.*obsbuf\[lerobot\]"):
        Demos.open(tmp_path)


@pytest.mark.slow
@linux_only
def test_memory_does_not_grow_with_a_row_group_of_images(tmp_path):
    script = """
        import re, sys, obsbuf
        demos = obsbuf.Demos.open(sys.argv[1], device=None, seed=0)
        for _ in range(3):
            demos.sample(32, read=["obs"])
        obsbuf.convert(sys.argv[1], "out.h5", compression=0, force=True)
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    rng, peaks = np.random.default_rng(0), []
    noise = {TOP: lambda _: png(rng.integers(256, size=(64, 64, 3), dtype="u1"))}
    for episodes in (60, 300):  # 75 and 375 MB
        root = lerobot(tmp_path / "in", 3, [100] * episodes, "image", noise)
        assert pq.read_metadata(root / DATA[3].format(0)).num_row_groups == 1
        peaks.append(int(run_script(tmp_path, script, root)[0]) / 1000)
    assert peaks[1] < min(300, peaks[0] + 50), peaks


def test_an_empty_list_of_episodes_is_reported(tmp_path):
    (lerobot(tmp_path, 2) / EPISODES[2]).write_text("")
    demos = Demos.open(tmp_path)
    assert len(demos) == 0
    assert "total_episodes is stale" in demos.warnings[0]
