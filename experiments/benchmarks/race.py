"""Wall time, from the start of the process, to reach a peer's final score. Our runs start with an empty cache."""

import argparse
import math
import statistics
import tempfile
from pathlib import Path

import harness

# Experiment, overlays, score, and the peer's script.
RACES = {
    "pets": ("icnet_pets", ["cpu.yaml"], "mean_iou", "unet.py"),
    "bccd": ("yolo_custom", ["cpu.yaml", "scratch.yaml"], "AP", "yolo11n.py"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("race", choices=RACES)
    parser.add_argument("--data", required=True)
    parser.add_argument("--peer_python", required=True, help="A Python with peers/requirements.txt installed.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="A new folder in which to keep our runs.")
    flags = parser.parse_args()
    experiment, overlays, score, script = RACES[flags.race]
    configs = [f"--config_file={harness.CONFIGS / experiment / name}" for name in overlays]

    peers, curves = [], []
    for seed in flags.seeds:
        peers.append(harness.peer(flags.peer_python, script, f"--data={flags.data}", f"--seed={seed}"))
        harness.report(**peers[-1])
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(flags.keep or scratch, f"{flags.race}-{seed}")
            command = harness.train_command(experiment, flags.data, folder, {"task.seed": seed}, *configs)
            finished = harness.run(command, OFFICIAL_EXT_CACHE_DIR=Path(scratch, "cache"))
            curves.append([(row["elapsed_s"], row[score]) for row in harness.logged(folder, "validation")])
        harness.report(ours=experiment, seed=seed, wall_s=finished.wall_s, curve=curves[-1])

    goal, peer_s = (statistics.median(peer[name] for peer in peers) for name in (score, "wall_s"))
    ours_s = statistics.median(next((when for when, value in curve if value >= goal), math.inf) for curve in curves)
    final = statistics.median(max(value for _, value in curve) for curve in curves)
    harness.report(
        race=flags.race, peer_score=goal, our_score=final, peer_s=peer_s, ours_s=ours_s, ratio=ours_s / peer_s
    )


if __name__ == "__main__":
    main()
