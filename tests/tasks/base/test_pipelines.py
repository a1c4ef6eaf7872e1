"""A task's batches as a value for another process, and a task that does not change once it is built."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import official_ext
from official_ext.data.loader.batch_plan import Shard, TrainingPlan
from official_ext.tasks import Draw
from official_ext.tasks.classification.task import ClassificationTask
from official_ext.training import models
from tests import tiny

WORKER = """
import pickle, sys
batches = [plan.batch(3) for plan in pickle.load(sys.stdin.buffer)]
pickle.dump((batches, "tensorflow" in sys.modules), sys.stdout.buffer)
"""


def task_of(experiment):
    return models.make_task(official_ext.load_config(experiment, params_override=tiny.settings(experiment)))


def plan_of(task):
    return TrainingPlan(task.dataset["train"], task.targets, 4, task.augment, 0, range(10), Shard())


@pytest.mark.slow
def test_the_shipped_tasks_make_the_same_batches_in_a_process_with_no_tensorflow():
    tasks = [task_of(name) for name in ("vgg16_custom", "icnet_binary", "yolo_custom", "fcn_land_cover")]
    plans = list(map(plan_of, tasks))
    done = subprocess.run([sys.executable, "-c", WORKER], input=pickle.dumps(plans), stdout=subprocess.PIPE, check=True)
    batches, has_tensorflow = pickle.loads(done.stdout)
    assert not has_tensorflow
    for plan, batch in zip(plans, batches, strict=True):
        np.testing.assert_equal(vars(batch), vars(plan.batch(3)))


class Inverting(ClassificationTask):
    def augment(self, example, draw):
        example = ClassificationTask.augment(self, example, draw)
        return {**example, "image": 255 - example["image"]}

    def targets(self, example):
        return {**super().targets(example), "classes": np.array(len(self.info.classes))}


def test_a_subclass_keeps_its_own_methods_when_it_is_sent():
    plain = task_of("vgg16_custom")
    batch = pickle.loads(pickle.dumps(plan_of(Inverting(plain.task_config)))).batch(3)
    np.testing.assert_array_equal(batch.pixels, 255 - plan_of(plain).batch(3).pixels)
    assert batch.labels["classes"].tolist() == [4] * 4


def test_what_depends_on_the_run_gives_another_task():
    task = task_of("vgg16_custom")
    later = task.for_training(range(7, 10), 2)
    _, labels = next(iter(later.build_inputs(task.task_config.train_data)))
    assert labels["key"].numpy()[0].tolist() == [0, 7, 0]
    assert (task.remaining_steps, task.accumulation, later.accumulation) == (range(1), 1, 2)


def test_a_stored_runs_task_has_its_classes_from_the_start(tmp_path):
    class Eager(ClassificationTask):
        def __init__(self, params, logging_dir=None):
            super().__init__(params, logging_dir)
            self.count = lambda: len(self.info.classes)

    settings = official_ext.load_config("vgg16_custom", data=tmp_path / "gone").task
    stored = {"classes": ["a", "b"], "class_ids": None, "channels": 3, "dtype": "uint8", "statistics": {}}
    assert Eager(settings).for_stored_run(stored).count() == 2


def test_replacing_a_method_withdraws_what_was_claimed_for_it():
    class OwnLogs:
        def aggregate_logs(self, state, step_logs):
            return state

    mixed = type("Mixed", (OwnLogs, ClassificationTask), {})
    declared = type("Declared", (mixed,), {"merges_scores": True})
    assert [each.merges_scores for each in (ClassificationTask, mixed, declared)] == [True, False, True]
    assert mixed.sums_loss_terms


@pytest.mark.slow
def test_an_error_in_a_pipeline_arrives_as_itself(tmp_path, monkeypatch):
    def fails_later(self, example, draw: Draw):
        if draw.progress:
            raise KeyError("mine")
        return example

    monkeypatch.setattr(ClassificationTask, "augment", fails_later)
    with pytest.raises(KeyError, match="mine"):
        tiny.train("vgg16_custom", tmp_path)
