"""Reading Minari's Arrow and Parquet storage."""

import json
import pickle
import shutil

import numpy as np
import pytest
from gymnasium import spaces

from obsbuf import DemoError, Demos
from tests.demos.files import DATASET_MANIFEST, PARTS, dataset
from tests.support import assert_same

pytest.importorskip("pyarrow", reason="needs the extra minari")

REAL = [entry for entry in DATASET_MANIFEST if entry["format"] == "minari"]
OBS = spaces.Dict(
    image=spaces.Box(0, 255, (32, 40, 3), np.uint8),
    grid=spaces.Box(-1, 1, (2, 3), np.float64),
    pair=spaces.Tuple([spaces.Discrete(5), spaces.Box(-1, 1, (1,))]),
    bits=spaces.MultiBinary([2, 2]),
    dice=spaces.MultiDiscrete([[6, 6], [6, 6]]),
    mission=spaces.Text(20),
)
ACTION = spaces.Tuple([spaces.Box(-1, 1, (2, 2)), spaces.Discrete(3)])
storages = pytest.mark.parametrize("storage", ["arrow", "parquet"])


def _rows(space, count):
    if isinstance(space, spaces.Dict):
        return {key: _rows(inner, count) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_rows(inner, count) for inner in space)
    if isinstance(space, spaces.Text):
        return ["go left"] * count
    return np.stack([space.sample() for _ in range(count)])


def record(root, storage, lengths=(3, 1, 4), **options):
    """With Minari's own writer."""
    pytest.importorskip("minari", reason="needs Minari's own writer")
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    OBS.seed(0), ACTION.seed(0)
    root.mkdir(exist_ok=True)
    writer = MinariStorage.new(root / "data", OBS, ACTION, data_format=storage, **options)
    writer.update_episodes(
        EpisodeBuffer(
            id=number,
            seed=number,
            observations=_rows(OBS, steps + 1),
            actions=_rows(ACTION, steps),
            rewards=np.arange(steps) + 0.5,
            terminations=np.arange(steps) == 2,
            truncations=np.arange(steps) == 3,
            infos={
                "success": np.arange(steps + 1) == 3,
                "body": {"pose": np.ones((steps + 1, 2, 2), "f4"), "age": [*range(steps + 1)]},
            },
        )
        for number, steps in enumerate(lengths)
    )
    return root


@pytest.mark.parametrize("entry", REAL, ids=lambda entry: entry["dir"])
@pytest.mark.parametrize("folder", ["", "data"])
def test_datasets_have_the_values_in_the_manifest(entry, folder):
    demos = Demos.open(dataset(entry["dir"]) / folder)
    assert (demos.format, demos.warnings) == ("minari", [])
    assert [len(episode.action) for episode in demos] == entry["lengths"]
    assert sum(e.action.sum(dtype="f8") for e in demos) == pytest.approx(entry["action_sum"])
    assert np.ravel(demos[0].action[0]).tolist() == entry["first_action"]
    assert {p: [[*f.shape], f.dtype.name] for p, f in demos.schema.fields.items()} == entry["obs"]


@storages
@pytest.mark.parametrize("jpeg_encoding", [True, False])
def test_episodes_are_those_of_hdf5_storage(tmp_path, storage, jpeg_encoding):
    options = {"lengths": [3, 1, 4] * 4, "jpeg_encoding": jpeg_encoding}
    ours, theirs = (
        Demos.open(record(tmp_path / name, name, **options), device=None, seed=0)
        for name in (storage, "hdf5")
    )
    assert (ours.warnings, [*ours.schema.fields]) == (theirs.warnings, [*theirs.schema.fields])
    for found, expected in zip(pickle.loads(pickle.dumps(ours)), theirs, strict=True):
        for part in (*PARTS, "extras"):
            assert_same(getattr(found, part), getattr(expected, part))
        for detail in ("name", "success", "task", "metadata"):
            assert getattr(found, detail) == getattr(expected, detail)
    assert ours[0].task == "go left"
    assert_same(ours.sample(16).next_obs, theirs.sample(16).next_obs)


@storages
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "expected part-0"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "LFS pointer"),
        (lambda path: shutil.copy(path.parents[1] / "2" / path.name, path), "says 1 steps"),
    ],
)
def test_a_bad_file_costs_only_its_episode(tmp_path, storage, damage, message):
    damage(record(tmp_path, storage) / f"data/1/part-0.{storage}")
    with pytest.raises(DemoError, match=f"episode_1: .*{message}"):
        Demos.open(tmp_path)
    with pytest.warns(UserWarning, match="Skipped"):
        assert [len(each.reward) for each in Demos.open(tmp_path, skip_bad=True)] == [3, 4]


def test_shapes_are_never_guessed(tmp_path):
    path = record(tmp_path, "arrow") / "data/metadata.json"
    metadata = json.loads(path.read_text())
    metadata["action_space"] = metadata["action_space"].replace("[2, 2]", "[2, 3]")
    path.write_text(json.dumps(metadata))
    with pytest.raises(DemoError, match=r"shape \(4,\), but the metadata says \(2, 3\)"):
        Demos.open(tmp_path)
    path.unlink()
    with pytest.raises(DemoError, match="does not give the spaces"):
        Demos.open(tmp_path)
