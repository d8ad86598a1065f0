"""A file from `ReplayBuffer.save`: each env's steps, cut wherever an episode starts."""

import functools

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.tree import fields_of, join
from obsbuf._core import native
from obsbuf._datasets.columns import Column, Derived
from obsbuf._datasets.containers.base import Group
from obsbuf._datasets.errors import DemoError
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.layouts.flat import add_spans, flagged_rows, spans
from obsbuf._datasets.roles import ROLES
from obsbuf._memory.packing import Array, Spec
from obsbuf._replay import saved
from obsbuf._replay.pieces import Place
from obsbuf._steps import frames

_DAMAGED = "The saved buffer is damaged: it lacks frames."


def detect(root: Group) -> str | None:
    return "obsbuf" if root.attributes().get("format") == saved.FORMAT else None


def read(root: Group, into: Builder) -> None:
    try:
        with saved.opened(root.container.path) as file:
            file.verify()
    except ValueError as error:
        raise DemoError(str(error)) from None
    into.result.declared = {
        role: file.schemas[role].stored._tree for role in ("obs", "action", "reward")
    }
    layout, columns = file.layout, {}

    def find(place: Place) -> Column:
        table = root.find(place.table)
        return Derived(place.view, place.item, table) if layout.is_joined(place) else table

    for role in ROLES:
        for path, field in fields_of(file.parts[role]).items():
            column = find(layout.columns[name := join(role, path) if path else role])
            if role in frames.SIDES:
                place = layout.frames[name.removeprefix("next_")]
                encoded = layout.logs[place.table].encoded
                log = find(place), root.find(encoded) if encoded else None
                item = Spec(field.shape, field.dtype)
                column = Derived(functools.partial(_stacks, *log, field), item, column)
            columns[join(role, path or ("value" if role == "extras" else ""))] = column
    stops = np.union1d(flagged_rows([find(layout.columns["first"])]), np.cumsum(file.lane_steps))
    add_spans(into, columns, spans(stops, file.steps))


def _stacks(log: Column, encoded: Column | None, field: Field, starts: Array) -> Array:
    """The values whose first frames are these."""
    rows = np.unique(starts[:, None] + np.arange(frames.stack_of(field)[1]))
    if len(rows) and (rows[0] < 0 or rows[-1] >= log.rows):
        raise DemoError(_DAMAGED)
    found = log.take(rows) if len(rows) else rows
    if encoded and len(rows):
        runs = np.split(found, np.flatnonzero(np.diff(rows) > 1) + 1)
        found = np.concatenate([_decompressed(encoded, field, ranges) for ranges in runs])
    return frames.stacks_at(field, found, rows.searchsorted(starts))


def _decompressed(encoded: Column, field: Field, ranges: Array) -> Array:
    low, high = int(ranges.min()), int(ranges.max())
    if low < 0 or high > encoded.rows or (ranges[:, 0] > ranges[:, 1]).any():
        raise DemoError(_DAMAGED)
    data = np.zeros(high - low + native.SLACK_BYTES, np.uint8)
    data[: high - low] = encoded.read(low, high) if high > low else 0
    return frames.decompress(field, ranges, data, low)
