"""Checks that every process of a job is about to train the same thing."""

import hashlib
from typing import Any

import numpy as np

import official_ext
from official_ext.common.errors import UserError
from official_ext.config import ExperimentConfig, keys
from official_ext.data.dataset import Dataset
from official_ext.data.examples import Examples, StreamedExamples
from official_ext.distribute.cluster import Cluster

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
    facts: dict[str, Any] = {"--mode": mode, "the version of official-ext": official_ext.__version__}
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
