"""The shipped decoders of classifiers."""

import dataclasses

from official_ext import decoders
from official_ext.tasks.classification.model import DenseLayers, Pooling, Standardised

_DENSE_UNITS = 512


@dataclasses.dataclass
class DenseConfig(decoders.ClassificationDecoderConfig):
    """VGG16's two hidden layers."""

    model_keys = ("width",)


@decoders.register("dense", DenseConfig)
def build_dense(config: DenseConfig, inputs: decoders.DecoderInputs) -> DenseLayers:
    return DenseLayers(max(1, round(_DENSE_UNITS * inputs.model.width)), inputs.model.dropout)


@decoders.register("pooling", decoders.ClassificationDecoderConfig)
def build_pooling(config: decoders.ClassificationDecoderConfig, inputs: decoders.DecoderInputs) -> Pooling:
    return Pooling(inputs.model.dropout)


@decoders.register("standardised", decoders.ClassificationDecoderConfig)
def build_standardised(config: decoders.ClassificationDecoderConfig, inputs: decoders.DecoderInputs) -> Standardised:
    return Standardised(inputs.model.dropout)
