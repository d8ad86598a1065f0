"""Zarr and npz give the same tree as HDF5, so that mappings and commands work on each."""

import pickle

import h5py
import numpy as np
import pytest

from obsbuf import DemoError, Demos, convert
from obsbuf._contract.nests import from_paths
from obsbuf._datasets.containers import open_container
from obsbuf._datasets.containers.base import Handles
from obsbuf._datasets.containers.ranges import Cache
from tests.demos.files import assert_same_episodes, frames, jpeg, run, write

KINDS = ("a.h5", "a.npz", "compressed.npz", "2.zarr", "3.zarr")
MAPPING = 'episodes = "run_*"\naction = "u"\njpeg = "camera"\n[obs]\nx = "arm/x"\nrgb = "camera"\n'


def saved(path, arrays):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".h5":
        return write(path, from_paths(arrays))
    if path.suffix == ".npz":
        (np.savez_compressed if path.stem == "compressed" else np.savez)(path, **arrays)
        return path
    root = pytest.importorskip("zarr").open_group(path, mode="w", zarr_format=int(path.stem))
    for name, values in arrays.items():
        chunks = (2, *values.shape[1:])[: values.ndim]
        root.create_array(name, data=values, chunks=chunks, config={"write_empty_chunks": True})
    return path


def runs(steps):
    arrays = {}
    for number in (2, 10):
        serials = 100 * number + np.arange(steps)
        encoded = [jpeg(frame) for frame in frames(serials)]
        padded = np.stack([np.pad(data, (0, 2000 - len(data))) for data in encoded])
        parts = {"u": serials.astype(">f4"), "arm/x": 2 * serials[:, None], "camera": padded}
        arrays |= {f"run_{number}/{key}": values for key, values in parts.items()}
    return arrays


@pytest.mark.parametrize("name", KINDS)
def test_mappings_sampling_and_commands_work_alike(tmp_path, name):
    (mapping := tmp_path / "map.toml").write_text(MAPPING)
    path, reference = saved(tmp_path / name, runs(5)), saved(tmp_path / "reference.h5", runs(5))
    demos = Demos.open(path, mapping=mapping, device=None)
    assert_same_episodes(demos, Demos.open(reference, mapping=mapping))
    batch = demos.sample(8)
    assert batch.next_obs["x"][:, 0].tolist() == (2 * batch.action + 2).tolist()
    assert run("inspect", path, "--mapping", mapping).exit_code == 0
    convert(path, tmp_path / "out.h5", mapping=mapping)
    assert_same_episodes(Demos.open(tmp_path / "out.h5"), demos)

    pickled = pickle.dumps(demos)
    with pickle.loads(pickled) as copy:
        assert_same_episodes(copy, demos)
    demos.close()
    saved(path.with_name("new") / name, runs(4))
    path.rename(tmp_path / "old")
    (tmp_path / "new" / name).rename(path)
    with pytest.raises(DemoError, match="have changed"):
        pickle.loads(pickled)


@pytest.mark.filterwarnings("ignore:The data type")  # zarr's, of its own strings
@pytest.mark.parametrize("name", KINDS[1:])
def test_entries_that_are_not_rows_of_numbers(tmp_path, name):
    arrays = {"text": np.array(["lift", "ü"]), "rate": np.array(2.5), "complex": np.ones(2, "c8")}
    arrays["bytes"] = np.array([b"ab", b"c\0d"])
    root = open_container(saved(tmp_path / name, arrays), Handles()).read_tree(allow_external=False)
    assert (root["text"].kind, root["text"].value()) == ("text", ["lift", "ü"])
    assert (root["rate"].kind, root["rate"].value()) == ("a lone number", 2.5)
    assert root["complex"].kind == "not plain numbers"
    assert [bytes(row) for row in root["bytes"].whole()] == [b"ab\0", b"c\0d"]


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("version", [2, 3])
def test_strings_of_varying_length_are_as_in_hdf5(tmp_path, version):
    zarr, strings = pytest.importorskip("zarr"), [b"one", b"", b"three", b"\0\1", b"5"]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        stored = file.create_dataset("bytes", (5,), h5py.vlen_dtype(np.uint8))
        for row, data in enumerate(strings):
            stored[row] = np.frombuffer(data, np.uint8)
    store = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=version)
    kind = zarr.dtype.VariableLengthBytes()
    store.create_array("bytes", shape=(5,), chunks=(2,), dtype=kind)[:] = np.array(strings, object)
    store.create_array("text", shape=(2,), dtype=str)[:] = ["lift", "ü"]
    for name in ("a.h5", "a.zarr"):
        root = open_container(tmp_path / name, Handles()).read_tree(allow_external=False)
        assert root["bytes"].item == ((), object)
        assert [*map(bytes, root["bytes"].read(0, 5))] == strings
        assert [*map(bytes, root["bytes"].take(np.array([0, 3, 4])))] == [b"one", b"\0\1", b"5"]
    assert root["text"].value() == ["lift", "ü"]


def test_a_cache_drops_what_was_used_longest_ago():
    cache = Cache(25_000)
    for key in "ab":
        cache.put(key, key, 10_000)
    cache.get("a")
    cache.put("c", "c", 10_000)
    cache.put("huge", "huge", 30_000)
    assert [cache.get(key) for key in ("a", "b", "c", "huge")] == ["a", None, "c", None]
