"""The inner loop, on Orbit."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import orbit
import tensorflow as tf

from official_ext import replica
from official_ext.config import ExperimentConfig
from official_ext.distribute.cluster import Cluster
from official_ext.evaluation import keras_metrics
from official_ext.tasks.base.interface import AnyTask
from official_ext.training.learner import Learner

MOST_LOGS = 64
INPUT_WAIT = "input_wait_s"


class Trainer(orbit.StandardTrainer):
    """Runs the task's `train_step`. `run_steps` returns sums, which the caller may add over loops."""

    _train_iter: Any  # Orbit's iterator over the batches, made at the first step.

    def __init__(self, config: ExperimentConfig, task: AnyTask, learner: Learner, cluster: Cluster) -> None:
        self._task, self._learner, self._cluster = task, learner, cluster
        # TensorFlow refuses to read the clock in a deterministic graph.
        self._times_input = not config.runtime.deterministic
        self.can_accumulate = task.can_accumulate
        self._log_names: list[str] = []
        with cluster.scope():
            self.metrics = task.build_metrics(training=True)
            # The logs' names are known only once the step is traced, and a variable made then traces it twice.
            self._log_sums = tf.Variable(
                tf.zeros([MOST_LOGS], tf.float64),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.SUM,
            )
        with tf.device("/cpu:0"):
            self._input_wait = tf.Variable(0.0, dtype=tf.float64, trainable=False)
            self.batches_taken = tf.Variable(0, dtype=tf.int64, trainable=False)
        compiled = config.trainer.train_tf_function and not config.runtime.run_eagerly
        options = orbit.StandardTrainerOptions(compiled, compiled and config.trainer.train_tf_while_loop)
        batches = cluster.distribute(functools.partial(task.build_packed_inputs, config.task.train_data))
        super().__init__(batches, options)

    def run_steps(self, count: int) -> keras_metrics.Sums:
        """Trains for `count` steps. Returns this process's sums of the logs and of the metrics' variables."""
        with replica.using(self._cluster.collectives), self._task.input_errors():
            if self._cluster.is_asynchronous:
                # Orbit's loop would keep one worker busy at a time, and wait on a lost one.
                fed = self._train_iter = iter(self.train_dataset) if self._train_iter is None else self._train_iter
                self._cluster.schedule(self._update, (self._next_batch(fed) for _ in range(count)))
            else:
                self.train(tf.constant(count))
        logs = self._log_sums.numpy()
        sums = {name: logs[place] / self._cluster.replicas for place, name in enumerate(self._log_names)}
        sums[INPUT_WAIT] = self._input_wait.numpy() / self._cluster.size
        self._log_sums.assign(np.zeros(MOST_LOGS))
        self._input_wait.assign(0.0)
        return {**sums, **keras_metrics.drain(self.metrics)}

    def release_input(self) -> None:
        """Stops what makes batches. A thread that is running Python when the process exits hangs it."""
        self._train_iter = None
        self._task.close_inputs()

    @tf.autograph.experimental.do_not_convert
    def train_step(self, iterator: Iterator[Any]) -> None:
        self._update(self._next_batch(iterator))

    @tf.autograph.experimental.do_not_convert
    def _update(self, batch: Any) -> None:
        self._cluster.strategy.run(self._replica_step, args=(batch,))
        self._learner.global_step.assign_add(1)
        self._learner.update_average()

    def _next_batch(self, iterator: Iterator[Any]) -> Any:
        clock = tf.timestamp if self._times_input else lambda: tf.zeros([], tf.float64)
        # The clock starts once the previous update is done, not when the graph could first ask.
        with tf.control_dependencies([tf.identity(self._learner.optimizer.iterations)]):
            asked = clock()
        with tf.control_dependencies([asked]):
            batch = next(iterator)
        with tf.control_dependencies(tf.nest.flatten(self._cluster.strategy.experimental_local_results(batch))[:1]):
            given = clock()
            self.batches_taken.assign_add(1)
        self._input_wait.assign_add(given - asked)
        # A busy thread pool would otherwise put off reading the clock until the step is over.
        with tf.control_dependencies([given]):
            return tf.nest.map_structure(_held_back, batch, expand_composites=True)

    def _replica_step(self, batch: Any) -> None:
        learner, batch = self._learner, self._task.unpack_batch(batch)
        logs = self._task.train_step(batch, model=learner.model, optimizer=learner.optimizer, metrics=self.metrics)
        scalars = {name: tf.cast(value, tf.float64) for name, value in logs.items() if _is_scalar(value)}
        scalars[keras_metrics.LOSS] = scalars.pop(self._task.loss)
        if len(scalars) > MOST_LOGS:
            raise ValueError(f"train_step logs {len(scalars)} values; the limit is {MOST_LOGS}.")
        self._log_names[:] = scalars
        self._log_sums.assign_add(tf.pad(tf.stack(list(scalars.values())), [[0, MOST_LOGS - len(scalars)]]))


def _held_back(tensor: Any) -> Any:
    """The same tensor on the same device, after the current control dependencies."""
    if not tf.is_tensor(tensor):
        return tensor
    with tf.device(tensor.device):
        return tf.identity(tensor)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, float | int) or (tf.is_tensor(value) and value.shape.rank == 0)
