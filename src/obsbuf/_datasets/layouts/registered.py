"""Formats that other packages add: makes columns of what their readers give."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from obsbuf._datasets.collection import ORIGINAL, Collection
from obsbuf._datasets.columns import Column, ReadAhead
from obsbuf._datasets.containers.base import Group, Handles
from obsbuf._datasets.errors import DemoError, listed, shown
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.options import Options
from obsbuf._datasets.registry import readers
from obsbuf._datasets.roles import ROLES
from obsbuf._errors import brief
from obsbuf._memory.packing import Array, Spec

_DETAILS = ("name", "success", "metadata", "task")


def read(root: Group, into: Builder) -> bool:
    """Whether one of them knew the file."""
    if (file := root.container.for_readers()) is None or not _try(file, root, into):
        return False
    into.result.metadata = root.attributes()
    return True


def read_path(path: Path, options: Options, handles: Handles) -> Collection | None:
    """What the first of the readers of paths that knows this input makes of it."""
    into = Builder(path.name, options)
    if "mapping" in options or not os.path.exists(path) or not _try(path, None, into):  # noqa: PTH110
        return None
    status = path.stat()
    handles.stamps[path] = status.st_size, status.st_mtime_ns
    into.result.conventions[ORIGINAL] = into.result.format
    return into.result


def _try(argument: Any, root: Group | None, into: Builder) -> bool:
    for name, reader in readers(of_paths=root is None).items():
        if (episodes := reader(argument)) is None:
            continue
        into.result.format = name
        for number, given in enumerate(episodes):
            if unknown := given.keys() - {*ROLES, *_DETAILS}:
                keys = listed([*ROLES, *_DETAILS], 20)
                raise DemoError(f"The {shown(name)} reader gave {listed(unknown)}; use {keys}.")
            with into.attempt(title := str(given.get("name", f"episode_{number}"))):
                _add(title, given, root, into)
        return True
    return False


def _add(title: str, given: Mapping[str, Any], root: Group | None, into: Builder) -> None:
    parts = {role: _lazy(given[role], root) for role in ROLES if role in given}
    success = given.get("success")
    if success is not None and (np.size(success) != 1 or success not in (True, False)):
        raise DemoError(f"its reader gave {brief(success)} for success, and not a bool.")
    success = None if success is None else bool(success)
    if not isinstance(task := given.get("task"), str | None):
        raise DemoError(f"its reader gave {brief(task)} for task, and not a str.")
    details = {"success": success, "stated_task": str(task) if task else None}
    into.add(title, parts, metadata=dict(given.get("metadata", {})).copy, **details)


def _lazy(value: Any, root: Group | None) -> Any:
    if root is not None and (name := root.container.name_of(value)) is not None:
        return root.find(name)
    if isinstance(value, Mapping):
        return {key: _lazy(child, root) for key, child in value.items()}
    if isinstance(value, tuple):
        return tuple(_lazy(child, root) for child in value)
    if value is None:
        return None
    is_array = isinstance(getattr(value, "dtype", None), np.dtype) and hasattr(value, "shape")
    if not (array := value if is_array else np.asarray(value)).shape or (
        array.dtype.kind not in "biufO"
    ):
        raise DemoError(f"its reader gave {brief(value)}, and not rows of numbers.")
    return _Sliced(array)


class _Sliced(Column):
    """Anything with a NumPy dtype that can be sliced, such as a memory map or a Zarr array."""

    def __init__(self, array: Any) -> None:
        super().__init__(
            array.shape[0], Spec(tuple(array.shape[1:]), array.dtype.newbyteorder("="))
        )
        self._array = array

    def read(self, start: int, stop: int, ahead: ReadAhead | None = None) -> Array:
        rows = np.asarray(self._array[start:stop], self.item.dtype)
        if rows.shape != (shape := (stop - start, *self.item.shape)):
            raise DemoError(f"A reader's array gave rows of shape {rows.shape}, not {shape}.")
        return rows
