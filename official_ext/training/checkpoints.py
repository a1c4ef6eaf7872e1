"""A folder of checkpoints.

Beside TensorFlow's files, each has `ckpt-<step>.state.json`: their sizes, and the trainer's own
state. It is put in place last, so a checkpoint that has one is whole. While a checkpoint is added or
removed it has none, and a partial file of its name marks TensorFlow's files as ours instead.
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
POINTER = "checkpoint"
# In the state of a checkpoint that was saved only to guard a validation. The next checkpoint replaces it.
INTERIM = "interim"

_NAME = re.compile(r"ckpt-(0|[1-9][0-9]*)\.(index|data-[0-9]{5}-of-[0-9]{5}|state\.json)")
_POINTER_TEXT = re.compile(rb'model_checkpoint_path: "ckpt-\d+"\n(all_model_checkpoint_paths: "ckpt-\d+"\n)*')


def is_checkpoint_file(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def is_our_pointer(content: bytes) -> bool:
    """Whether TensorFlow's `checkpoint` file is as `keep_newest` writes it."""
    return bool(_POINTER_TEXT.fullmatch(content))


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

    def _readable_prefix(self, step: int) -> str:
        return os.path.join(files.glob_safe(self.folder), self.prefix(step).name)

    def _files(self) -> dict[int, list[Path]]:
        """By step, the files that are named as a checkpoint's are."""
        found: dict[int, list[Path]] = {}
        for path in sorted(self.folder.glob("ckpt-*")):
            if match := _NAME.fullmatch(path.name):
                found.setdefault(int(match[1]), []).append(path)
        return found

    def _has_state(self, step: int, paths: list[Path]) -> bool:
        """A state file with nothing beside it is ours only if it begins as ours do."""
        if paths == [self._state_path(step)]:
            with contextlib.suppress(OSError), open(paths[0], "rb") as file:
                return file.read(20).split()[:2] == [b"{", b'"files":']
            return False
        return self._state_path(step) in paths

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in rising order."""
        return sorted(step for step, paths in self._files().items() if self._has_state(step, paths))

    def _marks(self, step: int) -> list[Path]:
        return files.partials(self.folder, self.prefix(step).name)

    def _is_ours(self, step: int, paths: list[Path]) -> bool:
        if self._has_state(step, paths) or self._marks(step):
            return True
        pointer = self.folder / POINTER
        return pointer.is_file() and f'"{self.prefix(step).name}"'.encode() in pointer.read_bytes()

    def foreign_files(self) -> list[tuple[int, Path]]:
        """Files that are named as a checkpoint's are, with their steps, but that nothing shows to be ours."""
        return [
            (step, path) for step, paths in self._files().items() if not self._is_ours(step, paths) for path in paths
        ]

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
            checkpoint.read(self._readable_prefix(step)).expect_partial().assert_existing_objects_matched()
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
        self.state(step)
        try:
            is_averaged = any(
                name.startswith("ema/") for name, _ in tf.train.list_variables(self._readable_prefix(step))
            )
        except (tf.errors.OpError, RuntimeError) as error:
            raise self._damaged(step, _cause(error)[:200]) from None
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
                        f" the checkpoints in {self.folder} to do without them."
                    ) from None
                log.warning("%s Using the one before it.", error)
        return None

    def save(self, checkpoint: tf.train.Checkpoint, step: int, state: dict[str, Any], keep: int) -> None:
        """Writes a checkpoint, and only then removes all but the `keep` newest up to it."""
        with self._adding(step, state, keep) as prefix:
            checkpoint.write(str(prefix))

    def copy_from(self, source: "Checkpoints", step: int, state: dict[str, Any], keep: int) -> None:
        with self._adding(step, state, keep) as prefix:
            for name in filter(is_checkpoint_file, files.read_json(source._state_path(step))["files"]):
                shutil.copyfile(source.folder / name, prefix.with_name(name))

    def update_state(self, step: int, state: dict[str, Any], keep: int) -> None:
        """Replaces the state of a checkpoint whose variables have not changed."""
        with self._writing(step):
            files.write_json(self._state_path(step), {**files.read_json(self._state_path(step)), "state": state})
        self.keep_newest(step, keep)

    @contextlib.contextmanager
    def _writing(self, step: int) -> Iterator[None]:
        try:
            yield
        except (OSError, tf.errors.OpError) as error:
            raise ReportedError(
                f"The checkpoint {self.prefix(step)} cannot be written: {_cause(error)}."
                " Earlier ones are whole: free some space or fix the permissions, then run the same command."
            ) from None

    @contextlib.contextmanager
    def _adding(self, step: int, state: dict[str, Any], keep: int) -> Iterator[Path]:
        if in_the_way := [path for at, path in self.foreign_files() if at == step]:
            raise UserError(f"{in_the_way[0]} is not this run's. Move it away, then run the same command.")
        partial = files.partial_name(self.prefix(step))
        with self._writing(step):
            try:
                partial.mkdir(parents=True)
                yield partial / self.prefix(step).name
                sizes = {path.name: path.stat().st_size for path in sorted(partial.iterdir()) if path.is_file()}
                for name in sizes:
                    files.flush_to_disk(partial / name)
                    os.replace(partial / name, self.folder / name)
                files.write_json(self._state_path(step), {"files": sizes, "state": state})
            finally:
                self._settle(step)
        self.keep_newest(step, keep)

    def _settle(self, step: int) -> None:
        """Ends an addition or a removal: without a state file, what it left goes."""
        marks = self._marks(step)
        if marks and not self._state_path(step).exists():
            for path in self._files().get(step, ()):
                path.unlink(missing_ok=True)
        for mark in marks:
            files.remove(mark)

    def remove_leftovers(self) -> None:
        """Deletes what killed writers left. The caller must be the folder's only writer of checkpoints."""
        for step in self._files():
            self._settle(step)
        for name in ("ckpt-*", POINTER):
            files.remove_partials(self.folder, name)

    def _is_interim(self, step: int) -> bool:
        with contextlib.suppress(DamagedCheckpointError):
            return bool(self.state(step).get(INTERIM))
        return False

    def keep_newest(self, newest: int, keep: int) -> None:
        """Points TensorFlow's `checkpoint` file at step `newest`, and removes all but `keep` steps up to it.

        An interim checkpoint is kept beside those, while it is the newest.
        """
        steps = self.steps()
        earlier = [step for step in steps if step < newest]
        if earlier and self._is_interim(earlier[-1]):
            earlier.pop()
        kept = [*earlier, newest][-(keep + self._is_interim(newest)) :]
        listing = "".join(f'all_model_checkpoint_paths: "ckpt-{step}"\n' for step in kept)
        with self._writing(newest):
            files.write_text(self.folder / POINTER, f'model_checkpoint_path: "ckpt-{newest}"\n{listing}')
            for step in set(steps) - set(kept):
                os.replace(self._state_path(step), files.partial_name(self.prefix(step)))
                self._settle(step)
