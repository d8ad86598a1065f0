"""Pickling between the parent and its workers."""

import io
import pickle
from typing import Any

import cloudpickle


class Codec:
    """cloudpickle, except for classes that a fork gave to both sides.

    It would rebuild a script's own class as a second one, so that an Enum member stopped being
    equal to itself and `except` missed an error. A forked worker has the class at the same address.
    """

    def __init__(self, *, forked: bool) -> None:
        self._inherited = _unimportable_classes() if forked else {}

    def dumps(self, value: object) -> bytes:
        pickler = _Pickler(file := io.BytesIO())
        pickler.inherited = self._inherited
        pickler.dump(value)
        return file.getvalue()

    def loads(self, data: Any) -> Any:
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.inherited = self._inherited
        return unpickler.load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    inherited: dict[int, type]

    def persistent_id(self, part: object) -> int | None:
        return id(part) if id(part) in self.inherited else None


class _Unpickler(pickle.Unpickler):
    inherited: dict[int, type]

    def persistent_load(self, address: int) -> type:
        return self.inherited[address]


def _unimportable_classes() -> dict[int, type]:
    seen: dict[int, type] = {}
    pending: list[type] = [object]
    while pending:
        if id(kind := pending.pop()) not in seen:
            seen[id(kind)] = kind
            pending += type.__subclasses__(kind)
    return {
        address: kind
        for address, kind in seen.items()
        if vars(kind).get("__module__") == "__main__" or "<locals>" in kind.__qualname__
    }
