"""A loaded model, from a run or from an export of any format. Only a run or a SavedModel loads TensorFlow."""

import dataclasses
import functools
import itertools
import json
import math
import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
from PIL import Image

from official_ext.common import files, plugin_errors, plugins
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.data.images import decoding, pixel_rule, rasters, resizing
from official_ext.data.images.pixel_rule import PixelRule
from official_ext.data.readers.parsers import raster_bands
from official_ext.data.source import BadFileError, collecting_notes
from official_ext.inference import drawing
from official_ext.kinds import Declared, Kind, dispatch, tiler
from official_ext.kinds import tiler as tiling
from official_ext.kinds.boxes import matching
from official_ext.kinds.dispatch import Overlay
from official_ext.serving import formats, threshold

Outputs = dict[str, np.ndarray]
Input = files.PathLike | Image.Image | np.ndarray

_MOST_METADATA_BYTES = 256 << 20
_MOST_VALUES_IN_A_BATCH = 1 << 23
# What `predict` relies on in an export's metadata, which may be a stranger's.
_METADATA_TYPES: dict[str, Any] = {
    "holds_preprocessing": bool,
    "raster": dict | None,
    "margin": int | None,
    "outputs": dict,
}
_RAW_IMAGE_METADATA_TYPES: dict[str, Any] = {"classes": list, "channels": int, "network_input_size": list | None}

# Logits at the size of a large photograph would take gigabytes, for detail that the network never saw.
MOST_LOGITS = 1 << 27


@dataclasses.dataclass(frozen=True)
class Predictor:
    """Call it with a path, a PIL image or an array, for that image's outputs as arrays with no batch axis.

    A list of such inputs gives a list. Detections that score under `min_score` are left out.

    Attributes:
        run_batch: From raw images [batch, height, width, channels] to the served outputs.
        metadata: As in an export's metadata.json.
        keras_model: A run's network, with the scored weights; it takes preprocessed images. None for an export.
        given_min_score: What `at_threshold` set.
    """

    run_batch: Callable[[np.ndarray], Outputs]
    metadata: dict[str, Any]
    tiles_at_once: int = 16
    keras_model: Any = None
    given_min_score: float | None = None

    def __repr__(self) -> str:
        origin = f"{self.metadata.get('experiment')}, {self.metadata.get('export_format') or 'a run'}"
        return f"Predictor({origin}, {len(self.classes)} classes, gives {', '.join(self.metadata['outputs'])})"

    @property
    def classes(self) -> list[str]:
        return list(self.metadata["classes"])

    @property
    def takes_rasters(self) -> bool:
        return self.metadata["raster"] is not None

    @functools.cached_property
    def output_kinds(self) -> Declared:
        """As the task declared them."""
        if dispatch.unregistered(self.metadata):
            plugins.load_installed()
        kinds, cut = dispatch.output_kinds(self.metadata), self.given_min_score
        if kinds is None or cut is None:
            return kinds
        return [kind.with_threshold(cut) for kind in kinds]

    @property
    def expected_kinds(self) -> Sequence[Kind]:
        """Those, or else the ones that the outputs' names suggest."""
        return dispatch.to_expect(self.metadata["outputs"], self.output_kinds)

    @property
    def mask_kind(self) -> Kind | None:
        """The kind that merges tiles into a scene's GeoTIFF, if the model has it."""
        return next((kind for kind in self.expected_kinds if kind.is_per_pixel), None)

    @functools.cached_property
    def tiler(self) -> tiling.Tiler | None:
        """How a photograph is cut and its outputs are merged, if the model is given tiles."""
        size, overlap = self.metadata.get("tile_size"), self.metadata.get("tile_overlap") or tiling.DEFAULT_OVERLAP
        if size is None:
            return None
        if not (type(size) is int and tiling.LEAST_SIZE <= size <= tiling.MOST_SIZE):
            raise UserError(f"{tiling.FLAG}: must be from {tiling.LEAST_SIZE} to {tiling.MOST_SIZE}, not {size!r}.")
        if not (isinstance(overlap, float) and tiling.LEAST_OVERLAP <= overlap <= tiling.MOST_OVERLAP):
            raise UserError(f"task.tile_overlap: must be from {tiling.LEAST_OVERLAP} to {tiling.MOST_OVERLAP}.")
        return tiling.Tiler.of(size, overlap, self.metadata["network_input_size"], self.expected_kinds)

    def in_tiles(self, tile_size: int | None = None, batch_size: int = 16) -> "Predictor":
        """This model for photographs, in tiles of that size or else of its own, and at most `batch_size` at once."""
        own = {} if tile_size is None or self.takes_rasters else {"tile_size": tile_size}
        model = dataclasses.replace(self, metadata={**self.metadata, **own}, tiles_at_once=batch_size)
        return model if model.tiler else self

    @property
    def takes_threshold(self) -> bool:
        return any(kind.takes_threshold(self.metadata["outputs"]) for kind in self.expected_kinds)

    @property
    def _threshold_in_force(self) -> float | None:
        """The one that `run_batch` cuts at: given, or built into the model."""
        settings = self.metadata.get("inference_settings")
        built_in = settings.get(threshold.OWN_KEY) if isinstance(settings, dict) else None
        return threshold.as_number(built_in) if self.given_min_score is None else self.given_min_score

    @property
    def min_score(self) -> float | None:
        """The confidence threshold: by default, the best one of the run's validation. None if it has none."""
        own = self._threshold_in_force
        return threshold.as_number(self.metadata.get(threshold.KEY)) if own is None else own

    @property
    def min_score_or_default(self) -> float:
        """The threshold to draw, write and track at."""
        return matching.DEFAULT_MIN_SCORE if self.min_score is None else self.min_score

    def at_threshold(self, min_score: float | str | None) -> "Predictor":
        """This model at another threshold: a number, or `best`. With None, at its own."""
        threshold.check(min_score)
        if min_score is None:
            is_due = self._threshold_in_force is None and self.min_score is not None and self.takes_threshold
            return self.at_threshold(self.min_score) if is_due else self
        if not self.takes_threshold:
            if isinstance(min_score, str):
                raise threshold.not_taken()
            log.warning("--min_score has no effect: this model has no threshold.")
            return self
        cut = threshold.require_stored(self.metadata.get(threshold.KEY)) if isinstance(min_score, str) else min_score
        kinds, run_batch = self.expected_kinds, self.run_batch

        def run_and_cut(images: np.ndarray) -> Outputs:
            served = run_batch(images)
            for kind in kinds:
                served = served | kind.at_threshold(served, cut)
            return served

        return dataclasses.replace(self, run_batch=run_and_cut, given_min_score=float(cut))

    def _confident(self, served: Outputs) -> Outputs:
        """Weak detections become padding. Merged tiles have none, so there they are dropped."""
        if self.min_score is not None:
            for kind in self.expected_kinds:
                served = served | kind.confident(served, self.min_score, pads=not self.tiler)
        return served

    def size_warning(self, image: np.ndarray) -> str | None:
        """What is lost if the model takes this image whole."""
        return None if self.tiler else tiler.warning(image.shape, self.expected_kinds, self.metadata)

    @overload
    def __call__(  # type: ignore[overload-overlap]  # A str is a Sequence too.
        self, image: Input, min_score: float | str | None = None
    ) -> Outputs: ...

    @overload
    def __call__(self, image: Sequence[Input], min_score: float | str | None = None) -> list[Outputs]: ...

    @plugin_errors.noted()
    def __call__(self, image: Any, min_score: float | str | None = None) -> Outputs | list[Outputs]:
        if min_score is not None:
            return self.at_threshold(min_score)(image)
        # Nested lists of numbers are one image.
        if not isinstance(image, list | tuple) or any(isinstance(each, list | tuple) for each in image):
            return self._confident(self.run([self.read(image)])[0])
        results: list[Outputs] = []
        for shape, alike in itertools.groupby(map(self.read, image), np.shape):
            count = min(max(_MOST_VALUES_IN_A_BATCH // math.prod(shape), 1), self.tiles_at_once)
            while batch := list(itertools.islice(alike, count)):
                results += map(self._confident, self.run(batch))
        return results

    @plugin_errors.noted()
    def draw(self, image: Input, min_score: float | str | None = None) -> Image.Image:
        """The image with its prediction and a legend."""
        model, pixels = self.at_threshold(min_score), self.read(image)
        overlay = Overlay.of_outputs(model.run_in_bounded_memory([pixels])[0], self.output_kinds)
        return Image.fromarray(drawing.draw(pixels, overlay, self.classes, model.min_score_or_default))

    def run(self, batch: Sequence[np.ndarray]) -> list[Outputs]:
        """The outputs for images of one size, as `read` gives them. They have the weak detections too."""
        if self.tiler:
            return [self.tiler.predict(image, self._run_whole, self.tiles_at_once) for image in batch]
        return self._run_whole(batch)

    def _run_whole(self, batch: Sequence[np.ndarray]) -> list[Outputs]:
        served = self.run_batch(np.stack(batch))
        return [{name: value[row] for name, value in served.items()} for row in range(len(batch))]

    def run_in_bounded_memory(self, batch: Sequence[np.ndarray]) -> list[Outputs]:
        """As `run`, but a photograph whose logits would be too many is shrunk, and gets only its mask, enlarged."""
        size = batch[0].shape[:2]
        excess = size[0] * size[1] * len(self.classes) / MOST_LOGITS
        network_size = self.metadata["network_input_size"]
        # A mask alone can be enlarged afterwards.
        kind = self.mask_kind if len(self.expected_kinds) == 1 else None
        if excess <= 1 or not network_size or kind is None or self.tiler:
            return self.run(batch)
        sides = zip(size, network_size, strict=True)
        smaller = [min(side, max(int(side / math.sqrt(excess)), least)) for side, least in sides]
        return [kind.enlarge(self.run([resizing.resize_image(image, smaller)])[0], size) for image in batch]

    def read(self, image: Input | bytes) -> np.ndarray:
        """An input as the model takes it: upright uint8 RGB, or scaled float32 bands with NaN in the gaps.

        Bytes are a photograph's file.
        """
        is_path = isinstance(image, str | os.PathLike)
        name = os.fspath(image) if isinstance(image, str | os.PathLike) else "The image"
        if not self.takes_rasters:
            return self._read_photograph(image, name)
        if is_path:
            with rasters.open_raster(name) as dataset:
                bands = self.scaled(self.band_reading(dataset, name).read(dataset))
            self.check_range(name, bands)
        else:
            bands = self.scaled(raster_bands.mark_gaps(_as_bands(image), self.metadata["raster"].get("nodata")))
            self._require_band_count(name, bands.shape[2])
            self._warn_of_range(name, bands)
        return bands

    @functools.cached_property
    def pixel_rule(self) -> PixelRule:
        """How the training data's images became 8-bit RGB."""
        return PixelRule.stored_in(self.metadata.get("rules"))

    def _read_photograph(self, image: Input | bytes, name: str) -> np.ndarray:
        with pixel_rule.using(self.pixel_rule), collecting_notes() as notes:
            if isinstance(image, str | os.PathLike):
                pixels = decoding.read_image(name)
            elif isinstance(image, bytes):
                pixels = decoding.decode_image(image, name)
            elif isinstance(image, Image.Image):
                pixels = decoding.from_picture(image, name)
            else:
                pixels = _as_rgb(np.asarray(image), self.pixel_rule, name)
        for what in notes:
            if what in (pixel_rule.CLIPPED, pixel_rule.FLATTENED):
                log.warning("%s: is one of the %s.", name, what)
            elif what in decoding.FORMAT_1_NOTES:
                log.warning("%s: the release that trained this model misreads %s. Train a new run.", name, what)
        return pixels

    def _require_band_count(self, name: str, count: int) -> None:
        if count != (wanted := self.metadata["channels"]):
            raise BadFileError(
                name,
                f"has {count} bands, but the model was trained on {wanted}. Give it the same bands, in the same order.",
            )

    def band_reading(self, dataset: Any, name: str) -> raster_bands.Reading:
        """How to read a rasterio dataset as the bands of training. What is converted or assumed is logged."""
        given, header = self.metadata["raster"], raster_bands.header_of(dataset)
        keys = (field.name for field in dataclasses.fields(raster_bands.BandSettings))
        settings = raster_bands.BandSettings(**{key: given[key] for key in keys if given.get(key) is not None})
        rule = raster_bands.BandRule.stored_in(self.metadata.get("rules"))
        if (
            rule is None
            and raster_bands.is_by_position(self.metadata.get("rules"))
            and settings.alpha == raster_bands.AUTO
        ):
            reading = raster_bands.by_position(header, settings, name)
        else:
            reading = (rule or raster_bands.BandRule()).reading(header, settings, name, raster_bands.TRAINING)
        self._require_band_count(name, len(reading.indexes))
        for remark in (*reading.changes, *reading.doubts):
            log.warning("%s: %s.", name, remark)
        return reading

    def scaled(self, bands: np.ndarray) -> np.ndarray:
        """Band values in the units of training."""
        scale, offset = self.metadata["raster"].get("scale", 1), self.metadata["raster"].get("offset", 0)
        return bands if (scale, offset) == (1, 0) else bands * np.float32(scale) + np.float32(offset)

    def check_range(self, name: str, bands: np.ndarray) -> None:
        """For a file. An array only gets the warning, since the caller's own code has set its units."""
        rasters.require_same_units(name, bands, self.metadata["statistics"])
        self._warn_of_range(name, bands)

    def _warn_of_range(self, name: str, bands: np.ndarray) -> None:
        for warning in rasters.range_warnings(bands, self.metadata["statistics"]):
            log.warning("%s: %s", name, warning)


def _as_rgb(array: np.ndarray, rule: PixelRule, name: str) -> np.ndarray:
    pixels = array[..., None] if array.ndim == 2 else array
    is_deep = rule.value_range is not None and pixels.dtype.kind in "iuf" and pixels.dtype != np.uint8
    if is_deep and pixels.shape[2:] in ((1,), (3,)) and pixels.size:
        return rule.apply(pixels, name)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise UserError(
            f"The array is {array.dtype} {list(array.shape)}. Give one image as uint8 [height, width, 3], in RGB order."
        )
    return decoding.from_picture(Image.fromarray(pixels), name) if pixels.shape[2] == 4 else rule.to_rgb(pixels)


def _as_bands(image: Any) -> np.ndarray:
    array = np.ma.asarray(image)
    if array.dtype.kind not in "iuf" or array.ndim not in (2, 3) or not array.size:
        raise UserError(f"The array is {array.dtype} {list(array.shape)}. Give numbers as [height, width, bands].")
    return np.atleast_3d(np.ma.filled(array.astype(np.float32), np.nan))


def export_metadata(folder: Path) -> dict[str, Any] | None:
    """A folder's metadata, if it is an export."""
    path = folder / formats.METADATA
    if not path.is_file():
        return None
    try:
        metadata = json.loads(files.read_bytes(path, _MOST_METADATA_BYTES))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: cannot be read ({error}). Restore it from a copy.") from None
    return metadata if isinstance(metadata, dict) and "export_format" in metadata else None


def require_preprocessing(metadata: dict[str, Any], name: object) -> None:
    if not metadata["holds_preprocessing"]:
        raise UserError(
            f"{name}: its task has no `serve`, so the model does not take raw images. Subclass official_ext.tasks.Task."
        )


def _require_types(metadata: dict[str, Any], types: dict[str, Any], folder: Path) -> None:
    for key, kind in types.items():
        if key not in metadata or not isinstance(metadata[key], kind):
            raise UserError(
                f"{folder}: cannot read `{key}` in its metadata.json. Upgrade official-ext, or export again."
            )


def format_of(metadata: dict[str, Any], name: object) -> formats.ExportFormat:
    """An export's format, from the registry. What its metadata names is shown, and never imported."""
    wanted = str(metadata["export_format"])
    if wanted not in formats.FORMATS:
        plugins.load_installed()
    if wanted not in formats.FORMATS:
        flag = shlex.quote(f"--import={metadata['format_import']}") if "format_import" in metadata else "--import"
        raise UserError(
            f"{name}: its export format {wanted!r} is not registered. Install its plug-in or, if you trust that"
            f" code, pass {flag}"
        )
    return formats.FORMATS[wanted].part()


def from_export(folder: Path, metadata: dict[str, Any]) -> Predictor:
    form = format_of(metadata, folder)
    _require_types(metadata, _METADATA_TYPES, folder)
    require_preprocessing(metadata, folder)
    _require_types(metadata, _RAW_IMAGE_METADATA_TYPES, folder)
    try:
        return Predictor(formats.load_runtime(form, folder), metadata)
    except UserError:
        raise
    except Exception as error:  # Each runtime has errors of its own.
        raise UserError(f"{folder / form.file}: cannot be loaded ({error}). Export it again.") from None
