"""`shape_checked` on dataclasses, Protocols, Literals, NumPy's own annotations and dict views."""
# ruff: noqa: F821

import enum
import inspect
import pickle
from collections.abc import ItemsView, KeysView, ValuesView
from dataclasses import KW_ONLY, InitVar, dataclass, field, replace
from typing import (
    Annotated,
    Any,
    ClassVar,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    Protocol,
    TypeVar,
    TypeVarTuple,
    runtime_checkable,
)

import cloudpickle
import gymnasium
import numpy as np
import pytest
import torch
import typing_extensions
from jaxtyping import Float32
from numpy.typing import NDArray

from obsbuf import DTypeError, On, ShapeError, StructureError, shape_checked
from tests.test_checked import Row, f32, refusal, returning, taking, u8

pytestmark = pytest.mark.core

T, Ts = TypeVar("T"), TypeVarTuple("Ts")
F32 = np.dtype[np.float32]
Three, Count = Literal[3], NewType("Count", int)


class Policy(Protocol):
    def act(self): ...


class Holder(Policy, Protocol[T]):
    content: T
    version: ClassVar[int]

    @property
    def costly(self): ...


@runtime_checkable
class HasRow(Protocol):
    content: Row


class Callback(typing_extensions.Protocol):
    def __call__(self, x): ...


class Heir(Holder[T]):
    pass


class Mine:
    version = 1

    def __init__(self, content=None, **more):
        vars(self).update(content=content, **more)

    def act(self):
        pass

    @property
    def costly(self):
        raise AssertionError("a property was read")


class Side(enum.IntEnum):
    LEFT = 0


class Frames(np.ndarray[tuple[int, Three], np.dtype[T]], Generic[T]):
    pass


@dataclass
class Lazy:
    first: Row = None
    later: Row = field(init=False, repr=False)


class Loose(NamedTuple):
    row: Row = None


@dataclass(eq=False)
class Node:
    row: Row
    links: "list[Node]"


def with_later(row):
    (lazy := Lazy(f32(2))).later = row
    return lazy


def linked(*rows):
    nodes = [Node(row, []) for row in rows]
    for node in nodes:
        node.links += nodes
    return nodes[0]


def shaped(*axes, dtype=F32):
    return np.ndarray[tuple[axes], dtype]


CASES = [
    (Policy, Mine(), object(), StructureError, ""),
    (Policy, Mine(), Mine(act=None), StructureError, "/act"),
    (Policy | None, Mine(), 3, StructureError, ""),
    (list[Policy], [Mine()] * 3, [Mine(), 3], StructureError, "/1"),
    (Holder[Row], Mine(f32(2)), Mine(f32()), ShapeError, "/content"),
    (Holder[Row], Mine(f32(2)), Mine(f32(2), version=""), StructureError, "/version"),
    (tuple[Row, HasRow], (f32(2), Mine(f32(2))), (f32(3), Mine(f32(2))), ShapeError, "/1/content"),
    (Callback, abs, Mine(), StructureError, ""),
    (Heir, Heir(), Mine(), StructureError, ""),
    (Heir[int], Heir(), Mine(), StructureError, ""),
    (Literal[0, 1], np.int64(1), np.int64(2), StructureError, ""),
    (Literal[0, 1], np.uint8(0), np.float32(0), StructureError, ""),
    (Literal[0, 1], Side.LEFT, np.True_, StructureError, ""),
    (Literal[0, 1], 1, np.array([1]), StructureError, ""),
    (Literal[True], np.True_, np.int64(1), StructureError, ""),
    (Literal["a", 1, None], np.str_("a"), np.str_("b"), StructureError, ""),
    (Literal[Side.LEFT] | None, Side.LEFT, 0, StructureError, ""),
    (complex, np.complex64(1), "1", StructureError, ""),
    (shaped(Three), f32(3), f32(4), ShapeError, ""),
    (shaped(Three), f32(3), np.zeros(3), DTypeError, ""),
    (shaped(), f32(), f32(1), ShapeError, ""),
    (shaped(int, T, Count), f32(1, 2, 3), f32(1, 2), ShapeError, ""),
    (shaped(int, Literal[3, 4]), f32(9, 4), f32(9, 5), ShapeError, ""),
    (shaped(Literal["N"], Literal[-1], 3), f32(1, 2, 3), f32(1, 2, 4), ShapeError, ""),
    (shaped(*tuple[int, ...], Three), f32(1, 2, 3), f32(3, 2), ShapeError, ""),
    (shaped(int, *Ts), f32(1, 2), f32(), ShapeError, ""),
    (shaped(int, ...), f32(1, 2), u8(2), DTypeError, ""),
    (np.ndarray[tuple[int] | tuple[int, int], Any], u8(1, 2), f32(), ShapeError, ""),
    (np.ndarray[tuple[int]], u8(1), f32(), ShapeError, ""),
    (np.ndarray[Any, Any], u8(1), [1], StructureError, ""),
    (np.ndarray[(3,), np.float32], f32(2), u8(3), DTypeError, ""),
    (np.ndarray[Any, np.dtypes.Float32DType], f32(2), u8(3), DTypeError, ""),
    (shaped(Three, dtype=np.dtype[np.floating[Any]]), f32(3), f32(2), ShapeError, ""),
    (Frames[np.uint8], u8(2, 3).view(Frames), u8(3, 2).view(Frames), ShapeError, ""),
    (NDArray[np.float32 | np.uint8], u8(1), np.zeros(1), DTypeError, ""),
    (NDArray[TypeVar("Whole", bound=np.integer)], u8(1), f32(1), DTypeError, ""),
    (NDArray[np.int64], np.zeros(1, np.longlong), u8(1), DTypeError, ""),
    (NDArray[np.str_], np.array(["text"]), np.array([b"text"]), DTypeError, ""),
    (NDArray[np.void], np.zeros(1, [("a", "u1")]), u8(1), DTypeError, ""),
    (NDArray[np.datetime64], np.zeros(1, "M8[s]"), np.zeros(1, "m8[s]"), DTypeError, ""),
    (NDArray[float], f32(1), u8(1), DTypeError, ""),
    (ValuesView[Row], {1: f32(2)}.values(), {1: f32(2), 2: f32(3)}.values(), ShapeError, "/1"),
    (ValuesView[Row], {}.values(), [f32(2)], StructureError, ""),
    (KeysView[int], {1: 0, 2: 0}.keys(), {1: 0, "2": 0}.keys(), StructureError, "/1"),
    (ItemsView[int, Row], {1: f32(2)}.items(), {1: f32(2), 2: f32(3)}.items(), ShapeError, "/1/1"),
    (Lazy, Lazy(), Lazy(f32()), ShapeError, "/first"),
    (Lazy, with_later(f32(2)), with_later(f32(3)), ShapeError, "/later"),
    (Loose, Loose(), Loose(f32()), ShapeError, "/row"),
    (Node, linked(*[f32(2)] * 20), linked(f32(2), f32(3)), ShapeError, "/links/0/links/1/row"),
]


@pytest.mark.parametrize(("hint", "good", "bad", "kind", "path"), CASES)
def test_what_fits_passes_and_what_does_not_is_refused(hint, good, bad, kind, path):
    for function, root in ((taking(hint), "x"), (returning(hint), "result")):
        for _ in range(3):
            assert function(good) is (good if root == "result" else None)
        error = refusal(function, bad)
        assert (type(error), error.path) == (kind, root + path)
    copy = pickle.loads(cloudpickle.dumps(function))
    assert copy(good) is good
    assert str(refusal(copy, bad)) == str(error)


def test_a_node_that_a_failed_option_has_met_binds_its_sizes_again():
    @shape_checked
    def function(x: tuple[Node, int] | tuple[Node, str], y: Row):
        pass

    assert refusal(function, (linked(f32(2)), ""), f32(3)).path == "y"


def test_numpys_annotation_conforms_and_leaves_an_envs_space_in_force():
    assert returning(shaped(Three), conform=True)(np.zeros(3)).dtype == np.float32
    assert returning(NDArray[np.int64], conform=True)(u8(1)).dtype == np.int64

    @shape_checked
    class Env(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 1, (3,))

        def reset(self, obs) -> tuple[shaped(int), dict]:
            return obs, {}

    Env().reset(f32(3))
    assert refusal(Env().reset, f32(4)).path == "obs"


def test_views_are_conformed_and_looked_into():
    wide = {"a": np.zeros(2)}
    (row,) = returning(ValuesView[Row], conform=True)(wide.values())
    ((key, other),) = returning(ItemsView[str, Row], conform=True)(wide.items())
    assert (key, row.dtype, other.dtype, wide["a"].dtype) == ("a", "f4", "f4", "f8")
    assert refusal(taking(Any, finite=True), {"a": np.nan}.values()).path == "x/0"
    meta = {"a": torch.zeros(1, device="meta")}
    assert refusal(taking(Annotated[Any, On("cpu")]), meta.items()).path == "x/0/1"


@shape_checked
@dataclass(frozen=True, slots=True)
class Step:
    reward: Row
    value: "Row"
    previous: "Step" = None
    _: KW_ONLY
    step: int = 1


def test_a_dataclass_is_checked_when_it_is_made():
    for size in (2, 3, 2):
        step = Step(f32(size), value=f32(size))
    error = refusal(Step, f32(2), f32(3))
    assert str(error).startswith("Step.__init__ got a bad argument: value: expected shape (2,)")
    assert refusal(replace, step, value=f32(3)).path == "value"
    assert refusal(Step, f32(2), f32(2), step="1").path == "step"
    assert refusal(Step, f32(2), f32(2), 5).path == "previous"
    assert list(inspect.signature(Step).parameters) == ["reward", "value", "previous", "step"]
    assert pickle.loads(pickle.dumps(step)).value.shape == (2,)
    for size in range(1, 1200):  # each has its own sizes, and the chain is not walked
        step = Step(f32(size), f32(size), step)


def test_defaults_and_what_post_init_leaves_are_checked_and_it_sees_the_axes():
    @shape_checked
    @dataclass
    class Rollout:
        reward: Row
        size: InitVar[int]
        seed: "InitVar[Row | None]" = None
        done: Row = field(default_factory=lambda: f32(2))
        value: Float32[np.ndarray, "N+1"] = field(init=False)

        def __post_init__(self, size, seed):
            assert not isinstance(f32(7), Row)
            self.value = f32(size)

    for kind in (Rollout, Rollout, pickle.loads(cloudpickle.dumps(Rollout))):
        kind(f32(2), 3), kind(f32(2), 3, None)
        assert "left a bad value: value: expected shape (3,)" in str(refusal(kind, f32(2), 2))
        assert refusal(kind, f32(3), 4).path == "done"
        assert refusal(kind, f32(2), 3.0).path == "size"
        assert refusal(kind, f32(2), 3, f32(3)).path == "seed"


def test_inherited_fields_own_inits_descriptors_and_methods():
    Pair = Float32[np.ndarray, "2"]

    class Rounded:
        def __get__(self, instance, owner):
            return 0 if instance is None else instance._count

        def __set__(self, instance, value):
            instance._count = round(value)

    @dataclass
    class Base(Generic[T]):
        content: T

    @shape_checked
    @dataclass
    class Stats(Base[Row]):
        pair: "Pair"
        count: Rounded = Rounded()  # noqa: RUF009

        def reset(self):
            self.count = 0

    @shape_checked
    @dataclass
    class Own:
        pair: Pair

        def __init__(self, size: int):
            self.pair = f32(size)

    Stats(f32(1), f32(2), 1.5).reset(), Own(2)
    assert refusal(Stats, f32(), f32(2)).path == "content"
    assert refusal(Stats, f32(1), f32(3)).path == refusal(Own, 3).path == "pair"
    assert refusal(Own, "2").path == "size"
    with pytest.raises(TypeError, match="above @dataclass"):
        shape_checked(type("Plain", (), {"__annotations__": {"pair": Pair}}))


def test_a_dataclass_is_conformed_in_place_and_may_be_finite():
    @shape_checked(conform=True, finite=True)
    @dataclass(frozen=True)
    class Sample:
        row: Row

    for _ in range(3):
        assert Sample(wide := np.ones(2)).row.dtype == np.float32
        assert Sample(row := f32(2)).row is row
    assert wide.dtype == np.float64
    assert refusal(Sample, f32(2) + np.nan).path == "row"
