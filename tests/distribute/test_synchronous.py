"""Two replicas under each synchronous strategy, in real processes, against one device in this one."""

import functools
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from official_ext.common.errors import StoppedBySignalError
from official_ext.data.source import UNLABELLED
from official_ext.distribute import launcher
from official_ext.distribute.failures import RankFailedError
from official_ext.training import callbacks
from official_ext.training.checkpoints import Checkpoints
from official_ext.training.run_directory import RunDirectory
from tests import tiny
from tests.distribute import cases

pytestmark = pytest.mark.slow

STRATEGIES = ["mirrored", "horovod", "multi_worker_mirrored"]
TIMES = {"elapsed_s", "images_per_second", "input_wait_share"}


@pytest.fixture(scope="module")
def teachers(tiny_run):
    with pytest.MonkeyPatch.context() as patch:
        for name in cases.STUDENTS:
            patch.setenv(f"TEACHER_OF_{name}", str(tiny_run(name)))
        yield


@pytest.fixture(scope="module")
def one_device(tmp_path_factory, teachers):
    folder = tmp_path_factory.mktemp("one_device")

    def keep_first_labels(event):
        if isinstance(event, callbacks.Started) and event.config.experiment in cases.TASKS:
            _, labels = next(iter(event.task.build_inputs(event.config.task.train_data)))
            np.savez(event.run.path / "labels.npz", **labels)

    for name in [*cases.COMPARED, "unbroken"]:
        cases.train(folder, name, listeners=[keep_first_labels])
    with pytest.raises(StoppedBySignalError):
        cases.train(folder, "begun_on_one", listeners=[cases.at(3, cases.signal_self)])
    return folder


def new_folder(tmp_path_factory, strategy, one_device):
    folder = tmp_path_factory.mktemp(strategy, numbered=False)
    shutil.copytree(one_device / "begun_on_one", folder / "begun_on_one")
    return folder


def launch_until_killed(strategy, function, folder):
    with pytest.raises(RankFailedError) as caught:
        launcher.launch(strategy, 2, functools.partial(getattr(cases, function), folder=folder, strategy=strategy))
    assert str(caught.value).startswith("Rank 1 was killed by SIGKILL"), caught.value
    assert "my last words" in str(caught.value)


@pytest.fixture(scope="module")
def mirrored(one_device, tmp_path_factory, request):
    folder = new_folder(tmp_path_factory, "mirrored", one_device)
    subprocess.run([sys.executable, "-m", cases.__name__, folder], cwd=request.config.rootpath, check=True)
    return folder


@pytest.fixture(scope="module")
def horovod(one_device, tmp_path_factory):
    folder = new_folder(tmp_path_factory, "horovod", one_device)
    launcher.launch("horovod", 2, functools.partial(cases.run_all, folder=folder, strategy="horovod"))
    return folder


@pytest.fixture(scope="module")
def multi_worker_mirrored(one_device, tmp_path_factory):
    folder = new_folder(tmp_path_factory, "multi_worker_mirrored", one_device)
    launch_until_killed("multi_worker_mirrored", "run_all_and_die", folder)
    return folder


@pytest.fixture(params=STRATEGIES)
def two_replicas(request):
    return request.getfixturevalue(request.param)


def assert_same_state(run, expected_run, tolerance, root=""):
    found, expected = tiny.tensors(run, root), tiny.tensors(expected_run, root)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=0, atol=tolerance, err_msg=name)


def rows(run):
    """The numbers of metrics.jsonl that are defined, and are not times."""
    return [
        {key: value for key, value in row.items() if key not in {"split", *TIMES} and value is not None}
        for row in RunDirectory(run).read_metrics()
    ]


def errors(folder):
    """Each run's exit status and message, which every rank must share."""
    chiefs, *others = (json.loads(path.read_text()) for path in sorted(folder.glob("errors-*.json")))
    assert others == ([] if folder.name == "mirrored" else [chiefs])
    return chiefs


def test_the_comparison_is_a_hard_one(one_device):
    def labels(name):
        return np.load(one_device / name / "labels.npz")

    ignored = (labels("icnet_custom")["mask"] == UNLABELLED).reshape(2, -1).sum(1)
    assert ignored[0] != ignored[1]
    boxes = labels("yolo_custom")["box_counts"][:, 1].reshape(2, -1).sum(1)
    assert boxes[0] != boxes[1]
    assert all(rows(one_device / name)[0]["loss/teacher_features"] > 0 for name in cases.STUDENTS)
    assert rows(one_device / "yolo_custom")[-1]["AP50"] > 0
    assert [rows(one_device / name)[-1]["num_examples"] for name in ("yolo_custom", "one_example")] == [5, 1]


@pytest.mark.parametrize(
    ("two_replicas", "name"),
    [(strategy, name) for strategy, names in cases.COMPARED_UNDER.items() for name in names],
    indirect=["two_replicas"],
)
def test_weights_and_scores_match_one_device(two_replicas, one_device, name):
    tolerance = 5e-3 if name == "float16" else 1e-4
    assert_same_state(two_replicas / name, one_device / name, tolerance, "model")
    if name == "one_example":
        assert_same_state(two_replicas / name, one_device / name, tolerance, "ema")
    found, expected = rows(two_replicas / name), rows(one_device / name)
    assert found == [pytest.approx(row, rel=tolerance * 10, abs=1e-6) for row in expected]


@pytest.mark.parametrize("name", cases.AS_ON_GPUS)
def test_the_all_reduce_of_gpus_matches_one_device(mirrored, one_device, name):
    assert json.loads((mirrored / "collective/chosen.json").read_text()) == "CollectiveAllReduce"
    assert_same_state(mirrored / "collective" / name, one_device / name, 5e-3 if name == "float16" else 1e-4, "model")


def test_a_signal_to_one_rank_stops_all_and_the_resume_is_exact(two_replicas):
    status, message = errors(two_replicas)["signalled"]
    assert (status, message[:38]) == (143, "Stopped by SIGTERM and saved at step 3")
    assert_same_state(two_replicas / "signalled", two_replicas / "unbroken", 0)
    assert rows(two_replicas / "signalled") == rows(two_replicas / "unbroken")


def test_a_callback_on_the_chief_saves_and_stops_all_and_the_resume_is_exact(two_replicas):
    assert Checkpoints(two_replicas / "stopped").steps() == [1, 2, 3, 4, 6, 8]
    assert_same_state(two_replicas / "stopped", two_replicas / "unbroken", 0)
    assert rows(two_replicas / "stopped") == rows(two_replicas / "unbroken")


def test_a_run_goes_on_with_another_number_of_replicas(two_replicas, one_device):
    cases.train(two_replicas, "begun_on_two")
    for name in ("begun_on_one", "begun_on_two"):
        assert_same_state(two_replicas / name, one_device / "unbroken", 1e-4)


def test_a_job_that_loses_a_rank_goes_on_by_itself_bit_for_bit(horovod, tmp_path, request):
    overrides = json.dumps({**cases.LONG, "runtime.max_restarts": 1, "tracking.report": False})
    flags = ["--experiment=test_colour", "--import=tests.distribute.lost_rank", f"--params_override={overrides}"]
    command = [sys.executable, "-m", "official_ext.cli", "train", *flags, "--strategy=horovod", "--workers=2"]
    environment = {**os.environ, "PYTHONPATH": str(request.config.rootpath)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "starts").read_text().split() == ["0", "4"]
    (run,) = (tmp_path / "runs").iterdir()
    for shown in (result.stderr, (run / "train.log").read_text()):
        assert shown.count("Rank 1 was killed by SIGKILL") == shown.count("Restart 1 of 1") == 1
    assert_same_state(run, horovod / "unbroken", 0)
    assert rows(run) == rows(horovod / "unbroken")


def test_two_ranks_start_at_once_on_tfds_data_that_is_not_prepared(horovod):
    assert len((horovod / "tfds" / "prepared_by").read_text().split()) == 1
    assert rows(horovod / "on_tfds" / "vgg16_custom")[-1]["num_examples"] == 8


def test_a_killed_run_goes_on_with_one_device(multi_worker_mirrored):
    cases.train(multi_worker_mirrored, "killed")
    assert_same_state(multi_worker_mirrored / "killed", multi_worker_mirrored / "unbroken", 1e-4)


def test_refusals_reach_every_rank_and_only_the_chief_writes(two_replicas):
    found = errors(two_replicas)
    assert found["odd_batch"] == [
        2,
        "task.train_data.global_batch_size: 5 does not divide among 2 replicas. Use 4 or 6.",
    ]
    assert found["unbroken"][0] == 2 and "task.seed: was 0, now 1" in found["unbroken"][1]
    if two_replicas.name != "mirrored":
        assert found["other_data"][0] == 2 and "Rank 1 differs from the chief in the data" in found["other_data"][1]
    assert not (two_replicas / "unused").exists()


def test_compressed_gradients_are_near_but_not_equal(horovod):
    assert_same_state(horovod / "compressed", horovod / "unbroken", 5e-3)
    with pytest.raises(AssertionError):
        assert_same_state(horovod / "compressed", horovod / "unbroken", 1e-6)
