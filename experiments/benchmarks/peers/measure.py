"""What every peer shares: the cores that it may use, and its last line of output."""

import json
import os
import time

import psutil

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def report(**figures: object) -> None:
    """Prints the figures as one JSON line, with wall and CPU seconds since the process started."""
    times = os.times()
    wall = time.time() - psutil.Process().create_time()
    cpu = times.user + times.system + times.children_user + times.children_system
    print(json.dumps({**figures, "cores": CORES, "wall_s": round(wall, 1), "cpu_s": round(cpu, 1)}), flush=True)
