"""`runs`. This module does not load TensorFlow."""

import os
from pathlib import Path

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.reporting import run_list


def list_runs(folder: files.PathLike | None = None) -> run_list.RunList:
    """The runs in a folder or up to four levels below it, the newest last. A damaged run is listed as such.

    Args:
        folder: By default runs/, which need not exist yet.
    """
    if folder is not None and not os.path.isdir(os.path.expanduser(folder)):
        raise UserError(f"{folder} is not a folder on this machine. Give the one that holds the runs.")
    return run_list.runs_in(Path("runs" if folder is None else folder).expanduser())
