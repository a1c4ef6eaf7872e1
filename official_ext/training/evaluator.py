"""One pass over the validation split, on Orbit."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import orbit
import tensorflow as tf
import tf_keras

from official_ext.common import display, files
from official_ext.common.errors import UserError
from official_ext.config import ExperimentConfig
from official_ext.distribute import devices
from official_ext.distribute.cluster import Cluster
from official_ext.evaluation import confusion, keras_metrics
from official_ext.tasks.base.interface import AnyTask


@dataclasses.dataclass(frozen=True)
class Evaluation(display.Shown):
    """The result of scoring a model.

    Attributes:
        metrics: Numbers by name, None where undefined.
        details: The rest, as JSON, such as `confusion_matrix` and `worst_examples`.
    """

    metrics: dict[str, Any]
    details: dict[str, Any]

    @classmethod
    def of(cls, results: dict[str, Any]) -> "Evaluation":
        results = files.plain(results)
        metrics = {name: value for name, value in results.items() if value is None or isinstance(value, int | float)}
        return cls(metrics, {name: value for name, value in results.items() if name not in metrics})

    @property
    def intervals(self) -> dict[str, list[float]]:
        """By score, the low and high end of its 95% confidence interval."""
        return dict(self.details.get("intervals", {}))

    @property
    def too_few_to_score(self) -> dict[str, int]:
        """The classes whose scores say next to nothing, each with its number of independent examples."""
        return dict(self.details.get("too_few_to_score", {}))

    @property
    def unseen(self) -> "Evaluation | None":
        """The scores without the examples that the model learned from, and their copies. None if there are none."""
        return Evaluation.of(self.details["unseen"]) if "unseen" in self.details else None

    def is_too_few(self, name: str) -> bool:
        """Whether a score, such as `iou/road`, is that of one of those classes."""
        kind, _, owner = name.partition("/")
        return kind != "loss" and owner in self.details.get("too_few_to_score", ())

    def summary(self) -> dict[str, Any]:
        """What `eval --json` prints: the scores, and what is needed to read them."""
        notes: dict[str, Any] = {
            name: self.details[name] for name in ("intervals", "too_few_to_score") if name in self.details
        }
        return {**self.metrics, **notes, **({"unseen": unseen.summary()} if (unseen := self.unseen) else {})}

    def as_dict(self) -> dict[str, Any]:
        """What `eval --output` writes as scores.json. The packed resamples serve only to compare runs."""
        details = {name: value for name, value in self.details.items() if name not in ("resamples", "resampling")}
        return {**self.metrics, **details, **self.summary()}

    def __repr__(self) -> str:
        parts = [*display.scores(self.metrics), f"num_examples={self.metrics.get('num_examples')}"]
        return f"Evaluation({', '.join([*parts, *([f'unseen={unseen!r}'] if (unseen := self.unseen) else [])])})"

    def picture(self) -> display.Picture:
        """The first score that each class has; or, where they have none, the overall ones."""
        classes = set(self.details.get("classes") or ())
        parts = [(*name.partition("/")[::2], value) for name, value in self.metrics.items() if "/" in name]
        if own := [part for part in parts if part[0] != "loss" and part[1] in classes]:
            few = self.too_few_to_score
            values = {name + " (too few)" * (name in few): value for kind, name, value in own if kind == own[0][0]}
            return display.bars(own[0][0], values)
        return display.bars("scores", {name: self.metrics[name] for name in display.headline(self.metrics)})

    def metrics_to_show(self) -> dict[str, Any]:
        """`metrics`, less the scores of single classes where those are too many to chart or to print."""
        classes = self.details.get("classes")
        left_out = set(classes) if isinstance(classes, list) and len(classes) > confusion.MOST_IN_A_MATRIX else ()
        return {name: value for name, value in self.metrics.items() if name.partition("/")[2] not in left_out}


class Evaluator(orbit.AbstractEvaluator):
    """Scores a model. A task that aggregates in its own way is scored whole by each process.

    Attributes:
        batches_taken: Over all passes.
    """

    def __init__(self, config: ExperimentConfig, task: AnyTask, model: tf_keras.Model, cluster: Cluster) -> None:
        self._is_sharded = task.merges_scores
        cluster = cluster if self._is_sharded and not cluster.is_asynchronous else cluster.alone()
        self._config, self._task, self._model, self._cluster = config, task, model, cluster
        self.batches_taken = 0
        self._steps = -1 if self._is_sharded else config.trainer.validation_steps
        self._step = 0
        self._batch_losses: list[tuple[float, int]] = []
        with cluster.scope():
            self._metrics = task.build_metrics(training=False)
        self._dataset = cluster.distribute(functools.partial(task.build_packed_inputs, config.task.validation_data))
        compiled = config.trainer.eval_tf_function and not config.runtime.run_eagerly
        self._run_step = tf.function(self.eval_step) if compiled else self.eval_step

    def score(self, step: int, batches: int | None = None) -> Evaluation:
        """Scores the split, or only its first `batches`."""
        self._step, self._batch_losses = step, []
        with devices.explain_validation_oom(self._config), self._task.input_errors():
            return Evaluation.of(self.evaluate(tf.constant(batches or self._steps)))

    def evaluate(self, num_steps: tf.Tensor) -> dict[str, Any]:
        # Orbit's standard loop ends by waiting on every remote worker, a lost one included.
        state, iterator = None, iter(self._dataset)
        for _ in itertools.count() if int(num_steps) < 0 else range(int(num_steps)):
            try:
                outputs = self._run_step(iterator)
            except (StopIteration, tf.errors.OutOfRangeError):
                break
            state = self.eval_reduce(state, outputs)
            self.batches_taken += 1
        return self.eval_end(state)

    @tf.autograph.experimental.do_not_convert
    def eval_step(self, iterator: Iterator[Any]) -> Any:
        def replica_step(batch: Any) -> Any:
            batch = self._task.unpack_batch(batch)
            logs = self._task.validation_step(batch, model=self._model, metrics=self._metrics)
            return logs, tf.shape(tf.nest.flatten(batch)[0])[0]

        strategy = self._cluster.strategy
        return tf.nest.map_structure(strategy.experimental_local_results, strategy.run(replica_step, (next(iterator),)))

    def eval_reduce(self, state: Any = None, step_outputs: Any = None) -> Any:
        logs, sizes = step_outputs
        losses = logs.get(self._task.loss, [np.nan] * len(sizes))
        self._batch_losses += [(float(loss), int(size)) for loss, size in zip(losses, sizes, strict=True) if size]
        return self._task.aggregate_logs(state, logs)

    def eval_end(self, state: Any = None) -> dict[str, Any]:
        if not self._batch_losses:
            raise UserError("task.validation_data: it gave no batch. Check its path, and that no remainder is dropped.")
        sums = keras_metrics.drain(self._metrics)
        if self._is_sharded:
            states, parts = zip(*self._cluster.gather((state, sums)), strict=True)
            state, sums = (
                functools.reduce(lambda total, other: total.merge(other), states),
                keras_metrics.add(parts),
            )
        losses, sizes = zip(*self._batch_losses, strict=True)
        results = {"num_examples": sum(sizes), "validation_loss": np.average(losses, weights=sizes)}
        results.update(keras_metrics.results(self._metrics, sums))
        if state is not None:
            results.update(self._task.reduce_aggregated_logs(state, global_step=tf.constant(self._step, tf.int64)))
        return results
