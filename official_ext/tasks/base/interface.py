"""The one interface through which training, exports and reports see a task."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf
import tf_keras
from official.core import base_task

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.config import ExperimentConfig
from official_ext.data.cache.features import CachedFeatures
from official_ext.data.checks import Findings
from official_ext.data.dataset import DataInfo, Dataset
from official_ext.data.examples import Examples
from official_ext.data.source import Example
from official_ext.data.splits.record import History
from official_ext.kinds.tiler import Tiler
from official_ext.tasks.base.auto_settings import Chosen
from official_ext.tasks.base.feature_caching import FeatureCaching
from official_ext.tasks.base.predictions import Observer, first_of


def withdraw_claims(task_class: type, claims: Mapping[str, str]) -> None:
    """Sets to False each flag whose method was replaced after the flag was last declared. `claims` is by flag."""
    for flag, method in claims.items():
        nearest = next(vars(each) for each in task_class.__mro__ if vars(each).keys() & {flag, method})
        if flag not in nearest:
            setattr(task_class, flag, False)


class AnyTask(base_task.Task):
    """Model Garden's interface, and what else this package asks. `Task` implements it, and so does the adapter.

    A task never changes once it is built: `for_training` and its like return another.

    Attributes:
        best_metric: The score that picks the best checkpoint.
        score_directions: `higher` or `lower` by score, whichever is better; `iou` covers `iou/road`. Of the
            scores left out, those named like an error (`mae`, `pixel_error`) are better lower.
        label_kinds: The kinds of an example's labels, such as `(kinds.Mask(),)`. None leaves them to be recognised.
        output_kinds: The kinds of the served outputs, likewise.
        scales_learning_rate: Whether `learning_rate_scale` is consulted.
        can_accumulate: Whether `train_step` can take a batch in parts.
        checks_data: Whether it has a `dataset`. Asking this opens no file.
        merges_scores: Whether `aggregate_logs` keeps a MetricAccumulator, so that processes can share a validation.
        takes_raw_images: Whether `serve` holds the preprocessing.
        min_score: What `at_threshold` set. Without it, a validation takes the `default_threshold` for its own best.
    """

    best_metric = "validation_loss"
    score_directions: ClassVar[Mapping[str, str]] = {}
    label_kinds: kinds.Declared = None
    output_kinds: kinds.Declared = None
    scales_learning_rate = True
    can_accumulate = False
    checks_data = False
    merges_scores = False
    takes_raw_images = True
    min_score: float | None = None

    # tf.Module's would wrap lists and dicts for checkpoints, which never hold a task, and read lazy attributes.
    __setattr__ = object.__setattr__

    @property
    def as_written(self) -> base_task.Task:
        """The object of the user's own class, for callbacks."""
        return self

    # Data.

    @property
    @abc.abstractmethod
    def dataset(self) -> Dataset | None:
        """The checked examples. None where the task feeds itself, and this package cannot see them."""

    @property
    @abc.abstractmethod
    def info(self) -> DataInfo:
        """What the model needs to know of its data."""

    @property
    @abc.abstractmethod
    def input_size(self) -> tuple[int, int] | None:
        """The height and width that images are resized to, if they are."""

    @property
    def tiler(self) -> Tiler | None:
        """How images are cut and their outputs merged, if the model is given tiles."""
        return None

    def fed_examples(self, split: str) -> Examples:
        """One of the `dataset`'s splits as the model is given it: its images, or their tiles."""
        assert self.dataset
        return self.dataset[split]

    def size_warnings(self) -> list[str]:
        """What is lost by shrinking the training images to the model's input."""
        return []

    @abc.abstractmethod
    def check_data(self, validates: bool = True, resumes: bool = False) -> Findings | None:
        """Raises UserError unless a run could use the data. None where there is no `dataset` to report on."""

    @abc.abstractmethod
    def input_errors(self) -> contextlib.AbstractContextManager[None]:
        """In this block, an error in making a batch is raised as itself."""

    def build_packed_inputs(self, params: Any, input_context: tf.distribute.InputContext) -> tf.data.Dataset:
        """The batches of `build_inputs`, in the compact form in which they travel to the device."""
        return self.build_inputs(params, input_context)

    def unpack_batch(self, batch: Any) -> Any:
        """One of those batches as the steps take it. This runs on the device."""
        return batch

    def close_inputs(self) -> None:
        """Ends the processes that make batches."""

    def input_warnings(self, image: np.ndarray) -> list[str]:
        """What is suspect about a raw input, given the data that the model was trained on."""
        return []

    def choose_settings(self, config: ExperimentConfig) -> dict[str, Chosen]:
        """Values from the data for the keys in `task.auto.keys`. `config.task` is this task's."""
        return {}

    # What depends on the run.

    @abc.abstractmethod
    def for_stored_run(self, metadata: Mapping[str, Any]) -> Self:
        """The task with the classes and statistics in a run's metadata. It needs none of the run's data."""

    def default_threshold(self, best: float | None) -> float | None:
        """The threshold to score and serve at, given a validation's best one. None if the task takes none."""
        return None

    def at_threshold(self, threshold: float | None) -> Self:
        """The task that scores, draws and serves at that threshold."""
        return self

    @abc.abstractmethod
    def with_info(self, info: DataInfo) -> Self:
        """The task with the classes and statistics that another process worked out."""

    @abc.abstractmethod
    def for_training(self, remaining_steps: range, accumulation: int) -> Self:
        """The task that trains those steps, taking each batch in `accumulation` parts."""

    def with_history(self, history: History) -> Self:
        """The task whose splits and scores take into account what the model has seen."""
        return self

    def with_cores(self, cores: int) -> Self:
        """The task whose input may use that many cores: this process's share of the machine."""
        return self

    @abc.abstractmethod
    def for_scoring(self, split: str | None) -> Self:
        """The task whose validation is of `split`, which this checks."""

    def observed(self, observer: Observer) -> Self:
        """The task whose validation, on one device, hands each example to `observer`."""
        raise UserError(
            "This task scores whole batches in its own way, so single examples have no results."
            " Subclass official_ext.tasks.Task, and give it `measure` in place of `aggregate_logs`."
        )

    def feature_caching(self, model: tf_keras.Model, validates: bool) -> FeatureCaching:
        """What stores the features of the model's frozen backbone. Only a task with `task.feature_cache` is asked."""
        raise NotImplementedError

    def with_features(self, features: CachedFeatures) -> Self:
        """The task that reads those features, and does not run its backbone."""
        raise NotImplementedError

    # The model.

    @abc.abstractmethod
    def blank_features(self, model: tf_keras.Model, side: int = 32) -> Any:
        """An input to call the model with. `side` is for a model that takes any size."""

    @property
    def freezes_backbone(self) -> bool:
        """Whether the trainer is to leave the model's `backbone` as it starts."""
        return False

    def learning_rate_scale(self, variable: tf.Variable, step: tf.Tensor) -> tf.Tensor | float:
        """A factor on one variable's learning rate at a step. The newer Keras optimizers allow only the float 1."""
        return 1.0

    # Serving.

    @property
    def inference_keys(self) -> Sequence[str]:
        """The keys or blocks below `task`, such as `nms`, that `export` and `predict` may change: no weight depends
        on them."""
        return ()

    @abc.abstractmethod
    def served_input(self) -> tf.TensorSpec:
        """One input of `serve`, with no batch axis."""

    @abc.abstractmethod
    def serve(self, model: tf_keras.Model, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """A batch of inputs to the served outputs: the function that is exported."""

    @abc.abstractmethod
    def typical_inputs(self, limit: int) -> Iterator[np.ndarray]:
        """Inputs of `serve` to calibrate on. They are training data where there is some, and validation scores."""

    @abc.abstractmethod
    def evaluated_examples(self, model: tf_keras.Model, limit: int) -> Iterator[tuple[Example, Example]]:
        """Validation examples, each with the prediction that validation scores. An export must agree with it."""

    def reference_predictor(self, model: tf_keras.Model) -> Callable[[np.ndarray], Example]:
        """From one input to the outputs that an export must agree with, where there is no data."""
        return lambda image: first_of(self.serve(model, tf.constant(image[None])))

    # Scores, in NumPy.

    def measure(self, example: Example, prediction: Example) -> dict[str, Any]:
        """One example's part in the scores. Over examples, numbers and arrays are added, and lists joined."""
        return {}

    def summarize(self, sums: dict[str, Any]) -> dict[str, Any]:
        """Scores from those sums and `num_examples`. What is not a number, or None, is a detail for reports."""
        return {name: value / sums["num_examples"] for name, value in sums.items() if name != "num_examples"}
