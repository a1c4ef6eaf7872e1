"""`sweep.json`: a sweep's trials, readable without Optuna or its database."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from official_ext.common import files
from official_ext.common.errors import UserError

NAME, BEST = "sweep.json", "best.yaml"
COMPLETE = "complete"


def is_sweep(folder: Path) -> bool:
    return (folder / NAME).is_file()


def trial_name(number: int) -> str:
    """A trial's run directory within its sweep's."""
    return f"trial-{number:03d}"


def is_trial(name: str) -> bool:
    return bool(re.fullmatch(r"trial-\d{3,}", name))


def format_setting(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def short_names(keys: list[str]) -> dict[str, str]:
    """Each dotted key's shortest ending that no other key has."""

    def shortest(key: str) -> str:
        parts = key.split(".")
        endings = (".".join(parts[start:]) for start in reversed(range(len(parts))))
        others = [f".{other}" for other in keys if other != key]
        return next((end for end in endings if end != "type" and not any(o.endswith(f".{end}") for o in others)), key)

    return {key: shortest(key) for key in keys}


@dataclasses.dataclass(frozen=True)
class TrialSummary:
    """One trial.

    Attributes:
        state: `complete`, `pruned`, `diverged`, `failed` or `unfinished`.
        scores: The metric at each of its validations; `score` is the best of them.
        message: Why it failed.
    """

    number: int
    state: str
    settings: dict[str, Any]
    score: float | None = None
    scores: list[float | None] = dataclasses.field(default_factory=list)
    seconds: float | None = None
    message: str = ""


@dataclasses.dataclass(frozen=True)
class SweepSummary:
    """A sweep so far. `space` gives each key's kind and values, as in the sweep file."""

    experiment: str
    metric: str
    higher_is_better: bool
    sampler: str
    pruner: str
    planned_trials: int
    space: dict[str, dict[str, list[Any]]]
    imports: list[str]
    trials: list[TrialSummary]

    def ranked(self) -> list[TrialSummary]:
        """Complete trials first, best first."""
        sign = -1 if self.higher_is_better else 1
        return sorted(self.trials, key=lambda t: (t.state != COMPLETE, t.score is None, sign * (t.score or 0)))

    @property
    def best(self) -> TrialSummary | None:
        return next((trial for trial in self.ranked() if trial.state == COMPLETE), None)

    def train_command(self, folder: Path) -> list[str]:
        """What trains the best settings of the sweep in `folder`."""
        imports = [f"--import={name}" for name in self.imports]
        return ["official-ext", "train", f"--config_file={folder / BEST}", *imports]

    def write(self, folder: Path) -> None:
        files.write_json(folder / NAME, dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "SweepSummary":
        stored = files.read_json(folder / NAME)
        try:
            return cls(**{**stored, "trials": [TrialSummary(**trial) for trial in stored["trials"]]})
        except (TypeError, KeyError):
            raise UserError(f"{folder / NAME}: not a sweep's summary. Run the sweep again to rewrite it.") from None
