"""A loss of your own: the focal loss (Lin et al., 2017), for classification and for the per-pixel tasks.

official-ext train --experiment=icnet_custom --data=demo --import=experiments/own_loss/loss.py \
  --params_override=task.losses.type=focal,task.losses.gamma=1.5
"""

import dataclasses

import tensorflow as tf

from official_ext import config, losses


@dataclasses.dataclass
class FocalConfig(losses.ClassificationLossConfig):
    gamma: float = config.setting(2.0, "How much less an easy image counts; 0 is cross-entropy.", minimum=0)


@dataclasses.dataclass
class PixelFocalConfig(losses.PixelLossConfig):
    gamma: float = config.setting(2.0, "How much less an easy pixel counts; 0 is cross-entropy.", minimum=0)


def focal(inputs: losses.LossInputs, gamma: float) -> tf.Tensor:
    log_probs = tf.nn.log_softmax(inputs.logits)
    # The floor keeps the gradient finite for a gamma below 1.
    doubt = tf.maximum(1 - tf.exp(log_probs), 1e-6)
    return -tf.reduce_sum(inputs.labels["shares"] * doubt**gamma * log_probs, axis=-1)


@losses.register("focal", FocalConfig)
def image_focal(settings: FocalConfig, inputs: losses.LossInputs) -> losses.Loss:
    return losses.Loss(focal(inputs, settings.gamma))


@losses.register("focal", PixelFocalConfig)
def pixel_focal(settings: PixelFocalConfig, inputs: losses.LossInputs) -> losses.Loss:
    weights = inputs.labels["weights"]
    total = tf.reduce_sum(focal(inputs, settings.gamma) * weights, axis=[1, 2])
    return losses.Loss(total, weight=tf.reduce_sum(weights, axis=[1, 2]))
