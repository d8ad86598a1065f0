"""What the JSON of an array says, in the same terms for Zarr 2 and 3."""

import base64
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from obsbuf._datasets.containers.zarr.codecs import Decoder, decoder
from obsbuf._datasets.errors import DemoError
from obsbuf._errors import brief
from obsbuf._memory.packing import Array, Shape

Codecs = list[tuple[str, dict[str, Any]]]  # in the order in which they were applied
_PICKLES = {"pickle", "msgpack2", "json2"}
_TEXT, _BYTES = "vlen-utf8", ("vlen-bytes", "vlen-array")
_MAX_AXES = 32


class NotNumbersError(Exception):
    """Its argument completes "it is ..."."""


@dataclass
class Metadata:
    shape: Shape
    dtype: np.dtype[Any]
    """As stored. It is `object` for strings of varying length."""
    files: Shape
    """The shape of what one file holds: a chunk, or a shard of them."""
    chunks: Shape
    axes: Shape
    """The order in which a chunk's axes are stored."""
    key: tuple[tuple[str, ...], str]
    """What comes before a file's coordinates, and what joins them."""
    codecs: Codecs
    fill: Any
    index: tuple[bool, bool] | None = None
    """For shards: whether the index is at the end, and whether it has a checksum."""
    is_text: bool = False
    has_every_chunk: bool = False
    """Whether its writer also stores the chunks that hold only the fill value."""

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    @property
    def stored_shape(self) -> Shape:
        return tuple(self.chunks[axis] for axis in self.axes)

    def decoders(self) -> list[Decoder]:
        return [decoder(*codec, self.stored_shape, self.dtype) for codec in self.codecs[::-1]]

    def file_name(self, place: Shape) -> str:
        return self.key[1].join([*self.key[0], *map(str, place)]) or "0"

    def fill_value(self) -> Array:
        value, fill = np.zeros((), self.dtype), self.fill
        if self.dtype.kind == "O":
            value[()] = np.empty(0, np.uint8)
        elif self.dtype.kind == "S":
            value[()] = base64.b64decode(fill or "")
        elif self.dtype.kind == "f" and isinstance(fill, str) and fill.startswith("0x"):
            value[()] = np.frombuffer(bytes.fromhex(fill[2:]), self.dtype.newbyteorder(">"))[0]
        elif fill is not None and self.dtype.kind in "biufU":
            value[()] = fill
        return value


def parse(document: dict[str, Any]) -> Metadata:
    """Raises `LookupError`, `TypeError`, `ValueError` or `AttributeError` for what is malformed."""
    if (version := document["zarr_format"]) not in (2, 3):
        raise ValueError(f"zarr_format is {brief(version)}, and not 2 or 3")
    found = _version_2(document) if version == 2 else _version_3(document)
    if not len(found.shape) == len(found.files) == len(found.chunks):
        raise ValueError(f"the chunks {found.chunks} do not have the axes of {found.shape}")
    if any(whole % part for whole, part in zip(found.files, found.chunks, strict=True)):
        raise ValueError(f"the chunks {found.chunks} do not divide the shards {found.files}")
    if _PICKLES & {name for name, _ in found.codecs}:
        raise NotNumbersError("pickled or opaque")
    if found.dtype.kind == "O":
        name, options = found.codecs.pop(0)
        found.is_text = name == _TEXT
        is_bytes = name in _BYTES and np.dtype(options.get("dtype", "u1")) == np.uint8
        if not (found.is_text or (is_bytes and len(found.shape) == 1)):
            raise NotNumbersError("not plain numbers")
    return found


def _version_2(document: dict[str, Any]) -> Metadata:
    shape, chunks = _sides(document["shape"], 0), _sides(document["chunks"], 1)
    if not isinstance(document["dtype"], str):
        raise NotNumbersError("not plain numbers")
    listed = [*(document.get("filters") or ()), *filter(None, [document["compressor"]])]
    codecs = [(each["id"], {k: v for k, v in each.items() if k != "id"}) for each in listed]
    axes = tuple(range(len(shape)))[:: {"C": 1, "F": -1}[document["order"]]]
    key = (), _separator(document.get("dimension_separator") or ".")
    dtype, fill = np.dtype(document["dtype"]), document.get("fill_value")
    # zarr-python 2 sorts the keys, and leaves no chunk out. Version 3 does neither.
    is_whole = fill is None or [*document] == sorted(document)
    return Metadata(shape, dtype, chunks, chunks, axes, key, codecs, fill, has_every_chunk=is_whole)


def _version_3(document: dict[str, Any]) -> Metadata:
    shape, (grid, options) = _sides(document["shape"], 0), _named(document["chunk_grid"])
    if unread := document.get("storage_transformers") or (grid != "regular" and [grid]):
        raise DemoError(f"has the grid or storage transformer {brief(unread)}, which is not read.")
    files = chunks = _sides(options["chunk_shape"], 1)
    codecs, index = [*map(_named, document["codecs"])], None
    if [name for name, _ in codecs] == ["sharding_indexed"]:
        options = codecs[0][1]
        chunks, codecs = _sides(options["chunk_shape"], 1), [*map(_named, options["codecs"])]
        layout, *checks = map(_named, options["index_codecs"])
        if layout != ("bytes", {"endian": "little"}) or checks not in ([], [("crc32c", {})]):
            raise DemoError(
                f"has shards whose index is {brief([layout, *checks])}: it is not read."
            )
        index = {"end": True, "start": False}[options.get("index_location", "end")], bool(checks)
    dtype, axes = _dtype(*_named(document["data_type"])), tuple(range(len(shape)))
    while codecs[0][0] == "transpose":
        if sorted(order := codecs.pop(0)[1]["order"]) != sorted(axes):
            raise ValueError(f"{brief(order)} is no order of the axes")
        axes = tuple(axes[axis] for axis in order)
    for _, options in (codec for codec in codecs if codec[0] == "bytes"):
        is_big = {"little": False, "big": True}[options.get("endian", "little")]
        dtype = dtype.newbyteorder(">" if is_big else "<")
    codecs = [codec for codec in codecs if codec[0] != "bytes"]
    name, options = _named(document["chunk_key_encoding"])
    start, separator = {"default": (("c",), "/"), "v2": ((), ".")}[name]
    key = start, _separator(options.get("separator", separator))
    return Metadata(shape, dtype, files, chunks, axes, key, codecs, document["fill_value"], index)


def _dtype(name: str, options: dict[str, Any]) -> np.dtype[Any]:
    if name in ("string", "bytes", "variable_length_bytes"):
        return np.dtype(object)
    if name == "null_terminated_bytes":
        return np.dtype(f"S{options['length_bytes']}")
    if name == "fixed_length_utf32":
        return np.dtype(f"U{options['length_bytes'] // 4}")
    if not name.startswith(("bool", "int", "uint", "float")):
        raise NotNumbersError("not plain numbers")
    return np.dtype(name)


def _named(entry: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(entry, str):
        return entry, {}
    return entry["name"].removeprefix("numcodecs."), dict(entry.get("configuration") or {})


def _sides(sides: Any, least: int) -> Shape:
    if len(sides) > _MAX_AXES or not all(type(side) is int and side >= least for side in sides):
        raise ValueError(f"{brief(sides)} is no shape")
    return tuple(sides)


def _separator(text: str) -> str:
    if text not in (".", "/"):
        raise ValueError(f"the separator is {brief(text)}, and not . or /")
    return text
