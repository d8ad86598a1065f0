"""Snapshots of the values and errors that pass between a vector env and its runners."""

import copy
import io
import pickle
import traceback
from typing import Any, Protocol

import cloudpickle

from obsbuf._errors import ContractError, with_origin


class Codec(Protocol):
    def dumps(self, value: object) -> Any: ...

    def dumps_error(self, error: BaseException, env: int) -> Any:
        """For `loads`, and naming the env, which is -1 if there is none."""

    def loads(self, data: Any) -> Any: ...


class LocalCodec:
    """Copies, as they would be with workers. An error is the env's own, with its traceback."""

    def dumps(self, value: object) -> list[Any]:
        try:
            return [copy.deepcopy(value)]
        except Exception:  # such as a lock or a window, which need not cross here
            return [value]

    def dumps_error(self, error: BaseException, env: int) -> list[Any]:
        if env >= 0 and isinstance(error, ContractError):
            _name_origin(error, f"env {env}")
        elif env >= 0 and (note := f"In env {env}.") not in getattr(error, "__notes__", ()):
            error.add_note(note)
        return [error]

    def loads(self, data: list[Any]) -> Any:
        return data[0]


class PickleCodec:
    """cloudpickle, except for classes that a fork gave to both sides.

    It would rebuild a script's own class as a second one, so that an Enum member stopped being
    equal to itself and `except` missed an error. A forked worker has the class at the same address.

    With `keeps_errors`, an env's error keeps its arguments, and only a note names the env.
    """

    def __init__(self, *, forked: bool, keeps_errors: bool = False) -> None:
        self._keeps_errors = keeps_errors
        self._inherited = _unimportable_classes() if forked else {}

    def dumps(self, value: object) -> bytes:
        pickler = _Pickler(file := io.BytesIO())
        pickler.inherited = self._inherited
        pickler.dump(value)
        return file.getvalue()

    def dumps_error(self, error: BaseException, env: int) -> bytes:
        """The error under its own type if it can name the env and cross; else as a RuntimeError."""
        origin = f"env {env}" if env >= 0 else "a worker"
        if isinstance(error, ContractError):
            return self.dumps(_name_origin(error, origin))
        trace = f"In the process of {origin}:\n{''.join(traceback.format_exception(error))}"
        summary = "".join(traceback.format_exception_only(error))
        plain = RuntimeError(f"{origin}: {summary.rstrip()}")
        plain.add_note(trace.rstrip())
        try:
            if isinstance(error, Exception) and (self._keeps_errors or _put_first(error, origin)):
                error.add_note(trace.rstrip())
                data = self.dumps(error)
                if str(error) == str(self.loads(data)):
                    return data
        except Exception:  # whatever its pickling does, the plain error still says it all
            pass
        return self.dumps(plain)

    def loads(self, data: Any) -> Any:
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.inherited = self._inherited
        return unpickler.load()


def _put_first(error: Exception, origin: str) -> bool:
    """Begin its message with `origin`. False if it has no such message."""
    if not all(isinstance(part, str) for part in error.args):
        return False
    first, *rest = error.args or ("",)
    error.args = (f"{origin}: {first}", *rest)
    if isinstance(error, ImportError):  # which prints `msg`, not its arguments
        error.msg = error.args[0]
    return origin in str(error)


def _name_origin(error: ContractError, origin: str) -> ContractError:
    if error._origin:  # from `shape_checked`, whose paths start at an argument or the result
        return with_origin(error, f"{origin}: {error._origin}")
    for each in error.errors:  # as in the user's schema
        each.path = each.path.removeprefix("obs/")
    return with_origin(error, origin)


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
