import numpy as np
import pytest

from official_ext.data.readers.parsers import mask_decoder
from tests.data.readers.writers import at, load, read_boxes, read_classes, read_masks, read_rasters

READERS = {read_classes: "label", read_masks: "mask", read_boxes: "classes", read_rasters: "mask"}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("classes", [None, ("pet", "background", "border"), tuple("abcdef"), ("one",)])
def test_every_class_appears_and_the_data_repeats(reader, classes):
    source = reader(at("demo", classes=classes, demo_examples=32))
    train, validation = load(source).examples, load(source, "validation").examples
    assert (len(train), len(validation)) == (32, 8) and source.classes == (classes or source.classes)
    seen = np.unique(np.concatenate([example[READERS[reader]].ravel() for example in train]))
    assert seen.tolist() == list(range(len(source.classes)))
    again = reader(at("demo", classes=source.classes, demo_examples=32))
    assert again.splits["train"].settings == source.splits["train"].settings
    np.testing.assert_array_equal(load(again, "validation").examples[0]["image"], validation[0]["image"])
    assert not np.array_equal(train[0]["image"], validation[0]["image"])


def colourful(image):
    return np.ptp(image, axis=2) > 75


def test_masks_and_boxes_lie_on_the_shapes():
    request = at("demo", demo_examples=8)
    for example in load(read_masks(request, mask_decoder.MaskOptions(binary=True))).examples:
        assert (colourful(example["image"]) == example["mask"]).mean() > 0.98
    for example in load(read_boxes(request)).examples:
        rows, columns = np.nonzero(colourful(example["image"]))
        boxes = example["boxes"] * (example["image"].shape[:2] * 2)
        hull = [*boxes[:, :2].min(axis=0), *boxes[:, 2:].max(axis=0)]
        np.testing.assert_allclose(hull, [rows.min(), columns.min(), rows.max() + 1, columns.max() + 1], atol=2.1)
