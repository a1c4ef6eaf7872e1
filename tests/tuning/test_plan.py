"""A sweep's direction, and its trials' configs."""

import pytest

import official_ext
from official_ext import UserError
from official_ext.tasks.land_cover.task import LandCoverTask
from tests import tiny
from tests.tuning.helpers import plan_of, write


@pytest.mark.parametrize(
    ("settings", "declared", "said"),
    [
        ({"metric": "validation_loss"}, {}, "with the lowest validation_loss.\n"),
        ({"metric": "iou/forest_loss"}, {}, "with the highest iou/forest_loss.\n"),
        ({}, {"mean_iou": "lower"}, "with the lowest mean_iou.\n"),
        ({"direction": "minimize"}, {}, "lowest mean_iou.\nwarning: mean_iou is better when higher"),
    ],
)
def test_the_direction_is_the_scores_own_and_is_said(tmp_path, monkeypatch, capsys, settings, declared, said):
    monkeypatch.setattr(LandCoverTask, "score_directions", declared)
    plan = plan_of(tmp_path, overrides={"task.data.classes": ["forest_loss", "other"]}, **settings)
    assert said in capsys.readouterr().err
    assert plan.config({}).trainer.best_checkpoint_metric_comp == ("lower" if "lowest" in said else "higher")


@pytest.mark.slow
def test_a_sweep_that_ranked_the_other_way_says_so(tmp_path, fake_trials):
    official_ext.tune(write(tmp_path, trials=1, direction="minimize"), model_dir=tmp_path / "s")
    with pytest.raises(UserError, match="direction: was minimize"):
        official_ext.tune(write(tmp_path), model_dir=tmp_path / "s")


def test_a_key_of_one_choice_needs_that_choice_in_the_space(tmp_path):
    optimizer = "trainer.optimizer_config.optimizer"
    momentum = {f"{optimizer}.sgd.momentum": {"uniform": [0, 1]}}
    plan_of(tmp_path, {f"{optimizer}.type": {"choice": ["adam", "sgd"]}, **momentum})
    with pytest.raises(UserError, match="momentum has no effect"):
        plan_of(tmp_path, {f"{optimizer}.type": {"choice": ["adam", "lamb"]}, **momentum})


def test_a_trial_gets_the_backbone_that_train_would(tmp_path):
    backbone, overrides = "task.model.backbone", tiny.settings("yolo_custom")
    space = {f"{backbone}.type": {"choice": ["darknet_tiny", "resnet"]}, f"{backbone}.model_id": {"choice": [10, 34]}}
    plan = plan_of(tmp_path, space, experiment="yolo_custom", params_override=overrides)
    for name in ("darknet_tiny", "resnet"):
        settings = {f"{backbone}.type": name, f"{backbone}.model_id": 34}
        ours = plan.config(settings).task.model.backbone
        theirs = official_ext.load_config("yolo_custom", params_override=[overrides, settings]).task.model.backbone
        assert (ours.type, ours.width, ours.as_dict()) == (name, 4, theirs.as_dict())
    assert ours.model_id == 34
