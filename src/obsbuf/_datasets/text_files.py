"""Reads the small text files that go with demonstrations, such as sidecars and mappings."""

import json
import os
import re
import stat
from pathlib import Path
from typing import Any

from obsbuf._datasets.errors import DemoError, shown

MAX_TEXT_BYTES = 1 << 26
LFS_START = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, not the data. Run `git lfs pull`, or download the file itself."
SIDECAR_ADVICE = "Repair it, or move it away to read the arrays without it."


def read_text(path: Path) -> str:
    """A small text file in any Unicode encoding."""
    if (size := regular_file(path).st_size) > MAX_TEXT_BYTES:
        raise DemoError(
            f"{shown(path)}: expected at most {MAX_TEXT_BYTES:,} bytes, found {size:,}."
        )
    try:
        data = path.read_bytes()
        if data.startswith(LFS_START):
            raise DemoError(f"{shown(path)} {LFS_ADVICE}")
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise DemoError(f"{shown(path)}: {error.strerror}.") from None
    except UnicodeError as error:
        raise DemoError(f"{shown(path)} is not Unicode text ({error}). Save it as UTF-8.") from None


def read_sidecar(path: Path) -> dict[str, Any] | None:
    """The JSON object in a file, or None if there is no such file."""
    return parsed(read_text(path), shown(path), SIDECAR_ADVICE) if path.exists() else None


def parsed(text: str | bytes, where: str, fix: str = "Repair it.") -> dict[str, Any]:
    """The JSON object in a file, or in one of its lines."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        is_line = isinstance(text, str) and "\n" not in text
        cause = str(error).replace("line 1 column", "column") if is_line else error
        raise DemoError(f"{where} is not valid JSON ({cause}). {fix}") from None
    if not isinstance(document, dict):
        raise DemoError(f"{where} does not hold a JSON object. {fix}")
    return document


def regular_file(path: Path) -> os.stat_result:
    try:
        status = path.stat()
    except OSError as error:
        raise DemoError(f"{shown(path)}: {error.strerror}.") from None
    if not stat.S_ISREG(status.st_mode):
        raise DemoError(f"{shown(path)} is not a regular file.")
    return status


def json_value(text: Any) -> Any:
    """What an attribute such as `env_args` holds, as JSON or parsed already. None if invalid."""
    try:
        return json.loads(text) if isinstance(text, str) else text
    except (ValueError, RecursionError):
        return None


def json_object(text: Any) -> dict[str, Any]:
    return value if isinstance(value := json_value(text), dict) else {}
