"""`python -m official_ext.tuning.watchdog COMMAND...` runs a command only while its own standard input is open.

The system closes that pipe when the sweep dies, however it dies, so no trial outlives its sweep.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

# Time for a trial to end its inner loop and save.
GRACE_S = 20


def _stop_when_input_ends(child: subprocess.Popen[bytes]) -> None:
    while os.read(0, 1):
        pass
    child.terminate()
    time.sleep(GRACE_S)
    _kill_group(child)


def _kill_group(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)


def main(command: Sequence[str]) -> int:
    """Returns the command's exit status, or 128 plus the signal that killed it."""
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    threading.Thread(target=_stop_when_input_ends, args=(child,), daemon=True).start()
    status = child.wait()
    _kill_group(child)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
