"""A run may be a stranger's. Its params.yaml decides the model, but not what this machine imports, deletes or calls."""

import contextlib
import functools
import hashlib
import inspect
import os
import shlex
import sys
import tokenize
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from gin import config_parser

from official_ext.common import files, plugins, safe_yaml
from official_ext.common.arguments import Overrides
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import Choice, ExperimentConfig, keys, loading, saving
from official_ext.config.overrides import parse_overrides
from official_ext.data.cache.decoded import cache_root
from official_ext.training.run_directory import RunDirectory

_DYNAMIC_REGISTRATION = "__gin__.dynamic_registration"
_MOST_INCLUDES = 100


class _Selectors(config_parser.ParserDelegate):
    """Collects what `@name` refers to, without looking it up."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> None:
        self.found.append(scoped_configurable_name.rpartition("/")[2])

    def macro(self, macro_name: str) -> None:
        return None


def _home_of(selector: str, symbols: dict[str, Any]) -> str | None:
    """The module that defines what a selector names under dynamic registration."""
    root, *attributes = selector.split(".")
    found = symbols.get(root)
    for name in attributes:
        # A plain getattr could make a lazy module import something.
        found = inspect.getattr_static(found, name, None)
    return None if found is None else getattr(found, "__module__", None) or symbols[root].__name__


def _read(text: str, passed: Collection[str]) -> tuple[list[str], list[str]]:
    """The modules that one gin text needs and the user has not passed, and the files that it includes."""
    selectors = _Selectors()
    statements = list(config_parser.ConfigParser(text, selectors))
    includes = [each.filename for each in statements if isinstance(each, config_parser.IncludeStatement)]
    imports = [each for each in statements if isinstance(each, config_parser.ImportStatement)]
    modules = [each for each in imports if each.module != _DYNAMIC_REGISTRATION]
    missing = [each.module for each in modules if each.module not in sys.modules]
    if missing or len(modules) == len(imports):
        return missing, includes
    # Dynamic registration can call anything that a loaded module holds, such as os.system.
    symbols = {
        each.bound_name(): sys.modules[each.module if each.is_from or each.alias else each.bound_name()]
        for each in modules
    }
    for each in statements:
        is_binding = isinstance(each, config_parser.BindingStatement) and each.arg_name
        if is_binding or isinstance(each, config_parser.BlockDeclaration):
            selectors.found.append(each.selector)
    names = [name for name in selectors.found if name.partition(".")[0] != "gin"]
    if unknown := [name for name in names if not _home_of(name, symbols)]:
        raise ValueError(f"'{unknown[0]}' is not in a module that they import")
    homes = [str(_home_of(name, symbols)) for name in names]
    return [home for home in homes if not any(f"{home}.".startswith(f"{name}.") for name in passed)], includes


def require_no_imports(bindings: Sequence[str], origin: files.PathLike, passed: Collection[str]) -> None:
    """Refuses bindings that would import a module, or call into one that is not among those `passed` to --import."""
    pending, missing, count = ["\n".join(bindings)], [], 0
    while pending:
        try:
            modules, includes = _read(pending.pop(), passed)
        except (SyntaxError, ValueError, RecursionError, tokenize.TokenError) as error:
            raise UserError(f"{origin}: its gin bindings cannot be read ({error}). Correct them there.") from None
        missing += modules
        if (count := count + len(includes)) > _MOST_INCLUDES:
            raise UserError(f"{origin}: its gin bindings include more than {_MOST_INCLUDES} files. Correct them there.")
        for name in includes:
            # Gin would go on to look in Python packages, importing them as it looks.
            if not os.path.isfile(name):
                raise UserError(
                    f"{origin}: its gin bindings include '{name}', which is not a file here. Work from the folder"
                    " that has it, or put its bindings in place of the include."
                )
            pending.append(files.read_text(name, safe_yaml.MAX_BYTES))
    if missing:
        flags = shlex.join(f"--import={name}" for name in dict.fromkeys(missing))
        raise UserError(
            f"{origin}: its gin bindings load code, which a stored run may not do by itself."
            f" If you trust the run and that code, pass {flags}"
        )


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
        require_no_imports(config.gin, f"{run}/{run.params.name}", plugins.passed())
