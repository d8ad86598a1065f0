"""Each format is read as its writer meant it."""

import json
import pickle

import h5py
import numpy as np
import pytest

from obsbuf import DemoError, Demos, Field, Schema, convert
from obsbuf._datasets.registry import READERS
from tests.demos.files import (
    SOUND,
    assert_same_episodes,
    demo,
    frames,
    jpeg,
    maniskill,
    real,
    robomimic,
    run,
    trajectory,
    write,
)
from tests.support import ROOT, assert_same, run_script


@pytest.mark.parametrize("entry", SOUND or [None], ids=lambda entry: entry and entry["file"])
def test_real_files_match_the_manifest_and_survive_conversion(entry, tmp_path):
    path = real(entry and entry["file"])
    convert(path, tmp_path / "out.h5")
    with Demos.open(path) as demos, Demos.open(tmp_path / "out.h5") as converted:
        facts = demos.format, len(demos), demos.steps
        assert facts == (entry["format"], entry["episodes"], entry["steps"])
        fields = demos.schema.fields if demos.schema else {}
        assert {p: [list(f.shape), f.dtype.name] for p, f in fields.items()} == entry["obs"]
        episodes = list(demos)
        if entry["steps"]:
            total = sum(episode.action.sum(dtype="f8") for episode in episodes)
            assert total == pytest.approx(entry["action_sum"])
            assert episodes[0].action[0].ravel().tolist() == entry["first_action"]
        assert (converted.format, converted.schema) == ("obsbuf", demos.schema)
        assert json.dumps(converted.metadata) == json.dumps(demos.metadata)
        assert_same_episodes(converted, episodes)


def test_frames_in_chunks_that_cut_across_them_equal_h5pys():
    path = real("maniskill3/pickcube_rgbd.h5")
    with Demos.open(path) as demos, h5py.File(path) as file:
        for key, found in demos[0].obs["sensor_data"]["hand_camera"].items():
            assert_same(found, file[f"traj_0/obs/sensor_data/hand_camera/{key}"][()])
        assert demos[1].metadata["episode_seed"] == 1
        assert demos.metadata["env_info"]["env_id"] == "PickCube-v1"


def test_the_last_next_obs_completes_the_observations():
    path = real("maniskill_learn/drawer_state.h5")
    with Demos.open(path) as demos, h5py.File(path) as file:
        stored = file["traj_0"]
        assert_same(demos[0].obs, np.concatenate([stored["obs"], stored["next_obs"][-1:]]))
        assert demos[0].next_obs is None


def test_what_a_file_lacks_is_none():
    with Demos.open(real("isaaclab/stack_pruned.hdf5")) as demos:
        episode = demos[4]
        assert (episode.reward, episode.terminated, episode.truncated) == (None, None, None)
        assert len(episode.obs["eef_pos"]) == len(episode.action)
        assert (episode.name, episode.success) == ("demo_8", True)
        assert "says 3901, has 2163" in demos.warnings[0]
    with Demos.open(real("robosuite/sawyer_lift_v0.hdf5")) as demos:
        assert (demos.schema, demos[0].obs, demos[0].action) == (None, None, None)
        assert demos[0].extras["left_dpos"].shape == (1058, 0)


def test_a_folder_is_one_dataset():
    with Demos.open(real("aloha/wave_hello")) as demos:
        assert [len(episode.action) for episode in demos] == [31, 10, 0]
    with Demos.open(real("minari/cartpole-pixels-v0")) as demos:
        assert demos[0].obs["pixels"].shape == (19, 64, 96, 3)


def test_d4rl_options_recover_minaris_episodes():
    door = Demos.open(real("d4rl/door_human.hdf5"), episode_ends="terminals", dones="truncated")
    for ours, theirs in zip(door, Demos.open(real("minari/door-human-v2")), strict=True):
        assert_same(ours.action, theirs.action)
        assert_same(ours.terminated, theirs.terminated)
        assert ours.truncated[-1]


def _flat(rows=7, **others):
    numbers = np.arange(rows, dtype="f4")[:, None]
    return {"observations": numbers, "actions": numbers, "rewards": numbers, **others}


def test_d4rl_counts_to_the_step_limit_from_each_start(tmp_path):
    path = write(
        tmp_path / "a.h5", _flat(terminals=np.array([[0], [1], [0], [0], [0], [0], [0.0]]))
    )
    episodes = list(Demos.open(path, max_steps=3))
    assert [episode.reward.tolist() for episode in episodes] == [[0, 1], [2, 3, 4], [5, 6]]
    assert [episode.truncated.sum() for episode in episodes] == [0, 1, 0]
    assert Demos.open(path)[0].truncated is None


def test_d3rlpy_ends_episodes_with_its_own_flag(tmp_path):
    flags = {"terminals": np.array([0, 1, 1, 0.0]), "episode_terminals": np.array([0, 0, 1, 1.0])}
    facts = {"algorithm": "SAC", "policy": {"weight": np.ones((4, 2))}}
    demos = Demos.open(write(tmp_path / "a.h5", _flat(4, **flags, metadata=facts)))
    assert [episode.truncated.tolist() for episode in demos] == [[False] * 3, [True]]
    assert demos.metadata == {"algorithm": "SAC"}


class _Bomb:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def test_maniskill2_learn_names_are_decoded_and_pickles_left_alone(tmp_path):
    rgb, bomb = frames(range(3), (6, 8, 8)), np.void(pickle.dumps(_Bomb()))
    pair = {"list_int_0": np.zeros(3), "list_int_1": np.ones(3)}
    episode = {
        "dict_str_obs": {"dict_str_rgb": rgb, "dict_str_tcp_pose": pair, "dict_int_3": np.ones(3)},
        "dict_str_actions": np.ones((3, 2), "f4"),
        "dict_str_rewards": np.ones((3, 1), "f4"),
        "dict_str_dones": np.array([[False], [True], [False]]),
        "dict_str_episode_dones": np.array([[False], [True], [True]]),
        "dict_str_infos": bomb,
    }
    path = write(tmp_path / "a.h5", {"meta": {"GDict": bomb}, "traj_0": episode}, compression=5)
    demos = Demos.open(path)
    assert demos.format == "maniskill_learn"
    assert_same(demos[0].obs, {"rgb": rgb, "tcp_pose": tuple(pair.values()), "3": np.ones(3)})
    assert demos[0].truncated.tolist() == [False, False, True]
    assert demos.warnings == [
        "left out, as it is no episode: meta",
        "left out, as it is pickled or opaque: extras/infos",
    ]


def test_maniskill_dict_actions_empty_episodes_and_sidecars(tmp_path):
    episodes = [trajectory(i, 2) | {"actions": {"arm": np.ones((2, 3))}} for i in range(2)]
    empty = {"actions": np.zeros(0), "success": np.zeros(0, bool)}
    path = write(
        tmp_path / "a.h5", {"traj_10": episodes[0], "traj_2": episodes[1], "traj_3": empty}
    )
    entries = [{"episode_id": i, "control_mode": "pd", "elapsed_steps": i} for i in (10, 3, 2, 4)]
    path.with_suffix(".json").write_text(json.dumps({"episodes": entries}), "utf-16")
    demos = Demos.open(path)
    assert [(e.metadata["episode_id"], len(e.action["arm"])) for e in demos] == [
        (2, 2),
        (3, 0),
        (10, 2),
    ]
    assert "in the sidecar, but not in the file: traj_4" in demos.warnings

    entries[0]["control_mode"] = "other"
    path.with_suffix(".json").write_text(json.dumps({"episodes": entries}))
    with pytest.raises(DemoError, match=r"traj_10: the control mode is 'other', but 'pd'"):
        Demos.open(path)
    path.with_suffix(".json").write_text('{"episodes": [')
    with pytest.raises(DemoError, match=r"a\.json is not valid JSON"):
        Demos.open(path)


def test_libero_frames_are_turned_upright_once_and_can_be_realigned(tmp_path):
    rgb, last = frames(range(4)), np.array([0, 0, 0, 1], "u1")
    episode = demo(0, 4, rewards=last, dones=last, states=np.arange(4.0))
    episode["obs"]["agentview_rgb"] = rgb
    data = {"@problem_info": "{}", "@macros_image_convention": "opengl", "demo_0": episode}
    path = write(tmp_path / "a.h5", {"data": data})
    assert_same(Demos.open(path, flip=False)[0].obs["agentview_rgb"], rgb)
    assert any("realign=True" in line for line in Demos.open(path).warnings)
    for to in ("obsbuf", "robomimic"):
        convert(path, tmp_path / to, to=to)
        assert_same(Demos.open(tmp_path / to)[0].obs["agentview_rgb"], rgb[:, ::-1])
    realigned = Demos.open(path, realign=True)[0]
    assert (realigned.action.ravel().tolist(), len(realigned.obs["pos"])) == ([1, 2, 3], 4)
    assert realigned.extras["states"].tolist() == [1, 2, 3]


def test_mimicgen_extras_keep_their_own_lengths(tmp_path):
    others = {"src_demo_inds": np.arange(2), "states": {"robot": np.ones((5, 2))}}
    path = robomimic(tmp_path / "a.h5", demo(0, 5, **others), demo(1, 3))
    convert(path, tmp_path / "out.h5")
    first, second = Demos.open(tmp_path / "out.h5")
    assert_same(first.extras, others)
    assert second.extras == {}


def test_a_next_obs_that_does_not_repeat_obs_is_kept(tmp_path):
    episode = demo(
        0, 3, next_obs={"pos": np.full((3, 2), 9, "f4")}, rewards=np.ones(3), dones=np.zeros(3)
    )
    path = robomimic(tmp_path / "a.h5", episode)
    assert "does not repeat obs" in convert(path, tmp_path / "out.h5").warnings[-1]
    for demos in (Demos.open(path), Demos.open(tmp_path / "out.h5")):
        assert_same(
            (demos[0].obs, demos[0].next_obs), (episode["obs"], {"pos": np.full((3, 2), 9.0)})
        )
        assert (demos.sample(20).next_obs["pos"] == 9).all()
    with pytest.raises(DemoError, match="not its following obs"):
        convert(path, tmp_path / "a-v0", to="minari", truncated=False)


RED = np.broadcast_to(np.array([250, 0, 0], "u1"), (32, 48, 3))


def test_a_stored_next_obs_is_not_replaced_where_obs_has_a_last_row(tmp_path):
    obs = np.arange(4.0)
    demos = Demos.open(robomimic(tmp_path / "a.h5", demo(0, 3, obs=obs, next_obs=-obs[1:])))
    assert_same((demos[0].obs, demos[0].next_obs), (obs[:3], -obs[1:]))


@pytest.mark.parametrize("rows", [{"a": 4, "b": 3}, {"a": 6, "b": 6}])
def test_a_neighbours_next_obs_hides_no_mismatched_length(tmp_path, rows):
    sound = {"a": np.ones(3), "b": np.ones(3)}
    odd = demo(1, 3, obs={key: np.ones(count) for key, count in rows.items()})
    path = robomimic(tmp_path / "a.h5", demo(0, 3, obs=sound, next_obs=sound), odd)
    with pytest.raises(DemoError, match="demo_1"):
        Demos.open(path)


def test_an_extra_named_extras_survives_a_robomimic_export(tmp_path):
    extras = {"extras": {"x": np.arange(2)}}
    path = write(tmp_path / "a.h5", {"traj_0": trajectory(0, 2) | extras})
    convert(path, tmp_path / "b.h5", to="robomimic")
    assert_same(Demos.open(tmp_path / "b.h5")[0].extras["extras"], extras["extras"])


def _colour(frame):
    return (frame.reshape(-1, 3).mean(0) > 128).tolist()


def test_aloha_jpegs_are_read_as_act_reads_them(tmp_path):
    data = jpeg(RED[..., ::-1].copy())  # what OpenCV makes of an RGB frame
    images = {"top": np.stack([np.pad(data, (0, 99))] * 2), "raw": np.stack([RED] * 2)}
    tree = {"action": np.ones((2, 14)), "observations": {"images": images}}
    path = write(tmp_path / "episode_0.hdf5", tree | {"compress_len": np.ones((1, 2), "f4")})
    seen = Demos.open(path)[0].obs["images"]
    assert seen["top"].shape == seen["raw"].shape
    assert _colour(seen["top"]) == _colour(seen["raw"]) == [True, False, False]
    assert _colour(Demos.open(path, jpeg_order="rgb")[0].obs["images"]["top"]) == [
        False,
        False,
        True,
    ]


def test_minari_tuples_text_and_jpegs_of_one_length(tmp_path):
    box = {"type": "Box", "dtype": "uint8"}
    parts = [box | {"shape": [32, 48, 3]}, box | {"shape": [3]}]
    space = {"type": "Dict", "subspaces": {"pair": {"type": "Tuple", "subspaces": parts}}}
    lookalike = np.array([[255, 216, 255]] * 2, "u1")
    pair = {"_index_0": np.stack([jpeg(RED.copy())] * 2), "_index_1": lookalike}
    episode = {
        "observations": {"pair": pair, "mission": ["go", "stop"]},
        "actions": np.ones(1, "i8"),
    }
    episode |= {key: np.zeros(1) for key in ("rewards", "terminations", "truncations")}
    path = write(tmp_path / "a.h5", {"@observation_space": json.dumps(space), "episode_0": episode})
    convert(path, tmp_path / "out.h5")
    image, vector = Demos.open(tmp_path / "out.h5")[0].obs["pair"]
    assert _colour(image) == [True, False, False]
    assert_same(vector, lookalike)
    assert Demos.open(path).warnings == ["left out, as it is text: obs/mission"]


def test_an_option_that_the_file_has_no_use_for_is_refused(tmp_path):
    path = maniskill(tmp_path / "a.h5")
    with pytest.raises(DemoError, match="max_steps has no effect"):
        Demos.open(path, max_steps=3)
    with pytest.raises(TypeError, match="Unknown option 'splt'"):
        Demos.open(path, splt="train")
    with pytest.raises(ValueError, match="dones: expected one of"):
        Demos.open(path, dones="timeout")


def _mapped(folder, tree, text, **options):
    (folder / "map.toml").write_text(text, "utf-8-sig")
    return Demos.open(write(folder / "a.h5", tree), mapping=folder / "map.toml", **options)


def test_a_mapping_names_groups_or_cuts_at_a_flag(tmp_path):
    def episode(n):
        return {
            "u": np.full((2, 1), n),
            "q": np.ones((3, 2)),
            "ok": np.array([0, n > 2]),
            "cam": np.stack([jpeg(RED.copy())] * 3),
        }

    text = 'episodes = "runs/r*"\naction = "u"\nsuccess = "ok"\njpeg = ["cam"]\n'
    text += '[obs]\narm.q = "q"\nrgb = "cam"'
    demos = _mapped(tmp_path, {"runs": {"r10": episode(10), "r2": episode(2)}}, text)
    assert [(e.action[0, 0], e.success) for e in demos] == [(2, False), (10, True)]
    assert demos.schema == Schema(
        {"arm": {"q": Field("2", "float64")}, "rgb": Field("H=32 W=48 C=3", "uint8")}
    )

    flat = {"u": np.arange(5), "x": np.arange(5), "end": np.array([0, 1, 0, 0, 1])}
    (tmp_path / "flat").mkdir()
    demos = _mapped(tmp_path / "flat", flat, 'action = "u"\nobs = "x"\nends = "end"')
    assert [episode.obs.tolist() for episode in demos] == [[0, 1], [2, 3, 4]]


@pytest.mark.parametrize(
    ("line", "verdicts"), [("", [None] * 2), ('success = "ok"', [True, False])]
)
def test_a_flat_mapping_keeps_an_extra_named_success(tmp_path, line, verdicts):
    flat = {"u": np.arange(4), "end": np.array([0, 1, 0, 1]), "ok": np.array([0, 1, 1, 0])}
    demos = _mapped(tmp_path, flat, f'action = "u"\nends = "end"\nextras.success = "u"\n{line}')
    assert [episode.extras["success"].tolist() for episode in demos] == [[0, 1], [2, 3]]
    assert [episode.success for episode in demos] == verdicts


def test_bytes_are_neither_a_flag_nor_a_success(tmp_path):
    rows = np.array([np.ones(2, "u1"), np.ones(3, "u1")], h5py.vlen_dtype("u1"))
    assert (
        _mapped(tmp_path, {"u": np.ones(2), "b": rows}, 'action="u"\nsuccess="b"')[0].success
        is None
    )
    (tmp_path / "map.toml").write_text('action = "u"\nends = "b"')
    with pytest.raises(DemoError, match="expected numbers, found bytes"):
        Demos.open(tmp_path / "a.h5", mapping=tmp_path / "map.toml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('action = "v"', r"(?s)names v, which is not there.*u  \(5,\) int64"),
        ('action = "u\u0308"', r"\(spelt 'u\\u0308'\), which is not there"),
        ('actions = "u"', "unknown key actions"),
        ("action = u", "not valid TOML"),
        ('obs = "u"\naction =\xa0"u"', r"That line is 'action =\\xa0"),
        ('action = "u', "not valid TOML .*end of document"),
        pytest.param("action = " + "9" * 5000, "not valid TOML", id="long integer"),
        ("action = 3", "expected a path in quotes, found 3"),
        ('action = "u"\nepisodes = "x*"', "no group matches"),
        ('action = "u"\n[obs]\nx = "u"\nreward = "u"', "reward is inside"),
        ("", "names no actions"),
    ],
)
def test_a_faulty_mapping_is_explained(tmp_path, text, message):
    with pytest.raises(DemoError, match=message):
        _mapped(tmp_path, {"u": np.arange(5)}, text)


@pytest.mark.parametrize("cut", ["", 'episodes = "run"'])
def test_a_mapping_whose_actions_are_an_empty_group_is_refused(tmp_path, cut):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for group in (file, file.create_group("run")):
            group["q"] = np.arange(5)
            group.create_group("u")
    (tmp_path / "map.toml").write_text(f'action = "u"\nobs = "q"\n{cut}')
    with pytest.raises(DemoError, match="'u', which holds no numbers"):
        Demos.open(path, mapping=tmp_path / "map.toml")


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ('action = "u"\n[obs]\nx = "u"\nends = "u"', "move it above [obs]: ends"),
        ('action = "u"\n[obs]\nx = "u"\njpeg = "u"', "move it above [obs]: jpeg"),
        ('[action]\narm = "u"\nreward = "u"', "move it above [action]: reward"),
    ],
)
def test_a_key_of_the_mapping_below_a_table_is_a_warning(tmp_path, text, warning):
    assert _mapped(tmp_path, {"u": np.arange(5)}, text).warnings[0].endswith(warning)


def test_the_mapping_drafted_for_an_unknown_layout_reads_it(tmp_path):
    episode = {"ctrl": np.ones((2, 3)), "rew": np.ones(2), "sensors": {"imu": np.ones((3, 6))}}
    path = write(tmp_path / "a.h5", {"runs": {"run_1": episode, "run_2": episode}})
    result = run("inspect", path)
    assert result.exit_code == 2
    assert "runs/run_1/sensors/imu  (3, 6) float64" in result.stderr
    (tmp_path / "map.toml").write_text(result.stderr.partition("to start from:")[2])
    demos = Demos.open(path, mapping=tmp_path / "map.toml")
    assert (len(demos), demos.steps, list(demos.schema.fields)) == (2, 4, ["sensors_imu"])


def _lab_reader(file):
    if "lab" not in file.attrs:
        return None
    return [{"obs": file["x"], "action": file["u"], "reward": -file["u"][()], "success": True}]


def test_a_third_party_registers_a_format(tmp_path):
    path = write(tmp_path / "a.h5", {"@lab": 1, "x": {"q": np.arange(3)}, "u": np.arange(2)})
    Demos.register("lab", _lab_reader)
    try:
        pickled = pickle.dumps(Demos.open(path))
        assert Demos.open(maniskill(tmp_path / "b.h5")).format == "maniskill3"
        READERS.clear()
        demos = pickle.loads(pickled)
    finally:
        READERS.clear()
    assert (demos.format, demos[0].reward.tolist(), demos[0].success) == ("lab", [0, -1], True)

    (package := tmp_path / "lab-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: lab\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[obsbuf.demo_formats]\nlab = __main__:read\n")
    source = """
        import sys, obsbuf
        assert not {"h5py", "torch", "PIL"} & set(sys.modules)
        read = lambda file: [{"action": file["u"]}]
        print(obsbuf.Demos.open("a.h5").format, "torch" in sys.modules)
    """
    assert run_script(tmp_path, source)[0].split() == ["lab", "False"]


@pytest.mark.parametrize("reward", [0.0, ["a", "b"]])
def test_a_registered_reader_must_give_rows_of_numbers(tmp_path, monkeypatch, reward):
    monkeypatch.setitem(READERS, "lab", lambda file: [{"action": [1, 2], "reward": reward}])
    with pytest.raises(DemoError, match="not rows of numbers"):
        Demos.open(write(tmp_path / "a.h5", {}))


def test_the_kept_file_of_version_1_opens(tmp_path):
    with Demos.open(ROOT / "tests/data/demos-1.h5") as demos:
        assert_same_episodes(demos, Demos.open(maniskill(tmp_path / "a.h5")))


def test_a_newer_version_is_refused(tmp_path):
    with pytest.raises(DemoError, match=r"found 2\. If a newer obsbuf"):
        Demos.open(write(tmp_path / "a.h5", {"@format": "obsbuf-demos", "@version": 2}))


def test_rows_are_found_behind_a_user_block(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        file["data/demo_0/actions"] = np.arange(5.0)
    assert_same(Demos.open(tmp_path / "a.h5")[0].action, np.arange(5.0))
