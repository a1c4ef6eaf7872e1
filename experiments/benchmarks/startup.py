"""Seconds from the start of a cached run to the end of its first step, against importing its libraries."""

import sys
import tempfile
from pathlib import Path

import harness

EXPERIMENTS = ("icnet_pets", "vgg16_cifar10", "fcn_land_cover", "yolo_custom")


def main() -> None:
    imports = [sys.executable, "-c", "import tensorflow, tf_keras, official.core.base_task, orbit"]
    import_s = min(harness.run(imports).wall_s for _ in range(2))
    for experiment in EXPERIMENTS:
        harness.run([*harness.COMMAND, "check", f"--experiment={experiment}", "--data=demo"])
        with tempfile.TemporaryDirectory() as scratch:
            override = {"trainer.train_steps": 1, "tracking.report": False}
            harness.run(harness.train_command(experiment, "demo", Path(scratch), override, "--mode=train"))
            first_step_s = harness.logged(Path(scratch), "train")[0]["elapsed_s"]
        harness.report(
            experiment=experiment, import_s=import_s, first_step_s=first_step_s, beyond_import_s=first_step_s - import_s
        )


if __name__ == "__main__":
    main()
