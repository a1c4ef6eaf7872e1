"""A folder of checkpoints.

Beside TensorFlow's files, each has `ckpt-<step>.state.json`: their sizes, and the trainer's own
state. It is put in place last, so a checkpoint that has one is whole.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from official_ext.common import files
from official_ext.common.errors import ReportedError, UserError
from official_ext.common.logs import log

STATE_SUFFIX = ".state.json"

_NAME = re.compile(r"ckpt-(\d+)\.")


class DamagedCheckpointError(UserError):
    """A checkpoint's files are not as they were written."""


def _cause(error: Exception) -> str:
    """The system's words, without the node and the temporary file that TensorFlow puts around them."""
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return str(getattr(error, "message", error)).partition("[Op:")[0].rpartition("; ")[2].strip()


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def prefix(self, step: int) -> Path:
        return self.folder / f"ckpt-{step}"

    def _state_path(self, step: int) -> Path:
        return self.folder / f"ckpt-{step}{STATE_SUFFIX}"

    def _files(self, suffix: str = "") -> Iterator[tuple[int, Path]]:
        for path in self.folder.glob(f"ckpt-*{suffix}"):
            if match := _NAME.match(path.name):
                yield int(match[1]), path

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in rising order."""
        return sorted(step for step, _ in self._files(STATE_SUFFIX))

    def state(self, step: int) -> dict[str, Any]:
        """What `save` was given as the state."""
        try:
            stored = files.read_json(self._state_path(step))
            for name, size in stored["files"].items():
                if (found := (self.folder / name).stat().st_size) != size:
                    raise ValueError(f"{name} has {found:,} bytes, not {size:,}")
            return dict(stored["state"])
        except (UserError, OSError, ValueError, KeyError) as error:
            raise self._damaged(step, error) from None

    def _damaged(self, step: int, cause: object) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"The checkpoint {self.prefix(step)} is damaged ({cause}).")

    def restore(self, checkpoint: tf.train.Checkpoint, step: int) -> dict[str, Any]:
        """Fills every variable of `checkpoint`, or raises. Returns the state."""
        state = self.state(step)
        try:
            checkpoint.read(str(self.prefix(step))).expect_partial().assert_existing_objects_matched()
        except (tf.errors.OpError, RuntimeError, IndexError) as error:
            raise self._damaged(step, getattr(error, "message", str(error))[:200]) from None
        except (AssertionError, ValueError) as error:
            raise UserError(
                f"The checkpoint {self.prefix(step)} does not fit the model. Use the run's own model settings"
                f" and code. TensorFlow says: {str(error)[:300]}"
            ) from None
        return state

    def restore_scored(self, model: Any, step: int) -> dict[str, Any]:
        """Fills `model` with the weights that were scored: the moving average, where the run keeps one."""
        self.state(step)  # Names a damaged checkpoint, where listing its variables would raise TensorFlow's error.
        is_averaged = any(name.startswith("ema/") for name, _ in tf.train.list_variables(str(self.prefix(step))))
        return self.restore(tf.train.Checkpoint(**{"ema" if is_averaged else "model": model}), step)

    def restore_newest(self, restore: Callable[[int], Any]) -> Any:
        """Calls `restore` with each step, newest first, until one is not damaged. None if there are none."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return restore(step)
            except DamagedCheckpointError as error:
                if step == steps[0]:
                    raise UserError(
                        f"{error} There is no earlier one. Restore its files from a copy, or delete"
                        f" {self.folder}/ckpt-* to do without it."
                    ) from None
                log.warning("%s Using the one before it.", error)
        return None

    def save(self, checkpoint: tf.train.Checkpoint, step: int, state: dict[str, Any], keep: int) -> None:
        """Writes a checkpoint, and only then removes all but the `keep` newest up to it."""
        with self._adding(step, state, keep) as prefix:
            checkpoint.write(str(prefix))

    def copy_from(self, source: "Checkpoints", step: int, state: dict[str, Any], keep: int) -> None:
        with self._adding(step, state, keep) as prefix:
            for name in files.read_json(source._state_path(step))["files"]:
                shutil.copyfile(source.folder / name, prefix.with_name(name))

    @contextlib.contextmanager
    def _adding(self, step: int, state: dict[str, Any], keep: int) -> Iterator[Path]:
        partial = files.partial_name(self.prefix(step))
        try:
            partial.mkdir(parents=True)
            yield partial / self.prefix(step).name
            sizes = {path.name: path.stat().st_size for path in sorted(partial.iterdir()) if path.is_file()}
            for name in sizes:
                files.flush_to_disk(partial / name)
                os.replace(partial / name, self.folder / name)
            files.write_json(self._state_path(step), {"files": sizes, "state": state})
            self.keep_newest(step, keep)
        except (OSError, tf.errors.OpError) as error:
            raise ReportedError(
                f"The checkpoint {self.prefix(step)} cannot be written: {_cause(error)}."
                " Earlier ones are whole: free some space or mend the permissions, then run the same command."
            ) from None
        finally:
            files.remove(partial)

    def keep_newest(self, newest: int, keep: int) -> None:
        """Points TensorFlow's `checkpoint` file at step `newest`, and removes all but `keep` steps up to it."""
        kept = [step for step in self.steps() if step <= newest][-keep:]
        listing = "".join(f'all_model_checkpoint_paths: "ckpt-{step}"\n' for step in kept)
        files.write_text(self.folder / "checkpoint", f'model_checkpoint_path: "ckpt-{newest}"\n{listing}')
        for step, path in [*self._files(STATE_SUFFIX), *self._files()]:
            if step not in kept:
                path.unlink(missing_ok=True)
