"""Points a new run that has a GPU, and settings for a CPU, to the experiment's GPU recipe."""

import tensorflow as tf

from official_ext.common.logs import log
from official_ext.config import ExperimentConfig, keys, loading, recipes
from official_ext.training import events


def has_cpu_settings(config: ExperimentConfig) -> bool:
    """Whether most of the keys that the `gpu` recipe changes are still at their defaults."""
    if "gpu" not in recipes.recipes_of(config.experiment):
        return False
    default = loading.default_config(config.experiment)
    for_gpu = loading.build_config(config.experiment, loading.from_flag("--recipe", "recipe", "gpu"))
    # A run fills in the nulls that follow from its length, so those say nothing.
    telling = {key: old for key, (old, _) in keys.differences(default, for_gpu).items() if old is not None}
    changed = keys.differences(default, config)
    return 2 * len(telling.keys() - changed.keys()) > len(telling)


def point_to_gpu_recipe(config: ExperimentConfig) -> None:
    if tf.config.get_visible_devices("GPU") and has_cpu_settings(config):
        log.info("These settings are sized for a CPU. Add --recipe=gpu for ones that make use of the GPU.")


def listener(event: events.Event) -> None:
    """A run that has begun cannot change its recipe."""
    if isinstance(event, events.Started) and event.step == 0:
        point_to_gpu_recipe(event.config)
