import os
from pathlib import Path

import pytest

import official_ext  # noqa: F401  (sets TensorFlow's environment before any test imports it)


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real data sets."""
    folder = os.environ.get("OFFICIAL_EXT_TEST_DATA")
    if not folder:
        pytest.skip("OFFICIAL_EXT_TEST_DATA is not set")
    return Path(folder)
