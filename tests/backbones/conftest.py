import pytest

from official_ext.backbones.config import BACKBONES
from official_ext.decoders import ClassificationDecoderConfig, DetectionDecoderConfig, SegmentationDecoderConfig


@pytest.fixture
def own_registries(monkeypatch):
    """What the test registers is gone after it."""
    bases = ClassificationDecoderConfig, DetectionDecoderConfig, SegmentationDecoderConfig
    for registry in (BACKBONES, *(base.registry for base in bases)):
        monkeypatch.setattr(registry, "_entries", dict(registry))
