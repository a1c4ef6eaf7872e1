"""Networks that tasks share, and the loading of their pretrained weights."""

from official_ext.backbones.config import ResNetConfig
from official_ext.backbones.layers import ConvNorm
from official_ext.backbones.resnet import ResNet

__all__ = ["ConvNorm", "ResNet", "ResNetConfig"]
