"""What a run writes about itself when it starts, and what must be the same on a resume and on every rank."""

import dataclasses
import hashlib
import platform
from collections.abc import Sequence
from typing import Any

import numpy as np

from official_ext.common import __version__, environment, files
from official_ext.common.errors import UserError
from official_ext.config import ExperimentConfig, keys, loading, locations, saving
from official_ext.config.schema import HOLDOUT_KEYS
from official_ext.data import migrations, run_changes
from official_ext.data.checks import Findings
from official_ext.data.dataset import Dataset
from official_ext.data.examples import Examples, StreamedExamples
from official_ext.distribute.cluster import Cluster
from official_ext.kinds import dispatch as stored_kinds
from official_ext.tasks.base.interface import AnyTask
from official_ext.training.run_directory import HELD_OUT, SEEN, RunDirectory

_LIBRARIES = ("tensorflow", "tf-keras", "tf-models-official", "numpy", "pillow", "opencv-python-headless")
# These leave the weights as they would be. The length is checked apart.
_MAY_CHANGE = (
    "tracking.",
    "runtime.distribution_strategy",
    "runtime.workers",
    "runtime.parameter_servers",
    "runtime.stall_timeout_s",
    "runtime.max_restarts",
    "runtime.min_workers",
    "runtime.num_gpus",
    "runtime.run_eagerly",
    "task.data.cache_",
    "task.train_data.num_workers",
    "task.validation_data.global_batch_size",
    "task.validation_data.num_workers",
    "task.validation_data.stream",
    "trainer.checkpoint_interval",
    "trainer.continuous_eval_timeout",
    "trainer.epochs",
    "trainer.eval_tf_",
    "trainer.max_to_keep",
    "trainer.profile_steps",
    "trainer.steps_per_loop",
    "trainer.summary_interval",
    "trainer.train_steps",
    "trainer.train_tf_",
    "trainer.validation_interval",
)
# Our tasks' data may move, because its fingerprint is compared instead.
_DATA_LOCATIONS = (
    "task.annotation_file",
    "task.data.format.",
    "task.data.path",
    *(f"task.{split}_data.{key}" for split in ("train", "validation") for key in ("input_path", "tfds_data_dir")),
)


def _means_the_same(key: str, old: Any, new: Any) -> bool:
    if key in HOLDOUT_KEYS:
        return new is None or (new and old is None)
    return locations.is_same_place(key, old, new)


def check_same_settings(run: RunDirectory, config: ExperimentConfig, task: AnyTask) -> None:
    """Refuses to resume with settings that would alter the training."""
    stored = loading.build_config(config_files=[run.params])
    allowed = _MAY_CHANGE + (_DATA_LOCATIONS if task.checks_data else ())
    changes = {key: pair for key, pair in keys.differences(stored, config).items() if not key.startswith(allowed)}
    changes = {key: pair for key, pair in changes.items() if not _means_the_same(key, *pair)}
    if "experiment" in changes:
        changes = {"experiment": changes["experiment"]}
    if changes:
        lines = "".join(f"\n  {key}: was {old!r}, now {new!r}" for key, (old, new) in changes.items())
        raise UserError(
            f"{run} holds a run with other settings:{lines}\nPut them back to resume it, or choose a new"
            f" --model_dir (--init={run} starts that from this run's weights)."
        )


def _describe_data(task: AnyTask, dataset: Dataset, findings: Findings) -> dict[str, Any]:
    settings = task.task_config.data
    holdout = {"fraction": settings.holdout_fraction, "seed": settings.holdout_seed, "list": HELD_OUT}
    holdout["stratified"] = settings.holdout_stratify is not False
    return {
        **dataclasses.asdict(task.info),
        **stored_kinds.describe(task.label_kinds, task.output_kinds),
        "data_fingerprint": {
            name: dataset[name].summary.fingerprint for name in ("train", "validation") if name in dataset.splits
        },
        "data": {
            "layout": findings.layout,
            "splits": findings.as_dict()["splits"],
            "validation_origin": dataset.validation_origin,
            "holdout": holdout if dataset.validation_origin == "holdout" else None,
            "skipped_files": len(findings.problems),
            "files": findings.as_dict()["files"],
        },
    }


def new_metadata(
    config: ExperimentConfig, task: AnyTask, findings: Findings | None, imports: Sequence[str]
) -> dict[str, Any]:
    libraries = {name: environment.installed_version(name) for name in _LIBRARIES}
    return {
        "format_version": saving.FORMAT_VERSION,
        "experiment": config.experiment,
        "imports": list(imports),
        **(_describe_data(task, task.dataset, findings) if task.dataset and findings else {}),
        "train_steps": config.trainer.train_steps,
        "extensions": [],
        "versions": {"official-ext": __version__, "python": platform.python_version(), **libraries},
    }


def check_same_data(run: RunDirectory, metadata: dict[str, Any], dataset: Dataset) -> None:
    if changed := run_changes.changes(dataset, metadata, list(metadata["data_fingerprint"])):
        raise UserError(
            f"The data has changed since {run} began ({', '.join(changed)}). Put it back to resume, or choose a"
            f" new --model_dir (--init={run} starts that from this run's weights, and keeps its held-out share)."
        )
    # The metadata is written again in today's format, whose fingerprints also cover sidecar files.
    metadata["data_fingerprint"] = {name: dataset[name].summary.fingerprint for name in metadata["data_fingerprint"]}


def note_length(run: RunDirectory, metadata: dict[str, Any], total_steps: int, step: int) -> bool:
    """Records that a run is made longer, and returns whether it is. Refuses to make it shorter."""
    before = metadata["train_steps"]
    if total_steps < before:
        raise UserError(
            f"trainer.train_steps: {run} was set to run {before} steps, and cannot be shortened to {total_steps}."
            " Put the length back, or choose a new --model_dir."
        )
    if total_steps > before:
        metadata["extensions"].append({"at_step": step, "from_steps": before, "to_steps": total_steps})
        metadata["train_steps"] = total_steps
    return bool(total_steps > before)


def write(run: RunDirectory, params: str, metadata: dict[str, Any], dataset: Dataset | None) -> None:
    # First, because it proves the rest to be ours. A resumed run is stored in today's format, like its params.yaml.
    files.write_json(run.metadata, {**migrations.upgrade(metadata), "format_version": saving.FORMAT_VERSION})
    if dataset and metadata["data"]["holdout"]:
        files.write_text(run.path / HELD_OUT, "".join(f"{name}\n" for name in dataset["validation"].summary.names))
    if dataset and (not dataset.division.history.is_own or not (run.path / SEEN).exists()):
        with files.atomic_path(run.path / SEEN) as partial:
            partial.write_bytes(dataset.division.record_to_store().to_bytes())
    files.write_text(run.params, params)


_SAMPLED_EXAMPLES = 64
_MOST_NAMED = 8
# Each machine has its own, or only the chief uses them.
_MAY_DIFFER = (
    "tracking.",
    "runtime.max_restarts",
    "runtime.min_workers",
    "runtime.stall_timeout_s",
    "runtime.workers",
    "task.data.cache_",
    "task.distillation.teacher",
    "task.distillation.unlabelled",
    "task.init_checkpoint",
    "task.model.backbone.pretrained",
    "trainer.continuous_eval_timeout",
    "trainer.max_to_keep",
)
# Machines may keep the data in different places.
_LOCATIONS = (".path", "_path", "_dir", "_file")


def _sample_digest(examples: Examples) -> str:
    """Of a streamed split, whose fingerprint covers only its files' sizes."""
    summary = examples.summary
    digest = hashlib.sha256(repr((summary.identities, sorted(summary.class_counts.items()))).encode())
    for example in examples.sample(_SAMPLED_EXAMPLES):
        for _, value in sorted(example.items()):
            if not (array := np.asarray(value)).dtype.hasobject and array.dtype.kind not in "SU":
                digest.update(array.tobytes())
    return digest.hexdigest()


def what_shapes_training(config: ExperimentConfig, mode: str, dataset: Dataset | None) -> dict[str, Any]:
    """By the names that an error gives them. `dataset` is None for a task that reads its own data."""
    settings = {
        key: value
        for key, value in keys.flatten(config.as_dict()).items()
        if not key.startswith(_MAY_DIFFER) and not (isinstance(value, str | list | None) and key.endswith(_LOCATIONS))
    }
    facts: dict[str, Any] = {"--mode": mode, "the version of official-ext": __version__}
    if dataset is not None:
        splits = [dataset[name] for name in ("train", "validation") if name in dataset.splits]
        sample = [_sample_digest(split) for split in splits if isinstance(split, StreamedExamples)]
        facts["the data"] = [sample, dataset.classes, *(split.summary.fingerprint for split in splits)]
    return {**facts, **settings}


def require_agreement(cluster: Cluster, config: ExperimentConfig, mode: str, dataset: Dataset | None) -> None:
    """Each machine reads its own copy of the config and the data. Ranks that differed would hang, or train wrongly."""
    if cluster.size == 1:
        return
    chiefs, *others = cluster.gather(what_shapes_training(config, mode, dataset))
    for rank, theirs in enumerate(others, 1):
        differing = [name for name in {**chiefs, **theirs} if theirs.get(name) != chiefs.get(name)]
        if differing:
            # The data first: other data changes the settings that follow from its size.
            named = sorted(differing, key=lambda name: name != "the data")[:_MOST_NAMED]
            raise UserError(
                f"Rank {rank} differs from the chief in {', '.join(named)}."
                " Give every machine the same command and the same data."
            )
