import os
from pathlib import Path

import pytest

import official_ext  # noqa: F401  (sets TensorFlow's environment before any test imports it)


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """Keeps the tests, and the processes that they start, out of the user's cache and MLflow server."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OFFICIAL_EXT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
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
def tiny_run(tmp_path_factory):
    """Gives an experiment's finished tiny run, with an EMA. It is trained once and shared: copy it to change it."""
    from tests import tiny

    runs = {}

    def get(experiment):
        if experiment not in runs:
            folder = tmp_path_factory.mktemp(experiment)
            tiny.train(experiment, folder, trainer__optimizer_config__ema__average_decay=0.5)
            runs[experiment] = folder
        return runs[experiment]

    return get
