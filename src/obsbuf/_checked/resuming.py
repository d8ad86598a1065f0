"""Coroutines, generators and context managers, whose bodies run after the call has returned.

Each is resumed with its own call's bindings, which whoever resumes it never sees.
"""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from obsbuf._checked.memos import Context

_MANAGERS = (contextlib._GeneratorContextManager, contextlib._AsyncGeneratorContextManager)

# Makes a context for one run of a body, and what checks a value that the body gives.
Start = Callable[[], tuple[Context, Callable[[Any], Any]]]


async def finished(coroutine: Any, context: Context, check: Callable[[Any], Any]) -> Any:
    __tracebackhide__ = True
    if not inspect.iscoroutine(coroutine):  # such as a future, from a function marked as async
        return check(await coroutine)
    return check(await _awaited(coroutine, context))


def followed(result: Any, start: Start, code: Any) -> Any:
    """A generator or its context manager, made to run in a context; anything else as it is.

    Items are checked only if the generator runs `code`: a decorator's own may yield other things.
    """
    if hasattr(result, "func") and isinstance(result, _MANAGERS):  # one that is not entered yet
        manager: Any = result
        manager.gen = followed(manager.gen, start, code)
        manager.func = functools.partial(_made_again, manager.func, start, code)
        return manager
    is_async = inspect.isasyncgen(result)
    if not (is_async or inspect.isgenerator(result)) or inspect.isawaitable(result):
        return result
    if not is_async and inspect.getgeneratorstate(result) != inspect.GEN_CREATED:
        return result  # a decorator has primed it, and a new one could not be sent a value
    context, check = start()
    if (result.ag_code if is_async else result.gi_code) is not code:
        check = functools.partial(_unchecked, context)
    outer: Any = (_async_items if is_async else _items)(result, context, check)
    outer.__name__, outer.__qualname__ = result.__name__, result.__qualname__
    return outer


def _made_again(make: Any, start: Start, code: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A context manager that decorates a function makes a new generator for each call."""
    return followed(make(*args, **kwargs), start, code)


def _unchecked(context: Context, item: Any) -> Any:
    context.take()
    return item


def _items(inner: Any, context: Context, check: Any = None) -> Generator[Any, Any, Any]:
    """Passes on all that goes in and out. Values wait in `held`, to be let go as they leave."""
    __tracebackhide__ = True
    resume = inner.send
    held: list[Any] = [None]
    while True:
        try:
            held.append(context.run(resume, held.pop()))
        except StopIteration as stop:
            return stop.value
        if check:
            try:
                held.append(check(held.pop()))
            except BaseException:
                context.run(inner.close)  # thrown into it, the error could be swallowed
                raise
        try:
            held.append((yield held.pop()))
            resume = inner.send
        except BaseException as error:
            held.append(error)
            resume = inner.throw


@types.coroutine
def _awaited(awaitable: Any, context: Context) -> Generator[Any, Any, Any]:
    __tracebackhide__ = True
    return (yield from _items(awaitable, context))


async def _async_items(inner: Any, context: Context, check: Any) -> AsyncGenerator[Any, Any]:
    __tracebackhide__ = True
    # The event loop must not learn of `inner`, or at shutdown it would close both at once.
    hooks = sys.get_asyncgen_hooks()
    try:
        sys.set_asyncgen_hooks(None, lambda _: None)
        held = [inner.asend(None)]
    finally:
        sys.set_asyncgen_hooks(*hooks)
    while True:
        try:
            held.append(await _awaited(held.pop(), context))
        except StopAsyncIteration:
            return
        try:
            held.append(check(held.pop()))
        except BaseException:
            await _awaited(inner.aclose(), context)
            raise
        try:
            held.append(inner.asend((yield held.pop())))
        except BaseException as error:
            held.append(inner.athrow(error))
