"""Decodes chunks, each into memory of a fixed size. Only the codecs named here are ever run."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from obsbuf._datasets.errors import DemoError, needing, shown
from obsbuf._memory.packing import Array

with needing("zarr", "Reading Zarr"):
    import google_crc32c
    import imagecodecs

Decoder = Callable[[Any, int], Any]  # is given bytes, and the most that it may make of them
_COMPRESSORS: dict[str, dict[str, Any]] = {
    "blosc": {"numthreads": 1},
    "lz4": {"header": True},
    **{name: {} for name in ("zstd", "zlib", "gzip", "bz2", "lzma")},
}
_IMAGES = ("jpegxl", "jpeg2k", "jpeg", "png", "webp")
_FILTERS = ("delta", "shuffle", "quantize", "bitround", "fixedscaleoffset")
_CHECKSUMS = ("crc32", "adler32", "fletcher32")
_BLOSC_HEADER, _BLOSC_IS_RAW = struct.Struct("<2BBB3i"), 2


def decoder(name: str, options: dict[str, Any], shape: tuple[int, ...], dtype: Any) -> Decoder:
    """`shape` and `dtype` are those of a chunk."""
    if name in _COMPRESSORS:
        decode = functools.partial(getattr(imagecodecs, f"{name}_decode"), **_COMPRESSORS[name])
        return lambda data, most: decode(data, out=np.empty(most, np.uint8))
    if name == "crc32c" and options.get("location", "end") in ("end", None):
        return lambda data, most: without_crc32c(bytes(data))
    if name.startswith("imagecodecs_") and (kind := name.partition("_")[2]) in _IMAGES:
        extra = {"numthreads": 1} if kind in ("jpegxl", "jpeg2k") else {}
        decode = functools.partial(getattr(imagecodecs, f"{kind}_decode"), **extra)
        return lambda data, most: decode(data, out=np.empty(shape, dtype))
    if name in _FILTERS + _CHECKSUMS:
        with needing("zarr", f"The Zarr codec {name}"):
            import numcodecs
        for key in options.keys() & {"dtype", "astype"}:
            if options[key] is not None and np.dtype(options[key]).kind not in "biuf":
                raise ValueError(f"{name} is for numbers")
        codec = numcodecs.get_codec({**options, "id": name})
        return lambda data, most: codec.decode(data)
    fix = "Write the array again with Blosc or Zstandard."
    raise DemoError(f"needs the codec {shown(name)}, which is not read. {fix}")


def without_crc32c(data: bytes) -> bytes:
    if google_crc32c.value(data[:-4]).to_bytes(4, "little") != data[-4:]:
        raise ValueError("its checksum is wrong")
    return data[:-4]


def strings(data: Array, count: int) -> Array:
    """The items of a chunk whose codec is one of the `vlen` kind."""
    if struct.unpack_from("<I", data.data)[0] != count or 4 * count > len(data):
        raise ValueError("it has another number of items")
    items, stop = np.empty(count, object), 4
    for i in range(count):
        start = stop + 4
        stop = start + struct.unpack_from("<I", data.data, stop)[0]
        items[i] = data[start:stop]
    if stop != len(data):
        raise ValueError("its items have other lengths")
    return items


def blosc_part(
    read: Callable[[int, int], bytes], packed: int, size: int, start: int, stop: int
) -> Any:
    """Some of the `size` bytes of a Blosc chunk, for which only their blocks are read and decoded.

    A chunk is a header, the offset of each block, and the blocks in any order. Those that are
    wanted make a smaller chunk.
    """
    *lead, total, block, length = _BLOSC_HEADER.unpack(read(0, _BLOSC_HEADER.size))
    if (total, length) != (size, packed) or not 0 < block <= size:
        raise ValueError(f"its header is not that of {size:,} bytes in {packed:,}")
    if lead[2] & _BLOSC_IS_RAW:
        return read(_BLOSC_HEADER.size + start, _BLOSC_HEADER.size + stop)
    count, last = -(-size // block), -(-stop // block)
    first = min(start // block, size // block - 1)  # Blosc refuses a short block by itself
    offsets = np.frombuffer(read(_BLOSC_HEADER.size, _BLOSC_HEADER.size + 4 * count), "<u4")
    wanted = offsets[first:last].astype(np.int64)
    low, high = int(wanted.min()), int(offsets[offsets > wanted.max()].min(initial=packed))
    before, total = _BLOSC_HEADER.size + 4 * len(wanted), min(last * block, size) - first * block
    header = _BLOSC_HEADER.pack(*lead, total, block, before + len(body := read(low, high)))
    data = b"".join([header, (wanted - low + before).astype("<u4").tobytes(), body])
    values = imagecodecs.blosc_decode(data, numthreads=1, out=np.empty(total, np.uint8))
    return values[start - first * block : stop - first * block]
