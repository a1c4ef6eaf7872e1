"""When the manual's Slurm script requeues its job. `srun` and `scontrol` are mocks."""

import os
import subprocess

import pytest

from official_ext.common import files
from official_ext.training.run_directory import OUTCOME


@pytest.mark.parametrize(
    ("status", "outcome", "earlier", "is_requeued"),
    [
        (0, "finished", 0, False),
        (2, None, 0, False),
        (1, "diverged", 0, False),
        (1, "failed", 0, True),
        (137, None, 9, True),
        (143, "interrupted", 0, True),
        (143, "interrupted", 10, False),
    ],
)
def test_only_a_lost_rank_or_the_time_limit_requeues(tmp_path, pytestconfig, status, outcome, earlier, is_requeued):
    for name, code in (("srun", status), ("scontrol", 0)):
        (tmp_path / name).write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > {name}.arguments\nexit {code}')
        (tmp_path / name).chmod(0o755)
    (tmp_path / "my run").mkdir()
    if outcome:
        files.write_json(tmp_path / "my run" / OUTCOME, {"outcome": outcome, "step": 3})
    slurm = {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "8", "SLURM_RESTART_COUNT": str(earlier)}
    command = ["bash", pytestconfig.rootpath / "experiments/slurm/train.sbatch", "my run", "--data=my data"]
    result = subprocess.run(command, cwd=tmp_path, env={"PATH": f"{tmp_path}:{os.environ['PATH']}", **slurm})
    assert result.returncode == status
    assert (tmp_path / "srun.arguments").read_text().endswith("\n--model_dir=my run\n--data=my data\n")
    asked = [path.read_text().split() for path in tmp_path.glob("scontrol.arguments")]
    assert asked == [["requeue", "7"]] * is_requeued
