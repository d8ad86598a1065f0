"""Zarr stores, written by zarr itself and compared with the arrays that went in."""

import json
import pickle
import shutil
import sys
import zipfile

import numpy as np
import pytest

from obsbuf import DemoError, Demos, convert
from obsbuf._datasets.containers import open_container
from obsbuf._datasets.containers.base import Handles
from tests.demos.array_files import (
    LFS_POINTER,
    SPAWN,
    assert_safe_to_share,
    manifest,
    open_as_listed,
    read_all,
    refusal,
)
from tests.demos.files import assert_same_episodes, dataset, frames, maniskill, run
from tests.support import assert_same

zarr, numcodecs, imagecodecs = map(pytest.importorskip, ("zarr", "numcodecs", "imagecodecs"))
pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
ENDS = (5, 8, 12)
BLOSC = numcodecs.Blosc("zstd", 1, numcodecs.Blosc.BITSHUFFLE, blocksize=70_000)


def store(path, version=2, ends=ENDS, img=None, arrays=None, **storage):
    """As Diffusion Policy's, with chunks that cross episodes. `storage` is for `img`."""
    serials = np.arange(1, 13, dtype="f4")[:, None]
    root = zarr.open_group(path, mode="w", zarr_format=version)
    root.attrs["fps"] = 10
    root.create_array("meta/episode_ends", data=np.array(ends))
    for key, values in (arrays or {"action": serials, "state": -serials}).items():
        root.create_array(f"data/{key}", data=values, chunks=(7, *values.shape[1:]))
    img = frames(range(12)) if img is None else img
    root.create_array("data/img", data=img, **{"chunks": (3, *img.shape[1:]), **storage})
    return path


def zipped(path, top="", method=zipfile.ZIP_STORED, name="a.zarr.zip"):
    with zipfile.ZipFile(target := path.with_name(name), "w", method) as file:
        for each in sorted(path.rglob("*")):
            file.write(each, top + str(each.relative_to(path)))
    return target


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def images(path, **options):
    return np.concatenate([episode.obs["img"] for episode in Demos.open(path, **options)])


@manifest("zarr")
def test_public_stores_hold_what_the_manifest_and_zarr_say(entry):
    demos, data = open_as_listed(entry), zarr.open_group(dataset(entry["dir"]), mode="r")["data"]
    assert (demos[1].reward, demos[1].terminated, demos.warnings) == (None, None, [])
    batch = demos.sample(6, read={"obs/img": [0, 1], "action": range(16)})
    for index, img, action in zip(batch.index, batch.obs["img"], batch.action, strict=True):
        assert_same((img, action), (data["img"][index : index + 2], data["action"][index:][:16]))


STORAGE = {
    "blosc": (2, {"compressors": BLOSC}),
    "raw": (2, {"compressors": None}),
    **{
        codec.codec_id: (2, {"compressors": codec})
        for codec in map(numcodecs.get_codec, ({"id": n} for n in ("lz4", "zlib", "bz2", "lzma")))
    },
    "tiles in Fortran order": (2, {"chunks": (5, 3, 4, 2), "order": "F"}),
    "nested keys": (2, {"chunk_key_encoding": {"name": "v2", "separator": "/"}}),
    "filters": (2, {"filters": [numcodecs.Delta("u1"), numcodecs.CRC32()]}),
    "zstd": (3, {}),
    "dotted keys": (3, {"chunk_key_encoding": {"name": "default", "separator": "."}}),
    "gzip, crc32c": (3, {"compressors": [zarr.codecs.GzipCodec(), zarr.codecs.Crc32cCodec()]}),
    "transposed": (3, {"filters": [zarr.codecs.TransposeCodec(order=(2, 0, 3, 1))]}),
    "shards": (3, {"chunks": (1, 4, 10, 3), "shards": (5, 8, 10, 3)}),
    "index first": (3, {"shards": {"shape": (6, 8, 10, 3), "index_location": "start"}}),
}


@pytest.mark.parametrize("name", STORAGE)
def test_every_kind_of_storage_in_a_folder_or_a_zip(tmp_path, name):
    version, storage = STORAGE[name]
    path = store(tmp_path / "a.zarr", version, **storage)
    demos = Demos.open(path, device=None)
    assert (demos.format, demos.metadata, demos.warnings) == ("zarr", {"fps": 10}, [])
    assert [episode.action[0, 0] for episode in demos] == [1, 6, 9]
    assert_same(images(path), frames(range(12)))
    assert_same_episodes(Demos.open(zipped(path)), demos)
    archive = zipped(path, "pusht/a.zarr/", zipfile.ZIP_DEFLATED, "pusht.zip")
    assert_same_episodes(inner := Demos.open(archive), demos)
    assert inner.metadata == {"fps": 10}


@pytest.mark.parametrize("kind", ["blosc", "noise", "raw", "zstd", "shards"])
def test_any_rows_of_large_chunks(tmp_path, kind):
    """Blosc's are read block by block. It stores noise as it is."""
    rng = np.random.default_rng(0)
    img = rng.integers(0, 1 << (32 if kind == "noise" else 3), (12, 251, 300), "u4").astype(">u4")
    storage = {"compressors": None if kind == "raw" else BLOSC}
    if kind == "zstd":
        storage = {"serializer": zarr.codecs.BytesCodec(endian="big")}
    if kind == "shards":
        storage = {"shards": (10, 251, 300), "compressors": zarr.codecs.BloscCodec(clevel=1)}
    version = 3 if kind in ("zstd", "shards") else 2
    path = store(tmp_path / "a.zarr", version, img=img, chunks=(5, 251, 300), **storage)
    for each in (path, zipped(path)):
        column = open_container(each, Handles()).read_tree(allow_external=False).find("data/img")
        for rows in [*([row] for row in range(12)), [0, 2, 3, 4, 5, 11], range(12)]:
            assert_same(column.take(np.array(rows)), img[rows].astype("u4"))


def test_zip64_and_a_member_that_was_written_twice(tmp_path):
    archive = zipped(path := store(tmp_path / "a.zarr", compressors=None))
    with zipfile.ZipFile(archive, "a") as file, pytest.warns(UserWarning, match="Duplicate"):
        file.writestr("data/img/0.0.0.0", (path / "data/img/1.0.0.0").read_bytes())
    with pytest.MonkeyPatch.context() as patch:  # so that a small zip has all of Zip64's fields
        patch.setattr(zipfile, "ZIP64_LIMIT", 10)
        with zipfile.ZipFile(archive, "a") as file:
            file.writestr("notes.txt", "")
    assert b"PK\6\6" in archive.read_bytes()
    assert_same(images(archive), frames([3, 4, 5, *range(3, 12)]))


def test_umi(tmp_path):
    rng, sizes = np.random.default_rng(0), {"eef_pos": 3, "eef_rot_axis_angle": 3}
    sizes["gripper_width"] = 1
    poses = {f"robot{i}_{k}": rng.random((12, n), "f4") for i in (0, 1) for k, n in sizes.items()}
    path = store(tmp_path / "a.zarr", arrays=poses, chunks=(1, 8, 10, 3))
    codec = {"id": "imagecodecs_jpegxl", "level": 99, "numthreads": 1, "keeporientation": None}
    edit(path / "data/img/.zarray", compressor=codec)
    encoded = [imagecodecs.jpegxl_encode(frame, level=99) for frame in frames(range(12))]
    for row, data in enumerate(encoded):
        (path / f"data/img/{row}.0.0.0").write_bytes(data)
    demos = Demos.open(archive := zipped(path))
    assert_same(demos[1].action, np.concatenate([*poses.values()], axis=1)[5:8])
    assert_same(images(archive), np.stack([*map(imagecodecs.jpegxl_decode, encoded)]))
    assert "no action is stored, so it is robot0_eef_pos, " in demos.warnings[0]

    (path / "data/img/3.0.0.0").write_bytes(imagecodecs.jpegxl_encode(np.zeros((99, 9, 3), "u1")))
    assert "the chunk data/img/3.0.0.0 is damaged" in refusal(path)


def test_frames_beside_a_real_robots_store_are_named(tmp_path):
    store(tmp_path / "replay_buffer.zarr")
    (tmp_path / "videos/0").mkdir(parents=True)
    (tmp_path / "videos/0/0.mp4").touch()
    (warning,) = Demos.open(tmp_path).warnings
    assert warning.startswith("the frames are outside the store, in videos/")


def test_folders_of_stores_and_options(tmp_path):
    (folder := tmp_path / "in").mkdir()
    store(folder / "day10.zarr", ends=(12,))
    store(folder / "day2", 3)
    assert [len(episode.action) for episode in Demos.open(folder)] == [5, 3, 4, 12]
    options = {"fields": {"x": "state"}, "drop_last": True, "terminated": "last", "limit": 2}
    convert(folder, tmp_path / "out.h5", **options)
    assert_same_episodes(Demos.open(tmp_path / "out.h5"), demos := Demos.open(folder, **options))
    assert demos[1].terminated.tolist() == [False, True]

    maniskill(folder / "a.h5")
    with pytest.warns(UserWarning, match=r"not read.*: day10.zarr, day2\.$"):
        assert Demos.open(folder).format == "maniskill3"
    assert "Some are in: in." in refusal(tmp_path.joinpath("out.h5").unlink() or tmp_path)


@pytest.mark.parametrize(
    ("version", "storage", "file", "count"),
    [
        (2, {}, "1.0.0.0", "1 of 4 chunks"),
        (3, {}, "c/1/0/0/0", "1 of 4 chunks"),
        (3, {"chunks": (1, 8, 10, 3), "shards": (3, 8, 10, 3)}, "c/1/0/0/0", "1 of 4 shards"),
    ],
)
def test_a_lost_chunk_is_never_read(tmp_path, version, storage, file, count):
    path = store(tmp_path / "a.zarr", version, fill_value=7, **storage)
    (path / "data/img" / file).unlink()
    text = rf"chunks of data/img are missing \({count}, first {file}\).*only 7, pass fill_missing"
    (toml := tmp_path / "a.toml").write_text('obs = "data/img"\naction = "data/action"')
    for each, options in ((path, {}), (zipped(path), {}), (path, {"mapping": toml})):
        with pytest.raises(DemoError, match=text):
            Demos.open(each, **options)
    with pytest.warns(UserWarning, match="Skipped a.zarr:episode_0, a.zarr:episode_1;"):
        assert_same(images(path, skip_bad=True), frames(range(8, 12)))

    expected = frames(range(12))
    expected[3:6] = 7
    with pytest.warns(UserWarning, match=rf"data/img \({count}, first {file}, read as 7\)"):
        assert_same(images(path, fill_missing=True), expected)
    output = run("convert", path, tmp_path / "out.h5", "--fill-missing").output
    assert output.count("chunks are missing") == 1


SPARSE = {
    "no rewards": np.zeros(12),
    "one reward": np.float32(np.arange(12) == 10),
    "flags": np.arange(12) > 8,
    "a pause": np.outer(np.arange(12) // 4, [1.0, 2.0]),
    "a black first frame": frames(range(12)) * (np.arange(12) > 0)[:, None, None, None],
}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", SPARSE)
def test_chunks_that_zarr_3_leaves_out_are_filled(tmp_path, name, version):
    chunks = (1, 8, 10, 3) if "frame" in name else (3, *SPARSE[name].shape[1:])
    path = store(tmp_path / "a.zarr", version, img=SPARSE[name], chunks=chunks)
    with pytest.warns(UserWarning, match="or the writer left out") as caught:
        assert_same(images(path), SPARSE[name])
    assert len(caught) == 1
    if version == 2:  # as zarr 2 writes it, which leaves nothing out
        file = path / "data/img/.zarray"
        file.write_text(json.dumps(json.loads(file.read_text()), sort_keys=True))
        assert "chunks of data/img are missing" in refusal(path)


@pytest.mark.parametrize("name", ["pusht_x356.zarr", "generated_pusht_v3.zarr"])
def test_no_chunk_of_a_public_store_can_be_lost_unnoticed(tmp_path, name):
    path = shutil.copytree(dataset(f"zarr/{name}"), tmp_path / name)
    chunks = [file for file in path.rglob("[0-9]*") if file.is_file()]
    assert len(chunks) > 8
    for file in chunks:
        moved = file.rename(tmp_path / "moved")
        with pytest.raises(DemoError, match="missing"):
            Demos.open(path)
        moved.rename(file)


def test_outcomes_are_not_observations(tmp_path):
    rows = np.arange(1.0, 13)
    arrays = dict.fromkeys(("action", "state", "next_state", "rewards"), rows)
    arrays |= {"done": np.isin(rows, ENDS), "success": np.isin(rows, (4, 5, 12))}
    demos = Demos.open(store(tmp_path / "a.zarr", arrays=arrays), reward="success")
    assert [*demos[0].obs] == ["img", "state"]
    assert demos.warnings[0].endswith("can give it a role: done, next_state, rewards")
    assert [episode.success for episode in demos] == [True, False, True]
    assert demos[0].reward.tolist() == [0, 0, 0, 1, 1]


def test_chunks_that_a_shard_leaves_out_hold_the_fill_value(tmp_path):
    img = frames(range(12)) * (np.arange(12) != 4)[:, None, None, None]
    path = store(tmp_path / "a.zarr", 3, img=img, chunks=(1, 8, 10, 3), shards=(6, 8, 10, 3))
    assert_same(images(path), img)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


@pytest.mark.parametrize("changes", [{"dtype": "|O"}, {}])
def test_a_pickle_codec_never_runs(tmp_path, changes):
    path = store(tmp_path / "a.zarr")
    edit(path / "data/img/.zarray", filters=[{"id": "pickle"}], compressor=None, **changes)
    for chunk in (path / "data/img").glob("[0-9]*"):
        chunk.write_bytes(pickle.dumps(Trap()))
    demos = Demos.open(path)
    assert [*demos[0].obs] == ["state"]
    assert demos.warnings == ["left out, as it is pickled or opaque: obs/img"]


def cut(path, size=20):
    path.write_bytes(path.read_bytes()[:size])


def array(**changes):
    return lambda path: edit(path / "data/img/.zarray", **changes)


FAULTS = {
    "the chunk data/img/2.0.0.0 is damaged or truncated": lambda p: cut(p / "data/img/2.0.0.0"),
    "1.0.0.0 is a Git LFS pointer": lambda p: (p / "data/img/1.0.0.0").write_bytes(LFS_POINTER),
    ".zarray is a Git LFS pointer": lambda p: (p / "data/img/.zarray").write_bytes(LFS_POINTER),
    "data/img/.zarray is not valid JSON": lambda p: cut(p / "data/img/.zarray"),
    "data/img has chunks, but no .zarray": lambda p: (p / "data/img/.zarray").unlink(),
    "a chunk of meta/episode_ends is missing": lambda p: (p / "meta/episode_ends/0").unlink(),
    "left out hidden files": lambda p: [each.unlink() for each in [*p.rglob(".z*")]],
    "it holds 720 bytes, and not 1,440": array(dtype="<u2"),
    "obs/img has 11 rows for 12 actions": array(shape=[11, 8, 10, 3]),
    "needs the codec zfpy": array(compressor={"id": "zfpy"}),
    "[0, 8, 10, 3] is no shape": array(chunks=[0, 8, 10, 3]),
    "do not have the axes": array(chunks=[3, 8]),
    "the separator is '/../'": array(dimension_separator="/../"),
    "has a chunk of 240 GB": array(chunks=[10**9, 8, 10, 3]),
    "has an item of 300 MB": array(shape=[3, 10**4, 10**4, 3], chunks=[3, 10**3, 10**3, 3]),
    "has a missing part that is too large": array(shape=[10**30, 8, 10, 3]),
    "reaches row 13, but the arrays have 12": lambda p: store(p, ends=(5, 13)),
    "ends at row 8, but the arrays have 12": lambda p: store(p, ends=(5, 8)),
    "falls from 5 to 3": lambda p: store(p, ends=(5, 3, 4)),
    "holds 5.5, which is no offset": lambda p: store(p, ends=(5.5, 12)),
    "has an unknown layout": lambda p: shutil.rmtree(p / "data/action"),
    "is a link in a cycle": lambda p: (p / "data/img/loop").symlink_to(".."),
}


@pytest.mark.parametrize("text", FAULTS)
def test_bad_stores_are_refused_by_cause(tmp_path, text):
    FAULTS[text](path := store(tmp_path / "a.zarr"))
    assert text in refusal(path)


@pytest.mark.parametrize("codec", [BLOSC, numcodecs.Zstd(), numcodecs.GZip(), numcodecs.BZ2()])
def test_a_chunk_cannot_inflate_past_its_size(tmp_path, codec):
    path = store(tmp_path / "a.zarr", compressors=codec)
    (path / "data/img/0.0.0.0").write_bytes(codec.encode(bytes(1 << 20)))
    assert "the chunk data/img/0.0.0.0 is damaged" in refusal(path)


def test_damaged_shards_and_zips(tmp_path):
    path = store(tmp_path / "a.zarr", 3, shards=(6, 8, 10, 3), compressors=None)
    data = (archive := zipped(path)).read_bytes()
    archive.write_bytes(data[: len(data) // 2])
    assert "is truncated" in refusal(archive)
    archive.write_bytes(data.replace(b'"fps": 10', b'"fps": 11'))
    assert "is damaged in zarr.json" in refusal(archive)
    archive.write_bytes(LFS_POINTER)
    assert "is a Git LFS pointer" in refusal(archive)
    assert "which is outside the archive" in refusal(zipped(path, "../"))
    assert "is bzip2" in refusal(zipped(path, method=zipfile.ZIP_BZIP2))
    cut(path / "data/img/c/1/0/0/0", -1)
    assert "data/img/c/1/0/0/0 is damaged or truncated" in refusal(path)


@pytest.mark.parametrize("name", ["data/img", "data/img/1.0.0.0"])
def test_links_do_not_lead_out(tmp_path, name):
    path = store(tmp_path / "a.zarr")
    (path / name).symlink_to((path / name).rename(tmp_path / "elsewhere"))
    assert "a link to a file outside" in refusal(path)
    assert_same(images(path, allow_external=True), frames(range(12)))


def test_a_chunk_that_changes_or_goes_is_noticed(tmp_path):
    demos = Demos.open(path := store(tmp_path / "a.zarr"))
    shutil.copy(path / "data/img/2.0.0.0", path / "data/img/0.0.0.0")
    (path / "data/img/3.0.0.0").unlink()
    for number in (0, 2):
        with pytest.raises(DemoError, match="has changed since it was opened"):
            read_all([demos[number]])


@SPAWN
def test_threads_and_processes(tmp_path, spawn):
    path = store(tmp_path / "a.zarr", img=frames(range(12), (64, 64, 3)), compressors=BLOSC)
    assert_safe_to_share(path, spawn=spawn)
    assert_safe_to_share(zipped(path, method=zipfile.ZIP_DEFLATED))


def test_a_missing_library_names_the_extra(tmp_path, monkeypatch):
    path = store(tmp_path / "a.zarr")
    for name in [name for name in sys.modules if ".containers.zarr" in name]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    assert "pip install 'obsbuf[zarr]'" in refusal(path)
