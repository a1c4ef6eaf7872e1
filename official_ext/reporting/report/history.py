"""What a run's files say of it. Reading them needs neither the task's code nor its data."""

import contextlib
import dataclasses
import functools
import shlex
from typing import Any

from official_ext.common import files, safe_yaml
from official_ext.common.errors import UserError
from official_ext.config import keys, saving
from official_ext.training.checkpoints import Checkpoints
from official_ext.training.evaluator import Evaluation
from official_ext.training.run_directory import OUTCOME, ROW_KEYS, RunDirectory

Points = list[tuple[float, float | None]]

_NOT_CURVES = (*ROW_KEYS, "num_examples")


def _newest_state(checkpoints: Checkpoints) -> dict[str, Any]:
    for step in reversed(checkpoints.steps()):
        with contextlib.suppress(UserError):
            return checkpoints.state(step)
    return {}


@dataclasses.dataclass(frozen=True)
class History:
    """A run as its directory records it.

    Attributes:
        settings: params.yaml by dotted keys; those in `derived` follow from the run's length.
        best, last: The trainer's state at those checkpoints; empty where there is none.
        ending: The `outcome` and `step` of the last attempt; empty if it was killed, or is still going.
    """

    run: RunDirectory
    settings: dict[str, Any]
    derived: dict[str, Any]
    metadata: dict[str, Any]
    rows: list[dict[str, Any]]
    best: dict[str, Any]
    last: dict[str, Any]
    ending: dict[str, Any]

    @classmethod
    def read(cls, run: RunDirectory) -> "History":
        params = safe_yaml.read_mapping(run.params)
        saving.check_format_version(params.pop("format_version", saving.FORMAT_VERSION), run.params)
        derived = params.pop("derived", None) or {}
        ending = files.read_json(run.path / OUTCOME) if (run.path / OUTCOME).exists() else {}
        best, last = _newest_state(Checkpoints(run.best)), _newest_state(Checkpoints(run.path))
        return cls(run, keys.flatten(params), derived, run.read_metadata(), run.read_metrics(), best, last, ending)

    @property
    def location(self) -> str:
        return self.run.remote or str(self.run.path.resolve())

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2]

    @property
    def experiment(self) -> str:
        return str(self.metadata["experiment"])

    @property
    def classes(self) -> list[str]:
        return list(self.metadata.get("classes") or ())

    @property
    def step(self) -> int:
        return int(max(self.ending.get("step", 0), self.last.get("step", 0), 0, *(row["step"] for row in self.rows)))

    @property
    def outcome(self) -> str:
        is_done = self.last.get("step") == self.metadata["train_steps"]
        return str(self.ending.get("outcome", "finished" if is_done else "unfinished")).replace("_", " ")

    @property
    def seconds(self) -> float | None:
        return max((row["elapsed_s"] for row in self.rows), default=None)

    @property
    def metric(self) -> str:
        """The score that picks the best checkpoint; empty before any checkpoint."""
        return str((self.best or self.last).get("scoreboard", {}).get("metric", ""))

    @property
    def score_directions(self) -> dict[str, str]:
        """Those that the task declared, and the main score's if the config sets it."""
        declared = (self.best or self.last).get("scoreboard", {}).get("score_directions", {})
        chosen = self.settings.get("trainer.best_checkpoint_metric_comp")
        return {**declared, **({self.metric: chosen} if chosen else {})}

    @property
    def scores(self) -> dict[str, Any]:
        """The best validation's."""
        return dict(self.best.get("evaluation", {}).get("metrics", {}))

    @property
    def details(self) -> dict[str, Any]:
        return dict(self.best.get("evaluation", {}).get("details", {}))

    @functools.cached_property
    def intervals(self) -> dict[str, list[float]]:
        """By score. Empty for a run from before they were kept."""
        return dict(self.details.get("intervals", {}))

    @functools.cached_property
    def evaluation(self) -> Evaluation:
        return Evaluation(self.scores, self.details)

    @functools.cached_property
    def unseen(self) -> Evaluation | None:
        """The best validation's, where some of its examples were seen and some were not."""
        unseen = self.evaluation.unseen
        return unseen if unseen and unseen.metrics["num_examples"] else None

    @functools.cached_property
    def _class_names(self) -> frozenset[str]:
        return frozenset(self.classes)

    def class_of(self, name: str) -> str | None:
        """The class that a score such as `iou/road` belongs to."""
        kind, _, rest = name.partition("/")
        return rest if rest and kind != "loss" and rest in self._class_names else None

    def overall_scores(self) -> dict[str, Any]:
        """The best validation's scores, the main one first, less those of one class, head or term of the loss."""
        scores = self.scores
        names = [name for name in scores if "/" not in name and name != "num_examples"]
        return {name: scores[name] for name in (self.metric, *names) if name in scores}

    def class_scores(self) -> dict[str, dict[str, Any]]:
        """The best validation's scores by kind, such as `iou`, and then by class."""
        found: dict[str, dict[str, Any]] = {}
        for name, value in self.scores.items():
            if (owner := self.class_of(name)) is not None:
                found.setdefault(name.partition("/")[0], {})[owner] = value
        return found

    def names(self, split: str) -> list[str]:
        """What was logged for a split, less the scores of single classes."""
        logged = dict.fromkeys(name for row in self.rows if row["split"] == split for name in row)
        return [name for name in logged if name not in _NOT_CURVES and self.class_of(name) is None]

    def points(self, split: str, name: str) -> Points:
        return [(row["step"], row[name]) for row in self.rows if row["split"] == split and name in row]

    def command(self, verb: str, *arguments: str) -> str:
        imports = [f"--import={name}" for name in self.metadata.get("imports", ())]
        return shlex.join(["official-ext", verb, *arguments, *imports])
