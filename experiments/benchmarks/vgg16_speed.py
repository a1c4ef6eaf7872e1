"""Training images/s of the full VGG16 at batch 128, input pipeline included, against PyTorch on a batch in memory.

The two take turns, so that a change in the machine's speed affects both.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import harness

ROUNDS = 3


def our_speed() -> float:
    override = {
        "trainer": {"train_steps": 15, "summary_interval": 3, "checkpoint_interval": 0},
        "tracking.report": False,
    }
    reference = "--recipe=reference"
    with tempfile.TemporaryDirectory() as scratch:
        harness.run(harness.train_command("vgg16_cifar10", "demo", Path(scratch), override, reference, "--mode=train"))
        return harness.steady_speed(Path(scratch))


def peer_speed(python: str) -> float:
    return float(harness.peer(python, "vgg16_torch.py", "--width=1", "--batch=128", "--steps=12")["images_per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer_python", required=True, help="A Python with peers/requirements.txt installed.")
    python = parser.parse_args().peer_python
    rounds = [(our_speed(), peer_speed(python)) for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    harness.report(ours=ours, pytorch=theirs, ratio=statistics.median(mine / other for mine, other in rounds))


if __name__ == "__main__":
    main()
