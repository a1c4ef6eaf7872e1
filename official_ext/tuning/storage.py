"""Where a sweep's Optuna study is kept: a journal file in its directory, or a database."""

import os
from pathlib import Path
from typing import Any

import filelock

from official_ext.common.errors import UserError, import_extra
from official_ext.config import saving
from official_ext.tuning import directory
from official_ext.tuning.sweep_file import SweepFile

optuna = import_extra("optuna", "tune")
sqlalchemy = import_extra("sqlalchemy", "tune")

DATABASE_ERRORS = (optuna.exceptions.StorageInternalError, sqlalchemy.exc.SQLAlchemyError)


class _JournalLock:
    """Optuna takes this before each append. Its own lock would outlive a killed process by 30 s."""

    def __init__(self, path: Path, lock: filelock.BaseFileLock) -> None:
        self._path, self._lock = path, lock

    def acquire(self) -> bool:
        self._lock.acquire()
        try:
            self._drop_torn_line()
        except BaseException:
            self._lock.release()
            raise
        return True

    def release(self) -> None:
        self._lock.release()

    def _drop_torn_line(self) -> None:
        """A full disk or a kill may cut the last line short. Appending to it would spoil the journal for good."""
        with open(self._path, "r+b") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
            if file.read() not in (b"", b"\n"):
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)


def _open_database(url: str, file: SweepFile) -> Any:
    options = {"connect_args": {"timeout": 60}} if url.startswith("sqlite") else {}
    try:
        return optuna.storages.RDBStorage(url, engine_kwargs=options)
    except Exception as error:
        # A driver's message may repeat the URL, password included.
        is_driver = isinstance(error, ImportError)
        cause = f"its driver is not installed: {error.__cause__ or error}" if is_driver else type(error).__name__
        shown = saving.without_credentials(url) if "://" in url else "this"
        if not file.storage:
            raise UserError(f"{shown} cannot be opened ({cause}). Restore it from a copy.") from None
        raise UserError(
            f"{file.path}: storage: {shown} cannot be opened ({cause}). Give the SQLAlchemy URL of a database"
            " that you can write to, such as postgresql://host/name."
        ) from None


def open_storage(file: SweepFile, folder: Path, lock: filelock.BaseFileLock) -> Any:
    """The file's `storage`, else the SQLite file that a sweep of format 1 began in, else the journal."""
    journal, database = folder / directory.JOURNAL, folder.resolve() / directory.DATABASE
    if file.storage:
        return _open_database(file.storage, file)
    if database.exists() and not journal.exists():
        return _open_database(sqlalchemy.URL.create("sqlite", database=str(database)).render_as_string(), file)
    backend = optuna.storages.journal.JournalFileBackend(str(journal), _JournalLock(journal, lock))
    try:
        return optuna.storages.JournalStorage(backend)
    except (ValueError, KeyError, TypeError, AssertionError) as error:
        raise UserError(f"{journal} is damaged ({type(error).__name__}). Restore it from a copy.") from None
