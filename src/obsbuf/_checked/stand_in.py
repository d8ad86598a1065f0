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
from obsbuf._checked.verdicts import Known, Passed
from obsbuf._checked.walk import Args, Kwargs
from obsbuf._core import native

# Its own names end in two underscores, to keep clear of the parameters.
_SOURCE = """
{prefix}def shape_checked({parameters}):
    if contract__.is_compiling():
        return {wait}function__({parameters})
    {gather}
    passed__ = contract__.arguments_tracer.find(contract__.known, args__, kwargs__, None)
    if passed__ is None:
        passed__ = contract__.check_arguments(args__, kwargs__)
    result__ = {wait}function__({parameters})
    if contract__.result_tracer.find(passed__, args__, kwargs__, result__) is None:
        return contract__.check_result(passed__, args__, kwargs__, result__)
    return result__
"""


class Contract:
    """What a wrapper asks before and after a call: first the tracers, and if they miss, Python.

    cloudpickle stores a wrapper's bytecode, and with it the names of these attributes.
    """

    def __init__(self) -> None:
        self.known = Passed({})
        self.arguments_tracer = self.result_tracer = native.Tracer(tracing.NOTHING)
        torch = sys.modules.get("torch")
        self.is_compiling = torch.compiler.is_dynamo_compiling if torch else _is_compiling

    def check_arguments(self, args: Args, kwargs: Kwargs) -> Known:
        raise NotImplementedError

    def check_result(self, known: Known, args: Args, kwargs: Kwargs, result: Any) -> Any:
        raise NotImplementedError


def wrapped(function: Any, contract: Contract) -> Any:
    parameters, gather = "*args__, **kwargs__", ""
    if _has_plain_parameters(function):
        code = function.__code__
        parameters = "".join(f"{name}, " for name in code.co_varnames[: code.co_argcount])
        gather = f"args__ = ({parameters})"
    prefix, wait = ("async ", "await ") if inspect.iscoroutinefunction(function) else ("", "")
    source = _SOURCE.format(parameters=parameters, gather=gather, prefix=prefix, wait=wait)
    names = {"function__": function, "contract__": contract, "kwargs__": {}}
    exec(compile(source, "<obsbuf>", "exec"), names)
    return functools.wraps(function)(names.pop("shape_checked"))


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
