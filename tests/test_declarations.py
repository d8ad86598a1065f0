"""Declaring fields and schemas: by hand, from spaces, annotations and examples, and as JSON."""

import copy
import json
import pickle
from typing import Annotated, NotRequired, TypedDict

import numpy as np
import pytest
import torch
from gymnasium import spaces
from jaxtyping import Bool, Float, Float32, Shaped, UInt8

from obsbuf import (
    ContractError,
    DeviceError,
    DTypeError,
    Field,
    Schema,
    ShapeError,
    StructureError,
)
from tests.support import ROOT, assert_same

EVERYTHING = Schema(
    {
        "rgb": Field("T=2 C=3 H=8 W=9", "uint8", history="T"),
        "stack": Field("C=12 H=8 W=9", "uint8", history=("C", 4), device="cuda:1"),
        "seg": Field("C=3 H=8 W=8", "uint8", source="H W C=4"),
        "agent": Schema({"höhe": Field("", "float16", lossy=True), "none": {}}, unknown="ignore"),
        "pair": (Field("2 0", "bool"), Field((3,), "int64")),
    }
)


def test_a_field_reads_text_and_tuples_and_every_spelling_of_a_dtype():
    for shape in ("2 3", " 2\t3 ", (2, 3), [np.int64(2), 3]):
        for dtype in ("float32", np.float32, np.dtype(">f4"), torch.float32):
            assert Field(shape, dtype) == Field((2, 3), "float32")
    field = Field("C=3 H=4 W=5", "uint8")
    assert (field.shape, field.dtype) == ((3, 4, 5), np.uint8)
    assert field != Field((3, 4, 5), "uint8")
    with pytest.raises(AttributeError):
        field.lossy = True


@pytest.mark.parametrize(
    ("shape", "options", "kind", "message"),
    [
        ("N 3", {}, ShapeError, "a size for every axis"),
        ("*batch 3", {}, ShapeError, "fixed axes"),
        ("3,4", {}, ShapeError, "spaces between"),
        ("__import__('os')", {}, ShapeError, "fixed axes"),
        ((-1,), {}, ShapeError, "fixed axes"),
        ((2.0,), {}, ShapeError, "fixed axes"),
        ("C=3 C=4", {}, ShapeError, "Rename one C"),
        ("1 " * 17, {}, ShapeError, "at most 16 axes"),
        ("99999999 99999999", {}, ShapeError, "at most 2"),
        ("C=8 H=8 W=8", {}, ShapeError, 'source="C H W" or source="H W C"'),
        ("C=3 H=4 W=5", {"source": "H W"}, ShapeError, "Add axis C"),
        ("C=3 H=4 W=5", {"source": "H W X"}, ShapeError, "axis X"),
        ("C=3 H=4 W=5", {"source": "H=9 W C"}, ShapeError, "Sizes must agree"),
        ("C=3 H=4 W=5", {"source": "H W C=6"}, ShapeError, "Sizes must agree"),
        ("C=3 H=4 W=5", {"history": "T"}, ShapeError, "history"),
        ("C=3 H=4 W=5", {"history": ("C", 2)}, ShapeError, "equal size"),
        ("3", {"dtype": "complex64"}, DTypeError, "Choose one of"),
        ("3", {"dtype": None}, DTypeError, "Choose one of"),
        ("3", {"dtype": torch.bfloat16}, DTypeError, "Choose one of"),
        ("3", {"lossy": "no"}, DTypeError, "True or False"),
        ("3", {"device": "cuda:-1"}, DeviceError, "a device name"),
    ],
)
def test_a_bad_field_is_refused_with_its_fix(shape, options, kind, message):
    with pytest.raises(kind, match=message):
        Field(shape, **{"dtype": "uint8", **options})


def nested(levels):
    tree = Field((), "bool")
    for _ in range(levels):
        tree = {"a": tree}
    return tree


def test_schemas_past_the_limits_are_refused_without_being_expanded():
    field, cycle, doubling = Field((), "bool"), {}, {}
    cycle["self"] = cycle
    for _ in range(30):
        doubling = {"a": doubling, "b": doubling}
    assert len(Schema(nested(32)).fields) == 1
    assert len(Schema({str(i): field for i in range(4096)}).fields) == 4096
    for declaration, limit in [
        (nested(33), "32 levels"),
        ({"a": Schema(nested(32))}, "32 levels"),
        (cycle, "32 levels"),
        ({str(i): field for i in range(4097)}, "4,096 fields"),
        (doubling, "4,096 fields"),  # a billion paths
        ({"k" * 10**6: (field,) * 4000}, "characters in all paths"),  # 4 GB of them
    ]:
        for build in (Schema, Schema.of):
            with pytest.raises(StructureError, match=limit):
                build(declaration)


def test_keys_are_not_empty_and_paths_are_unique():
    field = Field((), "bool")
    assert list(Schema({"walker/joints": field}).fields) == ["walker/joints"]
    for bad in (
        {1: field, "1": field},
        {"": field},
        {"a/b": field, "a": {"b": field}},
        {"a": "float32"},
    ):
        with pytest.raises(StructureError):
            Schema(bad)


def test_a_schemas_device_goes_to_the_fields_that_name_none():
    schema = Schema({"a": Field("1", "bool"), "b": Field("1", "bool", device="cpu")}, device="mps")
    assert [field.device for field in schema.fields.values()] == ["mps", "cpu"]


@pytest.mark.parametrize(
    ("shape", "history", "expected"),
    [
        ((210, 160, 3), False, "H=210 W=160 C=3"),
        ((4, 84, 84), False, "C=4 H=84 W=84"),
        ((12, 7, 7), False, "12 7 7"),
        ((3, 64, 4), False, "3 64 4"),
        ((2, 3, 64, 64), False, "2 3 64 64"),
        ((4, 84, 84), True, "T=4 H=84 W=84"),
        ((4, 84, 84, 3), True, "T=4 H=84 W=84 C=3"),
        ((84, 84, 3), True, "H=84 W=84 C=3"),
    ],
)
def test_axes_are_named_only_where_one_reading_exists(shape, history, expected):
    space = spaces.Box(0, 255, shape, np.uint8)
    field = Field(expected, "uint8", history="T" if "T" in expected else None)
    assert Schema.of(space, history=history) == field
    assert Schema.of(space.sample(), history=history) == field
    assert_same(field.conform(value := space.sample()), value)


def test_every_fixed_space_has_a_schema():
    space = spaces.Dict(
        box=spaces.Box(0, 1, (8, 8, 3)),
        pair=spaces.Tuple([spaces.Discrete(3), spaces.MultiDiscrete([[2, 3]], np.int32)]),
        bits=spaces.MultiBinary(5),
    )
    assert Schema.of(space) == Schema(
        {
            "box": Field("8 8 3", "float32"),
            "pair": (Field((), "int64"), Field("1 2", "int32")),
            "bits": Field("5", "int8"),
        }
    )
    Schema.of(space).check(space.sample())


@pytest.mark.parametrize(
    "space",
    [
        spaces.Sequence(spaces.Discrete(2)),
        spaces.Graph(spaces.Box(0, 1, (2,)), None),
        spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1)]),
    ],
)
def test_variable_length_spaces_are_refused_by_name(space):
    with pytest.raises(StructureError, match=f"outer/mission: .*{type(space).__name__}"):
        Schema.of(spaces.Dict(outer=spaces.Dict(mission=space)))


class Agent(TypedDict):
    qpos: "Float32[np.ndarray | torch.Tensor, '9']"
    grasped: Bool[np.ndarray, ""]


class Obs(TypedDict):
    rgb: UInt8[np.ndarray, "C=6 H=128 W=128"]
    agent: Agent
    step: int
    depth: Annotated[np.ndarray, Field("4", "float16", lossy=True)]


def test_a_typed_dict_has_a_schema():
    assert Schema.of(Obs) == Schema(
        {
            "rgb": Field("C=6 H=128 W=128", "uint8"),
            "agent": {"qpos": Field("9", "float32"), "grasped": Field((), "bool")},
            "step": Field((), "int64"),
            "depth": Field("4", "float16", lossy=True),
        }
    )


@pytest.mark.parametrize(
    "hint",
    [
        Float[np.ndarray, "3"],
        Shaped[np.ndarray, "3"],
        Float32[np.ndarray, "N 3"],
        Float32[np.ndarray, "3"] | None,
        NotRequired[Float32[np.ndarray, "3"]],
        np.ndarray,
        str,
    ],
)
def test_annotations_that_leave_something_open_are_refused(hint):
    with pytest.raises(ContractError) as caught:
        Schema.of(TypedDict("Open", {"x": hint}))
    assert caught.value.path == "x"


def test_a_field_inferred_as_an_integer_refuses_a_fraction():
    schema = Schema.of({"reward": 0, "state": torch.zeros(3)})
    assert schema.fields["state"] == Field("3", "float32")
    with pytest.raises(DTypeError, match="reward"):
        schema.conform({"reward": 0.75, "state": [0, 0, 0]})


def test_schemas_round_trip():
    for schema in (EVERYTHING, EVERYTHING.stored, Schema(Field("3", "int8")), Schema(nested(32))):
        text = schema.to_json()
        for twin in (
            Schema.from_json(text),
            Schema.from_json("\ufeff" + text),
            Schema.from_json(text.encode("utf-16")),
            pickle.loads(pickle.dumps(schema)),
            copy.deepcopy(schema),
        ):
            assert (twin, hash(twin), twin.to_json()) == (schema, hash(schema), text)
    assert EVERYTHING.stored != EVERYTHING


def test_format_1_still_opens():
    assert Schema.from_json((ROOT / "tests/data/schema-1.json").read_bytes()) == EVERYTHING


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "JSON"),
        ("[]", '"version" and "schema"'),
        ("[" * 100_000, "32 levels"),
        (" " * (1 << 25), "characters"),
        ('{"version": 3, "schema": {}}', "upgrade"),
        ('{"version": 1.0, "schema": {}}', 'Write "version": 1'),
        (
            '{"version": 1, "schema": {"dict": {}, "unknown": "Ignore"}}',
            "found {'unknown': 'Ignore'}",
        ),
        ('{"version": 1, "version": 1}', "repeated"),
        (json.dumps({"version": 1, "schema": {"dict": {"a": {"shape": "3"}}}}), "^a: "),
        (json.dumps({"version": 1, "schema": {"shape": "3", "dtype": "O"}}), "Choose one of"),
        (
            json.dumps({"version": 1, "schema": {"shape": "", "dtype": "bool", "x": 1}}),
            "keys among",
        ),
    ],
    ids=range(11),
)
def test_bad_json_is_refused(text, message):
    with pytest.raises(ContractError, match=message):
        Schema.from_json(text)
