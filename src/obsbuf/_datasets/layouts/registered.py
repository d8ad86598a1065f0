"""Formats that other packages add: makes columns of what their readers give."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from obsbuf._datasets.columns import InMemory
from obsbuf._datasets.containers.base import Group
from obsbuf._datasets.errors import DemoError, listed, shown
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.registry import READERS, installed_readers
from obsbuf._datasets.roles import ROLES
from obsbuf._errors import brief

_DETAILS = ("name", "success", "metadata", "task")


def read(root: Group, into: Builder) -> bool:
    """Whether one of them knew the file."""
    if (file := root.container.for_readers()) is None:
        return False
    for name, reader in (installed_readers() | READERS).items():
        if (episodes := reader(file)) is None:
            continue
        into.result.format, into.result.metadata = name, root.attributes()
        for number, given in enumerate(episodes):
            if unknown := given.keys() - {*ROLES, *_DETAILS}:
                keys = listed([*ROLES, *_DETAILS], 20)
                raise DemoError(f"The {shown(name)} reader gave {listed(unknown)}; use {keys}.")
            with into.attempt(title := str(given.get("name", f"episode_{number}"))):
                parts = {role: _lazy(given[role], root) for role in ROLES if role in given}
                success = given.get("success")
                if success is not None and (np.size(success) != 1 or success not in (True, False)):
                    raise DemoError(
                        f"its reader gave {brief(success)} for success, and not a bool."
                    )
                success = None if success is None else bool(success)
                if not isinstance(task := given.get("task"), str | None):
                    raise DemoError(f"its reader gave {brief(task)} for task, and not a str.")
                metadata = dict(given.get("metadata", {}))
                details = {"success": success, "stated_task": str(task) if task else None}
                into.add(title, parts, metadata=metadata.copy, **details)
        return True
    return False


def _lazy(value: Any, root: Group) -> Any:
    if (name := root.container.name_of(value)) is not None:
        return root.find(name)
    if isinstance(value, Mapping):
        return {key: _lazy(child, root) for key, child in value.items()}
    if isinstance(value, tuple):
        return tuple(_lazy(child, root) for child in value)
    if value is None:
        return None
    if not (array := np.asarray(value)).ndim or array.dtype.kind not in "biufO":
        raise DemoError(f"its reader gave {brief(value)}, and not rows of numbers.")
    return InMemory(array)
