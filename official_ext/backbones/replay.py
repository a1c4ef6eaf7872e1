"""Runs a model with its backbone's features given, or records them and its other inner maps."""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from official_ext.common import environment
from official_ext.data.cache.features import PREFIX

Features = dict[str, tf.Tensor]
# Given the function that runs the backbone, it returns the features to use.
Interceptor = Callable[[Callable[[], Features]], Features]

_active: contextvars.ContextVar[tuple[Any, Interceptor] | None] = contextvars.ContextVar("replay", default=None)

BACKBONE, NECK = "backbone", "neck"
Kept = dict[str, list[tf.Tensor]]
_kept: contextvars.ContextVar[Kept | None] = contextvars.ContextVar("kept", default=None)


@tf.autograph.experimental.do_not_convert
def keep(part: str, maps: Iterable[tf.Tensor]) -> None:
    if (kept := _kept.get()) is not None:
        kept[part] = list(maps)


def keeping() -> contextlib.AbstractContextManager[Kept]:
    """Yields a dictionary that has, by part, the maps of the latest call of a model."""
    return environment.holding(_kept, Kept())


@tf.autograph.experimental.do_not_convert
def features_of(backbone: Any, compute: Callable[[], Features]) -> Features:
    active = _active.get()
    return active[1](compute) if active and active[0] is backbone else compute()


@contextlib.contextmanager
def recording(model: Any) -> Iterator[list[Features]]:
    """Yields a list that gains the backbone's own outputs, before any resampling, at each of its calls."""
    calls: list[Features] = []

    def record(compute: Callable[[], Features]) -> Features:
        calls.append(compute())
        return calls[-1]

    with environment.holding(_active, (model.backbone, record)):
        yield calls


def replaying(model: Any, labels: Any) -> contextlib.AbstractContextManager[Any]:
    """In this block the model's backbone returns the cached features among a batch's labels, if there are any."""
    names = [name for name in labels if name.startswith(PREFIX)] if isinstance(labels, Mapping) else []
    if not names:
        return contextlib.nullcontext()
    backbone = model.backbone

    def replay(_: Callable[[], Features]) -> Features:
        given = {name.removeprefix(PREFIX): tf.cast(labels[name], backbone.compute_dtype) for name in names}
        batch = labels[names[0]].shape[0] or tf.shape(labels[names[0]])[0]
        # The others were not stored because nothing depends on them.
        return {
            name: given[name] if name in given else tf.zeros([batch, *own.size, own.channels], backbone.compute_dtype)
            for name, own in backbone.own_shapes.items()
        }

    return environment.holding(_active, (backbone, replay))
