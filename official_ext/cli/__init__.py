"""The `official-ext` command. One module a verb: it defines flags, calls the library and prints.

A verb's module has `USAGE`, `define(flags)` and `run(flags, arguments) -> exit status`. It imports
TensorFlow only inside `run`, so that help is instant.
"""

from official_ext.cli.dispatch import main, run

__all__ = ["main", "run"]
