"""A plug-in's kind is counted, warped, drawn, written and compared, with no edit to the package."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import official_ext
from official_ext import UserError, kinds
from official_ext.data import sampling
from official_ext.kinds import base, dispatch
from official_ext.kinds.canvas import palette
from official_ext.reporting.report import gallery
from official_ext.serving.checking import Agreement
from official_ext.training import remote, trained
from tests import tiny
from tests.serving.helpers import model_of, save, warnings_logged

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "experiments" / "own_kind" / "kind.py"
POINTS = np.float32([[0.25, 0.5], [0.75, 0.1]])


@pytest.fixture(scope="module")
def keypoints():
    official_ext.list_experiments(EXAMPLE)
    return base.KINDS["keypoints"].part()


@pytest.fixture(scope="module")
def run(keypoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own_kind")
    tiny.train("own_kind", folder, trainer__train_steps=2)
    return folder


def predicted(tmp_path, declared, **outputs):
    model = model_of(lambda _: {name: value[None] for name, value in outputs.items()}, **declared)
    image = save(tmp_path / "a.png", np.zeros((400, 600, 3), np.uint8))
    official_ext.predict(model, image, tmp_path / "out")
    return tmp_path / "out"


def rows(folder):
    return json.loads((folder / "predictions.json").read_text())


def test_the_manual_shows_the_example_as_it_is():
    section = (ROOT / "docs" / "extending" / "kinds.md").read_text().partition("## A kind of your own")[2]
    shown = section.split("```python\n")[1].split("```")[0]
    assert "def warp" in shown and shown in EXAMPLE.read_text()


@pytest.mark.slow
def test_the_points_follow_the_augmented_pixels_and_are_drawn_in_the_report(run):
    restored = trained.load(remote.open_run(str(run)), None)
    task = restored.task
    examples, offsets = task.dataset["train"], []
    assert examples.summary.class_counts == {0: 20, 1: 20}
    for place in range(20):
        example = task.augment(examples[place], sampling.Draw.at(0, 0, place, 1, examples))
        offsets.append(np.abs(example["points"] - examples[place]["points"]).max())
        if example["visible"][1]:
            y, x = (example["points"][1] * 64).astype(int)
            assert example["image"][y, x].tolist() == [255, 0, 0]
    assert np.median(offsets) > 0.1
    card = gallery.predictions(task, restored.model, task.dataset["validation"], [])["fixed"][0]
    assert [text for text, _ in card.truth.tags] == [text for text, _ in card.prediction.tags] == ["large", "small"]
    assert len({card.source, card.truth.source, card.prediction.source, ""}) == 4


@pytest.mark.slow
def test_the_run_and_its_export_record_the_kind_and_the_check_uses_it(run, tmp_path):
    official_ext.export(run, export_dir=tmp_path / "export", format="tflite")
    recorded = [{"kind": "keypoints", "settings": {"tolerance": 0.5}}]
    for folder in (run, tmp_path / "export"):
        metadata = json.loads((folder / "metadata.json").read_text())
        assert metadata["label_kinds"] == metadata["output_kinds"] == recorded
    assert list(metadata["check"]["max_difference"]) == ["point_pixels"]
    image = save(tmp_path / "a.png", np.zeros((40, 60, 3), np.uint8))
    official_ext.predict(tmp_path / "export", image, tmp_path / "out")
    assert [row["name"] for row in rows(tmp_path / "out")] == ["large", "small"]


@pytest.mark.parametrize(("pixels", "passes"), [(0.4, True), (0.6, False)])
def test_it_sets_its_own_tolerance(keypoints, pixels, passes):
    agreement = Agreement(kinds=[keypoints])
    agreement.add({"points": POINTS}, {"points": POINTS + np.float32([0, pixels / 200])}, (100, 200))
    assert agreement.excesses() == ([] if passes else ["point_pixels differs by 0.6"])


def test_predict_writes_and_draws_it(keypoints, tmp_path):
    out = predicted(tmp_path, dispatch.describe(None, [keypoints]), points=POINTS)
    assert rows(out) == [
        {"file_name": "a.png", "name": "red", "x": 300, "y": 100},
        {"file_name": "a.png", "name": "green", "x": 60, "y": 300},
    ]
    drawn = np.asarray(Image.open(out / "a.overlay.jpg"))
    np.testing.assert_allclose(drawn[[100, 300, 200], [300, 60, 200]], [*palette(2), [0, 0, 0]], atol=25)


def test_an_export_runs_without_the_plug_in_and_says_so(tmp_path):
    with warnings_logged() as messages:
        out = predicted(tmp_path, {"output_kinds": [{"kind": "poses", "settings": {}}]}, points=POINTS)
    np.testing.assert_allclose(rows(out)[0]["points"], POINTS)
    assert len(messages) == 1 and "'poses' is not registered" in messages[0]


def test_a_declaration_decides_and_not_the_key(tmp_path):
    out = predicted(tmp_path, dispatch.describe(None, [kinds.Values("probs")]), probs=np.float32([0.5, 1]))
    assert rows(out) == [{"file_name": "a.png", "probs": [0.5, 1]}] and not (out / "predictions.csv").exists()


def test_every_declared_kind_is_written(keypoints, tmp_path):
    declared = dispatch.describe(None, [keypoints, kinds.Class(), kinds.Mask()])
    out = predicted(tmp_path, declared, points=POINTS, probs=np.float32([0, 1, 0]), mask=np.full((400, 600), 2))
    assert len(rows(out)) == 2 and "a.png,green,1.0" in (out / "predictions.csv").read_text()
    assert (np.asarray(Image.open(out / "a.png")) == 2).all()
    drawn = np.asarray(Image.open(out / "a.overlay.jpg"))
    np.testing.assert_allclose(drawn[[100, 200], 300], [palette(3)[0], palette(3)[2] / 2], atol=25)


def test_outputs_that_do_not_fit_their_kind_are_refused(keypoints, tmp_path):
    with pytest.raises(UserError, match=r"has Keypoints, .* 'points' is float32 \[4\]. Give it as float \[n, 2\]"):
        predicted(tmp_path, dispatch.describe(None, [keypoints]), points=POINTS.ravel())


@pytest.mark.parametrize("damaged", ["mask", [{"kind": "mask"}], [{"kind": "mask", "settings": {"more": 1}}], 3])
def test_damaged_kinds_in_metadata_are_named(damaged, tmp_path):
    with pytest.raises(UserError, match=r"`output_kinds` .* Export the run again"):
        predicted(tmp_path, {"output_kinds": damaged}, points=POINTS)
