"""DINOv2 (Oquab et al., 2023), laid out so that Hugging Face's weights load.

Its layers are in forms that oneDNN fuses, and that ONNX and TFLite take. Tokens are [batch * count, channels]
throughout: only a matrix product of rank 2 is fused with its bias and GELU.
"""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext.backbones import layers
from official_ext.backbones.base import POOLED, Backbone, BackboneOptions, Features, FeatureShape
from official_ext.backbones.config import KEY, BackboneConfig, InputSizes
from official_ext.backbones.factory import register
from official_ext.backbones.pretrained import Names, Tensors, Weights
from official_ext.common.errors import UserError
from official_ext.config import setting

_EPSILON = 1e-6
_MLP_RATIO = 4


def _bicubic_matrix(source: int, target: int) -> np.ndarray:
    """[target, source]: resamples one axis as PyTorch's bicubic interpolation does, without aligned corners."""
    places = (np.arange(target) + 0.5) * source / target - 0.5
    matrix = np.zeros((target, source))
    for offset in layers.BICUBIC_OFFSETS:
        taps = np.floor(places).astype(int) + offset
        weights = layers.bicubic_weights(offset, np.abs(places - taps))
        np.add.at(matrix, (np.arange(target), taps.clip(0, source - 1)), weights)
    return matrix.astype(np.float32)


def _small_random() -> Any:
    return tf_keras.initializers.TruncatedNormal(stddev=0.02)


def _dense(units: int, name: str) -> tf_keras.layers.Dense:
    return tf_keras.layers.Dense(units, kernel_initializer=_small_random(), name=name)


def layer_norm(name: str) -> tf_keras.layers.LayerNormalization:
    return tf_keras.layers.LayerNormalization(epsilon=_EPSILON, name=name)


def _gelu(values: tf.Tensor) -> tf.Tensor:
    """TensorFlow's own uses Erfc, which ONNX lacks."""
    return 0.5 * values * (1.0 + tf.math.erf(values / math.sqrt(2)))


class Block(tf_keras.layers.Layer):
    """Attention and an MLP, each after a norm and scaled by channel, over images of `count` tokens."""

    def __init__(self, width: int, heads: int, name: str) -> None:
        super().__init__(name=name)
        self._width, self._heads = width, heads
        self.attention_norm, self.mlp_norm = layer_norm("attention_norm"), layer_norm("mlp_norm")
        self.query, self.key, self.value = _dense(width, "query"), _dense(width, "key"), _dense(width, "value")
        self.project = _dense(width, "project")
        self.expand, self.reduce = _dense(_MLP_RATIO * width, "expand"), _dense(width, "reduce")

    def build(self, input_shape: tf.TensorShape) -> None:
        # Named as a norm's scale, so that weight decay leaves them alone.
        self.attention_scale = self.add_weight("attention_gamma", [self._width], initializer="ones")
        self.mlp_scale = self.add_weight("mlp_gamma", [self._width], initializer="ones")

    def call(self, tokens: tf.Tensor, count: int) -> tf.Tensor:
        tokens += self.project(self._attend(self.attention_norm(tokens), count)) * self.attention_scale
        return tokens + self.reduce(_gelu(self.expand(self.mlp_norm(tokens)))) * self.mlp_scale

    def _attend(self, tokens: tf.Tensor, count: int) -> tf.Tensor:
        depth = self._width // self._heads

        def by_head(values: tf.Tensor) -> tf.Tensor:
            return tf.transpose(tf.reshape(values, [-1, count, self._heads, depth]), [0, 2, 1, 3])

        scores = tf.matmul(by_head(self.query(tokens) * depth**-0.5), by_head(self.key(tokens)), transpose_b=True)
        mixed = tf.matmul(tf.nn.softmax(scores), by_head(self.value(tokens)))
        return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, self._width])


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
            return self.add_weight(name, [1, count, self._width], initializer=_small_random())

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
            matrix = tf.constant(_bicubic_matrix(side, count), grid.dtype)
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
        self.blocks = [Block(width, heads, f"block{index}") for index in range(self._taps[-1][1])]
        self.norm = layer_norm("final_norm")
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
