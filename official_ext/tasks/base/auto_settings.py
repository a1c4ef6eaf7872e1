"""The rules by which a run's input size, tiles, length and cached views follow from its data."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.config import ExperimentConfig, TaskConfig, auto, length
from official_ext.data.dataset import Dataset
from official_ext.data.examples import STREAM_SAMPLE, Examples, StreamedExamples, spread
from official_ext.data.source import BadFileError, Example
from official_ext.data.survey import Survey
from official_ext.kinds import tiler
from official_ext.kinds.tiler import Tiler

# Tiles gain too little on images that are shrunk less.
_LEAST_FACTOR = 1.5
# A class is too small if this share of its objects is. Fewer objects than this may be slips of the labelling.
_SHARE, _LEAST_OBJECTS = 0.25, 3
# Tiles are as large as leaves the small objects this many times the least span.
_HEADROOM = 2
_MOST_FOR_UNKNOWN_OBJECTS = 4
_MOST_NAMED = 3
_MOST_ASPECT = 4.0
# An input that is made smaller for the large objects may leave this share of the others too small.
_FEW = 0.05

Spans = tuple[np.ndarray, np.ndarray]


def with_sizes(examples: Examples) -> Iterator[tuple[Example, tuple[int, int]]]:
    """Every example, or a streamed split's sample, with its height and width before the cache shrank it."""
    sizes = zip(examples.summary.heights, examples.summary.widths, strict=True)
    for index in spread(len(examples), STREAM_SAMPLE if isinstance(examples, StreamedExamples) else len(examples)):
        try:
            example = examples.mapped(index)
        except BadFileError:  # Checking the data names it.
            continue
        yield example, next(sizes, example["image"].shape[:2])


def thicknesses(mask: np.ndarray) -> Spans:
    """The classes that have an outline, and the thickness of each: for a strip, twice its area over its outline."""
    across, down = mask[:, 1:] != mask[:, :-1], mask[1:] != mask[:-1]
    beside_edges = np.concatenate([mask[:, 1:][across], mask[:, :-1][across], mask[1:][down], mask[:-1][down]])
    outlines = np.bincount(beside_edges[beside_edges >= 0])
    classes = np.flatnonzero(outlines)
    return classes, 2 * np.bincount(mask[mask >= 0])[classes] / outlines[classes]


def _of_mask(example: Example, size: Sequence[int]) -> Spans:
    classes, spans = thicknesses(example["mask"])
    return classes, spans * math.sqrt(math.prod(size) / example["mask"].size)


def _of_boxes(example: Example, size: Sequence[int]) -> Spans:
    """The square root of a box's area; for a thin one, twice its shorter side."""
    sides = (example["boxes"][:, 2:] - example["boxes"][:, :2]) * size
    is_object = ~example["is_crowd"].astype(bool) & (sides > 0).all(axis=1)
    return example["classes"][is_object], np.minimum(np.sqrt(sides.prod(axis=1)), 2 * sides.min(axis=1))[is_object]


class _Rule(NamedTuple):
    """How a kind's objects are measured, the input pixels that they need, and whether its images keep their shape."""

    spans: Callable[[Example, Sequence[int]], Spans]
    least_span: float
    letterbox: bool


# A box needs a cell of the finest level. A spot's thickness is half its width.
_RULES = {kinds.Boxes: _Rule(_of_boxes, 8, True), kinds.Mask: _Rule(_of_mask, 3, False)}


class SmallClass(NamedTuple):
    """A quarter of its objects span at most `shrunk` pixels of the input, and `whole` of their images."""

    name: str
    shrunk: float
    whole: float


@dataclasses.dataclass(frozen=True)
class Downscale:
    """How far the training images, or their tiles, are shrunk to the model's input, and which objects that loses."""

    dataset: Dataset
    label_kinds: kinds.Declared
    input_size: tuple[int, int]
    tiler: Tiler | None
    given_classes: Sequence[str]

    @property
    def _rule(self) -> _Rule | None:
        own = self.label_kinds or ()
        return next((rule for kind, rule in _RULES.items() if any(isinstance(each, kind) for each in own)), None)

    def _factors(self, letterbox: bool, sizes: np.ndarray) -> np.ndarray:
        """How many times each of the images [n, 2], or its tiles, are shrunk to the input."""
        ratios = (np.minimum(sizes, self.tiler.shape) if self.tiler else sizes) / np.array(self.input_size)
        return np.asarray(ratios.max(axis=1) if letterbox else np.sqrt(ratios.prod(axis=1)))

    @property
    def _image_sizes(self) -> np.ndarray:
        summary = self.dataset["train"].summary
        return np.array([summary.heights, summary.widths], float).T

    def small_classes(self, least_objects: int = _LEAST_OBJECTS) -> list[SmallClass]:
        """Over the whole training split, which this decodes. The smallest comes first."""
        rule = self._rule
        if not rule or not (self._factors(rule.letterbox, self._image_sizes) >= _LEAST_FACTOR).any():
            return []
        found = [(*rule.spans(example, size), size) for example, size in with_sizes(self.dataset["train"])]
        classes, spans = (np.concatenate([each[column] for each in found]) for column in (0, 1))
        factors = self._factors(rule.letterbox, np.array([size for *_, size in found], float))
        factors = factors.repeat([len(each[0]) for each in found])
        is_lost = (spans / factors < rule.least_span) & (factors >= _LEAST_FACTOR)
        names, small = self.dataset.source.classes or self.given_classes, []
        for label in np.unique(classes[is_lost]).tolist():
            own = classes == label
            if np.count_nonzero(is_lost & own) >= max(_SHARE * np.count_nonzero(own), least_objects):
                shrunk = float(np.quantile((spans / factors)[own], _SHARE, method="lower"))
                name = names[label] if label < len(names) else str(label)
                small.append(SmallClass(name, shrunk, float(np.median(spans[is_lost & own]))))
        return sorted(small, key=lambda each: each.shrunk)

    def needs_whole_masks(self) -> bool:
        """Whether the masks, which the cache has shrunk, hint at things too thin to be measured there."""
        rule, examples = self._rule, self.dataset["train"]
        if rule is not _RULES[kinds.Mask] or not (self._factors(False, self._image_sizes) >= _LEAST_FACTOR).any():
            return False
        unseen = set(examples.summary.class_counts)
        for example, _ in with_sizes(examples):
            if not (unseen := unseen - kinds.Mask().count(example).keys()):
                return bool(self.small_classes(least_objects=1))
        return True

    def describe(self, small: Sequence[SmallClass]) -> str:
        named = ", ".join(f"{each.shrunk:.1f} pixels or fewer for '{each.name}'" for each in small[:_MOST_NAMED])
        rest = f", and {len(small) - _MOST_NAMED} more classes" * (len(small) > _MOST_NAMED)
        size = "{} x {}".format(*self.input_size)
        return f"the input of {size} leaves a quarter of a class's objects shrunk to {named}{rest}"

    def tile_size(self, small: Sequence[SmallClass]) -> int:
        """The largest tile that shows those classes well. One smaller than the input would add no detail."""
        rule = self._rule
        assert rule
        factor = max(min(each.whole for each in small) / (_HEADROOM * rule.least_span), 1)
        return min(max(round(factor * max(self.input_size)), tiler.LEAST_SIZE), tiler.MOST_SIZE)

    def warnings(self) -> list[str]:
        """For a run whose input size or tiles were given, so that it could not choose them."""
        if small := self.small_classes():
            fix = f"Pass --tile_size={self.tile_size(small)} to train and predict on tiles that show them."
            return [f"Small objects are lost: {self.describe(small)}. {fix}"]
        if self._rule or not len(sizes := self._image_sizes):
            return []
        # Large images may be the fewer.
        if (
            factor := float(np.quantile(self._factors(False, sizes), 0.75, method="lower"))
        ) < _MOST_FOR_UNKNOWN_OBJECTS:
            return []
        return [
            f"A quarter of the images or more are shrunk at least {factor:.1f} times to the model's input, so small"
            " objects are lost. Pass --tile_size=512, or another size, to train and predict on tiles at full"
            " resolution."
        ]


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
        side, reason = limits.min_side, "and the size is task.auto.min_side"
    elif side >= limits.max_side:
        side, reason = limits.max_side, "and the size is task.auto.max_side"
    if objects and limits.large_object_side:
        # The neck measures an object, and it sees only so far.
        least, large = np.maximum(np.quantile(objects, [_FEW, 0.75]), 1e-6).tolist()
        if (fitting := max(limits.large_object_side / large, limits.object_side / least, limits.min_side / 2)) < side:
            return fitting, f"and large objects span {large:.0%} of one"
    return side, reason


def input_size(
    task: TaskConfig, survey: Survey, object_sizes: Callable[[Example], Iterable[float]], needs: Needs = _USUAL
) -> Chosen:
    """The shape that stretches or pads the images least, with no more detail than they and their objects have."""
    if task.tile_size:
        return Chosen(
            auto.input_size_for_tiles(task), f"the nearest size to the tiles' {task.tile_size} that the model takes"
        )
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
    reason = f"{count} {unit}s, {batch} at a time"
    # A teacher's features and outputs keep a backbone that learns from overfitting a longer run.
    if task.distillation.teacher and not task.freeze_backbone:
        steps, reason = math.ceil(steps * task.distillation.length), f"{reason}, with a teacher"
    return Chosen(steps, f"{round(steps * batch / count, 1):g} passes over {reason}")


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


class _Trial(Protocol):
    """A task, as far as trying out settings needs one: each change of size builds another."""

    def __init__(self, params: Any) -> None: ...
    @property
    def task_config(self) -> Any: ...
    @property
    def survey(self) -> Survey: ...
    @property
    def downscale(self) -> Downscale | None: ...
    def object_sizes(self, example: Example) -> Iterable[float]: ...


_T = TypeVar("_T", bound=_Trial)


def _with(task: _T, config: ExperimentConfig, chosen: dict[str, Chosen]) -> tuple[_T, ExperimentConfig]:
    """The task and the config once those keys are settled."""
    rest = [key for key in config.task.auto.keys if key not in chosen]
    config = length.with_settings(config, {**{key: each.value for key, each in chosen.items()}, auto.KEYS: rest})
    is_same = (task.task_config.model.input_size, task.task_config.tile_size) == (
        config.task.model.input_size,
        config.task.tile_size,
    )
    return task if is_same else type(task)(config.task), config


def _tile_size(task: _Trial, config: ExperimentConfig) -> Chosen:
    if config.task.tile_size:  # An experiment that builds on ours has set it.
        return Chosen(config.task.tile_size, "")
    if task.downscale and task.downscale.needs_whole_masks():
        task = _with(task, config, {auto.TILE_SIZE: Chosen(tiler.MOST_SIZE, "")})[0]  # With tiles, none is shrunk.
    if not ((downscale := task.downscale) and (small := downscale.small_classes())):
        return Chosen(None, "")
    return Chosen(downscale.tile_size(small), f"without tiles, {downscale.describe(small)}")


def for_task(task: _T, config: ExperimentConfig, needs: Needs = _USUAL) -> tuple[dict[str, Chosen], _T]:
    """`standard`, and tiles where a class needs them; and a task that reads the data as the run will."""
    wanted = auto.pending(config).keys()
    has_standard_keys = wanted & {auto.INPUT_SIZE, auto.STEPS, auto.VIEWS}
    chosen = standard(config, task.survey, task.object_sizes, needs) if has_standard_keys else {}
    if not wanted & {auto.TILE_SIZE, *auto.FROM_BOXES}:
        return chosen, task
    sized, rest = _with(task, config, {key: each for key, each in chosen.items() if key == auto.INPUT_SIZE})
    if auto.TILE_SIZE in wanted:
        chosen[auto.TILE_SIZE] = size = _tile_size(sized, rest)
        if size.value and auto.INPUT_SIZE in chosen and config.task.auto.large_object_side:
            usual = length.with_settings(config, {auto.LARGE_OBJECT_SIDE: None})
            if input_size(usual.task, task.survey, task.object_sizes, needs).value != chosen[auto.INPUT_SIZE].value:
                return for_task(task, usual, needs)  # The sample missed a small class, which needs the usual size.
        if size.value:  # The length and the views then follow the number of tiles.
            sized, rest = _with(sized, rest, {auto.TILE_SIZE: size})
            chosen |= standard(rest, sized.survey, sized.object_sizes, needs)
    return chosen, sized
