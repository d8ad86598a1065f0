"""The records of a TFRecord file, each a `tf.train.Example`.

A record may hold hundreds of megabytes, all of which a protobuf library would load. So its few
kinds of field are walked here, and values stay on disk.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from obsbuf._datasets.containers.ranges import File
from obsbuf._datasets.errors import DemoError, needing
from obsbuf._memory.packing import Array

with needing("rlds", "Reading RLDS"):
    import google_crc32c

BYTES, FLOATS, INTEGERS = 1, 2, 3  # the fields of a `Feature`
_HEAD, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_PIECE_BYTES, _WINDOW_BYTES = 1 << 20, 1 << 10
_MAX_KEYS = 1 << 16


class Values(NamedTuple):
    """Where a feature's packed numbers lie, or the fields that hold its strings."""

    kind: int
    start: int
    stop: int


class Record:
    __slots__ = ("_is_checked", "file", "number", "start", "stop")

    def __init__(self, file: File, number: int, start: int, stop: int) -> None:
        self.file, self.number, self.start, self.stop = file, number, start, stop
        self._is_checked = False

    def check(self) -> None:
        """Compare the checksum, the first time that a process wants values."""
        if self._is_checked:
            return
        crc = 0
        for at in range(self.start, self.stop, _PIECE_BYTES):
            crc = google_crc32c.extend(crc, self.file.read(at, min(at + _PIECE_BYTES, self.stop)))
        if _masked(crc) != _CHECKSUM.unpack(self.file.read(self.stop, self.stop + 4))[0]:
            raise self._damage("its checksum is wrong")
        self._is_checked = True

    def features(self) -> dict[str, Values]:
        found, reader = {}, _Reader(self)
        for _, *features in reader.fields(self.start, self.stop):
            for count, (_, *entry) in enumerate(reader.fields(*features)):
                parts = {number: span for number, *span in reader.fields(*entry, most=2)}
                if parts.keys() != {1, 2} or count >= _MAX_KEYS:
                    raise self.malformed()
                start, stop = parts[1]
                key = reader.read(start, min(stop, start + 4096)).decode("utf-8", "replace")
                found[key] = Values(0, 0, 0)  # an empty one need not say its kind
                for kind, start, stop in reader.fields(*parts[2], most=1):
                    if kind != BYTES and start < stop:
                        ((_, start, stop),) = reader.fields(start, stop, most=1)
                    found[key] = Values(kind, start, stop)
        return found

    def strings(self, values: Values, most: int) -> Array:
        """Where each starts and stops. It gives up after one more than `most`."""
        fields = zip(range(most + 1), _Reader(self).fields(*values[1:]), strict=False)
        spans = np.fromiter((at for _, field in fields for at in field[1:]), np.int64)
        return spans.reshape(-1, 2)

    def integer_stops(self, values: Values) -> Iterator[Array]:
        """Where each stops, a piece at a time."""
        for at in range(values.start, values.stop, _PIECE_BYTES):
            data = self.file.read(at, min(at + _PIECE_BYTES, values.stop))
            yield np.flatnonzero(np.frombuffer(data, np.uint8) < 0x80) + (at + 1)

    def integers(self, start: int, stop: int) -> Array:
        data = np.frombuffer(self.file.read(start, stop), np.uint8)
        last = np.flatnonzero(data < 0x80)
        first = np.concatenate([[0], last[:-1] + 1])[: len(last)]
        values = data[last].astype(np.int64)
        for back in range(1, 11):  # the last byte has the highest bits
            if not (longer := np.flatnonzero(last - first >= back)).size:
                return values
            values[longer] = values[longer] << 7 | data[last[longer] - back] & 0x7F
        raise self.malformed()

    def malformed(self) -> DemoError:
        self.check()
        return self.error("is not a tf.train.Example as TensorFlow writes it.")

    def error(self, text: str) -> DemoError:
        return self.file.error(f"has a record, number {self.number:,}, that {text}")

    def _damage(self, cause: str) -> DemoError:
        return self.error(f"is damaged: {cause}. Copy the file again.")


class _Reader:
    """Reads a little ahead, since most fields are short."""

    def __init__(self, record: Record) -> None:
        self._record, self._start, self._data = record, 0, b""

    def read(self, start: int, stop: int) -> bytes:
        if not self._start <= start <= stop <= self._start + len(self._data):
            self._start, self._data = start, self._record.file.read(start, stop + _WINDOW_BYTES)
        return self._data[start - self._start : stop - self._start]

    def fields(self, start: int, stop: int, *, most: int = -1) -> Iterator[tuple[int, int, int]]:
        """The number, start and stop of each. Every field of an `Example` has a length."""
        while start < stop:
            tag, *digits = self.read(start, min(start + 11, stop))
            length, digit = 0, 0x80
            for used, digit in enumerate(digits):
                length, start = length | (digit & 0x7F) << 7 * used, start + 1
                if digit < 0x80:
                    break
            if tag & 0x87 != 2 or digit >= 0x80 or start + 1 + length > stop or not most:
                raise self._record.malformed()
            yield tag >> 3, start + 1, (start := start + 1 + length)
            most -= 1


def records(file: File) -> Iterator[Record]:
    at, number = 0, 0
    while at < file.size:
        head = file.read(at, at + _HEAD.size)
        length, crc = _HEAD.unpack(head.ljust(_HEAD.size, b"\0"))
        record = Record(file, number, at + _HEAD.size, at + _HEAD.size + length)
        if len(head) == _HEAD.size and _masked(google_crc32c.value(head[:8])) != crc:
            if not at:
                raise file.error(
                    "is not an uncompressed TFRecord file, or is damaged at its start."
                )
            raise record._damage("the checksum of its length is wrong")
        if (at := record.stop + _CHECKSUM.size) > file.size:
            raise file.error(f"is truncated: it ends inside record {number:,}. Copy it again.")
        yield record
        number += 1


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
