"""The contract of one annotated function."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from obsbuf._checked import tracing
from obsbuf._checked.arguments import Argument, Arguments, Constructed
from obsbuf._checked.containers import Entries, Items
from obsbuf._checked.devices import device_name
from obsbuf._checked.finite import Finite
from obsbuf._checked.generics import type_parameters
from obsbuf._checked.hints import Reader
from obsbuf._checked.memos import Memos, added_by, to_memos
from obsbuf._checked.plain import AllOf, Named
from obsbuf._checked.rule_data import from_data, to_data
from obsbuf._checked.stand_in import Contract, flags_of, innermost
from obsbuf._checked.verdicts import Check, Known, Passed, bound_by
from obsbuf._checked.walk import Args, Bound, Kwargs, Rule, Scope
from obsbuf._errors import ContractError, ShapeError, with_origin
from obsbuf._pickling import State, pickled_as, read_state, versioned

_P = inspect.Parameter
Rules = tuple[Arguments, Named, *tuple[Named, ...]]  # the third is for what a generator yields


@pickled_as("checked function")
class Annotations(Contract):
    """Annotations are read on the first call, by when the names in them exist.

    `local` has the names around the definition that are not its module's. If the function
    is the `__init__` of a dataclass, `record` is that class, and its fields count as the result.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        local: dict[str, Any],
        conform: bool,
        finite: bool,
        rules: Rules | None = None,
        record: Any = None,
    ) -> None:
        super().__init__()
        self._function, self._local, self._rules = function, local, rules
        self._conform, self._finite, self._record = conform, finite, record
        self._checks: tuple[Check, ...] = ()

    def rules(self, args: Args = ()) -> Rules:
        local = self._local  # taken first, as another thread may be about to finish and drop it
        if self._rules is None:
            first = args[0] if args and isinstance(args[0], type) else type(args and args[0])
            owners = {kind.__name__: kind for kind in first.__mro__ if "<" in kind.__qualname__}
            self._rules, self._local = self._read(owners | local), {}
        return self._rules

    def check_arguments(self, args: Args, kwargs: Kwargs) -> Known:
        __tracebackhide__ = True
        return (self._checks or self._compile(args))[0].run(self.known, args, kwargs, None)[0]

    def check_result(self, known: Known, args: Args, kwargs: Kwargs, result: Any) -> Any:
        __tracebackhide__ = True
        if result is NotImplemented:  # an operator passes its turn
            return result
        return self._run((self._checks or self._compile(args))[1], known, args, kwargs, result)

    def check_item(self, known: Known, args: Args, kwargs: Kwargs, item: Any) -> Any:
        __tracebackhide__ = True
        for check in self._checks[2:]:
            if check.tracer.find(known, args, kwargs, item) is None:
                return self._run(check, known, args, kwargs, item)
        return item

    def memos(self, known: Known, args: Args, kwargs: Kwargs) -> Memos:
        return to_memos(bound_by(known), self._checks[0].call(args, kwargs).arguments())

    def with_memos(self, known: Known, memos: Memos) -> Known:
        passed = known if isinstance(known, Passed) else known[0]
        bound = bound_by(known) if memos[1] else passed.bound  # only a `*batch` can change
        added = added_by(memos, bound, "a check in the function")
        return self._checks[1].extended(known, added) if added else known

    def __getstate__(self) -> State:
        try:
            rules = [to_data(rule) for rule in self.rules()]
        except ContractError:
            rules = None  # the first call says what is wrong
        options = {"conform": self._conform, "finite": self._finite, "record": self._record}
        return versioned({"function": self._function, "rules": rules, **options})

    def __setstate__(self, state: Any) -> None:
        state = read_state("checked function", state)
        state["rules"] = state["rules"] and tuple(map(from_data, state["rules"]))
        Annotations.__init__(self, local={}, **state)

    def _run(self, check: Check, known: Known, args: Args, kwargs: Kwargs, value: Any) -> Any:
        __tracebackhide__ = True
        try:
            return check.run(known, args, kwargs, value)[1]
        except ContractError:
            # The sizes were bound by some call with this trace, whose keys may have been others.
            own, before = self._checks[0].walk({}, args, kwargs, None)[0].bound, bound_by(known)
            bound = before | own
            if bound == before or _values(bound) != _values(before):
                raise
        return check.run(Passed(bound, is_kept=False), args, kwargs, value)[1]

    def _compile(self, args: Args) -> tuple[Check, ...]:
        arguments, result, *items = self.rules(args)
        name = _name_of(self._function)
        probe = functools.cache(functools.partial(_probe, inspect.signature(self._function), name))
        scope, verb = Scope(probe, self._conform), "left" if self._record else "returned"
        # The traces of items are remembered beside those of results, and must never equal one.
        mark = tracing.call(lambda _: Annotations)
        self._checks = checks = (
            Check(arguments, f"{name} got a bad argument", Scope(probe)),
            Check(result, f"{name} {verb} a bad value", scope),
            *(Check(item, f"{name} yielded a bad value", scope, mark) for item in items),
        )
        self.arguments_tracer, self.result_tracer = checks[0].tracer, checks[1].tracer
        return checks

    def _read(self, local: dict[str, Any]) -> Rules:
        signature, inner = inspect.signature(self._function), inspect.unwrap(self._function)
        local = local | type_parameters(inner)
        module = getattr(innermost(inner), "__globals__", {})
        record = self._record
        reader = Reader(signature.parameters, module, local, record)

        def read(name: str, method: Callable[..., Rule], *hint: Any) -> Rule:
            try:
                rule = method(*hint)
            except ContractError as error:
                fault = type(error)(name, error.expected, error.found, error.fix)
                raise with_origin(fault, _name_of(self._function)) from None
            return AllOf(rule, Finite()) if self._finite and name not in ("self", "cls") else rule

        arguments, fields = [], getattr(record, "__dataclass_fields__", {})
        for i, (name, p) in enumerate(signature.parameters.items()):
            if name not in fields or fields[name].type != p.annotation:
                rule = read(name, _gathered, reader, p.annotation, p.kind)
            elif self._conform and any(each.name == name for each in dataclasses.fields(record)):
                rule = Rule()  # it is converted once it is a field
            else:
                rule = read(name, reader.read_field, record, name)
            arguments.append(Argument(name, p.kind, -1 if p.kind == p.KEYWORD_ONLY else i, rule))
        if record:
            return Arguments(arguments), Named(
                "", Constructed(read("", reader.read_fields, record))
            )
        annotation = signature.return_annotation
        if not flags_of(inner) & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
            result = read("result", _gathered, reader, annotation, None)
            return Arguments(arguments), Named("result", result)
        annotation = Any if annotation is _P.empty else annotation
        result = read("result", reader.read_generator, annotation)
        item = read("result", reader.read_yielded, annotation)
        return Arguments(arguments), Named("result", result), Named("result", item)


def _name_of(function: Any) -> str:
    name: str = getattr(function, "__qualname__", type(function).__name__)
    return name.rpartition("<locals>.")[2]


def _values(bound: Bound) -> dict[str, Any]:
    return {name: binding.value for name, binding in bound.items()}


def _gathered(reader: Reader, annotation: Any, kind: Any) -> Rule:
    """The annotation of `*args` or `**kwargs` describes each item, unless it is unpacked."""
    if annotation is _P.empty:
        return Rule()
    if kind not in (_P.VAR_POSITIONAL, _P.VAR_KEYWORD):
        return reader.read(annotation)
    rule, is_whole = reader.read_gathered(annotation)
    if is_whole:
        return rule
    return Items(tuple, rule) if kind == _P.VAR_POSITIONAL else Entries(dict, Rule(), rule)


def _probe(signature: inspect.Signature, name: str, expression: str) -> Callable[..., Any]:
    """A function with those parameters that returns `expression`, which is from an annotation."""
    parameters = signature.parameters.values()
    bare = inspect.Signature([_P(p.name, p.kind) for p in parameters])
    names = {"__device_name__": device_name, "__locals__": locals}
    try:
        function = eval(f"lambda {str(bare)[1:-1]}: {expression}", names)
    except SyntaxError as error:
        fix = "Close its braces, and leave out spaces, which separate axes."
        fault = ShapeError("", "an axis that is an expression", expression[1:], fix)
        raise with_origin(fault, name) from error
    defaults = [p for p in parameters if p.default is not p.empty]
    function.__defaults__ = tuple(p.default for p in defaults if p.kind != p.KEYWORD_ONLY)
    function.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind == p.KEYWORD_ONLY}
    function.__qualname__ = name  # for the TypeError of a call that does not fit
    return function  # type: ignore[no-any-return]
