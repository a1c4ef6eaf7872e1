import os
from unittest import mock

import pytest

from official_ext.common import environment
from official_ext.distribute import cluster_env

SLURM = {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "4", "HOROVOD_LOCAL_SIZE": "4"}
MPI = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}


def assert_warns(warnings, expected):
    assert [expected in warning for warning in warnings] == [True] * bool(expected)


@pytest.mark.parametrize(
    ("variables", "cores", "machine", "expected"),
    [
        (SLURM, 1, 64, "--cpus-per-task=16"),
        ({**SLURM, "SLURM_CPUS_PER_TASK": "8"}, 2, 64, "both sbatch and srun"),
        ({**SLURM, "SLURM_CPUS_PER_TASK": "2"}, 2, 64, ""),
        (SLURM, 16, 64, ""),
        (SLURM, 1, 4, ""),
        (MPI, 2, 64, "--bind-to none"),
        (MPI, 64, 64, ""),
        ({}, 1, 64, ""),
        ({**SLURM, "SLURM_GPUS_PER_TASK": "1"}, 16, 64, "--gpus-per-node=4"),
        ({**SLURM, "SLURM_GPUS_PER_TASK": "1", "HOROVOD_LOCAL_SIZE": "1"}, 16, 64, ""),
    ],
)
def test_a_binding_that_starves_or_hides_gpus_is_warned_of(monkeypatch, variables, cores, machine, expected):
    monkeypatch.setattr(environment, "usable_cores", lambda: cores)
    with mock.patch.dict(os.environ, variables), mock.patch("os.cpu_count", lambda: machine):
        assert_warns(cluster_env.binding_warnings(), expected)


@pytest.mark.parametrize(
    ("is_ours", "settings", "expected"),
    [
        (False, ("mirrored", 0, None), ""),
        (False, ("mirrored", 2, None), "max_restarts has no effect"),
        (False, ("horovod", 2, 1), "max_restarts has no effect"),
        (True, ("horovod", 2, 1), ""),
        (True, ("horovod", 0, 1), "min_workers has no effect while"),
        (True, ("parameter_server", 2, 1), "min_workers has no effect under"),
    ],
)
def test_restart_settings_that_cannot_act_are_warned_of(monkeypatch, is_ours, settings, expected):
    if is_ours:
        monkeypatch.setenv(cluster_env.LOCAL_RANK, "0")
    assert_warns(cluster_env.restart_warnings(*settings), expected)
