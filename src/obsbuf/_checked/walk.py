"""Runs a rule on a value in Python, and remembers the traces that passed."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from obsbuf._checked import guides
from obsbuf._contract.tree import join
from obsbuf._core import native
from obsbuf._errors import ContractError, together, with_origin

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# Turns an expression in a function's parameters into a function of its arguments.
Probes = Callable[[str], Callable[..., Any]]

_ROOM = 1 << 15  # facts that one check remembers
_ENTRY = 16  # what an entry costs beside its facts


class Binding(NamedTuple):
    value: Any
    path: str
    broadcasts: bool = False


Bound = dict[str, Binding]  # under "N" a size, under "*batch" a shape, under "@D" a device


class Walk:
    """The state of one check."""

    def __init__(
        self, probes: Probes, args: Args, kwargs: Kwargs, bound: Bound, conform: bool
    ) -> None:
        self._probes, self.args, self.kwargs = probes, args, kwargs
        self.bound, self.conform = dict(bound), conform
        self.faults: list[ContractError] = []

    def evaluate(self, expression: str) -> Any:
        return self._probes(expression)(*self.args, **self.kwargs)

    def trial(self, *, conform: bool) -> "Walk":
        """A walk whose faults and bindings leave this one as it is."""
        return Walk(self._probes, self.args, self.kwargs, self.bound, conform)

    @contextlib.contextmanager
    def noting(self, path: str, batch_fix: str = ".") -> Iterator[None]:
        """Notes the faults that a schema raises, which have paths of their own, under `path`."""
        try:
            yield
        except ContractError as raised:
            for error in raised.errors:
                fix = re.sub(r", or say batch=\d+\.", batch_fix, error.fix)
                where = join(path, error.path)
                self.faults.append(type(error)(where, error.expected, error.found, fix))


class Rule:
    """What an annotation or a space asks of a value; this one asks nothing. Rules pickle."""

    kinds: Any = object  # the classes of the values that it is meant for
    gives_shapes = False

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        """Note the faults in `walk`. Returns `value` itself unless it had to be conformed."""
        return value

    def guide(self, probes: Probes) -> guides.Step:
        return guides.NOTHING


class Passed(dict[object, "Passed"]):
    """What a passed check bound. Its keys are the traces that have passed after it."""

    __slots__ = ("bound", "is_kept")

    def __init__(self, bound: Bound, *, is_kept: bool = True) -> None:
        self.bound, self.is_kept = bound, is_kept


def is_compiling() -> bool:
    """Whether torch is running the code on stand-ins for tensors, whose sizes may be symbols."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    # Where torch has `is_exporting`, its `is_compiling` also holds while another thread compiles.
    is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)
    return bool(torch.compiler.is_dynamo_compiling() or is_exporting() or torch.jit.is_tracing())


def _no_probes(expression: str) -> Callable[..., Any]:
    raise NotImplementedError("Only the annotations of a function can refer to arguments.")


class Check:
    """A rule and its compiled guide. Threads may share it: a race only forgets a trace."""

    def __init__(
        self, rule: Rule, origin: str, probes: Probes = _no_probes, *, conform: bool = False
    ) -> None:
        self._rule, self._origin, self._probes, self._conform = rule, origin, probes, conform
        self.guide = native.Guide(rule.guide(probes))
        self._room = _ROOM
        self._filled: dict[int, Passed] = {}

    def walk(self, bound: Bound, args: Args, kwargs: Kwargs, value: Any) -> tuple[Walk, Any]:
        walk = Walk(self._probes, args, kwargs, bound, self._conform)
        return walk, self._rule.check(value, "", walk)

    def run(self, before: Passed, args: Args, kwargs: Kwargs, value: Any) -> tuple[Passed, Any]:
        """The slow way, for a value whose trace is not in `before`."""
        __tracebackhide__ = True
        if is_compiling():
            return Passed({}, is_kept=False), value
        trace = self.guide.trace(args, kwargs, value) if before.is_kept else None
        walk, result = self.walk(before.bound, args, kwargs, value)
        if walk.faults:
            raise self._error(walk)
        passed = Passed(walk.bound, is_kept=False)
        # Traced twice, since another thread may have changed the value while it was checked.
        if trace is not None and result is value and trace == self.guide.trace(args, kwargs, value):
            self._remember(before, trace, passed)
        return passed, result

    def _error(self, walk: Walk) -> ContractError:
        faults, walk.faults = walk.faults, []  # or the traceback would hold its own error
        return with_origin(together(faults), self._origin)

    def _remember(self, before: Passed, trace: tuple[object, ...], passed: Passed) -> None:
        if (cost := len(trace) + _ENTRY) > _ROOM:
            return
        if cost > self._room:
            filled, self._filled, self._room = self._filled, {}, _ROOM
            for known in list(filled.values()):
                known.clear()
        self._room -= cost
        self._filled[id(before)] = before
        passed.is_kept = True
        before[trace] = passed
