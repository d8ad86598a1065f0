"""`Padded`, `finite=True` and keys that are not text, wherever a schema goes."""

import copy
import enum
import json
import pickle
from typing import Annotated

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

from obsbuf import (
    ArrayDict,
    ContractError,
    Demos,
    DTypeError,
    Field,
    Mixture,
    Padded,
    ReplayBuffer,
    RolloutBuffer,
    Schema,
    ShapeError,
    StructureError,
    convert,
    shape_checked,
)
from obsbuf._contract.nests import map_leaves
from tests.demos.files import demo, robomimic
from tests.support import ROOT, assert_same, in_fork, linux_only

POINTS, TEXT, COUNT = Padded("N=32 3", "float32", finite=True), Padded.text(8), Field((), "int64")
SCENE = Schema({"points": POINTS, "task": TEXT, 7: {(0, "a"): COUNT}})
NO = [False, False]


def padded(rows, size, dtype):
    """The plain model, for one item."""
    rows = np.asarray(rows, dtype)
    values = np.pad(rows, [(0, size - len(rows))] + [(0, 0)] * (rows.ndim - 1))
    return {"values": values, "length": np.array(len(rows), np.int64)}


def stacked(items):
    return map_leaves(lambda _, *leaves: np.stack(leaves), *items)


def scene(n):
    return {"points": np.full((n, 3), n + 0.5), "task": "é" * (n % 5), 7: {(0, "a"): n}}


def conformed_scene(n):
    points, task = scene(n)["points"], list(scene(n)["task"].encode())
    parts = {"points": padded(points, 32, "float32"), "task": padded(task, 8, "uint8")}
    return parts | {7: {(0, "a"): np.array(n, np.int64)}}


def scenes(*numbers, move=np.asarray):
    each = list(map(scene, numbers))
    parts = {"points": [move(s["points"]) for s in each], "task": [s["task"] for s in each]}
    return parts | {7: {(0, "a"): np.array(numbers)}}


def add_scenes(target):
    """Four steps of two envs, whose action is their scene's number. Two more are refused."""
    for t in range(4):
        obs, next_obs = scenes(t, t + 10), [scene(t + 1), scene(t + 11)]
        if t == 2:
            with pytest.raises(ShapeError, match="next_obs/points: expected at most 32 rows"):
                target.add(obs, [t, t], [0, 0], scenes(1, 33), NO, NO)
            spoilt = obs | {"points": [np.full((1, 3), np.nan)] * 2}
            with pytest.raises(DTypeError, match="next_obs/points/values: expected finite"):
                target.add(obs, [t, t], [0, 0], spoilt, NO, NO)
        target.add(obs, [t, t + 10], [0, 0], next_obs, NO, NO)


def on_host(value):
    return map_leaves(lambda _, leaf: leaf.cpu().numpy() if torch.is_tensor(leaf) else leaf, value)


def check_scenes(batch):
    numbers = on_host(batch.action).tolist()
    assert_same(on_host(batch.obs), stacked(list(map(conformed_scene, numbers))))
    assert_same(on_host(batch.next_obs), stacked([conformed_scene(n + 1) for n in numbers]))


@settings(max_examples=30)
@given(st.lists(st.integers(0, 32), min_size=1, max_size=4))
def test_every_form_of_a_batch_gives_the_model_and_so_does_its_own_output(lengths):
    rng, size = np.random.default_rng(0), len(lengths)
    clouds = [rng.integers(-9, 9, (n, 3)).astype(float) for n in lengths]
    items = [padded(cloud, 32, "float32") for cloud in clouds]
    objects = np.fromiter(clouds, object)
    lists, tensors = [each.tolist() for each in clouds], list(map(torch.from_numpy, clouds))
    mixed = [items[0], *(cloud.astype("int8") for cloud in clouds[1:])]
    for form in (clouds, tuple(clouds), objects, lists, tensors, mixed, items, stacked(items)):
        assert_same(POINTS.conform(form, size), stacked(items))
    assert_same(POINTS.conform([clouds], (1, size)), stacked([stacked(items)]))
    assert_same(POINTS.conform(np.stack([clouds[0]] * 2), 2), stacked([items[0]] * 2))
    assert_same(POINTS.conform(clouds[0]), items[0])
    POINTS.check(stacked(items), size)


@settings(max_examples=30)
@given(st.lists(st.text(max_size=2), min_size=1, max_size=3))
def test_a_text_is_its_utf8(texts):
    expected = [padded(list(text.encode()), 8, "uint8") for text in texts]
    assert_same(TEXT.conform(texts[0]), expected[0])
    for form in (texts, tuple(texts), np.array(texts, object)):
        assert_same(TEXT.conform(form, len(texts)), stacked(expected))


def test_a_square_of_texts_could_be_fields_or_envs():
    with pytest.raises(StructureError, match="one reading"):
        Schema((TEXT, TEXT)).conform((("a", "b"), ("c", "d")), 2)


def test_no_rows_have_no_dtype():
    assert_same(Padded("2 3", "uint8").conform(np.zeros((0, 3)))["values"], np.zeros((2, 3), "u1"))


def test_the_other_axes_may_be_transposed():
    crops = np.arange(2 * 4 * 5 * 3, dtype=np.uint8).reshape(2, 4, 5, 3)
    expected = padded(crops.transpose(0, 3, 1, 2), 6, "uint8")
    assert_same(Padded("N=6 C=3 H=4 W=5", "uint8").conform(crops), expected)
    for shape in ("", "C=3 H=4 W=5"):
        with pytest.raises(ShapeError, match="first axis"):
            Padded(shape, "uint8")
    with pytest.raises(ShapeError, match="Leave out the axes' names"):
        Padded("N=6 C=3 H=3 W=3", "uint8")


@pytest.mark.parametrize(
    ("declared", "value", "batch", "kind", "message"),
    [
        (POINTS, np.zeros((33, 3)), None, ShapeError, r"found 33.*Padded\('N=33 3'"),
        (POINTS, [np.zeros((1, 3)), np.zeros((40, 3))], 2, ShapeError, "Item 1 of the list"),
        (POINTS, [np.zeros((1, 3))], 2, ShapeError, "2 items"),
        (POINTS, np.zeros(3), None, ShapeError, r"\(n, 3\) with n <= 32"),
        (POINTS, np.zeros((2, 3)), 2, ShapeError, r"\(2, n, 3\)"),
        (POINTS, np.full((1, 3), 1e39), None, DTypeError, "Clip"),
        (POINTS, {"values": np.zeros((32, 3)), "length": 33}, None, ShapeError, "0 to 32"),
        (POINTS, {"values": np.zeros((32, 3)), "length": np.array(-1)}, None, ShapeError, "-1"),
        (POINTS, {"values": np.zeros((32, 3))}, None, StructureError, "no such key"),
        (POINTS, "text", None, StructureError, "an array"),
        (TEXT, "é" * 5, None, ShapeError, r"8 bytes of UTF-8, found 10.*Padded.text\(10\)"),
        (TEXT, "ab", 2, StructureError, "a list of 2 texts"),
        (TEXT, b"ab", None, StructureError, "a str"),
        (TEXT, np.array(["a", "b" * 9]), 2, ShapeError, "found 9"),
        (TEXT, "a\ud800", None, DTypeError, "surrogate"),
    ],
)
def test_what_would_be_cut_or_misread_is_refused(declared, value, batch, kind, message):
    with pytest.raises(kind, match=f"^x.*{message}"):
        Schema({"x": declared}).conform({"x": value}, batch)


def test_check_pads_nothing_and_looks_at_lengths_and_for_nan():
    good = POINTS.conform(np.ones((2, 3)))
    spoilt = good | {"values": torch.full((32, 3), torch.inf)}
    for bad in (good["values"], good | {"length": np.array(33)}, good | {"length": 33}, spoilt):
        with pytest.raises(ContractError):
            POINTS.check(bad)


def test_a_space_of_texts_is_padded_to_its_longest_utf8():
    assert Schema.of(spaces.Text(5)) == Padded.text(5) != Padded("5", "uint8")
    assert Schema.of(spaces.Dict(a=spaces.Text(5, charset="a€"))) == Schema({"a": Padded.text(15)})
    assert Schema.of(spaces.Space(dtype=str)) == Padded.text(512)  # as MiniGrid's missions
    with pytest.raises(ShapeError, match=r"declare it as Padded.text\(6\)"):
        Schema.of(spaces.Text(5)).conform("abcdef")


def test_only_a_schema_with_something_new_is_written_as_version_2():
    new = (SCENE, POINTS, TEXT, Schema(Field("2", "float16", finite=True)), Schema({0: COUNT}))
    for schema in (*new, Schema(SCENE, device="cpu", unknown="ignore")):
        assert json.loads(schema.to_json())["version"] == 2
        copies = Schema.from_json(schema.to_json()), pickle.loads(pickle.dumps(schema))
        assert all(each == schema for each in (*copies, copy.deepcopy(schema)))
    assert all(eval(repr(schema)) == schema for schema in new)
    assert json.loads(Schema({"0": COUNT}).to_json())["version"] == 1
    assert Schema.from_json((ROOT / "tests/data/schema-2.json").read_bytes()) == SCENE


@pytest.mark.parametrize(
    "node",
    [
        {"text": {"shape": "4", "dtype": "int8"}},
        {"padded": {"shape": "", "dtype": "int8"}},
        {"padded": {"dict": {}}},
        {"padded": {"shape": "4", "dtype": "int8"}, "text": {"shape": "4", "dtype": "uint8"}},
        {"dict": {}, "keys": [0]},
        {"dict": {"0": {"tuple": []}}, "keys": [{}]},
        {"shape": "", "dtype": "float32", "finite": 1},
    ],
)
def test_bad_json_is_refused(node):
    with pytest.raises(ContractError):
        Schema.from_json(json.dumps({"version": 2, "schema": node}))


class Arm(enum.Enum):
    LEFT = 0


def test_keys_of_any_kind_come_back_as_they_were_declared():
    keys = [np.int64(0), (1, 2), None, 0.5, Arm.LEFT, "a"]
    schema, value = Schema(dict.fromkeys(keys, COUNT)), dict(zip(keys, range(6), strict=True))
    assert list(schema.fields) == ["0", "(1, 2)", "None", "0.5", "Arm.LEFT", "a"]
    for each in (schema, pickle.loads(pickle.dumps(schema))):
        assert each.conform(value) == each.conform({str(k): v for k, v in value.items()}) == value
    assert list(Schema.from_json(schema.to_json()).conform(value)) == [*keys[:4], "Arm.LEFT", "a"]
    with pytest.raises(StructureError, match="the key '0'"):
        schema.conform(value | {"0": 1})


def test_batches_with_such_keys_are_pytrees_and_mix_with_a_loaded_buffer_s(tmp_path):
    value = {key: [n] for n, key in enumerate([Arm.LEFT, "a", np.int64(0), None, (1, 2)])}
    buffer = ReplayBuffer(1, obs=dict.fromkeys(value, COUNT), action=COUNT)
    buffer.add(value, [0], [0], value, [False], [False])
    leaves, spec = pytree.tree_flatten(buffer.sample(1))
    assert pytree.tree_unflatten([leaf.tolist() for leaf in leaves], spec).obs == value
    dumped = pytree.treespec_loads(pytree.treespec_dumps(spec))
    assert list(pytree.tree_unflatten(leaves, dumped).obs) == ["Arm.LEFT", "a", 0, None, (1, 2)]

    buffer.save(tmp_path / "saved.h5")
    batch = Mixture({buffer: 1, ReplayBuffer.load(tmp_path / "saved.h5"): 1}).sample(2)
    assert {k: leaf.tolist() for k, leaf in batch.obs.items()} == {k: value[k] * 2 for k in value}


@pytest.mark.parametrize("kind", ["plain", "compressed", pytest.param("file", marks=linux_only)])
def test_a_replay_buffer_stores_saves_and_converts_them(kind, tmp_path):
    options = {"compressed": {"compress": True}, "file": {"storage": tmp_path / "block"}}
    buffer = ReplayBuffer(9, obs=SCENE, action=COUNT, num_envs=2, **options.get(kind, {}))
    add_scenes(buffer)
    assert len(buffer) == 8
    check_scenes(buffer.sample(32))
    assert list(buffer.sample(1, read=["obs/7"]).obs[7]) == [(0, "a")]
    buffer.save(tmp_path / "saved.h5")
    loaded = ReplayBuffer.load(tmp_path / "saved.h5", storage="cpu")
    check_scenes(loaded.sample(32))
    add_scenes(loaded)
    convert(tmp_path / "saved.h5", tmp_path / "converted.h5", obs=SCENE)
    for name in ("saved.h5", "converted.h5"):
        with Demos.open(tmp_path / name) as demos:
            check_scenes(demos.sample(32))
            other = ReplayBuffer(9, obs=SCENE, action=COUNT)
            other.extend(demos)
            check_scenes(other.sample(32))


@linux_only
def test_a_writer_in_another_process_pads_them():
    with ReplayBuffer(9, obs=SCENE, action=COUNT, num_envs=2, shared=True) as buffer:
        writer = buffer.writer([0, 1])
        assert not in_fork(lambda: add_scenes(writer))
        assert len(buffer) == 8
        check_scenes(buffer.sample(32))


def test_update_and_a_whole_schema_of_text():
    buffer = ReplayBuffer(2, obs=TEXT, action=COUNT, extras={0: TEXT, 1: COUNT}, device=None)
    buffer.add(["a"], [0], [0], ["b"], [False], [False], extras={0: ["old"], 1: [5]})
    buffer.update(buffer.newest(), extras={0: ["é"]})
    batch = buffer.sample(1)
    assert_same(batch.next_obs, TEXT.conform(["b"], 1))
    assert_same(batch.extras, {0: TEXT.conform(["é"], 1), 1: np.array([5])})


def test_a_rollout_stores_them():
    rollout = RolloutBuffer(1, obs=SCENE, action=COUNT, num_envs=2, device=None)
    rollout.add(scenes(3, 0), [0, 1], [0, 0], NO, NO, value=[0, 0], log_prob=[0, 0])
    assert_same(rollout.get(read=["obs"]).obs, SCENE.conform([[scene(3), scene(0)]], (1, 2)))


def test_an_arraydict_overwrites_the_padding_and_is_a_value_itself():
    block = ArrayDict.zeros(SCENE, 2)
    block[...] = scenes(9, 9)
    block[0] = scene(2)
    block["task"] = ["éé", "éééé"]
    with pytest.raises(DTypeError):
        block[1] = scene(1) | {7: {(0, "a"): 0.5}}
    block["points/length"] = [2, 9]
    for part, key in ((block, "points/length"), (block["points"], "length")):
        with pytest.raises(ShapeError, match="from 0 to 32"):
            part[key] = [1, 33]
    for each in (block, pickle.loads(pickle.dumps(block))):
        assert_same(SCENE.conform(each, 2), stacked([conformed_scene(2), conformed_scene(9)]))


def test_checked_calls_pad_and_keep_looking_at_values():
    @shape_checked(conform=True)
    def conformed(value) -> Annotated[dict, SCENE, "N"]:
        return value

    @shape_checked
    def checked(value: Annotated[dict, SCENE, "N"]):
        pass

    good = conformed(scenes(0, 4))
    assert_same(good, stacked([conformed_scene(0), conformed_scene(4)]))
    for name, leaf in (("values", np.nan), ("length", 33)):
        checked(good)
        checked(good)
        bad = copy.deepcopy(good)
        bad["points"][name][1] = leaf
        with pytest.raises(ContractError, match=f"points/{name}"):
            checked(bad)


def test_a_file_s_column_is_padded_and_its_floats_are_looked_at(tmp_path):
    clouds = np.arange(18, dtype=np.float32).reshape(3, 2, 3)
    path = robomimic(tmp_path / "a.h5", demo(0, 3, obs={"cloud": clouds}))
    convert(path, tmp_path / "b.h5", obs={"points": POINTS}, fields={"points": "cloud"})
    with Demos.open(path, obs={"cloud": POINTS}) as read, Demos.open(tmp_path / "b.h5") as kept:
        assert_same(read[0].obs["cloud"], POINTS.conform(clouds, 3))
        assert_same(kept[0].obs["points"], POINTS.conform(clouds, 3))
    with pytest.raises(ShapeError, match="obs/cloud: expected at most 1 rows"):
        Demos.open(path, obs={"cloud": Padded("1 3", "float32")})

    clouds[2, 1, 0] = np.nan
    path = robomimic(tmp_path / "c.h5", demo(0, 3, obs={"cloud": clouds}))
    for declared in (POINTS, Field("2 3", "float32", finite=True)):
        with pytest.raises(DTypeError, match="finite values"):
            convert(path, tmp_path / "d.h5", obs={"cloud": declared})
