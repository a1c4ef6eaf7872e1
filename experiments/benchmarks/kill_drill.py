"""Kills a tiny run and its export at seeded random moments. Each restart must end as the unbroken run did.

A kill is aimed at one of five phases, by watching for the files that the phase writes. A run is killed in
every phase in turn, then finished and compared, and the next one starts with an empty cache. The killed runs make
their batches in worker processes, which must die with them, and the unbroken one on a thread.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import psutil

VALIDATION_INTERVAL = 5
SETTINGS = {
    "task.data.demo_examples": 200,
    "task.train_data.global_batch_size": 4,
    "task.model": {"input_size": [64, 64], "dropout": 0.2, "pyramid_filters": 4, "fusion_filters": 4, "last_level": 4},
    "task.model.backbone": {"model_id": 10, "width": 4, "pretrained": None},
    "trainer": {"train_steps": 30, "validation_interval": VALIDATION_INTERVAL, "checkpoint_interval": 3},
    "trainer.optimizer_config.ema.average_decay": 0.9,
    "tracking.report": False,
}
_TIMED = ("elapsed_s", "images_per_second", "input_wait_share")


class Job:
    """One run, with a cache of its own."""

    def __init__(self, folder: Path, num_workers: int) -> None:
        self.run, self.cache = folder / "run", folder / "cache"
        settings = {**SETTINGS, "task.data.cache_dir": str(self.cache), "task.train_data.num_workers": num_workers}
        self.train = harness.train_command("icnet_pets", "demo", self.run, settings)
        self.export = [*harness.COMMAND, "export", self.run]

    def is_evaluating(self) -> bool:
        with contextlib.suppress(OSError, ValueError, IndexError):
            row = json.loads((self.run / "metrics.jsonl").read_text().splitlines()[-1])
            is_new = time.time() - (self.run / "metrics.jsonl").stat().st_mtime < 1
            return bool(is_new and row["split"] == "train" and row["step"] % VALIDATION_INTERVAL == 0)
        return False

    def phases(self) -> dict[str, tuple[list[Any], Callable[[], bool], float]]:
        """Each phase's command, the sign that it has begun, and the most seconds to wait after that."""
        return {
            "start-up": (self.train, lambda: True, 4.0),
            "cache writing": (self.train, lambda: any(self.cache.glob("*/*.partial")), 0.1),
            "checkpointing": (self.train, lambda: any(self.run.glob("**/.partial-*ckpt*")), 0.03),
            "evaluation": (self.train, self.is_evaluating, 0.2),
            "export": (self.export, lambda: any(self.run.glob(".partial-*export*")), 1.5),
        }

    def outcome(self) -> dict[str, Any]:
        """Everything that must not depend on the kills."""
        last = self.run / f"ckpt-{SETTINGS['trainer']['train_steps']}.data-00000-of-00001"  # type: ignore[index]
        rows = map(json.loads, (self.run / "metrics.jsonl").read_text().splitlines())
        return {
            "weights": last.read_bytes(),
            "best weights": [path.read_bytes() for path in sorted(self.run.glob("best/*.data-*"))],
            "metrics": [{name: value for name, value in row.items() if name not in _TIMED} for row in rows],
            "exported weights": (self.run / "export/saved_model/variables/variables.data-00000-of-00001").read_bytes(),
            "leftovers": [path.name for path in self.run.parent.rglob("*.partial*")],
        }


def kill(command: list[Any], has_begun: Callable[[], bool], delay_s: float) -> tuple[bool, int]:
    """Returns whether the process was still there to be killed, and how many workers died with it."""
    shared_memory = set(os.listdir("/dev/shm"))
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        while process.poll() is None and not has_begun():
            time.sleep(0.003)
        time.sleep(delay_s)
        workers = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        process.kill()
        _, alive = psutil.wait_procs(workers, timeout=5)
        left = [
            *(each for each in alive if each.status() != psutil.STATUS_ZOMBIE),
            *set(os.listdir("/dev/shm")) - shared_memory,
        ]
        if left:
            raise RuntimeError(f"A killed run left these behind: {left}")
        said = process.communicate()[1].decode()
    if process.returncode > 0:
        raise RuntimeError(f"A restart failed:\n{said}")
    return process.returncode < 0, len(workers)


def drill(kills: int, seed: int) -> dict[str, Any]:
    """Counts the kills by phase, and the workers. Raises if a run ends otherwise than the unbroken one."""
    rng, done, workers = random.Random(seed), collections.Counter[str](), 0
    with tempfile.TemporaryDirectory() as scratch:
        unbroken = Job(Path(scratch), 0)
        harness.run(unbroken.train)
        harness.run(unbroken.export)
        expected = unbroken.outcome()
    while done.total() < kills:
        with tempfile.TemporaryDirectory() as scratch:
            job = Job(Path(scratch), 2)
            for phase, (command, has_begun, most_s) in job.phases().items():
                if command is job.export:
                    harness.run(job.train)
                was_killed, count = kill(command, has_begun, rng.uniform(0, most_s))
                done[phase] += was_killed
                workers += count
            harness.run(job.export)
            if differences := [name for name, value in job.outcome().items() if value != expected[name]]:
                raise RuntimeError(f"After {dict(done)}, these differ from the unbroken run's: {differences}")
    return {"kills": done, "workers_that_died_too": workers}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="The least number of kills.")
    parser.add_argument("--seed", type=int, default=0)
    harness.report(**drill(**vars(parser.parse_args())), result="every restart ended as the unbroken run")
