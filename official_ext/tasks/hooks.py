"""How a subclass's own methods are told from the inherited ones."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from official_ext.data.pipeline import Pipeline


class PipelineMethod:
    """A task's method that is its example pipeline's own, until a subclass replaces it.

    So `task.augment` pickles without the task, and without TensorFlow, wherever it can.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, task: Any, owner: type | None = None) -> Callable[..., Any]:
        name = self._name
        if task is None:  # As in `SegmentationTask.augment(self, example, draw)`.
            with_signature = functools.wraps(getattr(Pipeline, name))
            return with_signature(lambda self, *args, **kwargs: getattr(self.example_pipeline, name)(*args, **kwargs))
        method: Callable[..., Any] = getattr(task.example_pipeline, name)
        return method


def withdraw_claims(task_class: type, claims: Mapping[str, str]) -> None:
    """Sets to False each flag whose method was replaced after the flag was last declared. `claims` is by flag."""
    for flag, method in claims.items():
        nearest = next(vars(each) for each in task_class.__mro__ if vars(each).keys() & {flag, method})
        if flag not in nearest:
            setattr(task_class, flag, False)
