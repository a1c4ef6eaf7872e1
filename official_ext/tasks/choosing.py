"""The rules by which a run's input size, tiles, length and cached views follow from its data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from official_ext.common.errors import UserError
from official_ext.config import ExperimentConfig, TaskConfig, auto, length, tiles
from official_ext.data.source import Example
from official_ext.data.survey import Survey
from official_ext.kinds import tiler
from official_ext.tasks import shrinking

if TYPE_CHECKING:
    from official_ext.tasks.base import Task

_MOST_ASPECT = 4.0


class Chosen(NamedTuple):
    """A key's value, and the reason to show for it. A value that is the usual one needs none."""

    value: Any
    reason: str


class Needs(NamedTuple):
    """How a task's input differs from most.

    Attributes:
        letterbox: Whether images keep their shape, and are padded.
        views: Detail gives way, down to the least side, until the budget has room for this many views.
    """

    letterbox: bool = False
    views: int = 2


_USUAL = Needs()


def _wanted_side(task: TaskConfig, survey: Survey, objects: list[float], views: int) -> tuple[float, str]:
    """The smallest of the sides that the images, the objects and the budget each call for, and why."""
    limits = task.auto
    sides = [(float(np.median(np.sqrt(np.prod(survey.sizes, axis=1)))), "which sets the size")]
    if objects:
        small = max(float(np.quantile(objects, 0.25)), 1e-6)
        sides.append((limits.object_side / small, f"and small objects span {small:.1%} of one"))
    if task.freeze_backbone:
        affordable = math.sqrt(limits.megapixels * 1e6 / (survey.rough_count * min(views, limits.max_views)))
        sides.append((affordable, f"but there are {survey.count} of them for task.auto.megapixels"))
    side, reason = min(sides)
    if side <= limits.min_side:
        return limits.min_side, "and the size is task.auto.min_side"
    return (limits.max_side, "and the size is task.auto.max_side") if side >= limits.max_side else (side, reason)


def input_size(
    task: TaskConfig, survey: Survey, object_sizes: Callable[[Example], Iterable[float]], needs: Needs = _USUAL
) -> Chosen:
    """The shape that stretches or pads the images least, with no more detail than they and their objects have."""
    if task.tile_size:
        return Chosen(tiles.input_size(task), f"the nearest size to the tiles' {task.tile_size} that the model takes")
    shares = [
        size / math.sqrt(math.prod(example["image"].shape[:2]))
        for example in survey.examples
        for size in object_sizes(example)
    ]
    side, reason = _wanted_side(task, survey, shares, needs.views)
    heights, widths = np.array(survey.sizes, float).T
    logs = np.log(widths / heights)
    # A letterbox shrinks the images least at their median shape. Two quantiles, so that an even mix gives a square.
    aspect = np.exp((np.quantile(logs, [0.4, 0.6]) if needs.letterbox else logs).mean()).clip(
        1 / _MOST_ASPECT, _MOST_ASPECT
    )
    unit = task.auto.side_multiple
    size = [max(1, round(side * factor / unit)) * unit for factor in (aspect**-0.5, aspect**0.5)]
    return Chosen(size, f"the median image is {np.median(heights):.0f} high and {np.median(widths):.0f} wide, {reason}")


def train_steps(task: TaskConfig, count: int, unit: str = "image") -> Chosen:
    limits, batch = task.auto, task.train_data.global_batch_size
    steps = min(max(math.ceil(limits.epochs * count / batch), limits.min_steps), limits.max_steps)
    return Chosen(steps, f"{round(steps * batch / count, 1):g} passes over {count} {unit}s, {batch} at a time")


def views(task: TaskConfig, count: int, size: list[int], draws: float) -> Chosen:
    """`draws` is the number of examples that the whole run takes."""
    if not task.freeze_backbone:
        return Chosen(0, "the backbone is tuned")
    if draws < count:
        return Chosen(0, "the run is shorter than one pass")
    each = count * size[0] * size[1] / 1e6
    number = min(max(round(task.auto.megapixels / each), 1), task.auto.max_views, int(draws // count))
    return Chosen(number, f"one view of every image is {each:.3g} megapixels")


def standard(
    config: ExperimentConfig, survey: Survey, object_sizes: Callable[[Example], Iterable[float]], needs: Needs = _USUAL
) -> dict[str, Chosen]:
    """Those of the three keys that `task.auto.keys` lists. Each follows the ones before, be they chosen or given."""
    task, wanted, chosen = config.task, auto.pending(config), {}
    for least, most in (("min_side", "max_side"), ("min_steps", "max_steps")):
        if getattr(task.auto, least) > getattr(task.auto, most):
            raise UserError(f"task.auto.{least}: is above task.auto.{most}. Change one of them.")
    if not survey.examples:  # Checking the data says why.
        return {key: Chosen(value, "no image could be read") for key, value in wanted.items()}
    if auto.INPUT_SIZE in wanted:
        chosen[auto.INPUT_SIZE] = input_size(task, survey, object_sizes, needs)
    if auto.STEPS in wanted:
        chosen[auto.STEPS] = train_steps(task, survey.count, survey.unit)
    if auto.VIEWS in wanted:
        size = chosen[auto.INPUT_SIZE].value if auto.INPUT_SIZE in chosen else task.model.input_size
        steps = chosen[auto.STEPS].value if auto.STEPS in chosen else config.trainer.train_steps
        draws = steps * task.train_data.global_batch_size if steps else (config.trainer.epochs or 0) * survey.count
        chosen[auto.VIEWS] = views(task, survey.count, size, draws)
    return chosen


def _with(task: Task, config: ExperimentConfig, chosen: dict[str, Chosen]) -> tuple[Task, ExperimentConfig]:
    """The task and the config once those keys are settled."""
    rest = [key for key in config.task.auto.keys if key not in chosen]
    config = length.with_settings(config, {**{key: each.value for key, each in chosen.items()}, auto.KEYS: rest})
    is_same = (task.task_config.model.input_size, task.task_config.tile_size) == (
        config.task.model.input_size,
        config.task.tile_size,
    )
    return task if is_same else type(task)(config.task), config


def _tile_size(task: Task, config: ExperimentConfig) -> Chosen:
    if config.task.tile_size:  # An experiment that builds on ours has set it.
        return Chosen(config.task.tile_size, "")
    if shrinking.can_tile(task) and shrinking.needs_whole_masks(task):
        task = _with(task, config, {auto.TILE_SIZE: Chosen(tiler.MOST_SIZE, "")})[0]  # With tiles, none is shrunk.
    if not (shrinking.can_tile(task) and (small := shrinking.small_classes(task))):
        return Chosen(None, "")
    return Chosen(shrinking.tile_size(task, small), f"without tiles, {shrinking.describe(task, small)}")


def for_task(task: Task, config: ExperimentConfig, needs: Needs = _USUAL) -> tuple[dict[str, Chosen], Task]:
    """`standard`, and tiles where a class needs them; and a task that reads the data as the run will."""
    wanted = auto.pending(config).keys()
    has_standard_keys = wanted & {auto.INPUT_SIZE, auto.STEPS, auto.VIEWS}
    chosen = standard(config, task.survey, task.object_sizes, needs) if has_standard_keys else {}
    if not wanted & {auto.TILE_SIZE, *auto.FROM_BOXES}:
        return chosen, task
    task, config = _with(task, config, {key: each for key, each in chosen.items() if key == auto.INPUT_SIZE})
    if auto.TILE_SIZE in wanted:
        chosen[auto.TILE_SIZE] = size = _tile_size(task, config)
        if size.value:  # The length and the views then follow the number of tiles.
            task, config = _with(task, config, {auto.TILE_SIZE: size})
            chosen |= standard(config, task.survey, task.object_sizes, needs)
    return chosen, task
