"""`predict` in tiles, with models whose right answers are plain."""

import json

import cv2
import numpy as np
import pytest
import rasterio
from PIL import Image

import official_ext
from tests.serving import helpers

TRAINED_ON = {"data": {"splits": {"train": {"heights": [30, 48], "widths": [40, 64]}}}}


def blobs(images):
    """The box of each white blob, but only five an image."""
    boxes, counts = np.zeros((len(images), 5, 4), np.float32), []
    for own, image in zip(boxes, images, strict=True):
        left, top, width, height, _ = cv2.connectedComponentsWithStats(image[..., 0].copy())[2][1:6].T
        own[: len(top)] = np.column_stack([top, left, top + height, left + width]) / np.tile(image.shape[:2], 2)
        counts.append(len(top))
    scores, classes = np.full(boxes.shape[:2], 0.9, np.float32), np.zeros(boxes.shape[:2], np.int32)
    names = ("detection_boxes", "detection_scores", "detection_classes", "num_detections")
    return dict(zip(names, (boxes, scores, classes, np.array(counts)), strict=True))


def by_the_tiles_mean(images):
    """It looks at all of its input, so tiles disagree."""
    logits = images - images.mean(axis=(1, 2), keepdims=True, dtype=np.float32)
    return {"logits": logits, "mask": logits.argmax(axis=3).astype(np.int32)}


def test_a_large_image_is_warned_of_and_tiles_find_all_of_its_objects(tmp_path):
    image = np.zeros((300, 400, 3), np.uint8)
    truth = [[x, y, 9, 7] for y in range(5, 200, 37) for x in range(3, 390, 41)] + [[20, 235, 350, 60]]
    for x, y, width, height in truth:
        image[y : y + height, x : x + width] = 255
    model, path = helpers.model_of(blobs, **TRAINED_ON), helpers.save(tmp_path / "a.png", image)
    with helpers.warnings_logged() as warnings:
        official_ext.predict(model, helpers.save(tmp_path / "small.png", image[:90, :120]), tmp_path / "small")
        official_ext.predict(model, path, tmp_path / "whole")
        official_ext.predict(model, path, tmp_path / "tiles", tile_size=64)
    of_limit = [each for each in warnings if "more than the 5 objects" in each]  # Whole, each image fills every row.
    (of_size,) = [each for each in warnings if each not in of_limit]
    assert len(of_limit) == 2 and "a.png" in of_size and "--tile_size=64" in of_size
    rows = json.loads((tmp_path / "tiles/predictions.json").read_text())
    assert sorted(row["bbox"] for row in rows) == sorted(truth)
    official_ext.predict(model, path, tmp_path / "by_key", params_override="task.tile_size=64,task.tile_overlap=0.25")
    assert json.loads((tmp_path / "by_key/predictions.json").read_text()) == rows


def test_the_stored_tile_size_gives_one_mask_for_a_picture_an_array_and_a_scene(tmp_path):
    image, model = helpers.blocks(150, 310), helpers.model_of(by_the_tiles_mean, tile_size=48)
    helpers.save(tmp_path / "in/a.png", image)
    helpers.write_raster(tmp_path / "in/b.tif", image)
    official_ext.predict(model, tmp_path / "in", tmp_path / "out", batch_size=3)
    expected = model(image)["mask"]
    assert (expected != model.in_tiles(310)(image)["mask"]).mean() > 0.05
    np.testing.assert_array_equal(Image.open(tmp_path / "out/a.png"), expected)
    with rasterio.open(tmp_path / "out/b.tif") as scene:
        np.testing.assert_array_equal(scene.read(1), expected)


@pytest.mark.parametrize(("run", "size", "reason"), [(helpers.mean_color, 64, "kind Class"), (blobs, 2, "from 16")])
def test_what_cannot_be_tiled_is_refused(run, size, reason, tmp_path):
    with pytest.raises(official_ext.UserError, match=f"--tile_size.*{reason}"):
        official_ext.predict(helpers.model_of(run), tmp_path, tmp_path / "out", tile_size=size)
