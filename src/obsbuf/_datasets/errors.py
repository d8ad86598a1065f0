"""The error for a file that cannot be read, and the wording that such errors share."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from obsbuf._errors import printable, warn


class DemoError(ValueError):
    """A demonstration file cannot be read, or cannot give what was asked of it."""


def shown(name: str | os.PathLike[str]) -> str:
    """A name from a file, or of one, as text of a sane length."""
    text = os.fspath(name)
    return printable(text if len(text) <= 300 else f"{text[:150]}...{text[-150:]}")


def warn_of_ignored(texts: Iterable[str]) -> None:
    """Without the prefix that strict programs stop at: one set of options may serve many files."""
    for text in texts:
        warn(f"Ignored: {text}.")


def listed(names: Iterable[str], most: int = 8) -> str:
    every = list(names)
    more = f" and {len(every) - most:,} more" if len(every) > most else ""
    return ", ".join(map(shown, every[:most])) + more if every else "none"


@contextlib.contextmanager
def needing(extra: str, purpose: str) -> Iterator[None]:
    """Around the import of a format's library: the error for a missing one names the extra."""
    try:
        yield
    except ImportError as error:
        fix = f"Run: pip install 'obsbuf[{extra}]'"
        raise DemoError(f"{purpose} needs {error.name or error}, which is missing. {fix}") from None
