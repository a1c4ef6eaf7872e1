"""What ranks compare. tests/distribute runs it between real processes."""

import shutil
import types

import numpy as np
import pytest
from PIL import Image

import official_ext
from official_ext import UserError
from official_ext.training import models, run_metadata


def compare(chiefs, theirs, with_data=False):
    def rank(overrides):
        config = official_ext.load_config("vgg16_custom", params_override=overrides)
        return config, "train", models.make_task(config).dataset if with_data else None

    other = run_metadata.what_shapes_training(*rank(theirs))
    run_metadata.require_agreement(types.SimpleNamespace(size=2, gather=lambda own: [own, other]), *rank(chiefs))


@pytest.mark.parametrize(
    "key, value",
    [
        ("task.weight_decay", 0.123),
        ("task.model.dropout", 0.123),
        ("task.freeze_backbone", True),
        ("trainer.gradient_accumulation_steps", 2),
        ("trainer.early_stopping.patience", 7),
        ("runtime.sync_batch_norm", False),
        ("gin", ["RATE = 1"]),
    ],
)
def test_a_setting_that_differs_is_named(key, value):
    with pytest.raises(UserError, match=f"Rank 1 differs from the chief in {key}. "):
        compare({}, {key: value})


def test_streamed_data_may_lie_elsewhere_but_not_differ(tmp_path):
    for name in ("train/cat/0", "train/cat/1", "train/dog/0", "val/cat/0", "val/dog/0"):
        (tmp_path / "chief" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.zeros((8, 8, 3), np.uint8)).save(tmp_path / "chief" / f"{name}.bmp")
    shutil.copytree(tmp_path / "chief", tmp_path / "other")
    chiefs, theirs = (
        {
            "task.data": {"path": str(tmp_path / name), "cache_dir": str(tmp_path / f"{name}-cache")},
            "task.train_data.stream": True,
        }
        for name in ("chief", "other")
    )
    compare(chiefs, theirs, with_data=True)
    # A bitmap's size does not depend on its pixels.
    Image.fromarray(np.ones((8, 8, 3), np.uint8)).save(tmp_path / "other/train/cat/1.bmp")
    with pytest.raises(UserError, match=r"in the data\. "):
        compare(chiefs, theirs, with_data=True)
