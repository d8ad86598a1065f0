"""A folder of shards, and the manifest that makes them one save. docs/formats.md describes it."""

import contextlib
import json
import re
import secrets
import zlib
from pathlib import Path
from typing import Any

import ray

from obsbuf._distributed.connection import Connection
from obsbuf._distributed.coordinator import Saved
from obsbuf._errors import brief
from obsbuf._files.atomic import replacing

_NAME, _FORMAT, _VERSION = "shards.json", "obsbuf-shards", 1
_MAX_BYTES = 1 << 20


def save(connection: Connection, folder: Path, state: dict[str, Any]) -> None:
    """`state` is the client's part of the manifest."""
    token, stale = secrets.token_hex(8), []
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileNotFoundError, ValueError):
        stale = read(folder)[1]
    files = _files_of(folder, token, len(connection.shards))
    calls = {
        shard: connection.send(shard, "save", str(files[shard])) for shard in connection.running()
    }
    try:
        ray.wait([*calls.values()], num_returns=len(calls) or 1)  # so none writes after an error
        replies = [r for shard, call in calls.items() if (r := connection.receive(shard, call))]
        if len(replies) < len(files):
            raise RuntimeError("Nothing was saved, as a shard is down. Try again later.")
        if not all(file.exists() for file in files):
            raise OSError(f"Nothing was saved: the nodes do not share {str(folder)!r}.")
        generations, lead = [reply.generation for reply in replies], connection.consult("lead")
    except BaseException:
        _remove(files)
        raise
    _write(
        folder,
        state | {"token": token, "lives": generations, "limit": connection.limit, "lead": lead},
    )
    saves = [Saved(str(file), reply.value) for file, reply in zip(files, replies, strict=True)]
    # One that died after it wrote its file has restarted from the earlier save.
    for shard in connection.consult("note_save", saves, generations):
        ray.kill(connection.shards[shard], no_restart=False)
    _remove(stale)


def _write(folder: Path, state: dict[str, Any]) -> None:
    content = {"format": _FORMAT, "version": _VERSION, "crc32": _checksum(state), "state": state}
    with replacing(folder / _NAME) as file:
        rest = json.dumps(content).encode()
        while rest:
            rest = rest[file.write(rest) :]


def read(folder: Path) -> tuple[dict[str, Any], list[Path]]:
    """The state in the manifest, and each shard's file."""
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
            return state, _files_of(folder, state["token"], len(state["lives"]))
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        cause = f"{_NAME} is damaged ({brief(error)})"
    raise ValueError(f"Cannot load {str(folder)!r}: {cause}.")


def _files_of(folder: Path, token: str, shards: int) -> list[Path]:
    return [folder / f"shard-{number}-{token}.h5" for number in range(shards)]


def _remove(files: list[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)


def _checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state).encode())
