import numpy as np
import pytest

from official_ext.inference import drawing

BLACK = np.zeros((200, 400, 3), np.uint8)
CLASSES = ["background", "cat", "dog"]
COLORS = drawing.palette(3)


def test_colours_are_distinct_and_do_not_depend_on_the_count():
    assert len(np.unique(drawing.palette(256), axis=0)) == 256
    np.testing.assert_array_equal(drawing.palette(100)[:20], drawing.palette(20))


def test_a_mask_tints_all_but_the_background_and_the_unlabelled():
    mask = np.int16([0, -1, 1, 2]).repeat(100)[None].repeat(200, axis=0)
    drawn = drawing.draw(BLACK, {"mask": mask}, CLASSES, legend=False)
    np.testing.assert_allclose(drawn[100, 50::100], [[0] * 3, [0] * 3, COLORS[1] / 2, COLORS[2] / 2], atol=1.5)
    with_legend = drawing.draw(BLACK, {"mask": mask}, CLASSES)
    np.testing.assert_array_equal(with_legend[:200], drawn)
    assert all((with_legend[200:] == color).all(axis=2).any() for color in COLORS[1:])


def test_boxes_lie_where_they_belong_and_weak_ones_are_left_out():
    boxes = np.float32([[0.25, 0.25, 0.75, 0.5], [0.25, 0.6, 0.75, 0.9]])
    found = {"detection_boxes": boxes, "detection_scores": [0.9, 0.1], "detection_classes": [1, 2], "num_detections": 2}
    for outputs in (found, {"boxes": boxes[:1], "classes": [1]}):
        drawn = drawing.draw(BLACK, outputs, CLASSES, legend=False)
        np.testing.assert_allclose(np.flatnonzero(drawn[100].any(axis=1))[[0, -1]], [100, 200], atol=1)
        assert drawn[148, 150].tolist() == COLORS[1].tolist()


@pytest.mark.parametrize("outputs", [{"probs": np.float32([0, 0, 1])}, {"label": np.int64(2)}])
def test_a_small_classified_image_is_enlarged_and_captioned(outputs):
    drawn = drawing.draw(BLACK[:32, :32], outputs, CLASSES)
    assert drawn.shape[1] == 320 and (drawn[320:] == COLORS[2]).all(axis=2).any()


def test_unknown_keys_give_the_plain_picture_and_a_raster_is_stretched():
    bands = np.zeros((1, 101, 13), np.float32)
    bands[0, :, 3] = np.linspace(1000, 3000, 101)  # Sentinel-2's red
    bands[0, 70] = np.nan
    drawn = drawing.draw(bands, {"point": np.zeros(2)}, CLASSES)
    np.testing.assert_allclose(drawn[0, [0, 50, 70, 100]], [[0, 0, 0], [128, 0, 0], [0, 0, 0], [255, 0, 0]], atol=1)
