"""Real files, and small ones laid out as each recorder's source writes them."""

import io
import json

import h5py
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from obsbuf._cli import app
from tests.support import ROOT, assert_same

SHARED = ROOT.parent / "shared" / "demos"
MANIFEST = json.loads((SHARED / "manifest.json").read_text()) if SHARED.exists() else []
SOUND = [entry for entry in MANIFEST if entry["format"] != "bad"]
DATASETS = SHARED.with_name("datasets")
DATASET_MANIFEST = json.loads((DATASETS / "manifest.json").read_text()) if DATASETS.exists() else []
PARTS = ("obs", "action", "reward", "terminated", "truncated", "next_obs")


def real(name):
    if not MANIFEST:
        pytest.skip("needs the public demonstration files in ../shared/demos")
    return SHARED / name


def dataset(name):
    if not DATASET_MANIFEST:
        pytest.skip("needs the public datasets in ../shared/datasets")
    return DATASETS / name


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def write(path, tree, **storage):
    """Dicts become groups, and keys that start with @ attributes. `storage` is for arrays."""

    def fill(group, entries):
        for key, value in entries.items():
            if key.startswith("@"):
                group.attrs[key[1:]] = value
            elif isinstance(value, dict):
                fill(group.create_group(key, track_order=True), value)
            elif isinstance(value, np.ndarray) and value.size and value.ndim:
                group.create_dataset(key, data=value, **storage)
            else:
                group[key] = value

    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        fill(file, tree)
    return path


def frames(serials, shape=(8, 10, 3)):
    """Every byte depends on the step and on its place."""
    places = np.arange(np.prod(shape)).reshape(shape)
    return np.stack([(serial * 7 + places) % 251 for serial in serials]).astype(np.uint8)


def trajectory(number, steps):
    """A ManiSkill 3 episode whose every row holds 1000 * number + step."""
    serials = 1000 * number + np.arange(steps + 1)
    is_last = np.arange(steps) == steps - 1
    return {
        "obs": {
            "state": np.stack([serials, -serials], 1).astype("f8"),
            "hand": {"rgb": frames(serials)},
            "base": {"rgb": frames(serials + 1)},
        },
        "actions": serials[:-1, None].astype("f4"),
        "rewards": serials[:-1].astype("f4") / 2,
        "terminated": is_last & (number % 2 == 0),
        "truncated": is_last & (number % 2 == 1),
        "success": is_last & (number % 2 == 0),
    }


def maniskill(path, lengths=(5, 3, 4), **storage):
    return write(path, {f"traj_{i}": trajectory(i, n) for i, n in enumerate(lengths)}, **storage)


def demo(number, steps, **others):
    """A robomimic episode with T observations."""
    serials = 1000.0 * number + np.arange(steps)[:, None]
    return {"actions": serials, "obs": {"pos": serials * [1, 2]}, **others}


def robomimic(path, *demos, **others):
    data = {f"demo_{i}": each for i, each in enumerate(demos)}
    return write(path, {"data": {"@env_args": "", **data}, **others})


def jpeg(frame):
    Image.fromarray(frame).save(data := io.BytesIO(), "JPEG", quality=95)
    return np.frombuffer(data.getvalue(), np.uint8)


def assert_same_episodes(found, expected):
    for one, other in zip(found, expected, strict=True):
        for part in (*PARTS, "extras"):
            assert_same(getattr(one, part), getattr(other, part))
        assert (one.name, one.success) == (other.name, other.success)
        assert json.dumps(one.metadata) == json.dumps(other.metadata)
