"""Reads annotations into rules."""

import collections.abc
import dataclasses
import sys
import types
import typing
import warnings
from collections.abc import Collection, Mapping
from typing import Any, get_args, get_origin

import numpy as np
from numpy.typing import NDArray

from obsbuf._checked.arrays import ArrayRule, SchemaRule, is_tensor_class
from obsbuf._checked.containers import Again, Entries, Fixed, Items, Keyed, Record
from obsbuf._checked.devices import On, Placed
from obsbuf._checked.plain import NUMBERS, AnyOf, Bearable, Instance, InTurn, Number, is_plain_class
from obsbuf._checked.walk import Rule
from obsbuf._contract.field import DTYPES, Field
from obsbuf._contract.inference import is_space
from obsbuf._contract.reading import Conformed
from obsbuf._contract.schema import Schema, as_schema
from obsbuf._errors import StructureError, brief, printable

_ANYTHING = (Any, object, typing.Self, typing.NoReturn, typing.Never)
_QUALIFIERS = ("Required", "NotRequired", "ReadOnly", "Final")
_COLLECTIONS = (
    *(list, set, frozenset, collections.deque),
    *(collections.abc.Iterable, Collection, collections.abc.Sequence),
    *(collections.abc.MutableSequence, collections.abc.Set, collections.abc.MutableSet),
)
Variables = Mapping[Any, Rule]  # what the parameters of a generic class stand for


class Reader:
    """Reads the annotations of one function, given its parameters and the names around it."""

    def __init__(
        self, parameters: Collection[str], module: dict[str, Any], local: dict[str, Any]
    ) -> None:
        self._parameters, self._module, self._local = parameters, module, local
        self._open: dict[Any, Again] = {}

    def read(self, annotation: Any) -> Rule:
        return self._rule(_resolved(annotation, self._module, self._local), {})

    def read_gathered(self, annotation: Any) -> tuple[Rule, bool]:
        """For `*args` and `**kwargs`: a rule, and whether it is for all of them at once."""
        hint = _resolved(annotation, self._module, self._local)
        if isinstance(hint, typing.ParamSpecArgs | typing.ParamSpecKwargs):
            return Rule(), True
        if getattr(get_origin(hint), "_name", None) == "Unpack":
            (hint,) = get_args(hint)
            return Rule() if isinstance(hint, typing.TypeVarTuple) else self._rule(hint, {}), True
        return self._rule(hint, {}), False

    def _rule(self, hint: Any, variables: Variables) -> Rule:
        origin, parts = get_origin(hint) or hint, get_args(hint)

        def rules(hints: Any) -> list[Rule]:
            return [self._rule(part, variables) for part in hints]

        if any(hint is anything for anything in _ANYTHING):
            return Rule()
        if hint is None:
            return Instance(type(None))
        if origin is typing.Annotated:
            return self._annotated(self._rule(parts[0], variables), parts[1:])
        if getattr(origin, "_name", None) in _QUALIFIERS:
            return rules(parts)[0] if parts else Rule()
        if origin in (typing.Union, types.UnionType):
            return AnyOf(rules(parts), _hint_name(hint))
        if isinstance(hint, typing.TypeVar):
            if hint in variables:
                return variables[hint]
            limit = hint.__bound__ or typing.Union[hint.__constraints__ or Any]  # noqa: UP007
            return self._rule(_resolved(limit, _names_of(hint), self._local), {})
        if isinstance(hint, typing.NewType):
            return self._rule(hint.__supertype__, variables)
        if isinstance(hint, type) and hasattr(hint, "dim_str"):
            return _array_rule(hint)
        if hint is np.ndarray or is_tensor_class(hint):
            return ArrayRule(hint, "...", None, "")
        if (
            (origin is np.ndarray or origin is NDArray)
            and parts
            and (dtype := _dtype_in(parts[-1]))
        ):
            return ArrayRule(np.ndarray, "...", (dtype,), "")
        if any(hint is number for number in NUMBERS):
            return Number(hint)
        if _is_alias(origin) or _is_record(origin):
            return self._named(origin, rules(parts))
        if origin is tuple and any(map(_is_unpacked, parts)):
            fix = "Give each place an annotation, or all of them one: tuple[X, ...]."
            raise StructureError("", "a tuple with nothing unpacked", brief(hint), fix)
        if origin is tuple and hasattr(hint, "__args__"):
            return Items(tuple, *rules(parts[:1])) if ... in parts else Fixed(rules(parts))
        if origin in _COLLECTIONS and parts:
            return Items(origin, *rules(parts))
        if isinstance(origin, type) and issubclass(origin, Mapping) and len(parts) == 2:
            return Entries(origin, *rules(parts))
        return Instance(hint) if is_plain_class(hint) else _bearable(hint)

    def _annotated(self, rule: Rule, extras: tuple[Any, ...]) -> Rule:
        has_axes = rule.gives_shapes or Conformed in getattr(rule.kinds, "__mro__", ())
        batch = next((x for x in extras if isinstance(x, str)), "..." if has_axes else "")
        declared = [x for x in extras if isinstance(x, Schema | Field) or is_space(x)]
        schemas = [SchemaRule(as_schema(x), batch) for x in declared]
        places = [Placed(x, self._parameters) for x in extras if isinstance(x, On)]
        validators = [
            Bearable(typing.Annotated[object, x])
            for x in extras
            if type(x).__module__.startswith("beartype.")
        ]
        return InTurn(*schemas, rule, *places, *validators)

    def _named(self, kind: Any, arguments: list[Rule]) -> Rule:
        """A class or an alias, either of which may refer to itself."""
        if kind in self._open:
            return self._open[kind]
        again = self._open[kind] = Again()
        variables = dict(zip(_variables(kind), arguments, strict=False))
        if _is_alias(kind):
            value = _resolved(kind.__value__, _names_of(kind), self._local)
            again.rule = self._rule(value, variables)
        else:
            again.rule = self._record(kind, variables)
        del self._open[kind]
        return again.rule

    def _record(self, kind: Any, variables: Variables) -> Rule:
        names = getattr(kind, "_fields", None) or getattr(kind, "__annotations__", ())
        if dataclasses.is_dataclass(kind):
            names = [field.name for field in dataclasses.fields(kind)]
        hints: dict[str, Any] = {}
        unread: list[str] = []
        variables = dict(variables)
        for base in kind.__mro__:
            for parent in vars(base).get("__orig_bases__", ()):  # as in class Obs(Pair[Image])
                for each in zip(_variables(get_origin(parent)), get_args(parent), strict=False):
                    variables[each[0]] = self._rule(each[1], variables)
        for base in reversed(kind.__mro__):
            generics = {each.__name__: each for each in getattr(base, "__type_params__", ())}
            near = self._local if "<locals>" in base.__qualname__ else {}
            # The function's own globals, which `exec` may have kept out of sys.modules.
            own = self._module if base.__module__ == self._module.get("__name__") else {}
            local = {**own, **near, **generics, base.__name__: base}
            for name, annotation in getattr(base, "__annotations__", {}).items():
                try:
                    if name in names:
                        hints[name] = _resolved(annotation, _names_of(base), local)
                except StructureError:
                    if _package(base.__module__) == _package(self._module.get("__name__", "")):
                        raise
                    hints[name] = Any  # its user cannot mend it
                    unread.append(name)
        if unread and _package(kind.__module__) != "obsbuf":
            text = f"obsbuf: {kind.__name__} has annotations that do not resolve"
            warnings.warn(f"{text}, so these fields are not checked: {unread}", stacklevel=1)
        rules = {name: self._rule(hint, variables) for name, hint in hints.items()}
        if not hasattr(kind, "__optional_keys__"):
            return Record(kind, rules)
        # With annotations that are text, the class itself has missed Required and NotRequired.
        marks = {name: _qualifiers(hint) for name, hint in hints.items()}
        optional = {name for name in kind.__optional_keys__ if "Required" not in marks[name]}
        optional |= {name for name in marks if "NotRequired" in marks[name]}
        return Keyed(rules, optional, kind.__name__)


def _resolved(annotation: Any, module: dict[str, Any], local: dict[str, Any]) -> Any:
    holder = type("holder", (), {"__annotations__": {"hint": annotation}})
    try:
        # With a dict of its own for the local names, a ForwardRef does not answer from its cache.
        return typing.get_type_hints(holder, module, dict(local), include_extras=True)["hint"]
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        fix = "Import or define that name outside `if TYPE_CHECKING`, or annotate with Any."
        raise StructureError("", "an annotation that resolves", brief(error), fix) from None


def _variables(kind: Any) -> tuple[Any, ...]:
    return getattr(kind, "__parameters__", ())


def _package(module: str) -> str:
    return module.partition(".")[0]


def _names_of(definition: Any) -> dict[str, Any]:
    return getattr(sys.modules.get(definition.__module__), "__dict__", {})


def _array_rule(hint: Any) -> Rule:
    """Reads only the attributes that jaxtyping's `AbstractArray` declares."""
    dtypes = hint.dtypes if isinstance(hint.dtypes, tuple) else None
    kinds = object if hint.array_type is Any else hint.array_type
    return ArrayRule(kinds, hint.dim_str, dtypes, hint.__name__.partition("[")[0])


def _dtype_in(hint: Any) -> str | None:
    """The name in `np.float32` or `np.dtype[np.float32]`, unless it is a family."""
    name = getattr((*get_args(hint), hint)[0], "__name__", "")
    return name if name.rstrip("_") in DTYPES else None


def _bearable(hint: Any) -> Rule:
    from beartype.door import is_bearable
    from beartype.roar import BeartypeException

    try:
        is_bearable(None, hint)
    except BeartypeException:
        fix = "Change it, or annotate with Any."
        raise StructureError("", "an annotation that can be checked", brief(hint), fix) from None
    return Bearable(hint)


def _is_alias(hint: object) -> bool:
    # NumPy's aliases, such as NDArray, have a meaning of their own to beartype.
    return type(hint).__name__ == "TypeAliasType" and not hint.__module__.startswith("numpy")


def _is_record(hint: object) -> bool:
    return isinstance(hint, type) and (
        hasattr(hint, "__optional_keys__")
        or dataclasses.is_dataclass(hint)
        or (issubclass(hint, tuple) and hasattr(hint, "_fields"))
    )


def _is_unpacked(hint: object) -> bool:
    return get_origin(hint) is typing.Unpack or getattr(hint, "__unpacked__", False) is True


def _qualifiers(hint: Any) -> list[str]:
    origin = get_origin(hint)
    name = getattr(origin, "_name", "")
    is_wrapped = origin is typing.Annotated or name in _QUALIFIERS
    return [name, *_qualifiers(get_args(hint)[0])] if is_wrapped else []


def _hint_name(hint: Any) -> str:
    if get_origin(hint) is typing.Annotated:
        return _hint_name(get_args(hint)[0])
    if get_origin(hint) in (typing.Union, types.UnionType):
        return " | ".join(map(_hint_name, get_args(hint)))
    name = hint.__name__ if isinstance(hint, type) else brief(hint)
    return "None" if hint is type(None) else printable(name)
