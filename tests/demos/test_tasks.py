"""Each episode's instruction is found, and kept through conversions and merges."""

import json
import pickle

import h5py
import numpy as np
import pytest

from obsbuf import DemoError, Demos, convert
from obsbuf._datasets.registry import READERS
from tests.demos.files import demo, maniskill, robomimic, write

FILLED = {"reward": 0.0, "terminated": False, "truncated": False, "drop_last": True}
DRAWER, BOWL = "open the drawer", "prends le bol à café"


def libero(path, text):
    info = json.dumps({"language_instruction": text})
    return write(path, {"data": {"@problem_info": info, "demo_0": demo(0, 3)}})


def robocasa(path, *texts):
    metas = ({"@ep_meta": json.dumps({"lang": text})} for text in texts)
    return robomimic(path, *(demo(i, 3, **meta) for i, meta in enumerate(metas)))


def tasks(source):
    with Demos.open(source) as demos:
        return [episode.task for episode in demos]


def without_header_tasks(path):
    """Make it a file from before the header had them."""
    with h5py.File(path, "r+") as file:
        header = json.loads(file.pop("index/header")[()].tobytes())
        for entry in header["episodes"]:
            del entry["task"]
        file["index/header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    return path


def test_tasks_come_from_the_file_or_the_episode(tmp_path):
    assert tasks(libero(tmp_path / "a.h5", DRAWER)) == [DRAWER]
    assert tasks(robocasa(tmp_path / "b.h5", BOWL, "", None, 3)) == [BOWL, None, None, None]
    assert tasks(robomimic(tmp_path / "c.h5", demo(0, 2, **{"@ep_meta": "{"}))) == [None]
    assert tasks(maniskill(tmp_path / "d.h5")) == [None] * 3


@pytest.mark.parametrize(("missions", "task"), [([BOWL] * 2, BOWL), ([BOWL, DRAWER], None)])
def test_a_minari_mission_is_the_task_if_it_never_changes(tmp_path, missions, task):
    obs = {"direction": np.zeros(2), "mission": missions}
    episode = {"observations": obs, "actions": np.zeros(1), "terminations": np.ones(1, bool)}
    assert tasks(write(tmp_path / "main_data.hdf5", {"episode_0": episode})) == [task]


@pytest.mark.parametrize("to", ["obsbuf", "robomimic", "minari"])
def test_each_episode_keeps_its_own_through_a_merge(tmp_path, to):
    texts = [DRAWER, BOWL, None]
    inputs = [libero(tmp_path / f"{i}.h5", text) for i, text in enumerate(texts)]
    assert tasks(inputs) == texts
    convert(inputs, tmp_path / "all-v0", to=to, **FILLED)
    assert tasks(tmp_path / "all-v0") == texts
    convert(tmp_path / "all-v0", tmp_path / "again.h5")
    assert tasks(tmp_path / "again.h5") == texts


@pytest.mark.parametrize(
    ("make", "texts", "expected"),
    [
        (libero, [DRAWER], [DRAWER]),
        (libero, [DRAWER, DRAWER], [DRAWER, DRAWER]),
        (libero, [DRAWER, BOWL], [None, None]),  # it does not say which came from which
        (robocasa, [DRAWER, BOWL], [DRAWER, BOWL]),
    ],
)
def test_an_older_conversion_falls_back_on_its_metadata(tmp_path, make, texts, expected):
    convert([make(tmp_path / f"{i}.h5", text) for i, text in enumerate(texts)], tmp_path / "old.h5")
    assert tasks(without_header_tasks(tmp_path / "old.h5")) == expected


def test_a_registered_reader_gives_text(tmp_path, monkeypatch):
    path, given = write(tmp_path / "a.h5", {}), [{"action": [1], "task": BOWL}, {"action": [2]}]
    monkeypatch.setitem(READERS, "lab", lambda file: given)
    assert tasks(path) == [BOWL, None]
    given[0]["task"] = 7
    with pytest.raises(DemoError, match="gave 7 for task, and not a str"):
        tasks(path)


def test_an_episode_pickled_without_a_task_has_none(tmp_path):
    episode = Demos.open(libero(tmp_path / "a.h5", DRAWER))[0]
    assert pickle.loads(pickle.dumps(episode)).task == DRAWER
    _, state = episode.__getstate__()
    del state["task"], state["source"]
    episode.__setstate__((None, state))
    assert (episode.task, episode.source) == (None, None)
