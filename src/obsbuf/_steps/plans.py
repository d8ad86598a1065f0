"""A read, compiled against one source's parts: which steps fit it, and the arrays of its batch."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.nests import leaves_of
from obsbuf._contract.tree import Node, nester
from obsbuf._errors import brief
from obsbuf._memory.packing import Array, Spec
from obsbuf._steps.batch import Batch
from obsbuf._steps.columns import RETURN_PARTS, part_of, select
from obsbuf._steps.reads import Offsets, Read

_FARTHEST = 1 << 60  # no episode is longer, so a larger offset means the same
NOTES = {
    name: Field((), dtype)
    for name, dtype in {"index": "int64", "weight": "float32", "mass": "float32"}.items()
} | {"mask": Field((), "bool")}
"""What a source can tell about a step, beside its parts."""


class Fit(NamedTuple):
    """Which steps may be drawn."""

    before: int = 0  # the least steps of its episode on either side
    after: int = 0
    length: int = 1  # of a sequence that starts there
    from_start: bool = False
    needs_successor: bool = False  # which only demonstrations can lack


class Output(NamedTuple):
    """One array of a batch."""

    column: str  # a field's path, or one of the NOTES
    field: Field
    offsets: Offsets = 0
    path: str = ""  # that a mask is for


@dataclass(frozen=True, eq=False)
class ReadPlan:
    outputs: dict[str, Output]
    fit: Fit = Fit()  # noqa: RUF009  (immutable)
    length: int | None = None
    """Of sequences. Their offsets cross episodes, where a source lets them."""
    parts: frozenset[str] = frozenset()
    """Those of a batch that are not None."""
    mixed_paths: tuple[str, str] | None = None
    """One that is read as a transition, and one as single steps. They differ if `n_step > 1`."""
    build: Callable[[Sequence[Any]], Any] = tuple
    """From an array for each output, the arguments of `Batch`."""

    def batch(self, arrays: Sequence[Any]) -> Batch:
        return Batch(*self.build(arrays))

    def specs(self, *shape: int) -> dict[str, Spec]:
        """The arrays for drawn steps of that shape."""
        return {
            name: Spec((*shape, *axis_of(offsets), *field.shape), field.dtype)
            for name, (_, field, offsets, _) in self.outputs.items()
        }

    @functools.cached_property
    def windows(self) -> dict[Offsets, list[int]]:
        """The numbers of the outputs that are read at each set of offsets."""
        windows: dict[Offsets, list[int]] = {}
        for number, output in enumerate(self.outputs.values()):
            windows.setdefault(output.offsets, []).append(number)
        return windows

    @functools.cached_property
    def reach(self) -> tuple[int, int]:
        """The most steps that any offset goes back, and goes on."""
        return _reach(self.windows)

    @functools.cached_property
    def has_returns(self) -> bool:
        return any(map(is_return, self.outputs.values()))

    @functools.cached_property
    def with_masses(self) -> "ReadPlan":
        """With each step's mass in place of its weight, for a batch that is joined elsewhere."""
        masses = self.outputs["weight"]._replace(column="mass")
        return replace(self, outputs=self.outputs | {"weight": masses})

    def for_n_step(self, n_step: int) -> "ReadPlan":
        """The plan itself, if it has one meaning."""
        if self.mixed_paths and n_step > 1:
            whole, single = map(brief, self.mixed_paths)
            raise ValueError(
                f"read: with n_step > 1, {whole} at an integer offset belongs to a return, but "
                f"{single} at a sequence of offsets to single steps. Give both the same kind."
            )
        return self


def axis_of(offsets: Offsets) -> tuple[int, ...]:
    return () if isinstance(offsets, int) else (len(offsets),)


def as_array(offsets: Offsets) -> Array:
    bounded = np.clip(np.array(offsets, object), -_FARTHEST, _FARTHEST)
    return np.array(bounded, np.int64)


def is_return(output: Output) -> bool:
    return isinstance(output.offsets, int) and part_of(output.column) in RETURN_PARTS


def plan_columns(fields: Mapping[str, Field], offsets: Offsets = 0) -> ReadPlan:
    """For obsbuf's own reads, which take a flat list of columns."""
    return ReadPlan({column: Output(column, field, offsets) for column, field in fields.items()})


def planner(
    parts: Mapping[str, Node], on_request: Iterable[str] = ()
) -> Callable[[Read], ReadPlan]:
    """`parts` are all that can be read. Those `on_request` come only if `read` names them."""
    usual = [name for name in parts if name not in on_request]
    return functools.lru_cache(64)(functools.partial(_plan, parts, usual))


def _plan(parts: Mapping[str, Node], usual: list[str], read: Read) -> ReadPlan:
    steps: Offsets = range(read.length) if read.length else 0
    wishes = _usual_wishes(usual, read, steps) if read.paths is None else read.paths
    chosen, nest = select(parts, (path for path, _ in wishes))
    offsets = {path: each if read.paths is None else steps or each for path, each in wishes}
    outputs = {
        column: Output(column, field, offsets[path])
        for path, fields in chosen.items()
        for column, field in fields.items()
    }
    for name in ("index", "weight"):
        outputs[name], nest[name] = Output(name, NOTES[name], steps), name
    if read.paths is not None:
        nest["mask"] = {path: f"mask/{path}" for path in offsets}
        outputs |= {f"mask/{p}": Output("mask", NOTES["mask"], o, p) for p, o in offsets.items()}
    arguments = tuple(map(nest.get, Batch.__dataclass_fields__))
    numbers = dict(zip(outputs, itertools.count()))
    build = nester(arguments, (numbers[name] for name in leaves_of(arguments).values()))
    return ReadPlan(
        outputs, _fit(read, offsets), read.length, frozenset(nest), _mixed(offsets), build
    )


def _usual_wishes(usual: list[str], read: Read, steps: Offsets) -> tuple[tuple[str, Offsets], ...]:
    frames = range(read.obs_length) if read.obs_length else steps
    is_read = {"first": bool(read.length), "next_obs": read.next_obs}
    names = [name for name in usual if is_read.get(name, True)]
    return tuple((name, frames if name in ("obs", "next_obs") else steps) for name in names)


def _reach(all_offsets: Iterable[Offsets]) -> tuple[int, int]:
    steps = [0, *(k for each in all_offsets for k in ([each] if isinstance(each, int) else each))]
    return -min(steps), max(steps)


def _fit(read: Read, offsets: Mapping[str, Offsets]) -> Fit:
    needs_successor = any(
        part_of(path) == "next_obs" and (each == 0 if isinstance(each, int) else 0 in each)
        for path, each in offsets.items()
    )
    if read.length:
        return Fit(length=1 if read.pad else read.length, needs_successor=needs_successor)
    reach = _reach(offsets.values())
    pads = reach if read.pad is True else read.pad or (0, 0)
    before, after = (min(max(a - b, 0), _FARTHEST) for a, b in zip(reach, pads, strict=True))
    return Fit(before, after, 1, read.from_start, needs_successor)


def _mixed(offsets: Mapping[str, Offsets]) -> tuple[str, str] | None:
    kinds = {isinstance(o, int): p for p, o in offsets.items() if part_of(p) in RETURN_PARTS}
    return (kinds[True], kinds[False]) if len(kinds) == 2 else None
