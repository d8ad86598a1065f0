"""Keeps docs/formats.md true of the files in tests/data, and of those that are written today."""

import json
import pickletools
import re
import zlib

import h5py
import pytest

from obsbuf import ReplayBuffer, convert
from tests.support import ROOT

DATA = ROOT / "tests/data"
PAGE = (ROOT / "docs/formats.md").read_text("utf-8")
SECTIONS = dict(re.findall(r"^## (.+?)\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S))
SAMPLES = {
    sample: (kind or None, int(version))
    for kind, version, sample in re.findall(r"\| `?([\w-]*)`? ?\| (\d+) \| `(.+)` \|", PAGE)
}


def named(text):
    return set(re.findall(r'[`"]([\w/]+)[`"]', text))


def listed(section, heading):
    """The names in the first column of the section's table with that heading."""
    table = SECTIONS[section].partition(f"| {heading} |")[2].partition("\n\n")[0]
    return named("".join(re.findall(r"^\| (.+?) \|", table, re.M)))


def stamp(path):
    if path.name.startswith("pickles-"):
        return stamp(path / "declarations.pkl")
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return file.attrs["format"].decode(), file.attrs["version"]
    if path.suffix == ".pkl":
        values = [
            value
            for code, value, _ in pickletools.genops(path.read_bytes())
            if "PUT" not in code.name and code.name != "MEMOIZE"
        ]
        return None, values[values.index("_version" if "_version" in values else "version") + 1]
    content = json.loads((path / "shards.json" if path.is_dir() else path).read_bytes())
    return content.get("format"), content["version"]


def test_every_kept_file_is_listed_with_its_format_and_version():
    assert {path.name: stamp(path) for path in DATA.glob("*-[0-9]*")} == SAMPLES
    assert {path.name for path in DATA.glob("*.pkl")} == set(re.findall(r"`([\w-]+\.pkl)`", PAGE))


def test_schema_json():
    def keys(node):
        children = [*node.get("dict", {}).values(), *node.get("tuple", [])]
        return set(node).union(*map(keys, children))

    content = json.loads((DATA / "schema-1.json").read_bytes())
    assert {*content, *keys(content["schema"])} <= named(SECTIONS["Schema JSON"])


@pytest.mark.parametrize("is_new", [False, True])
def test_saved_replay_buffer(is_new, tmp_path):
    path, section = DATA / "replay-2.h5", "Saved replay buffer"
    if is_new:
        ReplayBuffer.load(path).save(path := tmp_path / "new.h5")
    assert stamp(path) in SAMPLES.values()
    with h5py.File(path) as file:
        header = json.loads(file["header"][0])
        assert set(file) == listed(section, "Dataset") - {"compressed", "joined"}
        assert set(header) == listed(section, "Key")
        assert {*header["sampler"], *header["lanes"][0]} <= named(SECTIONS[section])
        assert len(header["lanes"]) == header["num_envs"] + 1
        assert sum(lane["steps"] for lane in header["lanes"]) == len(file["action"])
        assert {name: zlib.crc32(file[name][()]) for name in header["crc32"]} == header["crc32"]


@pytest.mark.parametrize("is_new", [False, True])
def test_converted_demonstrations(is_new, tmp_path):
    path, section = DATA / "demos-1.h5", "Converted demonstrations"
    if is_new:
        convert(path, path := tmp_path / "new.h5")
    assert stamp(path) in SAMPLES.values()
    with h5py.File(path) as file:
        header = json.loads(file["index/header"][()].tobytes())
        found = {*file, *(f"index/{name}" for name in file["index"])} - {"index"}
        assert found == listed(section, "Dataset") - {"next_obs"}
        assert {*header, *header["episodes"][0]} <= named(SECTIONS[section])
        columns = [*header["columns"].values(), "index/metadata"]
        assert file["index/rows"][()].sum(0).tolist() == [len(file[name]) for name in columns]
        assert {file[name].compression for name in columns} == {"gzip"}


def test_saved_shards():
    content = json.loads((DATA / "shards-1/shards.json").read_bytes())
    state = content["state"]
    assert {*content, *state} == listed("Saved shards", "Key")
    assert zlib.crc32(json.dumps(state).encode()) == content["crc32"]
    for number in range(len(state["lives"])):
        shard = DATA / f"shards-1/shard-{number}-{state['token']}.h5"
        assert stamp(shard) == SAMPLES["replay-1.h5"]
