"""The base task: a subclass says what is particular to its job, and gains the rest."""

import abc
import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext.backbones import replay
from official_ext.backbones.config import Normalisation
from official_ext.backbones.factory import check_start, normalisation_of
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig
from official_ext.data import checks, migrations, readers, sampling
from official_ext.data.augment.pipeline import Pipeline
from official_ext.data.cache.features import CachedFeatures, Views
from official_ext.data.dataset import DataInfo, Dataset, request_for
from official_ext.data.examples import Examples, spread
from official_ext.data.images import rasters
from official_ext.data.images.resizing import SizeLimit
from official_ext.data.loader import batches
from official_ext.data.sampling import Tiles
from official_ext.data.source import Example, Request, Source
from official_ext.data.splits.record import History
from official_ext.data.survey import Survey
from official_ext.evaluation import intervals, metric_direction, thresholds
from official_ext.kinds import undeclared
from official_ext.kinds.boxes import matching
from official_ext.kinds.tiler import FLAG, Tiler, why_not
from official_ext.tasks.base import (
    auto_settings,
    feeding,
    image_ops,
    init_checkpoint,
    interface,
    predictions,
    steps,
)
from official_ext.tasks.base.feature_caching import FeatureCaching, FrozenBackbone
from official_ext.tasks.base.interface import AnyTask

# Made on first use, each from one task: a copy makes its own.
_DERIVED = ("example_pipeline", "_compiled_postprocess", "_feeder", "_tiles", "_scorer")
_EVEN_ODDS = 0.5


class Task(AnyTask):
    """A Model Garden task whose steps and input pipeline are already written.

    Write for one device. Implement the abstract methods; the other hooks have defaults. A model that is
    to be fine-tuned names its parts `backbone`, `decoder` and `head`, the last holding all that depends
    on the number of classes.

    Attributes:
        remaining_steps: The steps still to train.
        accumulation: The parts that a batch is taken in.
        cached_features: What this run reads in place of running its frozen backbone, if anything.
        stored_info: A stored run's `info`, whose rules its data is read by. None for a new run.
        history: What the model has seen already: as a stored run, or through its starting weights.
        cores: This process's share of the machine's; None for all that it may run on.
        observer: What hears each validation example as it is scored, if anything.
        packs_inputs: Whether `build_inputs` is the shared one, whose batches can travel in a compact form.
        sums_loss_terms: Whether the loss comes from `compute_losses`, and not from `build_losses`.
        serves_through_hooks: Whether `serve` is `preprocess`, the model and `postprocess`, and no more.
        cuts_probabilities: Whether `task.threshold` does no more than cut the served probabilities.
        claims: The method that each of those flags, and `merges_scores`, speaks for. A subclass that replaces
            the method has the flag turned off, unless it declares the flag again.
    """

    remaining_steps = range(1)
    accumulation = 1
    stored_info: DataInfo | None = None
    history = History()
    cached_features: CachedFeatures | None = None
    cores: int | None = None
    cuts_probabilities = False
    observer: predictions.Observer | None = None
    _training_examples: Examples | None = None
    _further_losses: steps.LossFunction | None = None
    can_accumulate = packs_inputs = checks_data = merges_scores = sums_loss_terms = serves_through_hooks = True
    claims: ClassVar[Mapping[str, str]] = {
        "merges_scores": "aggregate_logs",
        "packs_inputs": "build_inputs",
        "augments_to_one_size": "augment",
        "sums_loss_terms": "build_losses",
        "serves_through_hooks": "serve",
    }

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        undeclared.forget_inherited(cls)
        interface.withdraw_claims(cls, cls.claims)

    # Data, in NumPy.

    def read_data(self, request: Request) -> Source:
        """Finds the splits, without decoding them: by default, with a registered reader of `label_kinds`."""
        return readers.read(request, self.label_kinds)

    def size_limit(self) -> SizeLimit | None:
        """The size to shrink large training images and masks to, once, in the cache."""
        return None

    def object_sizes(self, example: Example) -> Iterable[float]:
        """How many pixels across the things in an example are, for choosing the input size."""
        return ()

    def fit(self, examples: Examples) -> dict[str, Any]:
        """Statistics of the training split, as JSON. The run keeps them, as `self.info.statistics`."""
        return {}

    def inherit_statistics(self, statistics: dict[str, Any], start: init_checkpoint.InitCheckpoint) -> dict[str, Any]:
        """What `fit` gave, with those replaced that the weights of `task.init_checkpoint` depend on."""
        return statistics

    def build_pipeline(self) -> Pipeline:
        """`augment` and `targets` as a value. A subclass may instead write those two as methods of its own."""
        return Pipeline()

    augment = feeding.PipelineMethod()
    targets = feeding.PipelineMethod()

    # The model, in TensorFlow.

    def preprocess(self, images: tf.Tensor) -> tf.Tensor:
        """Raw images [batch, height, width, channels] as the model's float32 input, here and in an export."""
        size = self.input_size
        return image_ops.standardise(image_ops.resize(images, size) if size else images, self.normalisation)

    @abc.abstractmethod
    def build_model(self) -> tf_keras.Model:
        """A new model. Use `replica.BatchNorm` and `replica.Dropout` in it, not Keras' own."""

    def compute_losses(self, labels: steps.Labels, outputs: Any) -> steps.Losses:
        """The terms of the loss, by the names that they are logged under."""
        raise NotImplementedError(f"{type(self).__name__} must implement compute_losses or build_losses.")

    @abc.abstractmethod
    def postprocess(self, outputs: Any, image_size: tf.Tensor) -> dict[str, tf.Tensor]:
        """The served outputs, for a batch of raw images that all had `image_size` (height, width)."""

    def postprocess_for_scoring(self, outputs: Any, image_size: tuple[int, int]) -> Iterator[Example]:
        """What `postprocess` gives for each image of a batch, in NumPy. A task may get there with less memory."""
        served = self._compiled_postprocess(outputs, tf.constant(image_size))
        for values in zip(*(value.numpy() for value in served.values()), strict=True):
            yield dict(zip(served, values, strict=True))

    def resample(self, sums: dict[str, Any], draws: intervals.Resamples) -> intervals.Resampled:
        """Scores for each bootstrap resample. By default `summarize` gives them."""
        is_higher = functools.partial(metric_direction.higher_is_better, declared=self.score_directions)
        found = draws.summarized(self.summarize, is_higher)
        return {
            name: own for name, own in found.items() if not name.startswith((thresholds.BEST, thresholds.MIN_SCORE))
        }

    # `measure` and `summarize` give the scores. The rest is shared; first, the data.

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
            self.read_data(request_for(self.task_config, classes, self.stored_info)),
            self.task_config,
            None if self.task_config.tile_size else self.size_limit(),
            classes,
            self.label_kinds,
            self.stored_info,
        )

    @functools.cached_property
    def dataset(self) -> Dataset:
        dataset = self.open_dataset()
        dataset.divide(history=self.history)
        return dataset

    @property
    def tiler(self) -> Tiler | None:
        settings = self.task_config
        if not settings.tile_size:
            return None
        if not self.input_size:
            fix = "Set task.patch_size instead." if hasattr(settings, "patch_size") else "Leave it out."
            raise UserError(f"{FLAG}: this model takes its input at full resolution already, at any size. {fix}")
        if not (self.packs_inputs and self.merges_scores):
            raise UserError(f"{FLAG}: this task has its own `build_inputs` or `aggregate_logs`, so it cannot be tiled.")
        return Tiler.of(settings.tile_size, settings.tile_overlap, self.input_size, self.output_kinds or ())

    def fed_examples(self, split: str) -> Examples:
        examples = (self._training_examples if split == "train" else None) or self.dataset[split]
        if not (tiler := self.tiler):
            return examples
        tiles: dict[str, Tiles] = self.__dict__.setdefault("_tiles", {})
        if split not in tiles:
            # Training tiles overlap no more than they must, so that an epoch sees each pixel about once.
            overlap = 0 if split == "train" else tiler.overlap
            tiles[split] = Tiles(examples, tiler.shape, overlap, self.label_kinds)
        return tiles[split]

    def num_tiles(self, example: Example) -> int:
        """How many times the model is run for one example."""
        return len(tiler.windows(example["image"].shape)) if (tiler := self.tiler) else 1

    @property
    def downscale(self) -> auto_settings.Downscale | None:
        """What shrinking the training images loses. None if this task could not work in tiles."""
        tiler = self.tiler  # First, since it refuses a tile size that this task cannot use.
        can_tile = self.packs_inputs and self.merges_scores and not why_not(self.output_kinds or ())
        if not (can_tile and self.input_size and "train" in self.dataset.splits):
            return None
        classes = self.task_config.data.classes or ()
        return auto_settings.Downscale(self.dataset, self.label_kinds, self.input_size, tiler, classes)

    def size_warnings(self) -> list[str]:
        return self.downscale.warnings() if self.downscale else []

    @functools.cached_property
    def info(self) -> DataInfo:
        """Classes and statistics: a stored run's, or else worked out from the data."""
        train, ids = self.fed_examples("train"), self.dataset.source.class_ids
        summary, statistics = train.summary, self.fit(train)
        if start := self._init_checkpoint():
            statistics = self.inherit_statistics(statistics, start)
        class_ids, rules = list(ids) if ids else None, dict(self.dataset.source.rules)
        return DataInfo(self.dataset.classes, class_ids, summary.channels, summary.dtype, statistics, rules)

    def _init_checkpoint(self) -> init_checkpoint.InitCheckpoint | None:
        location, modules = self.task_config.init_checkpoint, self.task_config.init_checkpoint_modules
        return init_checkpoint.InitCheckpoint.find(location, modules) if location else None

    @functools.cached_property
    def example_pipeline(self) -> Pipeline:
        follows = feeding.follows_swaps(self.label_kinds, inspect.getattr_static(self, "augment"))
        return feeding.with_swaps(self.build_pipeline(), self.task_config, follows, lambda: self.info.classes)

    @property
    def moves_placements(self) -> bool:
        """Whether `augment` is made of our operations, or does nothing. Only then can a teacher's maps follow it."""
        pipeline, is_ours = (
            self.example_pipeline,
            isinstance(inspect.getattr_static(self, "augment"), feeding.PipelineMethod),
        )
        return is_ours and (pipeline.swaps_labels or type(pipeline).augment is Pipeline.augment)

    def choose_settings(self, config: ExperimentConfig) -> dict[str, auto_settings.Chosen]:
        return auto_settings.for_task(self, config)[0]

    @functools.cached_property
    def survey(self) -> Survey:
        tiler, survey = self.tiler, self.dataset.survey()
        return survey.in_tiles(tiler.shape) if tiler else survey

    def check_data(self, validates: bool = True, resumes: bool = False) -> checks.Findings:
        if tiler := self.tiler:
            log.info("Images are cut into tiles of %d x %d pixels.", *tiler.shape)
        names = dict.fromkeys(["train", *(["validation"] if validates else []), *self.dataset.splits])
        found = checks.require_usable(self.dataset, list(names), self.task_config.data.skip_bad_files, resumes)
        for warning in () if resumes else self.size_warnings():
            log.warning(warning)
        return found

    @property
    def batch_inputs(self) -> feeding.Inputs:
        return feeding.Inputs(
            self.task_config,
            self.fed_examples,
            self.example_pipeline,
            self.augment,
            self.targets,
            self.preprocess,
            self.input_size,
            self.augments_to_one_size,
            self.cached_features,
            self.remaining_steps,
            self.cores,
        )

    def build_inputs(self, params: Any, input_context: tf.distribute.InputContext | None = None) -> tf.data.Dataset:
        return self._feeder.batches(
            self.batch_inputs, params, input_context or tf.distribute.InputContext(), packs=False
        )

    def build_packed_inputs(self, params: Any, input_context: tf.distribute.InputContext) -> tf.data.Dataset:
        if not self.packs_inputs:
            return self.build_inputs(params, input_context)
        return self._feeder.batches(self.batch_inputs, params, input_context, packs=True)

    def unpack_batch(self, batch: Any) -> Any:
        return batches.unpack(batch, self.preprocess) if self.packs_inputs else batch

    @property
    def augments_to_one_size(self) -> bool:
        """The pipeline's claim. A task with an `augment` of its own may declare it."""
        return self.example_pipeline.augments_to_one_size

    @functools.cached_property
    def _feeder(self) -> feeding.Feeder:
        return feeding.Feeder()

    def close_inputs(self) -> None:
        self._feeder.close()

    def input_errors(self) -> contextlib.AbstractContextManager[None]:
        return self._feeder.errors.unwrapping()

    # What depends on the run.

    def for_stored_run(self, metadata: Mapping[str, Any]) -> Self:
        # Built anew with `info` already there, so that nothing which `__init__` makes can reach for the data.
        task: Any = type(self).__new__(type(self))
        task.info = task.stored_info = DataInfo.from_metadata(migrations.upgrade(metadata))
        task.__init__(self.task_config, **({"logging_dir": self.logging_dir} if self.logging_dir else {}))
        return task

    def with_history(self, history: History) -> Self:
        task = self._copy(history=history)
        task.__dict__.pop("dataset", None)
        return task

    @property
    def _has_threshold_key(self) -> bool:
        return hasattr(self.task_config, "use_best_threshold") and "threshold" in self.inference_keys

    @functools.cached_property
    def follows_best_threshold(self) -> bool:
        """Whether validation's best threshold takes the place of `task.threshold`."""
        settings = self.task_config
        is_open = self._has_threshold_key and settings.use_best_threshold and settings.threshold == _EVEN_ODDS
        return bool(is_open and self.cuts_probabilities)

    @property
    def awaits_threshold(self) -> bool:
        """Whether predictions are measured before their threshold is known, so that `summarize` must cut them again."""
        return self.min_score is None and self.follows_best_threshold

    def default_threshold(self, best: float | None) -> float | None:
        if self._has_threshold_key:
            return best if best is not None and self.follows_best_threshold else float(self.task_config.threshold)
        if any(kind.has_scores for kind in self.output_kinds or ()):
            return matching.DEFAULT_MIN_SCORE if best is None else best
        return None

    def at_threshold(self, threshold: float | None) -> Self:
        if threshold is None or not self._has_threshold_key or threshold == self.task_config.threshold:
            return self._copy(min_score=threshold)
        settings = copy.copy(self.task_config)
        vars(settings)["threshold"] = threshold
        kinds = [kind.with_threshold(threshold) for kind in self.output_kinds or ()]
        changes = {
            "_task_config": settings,
            "output_kinds": tuple(kinds) if self.cuts_probabilities else self.output_kinds,
        }
        return self._copy(min_score=threshold, follows_best_threshold=self.follows_best_threshold, **changes)

    def with_info(self, info: DataInfo) -> Self:
        return self._copy(info=info)

    def for_training(self, remaining_steps: range, accumulation: int) -> Self:
        return self._copy(remaining_steps=remaining_steps, accumulation=accumulation)

    def with_cores(self, cores: int) -> Self:
        return self._copy(cores=cores)

    def feature_caching(self, model: tf_keras.Model, validates: bool) -> FeatureCaching:
        train = Views(self.fed_examples("train"), self.augment)
        validation = self.fed_examples("validation") if validates else None
        return FeatureCaching(
            FrozenBackbone(model, self.preprocess, self.served_input()), train, validation, self.task_config
        )

    def with_features(self, features: CachedFeatures) -> Self:
        return self._copy(cached_features=features)

    def with_training_examples(self, examples: Examples, targets: Callable[[Example], Example]) -> Self:
        """The task that trains on those in place of its split, and makes their labels for the loss so."""
        return self._copy(_training_examples=examples, targets=targets)

    def with_further_losses(self, losses: steps.LossFunction) -> Self:
        return self._copy(_further_losses=losses)

    def for_scoring(self, split: str | None) -> Self:
        dataset = self.open_dataset(self.info.classes or None)
        dataset.divide(history=self.history)
        dataset.score_on(split)
        checks.require_usable(dataset, ["validation"], self.task_config.data.skip_bad_files)
        examples = dataset["validation"]
        if examples.summary.channels != self.info.channels:
            raise UserError(
                f"{examples.summary.names[0]}: has {examples.summary.channels} bands, but the model was trained"
                f" on {self.info.channels}. Give it the same bands, in the same order."
            )
        rasters.require_same_units(examples.summary.names[0], image := examples[0]["image"], self.info.statistics)
        for warning in self.input_warnings(image):
            log.warning("%s: %s", examples.summary.names[0], warning)
        return self._copy(dataset=dataset, cached_features=None)

    def observed(self, observer: predictions.Observer) -> Self:
        return self._copy(observer=observer) if self.merges_scores else super().observed(observer)

    def _copy(self, **changes: Any) -> Self:
        task = object.__new__(type(self))
        task.__dict__.update({name: value for name, value in vars(self).items() if name not in _DERIVED}, **changes)
        return task

    def __getstate__(self) -> dict[str, Any]:
        """A subclass's own `augment` takes the task with it to another process, which opens no data."""
        left_out = (*_DERIVED, "dataset", "observer", "history")
        state = {name: value for name, value in vars(self).items() if name not in left_out}
        return {**state, "info": self.info}

    # The steps.

    def blank_features(self, model: tf_keras.Model, side: int = 32) -> Any:
        return self.preprocess(tf.zeros([1, *(self.input_size or (side, side)), self.info.channels], self.info.dtype))

    @property
    def freezes_backbone(self) -> bool:
        return bool(self.task_config.freeze_backbone)

    def initialize(self, model: tf_keras.Model) -> None:
        """Loads a new run's first weights: the backbone's pretrained ones, then `init_checkpoint`."""
        start = self._init_checkpoint()
        backbone, is_replaced = getattr(model, "backbone", None), start and start.loads("backbone")
        scale = None if is_replaced or self.freezes_backbone else self.task_config.backbone_learning_rate_scale
        check_start(backbone, self.normalisation, scale)
        if backbone is not None and hasattr(backbone, "load_pretrained") and not is_replaced:
            backbone.load_pretrained()
        if start:
            init_checkpoint.load(model, start, self.info.classes)

    def build_losses(self, labels: Any, model_outputs: Any, aux_losses: Any = None) -> tf.Tensor:
        """The mean loss of one batch. Overriding it works, but weighs every example the same."""
        terms = self.compute_losses(labels, model_outputs)
        return steps.combined(terms, steps.means(terms, steps.summed_weights(terms))) + sum(aux_losses or ())

    def _terms(self, labels: steps.Labels, outputs: Any) -> steps.Losses:
        further = self._further_losses(labels, outputs) if self._further_losses else {}
        if self.sums_loss_terms:
            return {**self.compute_losses(labels, outputs), **further}

        def alone(example: Any) -> tf.Tensor:
            return self.build_losses(*tf.nest.map_structure(lambda tensor: tensor[None], example))

        return {steps.TOTAL: steps.Loss(tf.map_fn(alone, (labels, outputs), fn_output_signature=tf.float32)), **further}

    def train_step(self, inputs: Any, model: tf_keras.Model, optimizer: Any, metrics: Any = None) -> dict[str, Any]:
        def observe(labels: steps.Labels, outputs: Any) -> None:
            if metrics:
                self.process_metrics(metrics, labels, outputs)

        decay = self.task_config.weight_decay
        return steps.train_step(inputs, model, optimizer, self._terms, observe, self.accumulation, decay)

    def validation_step(self, inputs: Any, model: tf_keras.Model, metrics: Any = None) -> dict[str, Any]:
        features, labels = inputs
        observer = None if self.task_config.tile_size else self.observer  # A tile's embedding is not its image's.
        with replay.replaying(model, labels), predictions.embedding(observer, model) as further:
            outputs = image_ops.as_float32(self.inference_step(features, model))
        terms = self._terms(labels, outputs)
        self._layout = steps.LogLayout.of(outputs, terms)
        if metrics:
            real = labels["index"] != sampling.PADDING
            self.process_metrics(metrics, *tf.nest.map_structure(lambda each: each[real], (labels, outputs)))
        return self._layout.pack(labels, outputs, terms) | further

    @functools.cached_property
    def _scorer(self) -> predictions.Scorer:
        examples, postprocess = self.fed_examples("validation"), self.postprocess_for_scoring
        return predictions.Scorer(
            self.dataset, examples, self.tiler, self.label_kinds, postprocess, self.measure, self.observer
        )

    def aggregate_logs(self, state: Any, step_logs: dict[str, Any]) -> predictions.ValidationState:
        """Scores one step's examples. As in Model Garden, each log is a tuple with a value for each replica."""
        return self._scorer.add(state, self._layout, step_logs)

    def reduce_aggregated_logs(
        self, aggregated_logs: predictions.ValidationState, global_step: Any = None
    ) -> dict[str, Any]:
        if aggregated_logs.assembler and (tile := aggregated_logs.assembler.stand_in):
            aggregated_logs.add(0, tile.losses, self.measure(tile.example, tile.prediction))
        return aggregated_logs.results(self.summarize, self.resample, self.info.classes)

    @functools.cached_property
    def _compiled_postprocess(self) -> Callable[[Any, tf.Tensor], dict[str, tf.Tensor]]:
        return tf.function(self.postprocess, reduce_retracing=True)

    # Serving.

    def served_input(self) -> tf.TensorSpec:
        return tf.TensorSpec([None, None, self.info.channels], self.info.dtype)

    def serve(self, model: tf_keras.Model, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """Raw images to served outputs: the function that is exported."""
        outputs = image_ops.as_float32(self.inference_step(self.preprocess(images), model))
        return self.postprocess(outputs, tf.shape(images)[1:3])

    def typical_inputs(self, limit: int) -> Iterator[np.ndarray]:
        examples = self.fed_examples("train" if "train" in self.dataset.splits else "validation")
        return (example["image"] for example in examples.sample(limit))

    def reference_predictor(self, model: tf_keras.Model) -> Callable[[np.ndarray], Example]:
        """Validation's steps, less the loss."""
        network = tf.function(functools.partial(self.inference_step, model=model), reduce_retracing=True)

        def predict(image: np.ndarray) -> Example:
            outputs = image_ops.as_float32(network(self.preprocess(tf.constant(image[None]))))
            return predictions.first_of(self.postprocess(outputs, tf.constant(image.shape[:2])))

        return predict

    def evaluated_examples(self, model: tf_keras.Model, limit: int) -> Iterator[tuple[Example, Example]]:
        examples = self.dataset["validation"]
        if not self.merges_scores:  # Its logs may have any form.
            predict = self.reference_predictor(model)
            yield from ((example, predict(example["image"])) for example in examples.sample(limit))
            return
        examples.keep_only(spread(len(examples), limit))
        task = self._copy()  # Its tiles are those of the examples that are left.
        assembler = task._scorer.new_assembler()
        step = tf.function(functools.partial(task.validation_step, model=model), reduce_retracing=True)
        with contextlib.closing(task._feeder), task.input_errors():
            for batch in task.build_inputs(self.task_config.validation_data):
                logs = step(batch)  # Tracing it sets the layout.
                yield from (
                    (each.example, each.prediction) for each in task._scorer.predicted(task._layout, logs, assembler)
                )
