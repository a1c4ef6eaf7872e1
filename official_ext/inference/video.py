"""Reads and writes video with PyAV, a frame at a time."""

import contextlib
import functools
import heapq
import importlib.util
import math
import os
import types
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from official_ext.common import display
from official_ext.common.errors import UserError, import_extra
from official_ext.data.images import decoding
from official_ext.data.source import BadFileError
from official_ext.inference.frames import Clip, Frame, broken_at, picked

_YCGCO, _BT2020, _BT2020_CONSTANT, _ICTCP = 8, 9, 10, 14
_CONVERTED_BY_FFMPEG = (0, 1, 2, 4, 5, 6, 7, _BT2020)
_FULL_RANGE, _HLG = 2, 18

Curve = Callable[[np.ndarray], np.ndarray]

# BT.2100, in 4096ths.
_RGB_TO_LMS = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
_PQ_LMS_TO_ICTCP = np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096
_HLG_LMS_TO_ICTCP = np.array([[2048, 2048, 0], [3625, -7465, 3840], [9500, -9212, -288]]) / 4096
# Each maps light, from 0 to 1, to the signal.
_CURVES: dict[str, Curve] = {
    "bt2020": lambda x: np.where(x < 0.0181, 4.5 * x, 1.0993 * x**0.45 - 0.0993),
    "pq": lambda x: ((0.8359375 + 18.8515625 * x**0.1593017578) / (1 + 18.6875 * x**0.1593017578)) ** 78.84375,
    "hlg": lambda x: np.where(
        x <= 1 / 12, np.sqrt(3 * x), 0.17883277 * np.log(np.maximum(12 * x, 1) - 0.28466892) + 0.55991073
    ),
}
_LIGHT = np.linspace(0, 1, 1024) ** 6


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
# A sign of damage explains a jump in time for so many packets, since a decoder holds back up to 16 frames.
_NEAR_PACKETS, _MOST_REORDERED = 24, 16
_AVI_CHUNK_HEADER = 8
_LEAST_TICKS_A_SECOND = 10_000
_BT601 = 6


def _to_light(signal: np.ndarray, curve: str) -> np.ndarray:
    return np.asarray(np.interp(signal, _CURVES[curve](_LIGHT), _LIGHT))


def _from_constant_luminance(luma: np.ndarray, blue: np.ndarray, red: np.ndarray) -> np.ndarray:
    blue, red = luma + blue * np.where(blue < 0, 1.9404, 1.5816), luma + red * np.where(red < 0, 1.7184, 0.9936)
    luminance, red_light, blue_light = (_to_light(each, "bt2020") for each in (luma, red, blue))
    green = (luminance - 0.2627 * red_light - 0.0593 * blue_light) / 0.678
    return np.dstack([red, _CURVES["bt2020"](green.clip(0, 1)), blue])


def _from_ictcp(values: np.ndarray, is_hlg: bool) -> np.ndarray:
    curve, matrix = ("hlg", _HLG_LMS_TO_ICTCP) if is_hlg else ("pq", _PQ_LMS_TO_ICTCP)
    cones = _to_light(values @ np.linalg.inv(matrix).T, curve)
    return _CURVES[curve]((cones @ np.linalg.inv(_RGB_TO_LMS).T).clip(0, 1))


def to_rgb(frame: Any, converter: Any) -> np.ndarray:
    """uint8, with the frame's own transfer curve. `converter` is a PyAV VideoReformatter."""
    matrix = frame.colorspace
    if matrix not in _CONVERTED_BY_FFMPEG:
        frame.colorspace = _BT2020  # The nearest, for the rarer matrices that are not handled below.
    if matrix not in (_YCGCO, _BT2020_CONSTANT, _ICTCP):
        return np.asarray(converter.reformat(frame, format="rgb24").to_ndarray())
    stored = converter.reformat(frame, format="yuv444p16le").to_ndarray(channel_last=True)
    if frame.color_range == _FULL_RANGE:
        values = (stored - np.array([0, 128 * 257, 128 * 257])) / 65535
    else:
        values = (stored / 256 - np.array([16, 128, 128])) / np.array([219, 224, 224])
    if matrix == _YCGCO:
        rgb = values @ np.array([[1, 1, 1], [-1, 1, -1], [1, 0, -1]])
    elif matrix == _BT2020_CONSTANT:
        rgb = _from_constant_luminance(*np.moveaxis(values, 2, 0))
    else:
        rgb = _from_ictcp(values, frame.color_trc == _HLG)
    return np.asarray(np.rint(rgb.clip(0, 1) * 255), np.uint8)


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
    return next(number for number, each in decoding.TURNS.items() if each == turn)


@contextlib.contextmanager
def _complaints() -> Iterator[list[str]]:
    """Who logged damage in this block. Most of FFmpeg's demuxers skip a bad stretch with no other sign."""
    settings, found = _av().logging, list[str]()
    level, skips = settings.get_level(), settings.get_skip_repeated()
    settings.set_level(settings.WARNING)
    settings.set_skip_repeated(False)
    try:
        with settings.Capture() as records:
            yield found
        found += [who for severity, who, text in records if severity <= settings.ERROR or "corrupt" in text]
    finally:
        settings.set_level(level)
        settings.set_skip_repeated(skips)


class _Decoder:
    """Decodes a picture track, and goes on past damage.

    A jump in time is also what an uneven frame rate looks like. So frames are counted, and only a jump near a sign of
    damage is taken for lost frames, and numbered by its length.

    Attributes:
        lost: The numbers of the frames that were passed over.
        failure: Why no frame follows the last one, if the file did not end there.
    """

    def __init__(self, path: str, container: Any, stream: Any, rate: Fraction, complaints: list[str]) -> None:
        self._path, self._container, self._stream, self._rate = path, container, stream, rate
        # Opening reads seconds ahead, so it does not tell where the damage is. MP4's shows packet by packet.
        self._is_damaged_somewhere = container.format.name in complaints and "mov" not in container.format.name
        self._near_damage = self._avi_shift = 0
        self._avi_places: list[int] = []
        self._is_at_end = self._is_smeared = False
        self.lost: list[range] = []
        self.failure: str | None = None
        self.has_times = True

    def _demuxed(self) -> Iterator[Any]:
        packets = self._container.demux()
        while True:
            with _complaints() as complaints:
                packet = next(packets, None)
            if self._container.format.name in complaints:
                self._near_damage = _NEAR_PACKETS
            if packet is None:
                return
            yield packet

    def _place_in_avi(self, packet: Any, index: dict[int, int]) -> None:
        """AVI has no timestamps. Its demuxer counts the packets that it finds, and only its index has their places."""
        shift = index.get(packet.pos - _AVI_CHUNK_HEADER, packet.dts + self._avi_shift) - packet.dts
        if shift != self._avi_shift:
            # The frames that the decoder still holds may belong after lost ones.
            self._near_damage, self._avi_shift, self._is_smeared = _NEAR_PACKETS, shift, True
        packet.pts = packet.dts = packet.dts + shift
        heapq.heappush(self._avi_places, packet.pts)

    def _decode_avi(self, packet: Any) -> Iterator[Any]:
        for frame in packet.decode():
            # Frames come out in another order than their packets, and some packets give none.
            while frame.key_frame and self._avi_places and self._avi_places[0] < (frame.pts or 0):
                heapq.heappop(self._avi_places)
            frame.pts = heapq.heappop(self._avi_places) if self._avi_places else frame.pts
            yield frame

    def _decoded(self) -> Iterator[Any]:
        av, stream = _av(), self._stream
        is_avi = self._container.format.name == "avi"
        index = {entry.pos: entry.timestamp for entry in stream.index_entries} if is_avi else {}
        end, last, count, is_whole = -math.inf, None, 0, True
        try:
            for packet in self._demuxed():
                if packet.stream is stream and packet.size:
                    if is_avi and packet.dts is not None:
                        self._place_in_avi(packet, index)
                    count, is_whole = count + 1, not packet.is_corrupt
                    self._near_damage = max(self._near_damage - 1, 0) if is_whole else _NEAR_PACKETS
                if packet.pts is not None:
                    time, length = packet.pts * packet.time_base, (packet.duration or 0) * packet.time_base
                    if packet.stream is stream:  # WMV and FLV give a frame no length.
                        length, last = length or max(1 / self._rate, time - (last or 0)), time
                    end = max(end, float(time + length))
                if packet.stream is stream:
                    try:
                        self._is_at_end = not packet.size and packet.pts is None
                        yield from self._decode_avi(packet) if is_avi else packet.decode()
                    except av.InvalidDataError as error:
                        self._near_damage, self.failure = _NEAR_PACKETS, error.strerror
                    else:
                        self.failure = None if packet.size else self.failure
        except av.FFmpegError as error:
            self.failure = error.strerror
            return
        # Where a file was cut short, FFmpeg just stops.
        stated = (self._container.duration or 0) / av.time_base
        if not is_whole or (-math.inf < end < stated - _END_SLACK and not 0 < stream.frames <= count):
            self.failure = "the file is cut short"

    @functools.cached_property
    def _last_key_frame(self) -> float:
        """Its timestamp. Only a damaged file is read a second time for it."""
        last = -math.inf
        with _open(self._path)[0] as container, contextlib.suppress(_av().FFmpegError):
            for packet in container.demux(container.streams[self._stream.index]):
                last = max(last, packet.pts or packet.dts or 0) if packet.is_keyframe else last
        return last + self._avi_shift

    def _step(self, seconds: Fraction) -> int:
        """How far the number moves from one frame to the next, near damage. 0 for a frame that came too late."""
        frames = round(seconds * self._rate)
        if seconds > (self._container.duration or math.inf) / _av().time_base or frames < -_MOST_REORDERED:
            return 1  # The clock starts anew, as where two recordings were joined.
        return max(frames, int(seconds > 0))

    def frames(self) -> Iterator[tuple[int, Fraction, Any]]:
        """Each sound frame, after its number and its time."""
        stream, number, wanted, start, previous = self._stream, -1, 0, None, -1 / self._rate
        for frame in self._decoded():
            if frame.is_corrupt:
                self._near_damage = _NEAR_PACKETS
            if start is None:
                start = (stream.start_time if self._near_damage else frame.pts) or 0
            self.has_times &= frame.pts is not None
            time = (number + 1) / self._rate if frame.pts is None else (frame.pts - start) * stream.time_base
            if not (step := self._step(time - previous) if self._near_damage or self._is_damaged_somewhere else 1):
                continue
            number, previous = number + step, time
            # Up to the next key frame, pictures are built on lost ones. With none to come, they are all there is.
            self._is_smeared = frame.is_corrupt or ((self._is_smeared or step > 1) and not frame.key_frame)
            if self._is_smeared and (frame.is_corrupt or self._is_at_end or (frame.pts or 0) < self._last_key_frame):
                continue
            self.lost += [range(wanted, number)] * (number > wanted)
            wanted = number + 1
            yield number, time, frame
        if not self.failure and (number >= wanted or not wanted):
            self.failure = "the rest cannot be decoded" if wanted else "it has no frame that can be decoded"


def _damage(decoder: _Decoder, end: int) -> str:
    """The message for a file whose last sound frame is the one before `end`."""
    stretches = display.some_names(
        [f"{lost[0]} to {lost[-1]}" if len(lost) > 1 else str(lost[0]) for lost in decoder.lost]
    )
    if decoder.failure:
        return broken_at("video", end, decoder.failure) + f" Frames {stretches} are lost too." * bool(stretches)
    numbers = "keep their numbers" if decoder.has_times else "may have too low numbers, as the file has no timestamps"
    return f"a damaged video: frames {stretches} are lost. The others were predicted, and {numbers}. Replace it."


def _frames(decoder: _Decoder, path: str, rate: Fraction, stride: int) -> Iterator[tuple[Frame, np.ndarray]]:
    av, end, orientation = _av(), 0, 1
    converter = av.video.reformatter.VideoReformatter()
    try:
        for number, time, decoded in decoder.frames():
            if not end:
                orientation = _orientation(decoded)
            if number % stride == 0:
                # Matroska rounds times to milliseconds.
                time = number / rate if abs(time - number / rate) < (decoded.time_base or 0) else time
                pixels = to_rgb(decoded, converter)
                yield Frame(number, time, stride / rate), decoding.turn_upright(pixels, orientation)
            end = number + 1
    except av.FFmpegError as error:
        decoder.failure = error.strerror
    if decoder.failure or decoder.lost:
        raise BadFileError(path, _damage(decoder, end))


def _open(path: str) -> tuple[Any, list[str]]:
    """The container, and who complained as it was opened."""
    if not os.path.isfile(path) or not os.path.getsize(path):
        raise BadFileError(path, broken_at("video", 0, "the file is empty"))
    try:
        av = _av()
    except UserError as error:
        raise BadFileError(path, f"a video. {error}") from None
    limits = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file", "max_pixels": str(decoding.MAX_PIXELS)}
    try:
        with _complaints() as complaints:
            container = av.open(f"file:{os.path.abspath(path)}", options=limits, metadata_errors="replace")
    except av.FFmpegError as error:
        raise BadFileError(path, broken_at("video", 0, error.strerror)) from None
    return container, complaints


@contextlib.contextmanager
def open_clip(path: str, stride: int) -> Iterator[Clip]:
    container, complaints = _open(path)
    with container:
        stream = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise BadFileError(path, broken_at("video", 0, "it has no picture track that can be decoded"))
        stream.codec_context.options = {"max_pixels": str(decoding.MAX_PIXELS)}
        rate = Fraction(stream.guessed_rate or stream.average_rate or _USUAL_RATE).limit_denominator(1001)
        rate = rate or _USUAL_RATE
        count = stream.frames or round((container.duration or 0) / _av().time_base * rate)
        decoder = _Decoder(path, container, stream, rate, complaints)
        yield Clip(_frames(decoder, path, rate, stride), rate / stride, picked(count, stride) or None)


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
