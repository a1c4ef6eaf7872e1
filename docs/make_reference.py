"""Writes docs/reference.md from the config dataclasses. `make docs` runs it, and a test compares the result."""

import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import official_ext
from official_ext import config
from official_ext.config import check, fields, keys

# A table's title, its experiment, and the experiment whose keys it leaves out.
TASKS = [
    ("Segmentation", "icnet_custom", None),
    ("Binary segmentation, beside those", "icnet_binary", "icnet_custom"),
    ("`segment`, beside those", "segment", "icnet_custom"),
    ("Classification", "vgg16_custom", None),
    ("Land cover", "fcn_land_cover", None),
    ("Detection", "yolo_custom", None),
]
INTRODUCTION = """# Config keys

Generated from the dataclasses by `make docs`. [Configuration](configuration.md) explains how keys are set.
`official-ext config --experiment=NAME` prints an experiment's values, which may differ from those shown here.
"""
PARTS = """## Parts

A block's `type` names a registered part, and brings that part's own keys.
"""
OPTIMIZERS = """## Optimizers and schedules

`trainer.optimizer_config` is Model Garden's. In each block, `type` picks the branch that is used.
"""


def _leaves(block: Any, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    for name in fields.keys_of(block):
        if not isinstance(getattr(block, name), config.Config):
            yield f"{prefix}{name}", block, name
        elif isinstance(getattr(block, name), config.Choice):
            yield f"{prefix}{name}.type", getattr(block, name), "type"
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


def _parts(key: str, block: config.Choice) -> str:
    """The keys of the shipped parts that a block can hold. Parts with the same keys share their rows."""
    names = [name for name, entry in block.registry.items() if entry.part.__module__.startswith("official_ext.")]
    owners: dict[tuple[str, str, str], list[str]] = {}
    for name in sorted(names):
        for own, row in _rows(block.of(name)).items():
            if own != "type":
                owners.setdefault((own, *row), []).append(f"`{name}`")
    lines = [f"| {', '.join(who)} | `{own}` | `{value}` | {meaning} |" for (own, value, meaning), who in owners.items()]
    table = ["| Part | Key | Default | Meaning |", "|---|---|---|---|", *lines, ""] if lines else []
    listed = ", ".join(f"`{name}`" for name in sorted(names))
    return "\n".join([f"### Each {block.registry.what}", "", f"`{key}` is one of {listed}.", "", *table])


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
    shown, choices = {None: _rows(base)}, {}
    parts = [INTRODUCTION, _table("Every experiment", "Default", shown[None])]
    for title, experiment, beside in TASKS:
        task, known = official_ext.load_config(experiment).task, shown[beside]
        shown[experiment] = rows = _rows(task, "task.")
        own = {key: row for key, row in rows.items() if key not in known or known[key][1] != row[1]}
        parts.append(_table(title, f"In `{experiment}`", own))
        for key, owner, _ in _leaves(task, "task."):
            if isinstance(owner, config.Choice):
                choices.setdefault(owner.registry.what, (key, owner))
    parts += [PARTS, *(_parts(*choices[what]) for what in sorted(choices))]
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
