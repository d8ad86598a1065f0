"""Turns a user's mistake into one message and exit status 2."""

import contextlib
import sys
from collections.abc import Iterator

import gymnasium
import typer

from obsbuf._errors import ContractError, printable

_MISTAKES: tuple[type[Exception], ...] = (ContractError, MemoryError, gymnasium.error.Error)


@contextlib.contextmanager
def reported(*others: type[Exception]) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        raise typer.Exit from None
    except _MISTAKES + others as error:
        text = str(error)
        if isinstance(error, OSError) and error.filename and error.strerror:
            text = f"{printable(str(error.filename))}: {error.strerror}."
        print("obsbuf:", "\n".join(map(printable, text.split("\n"))), file=sys.stderr)
        raise typer.Exit(2) from None
