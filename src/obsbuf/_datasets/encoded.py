"""Frames that are stored as JPEGs or PNGs."""

import io
from collections.abc import Sequence
from typing import TypeGuard

import numpy as np
from PIL import Image

from obsbuf._datasets.columns import Column, ReadAhead
from obsbuf._datasets.containers.base import MAX_ITEM_BYTES, StoredColumn
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.pool import run_in_parallel
from obsbuf._memory.packing import Array, Spec

JPEG_START, PNG_START = b"\xff\xd8\xff", b"\x89PNG"
_DEEP_COLOUR = (b"\x10\x02", b"\x10\x04", b"\x10\x06")  # which Pillow would cut to 8 bits
_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def holds_bytes(node: object) -> TypeGuard[StoredColumn]:
    """Whether each row is a string of bytes, of any length or padded to one."""
    return isinstance(node, StoredColumn) and (
        node.item.dtype == object or (node.item.dtype == np.uint8 and len(node.item.shape) == 1)
    )


class EncodedFrames(Column):
    """Gives RGB, channels last. `order` is that of the channels as a standard decoder has them."""

    __slots__ = ("_order", "_stored")

    def __init__(self, stored: StoredColumn, order: str = "rgb", item: Spec | None = None) -> None:
        """Without `item`, the first frame is read to find it."""
        self._stored, self._order = stored, order
        if item is None and stored.rows:
            item = _item(self._open(stored.read(0, 1)[0], 0))
        item = item or Spec((), np.dtype(np.uint8))
        if item.nbytes > MAX_ITEM_BYTES:
            raise self._error(0, f"is too large: {item.shape} is over {MAX_ITEM_BYTES:,} bytes")
        super().__init__(stored.rows, item, stored.chunk_rows, max(item.nbytes, stored.cost))

    def read(self, start: int, stop: int, ahead: ReadAhead | None = None) -> Array:
        rows = self._stored.read(start, stop, None if self._stored.item.dtype == object else ahead)
        return self._decode(rows, range(start, stop))

    def take(self, rows: Array) -> Array:
        return self._decode(self._stored.take(rows), rows.tolist())

    def _decode(self, strings: Array, rows: Sequence[int]) -> Array:
        shape, dtype = self.item
        frames = np.empty((len(rows), *shape), dtype)

        def decode(i: int) -> None:
            image = self._open(strings[i], rows[i])
            if (found := _item(image)) != self.item:
                kinds = f"{found.dtype} of shape {found.shape}, not {dtype} of shape {shape}"
                raise self._error(rows[i], f"is {kinds}")
            try:
                image = image.convert("RGB") if image.mode == "P" else image
                frames[i] = np.asarray(image)[..., :: -1 if self._swaps(image) else 1]
            except _ERRORS as error:
                raise self._error(rows[i], f"is damaged ({error})") from None

        run_in_parallel(decode, range(len(rows)))
        return frames

    def _swaps(self, image: Image.Image) -> bool:
        return self._order == "bgr" and image.mode == "RGB"

    def _open(self, data: Array | bytes, row: int) -> Image.Image:
        data = bytes(data)
        if data.startswith(PNG_START) and data[24:26] in _DEEP_COLOUR:
            raise self._error(row, "is a PNG with several channels of 16 bits, which is not read")
        try:
            return Image.open(io.BytesIO(data), formats=["JPEG", "PNG"])
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise self._error(row, "is too large") from None
        except _ERRORS:
            raise self._error(row, "is not a JPEG or a PNG") from None

    def _error(self, row: int, text: str) -> DemoError:
        return DemoError(f"{shown(self._stored.name)}: frame {row} {text}.")


def _item(image: Image.Image) -> Spec:
    channels = 3 if image.mode == "P" else len(image.getbands())
    shape = (image.height, image.width, channels)[: 2 if channels == 1 else 3]
    return Spec(shape, np.dtype(np.uint16 if image.mode.startswith("I") else np.uint8))
