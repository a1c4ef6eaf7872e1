"""Batches from worker processes, and in the compact form in which they travel to a device."""

import functools
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import tensorflow as tf
from PIL import Image

import official_ext
from official_ext.common import environment, plugins
from official_ext.common.logs import log
from official_ext.data.cache import decoded
from official_ext.data.loader import batch_plan
from official_ext.data.workers import pool, shared_memory
from official_ext.data.workers.pool import NAME, WorkerDiedError, Workers
from official_ext.distribute import cluster
from official_ext.tasks.classification.task import ClassificationTask
from official_ext.training import callbacks, models
from tests import tiny

TASKS_FILE = Path(__file__).with_name("worker_tasks.py")
FAMILIES = ("vgg16_custom", "icnet_binary", "yolo_custom", "fcn_land_cover")


def running_workers():
    alive = [each for each in psutil.Process().children() if each.status() != psutil.STATUS_ZOMBIE]
    return [each for each in alive if NAME in each.cmdline()]


def task_of(experiment, **changes):
    return models.make_task(official_ext.load_config(experiment, params_override=tiny.settings(experiment, **changes)))


def arrays(batches, count=3):
    return list(batches.take(count).as_numpy_iterator())


def unpacked(task, batches):
    return [tf.nest.map_structure(np.asarray, task.unpack_batch(batch)) for batch in batches.take(3)]


@pytest.fixture
def warnings(caplog):
    log.addHandler(caplog.handler)
    yield lambda: [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    log.removeHandler(caplog.handler)


@pytest.fixture
def imported():
    (path,) = plugins.load([TASKS_FILE])
    return next(sys.modules[name] for name, file in plugins.imported_files().items() if file == path)


@pytest.fixture
def remote(imported, tmp_path):
    """Makes a Job of the imported file run in one worker. `remote.failures` has the reasons why it could not."""
    pool = Workers()

    def make():
        job = imported.Job(os.getpid(), tmp_path / "marker")
        return pool.function(job, 1, make.failures.append, job.probe)

    make.failures = []
    yield make
    pool.close()
    assert not running_workers()


def test_a_shared_file_is_used_again_only_when_nothing_refers_to_its_arrays():
    rng, files, used, held = np.random.default_rng(0), shared_memory.SharedFiles(), set(), []
    files.most_lent = 3
    for turn, size in enumerate(rng.integers(0, 3000, 40) * (rng.random(40) < 0.9)):
        value = [rng.random((size, 3)).astype(np.float16), np.eye(3)[::2], "text", rng.integers(0, 9, size, np.uint8)]
        used.add(file := files.take())
        found = files.read(file, shared_memory.write(file.descriptor, value))
        np.testing.assert_equal(found, value)
        held.append((found[0].reshape(-1)[1:], value[0].reshape(-1)[1:]))
        del found
        held = held[-2:] if turn < 20 else held
        for view, expected in held:
            np.testing.assert_array_equal(view, expected)
    assert len(used) == 4


def test_a_worker_runs_an_imported_files_code_and_its_errors_and_messages_arrive(remote, warnings):
    call, before = remote(), set(os.listdir("/dev/shm"))
    first = call("log")
    assert first["pid"] != os.getpid() and not first["tensorflow"] and first["values"].tolist() == [0, 1, 2, 3, 4]
    assert warnings() == ["Said in a worker: True"] and set(os.listdir("/dev/shm")) <= before
    with pytest.raises(LookupError, match="mine"):
        call("raise")
    os.kill(first["pid"], signal.SIGTERM)  # As a scheduler does, while the trainer still has to save.
    assert call("")["pid"] == first["pid"] and not remote.failures


def test_a_dead_worker_is_replaced_and_a_call_that_keeps_killing_them_ends_the_run(remote, warnings):
    call = remote()
    assert call("die once")["pid"] != os.getpid()
    (said,) = warnings()
    assert said.startswith("Input worker 1 ") and "killed by SIGKILL" in said
    with pytest.raises(WorkerDiedError, match=r"Input worker 4 .* SIGKILL.*num_workers"):
        call("die")


def test_a_function_whose_state_does_not_reach_a_worker_runs_here(remote, imported, monkeypatch):
    monkeypatch.setitem(imported.STATE, "offset", 10)
    call = remote()
    assert [call("")["values"][0] for _ in range(2)] == [10, 10]
    (reason,) = remote.failures
    assert "differently in another process" in reason


def test_a_notebooks_task_gives_its_batches_on_threads_and_says_so(warnings):
    def augment(self, example, draw):
        return ClassificationTask.augment(self, example, draw)

    plain = task_of("vgg16_custom")
    settings = task_of("vgg16_custom", task__train_data__num_workers=2).task_config
    cell = type("Cell", (ClassificationTask,), {"augment": augment, "__module__": "__main__"})(settings)
    np.testing.assert_equal(*(arrays(each.build_inputs(each.task_config.train_data)) for each in (cell, plain)))
    (said,) = warnings()
    assert "on threads" in said and "Cell is defined in a notebook" in said and not running_workers()


UNGUARDED_SCRIPT = """
import functools, signal, time
from official_ext.data.workers.pool import Workers
print("script", flush=True)
call = Workers().function(functools.partial(eval), 1, print, bytes)
call("print(__import__('os').getpid(), flush=True) or __import__('re').match('(a+)+b', 'a' * 99)")
"""


@pytest.mark.slow
def test_a_stuck_worker_dies_with_its_trainer_and_never_runs_the_script(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, text=True) as trainer:
        assert trainer.stdout.readline() == "script\n"
        worker = psutil.Process(int(trainer.stdout.readline()))
        trainer.kill()
        try:
            # The pipe ends only when the worker, which shares it, is gone too.
            assert trainer.communicate(timeout=60)[0] == ""
        except subprocess.TimeoutExpired:
            worker.kill()
            raise


@pytest.mark.parametrize("experiment", FAMILIES)
def test_packed_batches_from_a_worker_unpack_to_those_of_threads(experiment, warnings):
    plain, task = task_of(experiment), task_of(experiment, task__train_data__num_workers=1)
    for params in (task.task_config.train_data, task.task_config.validation_data):
        packed = task.build_packed_inputs(params, tf.distribute.InputContext())
        if params.is_training:
            assert packed.element_spec.inputs["images"].dtype == task.info.dtype
        expected = arrays(plain.build_inputs(params.replace(num_workers=0)))
        np.testing.assert_equal(unpacked(task, packed), expected)
    assert len(running_workers()) == 1 and not warnings()
    task.close_inputs()
    assert not running_workers()


def test_detection_targets_travel_in_a_fraction_of_their_room():
    task = task_of("yolo_custom", task__model__input_size=[640, 640])
    (batch,) = arrays(task.build_packed_inputs(task.task_config.train_data, tf.distribute.InputContext()), 1)
    dense = 4 * 3 * (80**2 + 40**2 + 20**2) * 5 * 4
    assert sum(each.nbytes for each in tf.nest.flatten((batch.labels, batch.sparse))) < dense / 10


@pytest.mark.parametrize("share", [0, 0.001, 0.6, 1])
def test_a_sparse_label_loses_nothing(share):
    rng = np.random.default_rng(0)
    label = np.where(rng.random((3, 4, 700)) < share, rng.normal(size=(3, 4, 700)), 1)
    places, values = batch_plan.sparse(list(label), 1)
    rebuilt = np.ones(label.size)
    rebuilt[places] = values
    np.testing.assert_array_equal(rebuilt.reshape(label.shape), label)


def test_a_subclass_with_its_own_sizes_or_inputs_keeps_them():
    class AnySize(ClassificationTask):
        def augment(self, example, draw):
            return {**example, "image": example["image"][: draw.rng.integers(20, 32)]}

    class Negated(ClassificationTask):
        def build_inputs(self, params, input_context=None):
            return super().build_inputs(params, input_context).map(lambda images, labels: (-images, labels))

    settings = task_of("vgg16_custom").task_config
    for task in (AnySize(settings), Negated(settings)):
        packed = task.build_packed_inputs(settings.train_data, tf.distribute.InputContext())
        np.testing.assert_equal(unpacked(task, packed), arrays(task.build_inputs(settings.train_data)))


def test_nothing_in_the_input_makes_determinism_take_it_serially():
    task = task_of("vgg16_custom")
    serialized = task.build_inputs(task.task_config.train_data)._as_serialized_graph().numpy()
    functions = tf.compat.v1.GraphDef.FromString(serialized).library.function
    assert "PyFuncStateless" in {node.op for each in functions for node in each.node_def}
    assert not any(each.signature.is_stateful for each in functions)


def test_one_replica_outside_a_strategy_gets_its_own_share_prefetched():
    task, context = task_of("yolo_custom"), tf.distribute.InputContext(2, 1, 2)
    build = functools.partial(task.build_packed_inputs, task.task_config.train_data)
    step = tf.function(lambda iterator: task.unpack_batch(next(iterator)))
    iterator = iter(cluster.prefetched(build, context, "/cpu:0"))
    for expected in arrays(task.build_inputs(task.task_config.train_data, context), 2):
        np.testing.assert_equal(tf.nest.map_structure(np.asarray, step(iterator)), expected)


def test_a_run_that_resumes_with_other_workers_ends_as_one_with_none(tiny_run, tmp_path):
    seen = []
    options = tiny.crash_at(callbacks.Validated, 2)
    options["listeners"].insert(0, lambda event: seen.append(len(running_workers())))
    with pytest.raises(tiny.CrashError):
        tiny.train("vgg16_custom", tmp_path, options, **tiny.AVERAGED, task__train_data__num_workers=2)
    assert max(seen) == 2 and not running_workers()
    tiny.train("vgg16_custom", tmp_path, **tiny.AVERAGED, task__train_data__num_workers=1)
    tiny.assert_same_tensors(tmp_path, tiny_run("vgg16_custom"))
    assert tiny.logged(tmp_path) == tiny.logged(tiny_run("vgg16_custom")) and not running_workers()


@pytest.mark.parametrize(
    ("machine", "quota", "share"),
    [
        ([range(48)] * 8, np.inf, 6),
        ([range(6), range(6, 12)], np.inf, 6),
        ([range(9)] * 3 + [range(9, 18)], np.inf, 3),
        ([range(64)] * 2, 8, 4),
        ([range(2)] * 4, np.inf, 1),
    ],
)
def test_ranks_share_a_machines_cores(machine, quota, share):
    assert pool.fair_share(machine[0], machine, quota) == share


def test_the_default_number_of_workers():
    cases = {(2, 0): 0, (32, 0): 4, (1, 1): 0, (2, 1): 1, (6, 1): 5, (96, 1): 8, (48, 8): 40, (8, 8): 4}
    assert {case: pool.default_count(*case) for case in cases} == cases


def test_a_large_split_is_checked_in_workers_with_the_same_outcome(tmp_path, monkeypatch):
    for number in range(40):
        path = tmp_path / "data" / "train" / "ab"[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8 + number, 8), (number, 0, 0)).save(path)
    (tmp_path / "data/train/b/7.png").write_bytes(b"broken")

    def opened(cache):
        settings = {"task.data.cache_dir": str(tmp_path / cache), "task.data.holdout_stratify": False}
        config = official_ext.load_config("vgg16_custom", data=tmp_path / "data", params_override=settings)
        dataset = models.make_task(config).dataset
        return [(dataset[name].summary.to_json(), list(dataset[name].sample(99))) for name in ("train", "validation")]

    expected, replies, call = opened("threads"), [], Workers.call
    monkeypatch.setattr(decoded, "ITEMS_FOR_A_WORKER", 10)
    monkeypatch.setattr(environment, "usable_cores", lambda: 2)
    monkeypatch.setattr(Workers, "call", lambda *given: replies.append(reply := call(*given)) or reply)
    np.testing.assert_equal(opened("workers"), expected)
    assert len(replies) == 3 and all(reply.stored for reply in replies) and not running_workers()
    assert sum(len(summary["problems"]) for summary, _ in expected) == 1
