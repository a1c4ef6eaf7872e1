"""The `official-ext` command. `verbs.py` has every verb and flag, and `dispatch.py` runs one."""

from official_ext.cli.dispatch import main, run

__all__ = ["main", "run"]
