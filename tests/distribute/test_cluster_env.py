"""What is made of a launcher's variables, and which GPUs a process takes. The GPUs are mocks."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import tensorflow as tf

import official_ext
from official_ext.common.errors import UserError
from official_ext.config import RuntimeConfig
from official_ext.distribute import cluster_env, devices, horovod, multi_worker_mirrored, rendezvous, strategies

WORKERS = ["127.0.0.1:1", "127.0.0.1:2"]
GPUS = [tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU") for index in range(4)]


def tf_config(job="worker", index=0, **jobs):
    return {"TF_CONFIG": json.dumps({"cluster": jobs, "task": {"type": job, "index": index}})}


@pytest.fixture(autouse=True)
def environment():
    with mock.patch.dict(os.environ):
        yield os.environ


@pytest.mark.parametrize(
    ("variables", "asked", "expected"),
    [
        ({}, "mirrored", "mirrored"),
        ({"HOROVOD_SIZE": "2"}, "mirrored", "horovod"),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, "mirrored", "horovod"),
        ({"SLURM_STEP_NUM_TASKS": "4"}, "mirrored", "horovod"),
        ({"SLURM_STEP_NUM_TASKS": "1"}, "mirrored", "mirrored"),
        ({"SLURM_STEP_NUM_TASKS": "4"}, "one_device", "one_device"),
        ({"TF_CONFIG": "{}"}, "mirrored", "mirrored"),
        ({"SLURM_STEP_NUM_TASKS": "2", **tf_config(worker=WORKERS)}, "mirrored", "multi_worker_mirrored"),
        (tf_config(worker=WORKERS, ps=["127.0.0.1:3"]), "mirrored", "parameter_server"),
    ],
)
def test_a_launchers_processes_never_train_alone_by_default(environment, variables, asked, expected):
    environment.update(variables)
    assert cluster_env.strategy_for(asked) == expected
    assert strategies.processes_to_start(RuntimeConfig(distribution_strategy=asked, workers=3)) == 0


@pytest.mark.parametrize(
    ("variables", "asked", "message"),
    [
        ({"HOROVOD_SIZE": "2"}, "multi_worker_mirrored", "Use --strategy=horovod"),
        (tf_config(worker=WORKERS), "horovod", "Use --strategy=multi_worker_mirrored"),
        (tf_config(worker=WORKERS), "parameter_server", "needs one 'chief'"),
        (tf_config(worker=WORKERS, ps=["127.0.0.1:3"]), "multi_worker_mirrored", "has a 'ps' job"),
        (tf_config(index=2, worker=WORKERS), "mirrored", "has no worker 2"),
        (tf_config(worker=["nohost"]), "mirrored", "not host:port"),
        (tf_config(worker=WORKERS * 2), "mirrored", "given twice"),
        (tf_config("evaluator", worker=WORKERS, evaluator=["127.0.0.1:3"]), "mirrored", "continuous_eval"),
        ({"TF_CONFIG": "{"}, "mirrored", "^TF_CONFIG: "),
        ({"TF_CONFIG": "[1]"}, "mirrored", "^TF_CONFIG: "),
        ({"TF_CONFIG": json.dumps({"cluster": {"worker": WORKERS}})}, "mirrored", "'task' is missing"),
    ],
)
def test_a_cluster_that_does_not_fit_is_refused(environment, variables, asked, message):
    environment.update(variables)
    with pytest.raises(UserError, match=message):
        strategies.connect(RuntimeConfig(distribution_strategy=asked))


@pytest.mark.slow
def test_asking_for_horovod_without_it_prints_the_command(tmp_path):
    hidden = dict.fromkeys(["horovod", *(name for name in sys.modules if name.startswith("horovod."))])
    with mock.patch.dict(sys.modules, hidden), pytest.raises(UserError, match="official-ext install-horovod"):
        official_ext.train("vgg16_custom", model_dir=tmp_path / "run", strategy="horovod", workers=2)
    assert not (tmp_path / "run").exists()


def test_mpirun_needs_a_build_with_mpi(environment):
    environment["OMPI_COMM_WORLD_SIZE"] = "2"
    hvd = mock.Mock(is_initialized=lambda: False, mpi_built=lambda: False)
    with mock.patch.object(rendezvous, "import_horovod", lambda _: hvd), pytest.raises(UserError, match="without MPI"):
        horovod.connect(RuntimeConfig())
    hvd.init.assert_not_called()


SRUN = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}


@pytest.mark.parametrize(
    ("variables", "uses_gloo"),
    [
        (SRUN, True),
        ({**SRUN, "PMI_SIZE": "2", "PMI_RANK": "1"}, True),
        ({**SRUN, "PMI_SIZE": "2", "PMI_RANK": "1", "HOROVOD_CONTROLLER": "mpi"}, False),
        ({**SRUN, "PMI_SIZE": "8", "PMI_RANK": "5"}, False),  # MPICH's mpirun, whose daemons srun has started.
        ({**SRUN, "OMPI_COMM_WORLD_SIZE": "2"}, False),
    ],
)
def test_sruns_own_tasks_need_no_mpi(environment, variables, uses_gloo):
    environment.update(variables)
    with mock.patch.object(rendezvous, "join_slurm_step") as join:
        horovod._initialise(mock.Mock(), RuntimeConfig())
    assert join.called == uses_gloo


def test_a_shell_that_srun_started_under_pmi2_may_start_workers(environment):
    environment.update(SLURM_STEP_NUM_TASKS="1", SLURM_PROCID="0", PMI_SIZE="1", PMI_RANK="0")
    assert strategies.processes_to_start(RuntimeConfig(distribution_strategy="horovod", workers=3)) == 3


@pytest.mark.parametrize(("gpus", "expected"), [([], "AUTO"), (GPUS, "NCCL")])
def test_mirrored_workers_ask_for_nccl_on_gpus(environment, monkeypatch, gpus, expected):
    environment.update(tf_config(worker=WORKERS))
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: gpus)
    monkeypatch.setattr(multi_worker_mirrored, "_strategy", multi_worker_mirrored._strategy.__wrapped__)
    with mock.patch.object(multi_worker_mirrored, "_Strategy") as strategy:
        multi_worker_mirrored.MultiWorkerCluster(cluster_env.tf_config(), RuntimeConfig(), "")
    assert strategy.call_args.kwargs["communication_options"].implementation.name == expected


def policies_under_horovod(own):
    """Linux's scheduling policy of a thread that Horovod starts, and of its caller afterwards."""
    started = []

    def init():
        with ThreadPoolExecutor() as pool:
            started.append(pool.submit(os.sched_getscheduler, 0).result())

    def connect():
        os.sched_setscheduler(0, own, os.sched_param(0))
        horovod._initialise(mock.Mock(init=init), RuntimeConfig())
        return os.sched_getscheduler(0)

    with mock.patch.dict(os.environ, HOROVOD_SIZE="2"), ThreadPoolExecutor() as pool:
        after = pool.submit(connect).result()
    return started[0], after


def test_only_horovods_threads_become_batch_threads():
    assert policies_under_horovod(os.SCHED_OTHER) == (os.SCHED_BATCH, os.SCHED_OTHER)
    assert policies_under_horovod(os.SCHED_IDLE) == (os.SCHED_IDLE, os.SCHED_IDLE)


@pytest.mark.slow  # It needs Horovod, which `make quick` does not build.
def test_slurms_variables_become_gloos(environment, monkeypatch):
    monkeypatch.setattr(cluster_env, "is_listening", mock.Mock(return_value=True))
    slurm = {"STEP_TASKS_PER_NODE": "2(x2),1", "STEP_NODELIST": "gpu[07-08,11],big", "JOB_ID": "5", "STEP_ID": "1"}
    environment.update({f"SLURM_{name}": value for name, value in slurm.items()}, SLURM_PROCID="3", SLURM_LOCALID="1")
    with pytest.raises(UserError, match="HOROVOD_GLOO_IFACE"):
        rendezvous.join_slurm_step(1)
    environment["HOROVOD_GLOO_IFACE"] = "ib0"
    rendezvous.join_slurm_step(1)
    names = ["RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "GLOO_RENDEZVOUS_ADDR", "GLOO_RENDEZVOUS_PORT"]
    assert [environment[f"HOROVOD_{name}"] for name in names] == ["3", "5", "1", "2", "1", "gpu07", "20081"]
    environment["SLURM_LOCALID"] = "0"
    with pytest.raises(UserError, match="distribution=block"):
        rendezvous.join_slurm_step(1)


@pytest.fixture
def four_gpus():
    """TensorFlow as the device code sees it on such a machine."""
    fake = mock.MagicMock()
    fake.config.list_physical_devices.return_value = GPUS
    fake.config.experimental.get_device_details.return_value = {"device_name": "Mock"}
    with mock.patch.object(devices, "tf", fake), mock.patch.object(strategies, "tf", fake):
        yield fake
    strategies._collective_strategy.cache_clear()


@pytest.mark.parametrize(("settings", "count"), [({}, 4), ({"num_gpus": 3}, 3), ({"workers": 2}, 2)])
def test_mirrored_takes_the_gpus_that_it_may(four_gpus, settings, count):
    assert (
        strategies.connect_mirrored(RuntimeConfig(**settings)).description
        == f"{count} x Mock, as {count} mirrored replicas"
    )
    four_gpus.config.set_visible_devices.assert_called_once_with(GPUS[:count], "GPU")
    four_gpus.distribute.MirroredStrategy.assert_called_once_with([f"/gpu:{index}" for index in range(count)])
    assert four_gpus.config.experimental.set_memory_growth.call_args_list == [mock.call(g, True) for g in GPUS[:count]]


def test_xla_and_determinism_are_for_gpus_only(four_gpus):
    strategies.connect_mirrored(RuntimeConfig(num_gpus=0, enable_xla=True, deterministic=True))
    four_gpus.config.set_visible_devices.assert_called_once_with([], "GPU")
    four_gpus.config.optimizer.set_jit.assert_called_once_with(False)
    four_gpus.config.experimental.enable_op_determinism.assert_not_called()
    strategies.connect_mirrored(RuntimeConfig(enable_xla=True))
    four_gpus.config.optimizer.set_jit.assert_called_with("autoclustering")
    strategies.connect_mirrored(RuntimeConfig(deterministic=True))
    four_gpus.config.experimental.enable_op_determinism.assert_called_once()


def test_each_local_rank_has_a_gpu_of_its_own(four_gpus, environment):
    assert strategies.processes_to_start(RuntimeConfig(distribution_strategy="horovod")) == 4
    hvd = mock.Mock(rank=lambda: 6, size=lambda: 8, local_rank=lambda: 2, local_size=lambda: 4)
    with mock.patch.object(rendezvous, "import_horovod", lambda _: hvd):
        assert horovod.connect(RuntimeConfig()).replicas == 8
    four_gpus.config.set_visible_devices.assert_called_once_with([GPUS[2]], "GPU")
    with mock.patch.object(rendezvous, "import_horovod", lambda _: hvd):
        environment[cluster_env.GPU_INDEX] = "3"  # After a restart that left a GPU out.
        horovod.connect(RuntimeConfig())
    four_gpus.config.set_visible_devices.assert_called_with([GPUS[3]], "GPU")
    assert devices.one_gpu(RuntimeConfig(num_gpus=0), 5) == []
    with pytest.raises(UserError, match="this machine has 1"):
        devices.one_gpu(RuntimeConfig(num_gpus=1), 1)
    environment["SLURM_GPUS_PER_TASK"] = "1"
    assert devices.one_gpu(RuntimeConfig(num_gpus=1), 1) == GPUS[:1]


@pytest.mark.parametrize("settings", [{"num_gpus": 5}, {"workers": 5}])
def test_too_few_gpus_are_refused(four_gpus, settings):
    with pytest.raises(UserError, match=r"5.*4"):
        strategies.connect_mirrored(RuntimeConfig(**settings))


def test_buckets_hold_one_type_and_every_tensor_once():
    sizes = [(3 << 20, tf.float32), (1, tf.int64), (2 << 20, tf.float32), (5, tf.float32)]
    assert list(horovod.buckets([tf.TensorSpec([size], dtype) for size, dtype in sizes])) == [[0, 2], [3], [1]]


@pytest.mark.parametrize("strategy", ["mirrored", *cluster_env.MULTI_PROCESS_STRATEGIES])
def test_each_overlay_picks_its_strategy(request, strategy):
    overlay = request.config.rootpath / "configs" / "runtime" / f"{strategy}.yaml"
    assert official_ext.load_config("icnet_custom", config_file=overlay).runtime.distribution_strategy == strategy
