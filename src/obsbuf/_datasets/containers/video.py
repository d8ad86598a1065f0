"""The frames of an MP4 file, as columns."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from obsbuf._datasets.columns import ReadAhead
from obsbuf._datasets.containers.base import MAX_ITEM_BYTES, StoredColumn
from obsbuf._datasets.containers.folder import OPEN_FILE_BYTES, Member, kept
from obsbuf._datasets.errors import DemoError, needing
from obsbuf._memory.packing import Array, Spec

with needing("video", "Reading video"):
    import av
    from av.video.reformatter import VideoReformatter

_ERRORS: Any = (av.FFmpegError, OSError, EOFError)
_NO_PROBING = {"codec_whitelist": "none", "probesize": "32"}  # or opening decodes some frames
_ONE_THREAD: Any = {"threads": 1} if "threads" in (VideoReformatter.reformat.__doc__ or "") else {}
# Before 19, PyAV refuses a file with a tag that is not UTF-8. From then on it has no such option.
_ANY_TAGS: Any = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
_LIMITED, _FULL = 1, 2  # the ranges of colour, as FFmpeg numbers them
_SLACK = 0.25  # how far from its due time a frame may be, in frames
_NEAR = 32  # rows this close are worth giving to one decoder
_HELD_FRAMES = 6  # about what a decoder holds, in frames of RGB


class Video:
    """One file. Making this reads its header, and decodes nothing."""

    __slots__ = ("file", "frames", "height", "keyframe_gap", "rate", "width")

    def __init__(self, file: Member) -> None:
        self.file, self.keyframe_gap = file, 1  # the longest that decoding has met
        try:
            with _open(file) as container:
                stream = container.streams.video[0]
                self.height, self.width = stream.codec_context.height, stream.codec_context.width
                self.rate = float(stream.guessed_rate or stream.average_rate or 0)
                self.frames = stream.frames or sum(p.size > 0 for p in container.demux(stream))
                container.seek(1 << 60, stream=stream, any_frame=True)
                last = next(container.demux(stream))
        except _ERRORS as error:
            raise _unreadable(file, error) from None
        if not (self.rate and last.size) or last.is_corrupt:
            raise file.unreadable("an MP4 video", "its last frame is missing")
        if 3 * self.height * self.width > MAX_ITEM_BYTES:
            size = f"{self.height}x{self.width}"
            raise file.error(f"has frames of {size}, which is over {MAX_ITEM_BYTES:,} bytes.")


class VideoColumn(StoredColumn):
    """`rows` frames, from `start` seconds on: RGB, or with `is_depth` codes of 12 bits."""

    __slots__ = ("_start", "_video")

    def __init__(
        self, folder: str, key: str, video: Video, start: float, rows: int, *, is_depth: bool
    ) -> None:
        super().__init__(rows, _item(video.height, video.width, is_depth), _NEAR)
        self._folder, self._key, self._video, self._start = folder, key, video, start

    def read(self, start: int, stop: int, ahead: ReadAhead | None = None) -> Array:
        return self.take(np.arange(start, stop))

    def take(self, rows: Array) -> Array:
        frames = np.empty((len(rows), *self.item.shape), self.item.dtype)
        for i, frame in enumerate(self.each(rows.tolist()) if len(rows) else ()):
            frames[i] = frame
        return frames

    def each(self, rows: list[int]) -> Iterator[Array]:
        video, file = self._video, self._video.file
        file.check()
        first = self._start * video.rate
        try:
            decoder = kept().take(file, "decoder", lambda each: each.distance(first + rows[0]))
            decoder = decoder or _Decoder(video)
            for row in rows:
                yield self._pixels(decoder.frame(first + row), decoder.reformatter)
        except _ERRORS as error:
            raise _unreadable(file, error) from None
        if round(first) + rows[-1] < video.frames - 1:  # or a pass over many files would keep each
            size = OPEN_FILE_BYTES + _HELD_FRAMES * self.item.nbytes + 64 * video.frames
            kept().put(file, "decoder", decoder, size)

    def _pixels(self, frame: Any, reformatter: Any) -> Array:
        (height, width, channels), file, kind = self.item.shape, self._video.file, frame.format.name
        if (frame.height, frame.width) != (height, width):
            found = f"{frame.height}x{frame.width}"
            raise file.error(f"has a frame of {found}, but its header says {height}x{width}.")
        if channels == 3 and not kind.startswith("gray1"):
            frame = _as_rgb(frame, reformatter)
        elif channels == 3 or kind != "gray12le":
            wanted = "colour, as it is not declared as depth" if channels == 3 else "gray12le depth"
            raise file.error(f"holds {kind} pixels; expected {wanted}.")
        plane, dtype = frame.planes[0], self.item.dtype
        strides = plane.line_size, channels * dtype.itemsize, dtype.itemsize
        return np.ndarray(self.item.shape, dtype, plane, 0, strides)


class _Decoder:
    """An open file, and a place in it. Places count frames from the first, by their times."""

    def __init__(self, video: Video) -> None:
        self._video, self._container = video, _open(video.file)
        self._stream = stream = self._container.streams.video[0]
        codec = stream.codec_context
        codec.thread_count = 1  # runs are decoded side by side, and a fork has no threads
        # H.264 marks damaged frames, and would also stop at the harmless faults after a seek.
        on_damage = "0" if codec.name == "h264" else "explode"
        codec.options = {"err_detect": on_damage, "max_pixels": str(MAX_ITEM_BYTES)}
        self._origin, self._ticks = stream.start_time or 0, 1 / (video.rate * stream.time_base)
        self._frames: Iterator[Any] = iter(())
        self._frame: Any = None
        self._place, self._keyframe = math.inf, 0.0
        self.reformatter = VideoReformatter()

    def __del__(self) -> None:
        if hasattr(self, "_container"):
            self._container.close()  # which is in a cycle with its streams

    def distance(self, place: float) -> float:
        return place - self._place if place >= self._place - _SLACK else math.inf

    def frame(self, place: float) -> Any:
        # A seek lands on a keyframe, which is on average half a gap before the frame.
        if self.distance(place) > self._video.keyframe_gap / 2 + 1 + _SLACK:
            self._seek(place)
        while self._place < place - _SLACK:
            self._advance()
        if self._place > place + _SLACK:
            time, rate = place / self._video.rate, self._video.rate
            fix = f"Encode it again, at a steady {rate:g} frames a second."
            raise self._video.file.error(f"has no frame at {time:.3f} s. {fix}")
        return self._frame

    def _seek(self, place: float) -> None:
        """Where frames are stored out of order, a seek can land after the one that is wanted."""
        back = 0
        while True:
            time = self._origin + int((place + _SLACK - back) * self._ticks)
            self._container.seek(time, stream=self._stream)
            self._frames, self._keyframe = self._container.decode(self._stream), math.inf
            self._advance()
            if self._place <= place + _SLACK or back > place:
                return
            back = 2 * back + 1

    def _advance(self) -> None:
        self._frame = frame = next(self._frames, None)
        if frame is None:
            self._place = math.inf
            return
        if frame.is_corrupt or frame.pts is None:
            raise self._video.file.unreadable("an MP4 video", "a frame cannot be decoded")
        self._place = (frame.pts - self._origin) / self._ticks
        if frame.key_frame:
            self._keyframe = self._place
        elif self._place - self._keyframe >= self._video.keyframe_gap:
            self._video.keyframe_gap = round(self._place - self._keyframe) + 1


def _as_rgb(frame: Any, reformatter: Any) -> Any:
    """Older PyAV takes every frame for BT.601 of limited range, unless two ranges differ.

    FFmpeg ignores the range that is asked for, as RGB is always full.
    """
    own, other = (_FULL, _LIMITED) if frame.color_range == _FULL else (_LIMITED, _FULL)
    return reformatter.reformat(
        frame, format="rgb24", src_color_range=own, dst_color_range=other, **_ONE_THREAD
    )


def _open(file: Member, options: dict[str, str] = _NO_PROBING) -> Any:
    """As MP4 alone: other formats, such as playlists, can name any file or address."""
    container = av.open(file.path, format="mp4", options=options, **_ANY_TAGS)
    if not container.streams.video or container.streams.video[0].codec_context is None:
        container.close()
        raise file.unreadable("an MP4 video", "it has no stream that PyAV can decode")
    if options is _NO_PROBING and not container.streams.video[0].codec_context.height:
        container.close()  # MPEG-4 Part 2 has the size only in its frames
        return _open(file, {"max_pixels": str(MAX_ITEM_BYTES)})
    return container


def _unreadable(file: Member, error: Exception) -> DemoError:
    return file.unreadable("an MP4 video", getattr(error, "strerror", None) or error)


@functools.lru_cache
def _item(height: int, width: int, is_depth: bool) -> Spec:
    return Spec((height, width, 1 if is_depth else 3), np.dtype("<u2" if is_depth else "u1"))
