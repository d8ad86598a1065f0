"""What the type variables of a generic class or alias stand for."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, NewType, Protocol, TypeVarTuple, Unpack, get_args, get_origin

Variables = dict[Any, tuple[Any, ...]]  # a TypeVarTuple has any number of values, the others one


def class_of(hint: Any) -> Any:
    """The class or alias without its arguments."""
    return get_origin(hint) or hint


def variables_of(hint: Any) -> Variables:
    """For `Pair[Image]`, or for a bare `Pair`, whose variables have their defaults if any."""
    parameters, given = _parameters(class_of(hint)), get_args(hint)
    variables: Variables = {}
    for i, each in enumerate(parameters):
        count = len(given) - len(parameters[i + 1 :]) if isinstance(each, TypeVarTuple) else 1
        if given:
            variables[each], given = given[:count], given[count:]
        elif getattr(each, "has_default", bool)():
            variables[each] = (filled(each.__default__, variables),)
    return variables


def filled(hint: Any, variables: Variables) -> Any:
    """The hint with those variables replaced. A bare generic class keeps its own."""
    if get_origin(hint) is None:
        return next((values[0] for each, values in variables.items() if each is hint), hint)
    parameters = getattr(hint, "__parameters__", ())
    if not variables.keys() & parameters:
        return hint
    values: list[Any] = []
    for each in parameters:
        values += variables.get(each, each if isinstance(each, TypeVarTuple) else [each])
    return hint[tuple(map(_hashable, values))]


def ancestors(
    hint: Any, resolve: Callable[[Any, Any], Any] = lambda base, heir: base
) -> Iterator[Any]:
    """A class and then its bases, with their arguments: `Obs`, `Pair[Image]`, and so on."""
    yield hint
    kind, variables = class_of(hint), variables_of(hint)
    for base in _bases(kind):
        if isinstance(class_of(base), type) and class_of(base) not in (Generic, Protocol):
            yield from ancestors(filled(resolve(base, kind), variables), resolve)


def type_parameters(definition: Any) -> dict[str, Any]:
    """By name, those in the brackets of `class Pair[T]` or `def first[T]`."""
    return {each.__name__: each for each in getattr(definition, "__type_params__", ())}


def is_unpacked(hint: object) -> bool:
    return get_origin(hint) is Unpack or getattr(hint, "__unpacked__", False) is True


def _hashable(hint: Any) -> Any:
    """A union hashes its options, and `Annotated[..., space]` has no hash."""
    try:
        hash(get_origin(hint) and hint)
    except TypeError:
        return NewType("Annotated", hint)
    return hint


def _bases(kind: Any) -> Any:
    return vars(kind).get("__orig_bases__", kind.__bases__) if isinstance(kind, type) else ()


def _parameters(kind: Any) -> list[Any]:
    # An alias's `__parameters__` has its TypeVarTuple unpacked, and `class Rows(list[T])` has none.
    own = getattr(kind, "__type_params__", ()) or getattr(kind, "__parameters__", ())
    inherited = (each for base in _bases(kind) if get_args(base) for each in base.__parameters__)
    return list(dict.fromkeys(own or inherited))
