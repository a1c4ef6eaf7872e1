"""Builds the optimizer through the task, with what Model Garden's factory lacks."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tf_keras
from official.core import base_task
from official.modeling import optimization as garden

from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig

RateScale = Callable[[tf.Variable, tf.Tensor], Any]

# The names under which Keras' and Model Garden's optimizers keep the rate of the current step.
_RATE_COEFFICIENTS = ("lr_t", "lr", "neg_lr_t")


def inner(optimizer: Any) -> Any:
    """The optimizer itself, without the wrapper that scales a float16 loss."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def _is_legacy(optimizer: Any) -> bool:
    return isinstance(inner(optimizer), tf_keras.optimizers.legacy.Optimizer)


def _set_clipping(chosen: Any, limit: float | None) -> None:
    """Puts the one limit on the global norm into an optimizer's block. The task's `limit` wins, unless it is None."""
    if limit is None:
        # AdamW has a limit of its own by default.
        limit = chosen.global_clipnorm or (None if chosen.clipnorm else getattr(chosen, "gradient_clip_norm", None))
    elif chosen.global_clipnorm not in (None, limit, type(chosen).global_clipnorm):
        log.warning("The optimizer's global_clipnorm has no effect while task.gradient_clip_norm is set.")
    if hasattr(chosen, "gradient_clip_norm"):
        chosen.gradient_clip_norm = 0.0  # It would apply to each replica's gradient, before they are combined.
    chosen.global_clipnorm = limit or None


def create(task: base_task.Task, config: ExperimentConfig) -> Any:
    optimization = copy.deepcopy(config.trainer.optimizer_config)
    # The trainer keeps the average in a model of its own: Model Garden's swap rounds the live weights.
    optimization.ema = None
    _set_clipping(optimization.optimizer.get(), getattr(config.task, "gradient_clip_norm", None))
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


def bias_warmup(config: ExperimentConfig) -> RateScale | None:
    """Adds to the biases' rate an amount that falls to nothing over the warm-up. None if that is off."""
    extra = getattr(config.task, "bias_warmup_learning_rate", 0)
    if not extra:
        return None
    optimization = config.trainer.optimizer_config
    steps = optimization.warmup.get().warmup_steps if optimization.warmup.type else 0
    if not steps:
        log.warning("task.bias_warmup_learning_rate has no effect: this run has no warm-up steps.")
        return None
    schedule = garden.OptimizerFactory(copy.deepcopy(optimization)).build_learning_rate()

    def scale(variable: tf.Variable, step: tf.Tensor) -> Any:
        if not {"bias", "beta"} & set(variable.name.partition(":")[0].split("/")):
            return 1.0
        left = tf.nn.relu(1 - tf.cast(step, tf.float32) / steps)
        return 1 + tf.math.divide_no_nan(extra * left, schedule(step))

    return scale


def _is_one(factor: Any) -> bool:
    """Whether a factor is known to be 1 at every step."""
    return isinstance(factor, int | float) and factor == 1


def scale_rates(optimizer: Any, scale: RateScale, variables: Sequence[tf.Variable]) -> None:
    """Multiplies the learning rate of each of `variables` by `scale(variable, step)`.

    Scaling the gradient would not do: Adam and its kin divide that out again.
    """
    own = inner(optimizer)
    if not (_is_legacy(own) and "apply_state" in own._dense_apply_args):
        if all(_is_one(scale(variable, tf.constant(0, tf.int64))) for variable in variables):
            return
        raise UserError(
            f"trainer.optimizer_config.optimizer.type: {type(own).__name__} cannot scale the learning rate."
            " Choose sgd, adam, adamw, rmsprop, adagrad, lamb or lars."
        )
    apply_dense, apply_sparse = own._resource_apply_dense, own._resource_apply_sparse_duplicate_indices

    def scaled(var: tf.Variable, apply_state: dict[Any, Any]) -> dict[Any, Any]:
        factor = scale(var, own.iterations)
        if _is_one(factor):
            return apply_state
        place = (var.device, var.dtype.base_dtype)
        rates = dict(apply_state.get(place) or own._fallback_apply_state(*place))
        rates.update({name: rates[name] * factor for name in _RATE_COEFFICIENTS if name in rates})
        return {place: rates}

    def dense(grad: tf.Tensor, var: tf.Variable, apply_state: dict[Any, Any]) -> Any:
        return apply_dense(grad, var, apply_state=scaled(var, apply_state))

    def sparse(grad: tf.Tensor, var: tf.Variable, indices: tf.Tensor, **options: Any) -> Any:
        if "apply_state" in options:
            options["apply_state"] = scaled(var, options["apply_state"])
        return apply_sparse(grad, var, indices, **options)

    # Keras offers no public hook; this replaces the methods of our own instance only.
    vars(own).update(_resource_apply_dense=dense, _resource_apply_sparse_duplicate_indices=sparse)
