"""Training images/s of the full VGG16 at batch 128, input pipeline included, against PyTorch on a batch in memory."""

import argparse
import tempfile
from pathlib import Path

import harness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer_python", required=True, help="A Python with peers/requirements.txt installed.")
    flags = parser.parse_args()
    theirs = harness.peer(flags.peer_python, "vgg16_torch.py", "--width=1", "--batch=128", "--steps=12")[
        "images_per_second"
    ]
    with tempfile.TemporaryDirectory() as scratch:
        override = {
            "trainer": {"train_steps": 15, "summary_interval": 3, "checkpoint_interval": 0},
            "tracking.report": False,
        }
        reference = f"--config_file={harness.CONFIGS / 'vgg16_cifar10' / 'reference.yaml'}"
        harness.run(harness.train_command("vgg16_cifar10", "demo", Path(scratch), override, reference, "--mode=train"))
        ours = harness.steady_speed(Path(scratch))
    harness.report(ours=ours, pytorch=theirs, ratio=ours / theirs)


if __name__ == "__main__":
    main()
