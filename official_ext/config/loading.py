"""Builds a config from its layers: the experiment's defaults, a recipe, each file, overrides, then short flags."""

import copy
import functools
import importlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from official.core import exp_factory

from official_ext.common import files, safe_yaml
from official_ext.common.arguments import Overrides
from official_ext.common.errors import UserError, suggest
from official_ext.common.logs import log
from official_ext.config import auto, check, recipes, saving, schema, short_flags
from official_ext.config.assign import Layer, Unparsed, settle, split_key
from official_ext.config.fields import keys_of
from official_ext.config.overrides import parse_overrides

MODEL_GARDEN = "official.vision"
_RECIPE = "recipe "


class Settings(NamedTuple):
    """One layer's keys, with the file or flag that its errors name. It can stand in for a file or an override."""

    origin: str
    values: Mapping[str, Any]


def from_flag(flag: str, key: str, value: Any) -> list[Settings]:
    """The layer of a flag that stands for one key; none if the flag was not given."""
    return [] if value is None else [Settings(flag, {key: value})]


def registered_experiments() -> dict[str, Any]:
    """Each experiment's name and factory."""
    # Model Garden has no public way to list them.
    return {name: factory for name, factory in exp_factory._REGISTERED_CONFIGS.items() if callable(factory)}


def is_registered(experiment: Any) -> bool:
    """Model Garden's own experiments take a second to import, so that waits for a name that is not known."""
    if experiment not in registered_experiments():
        importlib.import_module(MODEL_GARDEN)
    return experiment in registered_experiments()


def require_experiment(experiment: str) -> None:
    if not is_registered(experiment):
        raise UserError(
            f"Unknown experiment '{experiment}'. {suggest(experiment, registered_experiments())}"
            " For one of your own, pass --import with the file that registers it."
        )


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
    require_experiment(experiment)
    # Making one takes a tenth of a second, and a sweep asks hundreds of times. A user's may depend on anything.
    if registered_experiments()[experiment].__module__.startswith("official_ext."):
        return copy.deepcopy(_made_once(experiment))
    return _made(experiment)


def _made(experiment: str) -> schema.ExperimentConfig:
    made = exp_factory.get_exp_config(experiment)
    config = _adopt(made, schema.ExperimentConfig())
    vars(config).update(
        trainer=_adopt(made.trainer, schema.TrainerConfig()),
        runtime=_adopt(made.runtime, schema.RuntimeConfig()),
        experiment=experiment,
        _restrictions=made._restrictions,
    )
    if registered_experiments()[experiment].__module__.startswith(MODEL_GARDEN):
        # Their defaults count the batches of one public data set, so other data would be scored in part.
        config.trainer.validation_steps = -1
        config.task.validation_data.drop_remainder = False
    return config


_made_once = functools.cache(_made)


def read_file(file: files.PathLike | Settings) -> Settings:
    if isinstance(file, Settings):
        return file
    return Settings(str(file), saving.as_settings(safe_yaml.read_mapping(file), str(file)))


def read_override(override: Overrides | Settings) -> Settings:
    if isinstance(override, Settings):
        return override
    if isinstance(override, str) and os.path.isfile(override):
        return read_file(override)
    return Settings("--params_override", parse_overrides(override))


def _with_recipe(settings: Settings, experiment: str, including: tuple[str, ...] = ()) -> Iterator[Settings]:
    """A layer, after the recipe that its `recipe` key names: `name`, or `experiment/name` for another's."""
    values = dict(settings.values)
    given = values.pop("recipe", None)
    if given is not None:
        owner, _, name = str(given.text if isinstance(given, Unparsed) else given).rpartition("/")
        owner = owner or str(values.get("experiment") or experiment)
        origin = f"{_RECIPE}{owner}/{name}"
        with Layer(settings.origin).naming_errors():
            if origin in including:
                raise UserError(f"the {origin} builds on itself. Remove a `recipe` key.")
            recipe = recipes.require(owner, name)
        yield from _with_recipe(Settings(origin, recipe.settings()), owner, (*including, origin))
    yield Settings(settings.origin, values)


def _apply(config: schema.ExperimentConfig, settings: Settings) -> Layer:
    experiment, layer, to_choose = config.experiment, Layer(settings.origin), auto.pending(config)
    layer.apply(config, settings.values)
    config.experiment = experiment
    lengths = {"train_steps", "epochs"}
    given = {name for name in lengths if f"trainer.{name}" in layer.assigned and getattr(config.trainer, name)}
    if given == lengths:
        raise UserError(layer.named("sets both trainer.train_steps and trainer.epochs; keep one."))
    if given:
        setattr(config.trainer, (lengths - given).pop(), None)
    # A threshold that is given is used. That also keeps the runs of earlier formats at theirs.
    gives_threshold = auto.THRESHOLD in layer.assigned and auto.USE_BEST_THRESHOLD not in layer.assigned
    if gives_threshold and hasattr(config.task, "use_best_threshold"):
        config.task.use_best_threshold = False
    auto.keep_given(
        config, layer.assigned, layer.postponed_values, to_choose, is_recipe=settings.origin.startswith(_RECIPE)
    )
    return layer


def _value_at(config: schema.ExperimentConfig, key: str) -> Any:
    """As `keys.lookup`, but the key may name an item of a list."""

    def step(value: Any, part: str | int) -> Any:
        return getattr(value, part) if isinstance(part, str) else value[part] if part < len(value) else None

    return functools.reduce(step, split_key(key), config)


def _refuse_contradiction(config: schema.ExperimentConfig, flag: Layer, overrides: Sequence[Layer]) -> None:
    """A flag replaces a file's value. But where the same command also gives another, one of them is a mistake."""
    given = {key: (layer.origin, value) for layer in overrides for key, value in layer.values.items()}
    for key, (origin, value) in given.items():
        if key.partition("[")[0] in flag.assigned and value != _value_at(config, key):
            raise UserError(f"{flag.origin} contradicts {key}={value} in {origin}. Keep one of them.")


def _check(config: schema.ExperimentConfig, layers: Sequence[Layer], is_template: bool) -> None:
    try:
        check.check_config(config, must_be_complete=not is_template)
    except UserError as error:
        key = str(error).partition(":")[0]
        giver = next((layer for layer in reversed(layers) if key in layer.assigned), Layer())
        raise UserError(giver.named(error)) from None


def build_config(
    experiment: str | None = None,
    config_files: Sequence[files.PathLike | Settings] = (),
    overrides: Sequence[Overrides | Settings] = (),
    flags: Mapping[str, Any] | None = None,
) -> schema.ExperimentConfig:
    """The config, checked once all layers are in. Without `experiment`, the last file that names one decides.

    Args:
        flags: Short flags by name, such as `epochs`.
    """
    flags = short_flags.given(flags or {})
    documents = [read_file(file) for file in config_files]
    named = [each.values["experiment"] for each in documents if each.values.get("experiment")]
    if not (experiment or named):
        raise UserError("No experiment is named. Pass --experiment; `official-ext list` shows them.")
    config = default_config(experiment or str(named[-1]))
    # Model Garden's `retinanet` and the like leave the length and the optimizer to a file. They can still be printed.
    is_template = check.missing_setting(config) is not None
    layers, idle = [], []

    def add(given: Settings) -> Layer:
        for settings in _with_recipe(given, config.experiment):
            layers.append(layer := _apply(config, settings))
            idle.append(check.idle_keys(config, layer.assigned, settings.origin.startswith(_RECIPE)))
        return layer

    from_files = [add(document) for document in documents]
    overridden = [add(read_override(each)) for each in overrides]
    flagged = [add(Settings(f"--{name}", short_flags.settings(config, name, value))) for name, value in flags.items()]
    settle(layers)
    for flag in flagged:
        _refuse_contradiction(config, flag, overridden)
    if isinstance(config.task, schema.TaskConfig):
        assigned = {key for layer in (*from_files, *overridden, *flagged) for key in layer.assigned}
        auto.fit_input_to_tiles(config.task, assigned)
    _check(config, layers, is_template)
    # A key is no mistake if it was in use when it was set, or if a later layer puts it to use.
    for layer, keys in zip(layers, idle, strict=True):
        for warning in check.idle_keys(config, keys).values():
            log.warning("%s", layer.named(warning))
    if "steps" in flags and (longer := check.schedule_past_the_end(config)):
        log.warning("--steps: %s", longer)
    for warning in check.unused_model_keys(config, default_config(config.experiment)).values():
        log.warning("%s", warning)
    return config
