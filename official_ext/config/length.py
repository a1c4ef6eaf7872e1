"""Fills in the settings that follow from the length of a run."""

import copy
import math
from typing import Any

from official_ext.config.assign import assign
from official_ext.config.keys import lookup
from official_ext.config.schema import ExperimentConfig


def derived_settings(config: ExperimentConfig, num_train_examples: int | None = None) -> dict[str, Any]:
    """Values for the null keys that follow the length. Empty if that needs the data, and none is given."""
    trainer = config.trainer
    steps = trainer.train_steps
    if steps is None:
        if num_train_examples is None or trainer.epochs is None:
            return {}
        steps = math.ceil(trainer.epochs * num_train_examples / config.task.train_data.global_batch_size)
    fifth, summary = math.ceil(steps / 5), min(math.ceil(steps / 40), 100)
    values: dict[str, Any] = {
        "trainer.train_steps": steps,
        "trainer.validation_interval": min(fifth, 5000),
        "trainer.checkpoint_interval": min(fifth, 1000),
        "trainer.summary_interval": summary,
        "trainer.steps_per_loop": min(summary, 10),
    }
    optimization = trainer.optimizer_config
    schedule = optimization.learning_rate.get()
    prefix = f"trainer.optimizer_config.learning_rate.{optimization.learning_rate.type}"
    for name in ("decay_steps", "total_decay_steps"):
        if hasattr(schedule, name):
            values[f"{prefix}.{name}"] = steps
    if optimization.learning_rate.type == "stepwise" and schedule.values:
        stages = len(schedule.values)
        values[f"{prefix}.boundaries"] = [round(steps * stage / stages) for stage in range(1, stages)]
    if optimization.warmup.type:
        key = f"trainer.optimizer_config.warmup.{optimization.warmup.type}.warmup_steps"
        values[key] = round(steps * trainer.warmup_fraction)
    return {key: value for key, value in values.items() if lookup(config, key) is None}


def with_settings(config: ExperimentConfig, values: dict[str, Any]) -> ExperimentConfig:
    """A copy of `config` with the given dotted keys set."""
    changed = copy.deepcopy(config)
    assign(changed, values)
    return changed
