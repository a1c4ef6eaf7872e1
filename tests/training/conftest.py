import shutil

import pytest


@pytest.fixture
def finished(tiny_run, tmp_path):
    """A copy of the smallest finished run."""
    return shutil.copytree(tiny_run("own_task"), tmp_path / "run")
