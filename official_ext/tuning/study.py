"""A sweep's Optuna study: which trial is next, and what became of each."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from official_ext.common.errors import ReportedError, UserError, import_extra
from official_ext.reporting.sweep_summary import SweepSummary, TrialSummary, trial_name
from official_ext.tuning import definition, directory, sampling, storage, trial
from official_ext.tuning.plan import Plan

optuna = import_extra("optuna", "tune")

_STATES = optuna.trial.TrialState


@dataclasses.dataclass(frozen=True)
class Claim:
    """A trial that this process may run, for as long as it holds `lock`."""

    trial: Any
    settings: dict[str, Any]
    folder: Path
    lock: filelock.BaseFileLock


def _best(scores: trial.Scores, higher_is_better: bool) -> float | None:
    return (max if higher_is_better else min)((score for score in scores if score is not None), default=None)


class Study:
    """Any number of processes may have it open. They take turns through a lock in the sweep's directory."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan, self._folder = plan, folder
        self._lock = filelock.FileLock(folder / directory.LOCK)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with self.locked():
            self._home = directory.identity(folder)
            self._storage = storage.open_storage(plan.file, folder, self._lock)
            self._name = plan.file.study or (plan.file.path.stem if plan.file.storage else "sweep")
            self._study = self._open()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Around every read and write of the storage. It may be nested."""
        with self._lock:
            try:
                yield
            except storage.DATABASE_ERRORS as error:
                # A driver's message may repeat the URL, password included.
                raise ReportedError(
                    f"The sweep's database failed ({type(error).__name__}). Check that it can be reached and has"
                    " free space, then run the same command."
                ) from None

    def _open(self) -> Any:
        pruners = optuna.pruners
        pruner = {
            "median": pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=2),
            "halving": pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2),
            "none": pruners.NopPruner(),
        }[self._plan.file.pruner]
        direction = "maximize" if self._plan.higher_is_better else "minimize"
        study = optuna.create_study(
            storage=self._storage,
            study_name=self._name,
            direction=direction,
            sampler=optuna.samplers.RandomSampler(0),  # `sampling` draws the settings.
            pruner=pruner,
            load_if_exists=True,
        )
        now = definition.of(self._plan)
        other = "another `study` name" if self._plan.file.storage else "a new --model_dir"
        before = study.user_attrs.get("definition")
        if before is None:
            if study.get_trials(deepcopy=False):
                raise UserError(f"The study '{self._name}' has trials that official-ext did not run. Use {other}.")
            study.set_user_attr("definition", now)
        elif before != now and (lines := definition.changes(definition.upgraded(before), now)):
            if not self._has_nothing_to_lose(study):
                raise UserError(
                    f"{self._folder} holds a sweep with other settings:{lines}\nPut them back, or use {other}."
                )
            optuna.delete_study(study_name=self._name, storage=self._storage)
            return self._open()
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

    def open_trials(self) -> list[Any]:
        """This directory's trials that have begun and not ended."""
        with self.locked():
            begun = self._study.get_trials(states=[_STATES.RUNNING])
        unmarked = None if self._plan.file.storage else self._home
        return [each for each in begun if each.user_attrs.get("home", unmarked) == self._home]

    def _candidates(self) -> Iterator[Any]:
        study_id = self._storage.get_study_id_from_name(self._name)
        for begun in self.open_trials():
            trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, begun.number)
            yield optuna.trial.Trial(self._study, trial_id)
        trials = self._study.get_trials(deepcopy=False)
        if len(trials) < self._plan.file.trials and not sampling.is_exhausted(self._plan.file, trials):
            new = self._study.ask()
            new.set_user_attr("home", self._home)
            yield new

    def _settings(self, candidate: Any) -> dict[str, Any]:
        """Those that the trial was given before; the rest are drawn now."""
        file = self._plan.file
        if len(candidate.params) < len(file.space):
            others = [each for each in self._study.get_trials(deepcopy=False) if each.number != candidate.number]
            point = sampling.next_point(file, self._study.direction, others, candidate.number)
            self._study.sampler = optuna.samplers.PartialFixedSampler(point, optuna.samplers.RandomSampler(0))
        return {each.key: each.suggest(candidate) for each in file.space}

    def claim(self) -> Claim | None:
        """A trial whose process died, else a new one, else None."""
        with self.locked(), warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            for candidate in self._candidates():
                folder = self._folder / trial_name(candidate.number)
                with contextlib.suppress(filelock.Timeout), contextlib.ExitStack() as unless_claimed:
                    unless_claimed.enter_context(lock := trial.lock_of(folder))
                    claim = Claim(candidate, self._settings(candidate), folder, lock)
                    unless_claimed.pop_all()
                    return claim
        return None

    def report(self, claim: Claim, scores: trial.Scores) -> bool:
        """Records scores by their place in the run, not their step, and returns whether to prune the trial."""
        # Optuna warns of those recorded before.
        with self.locked(), warnings.catch_warnings(action="ignore", category=UserWarning):
            for place, score in enumerate(scores, start=1):
                if score is not None:
                    claim.trial.report(score, place)
            return bool(claim.trial.should_prune())

    def finish(self, claim: Claim, ending: trial.Ending) -> None:
        with self.locked():
            self.report(claim, ending.scores)
            claim.trial.set_user_attr("ending", dataclasses.asdict(ending))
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
        with self.locked():
            trials = self._study.get_trials(deepcopy=False)
        return SweepSummary(
            experiment=plan.base.experiment,
            metric=plan.metric,
            higher_is_better=plan.higher_is_better,
            sampler=file.sampler,
            pruner=file.pruner,
            planned_trials=max(len(trials), plan.most_trials),
            space={each.key: {each.kind: each.values} for each in file.space},
            imports=plan.imports,
            trials=[self._summarise(stored) for stored in trials],
        )
