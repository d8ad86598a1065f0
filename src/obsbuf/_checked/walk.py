"""One walk over a value: the rules that make it, and the faults and bindings that it gathers."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from obsbuf._checked import tracing
from obsbuf._contract.tree import join
from obsbuf._errors import ContractError

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Binding(NamedTuple):
    value: Any
    path: str
    broadcasts: bool = False


# Under "N" a size, under "*batch" a shape, under "@D" a device, under "%T" a PyTree's structure.
Bound = dict[str, Binding]


class Scope(NamedTuple):
    """What a tracer depends on, beside its rule."""

    # Turns an expression in a function's parameters into a function of its arguments. Spaces have
    # no expressions.
    probe: Any = None
    conform: bool = False


@dataclass
class Call:
    """What the trials of one walk share."""

    probe: Callable[[str], Callable[..., Any]]
    args: Args
    kwargs: Kwargs
    is_traced: bool = True  # until a rule reads what no tracer can note
    visited: dict[Any, Any] = field(default_factory=dict)  # the values met by a recursive type

    def evaluate(self, expression: str) -> Any:
        return self.probe(expression)(*self.args, **self.kwargs)

    def arguments(self) -> dict[str, Any]:
        """By name, with defaults. None are known if a decorator takes others than it shows."""
        try:
            return dict(self.evaluate("__locals__()"))
        except TypeError:
            return {}


class Walk:
    def __init__(self, call: Call, bound: Bound, conform: bool) -> None:
        self.call, self.bound, self.conform = call, dict(bound), conform
        self.faults: list[ContractError] = []

    def trial(self, *, conform: bool) -> "Walk":
        """A walk whose faults and bindings leave this one as it is."""
        return Walk(self.call, self.bound, conform)

    @contextlib.contextmanager
    def noting(self, path: str) -> Iterator[None]:
        """Notes the faults that a schema raises, which have paths of their own, under `path`."""
        try:
            yield
        except ContractError as raised:
            for error in raised.errors:
                where = join(path, error.path)
                self.faults.append(type(error)(where, error.expected, error.found, error.fix))


class Rule:
    """What an annotation or a space asks of a value; this one asks nothing.

    A rule for annotations needs a line in rule_data.py. Old pickles hold its attributes by name.
    """

    kinds: Any = object  # the classes of the values that it is meant for
    gives_shapes = False

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        """Note the faults in `walk`. Returns `value` itself unless it had to be conformed."""
        return value

    def trace_steps(self, scope: Scope) -> tracing.Step:
        return tracing.NOTHING
