"""Reads annotations into rules."""

import abc
import collections.abc
import contextlib
import dataclasses
import enum
import inspect
import sys
import types
import typing
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, get_args, get_origin

import numpy as np
from numpy.typing import NDArray

from obsbuf._checked.arrays import ArrayRule, NumpyRule, SchemaRule, is_tensor_class
from obsbuf._checked.containers import Entries, Fixed, Items, Keyed, Members, Record, Recursion
from obsbuf._checked.devices import On, OnDevice
from obsbuf._checked.generics import (
    ancestors,
    class_of,
    filled,
    is_unpacked,
    type_parameters,
    variables_of,
)
from obsbuf._checked.numpy_hints import dtypes_in, shapes_in
from obsbuf._checked.plain import NUMBERS, AllOf, AnyOf, Bearable, Instance, Number, OneOf
from obsbuf._checked.walk import Rule
from obsbuf._contract.field import Field
from obsbuf._contract.inference import is_space
from obsbuf._contract.reading import Conformed
from obsbuf._contract.schema import Schema, as_schema
from obsbuf._errors import StructureError, brief, printable

_ANYTHING = (Any, object, typing.Self, typing.NoReturn, typing.Never, dataclasses.InitVar)
_QUALIFIERS = ("Required", "NotRequired", "ReadOnly", "Final", "ClassVar")
_PREDICATES = ("TypeGuard", "TypeIs")
_COLLECTIONS = (
    *(list, set, frozenset, collections.deque),
    *(collections.abc.Iterable, Collection, collections.abc.Sequence),
    *(collections.abc.MutableSequence, collections.abc.Set, collections.abc.MutableSet),
    *(collections.abc.Reversible, collections.UserList),
    *(collections.abc.KeysView, collections.abc.ValuesView),
)
_MANAGERS = (contextlib.AbstractContextManager, contextlib.AbstractAsyncContextManager)
_GENERATORS = (collections.abc.Generator, collections.abc.AsyncGenerator)
_YIELDING = (  # what a generator function may be annotated with
    *(*_GENERATORS, *_MANAGERS, collections.abc.Iterable, collections.abc.Iterator),
    *(collections.abc.AsyncIterable, collections.abc.AsyncIterator),
)
_OPAQUE = (  # whose arguments describe what cannot be seen without running them
    *(*_GENERATORS, *_MANAGERS, collections.abc.Iterator, collections.abc.AsyncIterator),
    *(collections.abc.Callable, collections.abc.Awaitable, collections.abc.Coroutine),
)
_METHODS = (types.MethodType, collections.abc.Callable)  # since asking an abstract class is slow
_MAX_NESTING = 16  # of a generic in itself, past which its arguments are taken to grow without end


class Reader:
    """Reads the annotations of one function, given its parameters and the names around it.

    If it is the `__init__` of a dataclass, `constructs` is that class. Other instances of it were
    checked when they were made, so fields that hold them are not looked into.
    """

    def __init__(
        self,
        parameters: Collection[str],
        module: dict[str, Any],
        local: dict[str, Any],
        constructs: type | None,
    ) -> None:
        self._parameters, self._module, self._local = parameters, module, local
        self._constructs = constructs
        self._open: list[tuple[Any, Recursion]] = []  # the classes and aliases being read

    def read(self, annotation: Any) -> Rule:
        return self._rule(_resolved(annotation, self._module, self._local))

    def read_gathered(self, annotation: Any) -> tuple[Rule, bool]:
        """For `*args` and `**kwargs`: a rule, and whether it is for all of them at once."""
        hint = _resolved(annotation, self._module, self._local)
        if isinstance(hint, typing.ParamSpecArgs | typing.ParamSpecKwargs):
            return Rule(), True
        if getattr(get_origin(hint), "_name", None) == "Unpack":
            (hint,) = get_args(hint)
            return Rule() if isinstance(hint, typing.TypeVarTuple) else self._rule(hint), True
        return self._rule(hint), False

    def read_fields(self, kind: Any) -> Rule:
        return self._record(kind, self._fields(kind))

    def read_field(self, kind: Any, name: str) -> Rule:
        """For the argument that a dataclass's `__init__` takes for a field or an `InitVar`."""
        return self._field(kind, name, self._fields(kind, [name]).get(name, Any))

    def read_generator(self, annotation: Any) -> Rule:
        """For a generator function's result, which `@contextmanager` may have wrapped."""
        rule = self.read(annotation)
        if not self._yielded(annotation):
            return rule
        return AnyOf([Instance(_GENERATORS + _MANAGERS), rule], "a generator")

    def read_yielded(self, annotation: Any) -> Rule:
        hints = self._yielded(annotation)
        return self._rule(hints[0]) if len(hints) == 1 else Rule()

    def _yielded(self, annotation: Any) -> list[Any]:
        options = self._options(_resolved(annotation, self._module, self._local))
        return [(*get_args(each), Any)[0] for each in options if class_of(each) in _YIELDING]

    def _options(self, hint: Any) -> list[Any]:
        """What a hint may stand for, through unions, aliases and type variables."""
        origin, parts = class_of(hint), get_args(hint)
        if origin in (typing.Union, types.UnionType):
            return [option for part in parts for option in self._options(part)]
        if origin is typing.Annotated:
            return self._options(parts[0])
        if isinstance(hint, typing.TypeVar):
            return self._options(self._limit(hint))
        if isinstance(hint, typing.NewType):
            return self._options(hint.__supertype__)
        return self._options(self._aliased(hint)) if _is_alias(origin) else [hint]

    def _limit(self, variable: Any) -> Any:
        with _resolving():
            limit = variable.__bound__ or typing.Union[variable.__constraints__ or Any]  # noqa: UP007
        return _resolved(limit, _names_of(variable), self._local)

    def _aliased(self, hint: Any) -> Any:
        kind = class_of(hint)
        with _resolving():
            value = _resolved(kind.__value__, _names_of(kind), self._local | type_parameters(kind))
            return filled(value, variables_of(hint))

    def _rule(self, hint: Any) -> Rule:
        origin, parts = class_of(hint), get_args(hint)
        rules = map(self._rule, parts)  # read only where they are needed
        if any(hint is anything for anything in _ANYTHING):
            return Rule()
        if hint is None:
            return Instance(type(None))
        if origin is typing.Annotated:
            return self._annotated(next(rules), parts[1:])
        if getattr(origin, "_name", None) in _QUALIFIERS:
            return next(rules, Rule())
        if getattr(origin, "_name", None) in _PREDICATES:
            return Number(bool)
        if origin in (typing.Union, types.UnionType):
            return AnyOf([*rules], _hint_name(hint))
        if isinstance(hint, typing.TypeVar):
            return self._rule(self._limit(hint))
        if isinstance(hint, typing.NewType):
            return self._rule(hint.__supertype__)
        if isinstance(hint, type) and hasattr(hint, "dim_str"):
            return _array_rule(hint)
        if hint is np.ndarray or is_tensor_class(hint):
            return ArrayRule(hint, "...", None, "")
        if parts and (origin is NDArray or np.ndarray in getattr(origin, "__mro__", ())):
            return self._ndarray(hint)
        if any(hint is number for number in NUMBERS):
            return Number(hint)
        if hint is complex:
            return Instance((complex, float, int, np.number))
        if origin is typing.Literal:
            return OneOf(parts)
        if isinstance(hint, dataclasses.InitVar):
            return self.read(hint.type)
        if _is_alias(origin) or _is_record(origin) or _is_structural(origin):
            return self._named(hint)
        if origin is tuple and any(map(is_unpacked, parts)):
            fix = "Give each place an annotation, or all of them one: tuple[X, ...]."
            raise StructureError("", "a tuple with nothing unpacked", brief(hint), fix)
        if origin is tuple and hasattr(hint, "__args__"):
            return Items(tuple, next(rules)) if ... in parts else Fixed([*rules])
        if origin is type and parts:
            return _class_rule(parts[0])
        if origin in _OPAQUE:
            return Instance(origin)
        if container := _container(hint):
            return container(origin, *rules)
        if parts and isinstance(origin, type) and issubclass(origin, collections.abc.Iterable):
            return self._named(hint)
        return Instance(hint) if _is_plain_class(hint) else _bearable(hint)

    def _annotated(self, rule: Rule, extras: tuple[Any, ...]) -> Rule:
        has_axes = rule.gives_shapes or Conformed in getattr(rule.kinds, "__mro__", ())
        batch = next((x for x in extras if isinstance(x, str)), "..." if has_axes else "")
        declared = [x for x in extras if isinstance(x, Schema | Field) or is_space(x)]
        schemas = [SchemaRule(as_schema(x), batch) for x in declared]
        places = [OnDevice(x, self._parameters) for x in extras if isinstance(x, On)]
        validators = [
            Bearable(typing.Annotated[object, x])
            for x in extras
            if type(x).__module__.startswith("beartype.")
        ]
        return AllOf(*schemas, rule, *places, *validators)

    def _ndarray(self, hint: Any) -> Rule:
        """`np.ndarray[shape, dtype]`, `NDArray[scalar]`, or a subclass with arguments."""
        kind, parts = class_of(hint), get_args(hint)
        if kind is NDArray:
            kind = np.ndarray
        elif variables_of(hint) and _package(kind.__module__) != "numpy":
            # Its arguments mean what its own base makes of them.
            bases = (each for each in ancestors(hint) if class_of(each).__module__ == "numpy")
            parts = get_args(next(bases)) or (Any,)
        dtypes, family = dtypes_in(parts[-1], self._options)
        shapes = shapes_in(parts[0], self._options)
        rules = [NumpyRule(kind, shape, dtypes, family) for shape in shapes]
        return rules[0] if len(rules) == 1 else AnyOf(rules, " | ".join(f'"{s}"' for s in shapes))

    def _named(self, hint: Any) -> Rule:
        """A class or an alias, either of which may refer to itself."""
        kind = class_of(hint)
        if kind is self._constructs:
            return Instance(kind)
        if outer := next((rule for other, rule in self._open if other == hint), None):
            return outer
        if sum(get_origin(other) is kind for other, _ in self._open) > _MAX_NESTING:
            fix = "Have it refer to itself with the same arguments, or with Any."
            raise StructureError("", "a generic that stops growing", kind.__name__, fix)
        self._open.append((hint, itself := Recursion()))
        if _is_alias(kind):
            itself.rule = self._rule(self._aliased(hint))
        elif _is_structural(kind):
            itself.rule = self._protocol(hint)
        elif _is_record(kind):
            itself.rule = self._record(kind, self._fields(hint))
        else:
            itself.rule = self._collection(hint, kind) or _bearable(hint)
        self._open.pop()
        return itself.rule

    def _collection(self, hint: Any, kinds: Any) -> Rule | None:
        """A class such as `Frames[Image]` holds what its base, such as `list[T]`, says."""

        def resolve(base: Any, heir: Any) -> Any:
            local = self._local | type_parameters(heir) | {heir.__name__: heir}
            return _resolved(base, _names_of(heir), local)

        parts = get_args(hint)
        container: Callable[..., Rule] = Entries if issubclass(kinds, Mapping) else Items
        said = parts if container is Entries and len(parts) == 2 else ()
        with contextlib.suppress(StructureError), _resolving():  # its names may be a package's
            bases = (base for base in ancestors(hint, resolve) if _container(base) is container)
            said = next(map(get_args, bases), said)
        return container(kinds, *map(self._rule, said)) if said else None

    def _fields(self, hint: Any, names: Collection[str] | None = None) -> dict[str, Any]:
        """The annotations of a record, or of `names`, each as in the class that declares it."""
        kind = class_of(hint)
        with _resolving():
            bases = {class_of(base): variables_of(base) for base in ancestors(hint)}
        if hasattr(kind, "__optional_keys__"):  # it has copies of its bases' annotations
            owners = {
                name: base
                for base in bases
                for name, annotation in getattr(base, "__annotations__", {}).items()
                if annotation == kind.__annotations__.get(name)
            }
        else:
            names = getattr(kind, "_fields", None) if names is None else names
            names = [f.name for f in dataclasses.fields(kind)] if names is None else names
            owners = {
                name: base
                for base in reversed(kind.__mro__)
                for name in getattr(base, "__annotations__", ())
                if name in names
            }
        hints, unread = {}, []
        for name, base in owners.items():
            near = self._local if "<locals>" in base.__qualname__ else {}
            # The function's own globals, which `exec` may have kept out of sys.modules.
            own = self._module if base.__module__ == self._module.get("__name__") else {}
            local = {**own, **near, **type_parameters(base), base.__name__: base}
            try:
                field = _resolved(base.__annotations__[name], _names_of(base), local)
                hints[name] = filled(field, bases.get(base, {}))
            except StructureError:
                # Another package's class cannot be mended, and `isinstance` would not read it.
                is_own = _package(base.__module__) == _package(self._module.get("__name__", ""))
                if is_own and not (_is_structural(kind) and kind._is_runtime_protocol):
                    raise
                hints[name] = Any
                unread.append(name)
        if unread and _package(kind.__module__) != "obsbuf":
            text = f"obsbuf: {kind.__name__} has annotations that do not resolve"
            warnings.warn(f"{text}, so these fields are not checked: {unread}", stacklevel=1)
        return hints

    def _field(self, kind: Any, name: str, hint: Any) -> Rule:
        """Of a dataclass or a NamedTuple. With a default of None, it may be None."""
        attribute = inspect.getattr_static(kind, name, None)
        if type(attribute) is class_of(hint) and hasattr(attribute, "__set__"):
            return Rule()  # the annotation is of the descriptor that keeps the value
        field = getattr(kind, "__dataclass_fields__", {}).get(name)
        default = field.default if field else kind._field_defaults.get(name, ...)
        rule = self._rule(hint)
        if default is not None or type(rule) is Rule or type(None) in get_args(hint):
            return rule
        return AnyOf([rule, Instance(type(None))], f"{_hint_name(hint)} | None")

    def _protocol(self, hint: Any) -> Rule:
        kind = class_of(hint)
        # Before Python 3.12, only a private function knows which names are members.
        names = vars(kind).get("__protocol_attrs__")
        names = sorted(vars(typing)["_get_protocol_attrs"](kind) if names is None else names)
        rules = {name: self._rule(each) for name, each in self._fields(hint, names).items()}
        methods = [name for name in names if callable(getattr(kind, name, None))]
        rules = dict.fromkeys(methods, Instance(_METHODS)) | rules
        members = Members(kind.__name__, rules, [name for name in names if name not in rules])
        items = get_args(hint) and self._collection(hint, collections.abc.Iterable)
        return AllOf(members, items) if items else members

    def _record(self, kind: Any, hints: dict[str, Any]) -> Rule:
        if not hasattr(kind, "__optional_keys__"):
            fields = getattr(kind, "__dataclass_fields__", {})
            late = [name for name in hints if name in fields and not fields[name].init]
            rules = {name: self._field(kind, name, hint) for name, hint in hints.items()}
            return Record(kind, rules, late)
        rules = {name: self._rule(hint) for name, hint in hints.items()}
        # With annotations that are text, the class itself has missed Required and NotRequired.
        marks = {name: _qualifiers(hint) for name, hint in hints.items()}
        optional = {name for name in kind.__optional_keys__ if "Required" not in marks[name]}
        optional |= {name for name in marks if "NotRequired" in marks[name]}
        return Keyed(rules, optional, kind.__name__)


def _resolved(annotation: Any, module: dict[str, Any], local: dict[str, Any]) -> Any:
    holder = type("holder", (), {"__annotations__": {"hint": annotation}})
    with _resolving():
        # With a dict of its own for the local names, a ForwardRef does not answer from its cache.
        return typing.get_type_hints(holder, module, dict(local), include_extras=True)["hint"]


@contextlib.contextmanager
def _resolving() -> Iterator[None]:
    """Around text, and what Python evaluates late: an alias, a variable's bound and default."""
    try:
        yield
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        fix = "Import or define that name outside `if TYPE_CHECKING`, or annotate with Any."
        raise StructureError("", "an annotation that resolves", brief(error), fix) from None


def _package(module: str) -> str:
    return module.partition(".")[0]


def _names_of(definition: Any) -> dict[str, Any]:
    return getattr(sys.modules.get(definition.__module__), "__dict__", {})


def _array_rule(hint: Any) -> Rule:
    """Reads only the attributes that jaxtyping's `AbstractArray` declares."""
    dtypes = hint.dtypes if isinstance(hint.dtypes, tuple) else None
    kinds = object if hint.array_type is Any else hint.array_type
    return ArrayRule(kinds, hint.dim_str, dtypes, hint.__name__.partition("[")[0])


def _class_rule(hint: Any) -> Rule:
    """For `type[hint]`. A class shows no arguments, keys or shape, which a generic may put here."""
    hint = getattr(hint, "array_type", hint)
    is_union = get_origin(hint) in (typing.Union, types.UnionType)
    for each in [hint] if is_union else [hint, class_of(hint)]:
        with contextlib.suppress(StructureError):
            return _bearable(types.GenericAlias(type, each))
    return Instance(type)


def _bearable(hint: Any) -> Rule:
    from beartype.door import is_bearable
    from beartype.roar import BeartypeException

    try:
        is_bearable(None, hint)
    except BeartypeException:
        fix = "Change it, or annotate with Any."
        raise StructureError("", "an annotation that can be checked", brief(hint), fix) from None
    return Bearable(hint)


def _container(hint: Any) -> Callable[..., Rule] | None:
    """The class of rule for `list[X]`, `dict[K, X]` and their like, or None."""
    origin, count = get_origin(hint), len(get_args(hint))
    if origin in _COLLECTIONS and count == 1:
        return Items
    if origin is collections.abc.ItemsView and count == 2:
        return lambda kind, *pair: Items(kind, Fixed(pair))
    is_mapping = isinstance(origin, type) and issubclass(origin, Mapping)
    return Entries if is_mapping and count == 2 and not variables_of(hint) else None


def _is_plain_class(hint: object) -> bool:
    is_plain = type(hint) in (type, abc.ABCMeta, enum.EnumType, type(typing.Protocol))
    return is_plain and not getattr(hint, "_is_protocol", False)


def _is_alias(hint: object) -> bool:
    # NumPy's aliases, such as NDArray, have a meaning of their own to beartype.
    return type(hint).__name__ == "TypeAliasType" and not hint.__module__.startswith("numpy")


def _is_record(hint: object) -> bool:
    return isinstance(hint, type) and (
        hasattr(hint, "__optional_keys__")
        or dataclasses.is_dataclass(hint)
        or (issubclass(hint, tuple) and hasattr(hint, "_fields"))
    )


def _is_structural(hint: Any) -> bool:
    """Whether it is a Protocol that `isinstance` refuses to check, or checks only in part."""
    if not (isinstance(hint, type) and vars(hint).get("_is_protocol")):
        return False
    is_annotated = any(getattr(base, "__annotations__", None) for base in hint.__mro__)
    return is_annotated or not getattr(hint, "_is_runtime_protocol", False)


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
