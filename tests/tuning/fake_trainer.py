"""Stands in for `train` where the sweep's logic is tested: it writes a run's files at once, without TensorFlow.

Its score rises with each validation towards a peak at `task.weight_decay` 0.3. `task.seed` picks how it ends.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import yaml

DIVERGES, CRASHES, IS_REFUSED, LAGS, FILLS_THE_DISK = 101, 102, 103, 104, 105

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    task = yaml.load((folder / "trial.yaml").read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))["task"]
    (folder / "metadata.json").write_text(json.dumps({"format_version": 1, "train_steps": 3}))
    (folder / "saw_uri").write_text(str(len(os.environ.get("MLFLOW_TRACKING_URI", ""))))
    if task["seed"] == DIVERGES:
        sys.exit("error: The loss is nan at step 1: training diverged.")
    if task["seed"] == CRASHES:
        os.kill(os.getpid(), signal.SIGKILL)
    if task["seed"] == IS_REFUSED:
        print("error: task.seed: not that one.")
        sys.exit(2)
    if task["seed"] == FILLS_THE_DISK and not (folder / "freed").exists():
        sys.exit("error: The checkpoint ckpt-1 cannot be written: No space left on device.")
    for step in (1, 2, 3):
        score = 0.0 if task["seed"] == LAGS else step / 3 - abs(task["weight_decay"] - 0.3) / 10
        with open(folder / "metrics.jsonl", "a") as file:
            print(json.dumps({"step": step, "split": "validation", "elapsed_s": step, "mean_iou": score}), file=file)
        if task["seed"] == LAGS and step == 2:
            time.sleep(600)
