from pathlib import Path

import pytest

import official_ext
from tests import tiny

REFERENCE = {"kernel_size": 5, "residual_blocks": 1, "batch_norm": False, "log_bands": False}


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
    folder = tmp_path_factory.mktemp("reference_fcn")
    tiny.train("fcn_land_cover", folder, **{f"task.model.{key}": value for key, value in REFERENCE.items()})
    return folder
