"""Recipes: named overlays on an experiment's defaults, and the optimizer block that most of them share."""

import dataclasses
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from official.modeling import optimization

from official_ext.common import files, safe_yaml
from official_ext.common.errors import UserError


@dataclasses.dataclass(frozen=True)
class Recipe:
    """`source` is the settings, or a YAML file that is read when it is needed."""

    source: Mapping[str, Any] | Path
    summary: str = ""

    def settings(self) -> dict[str, Any]:
        return safe_yaml.read_mapping(self.source) if isinstance(self.source, Path) else dict(self.source)

    def describe(self) -> str:
        if self.summary or not isinstance(self.source, Path):
            return self.summary
        lines = files.read_text(self.source, safe_yaml.MAX_BYTES).splitlines()
        return " ".join(line.lstrip("# ") for line in itertools.takewhile(lambda line: line.startswith("#"), lines))


_RECIPES: dict[str, dict[str, Recipe]] = {}


def register_recipe(
    experiment: str, name: str, settings: Mapping[str, Any] | files.PathLike, summary: str = ""
) -> None:
    """Makes `--recipe=name` lay `settings` over an experiment, which may be a shipped one.

    Args:
        settings: Config keys, nested or dotted, or the path of a YAML file of them.
        summary: What `list` says of it; for a file, by default its opening comment.
    """
    if not name or "/" in name:
        raise UserError(f"'{name}' cannot name a recipe. Choose a word with no slash.")
    recipe = Recipe(settings if isinstance(settings, Mapping) else Path(settings).resolve(), summary)
    if _RECIPES.setdefault(experiment, {}).setdefault(name, recipe) != recipe:
        raise UserError(f"{experiment} already has a recipe '{name}'. Choose another name.")


def recipes_of(experiment: str) -> dict[str, Recipe]:
    return dict(sorted(_RECIPES.get(experiment, {}).items()))


def require(experiment: str, name: str) -> Recipe:
    known = recipes_of(experiment)
    if name not in known:
        advice = f"Choose from: {', '.join(known)}." if known else "It has none: use --config_file instead."
        raise UserError(f"{experiment} has no recipe '{name}'. {advice}")
    return known[name]


def cosine_recipe(optimizer: str, learning_rate: float, **options: Any) -> optimization.OptimizationConfig:
    """One of Model Garden's optimizers, with a linear warm-up and a cosine decay over the run's length."""
    if optimizer == "adamw":
        options.setdefault("exclude_from_weight_decay", ["bias", "gamma", "beta"])
    return optimization.OptimizationConfig(
        {
            "optimizer": {"type": optimizer, optimizer: options},
            "learning_rate": {"type": "cosine", "cosine": {"initial_learning_rate": learning_rate}},
            "warmup": {"type": "linear"},
        }
    )
