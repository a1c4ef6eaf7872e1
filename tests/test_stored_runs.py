"""Runs and exports that earlier releases made must keep opening. Never regenerate tests/fixtures/."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import official_ext
from official_ext.config import loading
from official_ext.config.migrations import FORMAT_VERSION
from tests import tiny

ARCHIVES = sorted((Path(__file__).parent / "fixtures").glob("format_*/*.tar.xz"))


def test_there_is_one_for_each_task():
    for version in range(1, FORMAT_VERSION + 1):
        experiments = [path.name.partition(".")[0] for path in ARCHIVES if path.parent.name == f"format_{version}"]
        tasks = {type(loading.default_config(name).task).__module__.split(".")[2] for name in experiments}
        later = {"instance_segmentation", "oriented", "keypoints"} if version >= 3 else set()
        assert tasks == {"classification", "segmentation", "detection", "land_cover", *later}


@pytest.mark.slow
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_run_scores_predicts_and_goes_on(archive, tmp_path):
    with tarfile.open(archive) as file:
        file.extractall(tmp_path, filter="data")
    run = tmp_path / "run"
    recorded = tiny.logged(run, "validation")[-1]
    metrics = official_ext.evaluate(run, checkpoint="last").metrics
    scores = {name: value for name, value in recorded.items() if name not in ("step", "split")}
    assert {name: metrics[name] for name in scores} == pytest.approx(scores, abs=2e-3)

    expected = np.load(tmp_path / "expected.npz")
    (outputs,) = official_ext.load_model(run / "export").run([expected["input"]])
    name = "logits" if "logits" in expected else "detection_scores"
    np.testing.assert_allclose(outputs[name], expected[name], atol=1e-3)

    official_ext.train(model_dir=run, params_override="trainer.train_steps=5", mode="train")
    assert json.loads((run / "metadata.json").read_text())["extensions"][0]["at_step"] == 4
