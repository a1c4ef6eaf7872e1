"""Turns a device that runs out of memory into the settings that halve the need."""

import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf

from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig

# By text: a full disk has the allocator's error class too, and cuDNN and XLA raise theirs under other classes.
_OUT_OF_MEMORY = re.compile(r"OOM when allocating|out.of.memory|failed to allocate memory", re.IGNORECASE)
_SMALLER_MODEL = "Lower task.model.input_size, or choose a smaller model."


@contextlib.contextmanager
def _advice(doing: str, fix: str) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        if not _OUT_OF_MEMORY.search(error.message):
            raise
        log.debug("The cause:", exc_info=True)
        raise UserError(f"The device ran out of memory {doing}. {fix}") from error


def advice_for_training(
    config: ExperimentConfig, replicas: int, can_accumulate: bool = True
) -> contextlib.AbstractContextManager[None]:
    size, parts = config.task.train_data.global_batch_size, config.trainer.gradient_accumulation_steps
    at_once = size // (replicas * parts)
    doing = f"in a training step, with {at_once} image{'s' * (at_once > 1)} at a time"
    if at_once < 2:
        return _advice(doing, _SMALLER_MODEL)
    fixes = [f"task.train_data.global_batch_size={at_once // 2 * replicas * parts}"]
    if can_accumulate:
        share = size // replicas
        more = next(count for count in range(2 * parts, share + 1) if share % count == 0)
        fixes.insert(0, f"trainer.gradient_accumulation_steps={more}, which keeps the batch of {size}")
    return _advice(doing, f"To halve the need, set {', or '.join(fixes)}.")


def advice_for_scoring(config: ExperimentConfig) -> contextlib.AbstractContextManager[None]:
    size = config.task.validation_data.global_batch_size
    fix = f"To halve the need, set task.validation_data.global_batch_size={size // 2}; the scores stay the same."
    return _advice(f"in validation, at a batch of {size}", fix if size > 1 else _SMALLER_MODEL)
