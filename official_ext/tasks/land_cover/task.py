"""Land cover: a class for each pixel of a raster with any number of bands."""

from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
from official.core import task_factory

from official_ext import kinds
from official_ext.data import readers
from official_ext.data.examples import Examples
from official_ext.data.images import rasters
from official_ext.tasks import InitCheckpoint, Request, Source, plain_settings
from official_ext.tasks.land_cover import config, model
from official_ext.tasks.land_cover.model import Fcn
from official_ext.tasks.land_cover.pipeline import RasterPipeline
from official_ext.tasks.pixels.task import PixelTask

_MOST_PATCHES_FOR_STATISTICS = 20_000


@task_factory.register_task_cls(config.LandCoverTaskConfig)
class LandCoverTask(PixelTask):
    """Semantic segmentation of rasters with any number of bands."""

    label_kinds = (kinds.Mask(),)

    def read_data(self, request: Request) -> Source:
        settings = self.task_config
        options = readers.RasterOptions(
            bands=tuple(settings.bands or ()),
            label_key=settings.label_key,
            patch_size=settings.patch_size,
            ignore_label=settings.ignore_label,
            scale=settings.scale,
            offset=settings.offset,
            class_values=tuple(settings.class_values or ()),
            nodata=settings.nodata,
            alpha=settings.alpha,
            unit_tags=settings.unit_tags,
        )
        return readers.read(request, (kinds.Mask(),), options)

    def fit(self, examples: Examples) -> dict[str, Any]:
        def images() -> Any:
            return (example["image"] for example in examples.sample(_MOST_PATCHES_FOR_STATISTICS))

        side = min(self.task_config.patch_size, max(examples.summary.heights + examples.summary.widths))
        found = model.statistics(images, self.task_config.model.log_bands)
        return {**super().fit(examples), **found, "training_patch_size": side}

    def inherit_statistics(self, statistics: dict[str, Any], start: InitCheckpoint) -> dict[str, Any]:
        if start.info is None or not start.loads("backbone"):
            return statistics
        return model.inherited(statistics, start.info.statistics)

    def build_pipeline(self) -> RasterPipeline:
        side, settings = self.info.statistics["training_patch_size"], plain_settings(self.task_config.augmentation)
        return RasterPipeline(self.input_size, side, settings, self.label_kinds)

    def preprocess(self, images: tf.Tensor) -> tf.Tensor:
        """Nothing: the band statistics are in the model."""
        return images

    def build_model(self) -> tf_keras.Model:
        model = self.task_config.model
        return Fcn(
            self.info.statistics,
            len(self.info.classes),
            kernel_size=model.kernel_size,
            filters=model.filters,
            decoder_filters=model.decoder_filters,
            residual_blocks=model.residual_blocks,
            batch_norm=model.batch_norm,
            dropout=model.dropout,
        )

    def input_warnings(self, image: np.ndarray) -> list[str]:
        return rasters.range_warnings(image, self.info.statistics)
