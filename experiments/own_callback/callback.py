"""A callback of one's own: `touch RUN/SAVE` saves a checkpoint, and `touch RUN/STOP` saves and ends the run.

official-ext train --experiment=icnet_custom --data=demo --import=experiments/own_callback/callback.py
"""

from official_ext import callbacks


@callbacks.register_callback("control_files")
class ControlFiles(callbacks.Callback):
    """Steers a run from any machine that sees its directory, where a signal could not reach it."""

    def on_started(self, event: callbacks.Started) -> None:
        self.folder = event.run.path
        print(f"To save or to stop, make a file SAVE or STOP in {self.folder}")

    def on_stepped(self, event: callbacks.Stepped) -> callbacks.Save | callbacks.Stop | None:
        for name, request in (("STOP", callbacks.Stop("found the file STOP")), ("SAVE", callbacks.Save())):
            if (self.folder / name).exists():
                (self.folder / name).unlink()  # Or the resumed run would obey it again.
                return request
        return None
