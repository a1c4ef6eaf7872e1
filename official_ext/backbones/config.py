"""The config block of a ResNet backbone."""

import dataclasses

from official_ext.config import Config, setting


@dataclasses.dataclass
class ResNetConfig(Config):
    """A ResNet backbone."""

    model_id: int = setting(18, "The depth.", choices=(10, 18, 34, 50, 101))
    width: int = setting(64, "Filters of the first stage. Pretrained weights need 64.", minimum=1)
    pretrained: str | None = setting(
        "imagenet",
        "`imagenet`, a timm ResNet's name on Hugging Face, a local safetensors file, or null to train from scratch.",
    )
