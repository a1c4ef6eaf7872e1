"""Checks that involve more than one key."""

from collections.abc import Iterable
from typing import Any

from official.core import config_definitions as garden
from official.modeling import hyperparams

from official_ext.common.errors import UserError
from official_ext.config import auto, schema
from official_ext.config.fields import keys_of, rule_of
from official_ext.config.keys import lookup

# Keys of Model Garden's that we do not redeclare, but do use or always satisfy.
_HONOURED = {
    "optimizer_config",
    "model",
    "train_data",
    "validation_data",
    "name",
    "is_training",
    "differential_privacy_config",
}
_FOLLOW_THE_LENGTH = {"decay_steps", "total_decay_steps", "boundaries", "staircase"}
_INHERITED = {
    schema.DataConfig: garden.DataConfig,
    schema.TaskConfig: garden.TaskConfig,
    schema.TrainerConfig: garden.TrainerConfig,
    schema.RuntimeConfig: garden.RuntimeConfig,
}


def has_no_effect(block: Any, name: str) -> bool:
    """Whether a key is one of Model Garden's that this trainer accepts but does not use."""
    inherited = any(
        isinstance(block, ours) and name in theirs.__dataclass_fields__ for ours, theirs in _INHERITED.items()
    )
    return inherited and name not in _HONOURED and rule_of(block, name) is None


def idle_keys(config: schema.ExperimentConfig, assigned: Iterable[str], is_recipe: bool = False) -> dict[str, str]:
    """A warning for each of the keys that is valid, but changes nothing."""
    warnings = {}
    for key in (assigned := sorted(assigned)):
        parent, _, name = key.rpartition(".")
        block = lookup(config, parent)
        if isinstance(block, hyperparams.OneOfConfig) or block is None:
            continue
        grandparent, _, branch = parent.rpartition(".")
        choice = lookup(config, grandparent)
        if isinstance(choice, hyperparams.OneOfConfig) and choice.type != branch:
            warnings[key] = f"{key} has no effect while {grandparent}.type is {choice.type}."
        elif isinstance(block, auto.AutoConfig):
            # A whole config has every limit, and the list too.
            if auto.KEYS not in assigned and (warning := auto.idle_limit(config, name)):
                warnings[key] = warning
        elif isinstance(block, schema.DistillationConfig):
            needed = "unlabelled" if name == "frames_per_second" else "teacher"
            # A recipe is ready for a teacher, and a whole config repeats its recipe.
            is_asked_for = not is_recipe and f"{parent}.{needed}" not in assigned
            if is_asked_for and not getattr(block, needed) and getattr(block, name) != getattr(type(block), name):
                warnings[key] = f"{key} has no effect without --{needed}."
        elif key == auto.TILE_OVERLAP and auto.TILE_SIZE not in assigned and not lookup(config, auto.TILE_SIZE):
            warnings[key] = f"{key} has no effect until task.tile_size or --tile_size is given, or tiles are chosen."
        elif has_no_effect(block, name) and getattr(block, name) != getattr(type(block), name, None):
            warnings[key] = f"{key} is a Model Garden key that has no effect here."
    return warnings


def unused_model_keys(config: schema.ExperimentConfig, defaults: schema.ExperimentConfig) -> dict[str, str]:
    """A warning for each key that differs from the experiment's, but that the model's chosen parts do not follow."""
    model = lookup(config, "task.model")
    unused = model.unused_keys() if isinstance(model, schema.ModelConfig) else {}
    changed = {name: why for name, why in unused.items() if getattr(model, name) != getattr(defaults.task.model, name)}
    return {f"task.model.{name}": f"task.model.{name} has no effect {why}." for name, why in changed.items()}


def schedule_past_the_end(config: schema.ExperimentConfig) -> str | None:
    """The warning for a schedule whose steps are given as numbers, and so outlast a run that was made shorter."""
    optimization, late = config.trainer.optimizer_config, []
    for part, names in (("learning_rate", ("decay_steps", "boundaries")), ("warmup", ("warmup_steps",))):
        prefix = f"trainer.optimizer_config.{part}.{getattr(optimization, part).type}"
        for key in (f"{prefix}.{name}" for name in names):
            steps = lookup(config, key) or 0
            if (max(steps) if isinstance(steps, list | tuple) else steps) > (config.trainer.train_steps or 0):
                late.append(key)
    return f"the run ends before {' and '.join(late)}. A null there follows the length." if late else None


def missing_setting(config: schema.ExperimentConfig) -> str | None:
    """The message for the first of the length, the optimizer and the schedule that is not set."""
    if config.trainer.train_steps is None and config.trainer.epochs is None:
        return "trainer.train_steps: the run has no length. Set it, or trainer.epochs."
    for name in ("optimizer", "learning_rate"):
        if getattr(config.trainer.optimizer_config, name).type is None:
            return f"trainer.optimizer_config.{name}.type: not set. Choose one."
    return None


def _check_optimizer(config: schema.ExperimentConfig) -> None:
    optimization = config.trainer.optimizer_config
    schedule = optimization.learning_rate.get()
    prefix = f"trainer.optimizer_config.learning_rate.{optimization.learning_rate.type}"
    for name in keys_of(schedule):
        value = getattr(schedule, name)
        if value is None and name not in _FOLLOW_THE_LENGTH:
            raise UserError(f"{prefix}.{name}: not set. Give it a value.")
        if name.endswith("learning_rate") and value < 0:
            raise UserError(f"{prefix}.{name}: {value} is negative; use 0 or more.")
    boundaries = schedule.boundaries if optimization.learning_rate.type == "stepwise" else None
    if boundaries and len(schedule.values) != len(boundaries) + 1:
        raise UserError(f"{prefix}.values: give one more value than there are boundaries.")
    if optimization.ema is not None and not 0 <= optimization.ema.average_decay < 1:
        raise UserError("trainer.optimizer_config.ema.average_decay: use a value from 0 to just under 1.")


def check_config(config: schema.ExperimentConfig, must_be_complete: bool = True) -> None:
    """Raises UserError if the keys do not fit together, or if one that training needs is not set."""
    missing = missing_setting(config)
    if missing and must_be_complete:
        raise UserError(missing)
    if not missing:
        _check_optimizer(config)
    if isinstance(config.runtime.loss_scale, str) and config.runtime.loss_scale != "dynamic":
        raise UserError(f"runtime.loss_scale: use 'dynamic' or a number, not '{config.runtime.loss_scale}'.")
    if isinstance(config.task, schema.TaskConfig):
        size, classes = config.task.model.input_size, config.task.data.classes
        if size is not None and len(size) not in (2, 3):
            raise UserError(f"task.model.input_size: expected [height, width], but found {size}.")
        if isinstance(config.task.model, schema.ModelConfig):
            config.task.model.check_keys()
        if config.task.feature_cache.views and not config.task.freeze_backbone:
            raise UserError(f"{auto.VIEWS}: only a frozen backbone is cached. Set task.freeze_backbone, or this to 0.")
        if config.task.distillation.unlabelled and not config.task.distillation.teacher:
            raise UserError(f"{schema.UNLABELLED_IMAGES}: a teacher must label those images. Pass --teacher=RUN too.")
        if classes is not None and (not classes or len(set(classes)) != len(classes)):
            raise UserError(f"task.data.classes: give each name once, or null to find them; found {classes}.")
    try:
        config.validate()
    except (KeyError, ValueError) as error:
        raise UserError(f"The config breaks a restriction of its experiment: {error}") from None
