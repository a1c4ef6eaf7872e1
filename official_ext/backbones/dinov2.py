"""DINOv2 (Oquab et al., 2023), laid out so that Hugging Face's weights load."""

import dataclasses
import math
import re
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext.backbones import dinov2_layers, layers
from official_ext.backbones.base import POOLED, Backbone, BackboneOptions, Features, FeatureShape
from official_ext.backbones.config import KEY, BackboneConfig, InputSizes
from official_ext.backbones.factory import register
from official_ext.backbones.pretrained import Names, Tensors, Weights
from official_ext.common.errors import UserError
from official_ext.config import setting

PATCH = 14

_POSITIONS_A_SIDE = 37
_HEAD_CHANNELS = 64
# Width, depth and the commit of facebook/dinov2-<name>.
_MODELS = {
    "small": (384, 12, "ed25f3a31f01632728cabb09d1542f84ab7b0056"),
    "base": (768, 12, "f9e44c814b77203eaa57a6bdbbd535f21ede1415"),
    "large": (1024, 24, "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c"),
}
# The share of the blocks that each level is taken after.
_LEVELS = {"3": 0.5, "4": 0.75, "5": 1.0}
_PRETRAINED = "lvd142m"


@dataclasses.dataclass
class DINOv2Config(BackboneConfig):
    """DINOv2, a vision transformer."""

    type: str = "dinov2"
    pretrained: str | None = setting(
        _PRETRAINED, "`lvd142m` for the published weights, a Hugging Face name, a local safetensors file, or null."
    )
    model_id: str = setting("small", "The size: 22, 87 or 304 million weights.", choices=tuple(_MODELS))
    width: int | None = setting(None, "Channels of a token; null follows `model_id`.", minimum=1)
    depth: int | None = setting(None, "Blocks; null follows `model_id`.", minimum=1)
    heads: int | None = setting(None, "Attention heads; null is one for each 64 channels.", minimum=1)
    stride: int = setting(PATCH, "Input pixels across a patch. The image is resized to give each 14.", minimum=1)
    trainable_blocks: int | None = setting(
        None, "Tune only this many of the last blocks; null tunes everything.", minimum=1
    )
    pooled_blocks: int = setting(1, "A classifier gets the pooled tokens of this many of the last blocks.", minimum=1)
    layer_decay: float = setting(
        0.8, "Each block's learning rate is this share of the next one's.", minimum=0, maximum=1
    )

    def dimensions(self) -> tuple[int, int, int]:
        """Width, depth and heads."""
        width, depth = self.width or _MODELS[self.model_id][0], self.depth or _MODELS[self.model_id][1]
        heads = self.heads or max(1, width // _HEAD_CHANNELS)
        if width % heads:
            raise UserError(f"{KEY}.heads: {heads} heads do not divide the width of {width}. Change one of them.")
        return width, depth, heads

    def input_sizes(self) -> InputSizes:
        return InputSizes(minimum=self.stride)

    def weights(self) -> Weights | None:
        (width, depth, revision), dimensions = _MODELS[self.model_id], self.dimensions()
        if self.pretrained == _PRETRAINED and dimensions != (width, depth, width // _HEAD_CHANNELS):
            raise UserError(
                f"{KEY}.pretrained: the published weights need width, depth and heads to be null."
                " Set those, or this key, to null."
            )
        published = Weights(f"facebook/dinov2-{self.model_id}", "Apache-2.0", revision)
        return Weights.named(self.pretrained, **{_PRETRAINED: published})


def _grid(size: Sequence[int], stride: int) -> list[int]:
    return [max(1, round(side / stride)) for side in size]


class Embedding(tf_keras.layers.Layer):
    """Images to tokens [batch, 1 + patches, width], the class token first."""

    def __init__(self, width: int, stride: int) -> None:
        super().__init__(name="embedding")
        self._width, self._stride = width, stride
        self.patches = tf_keras.layers.Conv2D(width, PATCH, PATCH, name="patches")

    def build(self, input_shape: tf.TensorShape) -> None:
        def add(name: str, count: int) -> tf.Variable:
            return self.add_weight(name, [1, count, self._width], initializer=dinov2_layers.small_random())

        self.class_token, self.positions = add("class_token", 1), add("positions", 1 + _POSITIONS_A_SIDE**2)

    def call(self, images: tf.Tensor) -> tf.Tensor:
        rows, columns = _grid(images.shape[1:3], self._stride)
        # Stretched to whole patches, not cropped, so that the maps cover exactly the image.
        maps = self.patches(layers.resize(images, [rows * PATCH, columns * PATCH]))
        patches = tf.reshape(maps, [-1, rows * columns, self._width]) + self._positions_of(rows, columns)
        first = tf.zeros_like(patches[:, :1]) + (self.class_token + self.positions[:, :1])
        return tf.concat([first, patches], axis=1)

    def _positions_of(self, rows: int, columns: int) -> tf.Tensor:
        """The variable keeps its own grid, so a checkpoint fits any input size."""
        side, grid = _POSITIONS_A_SIDE, self.positions[0, 1:]
        for count in (rows, columns):
            matrix = tf.constant(dinov2_layers.bicubic_matrix(side, count), grid.dtype)
            resampled = tf.matmul(matrix, tf.reshape(grid, [side, -1]))
            grid = tf.transpose(tf.reshape(resampled, [count, -1, self._width]), [1, 0, 2])
        return tf.reshape(grid, [1, rows * columns, self._width])


@register("dinov2", DINOv2Config)
class DINOv2(Backbone):
    """Levels 3, 4 and 5 are the patches after a half, three quarters and all of the blocks, all at one stride.

    `pooled` joins the class token to the mean of the patches, for each of the `pooled_blocks`, the last block first.
    All are taken after the final norm.
    """

    def __init__(self, settings: DINOv2Config, options: BackboneOptions) -> None:
        super().__init__()
        width, self._depth, heads = settings.dimensions()
        self._width, self._decay = width, settings.layer_decay
        levels = [level for level in _LEVELS if int(level) <= max(options.last_level, 3, *options.levels)]
        self._taps = tuple((level, math.ceil(_LEVELS[level] * self._depth)) for level in levels)
        self._stride = settings.stride
        self.embedding = Embedding(width, settings.stride)
        self.blocks = [dinov2_layers.Block(width, heads, f"block{index}") for index in range(self._taps[-1][1])]
        self.norm = dinov2_layers.layer_norm("final_norm")
        if settings.trainable_blocks:
            for layer in self._parts()[: -min(settings.trainable_blocks, len(self.blocks))]:
                layer.trainable = False
        self._pooled_blocks = min(settings.pooled_blocks, len(self.blocks)) if options.pooled else 0
        pooled = {POOLED: FeatureShape(2 * width * self._pooled_blocks)} if options.pooled else {}
        self.output_shapes = {**dict.fromkeys(levels, FeatureShape(width, settings.stride)), **pooled}

    def _parts(self) -> list[tf_keras.layers.Layer]:
        return [self.embedding, *self.blocks]

    def features(self, images: tf.Tensor, training: bool | None = None) -> Features:
        rows, columns = _grid(images.shape[1:3], self._stride)
        count, found = 1 + rows * columns, {}
        pooled: list[tf.Tensor] = []
        tokens = tf.reshape(self.embedding(images), [-1, self._width])
        for done, block in enumerate(self.blocks, start=1):
            tokens = block(tokens, count=count)
            levels = [level for level, blocks in self._taps if blocks == done]
            is_pooled = len(self.blocks) - done < self._pooled_blocks
            if levels or is_pooled:
                normed = tf.reshape(self.norm(tokens), [-1, count, self._width])
            for level in levels:
                found[level] = tf.reshape(normed[:, 1:], [-1, rows, columns, self._width])
            if is_pooled:
                pooled = [normed[:, 0], tf.reduce_mean(normed[:, 1:], axis=1), *pooled]
        if pooled:
            found[POOLED] = tf.concat(pooled, axis=1)
        return found

    def learning_rate_scale(self, variable: tf.Variable) -> float:
        owners = (place for place, part in enumerate(self._parts()) if any(each is variable for each in part.weights))
        return float(self._decay ** (len(self.blocks) - next(owners, len(self.blocks))))

    def weight_names(self) -> Names:
        names = {
            "embeddings.cls_token": self.embedding.class_token,
            "embeddings.position_embeddings": self.embedding.positions,
            "embeddings.patch_embeddings.projection": self.embedding.patches,
            "layernorm": self.norm,
        }
        for index, block in enumerate(self.blocks):
            own = {
                "norm1": block.attention_norm,
                "attention.attention.query": block.query,
                "attention.attention.key": block.key,
                "attention.attention.value": block.value,
                "attention.output.dense": block.project,
                "layer_scale1.lambda1": block.attention_scale,
                "norm2": block.mlp_norm,
                "mlp.fc1": block.expand,
                "mlp.fc2": block.reduce,
                "layer_scale2.lambda1": block.mlp_scale,
            }
            names.update({f"encoder.layer.{index}.{name}": part for name, part in own.items()})
        return names

    def convert_tensors(self, tensors: Tensors) -> Tensors:
        """Leaves out the mask token, which only pretraining uses, and the blocks that were not made."""

        def is_used(key: str) -> bool:
            block = re.match(r"encoder\.layer\.(\d+)\.", key)
            return not len(self.blocks) <= int(block[1]) < self._depth if block else key != "embeddings.mask_token"

        # A fine-tuned classifier's file has the same tensors under a prefix.
        plain: dict[str, np.ndarray] = {key.removeprefix("dinov2."): value for key, value in tensors.items()}
        return {key: value for key, value in plain.items() if is_used(key)}
