"""Generic classes and aliases, and the forms of typing that came with Python 3.12 and 3.13."""

import collections
import sys
import types
from collections.abc import Iterable, Reversible, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Protocol, TypeGuard, TypeVar, TypeVarTuple, Unpack

import numpy as np
import pytest
from gymnasium import spaces
from jaxtyping import Float32
from numpy.typing import NDArray
from typing_extensions import ReadOnly, TypeAliasType, TypedDict, TypeIs

from obsbuf import ContractError
from tests.test_checked import Box, f32, refusal, returning, taking

Two = Float32[np.ndarray, "2"]
T, K, Ts = TypeVar("T"), TypeVar("K"), TypeVarTuple("Ts")
GOOD, BAD = f32(2), f32(3)


@dataclass
class Reused(Box[Two], Generic[T]):
    own: T


@dataclass
class Node(Generic[T]):
    value: T
    next: "Node[Two] | None" = None


@dataclass
class Growing(Generic[T]):
    next: "Growing[list[T]] | None"


class Frames(list[T]):
    pass


class Nested(list["Nested[T] | T"], Generic[T]):
    pass


class Named(dict[str, tuple[K, T]]):
    pass


class Unsaid(dict, Generic[K, T]):
    pass


class Window(Sequence[T]):
    def __init__(self, *frames):
        self._frames = frames

    def __len__(self):
        return len(self._frames)

    def __getitem__(self, index):
        return self._frames[index]


@dataclass
class Maybe(Generic[T]):
    value: T | None


class Swapped(dict[K, T], Generic[T, K]):
    pass


class Base(TypedDict, Generic[T]):
    a: ReadOnly[T]


class Child(Base[Two]):
    pass


class Grandchild(Child):
    pass


Last = TypeAliasType("Last", list[T], type_params=(Ts, T))
Row = TypeAliasType("Row", tuple[Unpack[Ts]], type_params=(Ts,))  # noqa: UP044
Typed = TypeAliasType("Typed", NDArray[T], type_params=(T,))


@pytest.mark.parametrize(
    ("hint", "make", "path"),
    [
        (Reused[int], lambda x: Reused(x, 1), "x/content"),
        (Node[int], lambda x: Node(1, Node(GOOD, Node(x))), "x/next/next/value"),
        (Frames[Two], lambda x: Frames([GOOD] * 99 + [x]), "x/99"),
        (Nested[Two], lambda x: Nested([GOOD, Nested([x])]), "x/1/0"),
        (Named[int, Two], lambda x: Named(a=(1, x)), "x/a/1"),
        (Unsaid[str, Two], lambda x: Unsaid(a=x), "x/a"),
        (Frames[tuple[T, Two]], lambda x: Frames([(1, x)]), "x/0/1"),
        (Window[Two], lambda x: Window(GOOD, x), "x/1"),
        (Maybe[Annotated[np.ndarray, spaces.Box(0, 1, (2,))]], Maybe, "x/value"),
        (Swapped[Two, str], lambda x: Swapped(a=x), "x/a"),
        (collections.UserList[Two], lambda x: collections.UserList([GOOD] * 99 + [x]), "x/99"),
        (Reversible[Two], lambda x: [GOOD, x], "x/1"),
        (Grandchild, lambda x: {"a": x}, "x/a"),
        (Last[int, str, Two], lambda x: [x], "x/0"),
        (Row[int, Two], lambda x: (1, x), "x/1"),
        (Typed[np.float32], lambda x: x if x is GOOD else x.astype("float64"), "x"),
    ],
)
def test_a_variable_means_what_its_own_class_was_given(hint, make, path):
    function = taking(hint)
    function(make(GOOD)), function(make(GOOD))
    assert refusal(function, make(BAD)).path == path


@dataclass
class Factory(Generic[T]):
    kind: type[T]


@pytest.mark.parametrize(
    ("argument", "good", "bad"),
    [
        (list[int], list, dict),
        (Two, np.ndarray, list),
        (int | None, bool, str),
        (Child, dict, {}),
    ],
)
def test_a_field_that_holds_a_class_takes_any_type_argument(argument, good, bad):
    function = taking(Factory[argument])
    function(Factory(good))
    assert refusal(function, Factory(bad)).path == "x/kind"


def test_an_iterable_protocol_asks_for_its_members_and_its_items():
    class Source(Iterable[T], Protocol[T]):
        def clear(self): ...

    function = taking(Source[Two])
    function([GOOD])
    assert refusal(function, [GOOD, BAD]).path == "x/1"
    assert refusal(function, (GOOD,)).found == "tuple without ['clear']"


def test_conforming_keeps_the_class_of_a_collection_or_refuses():
    for kind in (Frames, collections.UserList):
        result = returning(kind[Two], conform=True)(kind([np.zeros(2)]))
        assert (type(result), result[0].dtype) == (kind, np.float32)
    assert "rebuilt" in refusal(returning(Window[Two], conform=True), Window(np.zeros(2))).found


def test_finite_looks_into_a_user_list():
    assert refusal(returning(Any, finite=True), collections.UserList([np.nan])).path == "x/0"


def test_a_generic_that_grows_without_end_is_refused():
    assert refusal(taking(Growing[Two]), Growing(None)).found == "Growing"


@pytest.mark.parametrize("hint", [TypeGuard[int], TypeIs[int]])
def test_a_type_predicate_returns_a_bool(hint):
    assert returning(hint)(True) is True
    assert refusal(returning(hint), 1).expected == "bool"


PRELUDE = """
from dataclasses import dataclass
from typing import *
from obsbuf import shape_checked
from tests.test_checked import taking
T = TypeVar("T")  # which those in brackets hide
"""


def defined(source, version, monkeypatch):
    """The `f` of a module in syntax that older versions cannot parse."""
    if sys.version_info < version:
        pytest.skip("the syntax is newer than this Python")
    monkeypatch.setitem(sys.modules, "new_syntax", module := types.ModuleType("new_syntax"))
    module.Two = Two
    exec(PRELUDE + source, vars(module))
    return module.f


@pytest.mark.parametrize(
    ("version", "source"),
    [
        ((3, 12), "type A = Later | None\nf = taking(A)\nLater = Two"),
        ((3, 12), "type A[T] = T | list[A[T]]\nf = lambda x: taking(A[Two])([[x]])"),
        ((3, 12), "@shape_checked\ndef f[T: Two](x: 'T'): ..."),
        ((3, 12), "class C[T: Two]:\n @shape_checked\n def f(self, x: 'T'): ...\nf = C().f"),
        ((3, 12), "@shape_checked\nclass C[T: Two]:\n def step(self, x: 'T'): ...\nf = C().step"),
        (
            (3, 12),
            "class A[T](TypedDict): a: 'T'\nclass B(A[Two]): ...\nf = lambda x: taking(B)({'a':x})",
        ),
        ((3, 12), "type A[*Ts] = tuple[*Ts]\nf = lambda x: taking(A[int, Two])((1, x))"),
        ((3, 12), "class C[T](list[T]): ...\nf = lambda x: taking(C[Two])(C([x]))"),
        ((3, 13), "type A[T = Two] = list[T]\nf = lambda x: taking(A)([x])"),
        ((3, 13), "@dataclass\nclass C[T = Two]: a: T\nf = lambda x: taking(C)(C(x))"),
        ((3, 13), "class A(TypedDict): a: ReadOnly[Two]\nf = lambda x: taking(A)({'a': x})"),
    ],
)
def test_new_syntax_is_checked(version, source, monkeypatch):
    function = defined(source, version, monkeypatch)
    function(GOOD), function(GOOD)
    assert refusal(function, BAD).found == (3,)


@pytest.mark.parametrize(
    "source", ["type A = Missing\nf = taking(A)", "@shape_checked\ndef f[T: Missing](x: T): ..."]
)
def test_a_name_that_python_looks_up_late_must_resolve(source, monkeypatch):
    with pytest.raises(ContractError, match=r"an annotation that resolves.*Missing"):
        defined(source, (3, 12), monkeypatch)(GOOD)
