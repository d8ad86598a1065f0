"""Frames that are stored as JPEGs."""

import io
import math
from typing import TypeGuard

import numpy as np
from PIL import Image

from obsbuf._datasets.columns import Column, ReadAhead
from obsbuf._datasets.containers.base import MAX_ITEM_BYTES, StoredColumn
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.pool import run_in_parallel
from obsbuf._memory.packing import Array, Shape, Spec

_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def holds_bytes(node: object) -> TypeGuard[StoredColumn]:
    """Whether each row is a string of bytes, of any length or padded to one."""
    return isinstance(node, StoredColumn) and (
        node.item.dtype == object or (node.item.dtype == np.uint8 and len(node.item.shape) == 1)
    )


class Jpeg(Column):
    """Gives RGB. `order` is that of the channels as a standard decoder returns them."""

    __slots__ = ("_order", "_stored")

    def __init__(self, stored: StoredColumn, order: str) -> None:
        self._stored, self._order = stored, order
        shape = _shape(self._open(stored.read(0, 1)[0], 0)) if stored.rows else ()
        if math.prod(shape) > MAX_ITEM_BYTES:
            raise self._error(0, f"is too large: {shape} is more than {MAX_ITEM_BYTES:,} bytes")
        super().__init__(stored.rows, Spec(shape, np.dtype(np.uint8)), stored.chunk_rows)
        self.cost = max(self.cost, stored.cost)

    def read(self, start: int, stop: int, ahead: ReadAhead | None = None) -> Array:
        rows = self._stored.read(start, stop, None if self._stored.item.dtype == object else ahead)
        frames = np.empty((len(rows), *self.item.shape), np.uint8)

        def decode(i: int) -> None:
            image = self._open(rows[i], start + i)
            if _shape(image) != self.item.shape:
                raise self._error(start + i, f"has shape {_shape(image)}, not {self.item.shape}")
            try:
                data = image.tobytes(
                    "raw", self._order.upper() if image.mode == "RGB" else image.mode
                )
            except _ERRORS as error:
                raise self._error(start + i, f"is damaged ({error})") from None
            frames[i] = np.frombuffer(data, np.uint8).reshape(self.item.shape)

        run_in_parallel(decode, range(len(rows)))
        return frames

    def _open(self, data: Array, row: int) -> Image.Image:
        try:
            return Image.open(io.BytesIO(data.tobytes()), formats=["JPEG"])
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise self._error(row, "is too large") from None
        except _ERRORS:
            raise self._error(row, "is not a JPEG") from None

    def _error(self, row: int, text: str) -> DemoError:
        return DemoError(f"{shown(self._stored.name)}: frame {row} {text}.")


def _shape(image: Image.Image) -> Shape:
    channels = len(image.getbands())
    return (image.height, image.width, channels)[: 2 if channels == 1 else 3]
