"""Which way "best" points."""

import json
import logging
import shutil
import types

import pytest

import official_ext
from official_ext import UserError
from official_ext.common.logs import log
from official_ext.reporting.report import pages
from official_ext.reporting.report.history import History
from official_ext.training import early_stopping, models
from official_ext.training.run_directory import RunDirectory
from tests import tiny

LOWER = (
    "mae val_MSE meanRMSE RootMeanSquaredError mape nll wer chamfer_distance top5_err iou_loss loss_iou loss/dice"
    " level3/nll error/accuracy_road sparse_categorical_crossentropy negative_log_likelihood mae@10 hd95"
)
HIGHER = (
    "iou/forest_loss coverage/loss coverage/forest_loss AP/terror flower_accuracy lossless_share tower mAP mIoU"
    " share_within_distance forest_loss_f1 neg_mean_squared_error level3/iou"
)


@pytest.fixture
def messages(caplog):
    log.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, log.name):
        yield caplog
    log.removeHandler(caplog.handler)


def config_with(metric="", comp="", experiment="own_task"):
    overrides = {"trainer.best_checkpoint_eval_metric": metric, "trainer.best_checkpoint_metric_comp": comp}
    return official_ext.load_config(experiment, params_override=overrides)


def test_an_undeclared_score_is_known_by_its_words_and_never_by_its_class():
    config, info = config_with(), types.SimpleNamespace(classes=["loss", "forest_loss", "terror"])
    names = f"{LOWER} {HIGHER}".split()
    tasks = [types.SimpleNamespace(best_metric=name, info=info, score_directions={}) for name in names]
    assert [
        task.best_metric for task in tasks if early_stopping.Scoreboard.of(config, task).higher_is_better
    ] == HIGHER.split()


def test_the_config_beats_a_declaration_which_beats_the_name(messages):
    task = types.SimpleNamespace(score_directions={"drift": "lower", "distance": "higher", "bad": "min"})
    assert not early_stopping.Scoreboard.of(config_with("drift/road"), task).higher_is_better
    assert early_stopping.Scoreboard.of(config_with("distance"), task).higher_is_better
    early_stopping.announce(config_with("drift", "higher"), task)
    assert "the highest drift" in messages.text
    assert "drift is better when lower" in messages.text
    early_stopping.announce(config_with("wobble"), task)
    assert "highest wobble. If lower is better" in messages.text
    with pytest.raises(UserError, match="score_directions: 'bad'"):
        early_stopping.Scoreboard.of(config_with("bad"), task)
    config = config_with("iou/forest_loss", experiment="icnet_custom")
    assert early_stopping.Scoreboard.of(config, models.make_task(config)).higher_is_better


def test_a_comparison_marks_the_lowest_error(tiny_run):
    history = History.read(RunDirectory(tiny_run("own_task")))
    history.best["scoreboard"]["score_directions"] = {"drift": "lower"}
    winners = [pages._winner(name, [1.0, 2.0], [history]) for name in ("mae", "drift", "iou/forest_loss")]
    assert winners == [1.0, 1.0, 2.0]


def test_a_stored_run_that_kept_its_worst_checkpoint_says_so_and_is_repaired(tiny_run, tmp_path, messages):
    run = shutil.copytree(tiny_run("own_task"), tmp_path / "run")
    for path in run.rglob("*.state.json"):
        stored = json.loads(path.read_text())
        stored["state"]["scoreboard"].update(higher_is_better=True, best_score=1e9, score_to_beat=1e9)
        del stored["state"]["scoreboard"]["score_directions"]
        path.write_text(json.dumps(stored))
    official_ext.evaluate(run)
    assert "kept the checkpoint with the highest pixel_error" in messages.text
    official_ext.train(model_dir=run)
    assert "The best checkpoint is the one with the lowest pixel_error" in messages.text
    board = json.loads((run / "best" / "ckpt-4.state.json").read_text())["state"]["scoreboard"]
    assert not board["higher_is_better"]
    assert board["best_score"] == tiny.logged(run, "validation")[-1]["pixel_error"]
