"""Reads the members of a zip at random. Nothing is unpacked, so no name can lead anywhere.

`zipfile` holds half a kilobyte for each member, of which a Zarr store may have a million, and it
inflates a member from its start for every seek backwards.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from obsbuf._datasets.containers.base import Handles
from obsbuf._datasets.containers.ranges import File
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._files.deflate import fast

BLOCK_BYTES = 1 << 20
_MOST_MARKS, _MARK_BYTES = 256, 48 << 10  # the places in one member at which inflating can resume
_INPUT_BYTES = 1 << 16
_BEST_RATIO = 1032  # of deflate
_STORED, _DEFLATED, _ENCRYPTED = 0, 8, -1
_METHODS = {_ENCRYPTED: "encrypted", 9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "Zstandard"}
_ENTRY, _LOCAL = struct.Struct("<4s4x2H4x3I3H8xI"), struct.Struct("<4s22x2H")
_WIDE = 0xFFFFFFFF  # stands for a number that is in the entry's Zip64 field
_AGAIN = "Copy it again, or check that its writer finished."


class Entry(NamedTuple):
    size: int
    packed: int
    offset: int
    method: int
    crc: int


def entries(file: File) -> Iterator[tuple[str, Entry]]:
    """The files in a zip. Of those with one name, the last counts."""
    try:
        yield from _entries(file)
    except struct.error:
        raise file.error(f"is damaged: its list of members cannot be read. {_AGAIN}") from None


def _entries(file: File) -> Iterator[tuple[str, Entry]]:
    tail = file.read(max(0, file.size - (1 << 16) - 128), file.size)
    if (end := tail.rfind(b"PK\5\6")) < 0:
        if file.read(0, 2) == b"PK":
            raise file.error(f"is truncated: its list of members is missing. {_AGAIN}")
        raise file.error(f"is not a zip archive{'' if file.size else ' (it is empty)'}.")
    length, start = struct.unpack_from("<2I", tail, end + 12)
    if tail[end - 20 : end - 16] == b"PK\6\7":
        (wide,) = struct.unpack_from("<Q", tail, end - 12)
        length, start = struct.unpack("<2Q", file.read(wide + 40, wide + 56))
    data, at, stop, total = b"", 0, start + length, 0
    while at < len(data) or start < stop:
        if len(data) - at < 1 << 18 and start < stop:  # more than any entry takes
            data, at = data[at:] + file.read(start, min(start + BLOCK_BYTES, stop)), 0
            start += BLOCK_BYTES
        mark, flags, method, crc, packed, size, *lengths, offset = _ENTRY.unpack_from(data, at)
        if mark != b"PK\1\2":
            raise struct.error
        extra = at + _ENTRY.size + lengths[0]
        name = data[at + _ENTRY.size : extra].decode("utf-8", "surrogateescape")
        if _WIDE in (size, packed, offset):
            size, packed, offset = _widened(data[extra : extra + lengths[1]], size, packed, offset)
        at, total = at + _ENTRY.size + sum(lengths), total + packed
        is_possible = size == packed if method == _STORED else size <= _BEST_RATIO * packed
        if flags & 1 or method not in (_STORED, _DEFLATED):
            kind = _METHODS.get(_ENCRYPTED if flags & 1 else method, f"of method {method}")
            fix = "Zip it again, stored or deflated."
            raise file.error(f"has a member that is {kind}: {shown(name)}. {fix}")
        if not is_possible or max(total, offset + packed) > file.size:
            claim = f"{shown(name)} claims more bytes than the archive can hold"
            raise file.error(f"is damaged, or a zip bomb: {claim}.")
        if name.startswith("/") or ".." in name.replace("\\", "/").split("/"):
            raise file.error(f"has a member {shown(name)}, which is outside the archive.")
        if not name.endswith("/"):
            yield name, Entry(size, packed, offset, method, crc)


def _widened(extra: bytes, *numbers: int) -> list[int]:
    while (header := struct.unpack_from("<2H", extra))[0] != 1:
        extra = extra[4 + header[1] :]
    wide = iter(struct.unpack_from(f"<{numbers.count(_WIDE)}Q", extra, 4))
    return [next(wide) if number == _WIDE else number for number in numbers]


class ZipMember:
    """Its checksum is compared once it has been read from start to end."""

    __slots__ = ("_checked", "_entry", "_file", "_handles", "_name", "_start", "size")

    def __init__(self, file: File, name: str, entry: Entry, handles: Handles) -> None:
        self._file, self._name, self._entry, self._handles = file, name, entry, handles
        self.size, self._checked = entry.size, (0, 0)  # how many bytes, and their checksum
        header = file.read(entry.offset, entry.offset + _LOCAL.size)
        if len(header) < _LOCAL.size or not header.startswith(b"PK\3\4"):
            raise self._damage()
        self._start = entry.offset + _LOCAL.size + sum(_LOCAL.unpack(header)[1:])

    @property
    def is_compressed(self) -> bool:
        return self._entry.method == _DEFLATED

    def head(self, size: int) -> bytes:
        """The first bytes, without inflating a whole block."""
        if not self.is_compressed:
            return self.read(0, size)
        return self._inflate(zlib.decompressobj(-15), 0, min(size, self.size))[0]

    def read(self, start: int, stop: int) -> bytes:
        """As a slice."""
        if start >= (stop := min(stop, self.size)):
            return b""
        if self.is_compressed:
            firsts = range(start - start % BLOCK_BYTES, stop, BLOCK_BYTES)
            return b"".join(
                memoryview(self._block(first // BLOCK_BYTES))[max(0, start - first) : stop - first]
                for first in firsts
            )
        data = self._file.read(self._start + start, self._start + stop)
        done, crc = self._checked
        if len(data) != stop - start:
            raise self._damage()
        if start <= done < stop:
            self._checked = stop, self._crc(memoryview(data)[done - start :], stop, crc)
        return data

    def _block(self, number: int) -> bytes:
        """Inflates from the nearest mark before it, and leaves one after it for the next."""
        key, cache, marks = (self._file, self._start), self._handles.cache, self._handles.marks
        if (block := cache.get((key, number))) is not None:
            return block  # type: ignore[no-any-return]
        count = -(-self.size // BLOCK_BYTES)
        stride, first = -(-count // _MOST_MARKS), number
        while not (mark := marks.get((key, first))) and first:
            first -= 1
        if mark:
            inflater, used, crc = mark[0].copy(), mark[1], mark[2]
        else:  # only zlib's can be copied
            inflater, used, crc = (zlib if count > 1 else fast).decompressobj(-15), 0, 0
        for after in range(first + 1, number + 2):
            stop = min(after * BLOCK_BYTES, self.size)
            block, used = self._inflate(inflater, used, stop - (after - 1) * BLOCK_BYTES)
            crc = self._crc(block, stop, crc)
            if after < count and (after > number or not after % stride):
                size = _MARK_BYTES + len(inflater.unconsumed_tail)
                marks.put((key, after), (inflater.copy(), used, crc), size)
        if first == number and first % stride:
            marks.drop((key, first))
        cache.put((key, number), block, len(block))
        return block  # type: ignore[no-any-return]

    def _inflate(self, inflater: Any, used: int, size: int) -> tuple[bytes, int]:
        """The next `size` bytes, and how much of the input the inflater has then been given."""
        parts = []
        while size:
            if not (data := inflater.unconsumed_tail):
                stop = min(used + min(_INPUT_BYTES, size + 1024), self._entry.packed)
                data, used = self._file.read(self._start + used, self._start + stop), stop
            try:
                parts.append(inflater.decompress(data, size))
            except (zlib.error, fast.error):
                raise self._damage() from None
            size -= len(parts[-1])
            if size and (inflater.eof or not (data or parts[-1])):
                raise self._damage()
        return b"".join(parts), used

    def _crc(self, data: Any, stop: int, previous: int) -> int:
        if (crc := int(fast.crc32(data, previous))) != self._entry.crc and stop == self.size:
            raise self._damage()
        return crc

    def _damage(self) -> DemoError:
        return self._file.error(f"is damaged in {shown(self._name)}. {_AGAIN}")
