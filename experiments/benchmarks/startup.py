"""Seconds from the start of a cached run to the end of its first step, against importing its libraries."""

import sys
import tempfile
from pathlib import Path

import harness

EXPERIMENTS = ("icnet_pets", "vgg16_cifar10", "fcn_land_cover", "yolo_custom")


def main() -> None:
    # An orderly exit would add seconds that are no part of importing.
    imports = [sys.executable, "-c", "import os, tensorflow, tf_keras, official.core.base_task, orbit; os._exit(0)"]
    for experiment in EXPERIMENTS:
        harness.run([*harness.COMMAND, "check", f"--experiment={experiment}", "--data=demo"])
        import_s = harness.run(imports).wall_s
        with tempfile.TemporaryDirectory() as scratch:
            override = {"trainer.train_steps": 1, "tracking.report": False}
            harness.run(harness.train_command(experiment, "demo", Path(scratch), override, "--mode=train"))
            first_step_s = harness.logged(Path(scratch), "train")[0]["elapsed_s"]
        harness.report(
            experiment=experiment, import_s=import_s, first_step_s=first_step_s, beyond_import_s=first_step_s - import_s
        )


if __name__ == "__main__":
    main()
