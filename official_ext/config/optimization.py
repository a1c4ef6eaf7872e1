"""The optimizer block that most recipes share."""

from typing import Any

from official.modeling import optimization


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
