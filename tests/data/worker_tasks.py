"""A file for --import, whose pipeline tells where it ran and fails when asked. It needs no TensorFlow."""

import dataclasses
import os
import signal
import sys
from pathlib import Path

import numpy as np

from official_ext.common.logs import log

STATE = {"offset": 0}


@dataclasses.dataclass(frozen=True)
class Job:
    trainer: int
    marker: Path | None = None

    def __call__(self, what):
        is_worker = os.getpid() != self.trainer
        if what == "die" or (what == "die once" and not self.marker.exists()):
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if what == "raise":
            raise LookupError("mine", lambda: "does not pickle")
        if what == "log":
            log.warning("Said in a worker: %s", is_worker)
        return {"pid": os.getpid(), "tensorflow": "tensorflow" in sys.modules, "values": np.arange(5) + STATE["offset"]}

    def probe(self):
        return self("")["values"].tobytes()
