import json

import numpy as np
import pytest
import rasterio
import tf_keras

import official_ext
from official_ext import UserError
from official_ext.tasks.land_cover.model import Fcn, statistics
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


def write_scene(root, split, image, mask):
    for kind, array in (("images", image), ("masks", mask[..., None])):
        (root / kind / split).mkdir(parents=True)
        height, width, count = array.shape
        with rasterio.open(
            root / kind / split / "a.tif", "w", "GTiff", width, height, count, dtype=array.dtype
        ) as file:
            file.write(array.transpose(2, 0, 1))


@pytest.mark.slow
def test_gaps_and_ragged_edges_from_training_to_other_data(tmp_path, capsys):
    rng = np.random.default_rng(0)
    images = [rng.uniform(low, low + 3000, (45, 70, 4)).astype(np.float32) for low in (0, 2000)]
    mask = rng.integers(0, 3, (45, 70), np.uint8)
    for split, image in zip(("train", "val"), images, strict=True):
        image[:10, :20] = np.nan
        write_scene(tmp_path / "data", split, image, mask)
    run = tmp_path / "run"
    tiny.train("fcn_land_cover", run, task__data__path=str(tmp_path / "data"))
    statistics = json.loads((run / "metadata.json").read_text())["statistics"]
    np.testing.assert_allclose(statistics["band_mean"], np.nanmean(images[0], axis=(0, 1)), rtol=1e-4)
    np.testing.assert_allclose(statistics["band_deviation"], np.nanstd(images[0], axis=(0, 1)), rtol=1e-4)
    evaluation = official_ext.evaluate(run)
    assert np.sum(evaluation.details["confusion_matrix"]) == 45 * 70 - 200
    assert evaluation.metrics["validation_loss"] > 0

    write_scene(tmp_path / "fewer", "val", images[1][..., :3], mask)
    with pytest.raises(UserError, match="has 3 bands, but the model was trained on 4"):
        official_ext.evaluate(run, data=tmp_path / "fewer")
    write_scene(tmp_path / "reflectance", "val", images[1] / 10000, mask)
    with pytest.raises(UserError, match=r"val.*set task\.scale and task\.offset"):
        official_ext.evaluate(run, data=tmp_path / "reflectance")
    write_scene(tmp_path / "dark", "val", images[1] / 150, mask)
    capsys.readouterr()
    official_ext.evaluate(run, data=tmp_path / "dark")
    assert "task.scale and task.offset" in capsys.readouterr().err
    scaled = official_ext.evaluate(run, data=tmp_path / "reflectance", params_override="task.scale=10000")
    assert scaled.metrics == pytest.approx(evaluation.metrics, abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"kernel_size": 3, "residual_blocks": 2, "batch_norm": True}])
def test_any_size_and_the_margin_is_the_reach(options):
    rng = np.random.default_rng(0)
    image = rng.random((1, 21, 21, 2), np.float32)
    model = Fcn(statistics(lambda: image, logarithm=True), 3, **options)
    assert model(image[:, :2, :7])["logits"].shape == (1, 2, 7, 3)
    model.set_weights([np.abs(weight) + 0.1 for weight in model.get_weights()])
    changed = image.copy()
    changed[0, 10, 10] += 1000
    rows = np.flatnonzero((model(changed)["logits"] != model(image)["logits"]).numpy().any(axis=(0, 2, 3)))
    assert (rows.min(), rows.max()) == (10 - model.margin, 10 + model.margin)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_does_not_round_the_raw_bands(policy):
    # Neighbours that 16 bits cannot tell apart, in a band that fits float16 and in one that overflows it.
    image = np.float32([[[[10_000, 65_534], [10_001, 65_535]]]])
    tf_keras.mixed_precision.set_global_policy(policy)
    try:
        model = Fcn({"band_mean": [10_000, 65_533], "band_deviation": [1, 1]}, 2, 1, 2, 2)
        model(image)
    finally:
        tf_keras.mixed_precision.set_global_policy("float32")
    model.set_weights([np.eye(2).reshape(each.shape) if each.ndim > 1 else 0 * each for each in model.get_weights()])
    assert np.float32(model(image)["logits"]).tolist() == [[[[0, 1], [1, 2]]]]
