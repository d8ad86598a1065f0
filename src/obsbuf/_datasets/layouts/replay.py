"""A file from `ReplayBuffer.save`: each env's steps, cut wherever an episode starts."""

import functools

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.tree import fields_of, join
from obsbuf._datasets.columns import Column, Derived
from obsbuf._datasets.containers.base import Group
from obsbuf._datasets.errors import DemoError
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.layouts.flat import add_spans, flagged_rows, spans
from obsbuf._datasets.roles import ROLES
from obsbuf._files.names import dataset_names
from obsbuf._memory.packing import Array, Spec
from obsbuf._replay import saved
from obsbuf._steps.frames import decode, stack_of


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
    columns = {}
    for role in ROLES:
        tree = file.parts[role]
        names = dataset_names(tree, role)
        for (path, field), name in zip(fields_of(tree).items(), names, strict=True):
            column = root.find(name)
            if role in ("obs", "next_obs"):
                frames = root.find(f"frames{name.removeprefix(role)}")
                item = Spec(field.shape, field.dtype)
                column = Derived(functools.partial(_stacks, frames, field), item, column)
            columns[join(role, path or ("value" if role == "extras" else ""))] = column
    stops = np.union1d(flagged_rows([root.find("first")]), np.cumsum(file.lane_steps))
    add_spans(into, columns, spans(stops, file.steps))


def _stacks(frames: Column, field: Field, starts: Array) -> Array:
    """The values whose first frames are these."""
    rows = np.unique(starts[:, None] + np.arange(stack_of(field)[1]))
    if len(rows) and (rows[0] < 0 or rows[-1] >= frames.rows):
        raise DemoError("The saved buffer is damaged: it lacks frames.")
    return decode(field, frames.take(rows) if len(rows) else rows, rows.searchsorted(starts))
