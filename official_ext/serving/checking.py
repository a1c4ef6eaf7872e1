"""Runs a written export in its own runtime, and measures how far its outputs are from the evaluated model's."""

import contextlib
import dataclasses
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from official_ext.common import logs
from official_ext.common.errors import ReportedError
from official_ext.data.source import Example
from official_ext.evaluation import metric_direction
from official_ext.evaluation.metric_accumulator import MetricAccumulator
from official_ext.kinds import Arrays, Comparison, Declared, dispatch
from official_ext.kinds.tiler import Tiler
from official_ext.serving.formats import Graph, Runtime
from official_ext.tasks.base.interface import AnyTask
from official_ext.tasks.base.predictions import first_of
from official_ext.training.early_stopping import Scoreboard
from official_ext.training.evaluator import Evaluation
from official_ext.training.trained import Trained

FLOAT_EXAMPLES = 32
QUANTIZED_EXAMPLES = 1000
_MOST_VALUES_IN_A_BATCH = 1 << 24
_CORNER = 512
_TIMED_EXAMPLES = 9
_GENERATED_SIZES = ((64, 64), (97, 150), (600, 331))


class Agreement(Comparison):
    """Gathers the differences, one image at a time. `kinds` are the task's `output_kinds`.

    Attributes:
        faults: Differences that no rounding or quantisation explains.
    """

    def __init__(self, quantized: bool = False, kinds: Declared = None) -> None:
        super().__init__(quantized)
        self._kinds = kinds
        self.faults: list[str] = []

    def add(self, expected: Arrays, found: Arrays, size: tuple[int, ...]) -> None:
        """Compares the outputs for one image of `size` (height, width)."""
        shapes = [{name: np.shape(value) for name, value in each.items()} for each in (expected, found)]
        if shapes[0] != shapes[1]:
            self.faults.append(f"its outputs are {shapes[1]}, not {shapes[0]}")
            return
        done: set[str] = set()
        for kind in dispatch.to_compare(expected, self._kinds):
            done.update(kind.compare(self, expected, found, size))
        for name, value in expected.items():
            if value.dtype.kind == "f" and (np.isfinite(value) != np.isfinite(found[name])).any():
                self.faults.append(f"{name} is not finite where the model's is, or the reverse")
            elif name not in done:
                self.add_output(name, expected, found)


class ExportCheckError(ReportedError):
    """An export does not give what the evaluated model gives."""


@dataclasses.dataclass(frozen=True)
class Check:
    """How an export compared with the evaluated model.

    Attributes:
        inputs: `validation`, or `generated` where the run's data is gone.
        max_difference: The largest difference of each float output.
        equal_share: The share of each integer output's values, or of the detections, that are the same.
        score: A `metric` on the examples: `evaluated`, `exported` and their `change`. It is the run's main one
            or, where served outputs cannot give that (a loss), the task's. None where there is no such score.
        latency_ms: For int8, an image's time in the `float` and the `quantized` model, on this machine.
    """

    runtime: str
    inputs: str
    num_examples: int
    max_difference: dict[str, float]
    equal_share: dict[str, float]
    score: dict[str, Any] | None
    latency_ms: dict[str, float] | None = None

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def describe(self) -> list[str]:
        kind = "validation examples" if self.inputs == "validation" else "generated inputs"
        lines = [f"Checked in {self.runtime} against the evaluated model, on {self.num_examples} {kind}:"]
        lines += [f"  {name}: differs by at most {value:.2g}" for name, value in self.max_difference.items()]
        lines += [f"  {name}: {share:.3%} the same" for name, share in self.equal_share.items()]
        if self.score:
            lines.append(
                "  {metric}: {evaluated:.4f} evaluated, {exported:.4f} exported ({change:+.4f})".format(**self.score)
            )
        if self.latency_ms:
            before, after = self.latency_ms["float"], self.latency_ms["quantized"]
            speed = f"{before / after:.2f} times as fast" if after < before else "no faster on this machine"
            lines.append(f"  latency: {before:.1f} ms in float, {after:.1f} ms quantised ({speed})")
        return lines


class _Comparison:
    def __init__(self, runtime: Runtime, quantized: bool, kinds: Declared) -> None:
        self._runtime, self.agreement, self.count = runtime, Agreement(quantized, kinds), 0
        self._largest_values: dict[str, float] = {}

    def _last_of(self, *images: np.ndarray) -> Example:
        return {name: value[-1] for name, value in self._runtime(np.stack(images)).items()}

    def add(self, image: np.ndarray, expected: Example) -> Example:
        """Returns the export's outputs. The first image goes in a batch, after its mirror image."""
        in_a_batch = not self.count and image.ndim > 0
        if in_a_batch and image.ndim == 3 and image.size > _MOST_VALUES_IN_A_BATCH and image.dtype == np.uint8:
            # Two large photographs would take gigabytes. A corner shows as well whether a batch's images mix.
            corner, in_a_batch = image[:_CORNER, :_CORNER], False
            self.agreement.add(self._last_of(corner), self._last_of(corner[::-1], corner), corner.shape[:2])
        found = self._last_of(image[::-1], image) if in_a_batch else self._last_of(image)
        self.agreement.add(expected, found, image.shape[:2])
        self.count += 1
        for name in self.agreement.max_difference.keys() & expected.keys():
            largest = np.abs(expected[name]).max(initial=1, where=np.isfinite(expected[name]))
            self._largest_values[name] = max(self._largest_values.get(name, 1), float(largest))
        return found

    def add_in_tiles(self, image: np.ndarray, tiler: Tiler, reference: Callable[[np.ndarray], Example]) -> Example:
        """Compares tile by tile, and returns the export's outputs as `predict` merges them."""

        def run(tiles: list[np.ndarray]) -> Iterator[Example]:
            for tile in tiles:
                found = self.add(tile, expected := reference(tile))
                yield expected if self.agreement.faults else found  # Faulty outputs may not merge.

        count, merged = self.count, tiler.predict(image, run)
        self.count = count + 1
        return merged

    def changes_beyond(self, share: float) -> list[str]:
        """For a quantised model with no score: the share of its decisions that changed, or else of its floats."""
        changes = {name: 1 - equal for name, equal in self.agreement.equal_share.items()} or {
            name: self.agreement.max_difference[name] / largest for name, largest in self._largest_values.items()
        }
        return [
            f"there is no score to compare, and {name} changes by {change:.2%}, more than --max_score_drop={share:g}"
            for name, change in changes.items()
            if change > share
        ]


def _images_for(task: AnyTask, limit: int) -> int:
    """As many images as make about `limit` inputs of the model."""
    if not (task.tiler and task.dataset):
        return limit
    return math.ceil(limit * len(task.dataset["validation"]) / len(task.fed_examples("validation")))


def _on_validation(trained: Trained, comparison: _Comparison, limit: int) -> dict[str, Any] | None:
    """Compares the export with what validation predicts, and scores both in the same way."""
    task, accumulators, tiler = trained.task, (MetricAccumulator(), MetricAccumulator()), trained.task.tiler
    reference = task.reference_predictor(trained.model) if tiler else None
    with logs.progress_bar("Checking", "image") as bar:
        for example, prediction in task.evaluated_examples(trained.model, _images_for(task, limit)):
            if tiler and reference:
                found = comparison.add_in_tiles(example["image"], tiler, reference)
            else:
                found = comparison.add(example["image"], prediction)
            if comparison.agreement.faults:
                return None
            for accumulator, outputs in zip(accumulators, (prediction, found), strict=True):
                accumulator.add(comparison.count, np.zeros(0), task.measure(example, outputs))
            bar.update()
    if not comparison.count:
        return None
    evaluated, exported = (
        Evaluation.of(task.summarize(accumulator.measures())).metrics for accumulator in accumulators
    )
    names = [Scoreboard.of(trained.config, task).metric, task.best_metric, *exported]
    name = next((name for name in names if name in exported and evaluated.get(name) is not None), None)
    if name is None:
        return None
    before, after = evaluated[name], exported[name]
    if after is None:
        comparison.agreement.faults.append(f"{name} goes from {before:.4f} to undefined")
        return None
    return {"metric": name, "evaluated": before, "exported": after, "change": after - before}


def _generated(task: AnyTask) -> Iterator[np.ndarray]:
    """Coloured blocks with noise, in the range of the training data."""
    rng, info = np.random.default_rng(0), task.info
    for height, width in _GENERATED_SIZES:
        blocks = rng.normal(size=(6, 6, info.channels))[np.arange(height) * 6 // height][
            :, np.arange(width) * 6 // width
        ]
        values = blocks + 0.2 * rng.normal(size=blocks.shape)
        if info.dtype == "uint8":
            yield (128 + 60 * values).clip(0, 255).astype(np.uint8)
        else:
            bands = info.statistics
            yield (bands.get("band_mean", 0) + values * bands.get("band_deviation", 1)).astype(info.dtype)


def _with_gaps(trained: Trained, graph: Graph, runtime: Runtime) -> Agreement:
    """A scene has gaps and edge tiles of odd sizes, which validation patches seldom show to a converter."""
    agreement = Agreement(kinds=trained.task.output_kinds)
    raster = next(itertools.islice(_generated(trained.task), 1, None))
    raster[10:20, 10:20], raster[40, 40, 0] = np.nan, np.nan
    try:
        expected = first_of(graph.function(1)(raster[None]))
    except tf.errors.InvalidArgumentError:  # The model itself needs other sizes.
        return agreement
    if all(np.isfinite(value).all() for value in expected.values()):
        agreement.add(expected, {name: value[0] for name, value in runtime(raster[None]).items()}, raster.shape[:2])
    return agreement


@contextlib.contextmanager
def _exact_arithmetic() -> Iterator[None]:
    """Recent GPUs multiply with 10 bits by default, which would hide a real difference, or fake one."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


def _score_faults(
    trained: Trained, comparison: _Comparison, score: dict[str, Any] | None, max_drop: float
) -> list[str]:
    if not score:
        return comparison.changes_beyond(max_drop)
    board, task, name = Scoreboard.of(trained.config, trained.task), trained.task, score["metric"]
    if name == board.metric:
        drop = -score["change"] if board.higher_is_better else score["change"]
    else:
        direction = metric_direction.declared_direction(
            name, task.score_directions
        ) or metric_direction.named_direction(name, task.info.classes)
        # With no known direction, a change either way may be a loss.
        drop = {metric_direction.HIGHER: -score["change"], metric_direction.LOWER: score["change"]}.get(
            direction or "", abs(score["change"])
        )
    text = "{metric} goes from {evaluated:.4f} to {exported:.4f}, by more than --max_score_drop".format(**score)
    return [f"{text}={max_drop:g}"] if drop > max_drop else []


def latencies(in_float: Runtime, quantized: Runtime, images: Callable[[int], Iterable[np.ndarray]]) -> dict[str, float]:
    """The median milliseconds an image. The two take turns, so that a busy machine slows both alike."""
    runtimes, times = {"float": in_float, "quantized": quantized}, dict[str, list[float]]()
    for image in images(_TIMED_EXAMPLES):
        for name, runtime in runtimes.items():
            if name not in times:
                runtime(image[None])  # The first call allocates.
            start = time.perf_counter()
            runtime(image[None])
            times.setdefault(name, []).append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(own) for name, own in times.items()}


def check(trained: Trained, graph: Graph, runtime: Runtime, name: str, has_data: bool, max_score_drop: float) -> Check:
    """Raises ExportCheckError if a float export differs by more than rounding, or a quantised one scores too low."""
    task, score = trained.task, None
    comparison = _Comparison(runtime, bool(graph.quantize), task.output_kinds)
    with _exact_arithmetic():
        if has_data:
            score = _on_validation(trained, comparison, QUANTIZED_EXAMPLES if graph.quantize else FLOAT_EXAMPLES)
        else:
            predict = task.reference_predictor(trained.model)
            for image in _generated(task):
                comparison.add(image, predict(image))
        takes_gaps = graph.takes_raw_images and graph.dtype == "float32" and not task.input_size
        gaps = _with_gaps(trained, graph, runtime) if takes_gaps else Agreement()
    agreement = comparison.agreement
    faults = agreement.faults[:1] or (
        _score_faults(trained, comparison, score, max_score_drop) if graph.quantize else agreement.excesses()
    )
    if task.tiler and score and not (faults or graph.quantize):  # Only the score shows the merging.
        faults = _score_faults(trained, comparison, score, max_score_drop)
    faults += [
        f"on a raster with gaps, {fault}" for fault in gaps.faults or ([] if graph.quantize else gaps.excesses())
    ]
    if faults or not comparison.count:
        reasons = "; ".join(faults) or "the validation data gave no example"
        raise ExportCheckError(f"In {name}, the export is not the evaluated model: {reasons}. Nothing was written.")
    inputs = "validation" if has_data else "generated"
    return Check(name, inputs, comparison.count, agreement.max_difference, agreement.equal_share, score)
