"""A decoded frame as RGB, also for the colour matrices that FFmpeg's converter refuses. Numbers are ITU-T H.273's."""

from collections.abc import Callable
from typing import Any

import numpy as np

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
