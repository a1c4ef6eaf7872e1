"""The confidence threshold that validation found best: how an export keeps it, and how `predict` applies it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.serving.predictor import Outputs, Predictor

BEST = "best"
# In the scores and in the metadata; and the config key of a model that holds a threshold of its own.
KEY, OWN_KEY = "best_threshold", "task.threshold"


def describe(scores: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of an export's metadata, from its checkpoint's validation scores."""
    by_class = {name.partition("/")[2]: value for name, value in scores.items() if name.startswith(f"{KEY}/")}
    return {KEY: scores.get(KEY), "best_class_thresholds": by_class}


def _best_of(model: Predictor) -> float:
    best = model.metadata.get(KEY)
    if isinstance(best, int | float) and 0 <= best <= 1:
        return float(best)
    if not any(kind.takes_threshold(model.metadata["outputs"]) for kind in model.expected_kinds):
        raise UserError(
            "--min_score=best: this model has no threshold. Only detectors, and models of binary masks or of several"
            " labels an image, have one. Leave the flag out."
        )
    fix = "--min_score" if any(kind.has_scores for kind in model.expected_kinds) else OWN_KEY
    raise UserError(
        "--min_score=best: no best threshold is stored for this checkpoint. It was not validated, found nothing right,"
        f" or is from an earlier release. `official-ext eval RUN` prints best_threshold: give that number as {fix}."
    )


def resolve(model: Predictor, min_score: float | str) -> tuple[Predictor, float]:
    """`--min_score` as a number. For `best`, the model's masks and labels are cut at that threshold too."""
    if not isinstance(min_score, str):
        return model, min_score
    if min_score != BEST:
        raise UserError(f"--min_score: must be from 0 to 1, or `{BEST}`, not {min_score!r}.")
    best, kinds, run_batch = _best_of(model), model.expected_kinds, model.run_batch
    log.info("Using the best threshold, %g.", best)

    def cut(images: np.ndarray) -> Outputs:
        outputs = run_batch(images)
        for kind in kinds:
            outputs = outputs | kind.at_threshold(outputs, best)
        return outputs

    return dataclasses.replace(model, run_batch=cut), best
