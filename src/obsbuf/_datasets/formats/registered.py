"""Formats that other packages add: makes columns of what their readers give."""

from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from obsbuf._datasets.collection import ROLES, Collection
from obsbuf._datasets.columns import Held
from obsbuf._datasets.errors import DemoError, listed, shown
from obsbuf._datasets.hdf5.tree import Group
from obsbuf._datasets.registry import READERS, installed_readers
from obsbuf._errors import brief

_DETAILS = ("name", "success", "metadata")


def read(root: Group, into: Collection) -> bool:
    """Whether one of them knew the file."""
    file = root.file.open()
    for name, reader in (installed_readers() | READERS).items():
        if (episodes := reader(file)) is None:
            continue
        into.format, into.metadata = name, root.attributes()
        for number, given in enumerate(episodes):
            if unknown := given.keys() - {*ROLES, *_DETAILS}:
                keys = listed([*ROLES, *_DETAILS], 20)
                raise DemoError(f"The {shown(name)} reader gave {listed(unknown)}; use {keys}.")
            with into.attempt(title := str(given.get("name", f"episode_{number}"))):
                parts = {role: _lazy(given[role], root, file) for role in ROLES if role in given}
                success = given.get("success")
                if success is not None and (np.size(success) != 1 or success not in (True, False)):
                    raise DemoError(
                        f"its reader gave {brief(success)} for success, and not a bool."
                    )
                success = None if success is None else bool(success)
                metadata = dict(given.get("metadata", {}))
                into.add(title, parts, metadata=metadata.copy, success=success)
        return True
    return False


def _lazy(value: Any, root: Group, file: Any) -> Any:
    if isinstance(value, h5py.Dataset | h5py.Group):
        if value.file != file:
            raise DemoError(f"{shown(value.name)} is in another file; give it as an array.")
        return root.find(value.name)
    if isinstance(value, Mapping):
        return {key: _lazy(child, root, file) for key, child in value.items()}
    if isinstance(value, tuple):
        return tuple(_lazy(child, root, file) for child in value)
    if value is None:
        return None
    if not (array := np.asarray(value)).ndim or array.dtype.kind not in "biufO":
        raise DemoError(f"its reader gave {brief(value)}, and not rows of numbers.")
    return Held(array)
