"""For cluster_drill.py's Slurm job: a rank is killed in its first attempt, and its second runs out of time."""

import os
import signal
import threading
from pathlib import Path

from official_ext import callbacks

ATTEMPT = int(os.environ.get("SLURM_RESTART_COUNT", 0))
Path(f"pid-{os.environ['SLURM_PROCID']}").write_text(str(os.getpid()))


@callbacks.register_callback("cluster_faults")
class Faults(callbacks.Callback):
    def on_stepped(self, event: callbacks.Stepped) -> None:
        if (ATTEMPT, event.step) == (0, 3):
            os.kill(int(Path("pid-1").read_text()), signal.SIGKILL)
        if (ATTEMPT, event.step) == (1, 5):
            signalled = threading.Event()
            trainers = signal.signal(signal.SIGTERM, lambda *_: signalled.set())
            Path("waiting").touch()
            while not signalled.wait(0.2):
                pass
            signal.signal(signal.SIGTERM, trainers)
            signal.raise_signal(signal.SIGTERM)
