"""The file that makes a folder of shards one save. docs/ray.md describes the format."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

from obsbuf._errors import brief
from obsbuf._files.atomic import replacing

_NAME, _FORMAT, _VERSION = "shards.json", "obsbuf-shards", 1
_MAX_BYTES = 1 << 20


def files_of(folder: Path, token: str, shards: int) -> list[Path]:
    return [folder / f"shard-{number}-{token}.h5" for number in range(shards)]


def write(folder: Path, state: dict[str, Any]) -> None:
    content = {"format": _FORMAT, "version": _VERSION, "crc32": _checksum(state), "state": state}
    with replacing(folder / _NAME) as file:
        rest = json.dumps(content).encode()
        while rest:
            rest = rest[file.write(rest) :]


def read(folder: Path) -> dict[str, Any]:
    with (folder / _NAME).open("rb") as file:
        text = file.read(_MAX_BYTES)
    try:
        content = json.loads(text)
        state: dict[str, Any] = content["state"]
        if content["format"] != _FORMAT:
            cause = "it is not a saved sharded buffer"
        elif content["version"] != _VERSION:
            cause = f"its version is {brief(content['version'])}, not {_VERSION}: upgrade obsbuf"
        elif content["crc32"] != _checksum(state) or not re.fullmatch("[0-9a-f]+", state["token"]):
            cause = f"{_NAME} is damaged"
        else:
            return state
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        cause = f"{_NAME} is damaged ({brief(error)})"
    raise ValueError(f"Cannot load {str(folder)!r}: {cause}.")


def _checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state).encode())
