"""`list`, `config` and `check`: what can be asked of an experiment before it is trained."""

import importlib
import inspect
import os
from collections.abc import Sequence

from official_ext.common import files, safe_yaml
from official_ext.common.arguments import ImageSize, OverrideLayers, Paths, as_list
from official_ext.common.errors import UserError
from official_ext.common.logs import quietly
from official_ext.config import ExperimentConfig, auto, length, loading, locations, recipes, saving
from official_ext.data import checks
from official_ext.data.splits.record import History
from official_ext.tasks import catalog
from official_ext.training import auto_settings, models, seen


@quietly()
def list_experiments(imports: Paths = (), *, model_garden: bool = False) -> dict[str, str]:
    """Each registered experiment's name, with the first line of its docstring.

    Args:
        model_garden: Also list Model Garden's own vision experiments.
    """
    imported = catalog.register(as_list(imports))
    if model_garden:
        importlib.import_module(loading.MODEL_GARDEN)
    # They are also registered by anything that uses one of its backbones, and would then swamp the list.
    shows_all = model_garden or any(name.startswith(loading.MODEL_GARDEN) for name in imported)
    return {
        name: (inspect.getdoc(factory) or "").partition("\n")[0]
        for name, factory in sorted(loading.registered_experiments().items())
        if shows_all or not factory.__module__.startswith(loading.MODEL_GARDEN)
    }


@quietly()
def list_recipes(experiment: str, imports: Paths = ()) -> dict[str, str]:
    """The name of each of an experiment's recipes, with what it is for."""
    catalog.register(as_list(imports))
    loading.require_experiment(experiment)
    return {name: recipe.describe() for name, recipe in recipes.recipes_of(experiment).items()}


@quietly()
def load_config(
    experiment: str | None = None,
    *,
    recipe: str | None = None,
    config_file: Paths = (),
    params_override: OverrideLayers = (),
    epochs: float | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    image_size: ImageSize | None = None,
    learning_rate: float | None = None,
    tile_size: int | None = None,
    backbone: str | None = None,
    seed: int | None = None,
    init: files.PathLike | None = None,
    teacher: files.PathLike | None = None,
    unlabelled: files.PathLike | None = None,
    data: files.PathLike | None = None,
    strategy: str | None = None,
    workers: int | None = None,
    gin_file: Paths = (),
    gin_params: str | Sequence[str] = (),
    imports: Paths = (),
) -> ExperimentConfig:
    """Builds and checks a config. The arguments are the command line's flags, applied in this order.

    Args:
        recipe: One of the experiment's recipes, such as `gpu`.
        params_override: `key=value` pairs, YAML, a YAML file's path or a dict; or a list of these.
        epochs, steps, batch_size, image_size, learning_rate, tile_size, backbone, seed, init, teacher, unlabelled:
            Short for their keys. They replace what a recipe or a file gives, and must agree with `params_override`.

    Raises:
        UserError: Naming the key or file that is wrong.
    """
    catalog.register(as_list(imports))
    gin = [*(files.read_text(path, safe_yaml.MAX_BYTES) for path in as_list(gin_file)), *as_list(gin_params)]
    overrides = [
        *as_list(params_override),
        *loading.from_flag("--strategy", "runtime.distribution_strategy", strategy),
        *loading.from_flag("--workers", "runtime.workers", workers),
        *loading.from_flag("--gin_params", "gin", gin or None),
    ]
    config_files = [*loading.from_flag("--recipe", "recipe", recipe), *as_list(config_file)]
    flags = {
        "epochs": epochs,
        "steps": steps,
        "batch_size": batch_size,
        "image_size": image_size,
        "learning_rate": learning_rate,
        "tile_size": tile_size,
        "backbone": backbone,
        "seed": seed,
        "init": init and os.fspath(init),
        "teacher": teacher and os.fspath(teacher),
        "unlabelled": unlabelled and os.fspath(unlabelled),
    }
    config = loading.build_config(experiment, config_files, overrides, flags)
    return locations.with_data(config, data)


def config_as_yaml(config: ExperimentConfig) -> str:
    """What `official-ext config` prints."""
    return saving.to_yaml(config, length.derived_settings(config))


@quietly()
def check(
    experiment: str | None = None,
    *,
    data: files.PathLike | None = None,
    recipe: str | None = None,
    config_file: Paths = (),
    params_override: OverrideLayers = (),
    epochs: float | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    image_size: ImageSize | None = None,
    tile_size: int | None = None,
    backbone: str | None = None,
    imports: Paths = (),
) -> checks.Findings:
    """Decodes every file as `train` would, into the cache. Bad files are returned as `problems`, not raised."""
    config = load_config(
        experiment,
        recipe=recipe,
        config_file=config_file,
        params_override=params_override,
        epochs=epochs,
        steps=steps,
        batch_size=batch_size,
        image_size=image_size,
        tile_size=tile_size,
        backbone=backbone,
        data=data,
        imports=imports,
    )
    before = seen.inherited(config)
    chosen = auto_settings.with_reasons(config)
    task = models.make_task(auto_settings.applied(config, {key: each.value for key, each in chosen.items()}))
    task = task.with_history(History(lambda: before))
    if task.dataset is None:
        raise UserError(f"{config.experiment} reads its own data, so there is nothing to check. Train it instead.")
    warnings, found = task.size_warnings(), checks.examine(task.dataset)
    found.warnings += warnings
    if (tiles := chosen.get(auto.TILE_SIZE)) and tiles.value:
        found.warnings.append(auto_settings.describe(auto.TILE_SIZE, tiles))
    found.warnings += [auto_settings.describe(key, each) for key, each in chosen.items() if key in auto.ORIENTATION]
    return found
