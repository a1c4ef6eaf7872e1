import numpy as np
import pytest

import official_ext
from official_ext import UserError
from official_ext.training import models
from tests import tiny


def weights(module):
    return np.concatenate([np.ravel(weight) for weight in module.weights])


def initialised(source, **changes):
    override = tiny.settings("icnet_custom", task__init_checkpoint=str(source), task__seed=9, **changes)
    task = models.make_task(official_ext.load_config("icnet_custom", params_override=override))
    model = models.build_model(task)
    fresh = {name: weights(getattr(model, name)) for name in ("backbone", "decoder", "head")}
    task.initialize(model)
    return model, {name for name, before in fresh.items() if not np.array_equal(before, weights(getattr(model, name)))}


def test_the_scored_weights_of_all_or_of_named_modules(tiny_run, capsys):
    run = tiny_run("icnet_custom")
    model, changed = initialised(run)
    assert changed == {"backbone", "decoder", "head"} and "Loaded backbone, decoder, head" in capsys.readouterr().err
    (stored,) = tiny.tensors(run / "best", "ema/head/main/kernel").values()
    np.testing.assert_array_equal(model.head.main.kernel, stored)
    assert initialised(run / "ckpt-2", task__init_checkpoint_modules=["backbone"])[1] == {"backbone"}


def test_a_head_for_other_classes_starts_fresh(tiny_run, capsys):
    assert initialised(tiny_run("icnet_custom"), task__data__classes=list("abcdefg"))[1] == {"backbone", "decoder"}
    assert "head starts fresh" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task__model__fusion_filters": 6}, "decoder/narrow/conv/kernel has shape"),
        ({"task__model__backbone__model_id": 18}, "it has no backbone/stages/0/1"),
        ({"task__init_checkpoint_modules": "backbon"}, "Did you mean 'backbone'"),
    ],
)
def test_any_other_mismatch_is_an_error(tiny_run, changes, message):
    with pytest.raises(UserError, match=message):
        initialised(tiny_run("icnet_custom"), **changes)


def test_a_frozen_backbone_keeps_its_weights_and_statistics(tiny_run, tmp_path):
    source = tiny_run("icnet_custom")
    tiny.train("icnet_custom", tmp_path, task__init_checkpoint=str(source), task__freeze_backbone=True)
    before, after = tiny.tensors(source / "best", "ema/"), tiny.tensors(tmp_path, "model/")
    moved = {name.split("/")[1] for name, value in before.items() if (value != after[f"model{name[3:]}"]).any()}
    assert moved == {"decoder", "head"}
    with pytest.raises(UserError, match="no checkpoint at"):
        initialised(tmp_path / "nowhere")
