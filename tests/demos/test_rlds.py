"""RLDS folders. Their records are written by protobuf, from TensorFlow's message definitions."""

import io
import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from obsbuf import DemoError, Demos, convert
from obsbuf._datasets.containers.ranges import File
from tests.demos.array_files import (
    LFS_POINTER,
    SPAWN,
    assert_safe_to_share,
    manifest,
    open_as_listed,
    read_all,
    refusal,
)
from tests.demos.files import assert_same_episodes, dataset, frames
from tests.support import assert_same

crc32c = pytest.importorskip("google_crc32c").value
descriptors = pytest.importorskip("google.protobuf.descriptor_pb2")
factory = pytest.importorskip("google.protobuf.message_factory")
SHARD = "lab-train.tfrecord-00000-of-00002"


def example_class():
    """A map is a repeated pair on the wire."""
    messages = {
        "Bytes": [("value", "bytes*")],
        "Floats": [("value", "float*")],
        "Integers": [("value", "int64*")],
        "Feature": [("bytes", "Bytes"), ("floats", "Floats"), ("integers", "Integers")],
        "Pair": [("key", "string"), ("value", "Feature")],
        "Features": [("feature", "Pair*")],
        "Example": [("features", "Features")],
    }
    file = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (key, kind) in enumerate(fields, 1):
            label, kind = "LABEL_REPEATED" if "*" in kind else "LABEL_OPTIONAL", kind.rstrip("*")
            typed = {"type_name": kind} if kind in messages else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=key, number=number, label=label, **typed)
    return factory.GetMessages([file])["Example"]


Example = example_class()


def record(features):
    example = Example()
    for key, values in features.items():
        feature = example.features.feature.add(key=key).value
        if isinstance(values, list):
            feature.bytes.value.extend(values)
        elif values.dtype.kind == "f":
            feature.floats.value.extend(values.ravel().tolist())
        else:
            feature.integers.value.extend(values.astype("i8").ravel().tolist())
    data = example.SerializeToString()
    masked = [
        ((c >> 15 | c << 17) + 0xA282EAD8) % 2**32
        for c in map(crc32c, [struct.pack("<Q", len(data)), data])
    ]
    return struct.pack(f"<QI{len(data)}sI", len(data), masked[0], data, masked[1])


def tensor(dtype, *shape, kind="tensor", **others):
    return {kind: {"shape": {"dimensions": [*map(str, shape)]}, "dtype": dtype, **others}}


def nest(**features):
    return {"featuresDict": {"features": features}}


def png(frame):
    Image.fromarray(frame).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def arrays(number, steps):
    serials = 100 * number + np.arange(steps)
    depth = (
        frames(serials, (8, 10, 1)).astype("u2") * 257,
        frames(serials, (8, 10, 1)) / np.float32(3),
    )
    obs = {"rgb": frames(serials, (40, 40, 3)), "depth": depth[0], "range": depth[1]}
    obs |= {"packed": serials[:, None] * [0.1, 0.2], "raw": serials.astype("i2")}
    obs |= {"wide": serials[:, None] * [1, -1, 1 << 50], "mask": frames(serials, (2, 3))}
    return obs, {"grip": serials.astype("i4"), "move": np.float32(serials[:, None] * [1, 2])}


def episode(number, steps):
    (obs, action), rows = arrays(number, steps), np.arange(steps)
    obs |= {
        "rgb": [*map(png, obs["rgb"])],
        "depth": [png(frame[..., 0]) for frame in obs["depth"]],
        "range": [png(frame.view("u1")) for frame in obs["range"]],
        "packed": [zlib.compress(row.tobytes()) for row in obs["packed"]],
        "raw": [row.tobytes() for row in obs["raw"]],
        "natural_language_instruction": [b"", *[f"task {number} ü".encode()] * (steps - 1)],
    }
    features = {"is_first": rows == 0, "is_last": rows == steps - 1, "reward": rows / 2}
    features["is_terminal"] = features["is_last"] & (number % 2 == 0)
    features |= {f"observation/{key}": values for key, values in obs.items()}
    features |= {f"action/{key}": values for key, values in action.items()}
    features = {f"steps/{key}": values for key, values in features.items()}
    return features | {"episode_metadata/id": np.array(number), "episode_metadata/path": [b"a.npy"]}


def folder(path, changes=None, **declared):
    """Episodes 0 to 2 are in two shards of `train`, and episode 3 is in `val`."""
    obs = {
        "rgb": tensor("uint8", 40, 40, 3, kind="image"),
        "depth": tensor("uint16", -1, -1, 1, kind="image"),
        "range": tensor("float32", 8, 10, 1, kind="image"),
        "packed": tensor("float64", 2, encoding="zlib"),
        "raw": tensor("int16", encoding="bytes"),
        "wide": tensor("int64", 3),
        "mask": tensor("uint8", 2, 3),
        "points": tensor("float32", -1, 3),
        "natural_language_instruction": tensor("string"),
    }
    steps = nest(
        observation=nest(**obs | declared),
        action=nest(move=tensor("float32", 2), grip=tensor("int32")),
        reward=tensor("float32"),
        **dict.fromkeys(("is_first", "is_last", "is_terminal"), tensor("bool")),
    )
    metadata = nest(id=tensor("int32"), path={"text": {}})
    features = nest(steps={"sequence": {"feature": steps}}, episode_metadata=metadata)
    splits = [{"name": "train", "shardLengths": ["2", "1"]}, {"name": "val", "shardLengths": ["1"]}]
    (path := path / "lab/1.0.0").mkdir(parents=True, exist_ok=True)
    (path / "features.json").write_text(json.dumps(features))
    (path / "dataset_info.json").write_text(json.dumps({"name": "lab", "splits": splits}))
    (path / SHARD).write_bytes(record(episode(0, 4)) + record(episode(1, 3) | (changes or {})))
    (path / "lab-train.tfrecord-00001-of-00002").write_bytes(record(episode(2, 2)))
    (path / "lab-val.tfrecord-00000-of-00001").write_bytes(record(episode(3, 5)))
    return path


@manifest("rlds")
def test_bridge(entry):
    demos, path = open_as_listed(entry), dataset(entry["dir"])
    assert [each.task for each in demos] == entry["tasks"]
    assert "1 of the 1 shards of split val are missing" in demos.warnings[0]
    assert "shards of split val are missing" in refusal(path, split="val")
    data = next(path.glob("*/*.tfrecord*")).read_bytes()
    first = Example.FromString(data[12 : 12 + int.from_bytes(data[:8], "little")])
    stored = {pair.key: pair.value for pair in first.features.feature}
    for key, found in demos[0].obs.items():
        feature = stored[f"steps/observation/{key}"]
        images = [np.asarray(Image.open(io.BytesIO(data))) for data in feature.bytes.value]
        assert found.ravel().tolist() == np.ravel(images or feature.floats.value).tolist()
    assert not (demos[0].terminated | demos[0].truncated).any()
    assert (demos[0].metadata["has_image_3"], demos[0].obs["image_3"].any()) == (False, False)
    assert demos[0].extras["language_embedding"].shape == (10, 512)


def test_every_kind_of_feature(tmp_path):
    demos = Demos.open(folder(tmp_path).parent, device=None)
    assert demos.format == "rlds"
    for number, (found, steps) in enumerate(zip(demos, [4, 3, 2, 5], strict=True)):
        obs, action = arrays(number, steps)
        assert_same((found.obs, found.action), (dict(sorted(obs.items())), action))
        assert (found.task, found.metadata) == (f"task {number} ü", {"id": number, "path": "a.npy"})
    assert "left out, as it is of varying shape: obs/points" in demos.warnings
    swapped = Demos.open(tmp_path / "lab", jpeg_order="bgr")[0].obs["rgb"]
    assert_same(swapped, demos[0].obs["rgb"][..., ::-1])
    batch = demos.sample(32)
    assert_same(batch.next_obs["wide"][:, 1], -1 - batch.action["grip"].astype("i8"))
    convert(tmp_path / "lab", tmp_path / "out.h5")
    assert_same_episodes(Demos.open(tmp_path / "out.h5"), demos)


def test_flags_stay_on_the_last_row_unless_it_is_dropped(tmp_path):
    def flags(demos):
        return [(each.terminated.tolist(), each.truncated.tolist()) for each in demos]

    kept = Demos.open(path := folder(tmp_path), limit=2)
    assert flags(kept) == [([0, 0, 0, 1], [0, 0, 0, 0]), ([0, 0, 0], [0, 0, 1])]
    assert "drop_last=True" in kept.warnings[-1]
    dropped = Demos.open(path, limit=2, drop_last=True)
    assert flags(dropped) == [([0, 0, 1], [0, 0, 0]), ([0, 0], [0, 1])]
    assert (len(dropped[0].obs["raw"]), dropped[0].reward.tolist()) == (4, [0, 0.5, 1])


def test_splits_versions_and_missing_shards(tmp_path):
    path = folder(tmp_path)
    assert "every split is read" in str(Demos.open(path).warnings)
    assert [each.name for each in Demos.open(path, split="val")] == ["val/episode_0"]
    assert "Its splits: train, val." in refusal(path, split="test")
    (path / "lab-val.tfrecord-00000-of-00001").write_bytes(LFS_POINTER)
    (path / SHARD).unlink()
    demos = Demos.open(path, split="train")
    assert [each.name for each in demos] == ["train/episode_2"]
    assert f"are missing, and their episodes with them: {SHARD}" in demos.warnings[0]
    path.rename(path.with_name("1.10.0"))
    folder(tmp_path).rename(path.with_name("1.9.0"))
    assert (
        "only the newest version is read: 1.10.0" in Demos.open(path.parent, split="train").warnings
    )


def rewrite(change, name=SHARD):
    return lambda p: (file := folder(p) / name).write_bytes(change(file.read_bytes()))


def info(old, new):
    return rewrite(lambda data: data.replace(old, new), "dataset_info.json")


def without(name):
    return lambda p: (folder(p) / name).unlink()


FAULTS = {
    "is truncated: it ends inside record 1": rewrite(lambda data: data[:-9]),
    "is a Git LFS pointer": rewrite(lambda data: LFS_POINTER),
    "is not an uncompressed TFRecord": rewrite(zlib.compress),
    "number 1, that is damaged: its checksum": rewrite(lambda d: d.replace(b"task 1", b"task 7")),
    "number 0, that is damaged: its checksum": rewrite(lambda d: d[:12] + b"\xff" + d[13:]),
    "has 2 episodes, but dataset_info.json says 3": info(b'"2"', b'"3"'),
    "has more episodes, but dataset_info.json says 1": info(b'"2"', b'"1"'),
    "which is outside its folder": info(b'"lab"', b'"../lab"'),
    "it lacks 'HOME'": info(b'"val"', b'"val", "filepathTemplate": "{HOME}"'),
    "only tfrecord is read": info(b'"lab"', b'"lab", "fileFormat": "array_record"'),
    "dataset_info.json is not valid JSON": info(b"}", b""),
    "dataset_info.json: No such file": without("dataset_info.json"),
    "has TFRecord files, but no features.json": without("features.json"),
    "is not RLDS": rewrite(lambda data: data.replace(b'"steps"', b'"rows"'), "features.json"),
    "lacks steps/observation/new": lambda p: folder(p, new=tensor("bool")),
    "which is too large": lambda p: folder(p, rgb=tensor("uint8", 9999, 9999, 3, kind="image")),
    "not uint8 of shape (40, 41, 3)": lambda p: folder(
        p, rgb=tensor("uint8", 40, 41, 3, kind="image")
    ),
    "values of another type": lambda p: folder(p, wide=tensor("float32", 3)),
    "int64 (4,), but has 12 values": lambda p: folder(p, wide=tensor("int64", 4)),
    "an item of another size": lambda p: folder(p, packed=tensor("float64", 1, encoding="zlib")),
    "reward should have 3 rows of float32 (), but has 2": lambda p: folder(
        p, {"steps/reward": np.ones(2)}
    ),
    "rgb should have 3 rows of image, but has 2": lambda p: folder(
        p, {"steps/observation/rgb": episode(1, 2)["steps/observation/rgb"]}
    ),
}


@pytest.mark.parametrize("text", FAULTS)
def test_bad_folders_are_refused_by_cause(tmp_path, text):
    FAULTS[text](tmp_path)
    assert text in refusal(tmp_path / "lab/1.0.0")


def test_a_bad_shard_can_be_skipped_and_one_that_changes_is_noticed(tmp_path):
    shard = folder(tmp_path) / SHARD
    assert "Name its folder" in refusal(shard)
    demos = Demos.open(shard.parent)
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(DemoError, match="has changed since it was opened"):
        read_all([demos[0]])
    with pytest.warns(UserWarning, match="Skipped"):
        assert len(Demos.open(shard.parent, skip_bad=True)) == 2


def test_opening_passes_over_the_frames(tmp_path, monkeypatch):
    path, read, sizes = (
        folder(tmp_path, {"steps/observation/rgb": [bytes(1 << 21)] * 3}),
        File.read,
        [],
    )
    monkeypatch.setattr(File, "read", lambda *a: sizes.append(len(data := read(*a))) or data)
    assert Demos.open(path).steps == 14
    assert 0 < sum(sizes) < 1 << 18


@SPAWN
def test_threads_and_processes(tmp_path, spawn):
    assert_safe_to_share(folder(tmp_path), spawn=spawn)
