"""Wall time, from the start of the process, to reach a peer's final score. Our runs start with an empty cache.

With each seed the peer runs and then we do, so that a drift in the machine's speed affects both.
"""

import argparse
import math
import statistics
import tempfile
from pathlib import Path

import harness

QUICK_SEGMENT = ["--image_size=140", "--steps=400", "--params_override=task.feature_cache.views=1"]
# Experiment, its flags, score, and the peer's script.
RACES = {
    "pets": ("icnet_pets", [], "mean_iou", "unet.py"),
    "pets_segment": ("segment", QUICK_SEGMENT, "mean_iou", "unet.py"),
    "bccd": ("yolo_custom", ["--recipe=scratch"], "AP", "yolo11n.py"),
}


def our_curve(race: str, data: str, seed: int, goal: float, keep: Path | None) -> list[tuple[float, float]]:
    """(seconds, score) at each validation, up to the first that reaches the goal."""
    experiment, flags, score, _ = RACES[race]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(keep or scratch, f"{race}-{seed}")

        def curve() -> list[tuple[float, float]]:
            return [(row["elapsed_s"], row[score]) for row in harness.logged(folder, "validation")]

        harness.run_until(
            harness.train_command(experiment, data, folder, {"task.seed": seed}, *flags),
            lambda: any(value >= goal for _, value in curve()),
            OFFICIAL_EXT_CACHE_DIR=Path(scratch, "cache"),
        )
        return curve()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("race", choices=RACES)
    parser.add_argument("--data", required=True)
    parser.add_argument("--peer_python", required=True, help="A Python with peers/requirements.txt installed.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="A new folder in which to keep our runs.")
    flags = parser.parse_args()
    *_, score, script = RACES[flags.race]

    heats = []
    for seed in flags.seeds:
        peer = harness.peer(flags.peer_python, script, f"--data={flags.data}", f"--seed={seed}")
        harness.report(**peer)
        goal, peer_s = peer[score], peer["wall_s"]
        curve = our_curve(flags.race, flags.data, seed, goal, flags.keep)
        ours_s = next((when for when, value in curve if value >= goal), math.inf)
        heats.append({"peer_score": goal, "peer_s": peer_s, "ours_s": ours_s, "ratio": ours_s / peer_s})
        harness.report(seed=seed, **heats[-1], curve=curve)
    harness.report(race=flags.race, **{name: statistics.median(heat[name] for heat in heats) for name in heats[0]})


if __name__ == "__main__":
    main()
