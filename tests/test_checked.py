"""`shape_checked` on functions. Most cases pass first, so that a verdict is remembered."""
# ruff: noqa: F821

import collections
import dataclasses
import inspect
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    Optional,
    SupportsFloat,
    TypedDict,
    TypeVar,
    Unpack,
)

import numpy as np
import pytest
import torch
from beartype.vale import Is
from gymnasium import spaces
from jaxtyping import Float, Float32, Float64, Int64, Shaped, UInt8
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import TypeAliasType

from obsbuf import (
    ArrayDict,
    Batch,
    ContractError,
    DeviceError,
    DTypeError,
    Field,
    On,
    ReplayBuffer,
    Schema,
    ShapeError,
    StructureError,
    shape_checked,
)

pytestmark = pytest.mark.core

Row = Float32[np.ndarray, "N"]
Image = UInt8[np.ndarray, "C=3 H=4 W=5"]
T = TypeVar("T")
SCHEMA = Schema({"rgb": Field("C=3 H=4 W=5", "uint8"), "pair": (Field("2", "float32"),) * 2})


def f32(*shape):
    return np.zeros(shape, np.float32)


def u8(*shape):
    return np.arange(np.prod(shape), dtype=np.uint8).reshape(shape)


class Agent(TypedDict):
    qpos: Row
    qvel: NotRequired[Row]


class Obs(TypedDict):
    rgb: Image
    agent: Agent


class Tree(TypedDict):
    value: Row
    children: "list[Tree]"


@dataclasses.dataclass(frozen=True)
class State:
    qpos: Row
    name: str = ""


class Pair(NamedTuple):
    first: Row
    second: Row


@dataclasses.dataclass
class Box(Generic[T]):
    content: T


class RowBox(Box[Row]):
    pass


def obs(**changes):
    return {"rgb": u8(3, 4, 5), "agent": {"qpos": f32(2)}} | changes


def item(**changes):
    return {"rgb": u8(3, 4, 5), "pair": (f32(2), f32(2))} | changes


def batch(*sizes, **changes):
    return {"rgb": u8(*sizes, 3, 4, 5), "pair": (f32(*sizes, 2),) * 2} | changes


def objects(*items):
    return np.fromiter(items, object)


def taking(hint, **options):
    def function(x: hint):
        pass

    return shape_checked(function, **options)


def returning(hint, **options):
    def function(x) -> hint:
        return x

    return shape_checked(function, **options)


def refusal(function, *args, **kwargs):
    with pytest.raises(ContractError) as caught:
        function(*args, **kwargs)
    return caught.value


CASES = [
    (Row, f32(2), f32(2, 2), ShapeError, ""),
    (Row, f32(2), np.zeros(2), DTypeError, ""),
    (Row, f32(2), torch.zeros(2), StructureError, ""),
    (Float32[Tensor, "2"], torch.zeros(2), torch.zeros(2).half(), DTypeError, ""),
    (Float32[Tensor | np.ndarray, "2"], f32(2), torch.zeros(3), ShapeError, ""),
    (Float32[Any, "2"], f32(2), [0.0, 0.0], StructureError, ""),
    (Int64[np.ndarray, "2"], np.zeros(2, "int64"), np.zeros(2, np.longlong), DTypeError, ""),
    (Shaped[Image, "N"], u8(2, 3, 4, 5), f32(2, 3, 4, 5), DTypeError, ""),
    (Obs, obs(), {}, StructureError, "/rgb"),
    (Obs, obs(), obs(rgb=u8(4, 5, 3)), ShapeError, "/rgb"),
    (Obs, obs(), obs(extra=1), StructureError, "/extra"),
    (Obs, obs(), [], StructureError, ""),
    (Obs, obs(), obs(agent={"qpos": f32(2), "qvel": f32(3)}), ShapeError, "/agent/qvel"),
    (Agent, {"qpos": f32(1), "qvel": f32(1)}, {"qpos": f32(1), "v": f32(1)}, StructureError, "/v"),
    (
        Agent,
        {"qpos": f32(1)},
        collections.defaultdict(lambda: f32(1), a=1),
        StructureError,
        "/qpos",
    ),
    (list[Row], [f32(2)] * 99, [f32(2)] * 98 + [f32(3)], ShapeError, "/98"),
    (list[Row], [], (), StructureError, ""),
    (list[list[Row]], [[f32(2)], []], [[f32(2)], [f32(1)]], ShapeError, "/1/0"),
    (Sequence[Row], (f32(2),) * 2, (f32(2), None), StructureError, "/1"),
    (Iterable[Row], [f32(2)], [f32(2), f32(1)], ShapeError, "/1"),
    (tuple[Row, ...], (f32(2),) * 4, (*[f32(2)] * 3, f32(1)), ShapeError, "/3"),
    (tuple[Row, Row], (f32(2),) * 2, (f32(2),) * 3, StructureError, ""),
    (tuple[()], (), (1,), StructureError, ""),
    (dict[str, Row], {"a": f32(2), "b": f32(2)}, {"a": f32(2), "b": f32(3)}, ShapeError, "/b"),
    (Mapping[str, Row], {"a": f32(2)}, {1: f32(2)}, StructureError, " (a key)"),
    (State, State(f32(2)), State(f32(2, 1)), ShapeError, "/qpos"),
    (State, State(f32(2)), State(f32(2), 3), StructureError, "/name"),
    (Pair, Pair(f32(2), f32(2)), Pair(f32(2), f32(3)), ShapeError, "/second"),
    (Pair, Pair(f32(2), f32(2)), (f32(2), f32(2)), StructureError, ""),
    (Box[Row], Box(f32(2)), Box(f32()), ShapeError, "/content"),
    (RowBox, RowBox(f32(2)), RowBox(f32()), ShapeError, "/content"),
    (Optional[Row], None, f32(), ShapeError, ""),  # noqa: UP045
    (Row | None, f32(2), 1.5, StructureError, ""),
    (Obs | State, State(f32(2)), obs(rgb=f32(3, 4, 5)), DTypeError, "/rgb"),
    (Agent | Obs, obs(), obs(rgb=u8(1)), ShapeError, "/rgb"),
    (
        Tree,
        {"value": f32(1), "children": [{"value": f32(1), "children": []}]},
        {"value": f32(1), "children": [{"value": f32(2), "children": []}]},
        ShapeError,
        "/children/0/value",
    ),
    (Annotated[dict, SCHEMA], item(), item(pair=(f32(2), f32(3))), ShapeError, "/pair/1"),
    (Annotated[dict, SCHEMA], item(), item(more=1), StructureError, "/more"),
    (Annotated[dict, SCHEMA, "N"], batch(2), batch(2, rgb=u8(3, 3, 4, 5)), ShapeError, "/pair/0"),
    (Annotated[dict, SCHEMA, "N"], batch(2), item(), ShapeError, ""),
    (Annotated[dict, SCHEMA, "T 2"], batch(5, 2), batch(2, 5), ShapeError, ""),
    (Annotated[dict, SCHEMA, "*b"], item(), batch(2, rgb=u8(2, 4, 5, 3)), ShapeError, "/rgb"),
    (Annotated[list, SCHEMA, "N"], [item()] * 2, [item(), item(rgb=u8(1))], ShapeError, "/rgb"),
    (Annotated[list, SCHEMA, "2"], [item()] * 2, [item()] * 3, ShapeError, ""),
    (Annotated[Float32[Any, "N _"], Field("2", "float32")], f32(5, 2), f32(5, 3), ShapeError, ""),
    (Annotated[ArrayDict, SCHEMA], ArrayDict.zeros(SCHEMA, 2), batch(2), StructureError, ""),
    (Annotated[np.ndarray, spaces.Box(-1, 1, (2,))], f32(2), f32(3), ShapeError, ""),
    (
        Annotated[Mapping, SCHEMA],
        ArrayDict.zeros(SCHEMA),
        ArrayDict.zeros(SCHEMA, 2),
        ShapeError,
        "/rgb",
    ),
    (Annotated[int, Field((), "uint8")], 255, 256, DTypeError, ""),
    (
        Annotated[Any, Field("2", "float32")],
        torch.zeros(2),
        torch.zeros(2).to_sparse(),
        DTypeError,
        "",
    ),
    (
        Annotated[Any, Field("1", "float64")],
        np.ma.array([1.0]),
        np.ma.masked_all(1),
        DTypeError,
        "",
    ),
    (Annotated[Row, Is[lambda x: bool(x.sum() == 0)]], f32(2), f32(2) + 1, StructureError, ""),
    (Annotated[Tensor, On("cpu")], torch.zeros(1), torch.zeros(1, device="meta"), DeviceError, ""),
    (
        Annotated[dict, On("D")],
        {"a": f32(), "b": torch.zeros(1)},
        {"a": f32(), "b": torch.zeros(1, device="meta")},
        DeviceError,
        "/b",
    ),
    (float, np.float32(1), np.True_, DTypeError, ""),
    (float, 0, False, DTypeError, ""),
    (float | None, 1, True, DTypeError, ""),
    (int, np.int64(1), np.float32(1), DTypeError, ""),
    (int, np.uint32(1), "1", StructureError, ""),
    (bool, np.True_, 1, DTypeError, ""),
    (None, None, 0, StructureError, ""),
    (SupportsFloat, np.float32(1), "1", StructureError, ""),
    (Literal["a", "b"], "a", "c", StructureError, ""),
    (list[int], [1] * 50, [1] * 49 + ["x"], StructureError, "/49"),
    (Callable[[int], int], abs, 3, StructureError, ""),
    (type[int], bool, str, StructureError, ""),
    (NDArray[np.float32], f32(2), np.zeros(2), DTypeError, ""),
    (NDArray[np.bool_], f32(2) > 0, f32(2), DTypeError, ""),
    (NDArray[np.floating], f32(2), u8(2), DTypeError, ""),
    (TypeAliasType("Rows", list[T], type_params=(T,))[Row], [f32(2)], [f32()], ShapeError, "/0"),
    (NewType("Qpos", Row), f32(2), f32(), ShapeError, ""),
    (TypeVar("Bounded", bound=Row), f32(2), f32(), ShapeError, ""),
]


@pytest.mark.parametrize(("hint", "good", "bad", "kind", "path"), CASES)
def test_a_fault_is_found_wherever_it_lies(hint, good, bad, kind, path):
    for function, root in ((taking(hint), "x"), (returning(hint), "result")):
        for _ in range(3):
            assert function(good) is (good if root == "result" else None)
        for _ in range(2):
            error = refusal(function, bad)
            assert (type(error), error.path) == (kind, root + path)
        assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_the_error_says_where_sizes_were_bound_and_how_to_transpose():
    class Arm:
        num_envs = 2

        @shape_checked
        def step(
            self, action: Float32[np.ndarray, "N 7"], image
        ) -> dict[str, UInt8[np.ndarray, "N C=3 H W"] | None]:
            return {"rgb": image}

        @shape_checked
        def reward(self, x) -> Float32[np.ndarray, "{self.num_envs}"]:
            return x

    assert str(refusal(Arm().step, f32(2, 7), u8(2, 4, 5, 3))) == (
        'Arm.step returned a bad value: result/rgb: expected shape "N C=3 H W", found (2, 4, 5, 3).'
        ' In "N C=3 H W", N=2 was bound by action. It is channels-last: use .transpose(0, 3, 1, 2).'
    )
    assert str(refusal(Arm().step, f32(7), None)).startswith("Arm.step got a bad argument: action:")
    error = refusal(Arm().reward, f32(2, 1))
    assert (error.expected, error.found) == ((2,), (2, 1))
    assert "{self.num_envs} is 2. Drop its last axis" in error.fix


def test_the_error_names_the_key_of_this_call_that_bound_a_size():
    @shape_checked
    def function(rows: dict[str, Row], size) -> Row:
        return f32(size)

    function({"first": f32(2)}, 2)
    assert "bound by rows/second" in refusal(function, {"second": f32(2)}, 3).fix


def test_every_faulty_field_is_reported_at_once_but_a_long_list_stays_short():
    error = refusal(taking(Obs), {"rgb": u8(1), "agent": {}})
    assert [each.path for each in error.errors] == ["x/rgb", "x/agent/qpos"]
    assert len(refusal(taking(list[Row]), [None] * 1000).errors) == 1
    assert "\x1b" not in str(refusal(taking(Agent), {"\x1b[2J": 1}))


def test_arguments_are_found_however_they_are_passed():
    @shape_checked
    def function(a: Row, /, b: Row, *rest: Row, c: Row = None, **more: Row) -> Row:
        return a

    two, three = f32(2), f32(3)
    assert function(two, two, two, c=two, a=two) is function(two, b=two) is two
    calls = {
        "b": ((two,), {"b": three}),
        "rest/1": ((two, two, two, three), {"c": two, "a": two}),
        "c": ((two, two, two), {"c": three, "a": two}),
        "more/a": ((two, two, two), {"c": two, "a": three}),
    }
    for path, (args, kwargs) in calls.items():
        assert refusal(function, *args, **kwargs).path == path
    with pytest.raises(TypeError, match=r"function\(\) missing"):
        function(two)
    assert refusal(taking(Row), x=f32()).path == "x"


def test_unpacked_keywords():
    @shape_checked
    def function(**parts: Unpack[Agent]):
        return len(parts)

    assert function(qpos=f32(2)) == 1
    assert refusal(function, qpos=f32(2), qvel=f32(1)).path == "parts/qvel"


def test_an_attribute_in_a_shape_is_read_on_every_call():
    @shape_checked
    def function(env, x: Float32[np.ndarray, "{env.size}*{k}"], k=2):
        return x

    env = type("Env", (), {"size": 3})
    for _ in range(3):
        function(env, f32(6))
    assert refusal(function, env, f32(6), k=3).expected == (9,)
    env.size = 4
    assert refusal(function, env, f32(6)).expected == (8,)
    assert "no attribute 'size'" in refusal(function, object(), f32(6)).found


def test_sizes_are_those_that_the_arguments_had_at_the_call():
    @shape_checked
    def function(rows: list[Row], size) -> Row:
        rows[0] = f32(size)
        return rows[0]

    function([f32(2)], 2)
    assert refusal(function, [f32(2)], 3).expected == (2,)


def test_a_schema_binds_its_batch_axes_across_the_call():
    @shape_checked(conform=True)
    def function(x: Annotated[dict, SCHEMA, "N"], y, k=1) -> Annotated[dict, SCHEMA, "N*{k}"]:
        return y

    for _ in range(3):
        function(batch(2), batch(2))
    assert "N=2 was bound by x" in refusal(function, batch(2), batch(3)).fix
    assert refusal(function, batch(2), batch(2), 2).expected == (4,)
    images = u8(2, 4, 5, 3)
    for given in (batch(2, rgb=images), [item(rgb=image) for image in images]):
        assert np.array_equal(function(batch(2), given)["rgb"], images.transpose(0, 3, 1, 2))
    assert 'schema, "N"]' in refusal(taking(Annotated[dict, SCHEMA]), batch(2)).fix


def test_an_operator_may_pass_its_turn():
    function = returning(bool)
    assert function(NotImplemented) is function(NotImplemented) is NotImplemented
    assert refusal(function, None).path == "result"


def test_an_option_that_fails_binds_nothing():
    @shape_checked
    def function(x: tuple[Row, int] | tuple[Any, str], y: Row):
        return y

    assert function((f32(2), "a"), f32(3)).shape == (3,)
    assert refusal(function, (f32(2), 1), f32(3)).path == "y"


def test_an_iterator_is_not_consumed():
    assert len(list(returning(Iterable[Row])(iter([f32(1), f32(1)])))) == 2


@pytest.mark.parametrize(
    ("hint", "message"),
    [
        ("Missing", "name 'Missing' is not defined"),
        (tuple[int, *tuple[Row, ...]], "nothing unpacked"),
        (3, "an annotation that can be checked"),
        (Float[np.ndarray, "?n"], "PyTree"),
        (Float[np.ndarray, "{x"], "Close its braces"),
        (Float[np.ndarray, "M+1"], "name 'M' is not defined"),
        (Annotated[Any, SCHEMA, "*a *b"], "one * or ... at most"),
        (Annotated[Row, On("cuda0")], 'On("cuda:0")'),
        (Annotated[Row, On("self.device")], "an argument"),
        (Annotated[Row, On("x.place")], "no attribute 'place'"),
        (Annotated[Row, On("cuda:99")], "a visible device"),
    ],
)
def test_an_annotation_that_cannot_be_checked_is_refused(hint, message):
    text = str(refusal(taking(hint), f32(2)))
    assert message in text
    assert text.startswith("function")


def test_only_a_field_of_another_package_may_go_unread_and_with_a_warning():
    fields = [("qpos", Row), ("sim", "Missing")]
    ours, theirs = (dataclasses.make_dataclass("Config", fields) for _ in range(2))
    ours.__module__, theirs.__module__ = __name__, "a_simulator"
    assert "Missing" in refusal(taking(ours), ours(f32(2), 1)).found
    with pytest.warns(UserWarning, match=r"not checked: \['sim'\]"):
        assert refusal(taking(theirs), theirs(f32(), 1)).path == "x/qpos"
    buffer = ReplayBuffer(4, obs=Field("2", "float32"), action=Field("", "int64"))
    buffer.add(f32(1, 2), [0], [0.0], f32(1, 2), [False], [False])
    taking(Annotated[Batch, On("cpu")], finite=True)(buffer.sample(2))


def test_bad_uses_of_the_decorator():
    for target, options in [(3, {}), (int, {}), (abs, {"conform": "yes"})]:
        with pytest.raises(TypeError):
            shape_checked(target, **options)
    with pytest.raises(DeviceError):
        On("cuda:-1")


def test_it_keeps_the_signature_and_can_be_turned_off(monkeypatch):
    def function(x: Row, *, y: int = 1) -> Row:
        """Text."""

    checked = shape_checked(function)
    assert (inspect.signature(checked), checked.__doc__) == (inspect.signature(function), "Text.")
    monkeypatch.setenv("OBSBUF_CHECK", "0")
    assert shape_checked(function) is shape_checked(conform=True)(function) is function


def test_devices_by_variable_attribute_and_argument():
    @shape_checked
    def act(owner, x: Annotated[Tensor, On("D")], y) -> Annotated[Tensor, On("D")]:
        return y

    @shape_checked
    def own(owner, x: Annotated[Tensor, On("owner.device")]):
        return x

    cpu, meta = torch.zeros(1), torch.zeros(1, device="meta")
    owner = type("Owner", (), {"device": "cpu"})
    for _ in range(3):
        act(owner, cpu, cpu), act(owner, meta, meta), own(owner, cpu), own(cpu, cpu)
    assert "D=meta was bound by x" in refusal(act, owner, meta, cpu).fix
    owner.device = torch.device("meta")
    assert "owner.device is meta" in refusal(own, owner, cpu).fix


def test_devices_of_modules_and_of_every_usual_container():
    cpu, meta = torch.zeros(1), torch.zeros(1, device="meta")
    split = torch.nn.Linear(1, 1)
    split.register_buffer("mean", meta)
    function = taking(Annotated[Any, On("D")])
    for good, bad in [
        (torch.nn.Linear(1, 1), split),
        (collections.deque([cpu, cpu]), collections.deque([cpu, meta])),
        ({cpu}, {cpu, meta}),
        ({"a": {"b": {"c": {"d": cpu}}}, "e": f32()}, {"a": {"b": {"c": {"d": meta}}}, "e": f32()}),
        (objects(cpu, None), objects(cpu, meta)),
        ([cpu], [cpu, *[meta] * 999]),
    ]:
        function(good), function(good)
        assert type(error := refusal(function, bad)) is DeviceError
        assert len(error.errors) <= 16


def test_conform_keeps_the_kind_of_a_container():
    class Options(dict):
        pass

    frames = collections.deque([np.zeros(2)], maxlen=4)
    result = returning(dict[str, collections.deque[Row]], conform=True)(Options(a=frames))
    assert (type(result), result["a"].maxlen, result["a"][0].dtype) == (Options, 4, np.float32)
    assert frames[0].dtype == np.float64
    assert type(returning(float | int, conform=True)(np.int64(1))) is int


def test_conform_converts_a_copy_and_passes_on_what_fits():
    function = returning(tuple[Obs, float, bool, list[State], Pair], conform=True)
    image, wide = u8(4, 5, 3), np.array([0.1, 0.2])
    given = obs(rgb=image, agent={"qpos": torch.from_numpy(wide)})
    for _ in range(3):
        result = function((given, np.float32(2), np.True_, [State(wide, "s")], Pair(f32(2), wide)))
        new, reward, flag, (state,), pair = result
        assert np.array_equal(new["rgb"], image.transpose(2, 0, 1))
        assert new["rgb"].flags.c_contiguous
        for row in (new["agent"]["qpos"], state.qpos, pair.second):
            assert row.tobytes() == wide.astype(np.float32).tobytes()
        assert (type(reward), reward, flag is True, state.name) == (float, 2, True, "s")
    assert given["rgb"] is image
    assert function(result) is result
    either = returning(bool | int, conform=True)
    assert [type(either(x)) for x in (np.int64(1), np.True_)] == [int, bool]


@pytest.mark.parametrize(
    ("hint", "value", "kind", "fix"),
    [
        (Image, np.full((3, 4, 5), 0.5), DTypeError, "scale of 0..1"),
        (Image, np.full((4, 5, 3), 300), DTypeError, "Clip"),
        (Image, u8(1, 4, 5), ShapeError, "nothing is reshaped"),
        (Image, u8(4, 5, 4), ShapeError, "To drop alpha"),
        (UInt8[np.ndarray, "3 4 5"], u8(4, 5, 3), ShapeError, "transpose(2, 0, 1)"),
        (UInt8[np.ndarray, "C=3 H W"], u8(3, 4, 3), ShapeError, "source="),
        (UInt8[np.ndarray, "C=3 H=3 W=3"] | None, u8(3, 3, 3), ShapeError, "source="),
        (Float[np.ndarray, "2"], u8(2), DTypeError, "Cast it"),
        (Float64[np.ndarray, "1"], np.array([2**53 + 1]), DTypeError, "wider"),
        (int, 1.5, DTypeError, "np.array(value).round()"),
        (Row, None, StructureError, "Pass an array"),
    ],
)
def test_conform_loses_and_guesses_nothing(hint, value, kind, fix):
    error = refusal(returning(hint, conform=True), value)
    assert (type(error), error.path) == (kind, "result")
    assert fix in error.fix


def test_conform_uses_bound_sizes_keeps_gradients_and_leaves_arguments_alone():
    @shape_checked(conform=True)
    def function(x: Float64[Tensor, "N H W C"]) -> Float32[Tensor, "N C H W"] | None:
        return x * 2

    x = torch.rand(2, 4, 5, 3, dtype=torch.float64, requires_grad=True)
    result = function(x)
    assert torch.equal(result, (x * 2).permute(0, 3, 1, 2).float())
    result.sum().backward()
    assert (x.grad == 2).all()
    assert refusal(function, x.float()).path == "x"
    assert torch.equal(returning(Tensor, conform=True)(f32(2)), torch.zeros(2))


def test_conform_follows_a_schema_even_where_the_shape_fits():
    square = Field("C=3 H=3 W=3", "uint8", source="H W C")
    function = returning(Annotated[np.ndarray, square], conform=True)
    for _ in range(3):
        assert np.array_equal(function(u8(3, 3, 3)), u8(3, 3, 3).transpose(2, 0, 1))
    SCHEMA.check(returning(Annotated[dict, SCHEMA], conform=True)(item(rgb=u8(4, 5, 3))))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    ("make", "path"),
    [
        (float, ""),
        (np.float16, ""),
        (lambda x: torch.tensor([0, x]).to_sparse(), ""),
        (lambda x: np.array([0, x], "float32"), ""),
        (lambda x: {"a": [torch.tensor([x]).bfloat16(), "text"]}, "/a/0"),
        (lambda x: collections.deque([1.0, x]), "/1"),
        (lambda x: objects(None, {"a": f32(1) + x}), "/1/a"),
        (lambda x: (u8(1), State(np.array([x], complex))), "/1/qpos"),
    ],
)
def test_finite_looks_at_every_value_on_every_call(make, path, bad):
    function = taking(Any, finite=True)
    for _ in range(3):
        function(make(1.0))
    error = refusal(function, make(bad))
    assert (type(error), error.path) == (DTypeError, "x" + path)
    assert str(abs(bad)) in error.found
    taking(Any)(make(bad))


def test_finite_checks_results_and_ends_on_a_value_that_holds_itself():
    @shape_checked(finite=True)
    def function(x) -> Row:
        return np.array([1, np.nan, np.nan], "float32")

    (loop := []).append(loop)
    assert refusal(function, loop).found == "nan at [1] and 1 more"
