"""`check` and `conform`."""

import collections
import gc
import pickle
import types
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from obsbuf import (
    ContractError,
    DeviceError,
    DTypeError,
    Field,
    Schema,
    ShapeError,
    StructureError,
)
from tests.support import assert_same

RGB = Field("C=3 H=2 W=2", "uint8")
SCHEMA = Schema({"rgb": RGB, "agent": {"qpos": Field("2", "float32")}})
PIXELS = np.full((2, 2, 3), (10, 20, 30), np.uint8)
PLANES = PIXELS.transpose(2, 0, 1)


def item(number=0):
    return {"rgb": PIXELS + number, "agent": {"qpos": np.array([number, 0.5])}}


def test_channels_last_is_transposed_only_where_axes_are_named():
    assert RGB.conform(PIXELS)[0].tolist() == [[10, 10], [10, 10]]
    assert_same(RGB.conform(PLANES), PLANES)
    with pytest.raises(ShapeError, match="name the axes"):
        Field((3, 2, 2), "uint8").conform(PIXELS)


def test_only_the_channel_axis_moves():
    stack = np.arange(2 * 4 * 5 * 3, dtype=np.uint8).reshape(2, 4, 5, 3)
    field = Field("T=2 C=3 H=4 W=5", "uint8", history="T")
    assert_same(field.conform(stack), stack.transpose(0, 3, 1, 2))
    with pytest.raises(ShapeError, match="source="):
        field.conform(stack.transpose(3, 0, 1, 2))


def test_a_source_replaces_the_automatic_order():
    field = Field("C=3 H=2 W=2", "uint8", source="H W C=4")
    assert_same(field.conform(np.dstack([PIXELS, PIXELS[..., :1]])), PLANES)
    assert_same(field.conform(PLANES), PLANES)
    with pytest.raises(ShapeError):
        field.conform(PIXELS)


def test_a_source_adds_and_removes_axes_of_size_one():
    depth = np.arange(6, dtype=np.float32).reshape(2, 3)
    for wrap in (np.asarray, np.ndarray.tolist):
        assert_same(Field("C=1 H=2 W=3", "float32", source="H W").conform(wrap(depth)), depth[None])
        assert_same(Field("2 3", "float32", source="2 3 1").conform(wrap(depth[..., None])), depth)


def test_a_cube_is_always_read_in_its_source_order_and_stored_undoes_that():
    cube = np.arange(27, dtype=np.uint8).reshape(3, 3, 3)
    schema = Schema(Field("C=3 H=3 W=3", "uint8", source="H W C"))
    conformed = schema.conform(cube)
    assert_same(conformed, cube.transpose(2, 0, 1))
    assert_same(schema.stored.conform(conformed), conformed)


@pytest.mark.parametrize(
    ("field", "value", "batch", "kind", "fix"),
    [
        (RGB, np.full((3, 2, 2), 0.7), None, DTypeError, "scale of 0..1"),
        (RGB, np.full((3, 2, 2), 70.0), None, DTypeError, "lossy=True"),
        (Field((), "uint8", lossy=True), np.int64(300), None, DTypeError, "Clip"),
        (Field((), "float16", lossy=True), 70000.0, None, DTypeError, "Clip"),
        (Field((), "float16"), np.float32(1), None, DTypeError, "lossy=True"),
        (Field((), "float32"), 1e39, None, DTypeError, "Clip"),
        (Field((), "float64"), 2**53 + 1, None, DTypeError, "wider dtype"),
        (Field("2", "float64"), [2**53 + 1, 0.5], None, DTypeError, "dtype that you mean"),
        (Field("2", "float64"), [2**63 + 1, -1], None, DTypeError, "dtype that you mean"),
        (Field((), "uint64"), 2**64, None, DTypeError, "64 bits"),
        (Field((), "int32", lossy=True), float("nan"), None, DTypeError, "Clip"),
        (Field((), "bool"), 2, None, DTypeError, "Clip"),
        (Field((), "bool"), 0.7, None, DTypeError, "Pass bools"),
        (Field((), "int64"), 0.7, None, DTypeError, "lossy=True"),
        (Field((), "int8"), 128.0, None, DTypeError, "Clip"),
        (Field((), "uint8"), 1.0, None, DTypeError, "lossy=True"),
        (Field((), "float32"), 1j, None, DTypeError, "Convert"),
        (Field((), "float32"), torch.tensor(1j), None, DTypeError, "Convert"),
        (Field("8", "uint8"), np.datetime64("2020"), None, DTypeError, "Convert"),
        (Field("2", "int64"), np.ma.array([1, 2], mask=[0, 1]), None, DTypeError, "filled"),
        (Field("2", "float32"), torch.ones(2).to_sparse(), None, DTypeError, "dense"),
        (Field("2", "float32"), torch.ones(2, device="meta"), None, DTypeError, "dense"),
        (RGB, np.zeros((1, 2, 2), "uint8"), None, ShapeError, "grey"),
        (RGB, np.zeros((2, 2), "uint8"), None, ShapeError, "grey"),
        (RGB, np.zeros((2, 2, 4), "uint8"), None, ShapeError, 'source="H W C=4"'),
        (RGB, PLANES, 3, ShapeError, "without the batch axis"),
        (RGB, PLANES[None], 3, ShapeError, "nothing is broadcast"),
        (RGB, PLANES[None], None, ShapeError, "batch=1"),
        (RGB, [PLANES] * 2, 3, ShapeError, "one item for each"),
        (Field("3", "float32"), np.zeros((3, 2)), 2, ShapeError, "nothing is reshaped"),
        (Field("2 2", "int64"), [[1, 2], [3]], None, ShapeError, "Pad"),
        (Field("2", "int64"), 1, None, ShapeError, "nothing is reshaped"),
        (Field("2", "uint8"), b"ab", None, StructureError, "Pass an array"),
        (Field((), "float32"), "1.5", None, StructureError, "Pass an array"),
        (Field((), "float32"), None, None, StructureError, "Pass an array"),
    ],
)
def test_a_value_that_would_change_is_refused_with_its_fix(field, value, batch, kind, fix):
    with pytest.raises(kind) as caught:
        Schema({"x": field}).conform({"x": value}, batch=batch)
    assert caught.value.path == "x"
    assert fix in caught.value.fix


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class ProxyArray:
    """As Isaac Lab's: its `device` and `dtype` are Warp's, and it has no DLPack."""

    device = dtype = object()

    def __init__(self, tensor):
        self.torch = tensor

    @property
    def __cuda_array_interface__(self):
        return self.torch.__cuda_array_interface__


def cuda_array(**changes):
    interface = {"version": 3, "shape": (2,), "typestr": "<f4", "data": (256, False)}
    return SimpleNamespace(__cuda_array_interface__=interface | changes)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"typestr": "<c8"}, DTypeError, "found complex64"),
        ({"typestr": ">f4"}, DTypeError, "found >f4"),
        ({"mask": cuda_array(typestr="|b1")}, DTypeError, "a masked array"),
        ({"strides": (-4,)}, ShapeError, "contiguous copy"),
        ({"strides": (6,)}, ShapeError, "contiguous copy"),
        ({"shape": (0,), "data": (0, False)}, ShapeError, r"found \(0,\)"),
    ],
)
def test_a_cuda_array_that_torch_cannot_view_is_refused_before_any_gpu(changes, kind, message):
    with pytest.raises(kind, match=f"x: .*{message}"):
        Schema({"x": Field("2", "float32")}).conform({"x": cuda_array(**changes)})


@pytest.mark.parametrize(
    "value",
    [
        np.array([1, 2], ">i2"),
        np.array([2.0, 0, 1])[::-2],
        np.ma.array([1, 2]),
        torch.tensor([1.0, 2.0], requires_grad=True),
        torch.tensor([1, 2], dtype=torch.bfloat16),
        torch.tensor([-1j, -2j]).conj().imag,
        OnlyDLPack(np.array([1, 2])),
        ProxyArray(torch.tensor([1, 2])),
        [ProxyArray(torch.tensor(1)), 2],
        [1, 2],
        [True, 2.0],
        [torch.tensor(1.0), np.float16(2)],
    ],
)
def test_every_kind_of_value_is_read(value):
    expected = np.array([1, 2], np.float32)
    assert_same(Field("2", "float32").conform(value), expected)
    assert_same(Field((), "float32").conform(value, batch=2), expected)


def test_nan_and_infinity_are_values():
    values = np.array([np.nan, np.inf, -np.inf])
    assert_same(Field("3", "float16", lossy=True).conform(values), values.astype(np.float16))


def test_lists_hold_one_item_for_each_env_at_any_level():
    expected = {
        "rgb": np.stack([PLANES, PLANES + 1]),
        "agent": {"qpos": np.array([[0, 0.5], [1, 0.5]], np.float32)},
    }
    mixed = {
        "rgb": [torch.tensor(PIXELS), PLANES + 1],
        "agent": [item(0)["agent"], item(1)["agent"]],
    }
    assert_same(SCHEMA.conform([item(0), item(1)], batch=2), expected)
    assert_same(SCHEMA.conform(mixed, batch=2), expected)
    assert_same(SCHEMA.conform([[item(0), item(1)]], batch=(1, 2))["rgb"], expected["rgb"][None])
    with pytest.raises(ShapeError, match=r"^rgb: .*Item 1 of the list"):
        SCHEMA.conform([item(), {**item(), "rgb": PIXELS[0]}], batch=2)


def test_a_tuple_is_structure():
    schema = Schema((Field((), "int8"), Field((), "float32")))
    assert_same(schema.conform((1, 2)), (np.array(1, "int8"), np.array(2, "float32")))
    assert schema.conform([(1, 2), (3, 4)], batch=2)[0].tolist() == [1, 3]
    for bad, path in [((1,), "1"), ((1, 2, 3), "2"), ((1, 2.5j), "1")]:
        with pytest.raises(ContractError) as caught:
            schema.conform(bad)
        assert caught.value.path == path


def test_missing_and_unknown_keys():
    schema = Schema({"a": Field((), "int64"), "b": Field((), "int64")})
    for value, path in [
        ({"a": 2}, "b"),
        (collections.defaultdict(int, a=2, c=1), "b"),
        ({"a": 1, "b": 1, "c": 1}, "c"),
    ]:
        with pytest.raises(StructureError) as caught:
            schema.conform(value)
        assert caught.value.path == path
    lenient = Schema(schema, unknown="ignore")
    for kind in (dict, types.MappingProxyType):
        assert lenient.conform(kind({"b": 2, "a": 1, "c": "text"})) == {"a": 1, "b": 2}
    with pytest.raises(StructureError):
        lenient.conform({"a": 1, "c": 1})


def test_one_error_reports_every_field_and_pickles():
    with pytest.raises(ShapeError) as caught:
        SCHEMA.conform({"rgb": np.zeros(5, "uint8"), "agent": {"qpos": [0, 1e300]}, "\x1b[2J": 0})
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, ValueError)
        assert (error.path, error.expected, error.found) == ("rgb", (3, 2, 2), (5,))
        assert [type(e) for e in error.errors] == [ShapeError, DTypeError, StructureError]
        assert len(lines := str(error).splitlines()) == 4
        assert "agent/qpos" in lines[2]
        assert "\x1b" not in str(error)


def test_check_converts_nothing():
    assert SCHEMA.check(SCHEMA.conform(item())) is None
    with pytest.raises(ShapeError, match=r"transpose\(0, 3, 1, 2\)"):
        RGB.check(PIXELS[None], batch=1)
    with pytest.raises(DTypeError):
        Field("2", "float32").check(np.zeros(2))
    Field((), "float32").check([0, 0.5], batch=2)  # Python numbers have no dtype
    with pytest.raises(DTypeError):
        Field((), "uint8").check(300)


def test_conform_returns_new_memory_and_a_device_means_tensors():
    source = torch.ones(2, requires_grad=True)
    on_cpu = Field("2", "float32", device="cpu")
    on_cpu.check(np.ones(2, "float32"))
    tensor, array = on_cpu.conform(source), Field("2", "float32").conform(source)
    source.data.zero_()
    assert (type(tensor), type(array), tensor.requires_grad) == (torch.Tensor, np.ndarray, False)
    assert tensor.tolist() == array.tolist() == [1, 1]


def test_decoded_images_are_freed_without_the_cycle_collector():
    gc.disable()
    try:
        decoded = weakref.ref(RGB.decode(torch.zeros(3, 2, 2, dtype=torch.uint8)))
        assert decoded() is None
    finally:
        gc.enable()


def test_a_device_that_does_not_exist_is_named():
    for call in (Field.check, Field.conform):
        with pytest.raises(DeviceError, match="cuda:256"):
            call(Field((), "bool", device="cuda:256"), True)
