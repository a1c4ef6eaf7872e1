"""The variables of a run: the model, its optimizer, the step, and the model that is scored."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import orbit
import tensorflow as tf
import tf_keras
from official.core import base_task
from official.modeling import optimization as garden

from official_ext.backbones import Backbone
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig
from official_ext.distribute.cluster import Cluster
from official_ext.tasks.base.interface import AnyTask
from official_ext.training import models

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


def create_optimizer(task: base_task.Task, config: ExperimentConfig) -> Any:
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


def _name_of(variable: tf.Variable) -> str:
    """The same for a variable's copy on each replica."""
    return str(variable.name).partition(":")[0].partition("/replica_")[0]


def _backbone_scales(model: tf_keras.Model, common: float) -> dict[str, float]:
    """The factor on the learning rate of each of the backbone's variables, by name."""
    if isinstance(backbone := getattr(model, "backbone", None), Backbone):
        return {_name_of(each): common * backbone.learning_rate_scale(each) for each in backbone.trainable_variables}
    if common == 1:
        return {}
    return dict.fromkeys(map(_name_of, models.backbone_of(model, "task.backbone_learning_rate_scale").weights), common)


class _Checkpoint(tf.train.Checkpoint):
    """Reads and writes through one device, so that only the chief needs to reach the run's directory."""

    def __init__(self, device: str | None, **parts: Any) -> None:
        super().__init__(**parts)
        self._options = tf.train.CheckpointOptions(experimental_io_device=device)

    def write(self, file_prefix: str, options: Any = None) -> Any:
        return super().write(file_prefix, options or self._options)

    def read(self, save_path: str, options: Any = None) -> Any:
        return super().read(save_path, options or self._options)


class Learner:
    """Holds what a checkpoint holds.

    Attributes:
        scored_model: The model that is evaluated and exported. It is a float32 copy of `model` under mixed
            precision, and the moving average with an EMA. `refresh_scored_model` brings it up to date.
    """

    def __init__(self, config: ExperimentConfig, task: AnyTask, cluster: Cluster) -> None:
        self._cluster = cluster
        self._ema = config.trainer.optimizer_config.ema
        dtype = config.runtime.mixed_precision_dtype
        with cluster.scope():
            self.model = models.seed_and_build_model(task, dtype)
            needs_eval_copy = self._ema is not None or dtype not in (None, "float32")
            self.scored_model = models.seed_and_build_model(task) if needs_eval_copy else self.model
            self.optimizer = create_optimizer(task, config)
            self._scale_rates(config, task)
            cluster.prepare_optimizer(self.optimizer)
            create_slots(self.optimizer, self.model.trainable_variables)
            self.global_step = orbit.utils.create_global_step()
        average = {} if self._ema is None else {"ema": self.scored_model}
        self.checkpoint = _Checkpoint(
            cluster.checkpoint_device,
            model=self.model,
            optimizer=self.optimizer,
            global_step=self.global_step,
            **average,
        )
        if any(isinstance(layer, tf_keras.layers.Dropout) and layer.rate for layer in self.model.submodules):
            log.warning("Keras' Dropout keeps hidden state, so a resume will not be exact. Use replica.Dropout.")

    def _scale_rates(self, config: ExperimentConfig, task: AnyTask) -> None:
        overall = float(self._cluster.replicas if config.trainer.scale_learning_rate else 1)
        backbone_scale = getattr(config.task, "backbone_learning_rate_scale", 1.0)
        warm_up = bias_warmup(config)
        backbone = _backbone_scales(self.model, backbone_scale)

        def scale(variable: tf.Variable, step: tf.Tensor) -> Any:
            factor = overall * backbone.get(_name_of(variable), 1.0)
            if warm_up:
                factor = factor * warm_up(variable, step)
            return factor * task.learning_rate_scale(variable, step) if task.scales_learning_rate else factor

        scale_rates(self.optimizer, scale, self.model.trainable_variables)

    def _pairs(self, averaged: bool) -> list[tuple[tf.Variable, tf.Variable]]:
        """(scored, live) variables: those that the EMA averages, or the others."""
        if self.scored_model is self.model:
            return []
        trainable = {id(variable) for variable in self.model.trainable_variables}

        def is_averaged(live: tf.Variable) -> bool:
            if self._ema is None or not live.dtype.is_floating:
                return False
            return id(live) in trainable or not self._ema.trainable_weights_only

        pairs = zip(self.scored_model.weights, self.model.weights, strict=True)
        return [(scored, live) for scored, live in pairs if is_averaged(live) == averaged]

    def start_average(self) -> None:
        for scored, live in self._pairs(averaged=True):
            scored.assign(live)

    def update_average(self) -> None:
        """Part of the training step, after the update and outside `strategy.run`."""
        if self._ema is None:
            return
        since = tf.cast(self.global_step - self._ema.start_step, tf.float32)
        decay = self._ema.average_decay
        if self._ema.dynamic_decay:
            # Early averages forget quickly, or a short run would score its starting weights.
            decay = tf.minimum(decay, (1 + since) / (10 + since))
        share = tf.where(since < 0, 1.0, 1 - decay)
        strategy = self._cluster.strategy

        for scored, live in self._pairs(averaged=True):
            for average, weight in zip(*map(strategy.experimental_local_results, (scored, live)), strict=True):
                with tf.device(average.device):
                    average.assign_sub(tf.multiply(tf.subtract(average, weight), share), read_value=False)

    def refresh_scored_model(self) -> None:
        # Without synchronised batch norm, each process has drifted to statistics of its own.
        self._cluster.synchronise([*self.model.non_trainable_variables, *self.scored_model.non_trainable_variables])
        for scored, live in self._pairs(averaged=False):
            scored.assign(live)

    def variables(self) -> list[tf.Variable]:
        found = tf.train.TrackableView(self.checkpoint).descendants()
        own = [*(each for each in found if isinstance(each, tf.Variable)), *inner(self.optimizer).variables()]
        return list({id(variable): variable for variable in own}.values())

    def is_finite(self) -> bool:
        floats = (weight for weight in self.model.weights if weight.dtype.is_floating)
        return bool(tf.math.is_finite(tf.add_n([tf.reduce_sum(weight) for weight in floats])))
