"""The formats of pre-labels."""

from official_ext.common.errors import UserError, suggest
from official_ext.data.readers import writers


def require_known(name: str) -> None:
    if name not in writers.WRITERS:
        raise UserError(f"--labels: '{name}' is not a format. {suggest(name, writers.WRITERS)}")
