"""A rollout as one `(step, lane, ...)` array for each field, on the host or on a device.

Place `step * lanes + lane` is called a row. The code here uses only what NumPy and torch share.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.nests import map_leaves
from obsbuf._contract.plan import Plan
from obsbuf._contract.tree import Branch, Node, fields_of, nester
from obsbuf._device.tensors import to_host
from obsbuf._errors import StructureError
from obsbuf._memory.packing import Array, Spec
from obsbuf._steps.columns import select
from obsbuf._steps.declarations import FLAG, arguments_plan

GAE_INPUTS = ("reward", "value", "final_value", "terminated", "truncated", "mask")
_ONLY_FOR_GAE = ("reward", "terminated", "truncated", "final_value")
_ESTIMATES = ("advantage", "returns")
_MARKS = {"first": FLAG, "mask": FLAG}  # known a step ahead, so they have one more


@dataclass(frozen=True)
class RolloutSettings:
    parts: dict[str, Node]  # the arguments of `add`, by name
    steps: int
    lanes: int
    has_reset_rows: bool
    device: str | None  # of batches


@dataclass(frozen=True, eq=False)
class BatchLayout:
    """The columns in a batch: `of_steps` for each of its rows, then `of_starts` for each item."""

    of_steps: dict[str, Field]
    of_starts: dict[str, Field]
    nest: Callable[[Sequence[Any]], Any]  # from those leaves to the batch's parts, by name


class RolloutColumns(ABC):
    """Call everything inside `in_order`. The caller knows when each call is allowed."""

    def __init__(self, settings: RolloutSettings) -> None:
        self.settings, parts = settings, settings.parts
        self.plan = Plan(Branch(parts, is_tuple=True))
        value = self.plan.fields["value"]
        self.last_value_plan = arguments_plan(last_value=value)
        estimates = dict.fromkeys(_ESTIMATES, value)
        self.steps = 0
        self.is_finished = False
        self.serial = 1  # of the rollout
        of_steps = {name: parts[name] for name in parts if name not in _ONLY_FOR_GAE} | estimates
        self._readable = of_steps | _MARKS
        self._layouts = {1: _minibatch_layout(of_steps), 2: _minibatch_layout(self._readable)}
        self._selected = functools.lru_cache(16)(functools.partial(_selection, self._readable))
        self.was_given_keep = False  # in this rollout
        self._awaits_final_value = False
        self._kept: Array | None = None

        specs = {
            path: Spec((settings.steps + (path in _MARKS), settings.lanes, *f.shape), f.dtype)
            for path, f in (self.plan.fields | estimates | _MARKS).items()
        }
        specs["zeros"] = Spec((1, settings.lanes, *value.shape), value.dtype)
        self.nbytes = sum(spec.nbytes for spec in specs.values())
        what = f"A rollout of {settings.steps * settings.lanes:,} steps"
        self.columns = dict(zip(specs, self._allocate(what, specs), strict=True))
        with self.in_order():
            self.zeros = self.columns.pop("zeros")[0]  # stands in for a missing final_value
            for name in _MARKS:
                self.columns[name] |= True

    def add(self, step: tuple[Any, ...], has_final_value: bool, keep: Any) -> None:
        """Writes to the first free step and counts it last, so a refusal changes nothing."""
        t, columns, has_reset_rows = self.steps, self.columns, self.settings.has_reset_rows
        keep = self._write(step, keep, not (has_final_value or has_reset_rows))
        if keep is not None:
            self.was_given_keep = True
            columns["mask"][t] &= keep
        if has_reset_rows:
            self._offer_final_value(columns["value"][t])
            self._awaits_final_value = not has_final_value
            columns["mask"][t + 1] = ~(columns["mask"][t] & self._ended(t))
        self.steps += 1

    def finish(self, last_value: Any, gamma: float, decay: float) -> None:
        """`decay` is gamma * lambda."""
        last_value = self._conform_last(last_value)
        self._offer_final_value(last_value)
        self._mark_starts()
        inputs = [self.columns[name][: self.steps] for name in GAE_INPUTS]
        self._estimate(inputs, last_value, gamma, decay)
        self.is_finished = True

    def clear(self) -> None:
        """The episodes run on, so what is known of the next step moves to the front."""
        if self.steps:
            self._mark_starts()
            for name in _MARKS:
                self.columns[name][0] = self.columns[name][self.steps]
        if self.was_given_keep:
            self.columns["mask"][1:] |= True
            self.was_given_keep = False
        self.steps, self.is_finished, self._awaits_final_value, self._kept = 0, False, False, None
        self.serial += 1

    @property
    def keeps_every_row(self) -> bool:
        """Whether that is certain without a look at the mask, which may be on a device."""
        return not (self.settings.has_reset_rows or self.was_given_keep)

    def kept_rows(self) -> Array:
        """The rows that are neither reset rows nor dropped."""
        if self.keeps_every_row:
            return np.arange(self.steps * self.settings.lanes, dtype=np.int64)
        if self._kept is None or not self.is_finished:
            rows = np.flatnonzero(to_host(self.columns["mask"][: self.steps])).astype(np.int64)
            self._kept = rows if self.is_finished else None
            return rows
        return self._kept

    def gather(self, rows: Array) -> dict[str, Any]:
        """The parts of a batch, by name, for int64 rows of shape `(items,)` or `(items, time)`."""
        layout = self._layouts[rows.ndim]
        starts = rows if rows.ndim == 1 else np.ascontiguousarray(rows[:, 0])
        parts: dict[str, Any] = layout.nest(self._gather(layout, rows, starts))
        return parts

    def get(self, paths: tuple[str, ...] | None) -> dict[str, Any]:
        """The parts that hold `paths`, or all, as `(step, lane, ...)`."""
        layout = self._selected(tuple(self._readable) if paths is None else paths)
        if not self.is_finished:
            if missing := [name for name in _ESTIMATES if name in layout.of_steps]:
                raise ValueError(
                    f"The rollout has no {' or '.join(missing)} yet: call finish(last_value) "
                    "first, or name only other columns in read=."
                )
            if "first" in layout.of_steps:
                self._mark_starts()
        lanes = self.settings.lanes
        rows = np.arange(self.steps * lanes, dtype=np.int64).reshape(self.steps, lanes)
        parts: dict[str, Any] = layout.nest(self._gather(layout, rows, rows[:, 0].copy()))
        return parts

    def _offer_final_value(self, next_value: Any) -> None:
        """Before a reset row, the next value is that of the episode's last observation."""
        if self._awaits_final_value:
            self.columns["final_value"][self.steps - 1] = next_value

    def _mark_starts(self) -> None:
        steps = slice(self.steps)
        before = ~self.columns["mask"][steps]
        if not self.settings.has_reset_rows:
            before |= self._ended(steps)
        self.columns["first"][1 : self.steps + 1] = before

    def _ended(self, steps: int | slice) -> Any:
        return self.columns["terminated"][steps] | self.columns["truncated"][steps]

    @abstractmethod
    def in_order(self) -> AbstractContextManager[Any]:
        """Orders this use after the last one, on whichever thread or stream that was."""

    @abstractmethod
    def report(self, *, wait: bool = False) -> None:
        """Raise for the faults of earlier calls that could not be seen at the time."""

    @abstractmethod
    def _allocate(self, what: str, specs: dict[str, Spec]) -> list[Any]:
        """Zeroed arrays."""

    @abstractmethod
    def _write(self, step: tuple[Any, ...], keep: Any, refuse_timeouts: bool) -> Any:
        """Fill the first free step, but not its mask. Returns `keep` conformed, or None."""

    @abstractmethod
    def _conform_last(self, last_value: Any) -> Any: ...

    @abstractmethod
    def _estimate(self, inputs: list[Any], last_value: Any, gamma: float, decay: float) -> None:
        """Fill advantage and returns from the columns of `GAE_INPUTS`.

        Every implementation gives the same bits: float32 throughout, with no fused operation, as
        `(reward + gamma * next_value - value) + decay * next_advantage`.
        """

    @abstractmethod
    def _gather(self, layout: BatchLayout, rows: Array, starts: Array) -> list[Any]: ...


def _minibatch_layout(parts: dict[str, Node]) -> BatchLayout:
    steps = {name: part for name, part in parts.items() if name != "hidden"}
    starts = {name: part for name, part in parts.items() if name == "hidden"}
    nest = nester(Branch(steps | starts))
    return BatchLayout(fields_of(Branch(steps)), fields_of(Branch(starts)), nest)


def _selection(parts: dict[str, Node], paths: tuple[str, ...]) -> BatchLayout:
    groups, skeleton = select(parts, paths)
    fields = {path: field for group in groups.values() for path, field in group.items()}

    def nest(leaves: Sequence[Any]) -> Any:
        by_path = dict(zip(fields, leaves, strict=True))
        return map_leaves(lambda _, path: by_path[path], skeleton)

    return BatchLayout(fields, {}, nest)


def missing_final_value(found: str) -> StructureError:
    fix = (
        "Pass the critic's value of each env's last observation as final_value; only truncated "
        "rows are read. If the simulator keeps none, final_value=value is a rough stand-in."
    )
    return StructureError("final_value", "a value to bootstrap a truncated step from", found, fix)


def timeouts(terminated: Any, truncated: Any, keep: Any) -> Any:
    """The rows that bootstrap from `final_value`."""
    return truncated & ~terminated if keep is None else truncated & ~terminated & keep


def require_no_timeout(terminated: Array, truncated: Array, keep: Array | None) -> None:
    if len(envs := np.flatnonzero(timeouts(terminated, truncated, keep))):
        raise missing_final_value(f"None, although env {envs[0]} was truncated")
