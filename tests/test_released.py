"""What the release at commit cc6e68b drew under a seed, and what it pickled, both still hold.

The files in tests/data/released were written by that release: in an environment with Python 3.11
that has it installed, run `python -m tests.released released` from this checkout. Never write them
with later code. A new version of the pickles gets a folder of its own, such as `pickles-1`.
"""

import json
import pickle
import sys

import numpy as np
import pytest

from obsbuf import _pickling
from tests.released import DATA, FOLDERS, draws, pickles
from tests.support import run_script

DRAWS = json.loads((DATA / "released/draws.json").read_bytes())


@pytest.mark.parametrize("name", DRAWS)
def test_seeded_batches_are_those_of_the_release(name, tmp_path):
    for found, expected in zip(draws.summaries(name, tmp_path), DRAWS[name], strict=True):
        assert found.get("index") == expected.get("index")
        assert found.keys() == expected.keys()
        for part in expected.keys() - {"index", "digest"}:
            np.testing.assert_allclose(found[part], expected[part], 1e-6, 1e-6, err_msg=part)
        assert found["digest"] == expected["digest"]


@pytest.mark.parametrize(
    ("folder", "name"), [(folder, name) for folder in FOLDERS for name in pickles.names_in(folder)]
)
def test_a_kept_pickle_loads_works_and_pickles_again_without_private_names(folder, name, tmp_path):
    pytest.importorskip("numpy._core", reason="NumPy 1.26.0 reads no pickle of NumPy 2")
    if name.startswith("functions") and sys.version_info[:2] != (3, 11):
        pytest.skip("cloudpickle's bytecode loads only on the Python that wrote it")
    value, _ = pickles.loaded((DATA / folder / f"{name}.pkl").read_bytes(), tmp_path)
    again, named = pickles.loaded(pickles.dumped(name, value), tmp_path)
    for each in (value, again):
        pickles.MAKERS[name][1](each, tmp_path)
    assert name == "demos" or not pickles.private(named)


@pytest.mark.parametrize("name", [name for name in pickles.MAKERS if name != "demos"])
def test_a_new_pickle_works_and_names_nothing_private(name, tmp_path):
    make, use = pickles.MAKERS[name]
    value, named = pickles.loaded(pickles.dumped(name, make(tmp_path)))
    use(value, tmp_path)
    assert named
    assert not pickles.private(named)


@pytest.mark.parametrize(
    ("name", "part"),
    [
        *(("declarations", part) for part in (0, 1, 2, 4)),
        *(("checked-envs", part) for part in (0, 1)),
        *(("functions", part) for part in ("arrays", "env")),
    ],
)
def test_a_newer_version_is_refused(name, part, tmp_path, monkeypatch):
    value = pickles.MAKERS[name][0](tmp_path)[part]
    with monkeypatch.context() as patch:
        patch.setattr(_pickling, "VERSION", _pickling.VERSION + 1)
        data = pickles.dumped(name, value)
    with pytest.raises(ValueError, match=r"has version 2.* Upgrade obsbuf"):
        pickle.loads(data)


def test_a_newer_kind_of_object_is_refused():
    with pytest.raises(ValueError, match="Upgrade obsbuf"):
        _pickling.blank("checked generator")


def test_old_names_load_before_obsbuf_is_imported_and_bring_in_no_framework(tmp_path):
    source = """
        import pickle, sys
        print(pickle.loads(b"cobsbuf._demos.episodes\\nEpisode\\n.").__name__)
        print(*{"torch", "stable_baselines3", "h5py"} & sys.modules.keys())
    """
    assert run_script(tmp_path, source)[0].split() == ["Episode"]
