"""The short flags, such as `--epochs`: the keys that each stands for in a given config."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.config import schema
from official_ext.config.fields import keys_of
from official_ext.config.keys import lookup

Keys = dict[str, Any]

_SCHEDULE = "trainer.optimizer_config.learning_rate"
_SPLITS = ("task.train_data", "task.validation_data")


def _has(config: Any, key: str) -> bool:
    parent, _, name = key.rpartition(".")
    return (block := lookup(config, parent)) is not None and name in keys_of(block)


def _one_key(key: str, advice: str = "Leave the flag out.") -> Callable[[Any, Any], Keys]:
    def settings(config: Any, value: Any) -> Keys:
        if not _has(config, key):
            raise UserError(f"{config.experiment} has no {key}. {advice}")
        return {key: value}

    return settings


def _epochs(config: Any, value: Any) -> Keys:
    if not isinstance(config.task, schema.TaskConfig):
        raise UserError(f"{config.experiment} reads its own data, whose size is unknown. Use --steps.")
    return {"trainer.epochs": value, "trainer.train_steps": None}


def _steps(config: Any, value: Any) -> Keys:
    return {"trainer.train_steps": value, "trainer.epochs": None}


def _height_and_width(value: Any) -> list[int]:
    sides = re.findall(r"[^\s,\[\]]+", value) if isinstance(value, str) else value
    sides = [str(side) for side in (sides if isinstance(sides, list) else [sides])]
    if len(sides) not in (1, 2) or not all(re.fullmatch(r"[1-9]\d{0,5}", side) for side in sides):
        raise UserError(f"{value!r} is not a size. Give one side, as in 320, or height and width, as in 240,320.")
    return [int(sides[0]), int(sides[-1])]


def _image_size(config: Any, value: Any) -> Keys:
    size, current = _height_and_width(value), lookup(config, "task.model.input_size")
    if lookup(config, "task.train_data.crop_size"):
        raise UserError(
            f"{config.experiment} trains on crops, so one size does not settle it."
            " Set task.train_data.crop_size, and output_size in task.train_data and task.validation_data."
        )
    # Model Garden's segmenters keep the size with each split, and often leave the model's open.
    values: Keys = {f"{split}.output_size": size for split in _SPLITS if _has(config, f"{split}.output_size")}
    if current is not None and len(current) <= 3 and None not in current:
        values["task.model.input_size"] = size + (list(current[2:]) if current else [3])
    if not values:
        raise UserError(f"{config.experiment} has no task.model.input_size to set. Leave the flag out.")
    return values


def _learning_rate(config: Any, value: Any) -> Keys:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise UserError(f"expected a number, 0 or more, but found {value!r}.")
    choice = lookup(config, _SCHEDULE)
    prefix = f"{_SCHEDULE}.{choice.type}"
    for name in ("initial_learning_rate", "learning_rate"):
        if _has(config, f"{prefix}.{name}"):
            return {f"{prefix}.{name}": value}
    stages = lookup(config, f"{prefix}.values")
    if not stages or not (peak := max(stages)):
        raise UserError(f"{config.experiment} has no schedule with a rate to change. Set one in {_SCHEDULE}.")
    # Rates that are right already stay so to the last bit, or a resume would be refused.
    return {f"{prefix}.values": list(stages) if peak == value else [value * (rate / peak) for rate in stages]}


def _location(key: str, what: str) -> Callable[[Any, Any], Keys]:
    """For what a new run learns from, beside its data."""

    def settings(config: Any, value: Any) -> Keys:
        if not isinstance(value, str) or not value:
            raise UserError(f"expected {what}, but found {value!r}.")
        # A config that format 2 stored draws its share by position, and would hold out what another run learned from.
        is_by_position = isinstance(config.task, schema.TaskConfig) and config.task.data.holdout_groups is False
        return _one_key(key)(config, value) | ({"task.data.holdout_groups": None} if is_by_position else {})

    return settings


FLAGS: dict[str, Callable[[Any, Any], Keys]] = {
    "epochs": _epochs,
    "steps": _steps,
    "batch_size": _one_key("task.train_data.global_batch_size"),
    "image_size": _image_size,
    "learning_rate": _learning_rate,
    "tile_size": _one_key("task.tile_size"),
    "backbone": _one_key("task.model.backbone.type"),
    "init": _location("task.init_checkpoint", "a run directory or a checkpoint"),
    "teacher": _location(schema.TEACHER, "a run directory"),
    "unlabelled": _location(schema.UNLABELLED_IMAGES, "a folder of images or videos"),
    "seed": _one_key("task.seed", "Its first weights are fixed, and task.train_data.seed sets the order of its data."),
}
_LENGTHS = ("epochs", "steps")


def given(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The short flags among a function's arguments that have a value."""
    flags = {name: files.plain(arguments[name]) for name in FLAGS if arguments.get(name) is not None}
    if len(lengths := [f"--{name}" for name in _LENGTHS if name in flags]) > 1:
        raise UserError(f"{' and '.join(lengths)} each set the length of the run. Keep one.")
    return flags


def settings(config: Any, name: str, value: Any) -> Keys:
    """What `--name=value` sets in `config`. Raises UserError if the experiment has no place for it."""
    try:
        return FLAGS[name](config, value)
    except UserError as error:
        raise UserError(f"--{name}: {error}") from None
