"""The readers by name. It is down here because `config` names them, and `data.readers` must not import `config`."""

from typing import Any

from official_ext.common.registry import Registry

# The value of task.data.format that leaves the choice to the files.
AUTO = "auto"

READERS: Registry[Any] = Registry("reader")
