"""What only a real process shows: signals, exit statuses and standard error."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from official_ext.training.checkpoints import Checkpoints
from tests import tiny

# No score can improve by 10, so the run stops early, at step 50, only if the count survives each break.
CHANGES = {
    "trainer__train_steps": 1000,
    "trainer__validation_interval": 10,
    "trainer__checkpoint_interval": 5,
    "trainer__summary_interval": 4,
    "trainer__steps_per_loop": 1,
    "trainer__early_stopping": {"patience": 4, "min_delta": 10},
    "trainer__optimizer_config__ema__average_decay": 0.9,
}


def stop_after(run, line_start, number):
    override = json.dumps(tiny.settings("icnet_pets", **CHANGES))
    script = Path(__file__).parents[2] / "train.py"
    command = [sys.executable, script, "--experiment=icnet_pets", f"--model_dir={run}", f"--params_override={override}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        said = ""
        for line in process.stderr:
            said += line
            if line.startswith(line_start):
                process.send_signal(number)
    return process.returncode, said


@pytest.mark.slow
def test_a_run_survives_sigkill_sigterm_and_ctrl_c(tmp_path, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)  # Importing tf2onnx sets it.
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    tiny.train("icnet_pets", unbroken, **CHANGES)
    assert Checkpoints(unbroken).steps()[-1] == 50

    assert stop_after(broken, "Step 10,", signal.SIGKILL)[0] == -signal.SIGKILL
    for line, number in (("Step 20,", signal.SIGTERM), ("Step 40,", signal.SIGINT)):
        status, said = stop_after(broken, line, number)
        assert status == 128 + number, said
        assert f"saved at step {Checkpoints(broken).steps()[-1]}." in said and "Traceback" not in said
    assert "Resuming at step" in said and "runs on the CPU" in said
    assert "oneDNN" not in said and "tensorflow/core" not in said
    assert "tensorflow/core" in (broken / "train.log").read_text()

    tiny.train("icnet_pets", broken, **CHANGES)
    tiny.assert_same_tensors(broken, unbroken)
    tiny.assert_same_tensors(broken / "best", unbroken / "best")
    assert tiny.logged(broken) == tiny.logged(unbroken)
    elapsed = [json.loads(line)["elapsed_s"] for line in (broken / "metrics.jsonl").read_text().splitlines()]
    assert elapsed == sorted(elapsed)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["predict", "-h"]])
def test_help_imports_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "official_ext.cli", *arguments, "--verbose"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout.startswith("usage:") and "official_ext.cli.dispatch" in imported
    assert not imported & {"tensorflow", "matplotlib", "optuna", "mlflow"}
