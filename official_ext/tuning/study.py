"""A sweep's Optuna study: which trial is next, and what became of each."""

import contextlib
import dataclasses
import math
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from official_ext.common import files, safe_yaml
from official_ext.common.errors import UserError, import_extra
from official_ext.config import keys, saving
from official_ext.reporting.sweep_summary import SweepSummary, TrialSummary, trial_name
from official_ext.tuning import space, trial
from official_ext.tuning.plan import Plan

optuna = import_extra("optuna", "tune")

DATABASE = "study.db"

_STATES = optuna.trial.TrialState
_MOST_RANDOM_TRIALS = 10
# Another process may run the same study on other hardware, with the data in another place.
_MAY_CHANGE = (
    "tracking.",
    "runtime.distribution_strategy",
    "runtime.workers",
    "runtime.num_gpus",
    "task.data.cache_",
    "task.data.path",
)


@dataclasses.dataclass(frozen=True)
class Claim:
    """A trial that this process may run, for as long as it holds `lock`."""

    trial: Any
    settings: dict[str, Any]
    folder: Path
    lock: filelock.BaseFileLock


def _definition(plan: Plan) -> dict[str, Any]:
    """What must stay the same for trials to be comparable."""
    settings = keys.flatten(safe_yaml.parse(saving.to_yaml(plan.base), "config"))
    return {
        "sampler": plan.file.sampler,
        "the data's fingerprint": plan.data_fingerprint,
        **{f"space.{each.key}": {each.kind: each.values} for each in plan.file.space},
        **({"grid order": [each.key for each in plan.file.space]} if plan.file.sampler == "grid" else {}),
        **{key: value for key, value in settings.items() if not key.startswith(_MAY_CHANGE)},
    }


def _open_storage(plan: Plan, folder: Path) -> Any:
    own = import_extra("sqlalchemy", "tune").URL.create("sqlite", database=str(folder.resolve() / DATABASE))
    url = plan.file.storage or own.render_as_string()
    options = {"connect_args": {"timeout": 60}} if url.startswith("sqlite") else {}
    try:
        return optuna.storages.RDBStorage(url, engine_kwargs=options)
    except Exception as error:
        # A driver's message may repeat the URL, password included.
        is_driver = isinstance(error, ImportError)
        cause = f"its driver is not installed: {error.__cause__ or error}" if is_driver else type(error).__name__
        shown = saving.without_credentials(url) if "://" in url else "this"
        raise UserError(
            f"{plan.file.path}: storage: {shown} cannot be opened ({cause}). Give the SQLAlchemy URL of a database"
            " that you can write to, such as postgresql://host/name."
        ) from None


def _best(scores: trial.Scores, higher_is_better: bool) -> float | None:
    return (max if higher_is_better else min)((score for score in scores if score is not None), default=None)


class Study:
    """Any number of processes may have it open. They take turns through a lock in the sweep's directory."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan, self._folder = plan, folder
        self.lock = filelock.FileLock(folder / ".sweep.lock")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with self.lock:
            self._storage = _open_storage(plan, folder)
            self._name = plan.file.study or (plan.file.path.stem if plan.file.storage else "sweep")
            self._study = self._open()
            # Tells this directory's trials from those of others that share the database, even after a move.
            if not (identity := folder / ".sweep.id").exists():
                files.write_text(identity, uuid.uuid4().hex)
            self._home = identity.read_text()

    def _open(self) -> Any:
        pruners = optuna.pruners
        pruner = {
            "median": pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=2),
            "halving": pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2),
            "none": pruners.NopPruner(),
        }[self._plan.file.pruner]
        direction = "maximize" if self._plan.higher_is_better else "minimize"
        study = optuna.create_study(
            storage=self._storage, study_name=self._name, direction=direction, pruner=pruner, load_if_exists=True
        )
        now = _definition(self._plan)
        before = study.user_attrs.get("definition", now)
        changed = [key for key in {**before, **now} if before.get(key) != now.get(key)]
        if changed and self._has_nothing_to_lose(study):
            optuna.delete_study(study_name=self._name, storage=self._storage)
            return self._open()
        if changed:
            lines = "".join(f"\n  {key}: was {before.get(key)!r}, now {now.get(key)!r}" for key in changed[:20])
            other = "another `study` name" if self._plan.file.storage else "a new --model_dir"
            raise UserError(f"{self._folder} holds a sweep with other settings:{lines}\nPut them back, or use {other}.")
        study.set_user_attr("definition", now)
        return study

    def _has_nothing_to_lose(self, study: Any) -> bool:
        """Whether no trial of our own database has saved anything, or is running."""
        if self._plan.file.storage or any(self._folder.glob("trial-*/**/ckpt-*")):
            return False
        try:
            for each in study.trials:
                with trial.lock_of(self._folder / trial_name(each.number)):
                    if each.state in (_STATES.COMPLETE, _STATES.PRUNED):
                        return False
        except filelock.Timeout:
            return False
        return True

    def _sampler(self, number: int) -> Any:
        file = self._plan.file
        # Seeded for each trial: one seed for the study would draw the first trials again after a restart.
        seed = (file.seed * 1_000_003 + number) % 2**32
        if file.sampler == "tpe":
            # Optuna's default of ten random trials would leave a short sweep nothing but those.
            at_random = min(_MOST_RANDOM_TRIALS, max(2, math.ceil(file.trials / 3)))
            return optuna.samplers.TPESampler(seed=seed, n_startup_trials=at_random, constant_liar=True)
        random = optuna.samplers.RandomSampler(seed)
        if file.sampler == "grid":
            return optuna.samplers.PartialFixedSampler(space.grid_point(file.space, number), random)
        return random

    def open_trials(self) -> list[Any]:
        """This directory's trials that have begun and not ended."""
        begun = self._study.get_trials(states=[_STATES.RUNNING])
        unmarked = None if self._plan.file.storage else self._home
        return [each for each in begun if each.user_attrs.get("home", unmarked) == self._home]

    def _candidates(self) -> Iterator[Any]:
        study_id = self._storage.get_study_id_from_name(self._name)
        for begun in self.open_trials():
            trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, begun.number)
            yield optuna.trial.Trial(self._study, trial_id)
        if len(self._study.get_trials(deepcopy=False)) < self._plan.file.trials:
            new = self._study.ask()
            new.set_user_attr("home", self._home)
            yield new

    def claim(self) -> Claim | None:
        """A trial whose process died, else a new one, else None."""
        with self.lock, warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            for candidate in self._candidates():
                folder = self._folder / trial_name(candidate.number)
                with contextlib.suppress(filelock.Timeout):
                    (lock := trial.lock_of(folder)).acquire()
                    self._study.sampler = self._sampler(candidate.number)
                    settings = {each.key: each.suggest(candidate) for each in self._plan.file.space}
                    return Claim(candidate, settings, folder, lock)
        return None

    def report(self, claim: Claim, scores: trial.Scores) -> bool:
        """Records scores by their place in the run, not their step, and returns whether to prune the trial."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of those recorded before.
            for place, score in enumerate(scores, start=1):
                if score is not None:
                    claim.trial.report(score, place)
        return bool(claim.trial.should_prune())

    def finish(self, claim: Claim, ending: trial.Ending) -> None:
        self.report(claim, ending.scores)
        claim.trial.set_user_attr("ending", dataclasses.asdict(ending))
        with self.lock:
            if ending.state == "complete":
                self._study.tell(claim.trial, _best(ending.scores, self._plan.higher_is_better))
            else:
                self._study.tell(claim.trial, state=_STATES.PRUNED if ending.state == "pruned" else _STATES.FAIL)

    def _summarise(self, stored: Any) -> TrialSummary:
        known = [each for each in self._plan.file.space if each.key in stored.params]
        settings = {each.key: each.decode(stored.params[each.key]) for each in known}
        if stored.state.is_finished() and "ending" in stored.user_attrs:
            ending = trial.Ending(**stored.user_attrs["ending"])
        else:
            ending = trial.Ending("unfinished", [score for _, score in sorted(stored.intermediate_values.items())])
        score = _best(ending.scores, self._plan.higher_is_better)
        return TrialSummary(stored.number, ending.state, settings, score, ending.scores, ending.seconds, ending.message)

    def summary(self) -> SweepSummary:
        plan, file = self._plan, self._plan.file
        return SweepSummary(
            experiment=plan.base.experiment,
            metric=plan.metric,
            higher_is_better=plan.higher_is_better,
            sampler=file.sampler,
            pruner=file.pruner,
            planned_trials=file.trials,
            space={each.key: {each.kind: each.values} for each in file.space},
            imports=plan.imports,
            trials=[self._summarise(stored) for stored in self._study.get_trials(deepcopy=False)],
        )
