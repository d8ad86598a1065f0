"""jaxtyping's own checks inside a checked call, and bodies that are suspended and resumed."""

import asyncio
import contextlib
import functools
import gc
import inspect
import pickle
import sys
import threading
import weakref
from collections.abc import AsyncIterator, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import cloudpickle
import jaxtyping
import numpy as np
import pytest
from beartype import beartype
from beartype.vale import Is
from jaxtyping import Float32, jaxtyped

from obsbuf import ShapeError, shape_checked
from obsbuf._checked import memos
from tests.test_checked import SCHEMA, Row, batch, f32, refusal, taking

pytestmark = pytest.mark.core

Other = Float32[np.ndarray, "M"]
BOTH = pytest.mark.parametrize("checked", [shape_checked, jaxtyped(typechecker=beartype)])


def seen():
    """The size that jaxtyping holds N to, or None if it is free."""
    sizes = [size for size in range(1, 7) if isinstance(f32(size), Row)]
    return sizes[0] if len(sizes) == 1 else None


@pytest.fixture(autouse=True)
def _nothing_is_left_on_the_stack():
    yield
    assert not memos.storage().memo_stack


@BOTH
def test_the_body_sees_axes_and_arguments(checked, capsys):
    @checked
    def function(x: Float32[np.ndarray, "*b N C=3"], k=2):
        jaxtyping.print_bindings()
        sized = Float32[np.ndarray, "*b N+{k}"]
        return [size for size in range(9) if isinstance(f32(*x.shape[:-2], size), sized)]

    for size in (2, 3, 2):
        assert function(f32(size + 1, size, 3)) == [size + 2]
        assert capsys.readouterr().out.splitlines()[1:] == [f"N={size}", f"b=({size + 1},)"]
    assert function(f32(2, 3), k=3) == [5]


@BOTH
def test_what_the_body_binds_holds_for_the_result_and_for_that_call_only(checked):
    @checked
    def function(x: Row, inner, result) -> Other:
        assert not isinstance(f32(inner + 1, 9), Float32[np.ndarray, "M N"])  # binds nothing
        assert not inner or isinstance(f32(inner), Other)
        return f32(result)

    for size in (1, 2, 3):
        function(f32(2), 0, size), function(f32(2), size, size)
        with pytest.raises((ShapeError, jaxtyping.TypeCheckError)):
            function(f32(2), size, size + 1)


@BOTH
def test_nested_calls_have_their_own_axes_even_if_they_raise(checked):
    @shape_checked
    def inner(x: Row, error=None):
        assert seen() == len(x)
        if error:
            raise error

    @checked
    def outer(x: Row):
        inner(f32(3))
        for error in (OSError, KeyboardInterrupt):
            with pytest.raises(error):
                inner(f32(4), error)
        refusal(inner, f32())
        assert jaxtyped(typechecker=None)(lambda: isinstance(f32(5), Row))()
        assert shape_checked(lambda: isinstance(f32(5), Row))()
        return seen()

    assert [outer(f32(size)) for size in (1, 2, 1)] == [1, 2, 1]
    assert seen() is None


def test_threads_see_their_own_axes():
    @shape_checked
    def function(x: Annotated[dict, SCHEMA, "N"]):
        together.wait(30)
        size = seen()
        together.wait(30)
        return size

    together = threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(function, map(batch, [1, 2, 3, 4, 5, 6]))) == [1, 2, 3, 4, 5, 6]


def test_a_validator_shares_the_axes_of_its_own_call_and_of_no_other():
    @shape_checked
    def inner(x: Row, y: Annotated[Any, Is[lambda y: isinstance(y, Row)]]):
        pass

    @shape_checked
    def outer(size):
        inner(f32(size), f32(size))
        return isinstance(f32(size + 1), Row)

    assert all(map(outer, (2, 2, 3)))
    assert "N=2 was bound by x" in refusal(inner, f32(2), f32(3)).fix


def test_pytrees_share_axes_and_structures():
    pytest.importorskip("jax")
    Tree = jaxtyping.PyTree[Row, "T"]

    @shape_checked
    def function(x: Tree, y: Row, result) -> Tree:
        assert not isinstance([y], Tree)
        return result

    tree = {"a": f32(2), "b": f32(2)}
    for _ in range(3):
        function(tree, f32(2), tree)
    assert refusal(function, tree | {"b": f32(3)}, f32(2), tree).path == "x"
    assert "N=2 was bound by x" in refusal(function, tree, f32(3), tree).fix
    assert refusal(function, tree, f32(2), {"a": f32(2)}).path == "result"
    assert refusal(function, tree, f32(2), dict.fromkeys(tree, f32(3))).path == "result"


def test_a_jaxtyping_that_keeps_its_bindings_elsewhere_gets_a_warning(monkeypatch):
    monkeypatch.delattr(jaxtyping._storage, "push_shape_memo")
    with pytest.warns(UserWarning, match="do not see a checked call's axes"):
        storage = memos.storage.__wrapped__()
    function = taking(Row)
    function.__globals__["contract__"].storage = storage
    function(f32(2))
    assert refusal(function, f32()).path == "x"


def test_interleaved_generators_see_their_own_axes_and_show_them_to_nobody():
    @shape_checked
    def sizes(x: Row):
        yield seen()
        with jaxtyped("context"):
            assert isinstance(f32(6), Row)
            yield seen()
        yield seen()

    @shape_checked
    def consume(x: Row):
        return [(*pair, seen()) for pair in zip(sizes(f32(1)), sizes(f32(2)), strict=True)]

    assert consume(f32(3)) == [(1, 2, 3), (6, 6, 3), (1, 2, 3)]
    generator = sizes(f32(4))
    assert (next(generator), seen(), generator.__name__) == (4, None, "sizes")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(list, generator).result() == [6, 4]


def test_each_item_is_checked_and_binds_its_own_further_axes():
    @shape_checked
    def batches(x: Row, *shapes) -> Iterator[Float32[np.ndarray, "M N"]]:
        try:
            for shape in shapes:
                assert isinstance(f32(shape[0]), Other)
                with contextlib.suppress(Exception):
                    yield f32(*shape)
        finally:
            ended.append(len(x))

    ended = []
    assert len(list(batches(f32(2), (4, 2), (4, 2), (1, 2)))) == 3
    error = refusal(list, batches(f32(3), (4, 3), (4, 2)))
    assert str(error).startswith("batches yielded a bad value: result: expected shape (4, 3)")
    assert ended == [2, 3]
    assert refusal(batches, f32()).path == "x"  # at the call, and not at the first item


def test_items_are_conformed_and_may_be_finite_even_in_a_pickle():
    def rows(*items) -> Iterator[Row]:
        yield from items

    def floats():
        yield np.inf

    conformed = pickle.loads(cloudpickle.dumps(shape_checked(rows, conform=True)))
    assert [row.dtype for row in conformed(np.zeros(2), np.zeros(2))] == [np.float32] * 2
    assert refusal(list, shape_checked(floats, finite=True)()).found == "inf"


def test_a_generator_still_takes_values_and_errors_and_keeps_no_item_alive():
    @shape_checked
    def echo(x: Row) -> Generator[Any, Any, int]:
        try:
            yield (yield f32(1))
        except OSError:
            assert sys.exc_info()[0] is OSError
        yield sys.exc_info()[0]
        return seen()

    generator = echo(f32(2))
    item = weakref.ref(next(generator))
    assert item() is None
    assert generator.send("sent") == "sent"
    assert generator.throw(OSError) is None
    with pytest.raises(StopIteration) as stop:
        next(generator)
    assert stop.value.value == 2
    next(generator := echo(x := f32(2)))
    argument = weakref.ref(x)
    del generator, x
    assert argument() is None


def test_another_decorator_may_change_prime_or_gather_the_items():
    def under(change):
        def rows(x: Row) -> Iterator[Row] | list[Row]:
            while (x := (yield x)) is not None:
                pass

        return shape_checked(functools.wraps(rows)(lambda x: change(rows(x))))

    assert list(under(lambda rows: (seen() for _ in rows))(f32(2))) == [2]
    assert len(under(lambda rows: (next(rows), rows)[1])(f32(2)).send(f32(2))) == 2
    assert refusal(under(lambda rows: [*rows, f32(3)]), f32(2)).path == "result/1"


def in_order(manager, is_outside):
    if is_outside:
        return lambda function: shape_checked(manager(function))
    return lambda function: manager(shape_checked(function))


@pytest.mark.parametrize("is_outside", [False, True])
@pytest.mark.parametrize("hint", [Iterator[Row], contextlib.AbstractContextManager[Row]])
def test_a_context_manager(is_outside, hint):
    @in_order(contextlib.contextmanager, is_outside)
    def manager(x: Row, size) -> hint:
        try:
            yield f32(size)
        except OSError:
            pass
        finally:
            ended.append(seen())

    ended = []
    for size in (2, 3):
        with manager(f32(size), size) as row:
            assert (len(row), seen()) == (size, None)
            raise OSError
    with pytest.raises(StopIteration), manager(f32(4), 4):
        raise StopIteration
    assert refusal(manager(f32(5), 1).__enter__).path == "result"
    assert refusal(manager, f32(), 1).path == "x"
    assert manager(f32(1), 1)(seen)() is None  # as a decorator
    assert refusal(manager(f32(6), 1)(seen)).path == "result"
    assert ended == [2, 3, 4, 5, 1, 6]


@pytest.mark.parametrize("is_outside", [False, True])
def test_an_async_context_manager(is_outside):
    @in_order(contextlib.asynccontextmanager, is_outside)
    async def manager(x: Row, size) -> AsyncIterator[Row]:
        await asyncio.sleep(0)
        try:
            yield f32(size)
        except OSError:
            pass
        finally:
            await asyncio.sleep(0)
            ended.append((len(x), seen()))

    async def use(given, size):
        async with manager(f32(given), size) as row:
            assert (len(row), seen()) == (size, None)
            if size == 2:
                raise OSError

    async def main():
        return await asyncio.gather(use(1, 1), use(2, 2), use(3, 4), return_exceptions=True)

    ended = []
    assert list(map(type, asyncio.run(main()))) == [type(None), type(None), ShapeError]
    assert sorted(ended) == [(1, 1), (2, 2), (3, 3)]


def test_an_abandoned_async_generator_is_closed_once():
    @shape_checked
    async def sizes(x: Row) -> AsyncIterator[int]:
        try:
            yield (yield seen())
        finally:
            await asyncio.sleep(0)
            ended.append(seen())

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, error: ended.append(error))
        kept.append(sizes(f32(2)))
        assert [await anext(kept[0]), await kept[0].asend(9)] == [2, 9]
        (cycle := [sizes(f32(3))]).append(cycle)
        await anext(cycle[0])
        del cycle
        gc.collect(1)
        for _ in range(5):
            await asyncio.sleep(0)

    kept, ended = [], []
    asyncio.run(main())
    assert sorted(ended) == [2, 3]


@pytest.mark.parametrize("is_hidden", [False, True])
def test_interleaved_coroutines_see_their_own_axes(is_hidden):
    async def body(x: Row, size, wait=0) -> Other:
        assert isinstance(f32(len(x) + 1), Other)
        try:
            await asyncio.sleep(wait)
        finally:
            ended.append((len(x), seen()))
        return f32(size)

    hidden = functools.wraps(body)(lambda *args: body(*args))
    function, ended = shape_checked(hidden if is_hidden else body), []
    assert inspect.iscoroutinefunction(function) != is_hidden

    async def main():
        calls = [(f32(1), 2), (f32(2), 2), (f32(3), 4, 60)]
        tasks = [asyncio.create_task(function(*args)) for args in calls]
        await asyncio.sleep(0)
        assert seen() is None
        tasks[-1].cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    assert list(map(type, asyncio.run(main()))) == [np.ndarray, ShapeError, asyncio.CancelledError]
    assert sorted(ended) == [(1, 1), (2, 2), (3, 3)]
