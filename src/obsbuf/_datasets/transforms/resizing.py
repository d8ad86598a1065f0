"""Gives camera frames another height and width as they are read."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from obsbuf._datasets.collection import Collection
from obsbuf._datasets.columns import Derived
from obsbuf._datasets.containers.base import MAX_ITEM_BYTES
from obsbuf._datasets.errors import DemoError, listed, shown
from obsbuf._datasets.frames import channel_axis
from obsbuf._datasets.pool import run_in_parallel
from obsbuf._datasets.transforms.reshaping import sources_of
from obsbuf._memory.packing import Array, Shape, Spec


def resize(collection: Collection, sizes: Any, fields: Any) -> None:
    """`sizes` is one for all frames, or has one for each name: the file's, or one in `fields`."""
    typical = collection.typical
    frames = [p for p, c in typical.of("obs", "extras").items() if channel_axis(c.item) is not None]
    wanted: dict[str, Shape] = {}
    for name, size in (sizes if isinstance(sizes, Mapping) else {"": sizes}).items():
        paths = [path for path in sources_of(typical, name, fields or {}) if path in frames]
        if not paths:
            offer = listed((path.removeprefix("obs/") for path in frames), 20)
            raise DemoError(
                f"resize: {shown(name or 'obs')} holds no frames. Those that do: {offer}."
            )
        wanted |= dict.fromkeys(paths, size)
    for path, size in wanted.items():
        shape, dtype = before = typical.columns[path].item
        is_first = channel_axis(before) == 0
        item = Spec((shape[0], *size) if is_first else (*size, *shape[2:]), dtype)
        if item.nbytes > MAX_ITEM_BYTES:
            raise DemoError(f"resize: a frame of {item.shape} is over {MAX_ITEM_BYTES:,} bytes.")
        function = functools.partial(_resized, size=size, is_first=is_first)
        for episode in collection.episodes if item != before else ():
            for each in {path, f"next_{path}"} & episode.columns.keys():
                episode.columns[each] = Derived(function, item, episode.columns[each])
    collection.metadata.pop("observation_space", None)


def _resized(frames: Array, size: Shape, is_first: bool) -> Array:
    if is_first:
        return np.moveaxis(_resized(np.moveaxis(frames, 1, -1), size, False), -1, 1)
    channels = frames.shape[3] if frames.ndim == 4 else 1
    is_uint8 = frames.dtype == np.uint8
    if not (channels >= 3 if is_uint8 else channels % 3 == 0 and frames.dtype.kind == "f"):
        # Perhaps depths or labels, between which nothing may be invented.
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new)
            for new, old in zip(size, frames.shape[1:3], strict=True)
        )
        return np.asarray(frames.take(rows, 1).take(columns, 2))
    result = np.empty((len(frames), *size, channels), frames.dtype)
    is_rgb = is_uint8 and channels % 3 == 0
    parts = [slice(at, at + 3) for at in range(0, channels, 3)] if is_rgb else range(channels)

    def average(row: int) -> None:
        for part in parts:
            image = Image.fromarray(frames[row, ..., part].astype("u1" if is_uint8 else "f4"))
            result[row, ..., part] = image.resize((size[1], size[0]), Image.Resampling.BILINEAR)

    run_in_parallel(average, range(len(frames)))
    return result
