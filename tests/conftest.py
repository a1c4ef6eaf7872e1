import os
from pathlib import Path

import filelock
import pytest

from official_ext.common import environment  # The package sets TensorFlow's variables before any test imports it.

environment.collect_garbage_rarely()

# These start many processes. One that began last would leave the other workers idle for minutes.
SLOWEST_FILES = ("test_synchronous.py", "test_faults.py", "test_promises.py", "test_processes.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


@pytest.fixture(scope="session")
def session_folder(tmp_path_factory):
    """A temporary folder that pytest-xdist's workers share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def own_environment(session_folder):
    """Keeps the tests, and the processes that they start, out of the user's cache and MLflow server."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OFFICIAL_EXT_CACHE_DIR", str(session_folder / "cache"))
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        yield


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real data sets."""
    folder = os.environ.get("OFFICIAL_EXT_TEST_DATA")
    if not folder:
        pytest.skip("OFFICIAL_EXT_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_run(session_folder):
    """Gives an experiment's finished tiny run, with an EMA. It is trained once and shared: copy it to change it."""
    from tests import tiny

    def get(experiment):
        folder = session_folder / f"tiny-{experiment}"
        with filelock.FileLock(f"{folder}.lock"):
            if not (folder / "ckpt-4.state.json").exists():
                tiny.train(experiment, folder, trainer__optimizer_config__ema__average_decay=0.5)
        return folder

    return get
