"""Networks that tasks share, chosen by name. This is the API for a backbone of your own."""

from official_ext.backbones import darknet, dinov2, garden, inverted_residual, vgg  # noqa: F401  (they register their backbones)
from official_ext.backbones.base import Backbone, BackboneOptions, FeatureShape, coarsest
from official_ext.backbones.config import IMAGENET, BackboneConfig, InputSizes, Normalisation
from official_ext.backbones.factory import build, register
from official_ext.backbones.layers import ConvNorm, resize
from official_ext.backbones.pretrained import Weights
from official_ext.backbones.pretrained import load as load_weights
from official_ext.backbones.resnet import ResNet, ResNetConfig

__all__ = [
    "IMAGENET",
    "Backbone",
    "BackboneConfig",
    "BackboneOptions",
    "ConvNorm",
    "FeatureShape",
    "InputSizes",
    "Normalisation",
    "ResNet",
    "ResNetConfig",
    "Weights",
    "build",
    "coarsest",
    "load_weights",
    "register",
    "resize",
]
