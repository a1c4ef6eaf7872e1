"""What results and loaded models give a notebook."""

import numpy as np
import pytest
from PIL import Image

import official_ext
from official_ext.reporting.sweep_summary import SweepSummary, TrialSummary
from tests.serving import helpers


def test_a_list_gives_each_images_own_outputs_in_order(tmp_path):
    batches = []

    def run(images):
        batches.append(len(images))
        return helpers.brightest_channel(images)

    model, random = helpers.model_of(run), np.random.default_rng(0)
    images = [random.integers(0, 256, (side, 8, 3), np.uint8) for side in (8, 8, 8, 5, 8)]
    Image.fromarray(images[1]).save(tmp_path / "b.png")
    batches.clear()
    outputs = model([images[0], tmp_path / "b.png", Image.fromarray(images[2]), *images[3:]])
    np.testing.assert_equal([each["mask"] for each in outputs], [image.argmax(-1) for image in images])
    assert batches == [3, 1, 1] and model([]) == [] and model.keras_model is None


def test_scores_print_short_and_names_stay_text():
    classes = [f"<b>$\\class {number}$" for number in range(500)]
    metrics = {"validation_loss": 2.0, "mean_iou": 0.123456, **{f"iou/{name}": 0.5 for name in classes}}
    evaluation = official_ext.Evaluation({**metrics, "<i>": 1, "APs": None, "num_examples": 7}, {"classes": classes})
    assert repr(evaluation) == "Evaluation(mean_iou=0.1235, <i>=1, validation_loss=2, num_examples=7)"
    page = evaluation._repr_html_()
    assert "<i>" not in page and '<img src="data:image/png' in page and evaluation.picture().height < 600


def test_a_sweep_shows_its_best_trial():
    trials = [TrialSummary(number, "complete", {"task.seed": number}, score) for number, score in enumerate((0.2, 0.7))]
    summary = SweepSummary("classify", "accuracy", True, "random", "none", 2, {"task.seed": {}}, [], trials)
    result = official_ext.TuneResult("sweep", "sweep/best.yaml", summary)
    assert repr(result) == "TuneResult('sweep', 2 trials, best: accuracy=0.7, seed=1)" and result.picture()


@pytest.mark.parametrize("folder", ["", "gs://bucket/run"])
def test_a_result_with_nothing_to_draw_shows_its_text(folder):
    assert official_ext.TrainResult(folder, None, {})._repr_html_().endswith("</pre>")
