"""Reads and writes video with PyAV, a frame at a time."""

import contextlib
import importlib.util
import math
import os
import types
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from official_ext.common.errors import UserError, import_extra
from official_ext.data import images
from official_ext.data.source import BadFileError
from official_ext.serving.frames import Clip, Frame, broken_at, picked

SUFFIXES = frozenset(
    (".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".wmv", ".flv", ".ogv")
)
# A folder's files that end so are seldom video. One that is named is.
NAMED_SUFFIXES = SUFFIXES | {".ts", ".h264", ".hevc"}

# FFmpeg goes by the content, and some of its other formats are playlists, which name further files and URLs.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegvideo,mpegts,asf,flv,ogg,h264,hevc"
_USUAL_RATE = Fraction(25)
# A file whose packets end this many seconds before its stated end was cut short.
_END_SLACK = 0.5
_LEAST_TICKS_A_SECOND = 10_000
_BT601 = 6


def is_installed() -> bool:
    return importlib.util.find_spec("av") is not None


def _av() -> types.ModuleType:
    return import_extra("av", "video")


def _orientation(frame: Any) -> int:
    """As EXIF numbers it. A phone stores the sensor's pixels, with a matrix that turns or mirrors them."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    (a, b, _), (c, d, _), _ = np.frombuffer(matrix, np.int32).reshape(3, 3).tolist()
    turn = (True, b < 0, c < 0) if abs(b) > abs(a) else (False, d < 0, a < 0)
    return next(number for number, each in images.TURNS.items() if each == turn)


def _decoded(container: Any, stream: Any) -> Iterator[Any]:
    """Raises EOFError at the end of a file that was cut short, where FFmpeg just stops."""
    end, count, is_whole = -math.inf, 0, True
    for packet in container.demux():
        if packet.pts is not None:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream:
            if packet.size:
                count, is_whole = count + 1, not packet.is_corrupt
            yield from packet.decode()
    stated = (container.duration or 0) / _av().time_base
    if not is_whole or (-math.inf < end < stated - _END_SLACK and not 0 < stream.frames <= count):
        raise EOFError("the file is cut short")


def _frames(container: Any, stream: Any, path: str, rate: Fraction, stride: int) -> Iterator[tuple[Frame, np.ndarray]]:
    av, number, start, orientation = _av(), 0, 0, 1
    converter = av.video.reformatter.VideoReformatter()
    try:
        for decoded in _decoded(container, stream):
            if not number:
                start, orientation = decoded.pts or 0, _orientation(decoded)
            if number % stride == 0:
                regular = number / rate
                time = regular if decoded.pts is None else (decoded.pts - start) * stream.time_base
                # Matroska rounds times to milliseconds.
                time = regular if abs(time - regular) < stream.time_base else time
                pixels = converter.reformat(decoded, format="rgb24").to_ndarray()
                yield Frame(number, time, stride / rate), images.turn_upright(pixels, orientation)
            number += 1
    except (av.FFmpegError, EOFError) as error:
        raise BadFileError(path, broken_at("video", number, getattr(error, "strerror", error))) from None
    if not number:
        raise BadFileError(path, broken_at("video", 0, "it has no frame that can be decoded"))


def _open(path: str) -> Any:
    if not os.path.isfile(path) or not os.path.getsize(path):
        raise BadFileError(path, broken_at("video", 0, "the file is empty"))
    try:
        av = _av()
    except UserError as error:
        raise BadFileError(path, f"a video. {error}") from None
    limits = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file", "max_pixels": str(images.MAX_PIXELS)}
    try:
        return av.open(f"file:{os.path.abspath(path)}", options=limits, metadata_errors="replace")
    except av.FFmpegError as error:
        raise BadFileError(path, broken_at("video", 0, error.strerror)) from None


@contextlib.contextmanager
def open_clip(path: str, stride: int) -> Iterator[Clip]:
    with _open(path) as container:
        stream = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise BadFileError(path, broken_at("video", 0, "it has no picture track that can be decoded"))
        stream.codec_context.options = {"max_pixels": str(images.MAX_PIXELS)}
        rate = Fraction(stream.guessed_rate or stream.average_rate or _USUAL_RATE).limit_denominator(1001)
        rate = rate or _USUAL_RATE
        count = stream.frames or round((container.duration or 0) / _av().time_base * rate)
        yield Clip(_frames(container, stream, path, rate, stride), rate / stride, picked(count, stride) or None)


class VideoWriter:
    """H.264 in MP4, which browsers play. Each picture is shown at its frame's time, and at the first one's size."""

    def __init__(self, path: Path, rate: Fraction) -> None:
        self._container = _av().open(f"file:{path.absolute()}", "w", "mp4", options={"movflags": "+faststart"})
        # With no look-ahead the encoder holds few frames.
        options = {"preset": "veryfast", "tune": "zerolatency", "crf": "20"}
        self._stream = self._container.add_stream("h264", rate=rate, options=options)
        self._tick = Fraction(1, rate.numerator * math.ceil(_LEAST_TICKS_A_SECOND / rate.numerator))
        self._stream.time_base = self._stream.codec_context.time_base = self._tick
        self._stream.pix_fmt, self._stream.codec_context.colorspace = "yuv420p", _BT601
        self._time, self._duration = -1, 1

    def _mux(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._duration
            self._container.mux(packet)

    def add(self, picture: np.ndarray, frame: Frame) -> None:
        # H.264 stores colour for pairs of pixels, so its sides are even.
        picture = np.pad(picture, [(0, picture.shape[0] % 2), (0, picture.shape[1] % 2), (0, 0)], "edge")
        if self._time < 0:
            self._stream.height, self._stream.width = picture.shape[:2]
        elif picture.shape[1::-1] != (size := (self._stream.width, self._stream.height)):
            picture = np.asarray(ImageOps.pad(Image.fromarray(picture), size))
        self._time = max(round(frame.time / self._tick), self._time + 1)
        self._duration = round(frame.duration / self._tick)
        encoded = _av().VideoFrame.from_ndarray(picture, "rgb24")
        encoded.pts, encoded.time_base = self._time, self._tick
        self._mux(encoded)

    def __enter__(self) -> "VideoWriter":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._container:
            if error_type is None:
                self._mux(None)
