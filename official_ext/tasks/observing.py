"""Hears each example of a validation as it is scored, for `eval --output` and `audit`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext.backbones import replay
from official_ext.backbones.base import POOLED, Backbone, coarsest
from official_ext.data.source import Example

EMBEDDINGS = "embeddings"


@dataclasses.dataclass(frozen=True)
class Observed:
    """One example of the split.

    Attributes:
        measures: What the task's `measure` gave.
        embedding: The backbone's vector for the image, if that was asked for and there is one.
    """

    index: int
    example: Example
    prediction: Example
    loss: float
    measures: dict[str, Any]
    embedding: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Observer:
    """`hear` gets the examples in the order of the batches, which is not that of their indices."""

    hear: Callable[[Observed], None]
    wants_embeddings: bool = False


@contextlib.contextmanager
def embedding(observer: Observer | None, model: tf_keras.Model) -> Iterator[dict[str, tf.Tensor]]:
    """Yields further logs for a step: once the block has called the model, the embeddings, if they are wanted."""
    logs: dict[str, tf.Tensor] = {}
    if not (observer and observer.wants_embeddings and isinstance(getattr(model, "backbone", None), Backbone)):
        yield logs
        return
    with replay.recording(model) as calls:
        yield logs
    if len(calls) == 1:
        (features,) = calls
        logs[EMBEDDINGS] = features[POOLED] if POOLED in features else tf.reduce_mean(coarsest(features), axis=[1, 2])


def embedding_of(step_logs: dict[str, Any], index: int) -> np.ndarray | None:
    """An observed validation runs on one device, so its logs have one replica's values."""
    if EMBEDDINGS not in step_logs:
        return None
    return np.array(np.asarray(step_logs[EMBEDDINGS][0])[np.asarray(step_logs["index"][0]) == index][0], np.float32)
