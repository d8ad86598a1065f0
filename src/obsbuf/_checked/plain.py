"""The rules for what is not an array, and for several rules on one value."""

import functools
import typing
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from obsbuf._checked import tracing
from obsbuf._checked.memos import Context, Memos, added_by, to_memos
from obsbuf._checked.tracing import Step
from obsbuf._checked.walk import Bound, Rule, Scope, Walk
from obsbuf._contract.field import Field, with_remedies
from obsbuf._contract.remedies import Remedies
from obsbuf._device.tensors import dtype_name, is_tensor
from obsbuf._errors import ContractError, DTypeError, StructureError, brief, printable

# What may stand for each kind of Python number, and the field that converts it.
NUMBERS: dict[Any, tuple[Any, Field]] = {
    bool: ((bool, np.bool_), Field((), "bool")),
    int: ((int, np.integer), Field((), "int64")),
    float: ((float, int, np.floating, np.integer), Field((), "float64")),
}


class Instance(Rule):
    """A plain class. beartype would ask `isinstance` too, and take longer."""

    def __init__(self, kinds: Any) -> None:
        self.kinds = kinds

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        if not isinstance(value, self.kinds):
            walk.faults.append(kind_fault(path, self.kinds, value))
        return value

    def trace_steps(self, scope: Scope) -> Step:
        return tracing.if_instance(self.kinds)


class Number(Rule):
    """`bool`, `int` or `float`. Spaces and vector envs hand out NumPy's scalars for them."""

    def __init__(self, kind: type) -> None:
        self._kind, (self.kinds, field) = kind, NUMBERS[kind]
        self._field = with_remedies(field, Remedies("the annotation"))

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        if isinstance(value, self._kind):
            return value
        is_flag = "bool" in str(getattr(value, "dtype", type(value)))
        is_number = isinstance(value, int | float | np.generic | np.ndarray) or is_tensor(value)
        is_alike = is_number and is_flag == (self._kind is bool)
        if walk.conform and (is_alike or (is_number and self._kind is bool)):
            with walk.noting(path):
                return self._field.conform(value).item()
        elif not is_number:
            walk.faults.append(kind_fault(path, self._kind, value))
        elif not (is_alike and isinstance(value, self.kinds)):
            name = self._kind.__name__
            fix = f"Convert it with {name}(...), or change the annotation."
            walk.faults.append(DTypeError(path, name, described(value), fix))
        return value

    def trace_steps(self, scope: Scope) -> Step:
        return tracing.if_instance(self._kind, otherwise=tracing.TYPE)


class Named(Rule):
    """Starts a path."""

    def __init__(self, name: str, rule: Rule) -> None:
        self._name, self.rule = name, rule

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        return self.rule.check(value, self._name, walk)

    def trace_steps(self, scope: Scope) -> Step:
        return self.rule.trace_steps(scope)


class OneOf(Rule):
    """A `Literal`. NumPy's scalars stand for its numbers, as they do for `int` and `bool`."""

    def __init__(self, options: tuple[Any, ...]) -> None:
        self._options = options
        self.kinds = tuple(NUMBERS.get(kind, [kind])[0] for kind in map(type, options))

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        if not self._holds(value):
            found = described(value.item() if isinstance(value, np.number) else value)
            expected = f"one of {brief([*self._options])}"
            fix = "Send such a value, or change the annotation."
            walk.faults.append(StructureError(path, expected, found, fix))
        return value

    def trace_steps(self, scope: Scope) -> Step:
        return tracing.call(self._holds)

    def _holds(self, value: Any) -> bool:
        return isinstance(value, self.kinds) and value in self._options


class Bearable(Rule):
    """Any other annotation, which beartype judges.

    It may lead to jaxtyping's own checks, as `PyTree[...]` does, which share the walk's bindings.
    """

    _binds = False  # whether it has been seen to

    def __init__(self, hint: Any) -> None:
        self._hint = hint

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        fits, memos = self._judge(value, lambda: to_memos(walk.bound, walk.call.arguments()))
        if memos:
            walk.call.is_traced = False
        if not fits:
            fix = "Send such a value, or change the annotation."
            if memos and (sources := _sources(walk.bound)):
                fix = f"So far, {sources}. {fix}"
            walk.faults.append(StructureError(path, brief(self._hint), described(value), fix))
        elif memos:
            walk.bound |= added_by(memos, walk.bound, path)
        return value

    def trace_steps(self, scope: Scope) -> Step:
        if self._hint is typing.SupportsFloat:  # Gymnasium's reward; asking a protocol is slow
            return tracing.TYPE
        return tracing.call(self._verdict)

    def _verdict(self, value: Any) -> bool:
        fits = not self._binds and self._judge(value, lambda: ({}, {}, {}, {}))[0]
        return tracing.untraceable(value) if self._binds else fits

    def _judge(self, value: Any, make: Callable[[], Memos]) -> tuple[bool, Memos | None]:
        context = Context(make)
        fits = context.run(_is_bearable(), value, self._hint)
        if memos := context.take():
            self._binds = True
        return fits, memos


class AllOf(Rule):
    """Each rule sees what the one before it made of the value, unless that one found a fault."""

    def __init__(self, *rules: Rule) -> None:
        self._rules = rules
        self.kinds = next((rule.kinds for rule in rules if rule.kinds is not object), object)
        self.gives_shapes = any(rule.gives_shapes for rule in rules)

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        count = len(walk.faults)
        for rule in self._rules:
            if len(walk.faults) == count:
                value = rule.check(value, path, walk)
        return value

    def trace_steps(self, scope: Scope) -> Step:
        return tracing.every(*(rule.trace_steps(scope) for rule in self._rules))


class AnyOf(Rule):
    """The first option that fits binds its sizes. Only if none does is the value conformed."""

    def __init__(self, options: Sequence[Rule], name: str) -> None:
        # None is the quickest to trace, and `float` would conform an int that another option takes.
        ranks = {type(None): -1, NUMBERS[float][0]: 1}
        self._options = sorted(options, key=lambda option: ranks.get(option.kinds, 0))
        self._name = name
        self.kinds = tuple(option.kinds for option in options)
        self.gives_shapes = any(option.gives_shapes for option in options)

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        meant = [option for option in self._options if isinstance(value, option.kinds)]
        attempts = [(option, False) for option in meant]
        attempts += [(option, True) for option in meant or self._options if walk.conform]
        refusals, count = [], len(walk.call.visited)
        for option, conform in attempts:
            trial = walk.trial(conform=conform)
            result = option.check(value, path, trial)
            if not trial.faults and walk.conform and not conform:
                trial = walk.trial(conform=True)  # a value that fits may still need transposing
                result = option.check(value, path, trial)
            if not trial.faults:
                walk.bound = trial.bound
                return result
            refusals.append(trial.faults)
            while len(walk.call.visited) > count:  # what they bound is lost with the trial
                walk.call.visited.popitem()
        if not meant:
            walk.faults.append(kind_fault(path, self._name, value))
            return value
        nearest = min(refusals[-len(meant) :], key=_distance)
        if len(meant) > 1:
            nearest[0].fix += f" (No option of {self._name} fits.)"
        walk.faults += nearest
        return value

    def trace_steps(self, scope: Scope) -> Step:
        rest = tracing.NOTHING
        for option in reversed(self._options):
            if isinstance(option, Instance):  # which settles it
                rest = tracing.if_instance(option.kinds, otherwise=rest)
            else:
                rest = tracing.every(option.trace_steps(scope), rest)
        return rest


def kind_fault(path: str, expected: Any, value: object) -> ContractError:
    expected = expected[0] if isinstance(expected, tuple) else expected
    name = _class_name(expected) if isinstance(expected, type) else expected
    return StructureError(path, name, described(value), "Send that, or change the annotation.")


@functools.cache
def _is_bearable() -> Callable[..., bool]:
    from beartype.door import is_bearable

    return is_bearable


def _sources(bound: Bound) -> str:
    return " and ".join(
        printable(f"{name.lstrip('%')}={binding.value} was bound by {binding.path}")
        for name, binding in bound.items()
        if name.lstrip("*%").isidentifier()
    )


def _distance(faults: list[ContractError]) -> tuple[int, int]:
    return sum(isinstance(fault, StructureError) for fault in faults), len(faults)


def _class_name(kind: type) -> str:
    package = kind.__module__.partition(".")[0]
    name = f"{package}.{kind.__name__}" if package in ("numpy", "torch") else kind.__name__
    return "None" if kind is type(None) else printable(name)


def described(value: object) -> str:
    if isinstance(value, np.ndarray) or is_tensor(value):
        return f"{_class_name(type(value))} of {dtype_name(value)}"
    is_short = isinstance(value, str | int | float)
    return f"{_class_name(type(value))} {brief(value)}" if is_short else _class_name(type(value))
