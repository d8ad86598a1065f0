"""Draws a file's frames, so that a scrambled layout or exchanged colours are seen at once."""

import contextlib
import io
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from obsbuf._contract.tree import fields_of, join
from obsbuf._datasets.collection import Collection
from obsbuf._datasets.columns import ReadAhead
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.frames import channel_axis
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._datasets.mp4 import Mp4Writer, is_fps
from obsbuf._files.atomic import replacing
from obsbuf._memory.packing import Array, Spec, round_up

_SHEETS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_VIDEOS = {".mp4": "MP4", ".gif": "GIF", ".webp": "WEBP", ".png": "PNG", ".apng": "PNG"}
_COLUMNS, _EPISODES, _MOST_VIEWS = 8, 4, 16
_LEAST_SIDE, _MOST_SIDE, _LABEL = 96, 320, 14
_VIDEO_PIXELS = 1 << 25  # Pillow holds every frame until it writes
_FRAME_MS, _KEYFRAME_EVERY = 50, 20


def sheet(collection: Collection, path: Path, episode: int | None) -> None:
    """A row for each camera of a few episodes, from first frame to last."""
    kind, cameras = _kind(path, _SHEETS), _cameras(collection)
    drawable = [each for each in collection.episodes if each.rows("obs")]
    chosen = [drawable[i] for i in _evenly(len(drawable), _EPISODES)]
    rows = []
    for each in chosen if episode is None else [_pick(collection, episode)]:
        moments = list(_views(each, cameras, _evenly(each.rows("obs"), _COLUMNS)))
        for name in moments[0]:
            rows.append(
                _labelled(_beside([views[name] for views in moments]), f"{each.name}  {name}")
            )
    width = max(row.width for row in rows)
    padded = [np.asarray(row.crop((0, 0, width, row.height))) for row in rows]  # with black
    _save(path, Image.fromarray(np.concatenate(padded)), kind)


def video(collection: Collection, path: Path, episode: int | None) -> None:
    """One episode, its cameras side by side. But for MP4, a long one loses frames evenly."""
    kind, cameras = _kind(path, _VIDEOS), _cameras(collection)
    first = next(i for i, each in enumerate(collection.episodes) if each.rows("obs"))
    chosen = _pick(collection, first if episode is None else episode)
    pixels = sum(math.prod(view.size) for view in next(_views(chosen, cameras, [0])).values())
    count = chosen.rows("obs")
    rows = _evenly(count, count if kind == "MP4" else max(2, _VIDEO_PIXELS // pixels))
    images = (
        _labelled(_beside(list(views.values())), f"{row}  {chosen.name}")
        for row, views in zip(rows, _views(chosen, cameras, rows), strict=True)
    )
    if kind == "MP4":
        fps = collection.metadata.get("fps")
        _save_mp4(path, images, float(fps) if is_fps(fps) else 1000 / _FRAME_MS)
    else:
        head, *rest = images
        _save(path, head, kind, save_all=True, append_images=rest, duration=_FRAME_MS, loop=0)


def _kind(path: Path, kinds: dict[str, str]) -> str:
    if kind := kinds.get(path.suffix.lower()):
        return kind
    raise DemoError(f"{shown(path)}: expected a name that ends in one of {', '.join(kinds)}.")


def _pick(collection: Collection, number: int) -> LazyEpisode:
    if number >= (count := len(collection.episodes)) or not collection.episodes[number].rows("obs"):
        raise DemoError(f"--episode: expected one below {count:,} that has frames, found {number}.")
    return collection.episodes[number]


def _evenly(count: int, most: int) -> list[int]:
    return [round(at) for at in np.linspace(0, count - 1, min(count, most))]


def _cameras(collection: Collection) -> dict[str, int]:
    """The channel axis of each field that holds frames, counted from its last three axes."""
    tree, cameras = collection.tree("obs"), {}
    for path, field in fields_of(tree).items() if tree else ():
        names = field._names[-3:]
        axis = channel_axis(Spec(field.shape[-3:], field.dtype))
        if "H" in names and "W" in names:
            axis = 2 if names[0] == "H" else 0
        if axis is not None and 0 not in field.shape:
            cameras[join("obs", path)] = axis
    if not cameras or not collection.typical.rows("obs"):
        raise DemoError("There is nothing to draw: no observation is an image.")
    return cameras


def _views(
    episode: LazyEpisode, cameras: dict[str, int], rows: list[int]
) -> Iterator[dict[str, Image.Image]]:
    ahead = ReadAhead(episode.columns[path] for path in cameras)
    for row in rows:
        views = {}
        for path, axis in cameras.items():
            frame = np.atleast_3d(episode.columns[path].read(row, row + 1, ahead)[0])
            frame = frame[(-1,) * (frame.ndim - 3)]  # the newest of a stack
            frame = np.moveaxis(frame, axis, -1)
            count, width = frame.shape[-1], _channels_per_view(frame, axis)
            for at in range(0, min(count, width * _MOST_VIEWS), width):
                name = path if count == width else f"{path}[{at}:{at + width}]"
                views[name] = _image(frame[..., at : at + min(width, 3)])
        yield dict(list(views.items())[:_MOST_VIEWS])


def _channels_per_view(frame: Array, axis: int) -> int:
    """3 for one or more RGB cameras, 4 for RGBA, and else 1."""
    count, is_bytes = frame.shape[-1], frame.dtype == np.uint8
    if count % 3 == 0 and (is_bytes or frame.dtype.kind == "f"):
        return 3
    return 4 if is_bytes and (count, axis) == (4, 2) else 1


def _image(frame: Array) -> Image.Image:
    if frame.dtype != np.uint8:  # depth and the like, stretched to the range of the frame
        values = frame.astype(np.float64)
        known = values[np.isfinite(values)]
        low, span = (known.min(), np.ptp(known) or 1) if known.size else (0, 1)
        frame = np.clip(np.nan_to_num((values - low) / span), 0, 1) * 255
    image = Image.fromarray(np.broadcast_to(frame, (*frame.shape[:2], 3)).astype(np.uint8))
    side = max(image.size)
    scale = min(_MOST_SIDE / side, math.ceil(_LEAST_SIDE / side))
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.NEAREST)


def _beside(images: list[Image.Image]) -> Image.Image:
    row = Image.new("RGB", (sum(i.width + 2 for i in images), max(i.height for i in images)))
    left = 0
    for image in images:
        row.paste(image, (left, 0))
        left += image.width + 2
    return row


def _labelled(image: Image.Image, text: str) -> Image.Image:
    labelled = Image.new("RGB", (image.width, image.height + _LABEL))
    labelled.paste(image, (0, _LABEL))
    ImageDraw.Draw(labelled).text((2, 1), ascii(text[:200])[1:-1], fill="white")
    return labelled


def _save(path: Path, image: Image.Image, kind: str, **options: Any) -> None:
    image.save(data := io.BytesIO(), kind, **options)
    _write(path, data)


def _save_mp4(path: Path, images: Iterator[Image.Image], fps: float) -> None:
    head = next(images)
    width, height = (round_up(side, 2) for side in head.size)
    writer = Mp4Writer(data := io.BytesIO(), height, width, fps, _KEYFRAME_EVERY)
    with contextlib.closing(writer):
        for image in itertools.chain([head], images):
            writer.add(np.asarray(image.crop((0, 0, width, height))))
        writer.finish()
    _write(path, data)


def _write(path: Path, data: io.BytesIO) -> None:
    with replacing(path) as file, open(file.fileno(), "wb", closefd=False) as buffered:
        buffered.write(data.getbuffer())
