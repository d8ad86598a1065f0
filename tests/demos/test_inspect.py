"""`obsbuf inspect`: its figures, warnings and pictures."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from obsbuf import Demos, Field, Schema, convert
from tests.demos.files import demo, frames, maniskill, real, robomimic, run, write


def test_json_has_the_figures_and_a_schema_that_loads(tmp_path):
    path = maniskill(tmp_path / "a.h5")
    found = json.loads(run("inspect", path, "--json").stdout)
    assert (found["format"], found["episodes"], found["steps"]) == ("maniskill3", 3, 12)
    assert (found["successful"], found["bytes"]) == (2, 15 * (16 + 2 * 240) + 12 * 11)
    assert Schema.from_json(json.dumps(found["schema"])) == Demos.open(path).schema
    assert "obs/hand/rgb    uint8 (8, 10, 3)" in run("inspect", path).stdout


def test_odd_values_and_lengths_are_warnings(tmp_path):
    obs = {"pos": np.array([[np.nan], [1], [np.inf]]), "still": np.ones((3, 2))}
    episode = demo(0, 3, obs=obs, dones=np.array([0, 1, 1]), **{"@num_samples": 9})
    path = robomimic(tmp_path / "a.h5", episode, episode | {"dones": np.zeros(2)})
    text = run("inspect", path).stdout
    for warning in (
        "1 NaN values in obs/pos",
        "1 infinite values in obs/pos",
        "constant over all steps: obs/still\n",
        "terminated is set before the last step: demo_0",
        "demo_0 says 9, has 3",
        "demo_1: mismatched lengths: terminated has 2 rows for 3 actions",
    ):
        assert warning in text


def test_a_name_that_the_locale_lacks_is_escaped(tmp_path):
    path = robomimic(tmp_path / "a.h5", demo(0, 2, obs={"température": np.arange(2.0)}))
    command = [sys.executable, "-m", "obsbuf", "inspect", path]
    text = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert rb"obs/temp\xe9rature" in text


def test_a_file_without_episodes_is_described_but_not_converted(tmp_path):
    path = robomimic(tmp_path / "a.h5")
    assert json.loads(run("inspect", path, "--json").stdout)["episodes"] == 0
    assert "no episode to write" in run("convert", path, tmp_path / "out.h5").stderr
    assert "holds no episodes" in run("inspect", write(tmp_path / "b.h5", {})).stderr


def test_a_sheet_shows_each_camera_whatever_the_layout(tmp_path):
    path = maniskill(tmp_path / "a.h5", [2])
    six = Field("C=6 H=8 W=10", "uint8")
    convert(path, tmp_path / "b.h5", obs=six, fields={"": ["hand/rgb", "base/rgb"]})
    for name in ("a.h5", "b.h5"):
        assert run("inspect", tmp_path / name, "--sheet", tmp_path / "s.png").exit_code == 0
        sheet = np.asarray(Image.open(tmp_path / "s.png"))
        for camera, step in np.ndindex(2, 3):
            tile = sheet[14 + 94 * camera :, 102 * step :][:80:10, :100:10]
            np.testing.assert_array_equal(tile, frames([step + camera])[0])


def test_a_video_has_a_frame_for_each_observation(tmp_path):
    path = real("maniskill3/pickcube_rgbd.h5")
    assert run("inspect", path, "--video", tmp_path / "v.gif", "--episode", 2).exit_code == 0
    with Image.open(tmp_path / "v.gif") as video:
        assert (video.n_frames, video.width) == (8, 4 * 130)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--video", "v.avi"], ".gif"),
        (["--sheet", "s.png", "--episode", 3], "below 3"),
        (["--sheet", "s.png", "--field", "state"], "nothing to draw"),
        (["--sheet", "absent/s.png"], "No such file"),
    ],
)
def test_a_picture_that_cannot_be_drawn_is_explained(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    result = run("inspect", maniskill(tmp_path / "a.h5"), *options)
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_flag_in_mid_episode_is_found_where_episodes_lie_end_to_end(tmp_path):
    dones = [[0, 1], [], [1, 0, 1], [1], [0, 0], [0, 1, 0]]
    episodes = (demo(i, len(each), dones=np.array(each, bool)) for i, each in enumerate(dones))
    convert(robomimic(tmp_path / "a.h5", *episodes), tmp_path / "b.h5")
    assert "before the last step: demo_2, demo_5\n" in run("inspect", tmp_path / "b.h5").stdout
