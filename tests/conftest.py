import os
from pathlib import Path

import filelock
import pytest

import official_ext
from official_ext.common import environment  # The package sets TensorFlow's variables before any test imports it.

environment.collect_garbage_rarely()

# These start many processes. One that began last would leave the other workers idle for minutes.
SLOWEST_FILES = ("test_synchronous.py", "test_faults.py", "test_promises.py", "test_processes.py")

# A test that uses one of these is slow. Any other that trains, exports or starts a process needs the marker.
SLOW_FIXTURES = {"tiny_run", "detector", "shared_data"}


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make quick`")
    config.addinivalue_line("markers", "quick: kept in `make quick`, although it uses a slow fixture")


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)
    for item in items:
        if SLOW_FIXTURES & set(item.fixturenames) and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.slow)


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


@pytest.fixture(scope="session")
def detector(session_folder):
    """Gives a run of one of `tiny.DETECTORS` that has learnt to detect. It too is trained once and shared."""
    from tests import tiny

    def get(experiment):
        folder = session_folder / f"detector-{experiment}"
        with filelock.FileLock(f"{folder}.lock"):
            if not (folder / "ckpt-120.state.json").exists():
                settings = {**tiny.LEARNS_TO_DETECT, **tiny.DETECTORS[experiment], **tiny.AVERAGED}
                assert tiny.train(experiment, folder, **settings).metrics["AP50"] > 0.3
        return folder

    return get


@pytest.fixture(scope="session")
def exported(tiny_run, tmp_path_factory):
    """Gives a tiny run's export. It is made once and shared: copy it to change it."""
    folders = {}

    def get(experiment, form):
        if (experiment, form) not in folders:
            folder = tmp_path_factory.mktemp(form)
            folders[experiment, form] = Path(
                official_ext.export(tiny_run(experiment), export_dir=folder, format=form).export_dir
            )
        return folders[experiment, form]

    return get


@pytest.fixture(scope="session")
def reference_fcn(tmp_path_factory):
    """The FCN with an unpadded and a transposed convolution, whose edges are the hardest to tile."""
    from tests import tiny

    folder = tmp_path_factory.mktemp("reference_fcn")
    reference = {"kernel_size": 5, "residual_blocks": 1, "batch_norm": False, "log_bands": False}
    tiny.train("fcn_land_cover", folder, **{f"task.model.{key}": value for key, value in reference.items()})
    return folder
