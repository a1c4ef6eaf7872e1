"""A sweep's Optuna study: what defines it, where it is kept, which trial is next, and what became of each."""

import contextlib
import dataclasses
import itertools
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from official_ext.common import safe_yaml
from official_ext.common.errors import ReportedError, UserError, import_extra
from official_ext.config import ExperimentConfig, auto, keys, loading, locations, saving
from official_ext.reporting.sweep_summary import SweepSummary, TrialSummary, trial_name
from official_ext.tuning import directory, sweep_file, trial
from official_ext.tuning.plan import DIRECTION_KEY, METRIC_KEY, Plan, quiet
from official_ext.tuning.sweep_file import SweepFile

Definition = dict[str, Any]

# Another process may run the same study on other hardware, with the data in another place.
_MAY_CHANGE = (
    "tracking.",
    "runtime.distribution_strategy",
    "runtime.workers",
    "runtime.num_gpus",
    "task.data.cache_",
    "task.data.path",
    auto.USE_BEST_THRESHOLD,  # `Layers.continuing` keeps the trials' own.
)
_NOT_CONFIG = ("sampler", "the data's fingerprint", "space.", "grid order")
_MOST_SHOWN = 20


def _settings(config: ExperimentConfig) -> Definition:
    settings = keys.flatten(safe_yaml.parse(saving.to_yaml(config), "config"))
    if auto.KEYS in settings:  # `Layers.continuing` holds the trials to the same of these.
        settings[auto.KEYS] = [key for key in settings[auto.KEYS] if key not in auto.SINCE_FORMAT_3]
    return {key: value for key, value in settings.items() if not key.startswith(_MAY_CHANGE)}


def definition_of(plan: Plan) -> Definition:
    return {
        "sampler": plan.file.sampler,
        "the data's fingerprint": plan.data_fingerprint,
        **{f"space.{each.key}": {each.kind: each.values} for each in plan.file.space},
        **({"grid order": [each.key for each in plan.file.space]} if plan.file.sampler == "grid" else {}),
        **_settings(plan.base),
    }


def upgrade_definition(stored: Definition) -> Definition:
    """A stored definition as this release would write it: migrated, and with the defaults of newer keys."""
    document: dict[str, Any] = {}
    for key in stored.keys() - (own := [key for key in stored if key.startswith(_NOT_CONFIG)]):
        *parents, name = key.split(".")
        block = document
        for parent in parents:
            block = block.setdefault(parent, {})
        block[name] = stored[key]
    layer = loading.Settings("", saving.as_settings(document, "The sweep's study"))
    try:
        with quiet():
            config = locations.with_data(loading.build_config(config_files=[layer]), None)
    except UserError:
        return stored  # It needs code that is not imported, so it differs in any case.
    return {**{key: stored[key] for key in own}, **_settings(config)}


def definition_changes(before: Definition, now: Definition) -> str:
    """A line for each difference; empty if there is none."""
    changed = [key for key in {**before, **now} if before.get(key) != now.get(key)]
    lines = [f"{key}: was {before.get(key)!r}, now {now.get(key)!r}" for key in changed[:_MOST_SHOWN]]
    if changed == [DIRECTION_KEY]:
        was = "maximize" if before[DIRECTION_KEY] == "higher" else "minimize"
        lines = [f"direction: was {was}, so its trials were pruned and ranked to {was} {now[METRIC_KEY]}"]
    return "".join(f"\n  {line}" for line in lines)


optuna = import_extra("optuna", "tune")
sqlalchemy = import_extra("sqlalchemy", "tune")

DATABASE_ERRORS = (optuna.exceptions.StorageInternalError, sqlalchemy.exc.SQLAlchemyError)


class _JournalLock:
    """Optuna takes this before each append. Its own lock would outlive a killed process by 30 s."""

    def __init__(self, path: Path, lock: filelock.BaseFileLock) -> None:
        self._path, self._lock = path, lock

    def acquire(self) -> bool:
        self._lock.acquire()
        try:
            self._drop_torn_line()
        except BaseException:
            self._lock.release()
            raise
        return True

    def release(self) -> None:
        self._lock.release()

    def _drop_torn_line(self) -> None:
        """A full disk or a kill may cut the last line short. Appending to it would spoil the journal for good."""
        with open(self._path, "r+b") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
            if file.read() not in (b"", b"\n"):
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)


def _open_database(url: str, file: SweepFile) -> Any:
    options = {"connect_args": {"timeout": 60}} if url.startswith("sqlite") else {}
    try:
        return optuna.storages.RDBStorage(url, engine_kwargs=options)
    except Exception as error:
        # A driver's message may repeat the URL, password included.
        is_driver = isinstance(error, ImportError)
        cause = f"its driver is not installed: {error.__cause__ or error}" if is_driver else type(error).__name__
        shown = saving.without_credentials(url) if "://" in url else "this"
        if not file.storage:
            raise UserError(f"{shown} cannot be opened ({cause}). Restore it from a copy.") from None
        raise UserError(
            f"{file.path}: storage: {shown} cannot be opened ({cause}). Give the SQLAlchemy URL of a database"
            " that you can write to, such as postgresql://host/name."
        ) from None


def open_storage(file: SweepFile, folder: Path, lock: filelock.BaseFileLock) -> Any:
    """The file's `storage`, else the SQLite file that a sweep of format 1 began in, else the journal."""
    journal, database = folder / directory.JOURNAL, folder.resolve() / directory.DATABASE
    if file.storage:
        return _open_database(file.storage, file)
    if database.exists() and not journal.exists():
        return _open_database(sqlalchemy.URL.create("sqlite", database=str(database)).render_as_string(), file)
    backend = optuna.storages.journal.JournalFileBackend(str(journal), _JournalLock(journal, lock))
    try:
        return optuna.storages.JournalStorage(backend)
    except (ValueError, KeyError, TypeError, AssertionError) as error:
        raise UserError(f"{journal} is damaged ({type(error).__name__}). Restore it from a copy.") from None


Point = dict[str, Any]

_STATES = optuna.trial.TrialState
_MOST_RANDOM_TRIALS = 10
_TPE_DRAWS, _RANDOM_DRAWS = 5, 50


def _taken(file: SweepFile, trials: Sequence[Any]) -> set[tuple[Any, ...]]:
    return {_as_tuple(file, each.params) for each in trials if len(each.params) == len(file.space)}


def _as_tuple(file: SweepFile, point: Point) -> tuple[Any, ...]:
    return tuple(point[dimension.key] for dimension in file.space)


def is_exhausted(file: SweepFile, trials: Sequence[Any]) -> bool:
    """Whether the space is finite, and each of its points has a trial or is being given one."""
    being_drawn = sum(each.state == _STATES.RUNNING and len(each.params) < len(file.space) for each in trials)
    return len(_taken(file, trials)) + being_drawn >= sweep_file.size(file.space)


def _for_tpe(stored: Any) -> Any:
    """TPE skips failed trials, so their settings would look unexplored. It ranks last one pruned with no score."""
    if stored.state != _STATES.FAIL:
        return stored
    return optuna.trial.create_trial(state=_STATES.PRUNED, params=stored.params, distributions=stored.distributions)


def _draw(file: SweepFile, sampler: Any, direction: Any, history: Sequence[Any]) -> Point:
    # In a study of its own, since a stored trial cannot give its settings back.
    scratch = optuna.create_study(direction=direction, sampler=sampler)
    scratch.add_trials(history)
    trial = scratch.ask()
    for dimension in file.space:
        dimension.suggest(trial)
    return dict(trial.params)


def _candidates(file: SweepFile, direction: Any, others: Sequence[Any], number: int) -> Iterator[Point]:
    # Seeded for each trial: one seed for the study would draw the first trials again after a restart.
    seeds = ((file.seed * 1_000_003 + number + attempt * 2_654_435_761) % 2**32 for attempt in itertools.count())
    if file.sampler == "tpe":
        # Optuna's default of ten random trials would leave a short sweep nothing but those.
        at_random = min(_MOST_RANDOM_TRIALS, max(2, math.ceil(file.trials / 3)))
        history = [_for_tpe(each) for each in others]
        for seed in itertools.islice(seeds, _TPE_DRAWS):
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=at_random, constant_liar=True)
            yield _draw(file, sampler, direction, history)
    for seed in itertools.islice(seeds, _RANDOM_DRAWS):
        yield _draw(file, optuna.samplers.RandomSampler(seed), direction, ())
    if math.isfinite(size := sweep_file.size(file.space)):
        yield from (sweep_file.grid_point(file.space, place) for place in range(int(size)))


def next_point(file: SweepFile, direction: Any, others: Sequence[Any], number: int) -> Point:
    """The settings of trial `number`, as Optuna stores them. With one `task.seed`, a repeat would teach nothing."""
    if file.sampler == "grid":
        return sweep_file.grid_point(file.space, number)
    taken = _taken(file, others)
    for point in _candidates(file, direction, others, number):
        if _as_tuple(file, point) not in taken:
            break
    # A repeat only where two machines asked for the last point at once.
    return point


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
            self._storage = open_storage(plan.file, folder, self._lock)
            self._name = plan.file.study or (plan.file.path.stem if plan.file.storage else "sweep")
            self._study = self._open()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Around every read and write of the storage. It may be nested."""
        with self._lock:
            try:
                yield
            except DATABASE_ERRORS as error:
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
            sampler=optuna.samplers.RandomSampler(0),  # `next_point` draws the settings.
            pruner=pruner,
            load_if_exists=True,
        )
        now = definition_of(self._plan)
        other = "another `study` name" if self._plan.file.storage else "a new --model_dir"
        before = study.user_attrs.get("definition")
        if before is None:
            if study.get_trials(deepcopy=False):
                raise UserError(f"The study '{self._name}' has trials that official-ext did not run. Use {other}.")
            study.set_user_attr("definition", now)
        elif before != now and (lines := definition_changes(upgrade_definition(before), now)):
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
        if len(trials) < self._plan.file.trials and not is_exhausted(self._plan.file, trials):
            new = self._study.ask()
            new.set_user_attr("home", self._home)
            yield new

    def _settings(self, candidate: Any) -> dict[str, Any]:
        """Those that the trial was given before; the rest are drawn now."""
        file = self._plan.file
        if len(candidate.params) < len(file.space):
            others = [each for each in self._study.get_trials(deepcopy=False) if each.number != candidate.number]
            point = next_point(file, self._study.direction, others, candidate.number)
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
