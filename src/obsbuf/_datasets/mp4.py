"""Encodes RGB frames as H.264 in MP4, which every player and LeRobot decode."""

import numbers
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO, TypeGuard

import numpy as np

from obsbuf._datasets.errors import needing
from obsbuf._memory.limits import available_cores
from obsbuf._memory.packing import Array

CODEC, PIXEL_FORMAT = "h264", "yuv420p"
LEAST_FPS, MOST_FPS = 0.01, 10_000
_ENCODER = "libx264"  # as exact as LeRobot's AV1 at these settings, in a fraction of the memory
_SETTINGS = {"crf": "20", "preset": "veryfast", "bf": "0"}
_HEADER_BYTES = 64
_MOST_THREADS = 4  # each holds frames of its own


def is_fps(value: Any) -> TypeGuard[float]:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and bool(LEAST_FPS <= value <= MOST_FPS)


def video_rate(fps: float) -> Fraction:
    """The nearest that a video is given."""
    return Fraction(fps).limit_denominator(1001)


class Mp4Writer:
    """Both sides of a frame must be even. The file is complete after `finish`."""

    def __init__(
        self,
        target: Path | BinaryIO,
        height: int,
        width: int,
        fps: float,
        keyframe_every: int,
    ) -> None:
        with needing("video", "Writing MP4"):
            import av

        self._frame = av.VideoFrame.from_ndarray
        # A frame's own `reformat` shares threads that a forked child lacks, and would wait for.
        self._reformat = av.video.reformatter.VideoReformatter().reformat
        if isinstance(target, Path):  # PyAV never closes a file whose header met a full disk
            target.write_bytes(bytes(_HEADER_BYTES))
        self._file = av.open(str(target) if isinstance(target, Path) else target, "w", format="mp4")
        threads = min(available_cores(), _MOST_THREADS)
        settings = _SETTINGS | {"g": str(keyframe_every), "threads": str(threads)}
        self._stream = stream = self._file.add_stream(_ENCODER, video_rate(fps), options=settings)
        coder = stream.codec_context
        coder.height, coder.width, coder.pix_fmt = height, width, PIXEL_FORMAT
        self.frames = self.nbytes = 0

    def add(self, frame: Array, *, is_keyframe: bool = False) -> None:
        picture = self._frame(np.ascontiguousarray(frame), "rgb24")
        picture = self._reformat(picture, format=PIXEL_FORMAT)
        picture.pts, picture.pict_type = self.frames, int(is_keyframe)
        packets = self._stream.encode(picture)
        self.frames += 1
        self.nbytes += sum(packet.size for packet in packets)
        self._file.mux(packets)

    def finish(self) -> None:
        self._file.mux(self._stream.encode())
        self.close()

    def close(self) -> None:
        self._file.close()
