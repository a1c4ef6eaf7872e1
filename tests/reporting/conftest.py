import logging

import pytest

from official_ext.common.logs import log


@pytest.fixture
def warned():
    """The warnings that the user is shown during a test."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    log.addHandler(handler)
    yield messages
    log.removeHandler(handler)
