"""What must stay the same for a sweep's trials to be comparable. The study keeps it."""

from typing import Any

from official_ext.common import safe_yaml
from official_ext.common.errors import UserError
from official_ext.config import ExperimentConfig, auto, keys, loading, locations, saving
from official_ext.tuning.plan import DIRECTION_KEY, METRIC_KEY, Plan, quiet

Definition = dict[str, Any]

# Another process may run the same study on other hardware, with the data in another place.
_MAY_CHANGE = (
    "tracking.",
    "runtime.distribution_strategy",
    "runtime.workers",
    "runtime.num_gpus",
    "task.data.cache_",
    "task.data.path",
    auto.USE_BEST_THRESHOLD,  # `Layers.continuing` keeps the trials' own.
)
_NOT_CONFIG = ("sampler", "the data's fingerprint", "space.", "grid order")
_MOST_SHOWN = 20


def _settings(config: ExperimentConfig) -> Definition:
    settings = keys.flatten(safe_yaml.parse(saving.to_yaml(config), "config"))
    if auto.KEYS in settings:  # `Layers.continuing` holds the trials to the same of these.
        settings[auto.KEYS] = [key for key in settings[auto.KEYS] if key not in auto.SINCE_FORMAT_3]
    return {key: value for key, value in settings.items() if not key.startswith(_MAY_CHANGE)}


def of(plan: Plan) -> Definition:
    return {
        "sampler": plan.file.sampler,
        "the data's fingerprint": plan.data_fingerprint,
        **{f"space.{each.key}": {each.kind: each.values} for each in plan.file.space},
        **({"grid order": [each.key for each in plan.file.space]} if plan.file.sampler == "grid" else {}),
        **_settings(plan.base),
    }


def upgraded(stored: Definition) -> Definition:
    """A stored definition as this release would write it: migrated, and with the defaults of newer keys."""
    document: dict[str, Any] = {}
    for key in stored.keys() - (own := [key for key in stored if key.startswith(_NOT_CONFIG)]):
        *parents, name = key.split(".")
        block = document
        for parent in parents:
            block = block.setdefault(parent, {})
        block[name] = stored[key]
    layer = loading.Settings("", saving.as_settings(document, "The sweep's study"))
    try:
        with quiet():
            config = locations.with_data(loading.build_config(config_files=[layer]), None)
    except UserError:
        return stored  # It needs code that is not imported, so it differs in any case.
    return {**{key: stored[key] for key in own}, **_settings(config)}


def changes(before: Definition, now: Definition) -> str:
    """A line for each difference; empty if there is none."""
    changed = [key for key in {**before, **now} if before.get(key) != now.get(key)]
    lines = [f"{key}: was {before.get(key)!r}, now {now.get(key)!r}" for key in changed[:_MOST_SHOWN]]
    if changed == [DIRECTION_KEY]:
        was = "maximize" if before[DIRECTION_KEY] == "higher" else "minimize"
        lines = [f"direction: was {was}, so its trials were pruned and ranked to {was} {now[METRIC_KEY]}"]
    return "".join(f"\n  {line}" for line in lines)
