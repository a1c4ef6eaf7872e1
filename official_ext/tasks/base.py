"""The base task: a subclass says what is particular to its job, and gains the rest."""

import abc
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
import tf_keras
from official.core import base_task

from official_ext import kinds
from official_ext.backbones.config import Normalisation
from official_ext.backbones.factory import normalisation_of
from official_ext.data import order
from official_ext.data.batches import Batcher
from official_ext.data.dataset import DataInfo, Dataset, request_for
from official_ext.data.examples import Examples
from official_ext.data.resizing import SizeLimit
from official_ext.data.source import Example, Request, Source
from official_ext.kinds import undeclared
from official_ext.tasks import image_ops, losses, steps, transfer
from official_ext.tasks.tally import Tally

# Bounds the memory of full-resolution outputs while a batch is scored.
_MOST_PIXELS_AT_ONCE = 1 << 20


class Task(base_task.Task):
    """A Model Garden task whose steps and input pipeline are already written.

    Write for one device. Implement the abstract methods; the other hooks have defaults. A model that is
    to be fine-tuned names its parts `backbone`, `decoder` and `head`, the last holding all that depends
    on the number of classes.

    Attributes:
        best_metric: The score that picks the best checkpoint.
        score_directions: `higher` or `lower` by score, whichever is better; `iou` covers `iou/road`. Of the
            scores left out, those named like an error (`mae`, `pixel_error`) are better lower.
        label_kinds: The kinds of an example's labels, such as `(kinds.Mask(),)`. None leaves them to be recognised.
        output_kinds: The kinds of what `postprocess` gives, likewise.
        remaining_steps: The steps still to train; the trainer sets it.
        accumulation: The parts that a batch is taken in; the trainer sets it.
        scales_learning_rate: Whether `learning_rate_scale` is consulted.
    """

    best_metric = "validation_loss"
    score_directions: ClassVar[Mapping[str, str]] = {}
    label_kinds: kinds.Declared = None
    output_kinds: kinds.Declared = None
    remaining_steps = range(1)
    accumulation = 1
    scales_learning_rate = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        undeclared.forget_inherited(cls)

    # Data, in NumPy.

    @abc.abstractmethod
    def read_data(self, request: Request) -> Source:
        """Finds the splits, without decoding them."""

    def size_limit(self) -> SizeLimit | None:
        """The size to shrink large training images and masks to, once, in the cache."""
        return None

    def fit(self, examples: Examples) -> dict[str, Any]:
        """Statistics of the training split, as JSON. The run keeps them, as `self.info.statistics`."""
        return {}

    def inherit_statistics(self, statistics: dict[str, Any], start: transfer.InitCheckpoint) -> dict[str, Any]:
        """What `fit` gave, with those replaced that the weights of `task.init_checkpoint` depend on."""
        return statistics

    def augment(self, example: Example, draw: order.Draw) -> Example:
        """A training example, changed at random. All randomness must come from `draw`."""
        return example

    def targets(self, example: Example) -> Example:
        """The labels for the loss: arrays whose shapes are the same for every example."""
        return {name: value for name, value in example.items() if name != "image"}

    # The model, in TensorFlow.

    def preprocess(self, images: tf.Tensor) -> tf.Tensor:
        """Raw images [batch, height, width, channels] as the model's float32 input, here and in an export."""
        size = self.input_size
        return image_ops.standardise(image_ops.resize(images, size) if size else images, self.normalisation)

    @abc.abstractmethod
    def build_model(self) -> tf_keras.Model:
        """A new model. Use `replica.BatchNorm` and `replica.Dropout` in it, not Keras' own."""

    def compute_losses(self, labels: steps.Labels, outputs: Any) -> losses.Losses:
        """The terms of the loss, by the names that they are logged under."""
        raise NotImplementedError(f"{type(self).__name__} must implement compute_losses or build_losses.")

    @abc.abstractmethod
    def postprocess(self, outputs: Any, image_size: tf.Tensor) -> dict[str, tf.Tensor]:
        """The served outputs, for a batch of raw images that all had `image_size` (height, width)."""

    # Scores, in NumPy.

    def measure(self, example: Example, prediction: Example) -> dict[str, Any]:
        """One example's part in the scores. Over examples, numbers and arrays are added, and lists joined."""
        return {}

    def summarize(self, sums: dict[str, Any]) -> dict[str, Any]:
        """Scores from those sums and `num_examples`. What is not a number, or None, is a detail for reports."""
        return {name: value / sums["num_examples"] for name, value in sums.items() if name != "num_examples"}

    def input_warnings(self, image: np.ndarray) -> list[str]:
        """What is suspect about a raw input, given the data that the model was trained on."""
        return []

    # The rest is shared.

    @property
    def input_size(self) -> tuple[int, int] | None:
        size = self.task_config.model.input_size
        return (size[0], size[1]) if size else None

    @property
    def normalisation(self) -> Normalisation:
        """The mean and deviation that `preprocess` uses: those that `task.model.backbone` declares, or ImageNet's."""
        return normalisation_of(self.task_config.model)

    def open_dataset(self, classes: Sequence[str] | None = None) -> Dataset:
        """The config's data, with its labels mapped onto `classes` if they are given."""
        return Dataset(
            self.read_data(request_for(self.task_config, classes)),
            self.task_config,
            self.size_limit(),
            classes,
        )

    @functools.cached_property
    def dataset(self) -> Dataset:
        return self.open_dataset()

    @functools.cached_property
    def info(self) -> DataInfo:
        """Classes and statistics: worked out from the data, unless a run's stored ones are put here."""
        train, ids = self.dataset["train"], self.dataset.source.class_ids
        summary, statistics = train.summary, self.fit(train)
        if start := self._init_checkpoint():
            statistics = self.inherit_statistics(statistics, start)
        return DataInfo(self.dataset.classes, list(ids) if ids else None, summary.channels, summary.dtype, statistics)

    def _init_checkpoint(self) -> transfer.InitCheckpoint | None:
        location, modules = self.task_config.init_checkpoint, self.task_config.init_checkpoint_modules
        return transfer.InitCheckpoint.find(location, modules) if location else None

    def __setattr__(self, name: str, value: Any) -> None:
        # tf.Module reads an attribute before it sets it, which for these two would open the data.
        if name in ("dataset", "info"):
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def serve(self, model: tf_keras.Model, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """Raw images to served outputs: the function that is exported."""
        outputs = image_ops.as_float32(self.inference_step(self.preprocess(images), model))
        return self.postprocess(outputs, tf.shape(images)[1:3])

    def initialize(self, model: tf_keras.Model) -> None:
        """Loads a new run's first weights: the backbone's pretrained ones, then `init_checkpoint`."""
        start = self._init_checkpoint()
        if hasattr(getattr(model, "backbone", None), "load_pretrained") and not (start and start.loads("backbone")):
            model.backbone.load_pretrained()
        if start:
            transfer.load(model, start, self.info.classes)

    def learning_rate_scale(self, variable: tf.Variable, step: tf.Tensor) -> tf.Tensor | float:
        """A factor on one variable's learning rate at a step. The newer Keras optimizers allow only the float 1."""
        return 1.0

    def build_inputs(self, params: Any, input_context: tf.distribute.InputContext | None = None) -> tf.data.Dataset:
        context = input_context or tf.distribute.InputContext()
        examples = self.dataset["train" if params.is_training else "validation"]
        batcher = Batcher(examples, self.preprocess, self.targets, fixed_size=self.input_size is not None)
        if params.is_training:
            return batcher.for_training(
                self.augment, self.task_config.seed, self.remaining_steps, params.global_batch_size, context
            )
        return batcher.for_evaluation(params.global_batch_size, context)

    def build_losses(self, labels: Any, model_outputs: Any, aux_losses: Any = None) -> tf.Tensor:
        """The mean loss of one batch. Overriding it works, but weighs every example the same."""
        terms = self.compute_losses(labels, model_outputs)
        return losses.combined(terms, losses.means(terms, losses.summed_weights(terms))) + sum(aux_losses or ())

    def _terms(self, labels: steps.Labels, outputs: Any) -> losses.Losses:
        if type(self).build_losses is Task.build_losses:
            return self.compute_losses(labels, outputs)

        def alone(example: Any) -> tf.Tensor:
            return self.build_losses(*tf.nest.map_structure(lambda tensor: tensor[None], example))

        return {steps.TOTAL: losses.Loss(tf.map_fn(alone, (labels, outputs), fn_output_signature=tf.float32))}

    def train_step(self, inputs: Any, model: tf_keras.Model, optimizer: Any, metrics: Any = None) -> dict[str, Any]:
        def observe(labels: steps.Labels, outputs: Any) -> None:
            if metrics:
                self.process_metrics(metrics, labels, outputs)

        decay = self.task_config.weight_decay
        return steps.train_step(inputs, model, optimizer, self._terms, observe, self.accumulation, decay)

    def validation_step(self, inputs: Any, model: tf_keras.Model, metrics: Any = None) -> dict[str, Any]:
        features, labels = inputs
        outputs = image_ops.as_float32(self.inference_step(features, model))
        terms = self._terms(labels, outputs)
        self._layout = steps.LogLayout.of(outputs, terms)
        if metrics:
            real = labels["index"] != order.PADDING
            self.process_metrics(metrics, *tf.nest.map_structure(lambda each: each[real], (labels, outputs)))
        return self._layout.pack(labels, outputs, terms)

    def aggregate_logs(self, state: Any, step_logs: dict[str, Any]) -> Tally:
        """Scores one step's examples. As in Model Garden, each log is a tuple with a value for each replica."""
        state = state or Tally(scales=dict(self._layout.scales))
        for logs in self._layout.per_replica(step_logs):
            for place, example, prediction in self._predictions(logs["index"], logs["outputs"]):
                state.add(int(logs["index"][place]), logs["losses"][place], self.measure(example, prediction))
        return state

    def reduce_aggregated_logs(self, aggregated_logs: Tally, global_step: Any = None) -> dict[str, Any]:
        results = aggregated_logs.loss_results()
        return {
            "num_examples": results["num_examples"],
            **self.summarize(aggregated_logs.measures()),
            **results,
        }

    @functools.cached_property
    def _compiled_postprocess(self) -> Callable[[Any, tf.Tensor], dict[str, tf.Tensor]]:
        return tf.function(self.postprocess, reduce_retracing=True)

    def _predictions(self, indices: np.ndarray, outputs: Any) -> Iterator[tuple[int, Example, Example]]:
        """Post-processes a batch as an export would, taking together the neighbours of one size."""
        examples = self.dataset["validation"]
        heights, widths = examples.summary.heights, examples.summary.widths
        real = np.flatnonzero(indices != order.PADDING).tolist()
        for size, group in itertools.groupby(real, lambda place: (heights[indices[place]], widths[indices[place]])):
            while places := list(itertools.islice(group, max(1, _MOST_PIXELS_AT_ONCE // (size[0] * size[1])))):
                own = tf.nest.map_structure(functools.partial(np.take, indices=places, axis=0), outputs)
                for place, prediction in zip(places, self.postprocess_for_scoring(own, size), strict=True):
                    yield place, examples[indices[place]], prediction

    def postprocess_for_scoring(self, outputs: Any, image_size: tuple[int, int]) -> Iterator[Example]:
        """What `postprocess` gives for each image of a batch, in NumPy. A task may get there with less memory."""
        served = self._compiled_postprocess(outputs, tf.constant(image_size))
        for values in zip(*(value.numpy() for value in served.values()), strict=True):
            yield dict(zip(served, values, strict=True))
