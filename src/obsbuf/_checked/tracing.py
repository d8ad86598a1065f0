"""Trace steps tell the C core which facts about a value a rule's verdict depends on.

The facts make up a trace. Two values with equal traces must get the same verdict, so whatever a
rule reads from a value, its tracer notes. Of a named axis, a rule reads only whether it agrees with
the others of that name. So a trace leaves out sizes that agree, and one verdict serves them all.
"""

import enum
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from obsbuf._contract.tree import keys_of


class Kind(enum.IntEnum):
    """In the order of Kind in _core/trace.c.

    From ATTRIBUTE to PROBE, each finds a part and follows its steps there; with no steps it notes
    the part itself. ITEM, EACH, VALUES and ARGUMENT also note which parts are present.
    """

    ALL = 0  # follows each of its steps
    NOTE = enum.auto()  # the value itself
    TYPE = enum.auto()
    LENGTH = enum.auto()
    IF = enum.auto()  # notes `isinstance`, and follows its first or its second step
    ATTRIBUTE = enum.auto()
    CALL = enum.auto()  # operand(value)
    ITEM = enum.auto()  # of a sequence if there is a position, else of a mapping
    EACH = enum.auto()
    VALUES = enum.auto()
    ARGUMENT = enum.auto()  # of the call, by position or else by name
    PROBE = enum.auto()  # operand(*args, **kwargs)
    AXES = enum.auto()  # follows a step for each size of a shape; that at `position` takes many
    UNLESS_ONE = enum.auto()
    FIXED = enum.auto()  # whether it is the operand
    SIZE = enum.auto()  # whether it is the first of that name plus `position`; if not, both
    FIRST = enum.auto()  # the first size of that name


class Step(NamedTuple):
    kind: Kind
    operand: object = None
    position: int = -1
    steps: tuple["Step", ...] = ()


NOTHING, NOTE, TYPE, LENGTH = map(Step, (Kind.ALL, Kind.NOTE, Kind.TYPE, Kind.LENGTH))


def every(*steps: Step) -> Step:
    flat = [each for step in steps for each in (step.steps if step.kind == Kind.ALL else [step])]
    return flat[0] if len(flat) == 1 else Step(Kind.ALL, steps=tuple(flat))


def if_instance(kinds: Any, *steps: Step, otherwise: Step = NOTHING) -> Step:
    return Step(Kind.IF, kinds, steps=(every(*steps), otherwise))


def attribute(name: str, *steps: Step) -> Step:
    return Step(Kind.ATTRIBUTE, sys.intern(name), steps=() if steps == (NOTE,) else steps)


def call(function: Callable[[Any], object]) -> Step:
    return Step(Kind.CALL, function)


def item(key: object, step: Step, position: int = -1) -> Step:
    return Step(Kind.ITEM, key, position, (step,))


def each(step: Step, kind: Kind = Kind.EACH) -> Step:
    return NOTHING if step == NOTHING else Step(kind, steps=(step,))


def probe(function: Callable[..., object], *steps: Step) -> Step:
    return Step(Kind.PROBE, function, steps=steps)


def axes(*steps: Step, many: int | None) -> Step:
    return Step(Kind.AXES, None, -1 if many is None else many, steps)


def fixed(size: int) -> Step:
    return Step(Kind.FIXED, size)


def first(name: str) -> Step:
    return Step(Kind.FIRST, sys.intern(name))


def size(name: str, plus: int = 0) -> Step:
    return Step(Kind.SIZE, sys.intern(name), plus)


# The `len` of a TensorDict is that of its batch.
KEY_COUNT = if_instance(dict, LENGTH, otherwise=call(lambda mapping: len(keys_of(mapping))))


def untraceable(value: object) -> NoReturn:
    """Ends a trace, so that Python checks the value every time."""
    raise LookupError
