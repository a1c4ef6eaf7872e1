"""Settles the keys in `task.auto.keys`, and an `auto` precision: afresh for a new run, and as stored for a resume."""

import json
from typing import Any

import tensorflow as tf

from official_ext.common import environment, logs
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig, RuntimeConfig, TaskConfig, auto, check, keys, length, loading
from official_ext.config.schema import HOLDOUT_KEYS
from official_ext.distribute import devices
from official_ext.distribute.compute_capability import TENSOR_CORES
from official_ext.tasks import Task
from official_ext.tasks.base import flips
from official_ext.tasks.base.auto_settings import Chosen
from official_ext.training import models
from official_ext.training.run_directory import RunDirectory

PRECISION_KEY, AUTO = "runtime.mixed_precision_dtype", "auto"

_BFLOAT16_INSTRUCTIONS = ("amx_bf16", "avx512_bf16")


def choose_precision(runtime: RuntimeConfig) -> Chosen:
    if gpus := devices.usable_gpus(runtime):
        oldest = min(tf.config.experimental.get_device_details(gpu).get("compute_capability", (0, 0)) for gpu in gpus)
        reason = f"the GPU has compute capability {oldest[0]}.{oldest[1]}"
        if oldest >= TENSOR_CORES["bfloat16"]:
            return Chosen("bfloat16", reason)
        can_scale_loss = runtime.distribution_strategy != "parameter_server"
        return Chosen("float16" if oldest >= TENSOR_CORES["float16"] and can_scale_loss else "float32", reason)
    if found := [name for name in _BFLOAT16_INSTRUCTIONS if name in environment.onednn_instructions()]:
        return Chosen("bfloat16", f"the CPU has {found[0]}")
    return Chosen("float32", "oneDNN has no bfloat16 instructions on this CPU")


def _wanted(config: ExperimentConfig) -> list[str]:
    return [*auto.pending(config), *([PRECISION_KEY] if config.runtime.mixed_precision_dtype == AUTO else [])]


def describe(key: str, chosen: Chosen) -> str:
    value = json.dumps(chosen.value, separators=(",", ":"), ensure_ascii=False).strip('"')
    return f"Chose {key}={value}: {chosen.reason}."


def _log(chosen: dict[str, Chosen]) -> None:
    for key, each in chosen.items():
        if each.reason:
            log.info("%s", describe(key, each))


def _values(chosen: dict[str, Chosen]) -> dict[str, Any]:
    return {key: each.value for key, each in chosen.items()}


def with_reasons(config: ExperimentConfig) -> dict[str, Chosen]:
    """The values of the keys that are still to be chosen. It logs each that has a reason."""
    if orientation := [key for key in auto.pending(config) if key in auto.ORIENTATION]:
        config = length.with_settings(
            config, {auto.KEYS: [key for key in auto.pending(config) if key not in orientation]}
        )
    wanted = _wanted(config)
    with logs.console_without() as said:
        chosen = models.make_task(config).choose_settings(config) if auto.pending(config) else {}
    if PRECISION_KEY in wanted:
        chosen[PRECISION_KEY] = choose_precision(config.runtime)
    if unknown := set(wanted) - chosen.keys():
        raise UserError(f"{auto.KEYS}: this task cannot choose {min(unknown)}. Take it off the list.")
    _log(chosen)
    # Last, because it decodes the training split, at the size that the other keys settle.
    task = models.make_task(applied(config, _values(chosen))) if orientation else None
    with logs.console_without(said):
        changed = flips.choose(task, orientation) if isinstance(task, Task) else {}
    _log(changed)
    return {**chosen, **changed}


def for_new_run(config: ExperimentConfig) -> dict[str, Any]:
    return _values(with_reasons(config))


def of_run(config: ExperimentConfig, run: RunDirectory) -> dict[str, Any]:
    """The values that a stored run has for them, so that it resumes exactly."""
    followed = [key for key in HOLDOUT_KEYS if isinstance(config.task, TaskConfig) and keys.lookup(config, key) is None]
    followed += [key for key in (auto.USE_BEST_THRESHOLD, auto.LARGE_OBJECT_SIDE) if keys.lookup(config, key)]
    if not (wanted := [*_wanted(config), *followed]):
        return {}
    run.require_run()
    stored = loading.build_config(config_files=[run.params])
    if stored.experiment != config.experiment:
        return {}  # It is refused for that.
    return {key: keys.lookup(stored, key) for key in [*wanted, *(["trainer.epochs"] if auto.STEPS in wanted else [])]}


def applied(config: ExperimentConfig, values: dict[str, Any]) -> ExperimentConfig:
    """The config with those values, and nothing left to choose."""
    if not values and not auto.pending(config):
        return config
    config = length.with_settings(config, {**values, **({auto.KEYS: []} if auto.pending(config) else {})})
    check.check_config(config)
    return config


def settled(config: ExperimentConfig) -> ExperimentConfig:
    """The config as a new run would have it."""
    return applied(config, for_new_run(config))
