"""Gives a rule's verdict in Python, and remembers the traces that passed for the C core."""

import itertools
import sys
from typing import Any

from obsbuf._checked.tracing import NOTHING, Step, every
from obsbuf._checked.walk import Args, Binding, Bound, Call, Kwargs, Rule, Scope, Walk
from obsbuf._core import native
from obsbuf._errors import ContractError, together, with_origin

Sizes = dict[str, Any]  # the first that a trace met under each name

_ROOM = 1 << 15  # facts that one check remembers
_MAX_NAMES = 32  # as in _core/trace.c
_ENTRY = 16  # what an entry costs beside its facts


class Passed(dict[object, "Passed"]):
    """What one passed check bound and met. Its keys are the traces that have passed after it."""

    __slots__ = ("bound", "is_kept", "sizes")

    def __init__(self, bound: Bound, *, is_kept: bool = True) -> None:
        self.bound, self.is_kept = bound, is_kept
        self.sizes: Sizes = {}


# Where a call stands: what passed with its trace, then each name that it met and its own size.
Known = Passed | tuple[Any, ...]


def _parts(known: Known) -> tuple[Any, Sizes]:
    if isinstance(known, Passed):
        return known, {}
    return known[0], dict(zip(known[1::2], known[2::2], strict=True))


def bound_by(known: Known) -> Bound:
    """The bindings of this call, though another with the same trace was checked."""
    passed, sizes = _parts(known)
    if not sizes:
        return dict(passed.bound)
    # A binding that differs from the first size of its name is in the trace, so both calls have it.
    return {
        name: Binding(sizes[name], each.path, each.broadcasts)
        if name in sizes and each.value == passed.sizes[name]
        else each
        for name, each in passed.bound.items()
    }


def is_compiling() -> bool:
    """Whether torch is running the code on stand-ins for tensors, whose sizes may be symbols."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    # Where torch has `is_exporting`, its `is_compiling` also holds while another thread compiles.
    is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)
    return bool(torch.compiler.is_dynamo_compiling() or is_exporting() or torch.jit.is_tracing())


class Check:
    """A rule and its tracer. Threads may share it: a race only forgets a trace."""

    def __init__(self, rule: Rule, origin: str, scope: Scope, mark: Step = NOTHING) -> None:
        self._rule, self._origin, self._scope = rule, origin, scope
        self.tracer = native.Tracer(every(mark, rule.trace_steps(scope)))
        self._room = _ROOM
        self._filled: dict[int, Passed] = {}

    def call(self, args: Args, kwargs: Kwargs) -> Call:
        return Call(self._scope.probe, args, kwargs)

    def walk(self, bound: Bound, args: Args, kwargs: Kwargs, value: Any) -> tuple[Walk, Any]:
        walk = Walk(self.call(args, kwargs), bound, self._scope.conform)
        return walk, self._rule.check(value, "", walk)

    def run(self, known: Known, args: Args, kwargs: Kwargs, value: Any) -> tuple[Known, Any]:
        """The slow way, for a value whose trace is not known."""
        __tracebackhide__ = True
        if is_compiling():
            return Passed({}, is_kept=False), value
        before = _parts(known)[0]
        traced = self.tracer.trace(known, args, kwargs, value) if before.is_kept else None
        walk, result = self.walk(bound_by(known), args, kwargs, value)
        if walk.faults:
            raise self._error(walk)
        passed = Passed(walk.bound, is_kept=False)
        if traced is None or result is not value or not walk.call.is_traced:
            return passed, result
        # Traced twice, since another thread may have changed the value while it was checked.
        if traced != self.tracer.trace(known, args, kwargs, value):
            return passed, result
        trace, passed.sizes = _parts(traced)
        self._remember(before, trace, passed)
        return (passed, *traced[1:]), result

    def extended(self, known: Known, added: Bound) -> Known:
        """Where a call stands once its body has bound more. Their sizes travel as the others do."""
        before, sizes = _parts(known)
        if (
            not before.is_kept
            or len(sizes) + len(added) > _MAX_NAMES
            or any(name in sizes or name in before.bound or name[:1] == "%" for name in added)
        ):
            return Passed(bound_by(known) | added, is_kept=False)
        key = (Ellipsis, *[(name, each.broadcasts) for name, each in added.items()])
        sizes |= {sys.intern(name): each.value for name, each in added.items()}
        if (passed := before.get(key)) is None:
            passed = Passed(bound_by(known) | added, is_kept=False)
            passed.sizes = sizes
            self._remember(before, key, passed)
        return (passed, *itertools.chain(*sizes.items()))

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
