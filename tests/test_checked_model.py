"""`shape_checked` against jaxtyping, and its remembered verdicts against fresh ones."""
# ruff: noqa: F821

import gc
import re
import sys
import weakref
from collections.abc import ItemsView, Iterator, ValuesView
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import jaxtyping
import numpy as np
import pytest
import torch
from beartype import beartype
from beartype.vale import Is
from hypothesis import given, settings
from hypothesis import strategies as st
from jaxtyping import Float32

from obsbuf import ContractError, Field, On, shape_checked
from obsbuf._checked import tracing
from obsbuf._checked.verdicts import Check, Passed
from obsbuf._core import native
from tests.test_checked import SCHEMA, Row, batch, f32, item, refusal, returning, taking
from tests.test_checked_ordinary import Holder, Lazy, Mine, Node, Policy, linked, shaped, with_later

pytestmark = pytest.mark.core

SINGLE = ["a", "b", "#a", "#b", "_", "_a", "1", "2", "#2", "C=2", "n=a", "n=#a", "#n=b"]
SYMBOLIC = ["a+1", "#a*b", "min(a,b)", "{k}", "{k}-a", "#{k}", "#b-1"]
MANY = ["...", "*s", "*#s", "#*s", "*a", "*_"]
FAMILIES = [
    name
    for name in dir(jaxtyping)
    if name[0].isupper() and isinstance(getattr(vars(jaxtyping).get(name), "dtypes", 0), tuple)
] + ["Shaped"]


def passes(function, *args):
    try:
        function(*args)
    except (ContractError, jaxtyping.TypeCheckError, jaxtyping.AnnotationError):
        return False
    return True


@st.composite
def patterns(draw):
    words = draw(st.lists(st.sampled_from(SINGLE * 2 + SYMBOLIC), max_size=2))
    if many := draw(st.sampled_from([None, None, None, *MANY])):
        words.insert(draw(st.integers(0, len(words))), many)
    return words


@pytest.mark.slow
def test_shapes_get_the_verdict_of_jaxtyping():
    verdicts = []

    @settings(max_examples=100)
    @given(st.tuples(patterns(), patterns(), patterns()), st.integers(0, 2**32))
    def compare(words, seed):
        first, second, third = (Float32[np.ndarray, " ".join(each)] for each in words)

        def function(x: first, y: second, z, k=2) -> third:
            return z

        ours, theirs = shape_checked(function), jaxtyping.jaxtyped(typechecker=beartype)(function)
        rng = np.random.default_rng(seed)
        for _ in range(25):
            ranks = [
                len(w) + rng.integers(-1, 2) * (any(x in MANY for x in w) or rng.random() < 0.1)
                for w in words
            ]
            arrays = [f32(*rng.choice([0, 1, 1, 2, 2, 2, 2, 2, 3], max(rank, 0))) for rank in ranks]
            for k in (2, 3):
                verdicts.append(passes(theirs, *arrays, k))
                assert passes(ours, *arrays, k) == verdicts[-1], [a.shape for a in arrays]

    compare()
    assert 0.1 < np.mean(verdicts) < 0.9


def test_dtypes_get_the_verdict_of_jaxtyping():
    class Custom(jaxtyping.AbstractDtype):
        dtypes = ("uint8", re.compile("float.*"))

    struct = np.dtype([("a", "u1"), ("b", "f4")])
    values = [np.zeros(1, code) for code in [*"?bBhHiIlLqQefdgFDOV", ">f4", "U1", "M8[s]", struct]]
    names = ["bool", "uint8", "uint16", "int32", "int64", "half", "bfloat16", "float", "cfloat"]
    values += [torch.empty(1, dtype=getattr(torch, name)) for name in [*names, "float8_e5m2"]]
    families = [getattr(jaxtyping, name) for name in FAMILIES]
    assert len(families) > 25
    for family in [*families, Custom, jaxtyping.make_numpy_struct_dtype(struct, "Struct")]:
        for kind in (np.ndarray, torch.Tensor, Any):
            function = taking(hint := family[kind, "1"])
            for value in values * 2:
                assert passes(function, value) == isinstance(value, hint), (hint, value)


def _typed_dict(parts):
    return TypedDict("Parts", {"a": parts[0], "b": NotRequired[parts[1]]})


LEAVES = [
    (Row, [f32(1), f32(2)]),
    (Float32[np.ndarray, "#N 2"], [f32(1, 2), f32(2, 2)]),
    (Float32[np.ndarray, "*#s"], [f32(), f32(1), f32(2), f32(3)]),
    (Annotated[torch.Tensor, On("D")], [torch.zeros(1), torch.zeros(1, device="meta")]),
    (Literal[1], [1, np.int64(1), 2, np.int64(2), np.True_]),
    (Policy, [Mine(), Mine(), Mine(act=None), object()]),
    (Lazy, [Lazy(), with_later(f32(2)), with_later(f32(1))]),
    (Node, [linked(f32(1)), linked(f32(2), f32(2))]),
    (shaped(int, Literal[1, 2]), [f32(3, 1), f32(1, 2), f32(2, 3), np.zeros((1, 1))]),
    (Annotated[Any, Is[lambda x: isinstance(x, Row)]], [f32(1), f32(2)]),
    (Annotated[dict, On("D")], [{"a": f32(1)}, {"a": torch.zeros(1, device="meta")}]),
    (Annotated[Any, SCHEMA, "#N"], [batch(1), batch(2), batch(3), [item()], [item()] * 2]),
    (int, [1, np.int64(1)]),
    (float, [1.0, 1, np.float32(1), True]),
    (None, [None]),
]
HINTS = st.recursive(
    st.sampled_from(LEAVES).map(lambda leaf: (leaf[0], "leaf", leaf[1])),
    lambda inner: st.one_of(
        inner.map(lambda p: (list[p[0]], "list", [p])),
        inner.map(lambda p: (ValuesView[p[0]], "values", [p])),
        inner.map(lambda p: (ItemsView[int, p[0]], "items", [p])),
        inner.map(lambda p: (Holder[p[0]], "protocol", [p])),
        inner.map(lambda p: (dict[str, p[0]], "dict", [p, p])),
        st.tuples(inner, inner).map(lambda p: (tuple[p[0][0], p[1][0]], "tuple", p)),
        st.tuples(inner, inner).map(lambda p: (_typed_dict([p[0][0], p[1][0]]), "dict", p)),
        st.tuples(inner, inner).map(lambda p: (Annotated[p[0][0], ""] | p[1][0], "union", p)),
    ),
    max_leaves=4,
)


def _value(rng, node):
    """Mostly right, and otherwise nearly so."""
    _, kind, parts = node
    if rng.random() < 0.04:
        kind, parts = "leaf", [*LEAVES[rng.integers(len(LEAVES))][1], [], {}]
    if kind in ("leaf", "union"):
        chosen = parts[rng.integers(len(parts))]
        return chosen if kind == "leaf" else _value(rng, chosen)
    if kind == "protocol":
        return Mine(_value(rng, parts[0]))
    if kind in ("list", "values", "items"):
        values = [_value(rng, parts[0]) for _ in range(rng.integers(6))]
        return values if kind == "list" else getattr(dict(enumerate(values)), kind)()
    values = [_value(rng, part) for part in parts if rng.random() < 0.9]
    keys = rng.choice(["ab", "ab", "ab", "ac"])
    return tuple(values) if kind == "tuple" else dict(zip(keys, values, strict=False))


def _checked(argument, result, form):
    """A function, a generator or a dataclass that takes two values, and its contract."""

    def function(x: argument, y) -> result:
        return y

    def generator(x: argument, y) -> Iterator[result]:
        yield y

    @dataclass
    class Record:
        x: argument
        y: Any
        z: result = field(init=False)

        def __post_init__(self):
            self.z = self.y

    checked = shape_checked([function, generator, Record][form])
    contract = (checked.__init__ if form == 2 else checked).__globals__["contract__"]
    return (lambda *values: list(checked(*values))) if form == 1 else checked, contract


def test_a_remembered_verdict_is_the_one_that_a_fresh_check_gives():
    verdicts = []

    @settings(max_examples=80)
    @given(HINTS, HINTS, st.sampled_from([0, 0, 1, 2]), st.integers(0, 2**32))
    def compare(argument, result, form, seed):
        (used, _), (fresh, contract) = (_checked(argument[0], result[0], form) for _ in range(2))
        rng = np.random.default_rng(seed)
        for _ in range(60):
            values = _value(rng, argument), _value(rng, result)
            contract.known = Passed({}, is_kept=False)
            verdicts.append(passes(fresh, *values))
            assert passes(used, *values) == verdicts[-1], values

    compare()
    assert 0.1 < np.mean(verdicts) < 0.9


@pytest.fixture
def slow_checks(monkeypatch):
    calls, run = [], Check.run
    monkeypatch.setattr(Check, "run", lambda *args: calls.append(1) or run(*args))
    return calls


def test_a_repeated_call_stays_in_the_core_whatever_the_length_of_its_lists(slow_checks):
    function = returning(tuple[list[Row], dict[str, Float32[torch.Tensor, "N"]] | None])
    for length in range(3, 300):
        function(([f32(2 + length % 2)] * length, {"a": torch.zeros(2 + length % 2)}))
    assert len(slow_checks) == 2  # the arguments once, and the result once


def _sized(text):
    return Float32[np.ndarray, text]


@pytest.mark.parametrize("conform", [False, True])
@pytest.mark.parametrize(
    ("argument", "given", "result", "made"),
    [
        (_sized("N 3"), lambda n: f32(n, 3), _sized("N _"), lambda n: f32(n, n + 5)),
        (_sized("T"), f32, _sized("T+1 {k}"), lambda n: f32(n + 1, 2)),
        (_sized("*b 3"), lambda n: f32(2, n, 3), _sized("*b"), lambda n: f32(2, n)),
        (_sized("#N"), f32, _sized("N C=3 H=4 W=5"), lambda n: f32(n, 3, 4, 5)),
        (_sized("N 3") | _sized("N 6"), lambda n: f32(n, 6), Row, f32),
        (tuple[Row, list[_sized("_")]], lambda n: (f32(n), [f32(n), f32(1), f32(2)]), Row, f32),
        (Annotated[dict, SCHEMA, "N"], batch, Float32[torch.Tensor, "N"], torch.zeros),
        (Row, f32, Annotated[dict, SCHEMA, "N _"], lambda n: batch(n, n % 3)),
    ],
)
def test_new_sizes_stay_in_the_core_and_are_still_compared(
    slow_checks, argument, given, result, made, conform
):
    @shape_checked(conform=conform)
    def function(x: argument, y, k=2) -> result:
        return y

    for size in range(2, 40):
        function(given(size), made(size))
    assert len(slow_checks) == 2
    error = refusal(function, given(50), made(2))
    assert re.search(r"(=50|=\(2, 50\)) was bound by x", error.fix)


def test_a_verdict_is_not_reused_where_it_rests_on_the_sizes_themselves():
    for text in ("C=3 H W", "C=3 ... H W"):
        image = returning(_sized(text), conform=True)
        image(f32(3, 4, 5)), image(f32(3, 4, 6))
        assert "source=" in refusal(image, f32(3, 4, 3)).fix

    @shape_checked
    def by_name(x: Row, y: _sized("{name}"), name):
        pass

    by_name(f32(2), f32(2), "N"), by_name(f32(2), f32(2), "N")
    assert refusal(by_name, f32(3), f32(2), "N").path == "y"

    @shape_checked
    def second_option(x: _sized("N 3") | _sized("_ N"), y) -> Row:
        return y

    for size in (4, 5, 4):
        second_option(f32(size, 7), f32(7))
        assert refusal(second_option, f32(size, 7), f32(size)).expected == (7,)


def test_names_past_those_that_the_core_holds_are_compared_too():
    hint = tuple[*(_sized(f"n{i}") for i in range(40))]

    @shape_checked
    def function(x: hint, y) -> hint:
        return y

    twos, other = (f32(2),) * 40, (*[f32(2)] * 39, f32(3))
    function(twos, twos), function(other, other)
    assert refusal(function, twos, other).path == refusal(function, other, twos).path == "result/39"


@st.composite
def sized_hints(draw):
    """An annotation, and the ranks of the arrays that come near it."""
    words = draw(st.lists(patterns() | st.just(["C=2", "H", "W"]), min_size=1, max_size=2))
    hints = [_sized(" ".join(each)) for each in words]
    if draw(st.integers(0, 3)) == 0 and words[0]:
        hints[0] = Annotated[np.ndarray, Field("2", "float32"), " ".join(words[0])]
        words[0] = [*words[0], "2"]
    return hints[0] | hints[-1], [len(each) for each in words]


def test_a_verdict_on_other_sizes_is_the_one_that_a_fresh_check_gives():
    passed = []

    def outcome(function, *args):
        try:
            return function(*args).shape
        except ContractError as error:
            return str(error)

    @settings(max_examples=60)
    @given(st.tuples(*[sized_hints()] * 3), st.booleans(), st.integers(0, 2**32))
    def compare(hints, conform, seed):
        def function(x: hints[0][0], y: hints[1][0], z, k=2) -> hints[2][0]:
            return z

        used, fresh = (shape_checked(function, conform=conform) for _ in range(2))
        rng = np.random.default_rng(seed)
        for _ in range(60):
            sizes = [rng.integers(4), rng.integers(4), 1, 2, 2]
            arrays = [f32(*rng.choice(sizes, rng.choice(ranks))) for _, ranks in hints]
            fresh.__globals__["contract__"].known = Passed({}, is_kept=False)
            expected = outcome(fresh, *arrays)
            assert outcome(used, *arrays) == expected, [a.shape for a in arrays]
            passed.append(isinstance(expected, tuple))

    compare()
    assert 0.1 < np.mean(passed) < 0.9


@pytest.mark.slow
def test_checks_in_the_body_get_the_verdicts_that_they_get_under_jaxtyped():
    results = []

    def outcome(function, *args):
        answers = []
        return passes(function, *args, answers), answers

    @settings(max_examples=40)
    @given(st.tuples(*[patterns()] * 4), st.integers(0, 2**32))
    def compare(words, seed):
        first, *inner, last = (_sized(" ".join(each)) for each in words)

        def function(x: first, y, z, result, answers, k=2) -> last:
            answers += map(isinstance, (y, z), inner)
            return result

        ours, theirs = shape_checked(function), jaxtyping.jaxtyped(typechecker=beartype)(function)
        rng = np.random.default_rng(seed)
        for _ in range(25):
            sizes = [rng.integers(4), rng.integers(4), 1, 2, 2]
            arrays = [f32(*rng.choice(sizes, len(each))) for each in words]
            results.append(outcome(theirs, *arrays))
            assert outcome(ours, *arrays) == results[-1], [a.shape for a in arrays]

    compare()
    assert 0.1 < np.mean([passed for passed, _ in results]) < 0.9
    assert 0.1 < np.mean([answer for _, answers in results for answer in answers]) < 0.9


def test_sizes_that_the_body_binds_stay_in_the_core_and_are_still_compared(slow_checks):
    @shape_checked
    def function(x: Row, y, z) -> _sized("*b N M"):
        assert isinstance(y, _sized("*b M"))
        return z

    for size in range(2, 40):
        function(f32(size), f32(size, size + 1), f32(size, size, size + 1))
    assert len(slow_checks) == 2
    assert "M=4 was bound by a check in" in refusal(function, f32(2), f32(3, 4), f32(3, 2, 5)).fix


def test_what_is_remembered_is_bounded():
    function = taking(Float32[np.ndarray, "N N*N"] | Row)
    for size in range(5000):
        function(np.broadcast_to(f32(), (size, size**2)))
    assert 0 < len(function.__globals__["contract__"].known) < 2000
    function = taking(list[Float32[np.ndarray, "..."] | Float32[torch.Tensor, "..."]])
    function([f32(1), torch.zeros(2)] * 12000)
    assert not function.__globals__["contract__"].known


def test_a_value_that_changes_while_it_is_checked_is_not_remembered_as_good():
    class Shifting:
        dtype, shapes = "float32", iter([(3,), (3,), (2,), (2,), (2,)])
        shape = property(lambda self: next(self.shapes, (2,)))

    function = taking(Float32[Any, "2"])
    function(value := Shifting())
    value.shapes = iter([(3,)] * 99)
    assert refusal(function, value).found == (3,)


def test_no_reference_is_kept_or_lost_on_any_path():
    class Odd:
        def __init__(self, shape):
            self.dtype, self._shape = "float32", shape

        @property
        def shape(self):
            if isinstance(self._shape, type):
                raise self._shape
            return self._shape

    class Obs(TypedDict):
        rows: list[Float32[Any, "_"]]
        named: dict[str, Row | Literal["x"]]

    @shape_checked
    def function(obs: Obs, k, *rest: Row) -> tuple[Float32[np.ndarray, "{k}"], Any]:
        assert k == 2 or isinstance(row, _sized("M"))
        return row, obs

    row, wrong, shape, key = f32(2), f32(2, 2), (1000,), "".join(["k", "ey"])
    many = [row, Odd(shape)] * 100  # more facts than fit on the stack
    lists = [
        [row] * 5,
        many,
        [*many, wrong],
        [*many, Odd([2])],
        [*many, Odd(OSError)],
        [*many, Odd(KeyboardInterrupt)],
    ]
    values = [{"rows": rows, "named": {key: row}} for rows in lists] + [{"rows": many}]
    watched = [row, wrong, shape, key, row.dtype, Odd, *lists, *values]

    def run():
        outcomes = []
        for value in values:
            for k in (2, 3):
                try:
                    outcomes.append(type(function(value, k, row)).__name__)
                except (ContractError, OSError, KeyboardInterrupt) as error:
                    outcomes.append(type(error).__name__)
        gc.collect()
        return outcomes, [sys.getrefcount(each) for each in watched]

    run(), run()
    before, blocks = run(), sys.getallocatedblocks()
    kinds = {"tuple", "ShapeError", "StructureError", "OSError", "KeyboardInterrupt"}
    assert set(before[0]) == kinds
    for _ in range(4):
        assert run() == before
    for _ in range(1000):
        function(values[0], 2), function(values[1], 2)
    assert sys.getallocatedblocks() - blocks < 500


def test_values_and_functions_are_freed():
    function, value = returning(list[Row]), f32(2)
    function([value]), function([value])
    watched = weakref.ref(value)
    del value
    assert watched() is None
    watched = weakref.ref(function.__globals__["contract__"])
    del function
    gc.collect()
    assert watched() is None


def test_a_container_may_change_under_the_walk():
    def empty(_):
        rows.clear()
        return True

    tracer = native.Tracer(
        tracing.item("a", tracing.each(tracing.every(tracing.call(empty), tracing.LENGTH)))
    )
    rows = {"a": [[1, 2], [3]]}
    assert [
        fact for fact in tracer.trace({}, (), {}, rows)[0] if fact is not True and fact > 0
    ] == [
        2,
        1,
    ]


def test_the_core_refuses_a_malformed_tracer_or_call():
    deep = tracing.NOTE
    for _ in range(600):
        deep = tracing.attribute("a", deep)
    for description in [
        None,
        (),
        (99, None, 0, ()),
        (tracing.Kind.IF, int, 0, ()),
        (0, 0, 0, (1,)),
        tracing.axes(tracing.NOTE, many=1),
        deep,
    ]:
        with pytest.raises((ValueError, TypeError)):
            native.Tracer(description)
    for arguments in [
        (),
        ([], (), {}, 1),
        ({}, [], {}, 1),
        ({}, (), None, 1),
        (({}, 1), (), {}, 1),
    ]:
        with pytest.raises(ValueError, match="expected"):
            native.Tracer(tracing.NOTE).find(*arguments)
