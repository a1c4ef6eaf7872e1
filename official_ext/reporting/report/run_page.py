"""The report of one run."""

import statistics
from collections.abc import Callable
from typing import Any

import tf_keras
from official.core import base_task

from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import keys, loading
from official_ext.data import run_changes
from official_ext.data.dataset import Dataset
from official_ext.data.examples import Examples
from official_ext.reporting import console, samples
from official_ext.reporting.report import blocks, gallery, page
from official_ext.reporting.report.history import History
from official_ext.reporting.report.sections import (
    class_table,
    confusion_section,
    precision_recall_chart,
    run_curves,
    section,
)
from official_ext.tasks.base.interface import AnyTask
from official_ext.tasks.garden import adapt
from official_ext.training.checkpoints import Checkpoints


def _changed_settings(history: History) -> list[tuple[str, Any, Any]] | None:
    """(key, value, default) where they differ; None if the experiment is not registered here."""
    if history.experiment not in loading.registered_experiments():
        return None
    defaults = keys.flatten(loading.default_config(history.experiment).as_dict())
    pairs = [(key, value, defaults.get(key)) for key, value in history.settings.items() if key not in history.derived]
    return [(key, value, default) for key, value, default in pairs if value != default]


def _restore(history: History, model: tf_keras.Model) -> None:
    """Puts the weights that the report is about into `model`."""
    checkpoints = Checkpoints(history.run.best if history.best else history.run.path)
    checkpoints.restore_scored(model, (history.best or history.last)["step"])


def _unchanged(history: History, dataset: Dataset | None, split: str) -> Examples:
    assert dataset is not None
    if run_changes.changes(dataset, history.metadata, [split]):
        raise UserError(f"The data's {split} split has changed since the run.")
    return dataset[split]


def _from_model(history: History, task: AnyTask, model: tf_keras.Model, weights_step: int | None) -> dict[str, Any]:
    """The sections that need the model or the data. One that fails becomes a note, and costs no other."""

    def predictions() -> dict[str, Any]:
        examples = _unchanged(history, task.dataset, "validation")
        if weights_step != (history.best or history.last)["step"]:
            _restore(history, model)
        return gallery.predictions(
            samples.at_threshold(task, history.scores), model, examples, history.details.get("worst_examples", ())
        )

    def batch() -> list[gallery.Panel]:
        _unchanged(history, task.dataset, "train")
        return gallery.first_batch(task, history.metadata["train_steps"])

    makers: dict[str, Callable[[], Any]] = {"diagram": lambda: blocks.describe(task, model)}
    if task.checks_data:
        makers |= {"predictions": predictions, "batch": batch} if history.best or history.last else {"batch": batch}
    sections, causes = {}, dict[str, list[str]]()
    for name, make in makers.items():
        try:
            sections[name] = make()
        except Exception as error:
            log.debug("The report's %s failed.", name, exc_info=True)
            causes.setdefault(str(error) if isinstance(error, UserError) else repr(error)[:300], []).append(name)
    titles = {"diagram": "model's diagram", "predictions": "predictions", "batch": "training batch"}
    notes = [
        f"Left out: the {' and the '.join(map(titles.__getitem__, names))}. {why}" for why, names in causes.items()
    ]
    for note in notes:
        log.warning("The report is not whole. %s", note)
    return {**sections, "notes": notes}


def render(
    history: History,
    task: base_task.Task | None = None,
    model: tf_keras.Model | None = None,
    weights_step: int | None = None,
    note: str = "",
) -> str:
    """The page. Without `task` and `model` it has no pictures and no diagram, and `note` may say why.

    Args:
        weights_step: The step whose weights `model` has. If the report needs others, they are restored into it.
    """
    sections: dict[str, Any] = {"diagram": None, "predictions": None, "batch": None, "notes": [note] if note else []}
    if task is not None and model is not None:
        sections.update(_from_model(history, adapt(task), model, weights_step))
    speeds = [speed for _, speed in history.points("train", "images_per_second") if speed]
    losses = history.points("train", "training_loss")
    return page.render(
        "run",
        run=history,
        scores=history.overall_scores(),
        interval_note=console.interval_note(history.evaluation),
        caveats=console.notes(history.evaluation),
        speed=statistics.median(speeds) if speeds else None,
        last_loss=losses[-1][1] if losses else None,
        curves=run_curves(history),
        class_table=class_table(history),
        confusion=confusion_section(history),
        precision_recall=precision_recall_chart(history),
        threshold=section(history),
        changed=_changed_settings(history),
        params=history.run.params.read_text(encoding="utf-8"),
        **sections,
    )
