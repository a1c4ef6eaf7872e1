"""The confidence threshold that validation found best: how an export keeps it, and what `--min_score` may be."""

from collections.abc import Mapping, Sequence
from typing import Any

from official_ext.common.arguments import Overrides
from official_ext.common.errors import UserError

BEST = "best"
# In the scores and in the metadata; and the config key of a model that holds a threshold of its own.
KEY, OWN_KEY = "best_threshold", "task.threshold"


def describe(scores: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of an export's metadata, from its checkpoint's validation scores."""
    by_class = {name.partition("/")[2]: value for name, value in scores.items() if name.startswith(f"{KEY}/")}
    return {KEY: scores.get(KEY), "best_class_thresholds": by_class}


def as_number(value: Any) -> float | None:
    """A threshold from metadata, which may be a stranger's."""
    return float(value) if isinstance(value, int | float) and 0 <= value <= 1 else None


def check(min_score: float | str | None, layers: Sequence[Overrides] = ()) -> None:
    """Raises UserError unless `--min_score` is valid, beside those overrides."""
    if min_score is None:
        return
    if not (min_score == BEST if isinstance(min_score, str) else 0 <= min_score <= 1):
        raise UserError(f"--min_score: must be from 0 to 1, or `{BEST}`, not {min_score!r}.")
    if layers:
        from official_ext.config import overrides

        if OWN_KEY in overrides.by_dotted_key(layers):
            raise UserError(f"--min_score and {OWN_KEY} both set the threshold. Leave one out.")


def not_taken() -> UserError:
    return UserError(
        "--min_score: this model has no threshold. Only detectors, and models of binary masks or of several labels an"
        " image, have one. Leave the flag out."
    )


def require_stored(best: Any) -> float:
    """For `--min_score=best`."""
    if (number := as_number(best)) is None:
        raise UserError(
            "--min_score=best: no best threshold is stored for this checkpoint. It was not validated, found nothing"
            " right, or is from an earlier release. `official-ext eval RUN` prints best_threshold: give that number as"
            " --min_score."
        )
    return number
