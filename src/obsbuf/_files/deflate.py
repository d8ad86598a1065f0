"""Gzip chunks and checksums: by ISA-L where it is installed, which is several times as fast."""

import importlib
import importlib.util
import zlib
from typing import Any

fast: Any = importlib.import_module("isal.isal_zlib") if importlib.util.find_spec("isal") else zlib


def crc32(data: Any, previous: int) -> int:
    """Of any contiguous array."""
    return int(fast.crc32(data, previous)) if data.size else previous


def deflate(data: Any, level: int) -> bytes:
    return bytes((fast if level == 1 else zlib).compress(data, level))  # its other levels differ


def inflate(data: bytes, size: int) -> bytes | None:
    """None unless it comes to exactly `size` bytes, with the right checksum."""
    inflater = fast.decompressobj()
    try:
        result: bytes = inflater.decompress(data, size + 1)
    except fast.error:
        return None
    return result if inflater.eof and len(result) == size else None
