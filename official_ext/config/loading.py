"""Builds a config in Model Garden's order: the experiment's defaults, each file, then the overrides."""

from collections.abc import Mapping, Sequence
from typing import Any

from official.core import exp_factory

from official_ext.common import files, safe_yaml
from official_ext.common.arguments import Overrides
from official_ext.common.errors import UserError, suggest
from official_ext.config import check, saving, schema
from official_ext.config.assign import Layer, settle
from official_ext.config.fields import keys_of
from official_ext.config.overrides import parse_overrides


def registered_experiments() -> dict[str, Any]:
    """Each experiment's name and factory."""
    # Model Garden has no public way to list them.
    return {name: factory for name, factory in exp_factory._REGISTERED_CONFIGS.items() if callable(factory)}


def _adopt(theirs: Any, ours: Any) -> Any:
    """Copies what an experiment set in one of Model Garden's blocks into our extension of it."""
    if isinstance(theirs, type(ours)):
        return theirs
    for name in keys_of(theirs):
        value = getattr(theirs, name)
        if name not in keys_of(ours) or value != getattr(type(theirs), name, None):
            vars(ours)[name] = value
    return ours


def default_config(experiment: str) -> schema.ExperimentConfig:
    """An experiment's defaults, whether it was written with our dataclasses or Model Garden's."""
    known = registered_experiments()
    if experiment not in known:
        raise UserError(
            f"Unknown experiment '{experiment}'. {suggest(experiment, known)}"
            " For one of your own, pass --import with the file that registers it."
        )
    made = exp_factory.get_exp_config(experiment)
    config = _adopt(made, schema.ExperimentConfig())
    vars(config).update(
        trainer=_adopt(made.trainer, schema.TrainerConfig()),
        runtime=_adopt(made.runtime, schema.RuntimeConfig()),
        experiment=experiment,
        _restrictions=made._restrictions,
    )
    return config


def _apply(config: schema.ExperimentConfig, values: Mapping[str, Any], origin: str) -> Layer:
    experiment, layer = config.experiment, Layer(origin)
    layer.apply(config, values)
    config.experiment = experiment
    lengths = {"train_steps", "epochs"}
    given = {name for name in lengths if f"trainer.{name}" in layer.assigned and getattr(config.trainer, name)}
    if given == lengths:
        raise UserError(f"{origin}: sets both trainer.train_steps and trainer.epochs; keep one.")
    if given:
        setattr(config.trainer, (lengths - given).pop(), None)
    check.warn_of_idle_keys(config, layer.assigned, origin)
    return layer


def build_config(
    experiment: str | None = None,
    config_files: Sequence[files.PathLike] = (),
    overrides: Sequence[Overrides] = (),
) -> schema.ExperimentConfig:
    """Returns the checked config. Without `experiment`, the last file that names one decides."""
    layers: list[tuple[str, Mapping[str, Any]]] = []
    named = None
    for path in map(str, config_files):
        document = saving.as_settings(safe_yaml.read_mapping(path), path)
        named = document.get("experiment") or named
        layers.append((path, document))
    layers += [("--params_override", parse_overrides(override)) for override in overrides]
    if not (experiment or named):
        raise UserError("No experiment is named. Pass --experiment; `official-ext list` shows them.")
    config = default_config(experiment or str(named))
    settle([_apply(config, values, origin) for origin, values in layers])
    check.check_config(config)
    return config
