"""A run may be a stranger's. Its params.yaml decides the model, but not what this machine imports, deletes or calls."""

import contextlib
import functools
import hashlib
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from official_ext.common import files, plugins, safe_yaml
from official_ext.common.arguments import Overrides
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import Choice, ExperimentConfig, keys, loading, saving, stored_gin
from official_ext.config.overrides import parse_overrides
from official_ext.data.cache import cache_root
from official_ext.training.run_directory import RunDirectory

# Parts that the model itself does not use, so that it can be served without their plug-ins.
LOSS, READER = "task.losses", "task.data.format"

_MLFLOW = "tracking.mlflow"
_CACHE_KEYS = ("task.data.cache_dir", "task.data.cache_limit_gb")


def _note_of(key: str, value: Any) -> Path:
    text = (
        float(value) if isinstance(value, int) else saving.without_credentials(str(value)) if key == _MLFLOW else value
    )
    return cache_root() / "own_settings" / hashlib.sha256(ascii((key, text)).encode()).hexdigest()


def remember(config: ExperimentConfig) -> None:
    """Notes the cache and the MLflow server that this machine's user trains with, so that their own runs keep them."""
    for key in (_MLFLOW, *_CACHE_KEYS):
        if (value := keys.lookup(config, key)) not in (None, "") and not _note_of(key, value).exists():
            with contextlib.suppress(OSError):
                files.write_text(_note_of(key, value), "")


def experiment_of(run: RunDirectory) -> str:
    experiment = safe_yaml.read_mapping(run.params).get("experiment")
    if not isinstance(experiment, str):
        raise UserError(f"{run}: no run here (its params.yaml names no experiment). Give a --model_dir of `train`.")
    if experiment not in loading.registered_experiments() and run.metadata.exists():
        # Naming the code is safe; running it because a directory says so would not be.
        flags = shlex.join(f"--import={name}" for name in run.read_metadata().get("imports", ())) or "--import"
        raise UserError(f"{run}: its experiment '{experiment}' is not registered. Pass {flags}")
    return experiment


def absent_parts(run: RunDirectory, blocks: Collection[str]) -> dict[str, str]:
    """For those blocks whose part is not registered here, its name."""
    if not blocks:
        return {}
    defaults, stored = loading.default_config(experiment_of(run)), keys.flatten(loading.read_file(run.params).values)
    absent = {}
    for key in blocks:
        block, name = keys.lookup(defaults, key), stored.get(f"{key}.type")
        if isinstance(block, Choice) and isinstance(name, str) and name != block.type and name not in block.registry:
            absent[key] = name
    return absent


def without(run: RunDirectory, blocks: Collection[str]) -> loading.Settings:
    """The run's settings, with those blocks left at the experiment's defaults."""
    settings = loading.read_file(run.params)
    for *parents, name in (key.split(".") for key in blocks):
        functools.reduce(lambda block, parent: block.get(parent, {}), parents, dict(settings.values)).pop(name, None)
    return settings


def given_keys(config_files: Sequence[files.PathLike], overrides: Sequence[Overrides]) -> set[str]:
    layers = [*map(safe_yaml.read_mapping, config_files), *map(parse_overrides, overrides)]
    return {key for layer in layers for key in keys.flatten(layer)}


def resets(
    run: RunDirectory, config_files: Sequence[files.PathLike], overrides: Sequence[Overrides], resuming: bool = False
) -> dict[str, Any]:
    """Overrides that put back the defaults of the cache and the MLflow server, unless the user's layers set them.

    A server that was remembered stays, and so do such cache settings when `resuming`.
    """
    defaults = keys.flatten(loading.default_config(experiment_of(run)).as_dict())
    stored, given = keys.flatten(safe_yaml.read_mapping(run.params)), given_keys(config_files, overrides)
    own = [key for key in (_MLFLOW, *(_CACHE_KEYS if resuming else ())) if _note_of(key, stored.get(key)).exists()]
    return {key: defaults[key] for key in (_MLFLOW, *_CACHE_KEYS) if key in defaults and key not in (*given, *own)}


def warn_of_unused_server(run: RunDirectory, uri_in_use: str) -> None:
    """For a verb that sends to MLflow."""
    stored = keys.flatten(safe_yaml.read_mapping(run.params)).get(_MLFLOW)
    if stored and not uri_in_use:
        log.warning(
            "Nothing is sent to the MLflow server that %s names, %s. To send there, set MLFLOW_TRACKING_URI to it.",
            run,
            saving.without_credentials(str(stored)),
        )


def check_gin(
    run: RunDirectory, config: ExperimentConfig, config_files: Sequence[files.PathLike], overrides: Sequence[Overrides]
) -> None:
    """Refuses the run's gin bindings if they would load code. Those that the user's layers give are not checked."""
    if config.gin and "gin" not in given_keys(config_files, overrides):
        stored_gin.require_no_imports(config.gin, f"{run}/{run.params.name}", plugins.passed())
