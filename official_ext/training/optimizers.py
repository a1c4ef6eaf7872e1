"""Builds the optimizer through the task, with what Model Garden's factory lacks."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from official_ext.common.errors import UserError
from official_ext.config import ExperimentConfig

RateScale = Callable[[tf.Variable, tf.Tensor], Any]

# The names under which Keras' and Model Garden's optimizers keep the rate of the current step.
_RATE_COEFFICIENTS = ("lr_t", "lr", "neg_lr_t")


def inner(optimizer: Any) -> Any:
    """The optimizer itself, without the wrapper that scales a float16 loss."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def _is_legacy(optimizer: Any) -> bool:
    return isinstance(inner(optimizer), tf_keras.optimizers.legacy.Optimizer)


def create(task: Any, config: ExperimentConfig) -> Any:
    optimization = copy.deepcopy(config.trainer.optimizer_config)
    # The trainer keeps the average in a model of its own: Model Garden's swap rounds the live weights.
    optimization.ema = None
    chosen = optimization.optimizer.get()
    clip = getattr(config.task, "gradient_clip_norm", 0) or chosen.global_clipnorm
    if hasattr(chosen, "gradient_clip_norm"):
        # AdamW's own limit applies to each replica's gradient, before they are combined.
        clip = clip or (None if chosen.clipnorm else chosen.gradient_clip_norm)
        chosen.gradient_clip_norm = 0.0
    chosen.global_clipnorm = clip or None
    privacy = config.task.differential_privacy_config
    try:
        return task.create_optimizer(optimization, config.runtime, *([privacy] if privacy else []))
    except (TypeError, ValueError) as error:
        raise UserError(f"trainer.optimizer_config: the optimizer cannot be built: {error}") from None


def create_slots(optimizer: Any, variables: Sequence[tf.Variable]) -> None:
    """Makes the optimizer's variables now, so that a restore can be checked and the step is traced once."""
    if _is_legacy(optimizer):
        inner(optimizer)._create_all_weights(variables)
    else:
        inner(optimizer).build(variables)


def learning_rate(optimizer: Any, step: int) -> float:
    """The schedule's value for the update that follows `step` others."""
    own = inner(optimizer)
    rate = own.learning_rate if _is_legacy(own) else own._learning_rate
    return float(rate(tf.constant(step, tf.int64)) if callable(rate) else tf.identity(rate))


def scale_rates(optimizer: Any, scale: RateScale) -> None:
    """Multiplies each variable's learning rate by `scale(variable, step)`.

    Scaling the gradient would not do: Adam and its kin divide that out again.
    """
    own = inner(optimizer)
    if not _is_legacy(own):
        raise UserError(
            f"trainer.optimizer_config.optimizer.type: {type(own).__name__} cannot scale the learning rate."
            " Choose sgd, adam, adamw, rmsprop, adagrad, lamb or lars."
        )
    apply_dense = own._resource_apply_dense

    def scaled_apply(grad: tf.Tensor, var: tf.Variable, apply_state: dict[Any, Any]) -> Any:
        factor = scale(var, own.iterations)
        if isinstance(factor, float) and factor == 1:
            return apply_dense(grad, var, apply_state)
        place = (var.device, var.dtype.base_dtype)
        rates = dict(apply_state.get(place) or own._fallback_apply_state(*place))
        rates.update({name: rates[name] * factor for name in _RATE_COEFFICIENTS if name in rates})
        return apply_dense(grad, var, {place: rates})

    # Keras offers no public hook; this replaces the method of our own instance only.
    vars(own)["_resource_apply_dense"] = scaled_apply
