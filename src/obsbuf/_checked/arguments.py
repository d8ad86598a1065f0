"""The rules that read the arguments of a call."""

import dataclasses
import inspect
from typing import Any, NamedTuple

from obsbuf._checked import tracing
from obsbuf._checked.tracing import Kind, Step
from obsbuf._checked.walk import Rule, Scope, Walk

_P = inspect.Parameter


class Argument(NamedTuple):
    name: str
    kind: Any
    position: int
    rule: Rule


class Arguments(Rule):
    """The arguments that were passed. Defaults are not checked, and bind nothing."""

    def __init__(self, arguments: list[Argument]) -> None:
        self.arguments = arguments

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        for name, kind, position, rule in self.arguments:
            if kind in (_P.VAR_POSITIONAL, _P.VAR_KEYWORD):
                rule.check(walk.call.evaluate(name), name, walk)
            elif 0 <= position < len(walk.call.args):
                rule.check(walk.call.args[position], name, walk)
            elif name in walk.call.kwargs and kind != _P.POSITIONAL_ONLY:
                rule.check(walk.call.kwargs[name], name, walk)
        return value

    def trace_steps(self, scope: Scope) -> Step:
        steps = []
        for name, kind, position, rule in self.arguments:
            if (step := rule.trace_steps(scope)) == tracing.NOTHING:
                continue
            if kind in (_P.VAR_POSITIONAL, _P.VAR_KEYWORD):
                steps.append(tracing.probe(scope.probe(name), step))
            else:
                keyword = None if kind == _P.POSITIONAL_ONLY else name
                steps.append(Step(Kind.ARGUMENT, keyword, position, (step,)))
        return tracing.every(*steps)


class Constructed(Rule):
    """The dataclass that `__init__` has filled. It is conformed in place."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        instance = walk.call.args[0]
        if (conformed := self.rule.check(instance, path, walk)) is not instance:
            walk.call.is_traced = False
            for name in (field.name for field in dataclasses.fields(instance)):
                if (part := getattr(conformed, name, None)) is not getattr(instance, name, None):
                    object.__setattr__(instance, name, part)  # it may be frozen
        return value

    def trace_steps(self, scope: Scope) -> Step:
        return Step(Kind.ARGUMENT, None, 0, (self.rule.trace_steps(scope),))
