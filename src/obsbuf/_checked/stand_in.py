"""The function that stands in for a checked one.

It is Python, so that it pickles, binds and compiles like the original. It is made from text since
passing on `*args` costs a sixth of the whole overhead, and since torch.compile gives up on a code
object that many functions share.
"""

import functools
import inspect
import sys
from typing import Any

from obsbuf._checked import tracing
from obsbuf._checked.memos import Context, Memos, storage
from obsbuf._checked.resuming import finished, followed
from obsbuf._checked.verdicts import Known, Passed
from obsbuf._checked.walk import Args, Kwargs
from obsbuf._core import native

# Its own names end in two underscores, to keep clear of the parameters.
_SOURCE = """
{prefix}def shape_checked({parameters}):
    if contract__.is_compiling():
        return {wait}function__({parameters})
    return {wait}contract__.{method}(function__, {args}, kwargs__)
"""
_SUSPENDS = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class Contract(native.Caller):
    """What a wrapper asks before and after a call: first the tracers, and if they miss, Python.

    cloudpickle stores a wrapper's bytecode, and with it the names of these attributes.
    """

    known: Passed
    _code: Any = None  # of a generator function, once it has been called

    def __init__(self) -> None:
        self.known, self.storage = Passed({}), storage()
        self.arguments_tracer = self.result_tracer = native.Tracer(tracing.NOTHING)
        torch = sys.modules.get("torch")
        self.is_compiling = torch.compiler.is_dynamo_compiling if torch else _is_compiling

    def check_arguments(self, args: Args, kwargs: Kwargs) -> Known:
        raise NotImplementedError

    def check_result(self, known: Known, args: Args, kwargs: Kwargs, result: Any) -> Any:
        raise NotImplementedError

    def check_item(self, known: Known, args: Args, kwargs: Kwargs, item: Any) -> Any:
        """For what a generator yields."""
        return item

    def memos(self, known: Known, args: Args, kwargs: Kwargs) -> Memos:
        """What jaxtyping's own checks see during the call."""
        return {}, {}, {}, {}

    def with_memos(self, known: Known, memos: Memos) -> Known:
        """Where the call stands, with what those checks have bound."""
        return known

    def call_async(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        __tracebackhide__ = True
        known = self._known(args, kwargs)
        context, check = self._start(self._result, known, args, kwargs)
        return finished(function(*args, **kwargs), context, check)

    def call_suspending(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """For a generator function, and for one or an async function under other decorators."""
        __tracebackhide__ = True
        known = self._known(args, kwargs)
        context, check = self._start(self._result, known, args, kwargs)
        result = context.run(function, *args, **kwargs)
        if inspect.iscoroutine(result):
            return finished(result, context, check)
        start = functools.partial(self._start, self.check_item, known, args, kwargs)
        self._code = self._code or innermost(function).__code__
        return followed(check(result), start, self._code)

    def _known(self, args: Args, kwargs: Kwargs) -> Known:
        __tracebackhide__ = True
        known: Known | None = self.arguments_tracer.find(self.known, args, kwargs, None)
        return self.check_arguments(args, kwargs) if known is None else known

    def _result(self, known: Known, args: Args, kwargs: Kwargs, result: Any) -> Any:
        __tracebackhide__ = True
        is_new = self.result_tracer.find(known, args, kwargs, result) is None
        return self.check_result(known, args, kwargs, result) if is_new else result

    def _start(self, check: Any, known: Known, args: Args, kwargs: Kwargs) -> tuple[Context, Any]:
        context = Context(functools.partial(self.memos, known, args, kwargs))

        def checked(value: Any) -> Any:
            __tracebackhide__ = True
            memos = context.take()
            return check(self.with_memos(known, memos) if memos else known, args, kwargs, value)

        return context, checked


def wrapped(function: Any, contract: Contract) -> Any:
    parameters, args = "*args__, **kwargs__", "args__"
    if _has_plain_parameters(function):
        code = function.__code__
        parameters = "".join(f"{name}, " for name in code.co_varnames[: code.co_argcount])
        args = f"({parameters})"
    prefix, wait, method = "", "", "call_suspending" if flags_of(function) & _SUSPENDS else "call"
    if inspect.iscoroutinefunction(function):
        prefix, wait, method = "async ", "await ", "call_async"
    source = _SOURCE.format(
        parameters=parameters, args=args, prefix=prefix, wait=wait, method=method
    )
    names = {"function__": function, "contract__": contract, "kwargs__": {}}
    exec(compile(source, "<obsbuf>", "exec"), names)
    return functools.wraps(function)(names.pop("shape_checked"))


def innermost(function: Any) -> Any:
    """The function that was written, under its decorators and partials or in a callable object."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return innermost(function.func)
    return function if hasattr(function, "__globals__") else inspect.unwrap(type(function).__call__)


def flags_of(function: Any) -> int:
    code = getattr(innermost(function), "__code__", None)
    return code.co_flags if code else 0


def _is_compiling() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def _has_plain_parameters(function: Any) -> bool:
    if not inspect.isfunction(function) or vars(function).keys() & {"__wrapped__", "__signature__"}:
        return False
    code = function.__code__
    gathers = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return not (
        function.__defaults__ or code.co_posonlyargcount or code.co_kwonlyargcount or gathers
    )
