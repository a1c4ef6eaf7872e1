"""A plug-in that has rank 1 killed once, after the checkpoint of step 4. It keeps its files in the working folder."""

import os
import signal
from pathlib import Path

from official_ext import callbacks
from official_ext.distribute import cluster_env
from tests.distribute import small_tasks  # noqa: F401


@callbacks.register_callback("lose_a_rank")
class LoseARank(callbacks.Callback):
    def on_started(self, event):
        with open("starts", "a") as file:
            print(event.step, file=file)

    def on_stepped(self, event):
        if event.step == 6 and not Path("lost").exists():
            Path("lost").touch()
            os.kill(int(Path("pid-1").read_text()), signal.SIGKILL)


Path(f"pid-{cluster_env.local_rank()}").write_text(str(os.getpid()))
