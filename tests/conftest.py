import functools
import os
from pathlib import Path

import filelock
import pytest

import official_ext
from official_ext.common import environment  # The package sets TensorFlow's variables before any test imports it.

environment.collect_garbage_rarely()
# There is a worker for each core. OpenBLAS's threads would spin for a core, at up to 20 times the cost.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# These run first, the longest first. One that began last would leave the other worker idle for minutes.
SLOWEST_FILES = (
    *("test_promises.py", "test_synchronous.py", "test_gpu_recipes.py", "test_commands.py", "test_formats.py"),
    *("test_garden_runs.py", "test_faults.py", "test_processes.py", "test_segment_instances.py", "test_sweep.py"),
    *("test_mlflow.py", "test_stored_runs.py", "test_parameter_server.py", "test_doctor.py", "test_notebook.py"),
    *("test_session.py", "test_detection_task.py", "test_oriented_task.py", "test_own_field.py", "test_flips.py"),
    "test_distiller.py",
)

# A test that uses one of these is slow. Any other that trains, exports or starts a process needs the marker.
SLOW_FIXTURES = {"tiny_run", "detector", "shared_data"}


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make quick`")
    config.addinivalue_line("markers", "quick: kept in `make quick`, although it uses a slow fixture")


@pytest.fixture(scope="session", autouse=True)
def quick_configs():
    from official.modeling.hyperparams import Config

    # Model Garden works out a class's type hints anew for each value that is set: most of a config's cost.
    Config._get_annotations = classmethod(functools.cache(Config._get_annotations.__func__))


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))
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
            settings = {**tiny.LEARNS_TO_DETECT, **tiny.DETECTORS[experiment], **tiny.AVERAGED}
            if not (folder / f"ckpt-{settings['trainer.train_steps']}.state.json").exists():
                assert tiny.train(experiment, folder, **settings).metrics["AP50"] > 0.3
        return folder

    return get


@pytest.fixture(scope="session")
def exported(tiny_run, session_folder):
    """Gives a tiny run's export. It is made once and shared: copy it to change it."""

    def get(experiment, form):
        run, folder = tiny_run(experiment), session_folder / f"export-{experiment}-{form}"
        with filelock.FileLock(f"{folder}.lock"):
            if not (folder / "metadata.json").exists():
                official_ext.export(run, export_dir=folder, format=form)
        return folder

    return get


@pytest.fixture(scope="session")
def reference_fcn(tmp_path_factory):
    """The FCN with an unpadded and a transposed convolution, whose edges are the hardest to tile."""
    from tests import tiny

    folder = tmp_path_factory.mktemp("reference_fcn")
    reference = {"kernel_size": 5, "residual_blocks": 1, "batch_norm": False, "log_bands": False}
    tiny.train("fcn_land_cover", folder, **{f"task.model.{key}": value for key, value in reference.items()})
    return folder
