"""`shape_checked`."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, TypeVar, overload

import gymnasium

from obsbuf._arguments import flag
from obsbuf._checked.calls import Annotations
from obsbuf._checked.envs import EnvMethod
from obsbuf._checked.generics import type_parameters
from obsbuf._checked.stand_in import wrapped
from obsbuf._errors import brief

_T = TypeVar("_T")
_ENVS = (gymnasium.Env, gymnasium.vector.VectorEnv)


@overload
def shape_checked(target: _T, /, *, conform: bool = False, finite: bool = False) -> _T: ...
@overload
def shape_checked(*, conform: bool = False, finite: bool = False) -> Callable[[_T], _T]: ...
def shape_checked(target: Any = ..., /, *, conform: bool = False, finite: bool = False) -> Any:
    """Check every call against the function's annotations, and raise a `ContractError` if it fails.

    On a class this checks `reset` and `step`, against the env's spaces where they have no
    annotations with shapes, and a dataclass's fields when it is constructed.
    With `OBSBUF_CHECK=0` the target is returned as it is.

    Args:
        target: A function, a method of any kind, a property, or a class.
        conform: Cast, transpose and move the result to fit, by the rules of `Schema.conform`.
        finite: Refuse NaN and infinity in arguments and results.
    """
    conform, finite = flag("conform", conform), flag("finite", finite)
    if target is ...:
        return functools.partial(shape_checked, conform=conform, finite=finite)
    if not is_enabled():
        return target
    if isinstance(target, type):
        return _checked_class(target, conform, finite)
    return _checked(target, conform, finite)


def is_enabled() -> bool:
    return os.environ.get("OBSBUF_CHECK") != "0"


def _checked(target: Any, conform: bool, finite: bool, owner: type | None = None) -> Any:
    if isinstance(target, classmethod | staticmethod):
        return type(target)(_checked(target.__func__, conform, finite))
    if isinstance(target, property):
        parts = (f and _checked(f, conform, finite) for f in (target.fget, target.fset))
        return property(*parts, target.fdel, target.__doc__)  # type: ignore[call-arg]
    if not callable(target):
        raise TypeError(f"shape_checked: expected a function or a class, found {brief(target)}.")
    return wrapped(target, Annotations(target, _local_names(target, owner), conform, finite))


def _checked_class(kind: type, conform: bool, finite: bool) -> type:
    fields = getattr(kind, "__dataclass_fields__", ())
    methods = {
        name: inspect.getattr_static(kind, name, None)
        for name in ("reset", "step")
        if name not in fields
    }
    init = inspect.getattr_static(kind, "__init__")
    is_record = dataclasses.is_dataclass(kind) and not issubclass(kind, _ENVS)
    if is_record and inspect.isfunction(init):
        annotations = Annotations(init, _local_names(init, kind), conform, finite, record=kind)
        kind.__init__ = wrapped(init, annotations)  # type: ignore[misc]
    elif not any(methods.values()):
        found = f"{kind.__name__} has no `reset` or `step`, and no dataclass's `__init__`"
        fix = "Decorate the methods to check instead, or put it above @dataclass."
        raise TypeError(f"shape_checked: {found}. {fix}")
    is_annotated = any(
        getattr(method, "__annotate__", None) or getattr(method, "__annotations__", None)
        for method in methods.values()  # from Python 3.14, the second would evaluate them too early
    )
    is_env = not is_record or all(map(methods.get, ("reset", "step")))
    # Old Gym's envs, and others without a base, have spaces too.
    has_spaces = issubclass(kind, _ENVS) or (is_env and not is_annotated)
    for name, method in methods.items():
        # Gymnasium's own `reset` only seeds, and returns nothing to whoever calls it by `super`.
        if method is None or any(method is vars(base)[name] for base in _ENVS):
            continue
        owner = next(base for base in kind.__mro__ if name in vars(base))
        if inspect.isfunction(method) and has_spaces:
            annotations = Annotations(method, _local_names(method, owner), conform, False)
            spaces = EnvMethod(kind, name, annotations, conform, finite)
            checked = wrapped(wrapped(method, annotations), spaces)
        else:
            checked = _checked(method, conform, finite, owner)
        setattr(kind, name, checked)
    return kind


def _local_names(function: Any, owner: type | None) -> dict[str, Any]:
    """The names in the functions and classes around a definition, for annotations that are text."""
    names = type_parameters(owner)
    function, frame = inspect.unwrap(function), inspect.currentframe()
    while frame:
        if frame.f_globals is getattr(function, "__globals__", None) and (
            function.__qualname__.startswith(f"{frame.f_code.co_qualname}.")
        ):
            generics = {each.__name__: each for each in frame.f_locals.get("__type_params__", ())}
            names = {**generics, **frame.f_locals, **names}
        frame = frame.f_back
    return names
