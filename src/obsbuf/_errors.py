"""The errors raised when a value or a declaration breaks a contract."""

import sys
import warnings
from collections.abc import Sequence


class ContractError(ValueError):
    """A value does not fit its declaration.

    `path`, `expected`, `found` and `fix` describe the first faulty field. `errors` has one error
    for each faulty field, and the message lists them all.
    """

    def __init__(self, path: str, expected: object, found: object, fix: str) -> None:
        super().__init__(path, expected, found, fix)  # these arguments are what pickles
        self.path = path
        self.expected = expected
        self.found = found
        self.fix = fix
        self._others: tuple[ContractError, ...] = ()
        self._origin = ""

    @property
    def errors(self) -> tuple["ContractError", ...]:
        return (self, *self._others)

    def __str__(self) -> str:
        origin = f"{self._origin}: " if self._origin else ""
        if not self._others:
            return origin + self._line()
        lines = (f"  {error._line()}" for error in self.errors)
        return "\n".join([f"{origin}{len(self.errors)} fields are wrong:", *lines])

    def _line(self) -> str:
        expected = f"shape {self.expected}" if isinstance(self.expected, tuple) else self.expected
        line = f"expected {expected}, found {self.found}. {self.fix}"
        return f"{printable(self.path)}: {line}" if self.path else line


class ShapeError(ContractError):
    """A shape differs from the declared one, or could be read in two ways."""


class DTypeError(ContractError):
    """A dtype or a value cannot become the declared dtype without an unasked-for loss."""


class DeviceError(ContractError):
    """A value is on the wrong device, or a device does not exist."""


class StructureError(ContractError):
    """A key is missing or unknown, or a container is of the wrong kind."""


def together(errors: Sequence[ContractError]) -> ContractError:
    """Return the first error, carrying the rest."""
    errors[0]._others = tuple(errors[1:])
    return errors[0]


def with_origin(error: ContractError, origin: str) -> ContractError:
    """Return the error, saying where its value came from."""
    error._origin = origin
    return error


def warn(message: str) -> None:
    """Warn at the line that called into obsbuf, however many of its calls lie between."""
    level, frame = 2, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "obsbuf":
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def warn_unused(option: str, reason: str) -> None:
    """From a public function, for an option that it was given and that can do nothing."""
    warnings.warn(f"obsbuf: {option} has no effect, as {reason}.", stacklevel=3)


def printable(text: str) -> str:
    """Return a user's text in a form that cannot move a terminal's cursor or break a line."""
    return text if text.isprintable() else repr(text)


def brief(value: object) -> str:
    """Return a `repr` short enough for a message."""
    text = printable(repr(value))
    return text if len(text) <= 80 else f"{text[:77]}..."
