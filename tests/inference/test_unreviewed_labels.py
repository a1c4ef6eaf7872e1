"""Predictions do not pass for true labels."""

import shutil

import pytest

import official_ext
from official_ext.data import readers
from official_ext.data.source import Request
from tests.serving import helpers
from tests.serving.helpers import blocks, model_of, save

CLASSIFIER = model_of(helpers.mean_color)


def test_pre_labels_are_called_a_models_until_one_is_corrected(tmp_path):
    images, out = [save(tmp_path / f"in/{seed}.png", blocks(8, 8, seed)) for seed in range(6)], tmp_path / "out"
    first = out / official_ext.predict(CLASSIFIER, images, out, labels="yolo").least_certain[0]

    def is_warned_of(data=out):
        return "are a model's" in " ".join(readers.read(Request(str(data)), CLASSIFIER.expected_kinds).warnings)

    assert is_warned_of() and is_warned_of(out / "data.yaml")
    (other := first.parent.with_name("red" if first.parent.name != "red" else "blue")).mkdir(exist_ok=True)
    shutil.move(first, other)
    assert not is_warned_of()


@pytest.mark.parametrize("own", [["cat/a.png", "dog/b.png"], ["a.png", "a.xml"], ["a.jpg", "a.json"]])
def test_a_data_set_that_is_read_at_any_depth_gets_no_subfolder_of_pre_labels(own, tmp_path):
    for name in own:
        (tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "mine" / name).touch()
    image = save(tmp_path / "new.png", blocks(8, 8))
    with pytest.raises(official_ext.UserError, match="pass for true labels"):
        official_ext.predict(CLASSIFIER, image, tmp_path / "mine/batches/2", labels="yolo")


def test_pre_labels_may_lie_beside_their_unlabelled_inputs(tmp_path):
    images = [save(tmp_path / f"photos/{day}/a.png", blocks(8, 8)) for day in ("monday", "tuesday")]
    assert official_ext.predict(CLASSIFIER, images, tmp_path / "photos/batch", labels="yolo").count == 2
