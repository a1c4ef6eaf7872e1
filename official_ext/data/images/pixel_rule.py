"""How images that are not 8-bit RGB become so: one rule for a data set, which its run stores."""

import contextlib
import contextvars
import dataclasses
import math
from typing import Any

import numpy as np

from official_ext.common import environment
from official_ext.common.errors import UserError
from official_ext.data.source import BadFileError, Rules, note

RULE = "pixels"
RANGE_KEY, BANDS_KEY = "task.data.pixel_range", "task.data.image_bands"
# With no range, an image must span this share of its type's, or too few of its levels would be left.
LEAST_SPAN = 1 / 16
# An image that had many levels, and keeps fewer than these, has lost its contrast.
_FEW_LEVELS, _MANY_LEVELS = 8, 32

CLIPPED = f"images with most values outside the pixel range ({RANGE_KEY} sets another)"
FLATTENED = f"images that are nearly flat in the pixel range ({RANGE_KEY} sets another)"
LOST_CONTRAST = "images of more than 8 bits that are read as nearly one flat colour"
LOST_BANDS = "TIFF files whose bands are lost or scrambled"


def full_scale(values: np.ndarray) -> float:
    """What stands for white in an image of this type."""
    return 1.0 if values.dtype.kind == "f" else 65535.0


def known(values: np.ndarray) -> np.ndarray:
    """The values that are not gaps, in one row."""
    flat = np.ma.compressed(values)
    return flat[np.isfinite(flat)] if flat.dtype.kind == "f" else flat


def _is_list_of(value: Any, kind: Any, lengths: tuple[int, ...]) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) in lengths
    return is_list and all(isinstance(each, kind) and not isinstance(each, bool) for each in value)


@dataclasses.dataclass(frozen=True)
class PixelRule:
    """The default suits a data set of 8-bit images.

    Attributes:
        value_range: The values that become 0 and 255, in images of more than 8 bits.
        bands: Those of a TIFF, counted from 1, that become red, green and blue; or one, for grey.
        is_format_1: Whether to read as runs of format 1 do.
    """

    value_range: tuple[float, float] | None = None
    bands: tuple[int, ...] = ()
    is_format_1: bool = False

    @classmethod
    def stored_in(cls, rules: Rules | None) -> "PixelRule":
        """The rule of a run or an export. Format 1 stored no `rules`."""
        if rules is None:
            return cls(is_format_1=True)
        stored = rules.get(RULE, {}) if isinstance(rules, dict) else None
        if not isinstance(stored, dict):
            raise UserError("Cannot read `rules` in the model's metadata.json. Restore it, or export again.")
        return cls(is_format_1="is_released" in stored).with_settings(stored.get("range"), stored.get("bands") or None)

    def with_settings(self, value_range: Any, bands: Any) -> "PixelRule":
        """The settings that are not None replace the rule's own."""
        if value_range is None and bands is None:
            return self
        if value_range is not None and not (
            _is_list_of(value_range, int | float, (2,)) and 0 < value_range[1] - value_range[0] < math.inf
        ):
            raise UserError(f"{RANGE_KEY}: expected a low and a higher value, such as [0, 4095], not {value_range}.")
        if bands is not None and not (_is_list_of(bands, int, (1, 3)) and min(bands) >= 1):
            raise UserError(f"{BANDS_KEY}: expected three band numbers from 1, or one, such as [4, 3, 2], not {bands}.")
        chosen = (float(value_range[0]), float(value_range[1])) if value_range else self.value_range
        return PixelRule(chosen, tuple(bands or self.bands))

    def to_json(self) -> dict[str, Any]:
        if self.is_format_1:
            return {"is_released": True}
        parts = []
        if self.bands:
            colors = "red, green and blue" if len(self.bands) == 3 else "grey"
            parts.append(f"a TIFF's bands {list(self.bands)} are {colors}")
        if self.value_range:
            low, high = self.value_range
            parts.append(f"in 16-bit and float images, {low:.7g} is black and {high:.7g} is white ({RANGE_KEY})")
        value_range = self.value_range and list(self.value_range)
        return {"description": "; ".join(parts), "range": value_range, "bands": list(self.bands)}

    def require_fit(self, values: np.ndarray, name: str) -> None:
        """Refuses an image that needs a range, if there is none."""
        if self.value_range or values.dtype == np.uint8 or not (flat := known(values)).size:
            return
        low, high, top = float(flat.min()), float(flat.max()), full_scale(values)
        if low < 0 or high > top:
            fault = f"outside 0 to {top:g}"
        elif 0 < high - low < top * LEAST_SPAN:
            fault = f"too little of 0 to {top:g} to keep its contrast"
        else:
            return
        raise BadFileError(
            name,
            f"has {values.dtype} values from {low:.7g} to {high:.7g}, {fault}, and the 8-bit images that the model"
            f" learns from give no range. Say what is black and white: {RANGE_KEY}=[{low:.7g},{high:.7g}].",
        )

    def to_rgb(self, values: np.ndarray) -> np.ndarray:
        """From [height, width, 1 or 3] of any type, which may be masked, to uint8 RGB. Gaps are black."""
        levels = np.ma.getdata(values)
        if levels.dtype != np.uint8:
            low, high = self.value_range or (0.0, full_scale(values))
            with np.errstate(over="ignore", invalid="ignore"):
                levels = (levels.astype(np.result_type(levels.dtype, np.float32)) - low) * (255 / (high - low))
            levels[np.isnan(levels) | np.ma.getmask(values)] = 0
            levels = np.rint(levels.clip(0, 255, out=levels), out=levels).astype(np.uint8)
        return np.ascontiguousarray(levels) if levels.shape[2] == 3 else levels.repeat(3, axis=2)

    def apply(self, values: np.ndarray, name: str) -> np.ndarray:
        """As `to_rgb`, for a whole image: what the rule does not suit is refused or counted."""
        self.require_fit(values, name)
        pixels = self.to_rgb(values)
        if self.value_range and values.dtype != np.uint8 and (flat := known(values)).size:
            low, high = self.value_range
            # Zeros often stand for no data.
            outside = np.count_nonzero(((flat < low) | (flat > high)) & (flat != 0))
            if 2 * outside > np.count_nonzero(flat):
                note(CLIPPED)
            elif np.ptp(pixels) < _FEW_LEVELS:
                note(FLATTENED, len(np.unique(flat)) >= _MANY_LEVELS)
        return pixels


def overridden(rules: Rules | None, value_range: Any, bands: Any) -> Rules | None:
    """A run's rules, with the settings that are not None in their pixel rule."""
    stored = PixelRule.stored_in(rules)
    rule = stored.with_settings(value_range, bands)
    return rules if rule == stored else {**(rules or {}), RULE: rule.to_json()}


EIGHT_BIT = PixelRule()
_rule: contextvars.ContextVar[PixelRule] = contextvars.ContextVar("pixel_rule", default=EIGHT_BIT)


def current() -> PixelRule:
    return _rule.get()


def using(rule: PixelRule) -> contextlib.AbstractContextManager[PixelRule]:
    """Images are decoded by `rule` in here, so that no reader has to pass it on."""
    return environment.holding(_rule, rule)
