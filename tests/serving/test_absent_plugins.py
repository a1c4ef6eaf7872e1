"""A run is served without the plug-ins that only its training used."""

import shutil

import numpy as np
import pytest
import yaml

import official_ext
from tests.serving import helpers


def naming(run, folder, *path, **block):
    """A copy of the run, as a machine without that plug-in sees it."""
    copy = shutil.copytree(run, folder)
    settings = parent = yaml.safe_load((copy / "params.yaml").read_text())
    for name in path[:-1]:
        parent = parent[name]
    parent[path[-1]] = block
    (copy / "params.yaml").write_text(yaml.safe_dump(settings))
    return copy


@pytest.mark.parametrize("experiment", ["vgg16_custom", "yolo_custom"])
def test_a_model_needs_neither_its_loss_nor_its_reader(experiment, tiny_run, tmp_path):
    run = naming(tiny_run(experiment), tmp_path / "loss", "task", "losses", type="theirs", gamma=2)
    run = naming(run, tmp_path / "both", "task", "data", "format", type="theirs", label_key="mood")
    image = helpers.blocks(40, 50)
    np.testing.assert_equal(official_ext.load_model(run)(image), official_ext.load_model(tiny_run(experiment))(image))
    with pytest.raises(official_ext.UserError, match=r"'theirs' is not a registered.*--import"):
        official_ext.evaluate(tmp_path / "loss")  # It reports the loss.


def test_an_export_is_checked_on_data_unless_the_reader_is_absent(tiny_run, tmp_path):
    run = naming(tiny_run("vgg16_custom"), tmp_path / "loss", "task", "losses", type="theirs", gamma=2)
    assert official_ext.export(run).check.inputs == "validation"
    assert "theirs" in (run / "export/params.yaml").read_text()
    run = naming(tiny_run("vgg16_custom"), tmp_path / "reader", "task", "data", "format", type="theirs")
    with helpers.warnings_logged() as warnings:
        assert official_ext.export(run).check.inputs == "generated"
    assert "reader 'theirs' is not registered" in warnings[0]
