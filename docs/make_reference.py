"""Writes docs/reference.md from the config dataclasses. `make docs` runs it, and a test compares the result."""

import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import official_ext
from official_ext import config
from official_ext.config import check, fields, keys

TASKS = {
    "Segmentation": "icnet_custom",
    "Binary segmentation, beside those": "icnet_binary",
    "Classification": "vgg16_custom",
    "Land cover": "fcn_land_cover",
    "Detection": "yolo_custom",
}
INTRODUCTION = """# Config keys

Generated from the dataclasses by `make docs`. [Configuration](configuration.md) explains how keys are set.
`official-ext config --experiment=NAME` prints an experiment's values, which may differ from those shown here.
"""
OPTIMIZERS = """## Optimizers and schedules

`trainer.optimizer_config` is Model Garden's. In each block, `type` picks the branch that is used.
"""


def _leaves(block: Any, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    for name in fields.keys_of(block):
        if not isinstance(getattr(block, name), config.Config):
            yield f"{prefix}{name}", block, name
        elif name != "optimizer_config":
            yield from _leaves(getattr(block, name), f"{prefix}{name}.")


def _rows(block: Any, prefix: str = "") -> dict[str, tuple[str, str]]:
    """Each documented key's value and meaning."""
    rows = {}
    for key, owner, name in _leaves(block, prefix):
        if rule := fields.rule_of(owner, name):
            choices = (
                f" One of: {', '.join(f'`{each}`' for each in rule.choices if each != '')}." if rule.choices else ""
            )
            rows[key] = (json.dumps(getattr(owner, name)), rule.doc + choices)
    return rows


def _table(title: str, column: str, rows: dict[str, tuple[str, str]]) -> str:
    lines = [f"| `{key}` | `{value}` | {meaning} |" for key, (value, meaning) in rows.items()]
    return "\n".join([f"## {title}", "", f"| Key | {column} | Meaning |", "|---|---|---|", *lines, ""])


def _optimizers() -> str:
    optimization = config.TrainerConfig().optimizer_config
    lines = ["| Block | Keys |", "|---|---|"]
    for name in ("optimizer", "learning_rate", "warmup"):
        for branch in fields.keys_of(getattr(optimization, name))[1:]:
            own = fields.keys_of(keys.lookup(optimization, f"{name}.{branch}"))
            lines.append(f"| `{name}.{branch}` | {', '.join(f'`{key}`' for key in own if key != 'name')} |")
    lines.append("| `ema` | `average_decay`, `dynamic_decay`, `start_step`, `trainable_weights_only` |")
    return "\n".join([OPTIMIZERS, *lines, ""])


def render() -> str:
    base = config.ExperimentConfig()
    shown = common = _rows(base)
    parts = [INTRODUCTION, _table("Every experiment", "Default", common)]
    for title, experiment in TASKS.items():
        rows = _rows(official_ext.load_config(experiment).task, "task.")
        known = shown if experiment == "icnet_binary" else common
        own = {key: row for key, row in rows.items() if key not in known or known[key][1] != row[1]}
        parts.append(_table(title, f"In `{experiment}`", own))
        shown = rows
    idle = [f"`{key}`" for key, owner, name in _leaves(base) if check.has_no_effect(owner, name)]
    idle_text = inspect.cleandoc(
        """## Keys with no effect

        These come with Model Garden's dataclasses. They are accepted, so that its YAML files load, and changing one
        prints a warning. The `task.train_data` ones hold for `task.validation_data` too.
        """
    )
    idle = [key for key in idle if ".validation_data." not in key]
    return "\n".join([*parts, _optimizers(), f"{idle_text}\n\n{', '.join(idle)}\n"])


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(render(), encoding="utf-8")
